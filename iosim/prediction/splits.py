"""The ways to split a kernel's main loop that are worth weighing.

These are no split, 2 to 4 splits, the most that clusters can join, and those that best fill half
the SMs, all of them, one wave or two. A backward pass also tries to fill three or four. A launch of
three waves or more is split only if its sequences differ in length, or to share out a GQA group's
heads in a backward pass.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

from iosim.algorithms.layout import MAX_CLUSTER, splits_by_length
from iosim.algorithms.method import MAX_SPLITS
from iosim.core.masks import ceil_div
from iosim.core.problem import Problem
from iosim.prediction.sketch import Count, Sketch, SplitChoice

_MOST_WAVES = 3  # a launch of equal work tiles that is longer has too short a tail to gain


def cuts(sketch: Sketch, problem: Problem, count: Count) -> Sequence[SplitChoice]:
    """No split, a few, and those that come nearest to filling a whole number of waves."""
    work_tiles, _, iterations = count
    if sketch.can_split and sketch.balances and splits_by_length(problem):
        return _by_length(sketch, problem, count)
    if not sketch.can_split:
        return ((1, work_tiles),)
    # A key tile comes in few sizes, so only its splits can fill the last wave.
    waves, heads = 4 if sketch.main.outer == "key" else 2, sketch.main.run_length(1)
    found = _filling(work_tiles, sketch.sms, sketch.occupancy, heads, waves, sketch.clustered)
    kept = bisect_left(found, (iterations,))
    return found if kept == len(found) else (*found[:kept], (iterations, iterations * work_tiles))


@cache
def _filling(
    work_tiles: int, sms: int, occupancy: int, heads: int, waves: int, clustered: int
) -> Sequence[SplitChoice]:
    """A multiple of the `heads` that a work tile walks in turn cuts its loop most evenly. Sharing
    those out may pay however long the launch, since the fewer it has, the more L2 can serve."""
    is_short = work_tiles < _MOST_WAVES * sms * occupancy
    counts = [splits for splits in range(1, min(heads, MAX_SPLITS) + 1) if heads % splits == 0]
    if is_short or heads > 1:
        counts += [2, 3, 4]
    if is_short:
        filling = [blocks // work_tiles for blocks in _wave_sizes(sms, occupancy, waves)]
        filling.append(min(MAX_CLUSTER, clustered // work_tiles))
        counts += [*filling, *(splits - splits % heads for splits in filling)]
    distinct = {min(splits, MAX_SPLITS) for splits in counts if splits}
    return [(splits, splits * work_tiles) for splits in sorted(distinct)]


def _wave_sizes(sms: int, occupancy: int, waves: int = 2) -> tuple[int, ...]:
    return sms // 2, sms, *(wave * sms * occupancy for wave in range(1, waves + 1))


def _by_length(sketch: Sketch, problem: Problem, count: Count) -> Sequence[SplitChoice]:
    """In a varlen batch a split has at most so many keys. Beside filling waves, those may be all
    of a block's even share of the work, or a part of it."""
    (whole, mean, longest), main = count, sketch.main
    heads = problem.heads // main.heads_per_tile
    sizes = [
        (main.outer_tiles(m) * heads, ceil_div(m.n_kv, main.tile_k)) for m, _ in problem.sequences
    ]

    @cache
    def work_tiles(splits: int) -> int:
        most = ceil_div(longest, splits)
        return sum([tiles * -(-iterations // most) for tiles, iterations in sizes])

    able = range(1, min(longest, MAX_SPLITS) + 1)
    waves = (blocks for blocks in _wave_sizes(sketch.sms, sketch.occupancy) if blocks > whole)
    found = {bisect_left(able, blocks + 1, key=work_tiles) for blocks in waves}
    share = whole * mean / (sketch.sms * sketch.occupancy)
    found |= {min(able[-1], round(longest * parts / share)) for parts in (1, 2, 3)}
    found.add(min(MAX_CLUSTER, able[-1], sketch.clustered // whole))
    fewest = {ceil_div(longest, ceil_div(longest, splits)) for splits in found | {1} if splits}
    return [(splits, work_tiles(splits)) for splits in sorted(fewest)]
