"""The configurations that can run a pass, and the search for the fastest.

`tune` costs all the `candidates`. The planner has a tenth of a millisecond, so it times their
sketches, and skips those that a lower bound rules out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter, itemgetter
from typing import Any

from iosim.algorithms import Algorithm, as_run
from iosim.core.fields import FIELDS
from iosim.core.launch import Tiles
from iosim.core.problem import Problem
from iosim.hardware.datasheet import Gpu
from iosim.perf.launches import Run, launch_costs
from iosim.prediction.fits import choose_fit, overrides_version
from iosim.prediction.sketch import ProblemTotals, sketches
from iosim.prediction.splits import cuts

_OTHERS = [name for name in FIELDS if name not in ("n", "n_kv")]
_but_lengths = attrgetter(*_OTHERS)

Candidate = tuple[Algorithm, Tiles]
Sketched = tuple[float, Candidate]  # with its sketch's time

# Sketches only guess how varlen or block-sparse work tiles share out, and the few long ones of a
# backward pass. So there the model itself weighs the best, within this factor.
IN_DOUBT, DOUBT_FACTOR = 4, 1.2
# They also only estimate how a causal launch ends, which matters if it has a few waves, or so few
# work tiles that they are split: so many queries for each SM. Then the model weighs two ways to cut
# them, if they are within this factor. So it does under a window, with up to a few waves.
FEW_WAVES, FEW_TILES, CAUSAL_DOUBT_FACTOR = range(256, 768), range(1, 16), 1.04


def candidates(
    kernels: Sequence[Algorithm], problem: Problem, gpu: Gpu, pass_: str
) -> Iterator[Candidate]:
    """Every option and size of these kernels that can run, with each split worth trying."""
    for sketch in sketches(kernels, problem, gpu, pass_):
        for splits, _ in cuts(sketch, problem, sketch.count(problem)):
            tiles = sketch.tiles._replace(splits=splits)
            if not sketch.kernel.method(pass_).why_unlaunchable(problem, gpu, tiles):
                yield sketch.kernel, tiles


def quickest_of(options: Sequence[Candidate], problem: Problem, gpu: Gpu, pass_: str) -> Candidate:
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda option: _time_us(option, problem, gpu, pass_))


def _time_us(option: Candidate, problem: Problem, gpu: Gpu, pass_: str) -> float:
    """By the whole model."""
    kernel, tiles = option
    launches = as_run(kernel, kernel.method(pass_).stages(problem, gpu, tiles), problem)
    chosen = choose_fit(kernel, pass_, launches, gpu)
    runs = [Run(launch, chosen.constants(launch, problem)) for launch in launches]
    return sum([one.time.time_us for one in launch_costs(runs, gpu, bool(problem.warm_l2))])


def _weighed(
    ranked: Sequence[Sketched], count: int, problem: Problem, gpu: Gpu, pass_: str
) -> Candidate | None:
    """The model's choice among the first `count`. If they miss L2, which sketches leave out, it
    goes on to those whose sketches are still faster."""
    if len(ranked) < 2:
        return ranked[0][1] if ranked else None
    best_us, best = math.inf, None
    for rank, (sketched_us, option) in enumerate(ranked):
        if rank >= count and sketched_us >= best_us:
            break
        if (time_us := _time_us(option, problem, gpu, pass_)) < best_us:
            best_us, best = time_us, option
    return best


def fastest(
    kernels: Sequence[Algorithm], problem: Problem, gpu: Gpu, pass_: str
) -> Candidate | None:
    """The best of the `candidates`, or None if there is none."""
    if problem.lengths or problem.is_irregular:
        in_doubt = nearly_best(kernels, problem, gpu, pass_, DOUBT_FACTOR)
        found = _weighed(in_doubt, IN_DOUBT, problem, gpu, pass_)
    else:
        call = _coarse(problem.n), _coarse(problem.n_kv), _but_lengths(problem)
        found = _remembered(tuple(kernels), call, gpu, pass_, overrides_version())
    if found and found[0].method(pass_).why_unlaunchable(
        problem, gpu, found[1]
    ):  # at these very lengths
        able = list(candidates(kernels, problem, gpu, pass_))
        return quickest_of(able, problem, gpu, pass_) if able else None
    return found


def _coarse(length: int) -> int:
    """Tiles are multiples of 16, so the lengths between two multiples are cut alike. A sweep or a
    growing KV cache then searches once for all of them. Over a long sequence only the usual tiles'
    multiples, of 64, change which is the fastest."""
    if length > 8192 and length % 64:
        return length | 63
    return length | 15 if length > 1024 and length % 16 else length


@lru_cache(maxsize=256)
def _short(others: tuple[Any, ...]) -> Problem:
    return Problem(1, **dict(zip(_OTHERS, others, strict=True)))


@lru_cache(maxsize=4096)
def _remembered(
    kernels: tuple[Algorithm, ...], call: Any, gpu: Gpu, pass_: str, version: object
) -> Candidate | None:
    n, n_kv, others = call
    problem = _short(others).with_lengths(n, n_kv)
    queries_per_sm = problem.batch * problem.heads * problem.n // gpu.sms
    factor = 1.0
    if pass_ == "backward":
        factor = DOUBT_FACTOR
    elif (problem.window and queries_per_sm < FEW_WAVES.stop) or (
        problem.causal and (queries_per_sm in FEW_WAVES or queries_per_sm in FEW_TILES)
    ):
        factor = CAUSAL_DOUBT_FACTOR
    distinct: dict[object, Sketched] = {}
    for us, (kernel, tiles) in nearly_best(kernels, problem, gpu, pass_, factor):
        # A window's work tiles run in waves, whose number may turn on tile_k too.
        cut = tiles if problem.window else (tiles.tile_q, tiles.splits)
        distinct.setdefault(cut, (us, (kernel, tiles)))
    found = _weighed([*distinct.values()], 2, problem, gpu, pass_)
    return _with_fewer_splits(found, problem, gpu, pass_) if found else None


def _with_fewer_splits(found: Candidate, problem: Problem, gpu: Gpu, pass_: str) -> Candidate:
    """Sketches do not see that SMs which one launch leaves idle may go to one that overlaps it."""
    kernel, tiles = found
    if pass_ != "backward" or tiles.splits == 1:
        return found
    if not any(launch.overlaps for launch in kernel.method(pass_).stages(problem, gpu, tiles)):
        return found
    options = (o for o in candidates([kernel], problem, gpu, pass_) if o[1].splits <= tiles.splits)
    return quickest_of([found, *options], problem, gpu, pass_)


def nearly_best(
    kernels: Sequence[Algorithm], problem: Problem, gpu: Gpu, pass_: str, factor: float
) -> list[Sketched]:
    """Those whose sketches are within `factor` of the fastest, which comes first."""
    ranked = sorted(_sketched(kernels, problem, gpu, pass_, factor), key=itemgetter(0))
    return [(us, candidate) for us, candidate in ranked if us <= factor * ranked[0][0]]


def _sketched(
    kernels: Sequence[Algorithm], problem: Problem, gpu: Gpu, pass_: str, factor: float
) -> Iterator[Sketched]:
    """The candidates, with their times, that take under `factor` times all those before them."""
    limit_us, load = math.inf, ProblemTotals.of(problem, gpu, pass_)
    for sketch in sketches(kernels, problem, gpu, pass_):
        if (work_us := load.pairs * sketch.pair_us) > limit_us:
            return  # and so are all that follow
        if sketch.fixed_us + work_us > limit_us or sketch.empty_us > limit_us:
            continue
        count = sketch.count(problem)
        for cut in cuts(sketch, problem, count):
            splits, longest = cut[0], count[2]
            form = sketch if splits == 1 or sketch.joins(count, cut) else sketch.split
            if form.empty_us > limit_us:
                break
            if form.empty_us + -(-longest // splits) * form.timings[1][0] > limit_us:
                continue
            time_us = form.time_us(load, count, cut, limit_us)
            if time_us < limit_us:
                limit_us = min(limit_us, time_us * factor)
                yield time_us, (sketch.kernel, Tiles(*sketch.tiles[:2], splits))
            elif time_us == math.inf:
                break
