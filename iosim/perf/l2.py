"""What reaches HBM: the part of some launches' transfers that the caches do not absorb.

A call starts with a cold L2. The first load of a tile misses, unless an earlier launch left it
there. A later one misses with a chance that grows with its distance (`iosim.perf.reuse`). A
stored tile reaches HBM when it is evicted, which for the last of the output is after the call.

A card with further levels behind L2 has each reckoned so, as if it saw all the transfers. The
partitions of the last level pass tiles to each other. Those of an earlier one, each on a die of its
own, do not: a tile is fetched by every die that reads it, and by each launch anew.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from types import SimpleNamespace
from typing import NamedTuple

from iosim.core.masks import ceil_div
from iosim.hardware.architecture import Cache
from iosim.hardware.datasheet import Gpu
from iosim.perf.fitted import CROWDED, L2
from iosim.perf.gathers import reloads
from iosim.perf.reuse import Repeats, repeats, shared_repeats
from iosim.perf.traffic import LaunchTraffic
from iosim.perf.uses import HELD, ONCE, WALKED, Footprint, Use, launch_uses


class LaunchHbm(NamedTuple):
    """One launch's HBM traffic. A write counts for the launch that made the store."""

    read_bytes: int
    write_bytes: int
    sustained_bytes: int  # for calls run back to back: the next call evicts this one's output
    tensors: dict[str, Use]
    outer_us: float = 0.0  # what the levels behind L2 take to serve its misses
    l2_miss_bytes: int = 0  # that L2 reads from the level behind it, if there is one


@dataclass(slots=True)
class Survival:
    """The chance that a line is still in L2 after some distance: near 1 up to the capacity, and
    near 0 beyond it."""

    capacity_bytes: float
    sharpness: float

    def at(self, distance: float) -> float:
        fullness = (distance / self.capacity_bytes) ** self.sharpness
        chance: float = (1 + fullness) ** (-1 - 1 / self.sharpness)
        return chance

    def between(self, one: float, other: float) -> float:
        """The mean over a range of distances."""
        if abs(one - other) <= 1e-3 * one:
            return self.at(one)
        return (self._kept_bytes(one) - self._kept_bytes(other)) / (one - other)

    def _kept_bytes(self, distance: float) -> float:
        """The integral of `at`: how much of the last `distance` bytes is still there."""
        fullness = (distance / self.capacity_bytes) ** self.sharpness
        kept_bytes: float = distance / (1 + fullness) ** (1 / self.sharpness)
        return kept_bytes

    def miss_share(self, repeated: Repeats) -> float:
        return sum([share * (1 - self.at(distance)) for share, distance in repeated])


@dataclass(slots=True)
class _Sweep:
    """A launch's pass over a tensor. `start` and `stop` count L2 bytes since the call began."""

    start: float
    stop: float
    last_share: float  # of the tensor, touched after all the launch's loads
    writer: Use | None = None  # whose stores are not all in HBM yet
    dirty_bytes: float = 0


def hbm_traffic(
    traffic: Sequence[LaunchTraffic], gpu: Gpu, constants: SimpleNamespace = L2
) -> list[LaunchHbm]:
    """Predict each launch's HBM traffic, for launches that run in this order from a cold L2."""
    hbm = _misses(traffic, gpu, gpu.last_cache, constants)
    for inner, outer in reversed([*pairwise(gpu.caches)]):
        for i, counts in enumerate(traffic):
            (missed,) = _misses([counts], gpu, inner, constants)
            outer_us = hbm[i].outer_us + missed.sustained_bytes / outer.gb_per_s / 1e3
            hbm[i] = hbm[i]._replace(outer_us=outer_us, l2_miss_bytes=missed.read_bytes)
    return hbm


def _misses(
    traffic: Sequence[LaunchTraffic], gpu: Gpu, cache: Cache, constants: SimpleNamespace
) -> list[LaunchHbm]:
    dies = 1 if cache is gpu.last_cache else cache.partitions
    clean = Survival(cache.size_bytes, constants.sharpness)
    dirty = Survival(cache.size_bytes * constants.dirty_share, constants.sharpness)
    launches, stop = [], 0.0
    sweeps: dict[str, _Sweep] = {}
    for counts in traffic:
        launch, uses = counts.launch, launch_uses(counts)
        is_per_head = launch.blocks == "per_head"
        copies = _copy_to_dies(counts, uses, dies) if dies > 1 else 1.0
        lone_share = constants.lone_share if is_per_head else None
        space = Footprint(uses, cache.partitions // dies, lone_share)
        start, stop = stop, stop + space.total
        blocks = launch.domain.batch * launch.domain.heads if is_per_head else counts.work_tiles
        resident = min(blocks, launch.block.per_sm(gpu) * gpu.sms)
        if counts.iterations and (space.held or space.walks > space.walked):
            held, walked = repeats(counts, space, resident, constants, dies, copies)
            _add_repeats(uses, held, walked, clean, dirty)
        last_wave_share = resident / counts.work_tiles / 2  # that wave is half full, on average
        for name, use in uses.items():
            sweep = _Sweep(start, stop, last_wave_share if use.pattern == ONCE else 0)
            if name in sweeps:
                _add_return(use, sweeps[name], sweep, clean, dirty)
            elif use.loads_first and (use.tensor.role != "scratch" or dies > 1):
                use.read_bytes += use.touched_bytes
            if use.tensor.broadcast and use.loaded_bytes > use.touched_bytes:
                missed = clean.miss_share(shared_repeats(counts, use, space, resident))
                use.read_bytes += (use.loaded_bytes - use.touched_bytes) * missed
            if gather := use.tensor.gather:
                row_bytes = launch.domain.kv_heads * use.tensor.row_bytes
                # K and V go through the cache together.
                together = [each.touched_bytes for each in uses.values() if each.tensor.gather]
                scale, others = sum(together) / use.touched_bytes, space.total - sum(together)
                parts = reloads(gather, row_bytes * scale, others, cache.partitions)
                use.read_bytes += clean.miss_share(tuple(parts)) / scale
            if use.stored_bytes:
                sweep.writer, sweep.dirty_bytes = use, use.touched_bytes
            sweeps[name] = sweep
        launches.append(uses)
    limit = Survival(cache.size_bytes * constants.dirty_limit, constants.sharpness)
    _add_write_backs(sweeps.values(), stop, dirty, limit)
    return [_totals(uses) for uses in launches]


def _copy_to_dies(counts: LaunchTraffic, uses: dict[str, Use], dies: int) -> float:
    """Counts a walked tile once for each die that walks it. Returns the most dies that do."""
    launch, domain = counts.launch, counts.launch.domain
    if launch.heads_by_partition:
        return 1.0
    # Block i goes to die i % dies. These are the numbers of the blocks that walk the same tiles.
    units = domain.batch * domain.heads // launch.heads_per_tile
    per_head = launch.splits * launch.slices()
    is_triangle = domain.causal and launch.skips_masked and not domain.window
    pieces = per_head if is_triangle else launch.slices()  # there, each tile's splits lie elsewhere
    tiles = 1 if launch.blocks == "per_head" else ceil_div(launch.block_count(), units * per_head)
    group = 1 if launch.blocks == "per_head" else min(launch.heads_per_group, units)
    sharing = domain.group // launch.heads_per_tile if launch.outer == "query" else 1
    numbers = (
        ((head // group * tiles + tile) * group + head % group) * per_head + piece
        for head, tile, piece in product(*(range(min(n, dies)) for n in (sharing, tiles, pieces)))
    )
    reached, most = len({number % dies for number in numbers}), 1.0
    for use in uses.values():
        if use.pattern == WALKED and use.touched_bytes:
            # Under a causal mask a tile has from one reader to all: on average, half as many.
            readers = max(1.0, (use.loaded_bytes or use.stored_bytes) / use.touched_bytes)
            copies = min(reached, readers)
            if is_triangle and tiles > 1:
                copies = min(copies, reached * (1 - (reached - 1) / (4 * readers - 2)))
            use.touched_bytes, most = round(use.touched_bytes * max(1, copies)), max(most, copies)
    return most


def _add_repeats(
    uses: dict[str, Use], held: Repeats, walked: Repeats, clean: Survival, dirty: Survival
) -> None:
    """The misses of transfers that repeat earlier ones of the same launch."""
    for use in uses.values():
        if use.pattern != ONCE:
            repeated, touched_bytes = held if use.pattern == HELD else walked, use.touched_bytes
            if use.loaded_bytes:
                use.read_bytes += (use.loaded_bytes - touched_bytes) * clean.miss_share(repeated)
            if use.stored_bytes:
                use.write_bytes += (use.stored_bytes - touched_bytes) * dirty.miss_share(repeated)


def _add_return(use: Use, earlier: _Sweep, now: _Sweep, clean: Survival, dirty: Survival) -> None:
    """A launch comes back to a tensor. Both go through it in the same order, so its first tile is
    as far away as their starts are apart, and its last tile as far as their stops."""
    first, last = now.start - earlier.start, now.stop - earlier.stop
    if use.loads_first:
        use.read_bytes += use.touched_bytes * (1 - clean.between(first, last))
    if earlier.writer is not None:
        now.writer = earlier.writer
        now.dirty_bytes = earlier.dirty_bytes * dirty.between(first, last)
        earlier.writer.write_bytes += earlier.dirty_bytes - now.dirty_bytes


def _add_write_backs(
    sweeps: Iterable[_Sweep], end: float, dirty: Survival, limit: Survival
) -> None:
    """What is written between each tensor's last sweep and the end of the call."""
    left = []
    for sweep in sweeps:
        if sweep.writer is not None:
            share = dirty.between(end - sweep.start, end - sweep.stop)
            share += (dirty.at(end - sweep.stop) - share) * sweep.last_share
            left.append((sweep.writer, sweep.dirty_bytes, sweep.dirty_bytes * share))
    allowed_share = limit.between(0, sum([left_bytes for _, _, left_bytes in left]))
    for writer, dirty_bytes, left_bytes in left:
        writer.write_bytes += dirty_bytes - left_bytes * allowed_share
        if writer.tensor.role != "scratch":  # the next call overwrites scratch in L2
            writer.unwritten_bytes = left_bytes * allowed_share


def _totals(uses: dict[str, Use]) -> LaunchHbm:
    read = written = unwritten = 0.0
    for use in uses.values():
        read += use.read_bytes
        written += use.write_bytes
        unwritten += use.unwritten_bytes
    return LaunchHbm(round(read), round(written), round(read + written + unwritten), uses)


def is_crowded(traffic: LaunchTraffic, gpu: Gpu) -> bool:
    """Whether a sparse mask, or heads that take turns, put blocks out of step on more than L2
    easily holds. The misses then hang on which blocks happen to run together, and no closed form
    follows that."""
    launch, domain = traffic.launch, traffic.launch.domain
    is_sparse, turns = domain.is_sparse and launch.skips_masked, launch.run_length(launch.splits)
    if not launch.main_loop or not (is_sparse or turns > 1):
        return False
    cache = gpu.last_cache
    walked_bytes = Footprint(launch_uses(traffic), cache.partitions, None).walked / domain.batch
    walks = domain.kv_heads if launch.outer == "query" else domain.heads // turns
    return walked_bytes / walks > CROWDED[launch.outer if is_sparse else "turns"] * cache.size_bytes
