"""Runs launches on NumPy arrays, one work tile at a time, through a fast memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from iosim.algorithms.forms import score_input
from iosim.algorithms.tensors import tensors
from iosim.core.launch import Launch, Move, Tensor, WorkTile
from iosim.core.masks import ceil_div
from iosim.core.problem import Problem
from iosim.core.progress import Progress, no_progress
from iosim.errors import InputError
from iosim.sim.arithmetic import ARITHMETIC, Operands
from iosim.sim.changes import UNCHANGED, Changes
from iosim.sim.fast_memory import FastMemory
from iosim.sim.inputs import Arrays
from iosim.sim.places import (
    Place,
    elements,
    iteration_places,
    sent_elements,
    stores_results,
    work_tile_place,
)
from iosim.sim.reference import Array
from iosim.sim.scores import ScoreTile

# What a work tile has just done: "loads" are an iteration's, before its arithmetic.
Moment = Literal["prologue", "loads", "iteration", "epilogue"]
Watch = Callable[[Moment, Launch, Place, dict[str, Array]], None]


def _unwatched(*_: object) -> None:
    """For a caller who wants only the result."""


def execute(
    launches: Sequence[Launch],
    problem: Problem,
    inputs: Arrays,
    fast: FastMemory,
    progress: Progress = no_progress,
    changes: Sequence[Changes] = (),
    watch: Watch = _unwatched,
) -> Arrays:
    """Run the launches, and return all of slow memory. `fast` is left with the counts.
    `changes` are each sequence's. If `inputs` have the page table, their K and V are one pool.
    `watch` sees the tiles in fast memory at each moment."""
    for launch in launches:
        if launch.compute not in ARITHMETIC:
            raise InputError(
                f"The simulator has no arithmetic called {launch.compute!r}. "
                f"Use one of: {', '.join(ARITHMETIC)}."
            )
    tables = (m.tensor for s in launches for m in s.moves if m.tensor.columns == "pages")
    machine = _Machine(problem, inputs, fast, changes, next(tables, tensors(problem).page_table))
    for move in (move for launch in launches for move in launch.moves):
        machine.parts[move.tensor.name] = max(machine.parts[move.tensor.name], move.tensor.parts)
    total = sum(launch.work_tile_count() for launch in launches)
    work_tiles = ((launch, work) for launch in launches for work in launch.work_tiles())
    for done, (launch, work) in enumerate(work_tiles, start=1):
        machine.run(launch, work, watch)
        progress(done, total)
    return {name: [array[0] for array in arrays] for name, arrays in machine.slow.items()}


class _Machine:
    """Slow memory, and the tiles now in fast memory. Arrays are (parts, heads, rows, columns)."""

    def __init__(
        self,
        problem: Problem,
        inputs: Arrays,
        fast: FastMemory,
        changes: Sequence[Changes],
        page_table: Tensor,
    ) -> None:
        self.problem, self.fast, self.changes = problem, fast, changes
        self.slow = {name: [array[None] for array in arrays] for name, arrays in inputs.items()}
        self.tiles: dict[str, Array] = {}
        self.sent: list[list[Array]] = []  # by the splits so far of the cluster that is running
        self.parts: Counter[str] = Counter()  # the most that any launch has, of each tensor
        self.page = min(problem.page_size or 0, problem.n_kv)
        self.page_table = page_table
        self.pools: dict[str, Array] = {}
        if page_table.name in inputs:
            self.pools = {name: self.slow.pop(name)[0] for name in ("K", "V")}
        elif self.page:
            self._scatter([name for name in ("K", "V") if name in inputs])

    def _scatter(self, names: list[str]) -> None:
        """Move these to pools of shuffled pages, which only the page table finds again."""
        counts = [ceil_div(keys.shape[2], self.page) for keys in self.slow["K"]]
        pages = np.random.default_rng(0).permutation(sum(counts))
        tables = np.split(pages, np.cumsum(counts[:-1], dtype=int))
        self.slow[self.page_table.name] = [
            t.reshape(1, 1, -1, 1).astype(np.float64) for t in tables
        ]
        for name in names:
            arrays = self.slow.pop(name)
            _, heads, _, width = arrays[0].shape
            self.pools[name] = pool = np.full((1, heads, len(pages) * self.page, width), np.nan)
            for array, table in zip(arrays, tables, strict=True):
                pool[:, :, self._slots(table, np.arange(array.shape[2]))] = array

    def _slots(self, entries: NDArray[np.int64], keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where keys lie in a pool, given the table's entries from the first one's page on."""
        pages, within = np.divmod(keys, self.page)
        return np.asarray(entries[pages - pages[0]] * self.page + within)

    def run(self, launch: Launch, work: WorkTile, watch: Watch) -> None:
        arithmetic = ARITHMETIC[launch.compute]
        place, kept = work_tile_place(launch, work), arithmetic.kept_by(launch)
        with self._room(place, launch.prologue + launch.epilogue, kept):
            self._move(launch.prologue, work, place)
            arithmetic.start(self._operands(launch, work, place, kept))
            watch("prologue", launch, place, self.tiles)
            loads = [move for move in launch.main_loop if move.kind == "load"]
            stores = [move for move in launch.main_loop if move.kind != "load"]
            working = kept + arithmetic.per_iteration
            for iteration in iteration_places(launch, place, work.iterations):
                with self._room(iteration, launch.main_loop, arithmetic.per_iteration):
                    self._move(loads, work, iteration)
                    watch("loads", launch, iteration, self.tiles)
                    arithmetic.iteration(self._operands(launch, work, iteration, working))
                    self._move(stores, work, iteration)
                    watch("iteration", launch, iteration, self.tiles)
            operands = self._operands(launch, work, place, kept)
            if launch.joined:
                self._join(launch, work, place, operands)
            else:
                arithmetic.finish(operands)
            if stores_results(launch, work):
                self._move(launch.epilogue, work, place)
            watch("epilogue", launch, place, self.tiles)

    def _join(self, launch: Launch, work: WorkTile, place: Place, operands: Operands) -> None:
        """A split sends its output and its log-sum-exp. When all have come, they are combined."""
        output = operands.results[0].copy()
        part = [output, np.zeros_like(output[..., :1])]
        ARITHMETIC[launch.compute].finish(operands._replace(results=part))
        self.sent.append(part)
        self.fast.send(sent_elements(launch, work, place))
        if stores_results(launch, work):
            parts = [np.stack(each) for each in zip(*self.sent, strict=True)]
            ARITHMETIC["combine"].finish(operands._replace(loaded=parts))
            self.sent = []

    @contextmanager
    def _room(
        self, place: Place, moves: Iterable[Move], working: Iterable[Tensor]
    ) -> Iterator[None]:
        shapes, before = place.shapes(moves, working), self.tiles
        with self.fast.holding(elements(shapes)):
            self.tiles = {name: np.zeros(shape) for name, shape in shapes.items()} | before
            yield
            self.tiles = before

    def _move(self, moves: Iterable[Move], work: WorkTile, place: Place) -> None:
        for kind, tensor, sliced in moves:
            index = tuple(slice(axis.start, axis.stop) for axis in place.tile(tensor, sliced))
            tile = self.tiles[tensor.name]
            if tensor.name in self.pools:
                entries = self.tiles[self.page_table.name].ravel().astype(np.int64)
                slots = self._slots(entries, np.array(place.keys))
                tile[...] = self.pools[tensor.name][:, index[1], slots, index[3]]
            elif tensor == self.page_table:  # entries past the table's end are never used
                found = self._array(tensor, work.sequence)[:, :, index[2]]
                tile[:, :, : found.shape[2]] = found
            elif kind == "load":
                tile[...] = self._array(tensor, work.sequence)[index]
            else:
                slow = self._array(tensor, work.sequence)[index]
                slow[...] = tile if kind == "store" else slow + tile
            self.fast.transfer(kind, tensor.name)

    def _array(self, tensor: Tensor, sequence: int) -> Array:
        """New arrays hold NaN, so that a schedule which reads one too early is found out."""
        if tensor.name not in self.slow:
            p = self.problem
            self.slow[tensor.name] = []
            for mask, count in p.sequences:
                rows = (p.heads, mask.n) if tensor.rows == "query" else (p.kv_heads, mask.n_kv)
                columns = mask.n_kv if tensor.columns == "key" else tensor.width
                self.slow[tensor.name] += list(
                    np.full((count, self.parts[tensor.name], *rows, columns), np.nan)
                )
        return self.slow[tensor.name][sequence]

    def _operands(
        self, launch: Launch, work: WorkTile, place: Place, working: Iterable[Tensor]
    ) -> Operands:
        def view(tensor: Tensor) -> Array:
            tile = self.tiles[tensor.name]
            return tile if len(tile) > 1 else tile[0]

        moves = launch.prologue + launch.main_loop + launch.epilogue
        held = [move for move in moves if move.tensor.name in self.tiles]
        added, beside = None, (score_input(self.problem), self.page_table)
        if beside[0] and beside[0].name in self.tiles:
            added = view(beside[0])
        loads = [m.tensor for m in held if m.kind == "load" and m.tensor not in beside]
        loaded, keys = list(map(view, loads)), tensors(self.problem).k
        of_keys = [t for t in loads if t.rows == "key"]
        if ARITHMETIC[launch.compute].fused and [t.name for t in of_keys] == [keys.name]:
            after = loads.index(of_keys[0]) + 1  # a latent V is a view of K
            loaded.insert(after, view(keys)[..., : self.problem.d_v])
        changes = self.changes[work.sequence] if self.changes else UNCHANGED
        return Operands(
            loaded,
            [view(move.tensor) for move in held if move.kind != "load"],
            [view(tensor) for tensor in working],
            ScoreTile(self.problem, place, work.sequence, changes, added),
            place.columns,
            self.problem.d**-0.5,
            launch.outer == "key",
        )
