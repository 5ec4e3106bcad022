"""The time of one kernel launch, and the plain roofline that it refines.

Each block keeps its own pace (`iosim.perf.block_timing`), and work tiles are dealt to the SMs
(`iosim.perf.waves`). The blocks at work share the card's HBM and L2, and slow down if they ask
for too much of either. The more of them multiply, the lower the card's clock.

Nothing hides the first iteration's loads, or the last one's work. Time uses the HBM bytes of calls
that run back to back, in which each call's output is evicted by the next.
"""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from iosim.core.launch import Launch
from iosim.hardware.datasheet import Gpu
from iosim.perf.block_timing import BlockTiming, block_timing, smooth_max
from iosim.perf.constants import Constants
from iosim.perf.fitted import KEYS, LOADS, SHARPNESS, WAVES
from iosim.perf.traffic import LaunchTraffic, moved_bytes
from iosim.perf.waves import MOST_PLAYED_WAVES, Phase, length_spread, schedule_waves


class LaunchTime(NamedTuple):
    time_us: float
    start_us: float  # the part of it before the first iteration
    timing: BlockTiming
    phases: list[tuple[Phase, float]]  # each with the time of its average work tile
    occupancy: int  # the thread blocks that an SM can hold
    waves: float  # work tiles over the blocks that the card can hold
    iterations_per_sm: float
    power_us: float  # lost to a lower clock
    burst_us: float  # waiting while all blocks store their results at once
    l2_us: float
    hbm_us: float
    l2_floor_us: float  # at L2's best rate, with no fitted cost
    constants: Constants
    hidden_us: float = 0.0  # that it runs beside the launch ahead, which time_us leaves out

    def overlapping(self, ahead: "LaunchTime", sms: int) -> "LaunchTime":
        """Its time if it takes the SMs that the launch ahead leaves idle. The card's memory and
        clock are shared, so it still takes their time."""
        wanted, idle_us = self.phases[0][0].blocks, 0.0
        for (rounds, blocks, _), tile_us in ahead.phases:
            idle_us += rounds * tile_us * min(1.0, (sms - blocks) / wanted)
        shared_us = max(self.power_us, self.hbm_us, self.l2_floor_us)
        hidden_us = max(0.0, min(idle_us, self.time_us - shared_us))
        return self._replace(time_us=self.time_us - hidden_us, hidden_us=hidden_us)

    @property
    def terms_us(self) -> dict[str, float]:
        """The time that each resource would take alone, if it were used evenly."""
        timing, iterations = self.timing, self.iterations_per_sm
        used_us = max(timing.busy_us * iterations + self.power_us, self.l2_floor_us, self.hbm_us)
        # In a pass along rows, the fitted cost of a score is mostly waiting for memory.
        softmax_us = timing.exponentials_us
        if timing.tensor_us:
            softmax_us = max(softmax_us, timing.softmax_us) + timing.rescale_us
        lost_us = max(0.0, self.time_us - self.start_us - used_us)
        fixed_us = min(lost_us, timing.wait_us)  # no launch is without one work tile's latency
        waiting = "too few blocks" if self.waves < 1 else "latency"
        terms_us = {
            "tensor cores": timing.tensor_us * iterations + self.power_us,
            "softmax": softmax_us * iterations,
            "shared memory": timing.shared_us * iterations,
            "L2": self.l2_floor_us,
            "HBM": self.hbm_us,
            "launch": self.start_us + fixed_us,
            waiting: lost_us - fixed_us,
        }
        blocks = self.blocks_per_sm
        if iterations and (step_us := timing.waits_us(blocks)) > timing.turns_us(blocks):
            # No unit sets the iteration. What a block waits for does, so it gets all that time.
            # Where it runs under other warpgroups' GEMMs, that wait is for its own softmax.
            is_longest = softmax_us > max(timing.tensor_us, timing.shared_us)
            is_softmax = (is_longest or timing.overlapped) and not timing.stalls
            name = "softmax" if is_softmax else "latency"
            if timing.stalled_us < step_us:
                name = "L2" if step_us == blocks * timing.load_us else "latency"
            alone_us = step_us * iterations / blocks + self.power_us
            terms_us[name] = max(terms_us.get(name, 0.0), alone_us)
        return terms_us

    @property
    def cause(self) -> str | None:
        """What most of its latency comes from, if the model knows its stalls apart."""
        timing, blocks = self.timing, self.blocks_per_sm
        if not timing.stalls:
            return None
        loops_us = timing.iteration_us(blocks) / blocks * self.iterations_per_sm
        stalled_us = loops_us - timing.busy_us * self.iterations_per_sm
        is_stalled = stalled_us > self.time_us - self.start_us - loops_us
        return largest(dict(timing.stalls)) if is_stalled else "tail"

    @property
    def blocks_per_sm(self) -> int:
        """On the fullest SM."""
        return max(phase.blocks_per_sm for phase, _ in self.phases)


def largest(terms_us: dict[str, float]) -> str:
    return max(terms_us, key=terms_us.__getitem__)


def plain_roofline_us(flops: float, hbm_bytes: float, dtype: str, gpu: Gpu) -> float:
    """The two-term roofline, on the datasheet's peaks."""
    return max(flops / gpu.peak_tflops(dtype) / 1e6, hbm_bytes / gpu.hbm_gb_per_s / 1e3)


def launch_time(
    traffic: LaunchTraffic,
    hbm_bytes: tuple[float, float],
    gpu: Gpu,
    k: Constants,
    mask_wait: float = 0.0,
    played_waves: int = MOST_PLAYED_WAVES,
    outer_us: float = 0.0,
) -> LaunchTime:
    """One launch, which reads and writes `hbm_bytes`, and needs the caches behind L2 for
    `outer_us`. That time counts as L2's."""
    launch, work_tiles, iterations, loaded_bytes, stored_bytes, _ = traffic
    rates, sms, flops = gpu.calibration, gpu.sms, iterations * launch.work.flops
    dtype, occupancy = launch.gemm_dtype, launch.block.per_sm(gpu)
    # Whatever the calibration and the constants say, nothing beats the datasheet.
    least_us = flops / gpu.peak_tflops(dtype) / 1e6 / work_tiles
    hbm_us = hbm_time_us(*hbm_bytes, gpu) * hbm_cost(launch, k)
    hbm_us = max(hbm_us, sum(hbm_bytes) / gpu.hbm_gb_per_s / 1e3)
    stores_us = stored_bytes / rates.l2_write_gb_per_s / 1e3
    # The blocks of a GEMM read the same tiles. L2 serves those faster if they ask in step,
    # as the TMA loads of wgmma kernels do.
    best_rate = rates.l2_broadcast_gb_per_s if flops else rates.l2_read_gb_per_s
    l2_rate = best_rate if launch.block.instruction == "wgmma" else rates.l2_read_gb_per_s
    l2_us = max((loaded_bytes / l2_rate / 1e3 + stores_us) * k.l2_cost, outer_us)
    card_us = smooth_max(l2_us, hbm_us, SHARPNESS.card) / work_tiles
    power_us = flops * throttle_us_per_flop(dtype, gpu) * k.power_cost
    burst_us = k.burst_cost * _epilogues_us(traffic, gpu) if iterations and k.burst_cost else 0.0

    timing = block_timing(traffic, min(1.0, hbm_bytes[0] / (loaded_bytes or 1)), gpu, k, mask_wait)
    fullest = min(occupancy, -(-work_tiles // sms))
    iteration_us, rest_us = timing.on_sm(fullest)
    if flops and rates.power_limit_tflops < inf:
        own_us = (iterations * iteration_us + work_tiles * rest_us) / min(work_tiles, sms * fullest)
        power_us += _held_back_us(flops, own_us, dtype, gpu)
    # The first blocks all start at once, so nothing hides their prologue.
    start_us = (rates.launch_us + rates.hbm_startup_us) * (1 + launch.empty_launches)
    start_us -= rates.launch_us if launch.dependent else min(k.early_us, rates.launch_us)
    start_us += k.start_us if iterations else k.helper_us
    start_us += k.start_kilocycles * 1e3 / gpu.boost_mhz if iterations else 0.0
    if launch.uses_tile_table:
        start_us += LOADS.listed_start_us[launch.block.instruction] * length_spread(launch.domain)
    start_us += max(0.0, timing.ends_us + timing.wait_us - rest_us)
    if launch.joined:
        start_us += join_us(stored_bytes * launch.splits / work_tiles)
    if k.lock_cost:
        loop_us = iteration_us * -(-launch.domain.n // launch.tile_q)
        start_us += k.lock_cost * loop_us * min(1.0, work_tiles / (sms * occupancy))
    ramp_us = min(k.ramp_us, hbm_us)  # a short read never gets up to speed, and loses less
    fill_us = timing.fill_us
    if iterations:
        reads_us = hbm_time_us(hbm_bytes[0], 0, gpu)
        fill_us += first_loads_us(reads_us, work_tiles, iterations, sms * occupancy)
    ends = rest_us / iteration_us if iteration_us else 1.0
    dealt = schedule_waves(traffic, sms, occupancy, ends, played_waves)
    timings = {b: (iteration_us, rest_us) if b == fullest else timing.on_sm(b) for _, _, b in dealt}
    shares = (iterations / work_tiles, (power_us + burst_us) / work_tiles, card_us, least_us)
    time_us, phases = run_phases(dealt, timings, *shares, fill_us, ramp_us, sms, k.uneven_cost)
    time_us += start_us
    waves = work_tiles / (sms * occupancy)
    l2_floor_us = max(loaded_bytes / best_rate / 1e3 + stores_us, outer_us)
    card = (power_us, burst_us, l2_us, hbm_us, l2_floor_us)
    return LaunchTime(
        time_us, start_us, timing, phases, occupancy, waves, iterations / sms, *card, k
    )


def run_phases(
    dealt: list[Phase],
    timings: Mapping[int, tuple[float, float]],
    iterations: float,
    slowed_us: float,
    card_us: float,
    least_us: float,
    fill_us: float,
    ramp_us: float,
    sms: int,
    uneven_cost: float,
) -> tuple[float, list[tuple[Phase, float]]]:
    """The time of all the phases, and each with that of its average work tile.

    `timings` are `BlockTiming.on_sm`. A work tile takes `iterations`, and slows all the others by
    `slowed_us`. It needs the whole card's memory for `card_us` and its tensor cores for `least_us`.
    """
    phases: list[tuple[Phase, float]] = []
    time_us = 0.0
    for phase in dealt:
        rounds, blocks, sharing = phase
        each_us, rest_us = timings[sharing]
        own_us, memory_us = iterations * each_us + rest_us + blocks * slowed_us, blocks * card_us
        if uneven_cost:  # the fullest SMs end last, and cannot keep memory busy by themselves
            unused = 1 - blocks / (sms * sharing)
            memory_us *= 1 + uneven_cost * min(1.0, unused / WAVES.uneven_share)
        if not phases:
            # No iteration starts before its bytes arrive, and one is left after the last do.
            own_us += fill_us / rounds
            memory_us += (each_us + ramp_us) / rounds
        tile_us = smooth_max(max(own_us, blocks * least_us), memory_us, SHARPNESS.work_tile)
        phases.append((phase, tile_us))
        time_us += rounds * tile_us
    return time_us, phases


def join_us(tile_bytes: float) -> float:
    """For a cluster to merge its splits of a tile of O, which nothing hides."""
    return float(LOADS.join_us + tile_bytes / LOADS.joined_gb_per_s / 1e3)


def first_loads_us(reads_us: float, work_tiles: int, iterations: float, slots: int) -> float:
    """The first blocks all ask HBM for their prologue and first keys at once. Each of the two is
    taken as half an iteration's share of the launch's reads."""
    return reads_us * min(1.0, slots / work_tiles) * min(1.0, 1 / (iterations / work_tiles + 0.5))


def _epilogues_us(traffic: LaunchTraffic, gpu: Gpu) -> float:
    """What all work tiles store when they end, at the rate at which L2 takes it."""
    stores = traffic.moves[len(traffic.moves) - len(traffic.launch.epilogue) :]
    return moved_bytes(stores) / gpu.calibration.l2_write_gb_per_s / 1e3


def hbm_cost(launch: Launch, k: Constants) -> float:
    """The kernel's own, and more where the launch's tiles suit memory badly."""
    cost = k.hbm_cost
    if k.half_sector_cost and _cuts_sectors(launch):
        cost += k.half_sector_cost
    for kind, tensor, _ in launch.main_loop if launch.block.instruction else ():
        if kind == "load" and tensor.rows == "key" and tensor.columns == "d":
            return cost + _keys_cost(launch, tensor.row_bytes)
    return cost


def _keys_cost(launch: Launch, row_bytes: int) -> float:
    """HBM is slower for small tiles, and for rows that run over the ends of lines, as at d=80."""
    tile_bytes = max(KEYS.smallest_tile_bytes, launch.tile_k * row_bytes)
    cost = KEYS.small_tile_cost * max(0.0, KEYS.full_rate_tile_bytes / tile_bytes - 1)
    if row_bytes % KEYS.line_bytes and KEYS.line_bytes % row_bytes:
        cost += KEYS.straddling_cost[launch.block.instruction]
    return float(cost)


def _cuts_sectors(launch: Launch) -> bool:
    """Whether a GEMM stores tiles of scores whose rows, padded to 16 bytes, start in the
    middle of a 32-byte sector. Two tiles then each write half of it."""
    kind, tensor, _ = (launch.main_loop or launch.epilogue)[-1]
    stores_tiles = kind == "store" and tensor.columns == "key" and launch.work.flops > 0
    return stores_tiles and -(-launch.domain.n_kv * tensor.element_bytes // 16) % 2 == 1


def throttle_us_per_flop(dtype: str, gpu: Gpu) -> float:
    """A card lowers its clock as more of its tensor cores work. This is what that costs the
    calibration's GEMMs, which run slower on all SMs than on a few."""
    rates = gpu.calibration
    if rates.power_limit_tflops < inf:
        return 0.0
    lost = max(0.0, 1 / rates.tensor_tflops - 1 / (rates.one_sm_tensor_tflops * gpu.sms))
    return lost / 1e6 * min(1.0, gpu.fp16_tensor_tflops / gpu.peak_tflops(dtype))


def _held_back_us(flops: int, own_us: float, dtype: str, gpu: Gpu) -> float:
    """What a launch of `own_us` loses on a card whose power cannot sustain its tensor cores."""
    speedup = max(1.0, gpu.peak_tflops(dtype) / gpu.fp16_tensor_tflops)
    least_us = flops / (gpu.calibration.power_limit_tflops * speedup) / 1e6
    return smooth_max(own_us, least_us, SHARPNESS.power) - own_us


def hbm_time_us(read_bytes: float, write_bytes: float, gpu: Gpu) -> float:
    """Bytes that pair up run at the rate of a copy, which pays for turning the bus around."""
    rates, paired = gpu.calibration, min(read_bytes, write_bytes)
    return (
        2 * paired / rates.hbm_copy_gb_per_s
        + (read_bytes - paired) / rates.hbm_read_gb_per_s
        + (write_bytes - paired) / rates.hbm_write_gb_per_s
    ) / 1e3
