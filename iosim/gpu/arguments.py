"""Packs a launch's kernel arguments: its Shape (kernels/work.cuh), then its tensors in the order in
which the launch first moves them."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from iosim.algorithms.flash3 import PANEL_BYTES
from iosim.algorithms.layout import depth, page_box
from iosim.algorithms.tensors import tensors
from iosim.core.launch import BETWEEN_BLOCKS, Axis, Launch, Move
from iosim.core.masks import Mask, ceil_div
from iosim.core.problem import Problem
from iosim.gpu import tables, tensor_map
from iosim.gpu.arrays import Arrays, DeviceArray, shape_of

_SHAPE = struct.Struct("4Q2i24I12i4f2Qq3Q")
TENSOR = struct.Struct("Q4qQ")
_AFTER_MAPS = struct.Struct("2Q48x")  # the rest of a MappedTensor
_POOL = struct.Struct(f"{TENSOR.format}16x")  # follows its map in a PagedInput
_ANY_POOL = 2**31 - 1  # pages: only the page table says which exist
_ROWS_PER_ADDITION = 64  # a consumer warpgroup's piece of dQ

# Where a tensor lies: its address, and the bytes to the next part, sequence, head and row.
View = tuple[int, int, int, int, int]


class Inputs(NamedTuple):
    """What may differ between two calls of the same kernels."""

    views: Mapping[str, View]
    scale: float
    value_scale: float
    band: Mask  # unless it is varlen or sparse, a problem's kernels take any lengths and any band
    tallies: Arrays | None = None
    sinks: int = 0  # the address of a logit for each head, in fp32
    ranges: tuple[int, int] = (0, 0)  # for a build with RANGES: where the queries' and keys' lie


def view_of(array: DeviceArray) -> View:
    """An axis of length 1 gets a stride of 0, which is how packed sequences share one."""
    part, sequence, head, row, _ = (
        step if size > 1 else 0 for step, size in zip(array.strides, array.shape, strict=True)
    )
    return address_of(array), part, sequence, head, row


def address_of(array: DeviceArray | None) -> int:
    return 0 if array is None else int(array.data.ptr)


def as_divisors(*values: int) -> tuple[int, ...]:
    """The fields of a Divisor (kernels/divisor.cuh) for each."""
    fields: tuple[int, ...] = ()
    for value in values:
        shift = 31 + (value - 1).bit_length()
        fields += value, ceil_div(1 << shift, value), shift
    return fields


class Arguments:
    """Of one launch. All that does not depend on the `Inputs` is worked out once."""

    def __init__(self, launch: Launch, problem: Problem) -> None:
        self._tables, self._softcap = tables.on_card(launch, problem), problem.softcap or 0.0
        moves = {move.tensor.name: move for move in launch.moves}
        t = tensors(problem)
        self._page_table = t.page_table if moves.pop(t.page_table.name, None) else None
        self._tensors = []
        for name, move in moves.items():
            argument = name, _Mapping.of(launch, problem, move), _own_strides(launch, problem, move)
            self._tensors += [argument] * (
                2 if move.tensor == t.k and problem.latent else 1
            )  # V is K
        per_sequence = problem.heads // launch.heads_per_tile
        units = per_sequence * (1 if problem.lengths else problem.batch)
        self._launch, self._heads = launch, problem.heads
        self._lists = (*map(address_of, self._tables.arrays), *self._tables.strides)
        self._per_group = min(launch.heads_per_group, units)
        self._last_group, in_last_group = divmod(units - 1, self._per_group)
        self._splits = as_divisors(1 if launch.split_keys else launch.splits)
        shares = launch.heads_per_tile // launch.heads_per_split
        self._others = as_divisors(self._per_group, in_last_group + 1, per_sequence)
        self._others += as_divisors(shares, launch.splits // shares, problem.group)
        self._parts = max(move.tensor.parts for move in launch.moves)
        self._per_outer_tile = units * launch.splits * launch.slices()
        listed = self._tables.arrays[0]
        self._listed_counts = None if listed is None else (len(listed), launch.work_tile_count())

    def counts(self, band: Mask) -> tuple[int, int]:
        """One head's outer tiles, and all the work tiles."""
        if self._listed_counts:
            return self._listed_counts
        tiles = self._launch.outer_tiles(band)
        return 1 if self._launch.blocks == "per_head" else tiles, tiles * self._per_outer_tile

    def pack(self, inputs: Inputs, counter: int, owned: list[object]) -> list[bytes]:
        """`owned` gets any memory that the arguments point to and that nobody else holds."""
        views, scale, value_scale, band, tallies, sinks, ranges = inputs
        scores = scale, scale * math.log2(math.e), value_scale, self._softcap, sinks
        outer_tiles, work_tiles = self.counts(band)
        divisors = *self._splits, *as_divisors(self._per_group * outer_tiles), *self._others
        sizes = band.n, band.n_kv, self._heads, band.causal, band.window or 0, band.top_left
        order = outer_tiles, self._launch.last_tile_first, work_tiles, self._last_group
        work = *order, self._parts, counter
        pages, own_ranges = (0, 0, 0), ranges[self._launch.outer == "key"]
        if table := self._page_table:
            address, _, sequence_bytes, _, _ = views[table.name]
            tally = address_of(tallies[table.name]) if tallies else 0
            pages = address, sequence_bytes // table.element_bytes, tally
        rest = *pages, address_of(tallies[BETWEEN_BLOCKS]) if tallies else 0, own_ranges
        packed = [_SHAPE.pack(*self._lists, *divisors, *sizes, *work, *scores, *rest)]
        for name, mapping, strides in self._tensors:
            tally = address_of(tallies[name]) if tallies else 0
            if mapping:
                maps, per_sequence = mapping.maps(views[name], band, owned)
                mapped = maps + _AFTER_MAPS.pack(per_sequence, tally)
                packed.append(mapped + _POOL.pack(*views[name], tally) if mapping.paged else mapped)
            elif strides:
                packed.append(TENSOR.pack(views[name][0], *strides, tally))
            else:
                packed.append(TENSOR.pack(*views[name], tally))
        # Some kernels end with a tensor that not every launch has. The others never read this.
        return [*packed, bytes(TENSOR.size)]


def _own_strides(launch: Launch, problem: Problem, move: Move) -> tuple[int, int, int, int] | None:
    """Each part of a mixed batch lays its partial results out for its own queries alone."""
    if not launch.queries or move.tensor.parts == 1:
        return None
    row_bytes = shape_of(move.tensor, problem)[-1] * move.tensor.element_bytes
    head_bytes = row_bytes * sum(n for n in problem.lengths or () if n in launch.queries)
    return problem.heads * head_bytes, 0, head_bytes, row_bytes


class _Mapping(NamedTuple):
    """How TMA sees a tensor."""

    columns: int
    rows: int | Axis  # how many queries or keys there are comes with the call
    heads: int
    sequences: int
    lengths: tuple[int, ...] | None
    element_bytes: int
    box: tuple[int, int]  # rows and heads
    transposed: bool
    paged: bool = False  # threads may then read it too

    @classmethod
    def of(cls, launch: Launch, problem: Problem, move: Move) -> _Mapping | None:
        """None unless TMA makes this move."""
        kind, tensor, _ = move
        by_threads = kind == "store" and not launch.block.stores_by_tma
        if launch.block.instruction != "wgmma" or by_threads or tensor.columns != "d":
            return None
        if tensor.is_paged:
            sizes = tensor.width, tensor.page_size or 0, problem.kv_heads, _ANY_POOL
            box = page_box(problem, launch.tile_k), 1
            return cls(*sizes, None, tensor.element_bytes, box, transposed=False, paged=True)
        if tensor.rows == "key":
            heads, lengths = problem.kv_heads, problem.kv_lengths
            box = depth(problem) if tensor.transposed else launch.tile_k, 1
        else:
            heads, lengths = problem.heads, problem.lengths
            packed_heads = launch.heads_per_tile if launch.outer == "query" else 1
            box = _ROWS_PER_ADDITION if kind == "add" else launch.tile_q, packed_heads
        extents = tensor.width, tensor.rows, heads, problem.batch
        return cls(*extents, lengths, tensor.element_bytes, box, tensor.transposed)

    def maps(self, view: View, band: Mask, owned: list[object]) -> tuple[bytes, int]:
        """The tensor's maps, or the address of each sequence's. Those let TMA clip a ragged
        tile at its sequence's end."""
        address, _, sequence_bytes, head_bytes, row_bytes = view
        strides = row_bytes or 16, head_bytes or 16, sequence_bytes or 16
        if self.lengths is None:
            rows = (
                band.n if self.rows == "query" else band.n_kv if self.rows == "key" else self.rows
            )
            return self._encode(address, rows, self.sequences, strides), 0
        import cupy

        sizes = (sequence_bytes if self.transposed else n * row_bytes for n in self.lengths)
        pieces = zip(accumulate(sizes, initial=address), self.lengths, strict=False)
        packed = b"".join(self._encode(start, n, 1, strides) for start, n in pieces)
        owned.append(maps := cupy.asarray(np.frombuffer(packed, np.uint8)))
        return bytes(len(packed) // len(self.lengths)), address_of(maps)

    def _encode(self, address: int, n: int, sequences: int, strides: tuple[int, int, int]) -> bytes:
        columns, rows, size = self.columns, n, self.element_bytes
        widths = tensor_map.panel_widths(columns, size)
        if self.transposed:
            columns, rows, widths = ceil_div(n, 16) * 16, columns, (PANEL_BYTES // size,)
        extents = columns, rows, self.heads, sequences
        maps = [tensor_map.encode(address, extents, strides, size, (w, *self.box)) for w in widths]
        return b"".join(maps)
