"""The configurations that can run a pass, and the search for the fastest.

`tune` costs all the `candidates`. The planner has a tenth of a millisecond, so it times their
sketches, and skips those that a lower bound rules out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import itemgetter

from iosim.algorithms import Algorithm
from iosim.core.problem import Problem
from iosim.core.schedule import Tiles
from iosim.hardware.datasheet import Gpu
from iosim.perf.sketch import Load, launches, sketches
from iosim.perf.splits import cuts
from iosim.perf.waves import MOST_PLAYED_WAVES

Candidate = tuple[Algorithm, Tiles]

# Sketches only guess how varlen or block-sparse work tiles share out, and the few long ones of a
# causal backward pass with GQA. So there the model itself weighs the best few, within this factor.
IN_DOUBT, DOUBT_FACTOR = 4, 1.2
# They also only estimate how a causal launch ends, which matters if it has a few waves: so many
# queries for each SM. Then the model weighs two ways to cut them, if they are within this factor.
FEW_WAVES, CAUSAL_DOUBT_FACTOR = range(256, 768), 1.04


def candidates(
    kernels: Sequence[Algorithm], problem: Problem, gpu: Gpu, pass_: str
) -> Iterator[Candidate]:
    """Every option and size of these kernels that can run, with each split worth trying."""
    for sketch in sketches(kernels, problem, gpu, pass_):
        for splits, _ in cuts(sketch, problem, sketch.count(problem)):
            tiles = sketch.tiles._replace(splits=splits)
            if not sketch.kernel.method(pass_).refusal(problem, gpu, tiles):
                yield sketch.kernel, tiles


def quickest_of(options: Sequence[Candidate], problem: Problem, gpu: Gpu, pass_: str) -> Candidate:
    def time_us(option: Candidate) -> float:
        timed = launches(*option, problem, gpu, pass_, MOST_PLAYED_WAVES)
        return sum([time.time_us for _, time in timed])

    return min(options, key=time_us) if len(options) > 1 else options[0]


def fastest(
    kernels: Sequence[Algorithm], problem: Problem, gpu: Gpu, pass_: str
) -> Candidate | None:
    """The best of the `candidates`, or None if there is none."""
    if problem.lengths or problem.is_irregular:
        in_doubt = _nearly_best(kernels, problem, gpu, pass_, DOUBT_FACTOR)[:IN_DOUBT]
        found = quickest_of(in_doubt, problem, gpu, pass_) if in_doubt else None
    else:
        alike = problem.with_lengths(_coarse(problem.n), _coarse(problem.n_kv))
        found = _remembered(tuple(kernels), alike, gpu, pass_)
    if found and found[0].method(pass_).refusal(problem, gpu, found[1]):  # at these very lengths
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


@lru_cache(maxsize=4096)
def _remembered(
    kernels: tuple[Algorithm, ...], problem: Problem, gpu: Gpu, pass_: str
) -> Candidate | None:
    queries_per_sm = problem.batch * problem.heads * problem.n // gpu.sms
    count, factor = 2, 1.0
    if problem.causal and pass_ == "backward" and problem.group > 1:
        count, factor = IN_DOUBT, DOUBT_FACTOR
    elif problem.causal and queries_per_sm in FEW_WAVES:
        factor = CAUSAL_DOUBT_FACTOR
    distinct: dict[tuple[int, int], Candidate] = {}
    for kernel, tiles in _nearly_best(kernels, problem, gpu, pass_, factor):
        distinct.setdefault((tiles.tile_q, tiles.splits), (kernel, tiles))
    return quickest_of([*distinct.values()][:count], problem, gpu, pass_) if distinct else None


def _nearly_best(
    kernels: Sequence[Algorithm], problem: Problem, gpu: Gpu, pass_: str, factor: float
) -> list[Candidate]:
    """Those whose sketches are within `factor` of the fastest, which comes first."""
    ranked = sorted(_sketched(kernels, problem, gpu, pass_, factor), key=itemgetter(0))
    return [candidate for us, candidate in ranked if us <= factor * ranked[0][0]]


def _sketched(
    kernels: Sequence[Algorithm], problem: Problem, gpu: Gpu, pass_: str, factor: float
) -> Iterator[tuple[float, Candidate]]:
    """The candidates, with their times, that take under `factor` times all those before them."""
    limit_us, load = math.inf, Load.of(problem, gpu, pass_)
    for sketch in sketches(kernels, problem, gpu, pass_):
        if (work_us := load.pairs * sketch.pair_us) > limit_us:
            return  # and so are all that follow
        if sketch.fixed_us + work_us > limit_us or sketch.empty_us > limit_us:
            continue
        count = sketch.count(problem)
        for cut in cuts(sketch, problem, count):
            splits, longest = cut[0], count[2]
            form = sketch if splits == 1 else sketch.split
            if form.empty_us > limit_us:
                break
            if form.empty_us + -(-longest // splits) * form.paces[1][0] > limit_us:
                continue
            time_us = form.time_us(load, count, cut, limit_us)
            if time_us < limit_us:
                limit_us = min(limit_us, time_us * factor)
                yield time_us, (sketch.kernel, Tiles(*sketch.tiles[:2], splits))
            elif time_us == math.inf:
                break
