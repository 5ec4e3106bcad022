"""Choices that several algorithms make in the same way: padding, occupancy, order, splits."""

from __future__ import annotations

from functools import cache
from itertools import pairwise
from math import gcd
from typing import TYPE_CHECKING

from iosim.algorithms.method import MAX_REGISTERS
from iosim.core.checks import MAX_SIZE
from iosim.core.domain import Domain
from iosim.core.launch import Launch
from iosim.core.masks import ceil_div
from iosim.core.problem import Problem

if TYPE_CHECKING:
    from iosim.hardware.datasheet import Gpu

WARP = 32
MAX_CLUSTER = 8  # blocks
_MOST_JOINED_ROWS = 64
MAX_KERNEL_DEPTH = 256  # the columns of O for which a thread has registers


def depth(problem: Problem) -> int:
    """The wider of `depths`."""
    return padded(problem.d) if problem.d == problem.d_v else max(depths(problem))


def depths(problem: Problem) -> tuple[int, int]:
    """d and d_v as the tensor cores see them. The missing columns are zeros, and never loaded."""
    if problem.d == problem.d_v:
        return (padded(problem.d),) * 2
    return ceil_div(problem.d, 64) * 64, ceil_div(problem.d_v, 64) * 64


def padded(d: int) -> int:
    return 64 if d <= 64 else 128 if d <= 128 else ceil_div(d, 256) * 256


def kv_depth(problem: Problem) -> int:
    """The columns of K and V that shared memory holds for one key."""
    key_depth, value_depth = depths(problem)
    return key_depth if problem.latent else key_depth + value_depth


def wgmma_depths(problem: Problem) -> tuple[int, int]:
    """Hopper's 16-bit GEMMs come in every multiple of 16."""
    if problem.dtype == "fp8":
        return depths(problem)
    return -(-problem.d // 16) * 16, -(-problem.d_v // 16) * 16


def kernel_depth(problem: Problem) -> int:
    """The width for which a thread needs accumulators."""
    return min(depths(problem)[1], MAX_KERNEL_DEPTH)


def page_box(problem: Problem, tile_k: int) -> int:
    """A tile of keys is made of runs of so many, each within one page."""
    return gcd(problem.page_size or 0, tile_k)


def column_groups(problem: Problem) -> int:
    """The warps or warpgroups that share out a wide O, as of latent attention."""
    return ceil_div(problem.d_v, MAX_KERNEL_DEPTH)


@cache
def register_budget(needed: int, threads: int) -> int:
    """All the registers that a thread can have without costing the SM a block."""
    warps_per_scheduler = max(1, 16384 // (WARP * ceil_div(needed, 8) * 8))
    blocks = max(1, 4 * warps_per_scheduler * WARP // threads)
    warps_per_scheduler = ceil_div(blocks * threads, 4 * WARP)
    return min(MAX_REGISTERS, 16384 // (WARP * warps_per_scheduler) // 8 * 8)


def heads_per_group(problem: Problem, gpu: Gpu, streamed_bytes: int, sharing: int = 1) -> int:
    """How many heads take turns, tile by tile.

    Equal work tiles go head by head, so that blocks that run together stream the same data. Unequal
    ones should go longest first, or the last long one runs alone; but then many heads stream at
    once. So heads are sorted in groups whose data fits a third of L2. `sharing` heads stream the
    same `streamed_bytes`.
    """
    fitting = max(1, gpu.l2_bytes // 3 // streamed_bytes)
    if not problem.causal:
        if not problem.lengths or not problem.kv_lengths:
            return 1
        alike = min(min(problem.lengths) / problem.n, min(problem.kv_lengths) / problem.n_kv)
        fitting = max(1, round(fitting * min(1, 2 * (1 - alike))))  # nearly equal: head by head
    is_cut = problem.lengths and (fitting < problem.kv_heads or not problem.causal)
    streams = problem.kv_heads * (1 if is_cut else problem.batch)  # varlen cuts all sequences alike
    return ceil_div(streams, ceil_div(streams, fitting)) * sharing


def in_full_groups(launch: Launch, problem: Problem, gpu: Gpu) -> Launch:
    """The last group of heads ends a causal launch. If it has too few work tiles for the card, or
    far fewer than the others, its longest runs alone. That costs more than a group that is too
    large for L2, so this takes the nearest size that leaves no such group."""
    if not problem.causal or problem.lengths or problem.n_kv >= 4 * problem.n:  # nearly equal
        return launch
    units = problem.batch * problem.heads // launch.heads_per_tile
    least = ceil_div(
        gpu.sms * 19 // 20, launch.outer_tiles(problem.sequences[0][0]) * launch.splits
    )
    wanted = min(units, max(least, launch.heads_per_group))
    nearest = (wanted + away * sign for away in range(units) for sign in (-1, 1))
    size = next(
        size
        for size in nearest
        if size >= min(least, units) and not 0 < units % size < max(least, 0.8 * size)
    )
    return launch._replace(heads_per_group=size)


def splits_by_length(problem: Problem) -> bool:
    """Whether its sequences differ in their keys, and their work follows those."""
    return bool(problem.lengths) and not (problem.window or problem.is_irregular)


def balanced(launches: tuple[Launch, ...], problem: Problem) -> tuple[Launch, ...]:
    """Evens out a varlen batch's work tiles. The longest sequence has all the splits, and a shorter
    one fewer. With one query tile each, nothing is read twice, so all of them go longest first."""
    if not problem.lengths:
        return launches
    main, rest = launches[0]._replace(uses_tile_table=True), launches[1:]
    if problem.n <= main.tile_q:
        main = main._replace(heads_per_group=MAX_SIZE)
    if main.splits == 1 or not splits_by_length(problem):
        return main, *rest
    keys = ceil_div(problem.n_kv, main.tile_k * main.splits) * main.tile_k
    return tuple(launch._replace(split_keys=keys) for launch in (main, *rest))


@cache
def packings(group: int, rows: int) -> tuple[int, ...]:
    """How many of a group's heads can share a tile of so many rows, the most first."""
    return tuple(heads for heads in range(min(group, rows), 0, -1) if group % heads == 0)


def query_tile_count(domain: Domain, tile_q: int) -> int:
    return sum(count * ceil_div(mask.n, tile_q) for mask, count in domain.sequences)


def with_pdl(launches: tuple[Launch, ...], gpu: Gpu) -> tuple[Launch, ...]:
    """Where it can, each launch of a pass starts while the one before it runs. A main loop whose
    blocks can share an SM does not: they would crowd onto the first SMs that come free."""
    if len(launches) == 1 or "dependent_launch" not in gpu.architecture.features:
        return launches
    dependent = [False, *(not s.main_loop or s.block.per_sm(gpu) == 1 for s in launches[1:]), False]
    return tuple(
        launch._replace(dependent=own, leads=next_one)
        for launch, (own, next_one) in zip(launches, pairwise(dependent), strict=True)
    )


def inbox_bytes(problem: Problem, rows: int, splits: int) -> int:
    """The shared memory in which a block of a cluster gets the parts of its share of the rows."""
    return (rows + MAX_CLUSTER) * (depths(problem)[1] + 8) * 2 * (splits > 1)


def clustered_blocks(main: Launch, size: int, gpu: Gpu) -> int:
    """How many blocks are sure of an SM each, in clusters of that size. A cluster keeps to one GPC,
    and those differ: an H100's 132 SMs hold 66 pairs, but 30 clusters of four or 17 of six.
    With a tall tile there are none: its rows take longer from SM to SM than through L2."""
    if main.tile_q * main.heads_per_tile > _MOST_JOINED_ROWS:
        return 0
    if "clusters" not in gpu.architecture.features or not 1 < size <= MAX_CLUSTER:
        return 0
    return gpu.sms if size == 2 else gpu.sms * 3 // 4
