"""What the time model says about a configuration on a long problem, per iteration and per row.

Those figures hardly depend on the lengths, so they are kept, and scaled to a problem by counting.
The model's own functions then deal out its work tiles and time its phases.

Past 1,024, lengths between the same two multiples of 16 share a plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import gcd, inf
from operator import attrgetter
from typing import Any, NamedTuple

from iosim.algorithms import Algorithm, as_run, variants
from iosim.algorithms.layout import MAX_CLUSTER, clustered_blocks
from iosim.core.checks import MAX_SIZE
from iosim.core.fields import CacheState, KvLayout, ScoreChanges, fields_of
from iosim.core.launch import Tiles
from iosim.core.problem import Problem
from iosim.hardware.datasheet import Gpu
from iosim.perf.block_timing import smooth_max
from iosim.perf.fitted import SHARPNESS
from iosim.perf.l2 import hbm_traffic
from iosim.perf.roofline import (
    LaunchTime,
    first_loads_us,
    hbm_cost,
    hbm_time_us,
    join_us,
    launch_time,
    run_phases,
)
from iosim.perf.traffic import LaunchTraffic, launch_traffic
from iosim.perf.visits import longest_loop, masked_visits
from iosim.perf.waves import Phase, equal_waves, unequal_estimate
from iosim.prediction.fits import choose_fit, overrides_version
from iosim.prediction.totals import compulsory_bytes

SHORT = 64  # up to this many queries, sizes and sketches are made for that very length
_LONG = 2**15 - 1  # every tile size leaves a ragged end, as on most problems
# A sketch serves all problems that differ only in their sizes and in what their mask hides.
_TRAITS = (
    "d",
    "d_v",
    "dtype",
    "tf32",
    "pass_",
    "causal",
    "dense_mask",
    *fields_of(KvLayout, ScoreChanges, CacheState),
)
_traits = attrgetter(*_TRAITS)

TimedLaunches = list[tuple[LaunchTraffic, LaunchTime]]
# A main launch's work tiles, and their mean and greatest iterations, without splits.
Count = tuple[int, float, int]
SplitChoice = tuple[int, int]  # the splits of the longest sequence, and the work tiles that result


def _timed_launches(
    kernel: Algorithm, tiles: Tiles, problem: Problem, gpu: Gpu, pass_: str
) -> TimedLaunches:
    """The time model, without its two slow parts. In place of the model of the last cache, a launch
    finds only scratch there. A causal launch has its end estimated."""
    launches = as_run(kernel, kernel.method(pass_).stages(problem, gpu, tiles), problem)
    chosen, timed = choose_fit(kernel, pass_, launches, gpu), []
    for launch in launches:
        counts = launch_traffic(launch)
        outer_us = hbm_traffic([counts], gpu)[0].outer_us if len(gpu.caches) > 1 else 0.0
        if counts.iterations:
            hbm_bytes = compulsory_bytes(problem, pass_), 0
        elif any(move.tensor.role != "scratch" for move in launch.prologue):
            kept_bytes = gpu.last_cache.size_bytes // 2
            hbm_bytes = counts.loaded_bytes, max(0, counts.stored_bytes - kept_bytes)
        else:
            hbm_bytes = 0, 0
        k = chosen.constants(launch, problem)
        time = launch_time(counts, hbm_bytes, gpu, k, played_waves=0, outer_us=outer_us)
        timed.append((counts, time))
    return timed


class ProblemTotals(NamedTuple):
    """What a problem asks of any kernel, over all heads."""

    problem: Problem
    pairs: int  # that the mask keeps
    queries: int
    keys: int
    hbm_us: float  # for the compulsory bytes

    @classmethod
    def of(cls, problem: Problem, gpu: Gpu, pass_: str) -> ProblemTotals:
        domain = problem.domain
        hbm_us = hbm_time_us(compulsory_bytes(problem, pass_), 0, gpu)
        return cls(problem, domain.visible_pairs(), domain.queries, domain.keys, hbm_us)


class Sketch:
    """One size of one kernel, timed on the problem `long`."""

    def __init__(self, kernel: Algorithm, tiles: Tiles, long: ProblemTotals, gpu: Gpu, pass_: str):
        self.kernel, self.tiles, self.sms, self._on = kernel, tiles, gpu.sms, (long, gpu, pass_)
        split = Tiles(*tiles[:2], 2)
        self.can_split = not kernel.method(pass_).why_unlaunchable(long.problem, gpu, split)
        self.balances = kernel.method(pass_).balances
        timed = _timed_launches(kernel, tiles, long.problem, gpu, pass_)
        counts, time = max(timed, key=lambda pair: pair[0].executed_flops)
        main, timing, self.k, self.occupancy = (
            counts.launch,
            time.timing,
            time.constants,
            time.occupancy,
        )
        # How a launch ends matters when it is short, and then all its heads are in one group.
        self.main = main._replace(heads_per_group=MAX_SIZE)
        self.clustered = clustered_blocks(main, MAX_CLUSTER, gpu) * self.balances
        self.hbm_cost = hbm_cost(main, self.k)
        self._copies = main.splits * main.slices()
        self.timings = {blocks: timing.on_sm(blocks) for blocks in range(1, time.occupancy + 1)}
        # The part of a prologue and epilogue that other blocks hide, but not at the start.
        alone_us = timing.ends_us + timing.wait_us
        self.first_us = {
            b: max(0.0, alone_us - rest_us) for b, (_, rest_us) in self.timings.items()
        }
        # What an iteration takes from the card's clock and L2, and a pair from the whole card.
        self.power_us = time.power_us / counts.iterations
        self.l2_us = time.l2_us / counts.iterations
        each_us = self.timings[time.occupancy][0] / (time.occupancy * gpu.sms) + self.power_us
        self.pair_us = each_us * counts.iterations / long.pairs
        rows = {"query": long.queries, "key": long.keys}
        self.fill_us, self.burst_us = (
            timing.fill_us,
            time.burst_us / rows[main.outer] / tiles.splits,
        )
        # Starts and other launches: a fixed time, and one for each pair, row of Q and row of K.
        self.fixed_us = -self.first_us[time.phases[0][0].blocks_per_sm]
        rows_us, self.others_us = dict.fromkeys(rows, 0.0), 0.0
        for counts, time in timed:
            self.fixed_us += time.start_us
            if counts.launch is main:
                continue
            self.fixed_us += time.timing.wait_us
            if counts.executed_flops:
                self.others_us += (time.time_us - time.start_us) / long.pairs
            else:
                rows_us[counts.launch.outer] += max(time.l2_us, time.hbm_us)
        self.query_us, self.key_us = rows_us["query"] / long.queries, rows_us["key"] / long.keys
        self.growth = 0.0, 0.0, 0.0  # of those three, with each further split
        self.empty_us = self.fixed_us + self.fill_us + self.timings[1][1]  # without any iteration

    @cached_property
    def split(self) -> Sketch:
        """The same configuration with splits, and a launch that combines them."""
        counts = MAX_CLUSTER + 2 if self.clustered else 2, 34
        few, many = (Sketch(self.kernel, Tiles(*self.tiles[:2], s), *self._on) for s in counts)
        more = counts[1] - counts[0]
        few.growth = (
            (many.fixed_us - few.fixed_us) / more,
            (many.query_us - few.query_us) / more,
            (many.key_us - few.key_us) / more,
        )
        return few

    def joins(self, count: Count, cut: SplitChoice) -> bool:
        """Whether those splits need no further launch. This very sketch then times them."""
        splits, work_tiles = cut
        fitting = self.clustered and clustered_blocks(self.main, splits, self._on[1])
        return count[0] * splits == work_tiles <= fitting

    def time_us(
        self, load: ProblemTotals, count: Count, cut: SplitChoice, limit_us: float
    ) -> float:
        """The pass's time. If a bound is over `limit_us`, that bound, or infinity if it only grows
        with the splits."""
        problem, pairs, queries, keys, reads_us = load
        (whole, mean, longest), (most_splits, work_tiles) = count, cut
        splits = work_tiles / whole
        sms, occupancy, (a, b, c) = self.sms, self.occupancy, self.growth
        ends_us = (
            self.fixed_us + pairs * self.others_us + queries * self.query_us + keys * self.key_us
        )
        own = self.tiles.splits
        ends_us += (most_splits - own) * a + (splits - own) * (queries * b + keys * c)
        burst_us = self.burst_us * (queries if self.main.outer == "query" else keys)
        if own > 1:
            burst_us *= splits
        elif most_splits > 1:  # in a cluster
            ends_us += join_us(queries / whole * self.main.epilogue[0].tensor.row_bytes)
        hbm_us, total = reads_us * self.hbm_cost, whole * mean
        card_us = smooth_max(total * self.l2_us, hbm_us, SHARPNESS.card)
        ramp_us = min(self.k.ramp_us, hbm_us)
        if ends_us + max(card_us + ramp_us, pairs * self.pair_us + burst_us) > limit_us:
            return inf
        run = self.main.run_length(most_splits)
        average, most = mean / splits, -(-longest // (most_splits * run)) * run
        turns, slots = -(-work_tiles // sms), sms * occupancy
        blocks = turns if turns < occupancy else occupancy  # on the fullest SM
        each_us, rest_us = self.timings[blocks]
        ends_us += self.first_us[blocks]
        slowed_us = total * self.power_us + burst_us
        fill_us = self.fill_us + first_loads_us(reads_us, work_tiles, total, slots)
        rounds = (turns if mean == longest else work_tiles / sms) / blocks
        own_us = max(rounds * (average * each_us + rest_us), most * self.timings[1][0])
        if (bound_us := ends_us + own_us + slowed_us + fill_us) > limit_us:
            return bound_us
        ends = rest_us / each_us
        if mean == longest:
            dealt = equal_waves(work_tiles, sms, occupancy, (most + ends) / (average + ends))
        elif problem.lengths or problem.is_irregular:
            rounds = max(work_tiles / slots, (most + ends) / (average + ends))
            dealt = [Phase(rounds, work_tiles / rounds, blocks)]
        else:
            sizes = (work_tiles, most_splits, average, ends, sms, occupancy)
            dealt = [unequal_estimate(self.main, problem.domain, *sizes)]
        shares = (average, slowed_us / work_tiles, card_us / work_tiles, 0.0, fill_us, ramp_us)
        return ends_us + run_phases(dealt, self.timings, *shares, sms, self.k.uneven_cost)[0]

    def count(self, problem: Problem) -> Count:
        main = self.main
        tile_q, tile_k = main.tile_q, main.tile_k
        if main.outer == "query":
            outer, inner, length, turns = tile_q, tile_k, problem.n_kv, 1
        else:  # under a key tile, GQA heads take turns
            outer, inner, length, turns = tile_k, tile_q, problem.n, main.heads_per_tile
        if problem.window:
            length = min(length, problem.window + outer + inner - gcd(outer, inner) - 1)
        longest, tiles, visited = -(-length // inner), 0, 0
        for mask, count in problem.sequences:
            tiles += main.outer_tiles(mask) * count
        work_tiles = tiles * problem.heads // main.heads_per_tile * self._copies
        if problem.is_irregular and main.skips_masked:
            masks, tiles = (
                problem.domain.head_masks(main.heads_per_tile),
                work_tiles // self._copies,
            )
            visited = max(1, sum(masked_visits(m, tile_q, tile_k)[0] * n for m, n in masks))
            longest = max(1, *(longest_loop(m, main.outer, tile_q, tile_k) for m, _ in masks))
        elif problem.causal or problem.lengths:
            for mask, count in problem.sequences:
                visited += masked_visits(mask, tile_q, tile_k)[0] * count
            if tiles == problem.batch and not problem.lengths:  # one each, so they are all alike
                longest = max(1, visited // tiles)
        else:
            visited = tiles * longest
        return work_tiles, visited / tiles * turns, longest * turns


def sketches(kernels: Sequence[Algorithm], problem: Problem, gpu: Gpu, pass_: str) -> list[Sketch]:
    """Of every option and size that can run. The fastest on a long problem come first."""
    if problem.linear:  # they count pairs of tokens. Its rules have shortlists
        return []
    n = problem.n if problem.n <= SHORT else _LONG
    version = overrides_version()
    return _sketches(tuple(kernels), n, problem.group, _traits(problem), gpu, pass_, version)


@lru_cache(maxsize=1024)
def _sketches(
    kernels: tuple[Algorithm, ...],
    n: int,
    group: int,
    traits: Any,
    gpu: Gpu,
    pass_: str,
    version: object,
) -> list[Sketch]:
    given = dict(zip(_TRAITS, traits, strict=True))
    long = Problem(n, n_kv=_LONG, batch=1, heads=group, kv_heads=1, **given)
    load = ProblemTotals.of(long, gpu, pass_)
    found = [
        Sketch(variant, tiles, load, gpu, pass_)
        for kernel in kernels
        for variant in variants(kernel, pass_)
        for tiles in variant.method(pass_).candidates(long, gpu)
    ]
    return sorted(found, key=attrgetter("pair_us"))
