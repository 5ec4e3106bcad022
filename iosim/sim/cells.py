"""A schedule as tables of integers, for the cache replay's compiled loops.

Launches may tile one tensor differently, so the cache holds *cells*: the largest tiles that all of
theirs are made of. Cells are numbered by tensor, sequence, head, part, row and column.
"""

from collections.abc import Sequence
from itertools import islice
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from iosim.algorithms.schedule import Schedule
from iosim.core.checks import MAX_SIZE
from iosim.core.launch import Launch, Tensor
from iosim.core.masks import Mask, ceil_div
from iosim.core.problem import Problem
from iosim.errors import LimitError
from iosim.sim.places import is_row_pass

MAX_CELLS = 20_000_000
MAX_CELL_BYTES = 2**30

Table = NDArray[np.int64]
Records = NDArray[np.void]

KINDS, PHASES = ("load", "store", "add"), ("prologue", "main_loop", "epilogue")
AXES = ("query", "key", "d", "d_v", "one", "pages")
LOAD, STORE, ADD = range(len(KINDS))
PROLOGUE, MAIN_LOOP, EPILOGUE = range(len(PHASES))
QUERY, KEY, D, D_V, ONE, PAGES = range(len(AXES))


def _record(*fields: str) -> np.dtype[np.void]:
    return np.dtype([(field, np.int64) for field in fields])


_AXIS = _record("length", "cell_length", "cells", "cells_per_tile")
# A move's `columns` are those that it carries, and `stored` those of the whole array. Without
# `heads` they all share one array.
_MOVE = _record(
    "phase",
    "kind",
    "tensor",
    "rows",
    "columns",
    "stored",
    "element_bytes",
    "parts",
    "sliced",
    "heads",
    "of_query_heads",
)
_WORK_TILE = _record(
    "sequence", "head", "kv_head", "tile", "split", "parts", "slice", "start", "length"
)


class LaunchTables(NamedTuple):
    """One launch."""

    axes: Records  # for each sequence and axis
    first_cells: Table  # for each tensor and sequence
    moves: Records
    work_tiles: Records
    iterations: Table  # the inner tiles: each work tile has a run of them
    block_starts: Table  # block b runs the work tiles from block_starts[b] to block_starts[b + 1]
    outer: int
    heads_per_tile: int
    is_split: bool
    storing_split: int  # the first that makes the epilogue's moves: see places.stores_results


class Layout:
    """The cells of a schedule's tensors."""

    def __init__(self, schedule: Schedule) -> None:
        self.problem, self.tensors = schedule.problem, schedule.tensors
        tiled = [
            launch for launch in schedule.launches if not is_row_pass(launch)
        ] or schedule.launches
        d, d_v = self.problem.d, self.problem.d_v
        columns = gcd(*(launch.slice_width or 0 for launch in schedule.launches))
        if any(
            m.tensor.width != self._whole(m.tensor).width
            for s in schedule.launches
            for m in s.moves
        ):
            columns = gcd(columns, d_v)  # so that a view ends with a cell
        self.cell_lengths = {
            "query": gcd(*(launch.tile_q for launch in tiled)),
            "key": gcd(*(launch.tile_k for launch in tiled)),
            "d": columns or d,
            "d_v": columns or d_v,
            "one": 1,
            "pages": 1,
        }
        masks, self._repeats = zip(*self.problem.sequences, strict=True)
        counts = [[self._cell_count(tensor, mask) for mask in masks] for tensor in self.tensors]
        total = sum(sum(map(int.__mul__, row, self._repeats)) for row in counts)
        self.largest_cell_bytes = max(map(self._cell_bytes, self.tensors))
        if total > MAX_CELLS or self.largest_cell_bytes > MAX_CELL_BYTES:
            raise LimitError(
                f"The tensors have {total:,} tiles of up to {self.largest_cell_bytes:,} bytes, and "
                f"the cache simulation holds {MAX_CELLS:,} of up to 1 GiB. Use a smaller problem, "
                "or `iosim predict`."
            )
        sizes = np.repeat(np.array(counts, dtype=np.int64), self._repeats, axis=1)
        self.first_cells = np.cumsum(sizes).reshape(sizes.shape) - sizes
        for first, tensor in zip(self.first_cells, self.tensors, strict=True):
            if "batch" in tensor.broadcast:
                first[:] = first[0]
        self.is_scratch = np.repeat([t.role == "scratch" for t in self.tensors], sizes.sum(axis=1))

    def _axes_of(self, tensor: Tensor) -> tuple[str, str]:
        is_other_width = tensor.columns == "d" and tensor.width != self.problem.d
        return tensor.rows, "d_v" if is_other_width else tensor.columns

    def _whole(self, tensor: Tensor) -> Tensor:
        return next(whole for whole in self.tensors if whole.name == tensor.name)

    def _lengths(self, n: int, n_kv: int) -> dict[str, int]:
        return dict(zip(AXES, (n, n_kv, self.problem.d, self.problem.d_v, 1, 1), strict=True))

    def _cell_count(self, tensor: Tensor, mask: Mask) -> int:
        lengths = self._lengths(mask.n, mask.n_kv)
        rows, columns = (
            ceil_div(lengths[axis], self.cell_lengths[axis]) for axis in self._axes_of(tensor)
        )
        heads = self.problem.heads if tensor.of_query_heads else self.problem.kv_heads
        return heads * tensor.parts * rows * columns

    def _cell_bytes(self, tensor: Tensor) -> int:
        lengths = self._lengths(self.problem.n, self.problem.n_kv)
        rows, columns = (
            min(lengths[axis], self.cell_lengths[axis]) for axis in self._axes_of(tensor)
        )
        return rows * columns * tensor.element_bytes

    def in_whole_cells(self, launch: Launch) -> Launch:
        """A row pass may take a row or two a work tile. Join such work tiles into whole cells."""
        queries, keys = self.cell_lengths["query"], self.cell_lengths["key"]
        tile_q, tile_k = ceil_div(launch.tile_q, queries), ceil_div(launch.tile_k, keys)
        return launch._replace(tile_q=tile_q * queries, tile_k=tile_k * keys)

    def tables(self, launch: Launch) -> LaunchTables:
        """The tables of a launch whose tiles are whole cells."""
        work_tiles, iterations = _work_tiles(launch, self.problem)
        block_starts = np.arange(len(work_tiles) + 1)
        if launch.blocks in ("per_head", "per_pair"):
            block = work_tiles["sequence"] * self.problem.heads + work_tiles["head"]
            if launch.blocks == "per_pair":
                tile, last = work_tiles["tile"], work_tiles["tile"].max()
                block = block * (last + 1) + np.minimum(tile, last - tile)
            order = np.argsort(block, kind="stable")
            work_tiles = work_tiles[order]
            block_starts = np.append(np.unique(block[order], return_index=True)[1], len(work_tiles))
        return LaunchTables(
            self._axes(launch),
            self.first_cells,
            self._moves(launch),
            work_tiles,
            iterations,
            block_starts,
            AXES.index(launch.outer),
            launch.heads_per_split,
            launch.splits > 1,
            launch.splits - 1 if launch.joined else 0,
        )

    def _axes(self, launch: Launch) -> Records:
        width = launch.slice_width or max(self.problem.d, self.problem.d_v)
        tiles = launch.tile_q, launch.tile_k, width, width, 1, 1
        sizes = list(zip(self.cell_lengths.values(), tiles, strict=True))
        axes = [
            [
                (length, cell, ceil_div(length, cell), ceil_div(tile, cell))
                for length, (cell, tile) in zip(self._lengths(n, n_kv).values(), sizes, strict=True)
            ]
            for (n, n_kv, *_), _ in self.problem.sequences
        ]
        return np.repeat(np.array(axes, dtype=_AXIS), self._repeats, axis=0)

    def _moves(self, launch: Launch) -> Records:
        names = [tensor.name for tensor in self.tensors]
        moves = []
        for phase, name in enumerate(PHASES):
            for kind, t, sliced in getattr(launch, name):
                axes = map(AXES.index, (*self._axes_of(t), self._axes_of(self._whole(t))[1]))
                entries = t.pages_per_tile(launch.tile_k) if t.columns == "pages" else 1
                sizes = t.element_bytes * entries, t.parts
                how = sliced and t.columns == "d", "heads" not in t.broadcast, t.of_query_heads
                moves.append((phase, KINDS.index(kind), names.index(t.name), *axes, *sizes, *how))
        return np.array(moves, dtype=_MOVE)


def _work_tiles(launch: Launch, problem: Problem) -> tuple[Records, Table]:
    """The work tiles in starting order, and their loops. Each group of heads repeats the first,
    unless a mask function tells them apart."""
    all_heads = problem.heads * (1 if problem.lengths else problem.batch)
    group_heads = min(all_heads, launch.heads_per_group * launch.heads_per_tile)
    if not problem.domain.heads_share_masks:
        group_heads = all_heads
    count = launch.work_tile_count() * group_heads // all_heads
    iterations: list[int] = []
    loop_starts: dict[Sequence[int], int] = {}
    rows = []
    for sequence, head, mask, tile, split, column_slice, walk in islice(launch.work_tiles(), count):
        key = walk if isinstance(walk, range) else tuple(walk)
        if key not in loop_starts:
            loop_starts[key] = len(iterations)
            iterations.extend(walk)
        parts = ceil_div(mask.n_kv, launch.split_keys) if launch.split_keys else MAX_SIZE
        loop = loop_starts[key], len(walk)
        rows.append((sequence, head, 0, tile, split, parts, column_slice, *loop))

    shifts = np.arange(0, all_heads, group_heads)
    work_tiles = np.tile(np.array(rows, dtype=_WORK_TILE), len(shifts))
    work_tiles["head"] += np.repeat(shifts, len(rows))
    if not problem.lengths:  # heads are counted over the whole batch
        work_tiles["sequence"] += work_tiles["head"] // problem.heads
        work_tiles["head"] %= problem.heads
    work_tiles["kv_head"] = work_tiles["head"] // problem.group
    exists = (work_tiles["sequence"] < problem.batch) & (work_tiles["head"] < problem.heads)
    return work_tiles[exists], np.array(iterations, dtype=np.int64)
