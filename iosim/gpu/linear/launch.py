"""Lays out a recurrence's arrays, and packs the two arguments of kernels/linear.cuh.

As everywhere in this folder, an array has the axes (part, sequence, head, row, column) and holds
its numbers' bits. Tokens are rows, and the caller's states are d x d_v.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from iosim.algorithms.schedule import Schedule
from iosim.core.launch import Launch, Tensor
from iosim.core.masks import ceil_div
from iosim.gpu.arguments import TENSOR, address_of, as_divisors, view_of
from iosim.gpu.arrays import BITS, Arrays, DeviceArray
from iosim.gpu.launch import Call, kernels_of, pointers

FIRST_STATE = "first state"  # an array to read in place of "state", which is then only written
_RECURRENCE = struct.Struct("Q60s2if")
_MEMBERS = (  # of Arrays, in order
    *("Q", "K", "V", "U", "O", "g", "beta", "T", FIRST_STATE, "state", "chunk states"),
    *("segment sums", "segment starts", "segment decays", "transitions"),
)


def shape_of(tensor: Tensor, schedule: Schedule) -> tuple[int, ...]:
    p, (_, chunk, segments) = schedule.problem, schedule.tiles
    sequences, lengths = (1, p.lengths) if p.lengths else (p.batch, (p.n,))
    if tensor.name == "state":
        return 1, p.batch, p.heads, p.d, p.d_v
    if tensor.name == "chunk states":
        return sum(ceil_div(n, chunk) for n in lengths), sequences, p.heads, p.d_v, p.d
    if tensor.name == "transitions":
        return segments, p.batch, p.heads, p.d, p.d
    if tensor.name.startswith("segment"):
        return segments, p.batch, p.heads, p.d_v, tensor.width
    heads = p.heads if tensor.of_query_heads else p.kv_heads
    return 1, sequences, heads, sum(lengths), p.d_v if tensor.columns == "key" else tensor.width


def allocate(tensor: Tensor, schedule: Schedule) -> DeviceArray:
    import cupy

    return cupy.empty(shape_of(tensor, schedule), BITS[tensor.element_bytes])


def _listed(launch: Launch, lengths: tuple[int, ...], chunk: int) -> DeviceArray:
    import cupy

    tokens = list(accumulate(lengths, initial=0))
    chunks = list(accumulate((ceil_div(n, chunk) for n in lengths), initial=0))
    rows = [(i, tile, tokens[i], lengths[i], chunks[i]) for i, tile in launch.tile_order()]
    return cupy.asarray(np.array(rows, np.int32))


class _Sizes:
    """A launch's blocks, and its first argument."""

    def __init__(self, launch: Launch, schedule: Schedule) -> None:
        problem = schedule.problem
        self.blocks, self._sizes = launch.work_tile_count(), (problem.n, schedule.tiles.splits)
        self._listed, tiles = None, launch.outer_tiles(launch.domain.sequences[0][0])
        if problem.lengths:
            self._listed = _listed(launch, problem.lengths, schedule.tiles.tile_k)
            tiles = len(self._listed)
        radices = launch.splits, launch.heads_per_group, tiles, problem.heads, problem.group
        self._divisors = as_divisors(*radices)

    def pack(self, scale: float) -> bytes:
        return _RECURRENCE.pack(address_of(self._listed), self._divisors, *self._sizes, scale)


class Launcher:
    """A schedule's compiled kernels, and how their arguments are packed."""

    def __init__(self, schedule: Schedule, overrides: Mapping[str, int] | None = None) -> None:
        self.schedule = schedule
        self._kernels = [(k, _Sizes(k.launch, schedule)) for k in kernels_of(schedule, overrides)]

    def bind(
        self, arrays: Arrays, *, scale: float | None = None, tallies: Arrays | None = None
    ) -> Call:
        """A call on CuPy's arrays, which it keeps alive."""
        arrays = {FIRST_STATE: arrays["state"], **arrays}
        counters = {FIRST_STATE: tallies["state"], **tallies} if tallies else {}
        members = b"".join(
            TENSOR.pack(*view_of(arrays[name]), address_of(counters.get(name)))
            if name in arrays
            else bytes(TENSOR.size)
            for name in _MEMBERS
        )
        scale = self.schedule.problem.d**-0.5 if scale is None else scale
        launches = [
            (kernel, sizes.blocks, pointers((sizes.pack(scale), members)))
            for kernel, sizes in self._kernels
        ]
        return Call(launches, (self, arrays, counters))
