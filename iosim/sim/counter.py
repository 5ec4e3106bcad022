"""Walks a schedule's work tiles and counts their transfers, without the arrays or the arithmetic.

It books the same tiles in the same fast memory as the executor. What has the same shape is booked
together, so the time grows with the work tiles and not with their iterations.
"""

from collections import Counter
from collections.abc import Iterable

from iosim.core.launch import Launch, WorkTile
from iosim.core.masks import Mask, ceil_div
from iosim.sim.arithmetic import ARITHMETIC, Arithmetic
from iosim.sim.fast_memory import FastMemory
from iosim.sim.places import (
    elements,
    iteration_places,
    sent_elements,
    stores_results,
    work_tile_place,
)


def count(launches: Iterable[Launch], fast: FastMemory) -> None:
    """Leave the counts in `fast`. A launch of unknown arithmetic holds only the tiles it moves."""
    for launch in launches:
        alike: dict[tuple[object, ...], WorkTile] = {}
        times: Counter[tuple[object, ...]] = Counter()
        for work in launch.work_tiles():
            shape = _shape(launch, work)
            if not alike:  # so that tiles which do not fit are refused at once
                _book(launch, work, 0, fast)
            alike.setdefault(shape, work)
            times[shape] += 1
        for shape, work in alike.items():
            _book(launch, work, times[shape], fast)


def held_elements(launches: Iterable[Launch]) -> int:
    """The fast memory that a whole work tile needs, without a walk. Sequences must be alike."""
    fast = FastMemory(None)
    for launch in launches:
        mask = Mask(launch.domain.n, launch.domain.n_kv)
        _book(launch, WorkTile(0, 0, mask, 0, 0, 0, range(1)), 0, fast)
    return fast.peak_elements


def _shape(launch: Launch, work: WorkTile) -> tuple[object, ...]:
    """What decides the sizes of its moves. Only the last tile of an axis can be ragged."""
    mask = work.mask
    is_last = work.tile == launch.outer_tiles(mask) - 1
    visits_last = _last_inner_tile(launch, work) in work.iterations
    sizes = mask.n, mask.n_kv, work.column_slice, len(work.iterations)
    return *sizes, is_last, visits_last, work.split if launch.joined else 0


def _last_inner_tile(launch: Launch, work: WorkTile) -> int:
    if launch.outer == "query":
        return ceil_div(work.mask.n_kv, launch.tile_k) - 1
    return ceil_div(work.mask.n, launch.tile_q) - 1


def _book(launch: Launch, work: WorkTile, times: int, fast: FastMemory) -> None:
    arithmetic = ARITHMETIC.get(launch.compute, Arithmetic())
    place, last = work_tile_place(launch, work), _last_inner_tile(launch, work)
    ragged = int(last in work.iterations)
    kept = arithmetic.kept_by(launch)
    with fast.holding(elements(place.shapes(launch.prologue + launch.epilogue, kept))):
        fast.send(times * sent_elements(launch, work, place))
        for move in launch.prologue + launch.epilogue * stores_results(launch, work):
            fast.transfer(move.kind, move.tensor.name, times)
        for tile, iterations in ((0, len(work.iterations) - ragged), (last, ragged)):
            for inner in iteration_places(launch, place, [tile] if iterations else []):
                shapes = inner.shapes(launch.main_loop, arithmetic.per_iteration)
                with fast.holding(elements(shapes)):
                    for move in launch.main_loop:
                        fast.transfer(move.kind, move.tensor.name, times * iterations)
