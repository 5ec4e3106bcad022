"""Packs a launch's kernel arguments: its Shape (kernels/work.cuh), then its tensors in the order in
which the launch first moves them."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from iosim.algorithms.layout import depth, page_box
from iosim.algorithms.tensors import tensors
from iosim.core.launch import BETWEEN_BLOCKS, Axis, Launch, Move
from iosim.core.masks import Mask, ceil_div
from iosim.core.problem import Problem
from iosim.gpu import tables
from iosim.gpu.arrays import Arrays, DeviceArray, shape_of
from iosim.gpu.tensor_map import encode, packed_boxes

_TABLES, _DIVISOR = struct.Struct("4Q2i"), struct.Struct("3I")
_SHAPE = struct.Struct(f"{_TABLES.size + 8 * _DIVISOR.size}s12i4f2Qq3Q")
TENSOR = struct.Struct("Q4qQ")
_AFTER_MAPS = struct.Struct("2Q48x")  # the rest of a MappedTensor
_POOL = struct.Struct(f"{TENSOR.format}16x")  # follows its map in a PagedInput
_NO_TENSOR, _LOG2_E = bytes(TENSOR.size), math.log2(math.e)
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


@lru_cache(maxsize=1024)
def as_divisors(*values: int) -> bytes:
    """A Divisor (kernels/divisor.cuh) for each."""
    shifts = ((value, 31 + (value - 1).bit_length()) for value in values)
    return b"".join(_DIVISOR.pack(v, ceil_div(1 << shift, v), shift) for v, shift in shifts)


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
        self._lists = _TABLES.pack(*map(address_of, self._tables.arrays), *self._tables.strides)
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

    def pack(self, inputs: Inputs, counter: int, owned: list[object]) -> tuple[list[bytes], int]:
        """With the number of work tiles. `owned` gets any memory that the arguments point to and
        that nobody else holds."""
        views, scale, value_scale, band, tallies, sinks, ranges = inputs
        launch, (n, n_kv, causal, window, _, top_left) = self._launch, band
        if self._listed_counts:
            outer_tiles, work_tiles = self._listed_counts
        else:
            tiles = launch.outer_tiles(band)
            outer_tiles = 1 if launch.blocks == "per_head" else tiles
            work_tiles = tiles * self._per_outer_tile
        divisors = self._splits + as_divisors(self._per_group * outer_tiles) + self._others
        sizes = n, n_kv, self._heads, causal, window or 0, top_left
        work = outer_tiles, launch.last_tile_first, work_tiles, self._last_group, self._parts
        scores = scale, scale * _LOG2_E, value_scale, self._softcap, sinks
        pages, own_ranges = (0, 0, 0), ranges[launch.outer == "key"]
        if table := self._page_table:
            address, _, sequence_bytes, _, _ = views[table.name]
            tally = address_of(tallies[table.name]) if tallies else 0
            pages = address, sequence_bytes // table.element_bytes, tally
        rest = *pages, address_of(tallies[BETWEEN_BLOCKS]) if tallies else 0, own_ranges
        packed = [_SHAPE.pack(self._lists + divisors, *sizes, *work, counter, *scores, *rest)]
        for name, mapping, strides in self._tensors:
            tally = address_of(tallies[name]) if tallies else 0
            if mapping:
                packed.append(mapping.pack(views[name], band, tally, owned))
            elif strides:
                packed.append(TENSOR.pack(views[name][0], *strides, tally))
            else:
                packed.append(TENSOR.pack(*views[name], tally))
        # Some kernels end with a tensor that not every launch has. The others never read this.
        packed.append(_NO_TENSOR)
        return packed, work_tiles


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
    boxes: tuple[bytes, ...]
    transposed: bool
    paged: bool = False  # threads may then read it too

    @classmethod
    def of(cls, launch: Launch, problem: Problem, move: Move) -> _Mapping | None:
        """None unless TMA makes this move."""
        kind, tensor, _ = move
        by_threads = kind == "store" and not launch.block.stores_by_tma
        if launch.block.instruction != "wgmma" or by_threads or tensor.columns != "d":
            return None
        width, size = tensor.width, tensor.element_bytes
        if tensor.is_paged:
            extents = width, tensor.page_size or 0, problem.kv_heads, _ANY_POOL
            boxes = packed_boxes(width, size, page_box(problem, launch.tile_k), 1)
            return cls(*extents, None, size, boxes, transposed=False, paged=True)
        if tensor.rows == "key":
            heads, lengths = problem.kv_heads, problem.kv_lengths
            columns, rows = (
                (launch.tile_k, depth(problem)) if tensor.transposed else (width, launch.tile_k)
            )
            boxes = packed_boxes(columns, size, rows, 1)
        else:
            heads, lengths = problem.heads, problem.lengths
            rows = _ROWS_PER_ADDITION if kind == "add" else launch.tile_q
            packed_heads = launch.heads_per_tile if launch.outer == "query" else 1
            boxes = packed_boxes(width, size, rows, packed_heads)
        sizes = width, tensor.rows, heads, problem.batch
        return cls(*sizes, lengths, size, boxes, tensor.transposed)

    def pack(self, view: View, band: Mask, tally: int, owned: list[object]) -> bytes:
        """A MappedTensor: its maps, or the address of each sequence's. Those let TMA clip a ragged
        tile at its sequence's end."""
        _, rows, _, sequences, lengths, size, boxes, transposed, paged = self
        address, _, sequence_bytes, head_bytes, row_bytes = view
        strides = row_bytes or 16, head_bytes or 16, sequence_bytes or 16
        if lengths is None:
            n = band.n if rows == "query" else band.n_kv if rows == "key" else rows
            maps = encode(address, self._extents(n, sequences), strides, size, boxes)
            mapped = maps + _AFTER_MAPS.pack(0, tally)
            return mapped + _POOL.pack(*view, tally) if paged else mapped
        import cupy

        each = []
        for n in lengths:
            each.append(encode(address, self._extents(n, 1), strides, size, boxes))
            address += sequence_bytes if transposed else n * row_bytes
        owned.append(on_card := cupy.asarray(np.frombuffer(b"".join(each), np.uint8)))
        return bytes(len(each[0])) + _AFTER_MAPS.pack(address_of(on_card), tally)

    def _extents(self, n: int, sequences: int) -> tuple[int, int, int, int]:
        """Of sequences of that length, innermost first."""
        if self.transposed:
            return ceil_div(n, 16) * 16, self.columns, self.heads, sequences
        return self.columns, n, self.heads, sequences
