"""How fast one thread block gets through a work tile, alone on its SM or beside others.

An iteration needs the SM's tensor cores, its exponential units and its shared memory. Those times
add up, unless the kernel overlaps them. A block also waits: for its own instructions, if it has few
warps, and for its loads. Other blocks on the SM work meanwhile.

With mma.sync, the softmax and the GEMMs add up. With wgmma they overlap. Where a kernel overlaps
them by construction, as flash3 does, its stalls are one warpgroup's chain: its own QK', then the
softmax and the rescaling of O.
"""

from functools import lru_cache
from math import ceil, gcd
from typing import NamedTuple

from iosim.core.domain import Domain
from iosim.core.launch import Launch, Move, Observed
from iosim.hardware.datasheet import Gpu
from iosim.perf.constants import Constants
from iosim.perf.fitted import COMPILED, LOADS, LONE, SHARPNESS, UNHIDDEN
from iosim.perf.traffic import LaunchTraffic, moved_bytes
from iosim.perf.visits import block_counts, cut_share, sliding_share

FITTED_MMA_FLOPS = 2458  # in a cycle of one SM: the H100's, which all costs of mma.sync refer to


class BlockTiming(NamedTuple):
    # What one iteration takes from the SM.
    tensor_us: float
    softmax_us: float
    shared_us: float
    busy_us: float  # all of it together, or if they overlap, the GEMMs alone
    # What it waits for.
    stalled_us: float  # the least that it takes with so few warps, however idle the SM
    load_us: float  # its tiles, at the rate of one SM
    latency_us: float  # the part of their latency that its pipeline stages do not cover
    # What a work tile needs beside its iterations.
    ends_us: float  # the prologue's and epilogue's bytes, at the rate of one SM
    wait_us: float  # their latency
    edge_iterations: float  # masking single scores, in iterations
    shared_bytes: float = 0.0  # that one iteration reads and writes
    fill_us: float = 0.0  # what a block must load before its first GEMM, at the rate of one SM
    sharpness: float = SHARPNESS.iteration
    rescale_us: float = 0.0  # beside the softmax: shrinking O to the new maximum
    exponentials_us: float = 0.0  # the softmax's least, with no fitted cost
    warps: float = 1.0  # that the block has for each of the SM's schedulers
    overlapped: bool = False  # its softmax runs under its GEMMs
    stalls: tuple[tuple[str, float], ...] = ()  # what `stalled_us` has beside its own work

    def turns_us(self, blocks: int) -> float:
        """The work of that many blocks. A warp keeps to one scheduler, and the fullest decides."""
        return self.busy_us * ceil(blocks * self.warps) / self.warps

    def loads_us(self, blocks: int) -> float:
        return max(blocks * self.load_us, self.load_us + self.latency_us)

    def waits_us(self, blocks: int) -> float:
        return max(self.stalled_us, self.loads_us(blocks))

    def iteration_us(self, blocks: int) -> float:
        """Its turn on the SM, its stalls or its loads, whichever is longest, rounded off."""
        p = self.sharpness
        powers = self.turns_us(blocks) ** p + self.stalled_us**p + self.loads_us(blocks) ** p
        return float(powers ** (1 / p))

    def on_sm(self, blocks: int) -> tuple[float, float]:
        """An iteration, and the rest of a work tile, with this many blocks on the SM."""
        ends_us, idle_us = self.ends_us, self.ends_us + self.wait_us
        if not self.load_us and not self.busy_us:  # it takes no iterations
            return 0.0, smooth_max(blocks * ends_us, idle_us, SHARPNESS.no_loop)
        each_us = self.iteration_us(blocks)
        if blocks > 1:  # while one block waits the others speed up, so less of that time is lost
            idle_us *= max(0.0, blocks - (blocks - 1) * each_us / self.iteration_us(blocks - 1))
        return each_us, idle_us + self.edge_iterations * each_us


def smooth_max(a: float, b: float, sharpness: float) -> float:
    """max(a, b), rounded off: limits that are nearly equal get in each other's way. At a = b it
    is 2 ** (1 / sharpness) times either."""
    if a < b:
        a, b = b, a
    return a * float((1 + (b / a) ** sharpness) ** (1 / sharpness)) if b else a


def block_timing(
    traffic: LaunchTraffic, miss_share: float, gpu: Gpu, k: Constants, mask_wait: float = 0.0
) -> BlockTiming:
    """For a launch that finds `miss_share` of its loads in HBM, and the rest in L2."""
    launch, work_tiles, iterations, loaded_bytes, stored_bytes, moves = traffic
    rates = gpu.calibration
    us_per_byte = 1e-3 / rates.one_sm_read_gb_per_s
    latency_us = (rates.l2_latency_ns * (1 - miss_share) + rates.hbm_latency_ns * miss_share) / 1e3
    if not iterations:
        ends_us = (loaded_bytes + stored_bytes) / work_tiles * us_per_byte * k.helper_cost
        if launch.strided_operands:
            addresses = moves[-1][1] / work_tiles * launch.strided_operands
            ends_us = max(ends_us, addresses * LOADS.address_cycles / gpu.boost_mhz)
        wait_us = latency_us * (2 + (_parts_in_turn(traffic, gpu) - 1) * k.part_cost)
        return BlockTiming(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, ends_us, wait_us, 0.0)

    flops, exponentials, shared_read_bytes, shared_write_bytes, _ = launch.work
    block = launch.block
    looped = traffic.looped
    looped_bytes = moved_bytes(looped)
    loop_bytes = looped_bytes / iterations
    shared_bytes = shared_read_bytes + shared_write_bytes + loop_bytes * bool(block.shared_bytes)

    tflops, exponentials_per_ns, shared_gb_per_s = sm_rates(launch, gpu)
    tensor_us = flops / tflops / 1e6 * in_cycles(k.tensor_cost, launch, gpu)
    exponentials_us = exponentials / exponentials_per_ns / 1e3
    softmax_us = exponentials_us * softmax_cost(launch, k)
    shared_us = shared_bytes / shared_gb_per_s / 1e3 * k.shared_cost
    barriers_us = k.step_kilocycles * 1e3 / gpu.boost_mhz
    rescale_us = iteration_outputs(launch) / exponentials_per_ns / 1e3 * k.rescale_cost
    wait_us = k.task_kilocycles * 1e3 / gpu.boost_mhz
    if k.output_cost:
        wait_us += iteration_outputs(launch) / exponentials_per_ns / 1e3 * k.output_cost
    warps = block.threads / gpu.scheduler_threads  # on each scheduler
    if block.instruction == "wgmma":
        warps = max(1.0, warps - 1)  # one warpgroup only loads
    if block.overlapped:
        # A warpgroup goes round a chain: its own Q K^T, then the softmax and the rescaling, for
        # which it shares the SM with the others. Only if that is short are the tensor cores busy.
        busy_us = max(tensor_us, shared_us)
        gemm_share, softmax_share = (0.5, 1) if warps > 1 else (LONE.gemm_share, LONE.softmax_share)
        chained_us = softmax_us * softmax_share
        own_us = (busy_us * gemm_share + chained_us * k.saturating_warps) / warps
        stalled_us = own_us + chained_us + rescale_us + barriers_us
        wait_us += softmax_us  # a work tile's first softmax has no GEMM to run under
    elif block.instruction == "wgmma":
        # The tensor cores fetch their own operands, and run beside another warpgroup's softmax.
        # One block has the SM to itself, so nothing fills the wait at its barriers.
        gemms_us = max(tensor_us, shared_us)
        busy_us = smooth_max(gemms_us, softmax_us + rescale_us, SHARPNESS.warpgroups) + barriers_us
        stalled_us = (gemms_us + softmax_us) * k.saturating_warps / warps + barriers_us
    else:
        gemms_us = smooth_max(tensor_us, shared_us, SHARPNESS.operands)  # operands stream in
        busy_us = gemms_us + softmax_us + rescale_us
        stalls = in_cycles(k.saturating_warps / warps, launch, gpu)
        stalled_us = busy_us * stalls + barriers_us

    if mask_wait:
        stalled_us = smooth_max(stalled_us, busy_us, SHARPNESS.overlapped) * (1 + mask_wait)
    edge_cost = k.edge_cost and in_cycles(1 + k.edge_cost, launch, gpu) - 1
    sent_bytes = moved_bytes(traffic.sent)
    ends_bytes = (loaded_bytes + stored_bytes + sent_bytes - looped_bytes) / work_tiles
    fill_bytes = loop_bytes / 2
    if launch.blocks == "persistent":  # it fetches every later prologue during the work tile before
        prologue_bytes = moved_bytes(moves[: len(launch.prologue)]) / work_tiles
        ends_bytes, fill_bytes = ends_bytes - prologue_bytes, fill_bytes + prologue_bytes
    misaligned_rows = _misaligned_rows(looped) / iterations
    timing = BlockTiming(
        tensor_us,
        softmax_us,
        shared_us,
        busy_us,
        stalled_us,
        _load_us(launch, gpu, loop_bytes, us_per_byte * k.load_cost, misaligned_rows),
        latency_us / block.pipeline_stages * k.load_cost,
        ends_bytes * us_per_byte * k.ends_cost,
        wait_us,
        edge_cost and edge_cost * _edge_iterations(launch, k) / launch.splits,
        shared_bytes,
        fill_bytes * us_per_byte * k.ends_cost,
        SHARPNESS.overlapped if block.overlapped else SHARPNESS.iteration,
        rescale_us,
        exponentials_us,
        warps,
        block.overlapped,
    )
    if launch.observed:
        return _as_compiled(timing, traffic, launch.observed, latency_us, gpu, k)
    return _in_turn(timing, traffic, latency_us, gpu, k) if launch.work.instructions else timing


def _parts_in_turn(traffic: LaunchTraffic, gpu: Gpu) -> float:
    """The partial results that a thread merges one after another: its own, and then other groups'.
    If sequences differ in them, one wave waits for the most, and the others for the mean."""
    launch = traffic.launch
    parts: float = launch.prologue[0].tensor.parts if launch.prologue else 1
    if launch.split_keys:
        mean = traffic.moves[0][1] / traffic.moves[len(launch.prologue)][1]
        waves = ceil(traffic.work_tiles / (launch.block.per_sm(gpu) * gpu.sms))
        parts = mean + (parts - mean) / waves
    return max(1, parts / launch.part_groups) + min(parts - 1, launch.part_groups // 2)


def _in_turn(
    timing: BlockTiming,
    traffic: LaunchTraffic,
    latency_us: float,
    gpu: Gpu,
    k: Constants,
) -> BlockTiming:
    """For a kernel whose instructions are counted, as Triton's are. Every warp loads, multiplies
    and takes the softmax in turn, and only other warps fill its waits."""
    launch, rates = traffic.launch, gpu.calibration
    softmax_us = (
        instructions(launch, k) / gpu.architecture.schedulers / gpu.boost_mhz * k.softmax_cost
    )
    gemms_us = max(timing.tensor_us, timing.shared_us)
    loaded_bytes, spilled_bytes = _iteration_bytes(traffic)
    load_us = loaded_bytes / rates.one_sm_read_gb_per_s / 1e3
    latencies, transfers = UNHIDDEN.get(str(launch.block.pipeline_stages), (0, 0))
    warps = launch.block.threads / gpu.scheduler_threads
    stalls = (
        ("few warps", softmax_us * k.saturating_warps / warps),
        ("few stages", (latencies * latency_us + transfers * load_us) * k.load_cost),
        # They are written through to L2, of which each SM gets its share.
        ("spills", spilled_bytes * gpu.sms / rates.l2_write_gb_per_s / 1e3 * k.l2_cost),
    )
    return timing._replace(
        softmax_us=softmax_us,
        busy_us=smooth_max(gemms_us, softmax_us, SHARPNESS.issue),
        stalled_us=(gemms_us + softmax_us) * k.chain_cost + sum(us for _, us in stalls),
        load_us=load_us,
        latency_us=0.0,
        sharpness=SHARPNESS.in_turn,
        warps=warps,
        overlapped=False,
        stalls=stalls,
    )


def _as_compiled(
    timing: BlockTiming,
    traffic: LaunchTraffic,
    seen: Observed,
    latency_us: float,
    gpu: Gpu,
    k: Constants,
) -> BlockTiming:
    """As `_in_turn`, but a warp's stalls are read from its machine code, and not estimated."""
    block, rates, weights = traffic.launch.block, gpu.calibration, COMPILED
    issue_us = traffic.launch.work.instructions / gpu.architecture.schedulers / gpu.boost_mhz
    issue_us = max(issue_us * k.softmax_cost, timing.exponentials_us)
    gemms_us = max(timing.tensor_us, timing.shared_us)
    us_per_byte = 1e-3 / rates.one_sm_read_gb_per_s
    loaded_bytes, stored_bytes = _iteration_bytes(traffic)
    load_us, ahead = loaded_bytes * us_per_byte, block.pipeline_stages - 1
    waits_us = seen.round_trips * latency_us * k.load_cost
    waits_us += seen.index_trips * rates.l2_latency_ns / 1e3 * weights.index_latencies
    waits_us += seen.unpipelined_bytes * us_per_byte * weights.unpipelined_transfers
    if ahead == 1:  # the next tiles are asked for only as the iteration ends
        waits_us += latency_us * weights.late_latencies + load_us * weights.late_transfers
    # Stores are written through to L2, of which each SM gets its share.
    us_per_stored_byte = min(gpu.sms, traffic.work_tiles) / rates.l2_write_gb_per_s / 1e3
    stores_us = (stored_bytes - seen.spilled_bytes) * us_per_stored_byte * weights.store_share
    stalls = (
        ("few warps", (seen.cycles + seen.barriers * weights.barrier_cycles) / gpu.boost_mhz),
        ("few stages", waits_us),
        ("spills", seen.spilled_bytes * us_per_stored_byte * weights.spill_share),
        ("stores", stores_us + seen.fences * rates.l2_latency_ns / 1e3 * weights.fence_latencies),
    )
    own_us = gemms_us * k.chain_cost + issue_us * weights.issue_share
    return timing._replace(
        softmax_us=issue_us,
        busy_us=smooth_max(gemms_us, issue_us, SHARPNESS.compiled),
        stalled_us=own_us + sum(us for _, us in stalls),
        load_us=load_us,
        latency_us=latency_us / ahead if ahead else 0.0,
        sharpness=SHARPNESS.compiled,
        warps=block.threads / gpu.scheduler_threads,
        stalls=stalls,
    )


def _iteration_bytes(traffic: LaunchTraffic) -> tuple[float, float]:
    """What an average iteration loads, and what it stores."""
    loaded_bytes, stored_bytes = (
        moved_bytes(m for m in traffic.looped if m[0].kind == kind) / traffic.iterations
        for kind in ("load", "store")
    )
    return loaded_bytes, stored_bytes


def instructions(launch: Launch, k: Constants) -> float:
    """That an iteration's warps issue. An exponential counts twice."""
    each = 1 + 2.0 * k.form_cost
    if k.mask_cost:
        each += k.mask_cost * _partial_share(launch.domain)
    return launch.work.instructions + each * launch.work.exponentials / 32


@lru_cache(maxsize=256)  # a fit asks again and again
def _partial_share(domain: Domain) -> float:
    full, cut = block_counts(domain)
    return cut / max(1, full + cut)


def _misaligned_rows(moves: list[tuple[Move, int]]) -> float:
    """The rows of these moves that do not fill whole 32-byte sectors, as at d=40 or 72."""
    rows = 0.0
    for move, elements in moves:
        columns = move.tensor.width
        if move.tensor.columns == "d" and columns * move.tensor.element_bytes % 32:
            rows += elements / columns
    return rows


def _load_us(
    launch: Launch, gpu: Gpu, loop_bytes: float, us_per_byte: float, misaligned_rows: float
) -> float:
    """Misaligned rows load one by one. So do those that a producer gathers. Its warp shares a
    scheduler with one warp of each consumer."""
    if launch.block.gathers:
        gather_ns = launch.tile_k * LOADS.gathered_key_ns + loop_bytes / LOADS.gathered_gb_per_s
        return float(gather_ns) / 1e3 * launch.block.threads / gpu.scheduler_threads
    row_ns = LOADS.exact_row_ns if launch.block.exact_rows else LOADS.misaligned_row_ns
    return loop_bytes * us_per_byte + misaligned_rows * float(row_ns) / 1e3


def iteration_outputs(launch: Launch) -> float:
    """The elements of O that a forward iteration adds to."""
    return launch.work.flops / (2 * launch.tile_k) * launch.output_share


def _edge_iterations(launch: Launch, k: Constants) -> float:
    """The iterations of an outer tile that are cut by the mask, or by the end of the keys."""
    if launch.domain.causal and launch.skips_masked:
        inner = launch.tile_k if launch.outer == "query" else launch.tile_q
        crossed = (launch.tile_q + launch.tile_k - gcd(launch.tile_q, launch.tile_k)) / inner
        return crossed * (1 + sliding_share(launch.domain))
    checks_once = launch.outer == "query" and not k.ragged_cost
    return 1.0 if checks_once and launch.domain.n_kv % launch.tile_k else 0.0


def sm_rates(launch: Launch, gpu: Gpu) -> tuple[float, float, float]:
    """One SM's TFLOP/s with the launch's instruction, its exponentials a nanosecond, and the GB/s
    of its shared memory."""
    rates, instruction, sms = gpu.calibration, launch.block.instruction, gpu.sms
    if launch.gemm_dtype == "tf32":  # each pass at half the rate of 16 bits
        tflops = rates.one_sm_tensor_tflops if instruction == "wgmma" else rates.mma_tflops / sms
        tflops /= 2 * launch.block.tf32_passes
    elif instruction is None or launch.dtype == "fp32":
        tflops = gpu.fp32_tflops / sms * LOADS.fp32_gemm_share
    elif instruction == "mma":
        tflops = rates.mma_tflops / sms
    else:
        tflops = rates.one_sm_tensor_tflops * gpu.peak_tflops(launch.dtype) / gpu.fp16_tensor_tflops
    # The rest of the work on a score takes about as long as an exponential does at 16 a cycle.
    # Faster exponentials do not shorten that half.
    gain = gpu.architecture.exponentials / 16
    return tflops, rates.exponentials_per_ns / sms * 2 / (1 + gain), rates.shared_gb_per_s / sms


def in_cycles(cost: float, launch: Launch, gpu: Gpu) -> float:
    """A cost of the GEMMs, on this card. What a kernel loses around them is cycles, so it is less
    of the whole where the tensor cores do less in a cycle, as on an H20 or a GeForce."""
    if cost <= 1 or launch.block.instruction is None:
        return cost
    if launch.gemm_dtype == "fp32":
        return cost
    if launch.block.instruction == "mma":
        share = gpu.calibration.mma_tflops / FITTED_MMA_FLOPS
    else:
        share = gpu.fp16_tensor_tflops / gpu.architecture.tensor_flops
    return 1 + (cost - 1) * share * 1e6 / (gpu.sms * gpu.boost_mhz)


def softmax_cost(launch: Launch, k: Constants) -> float:
    cost = (
        k.softmax_cost
        + k.form_cost
        + (k.ragged_cost if launch.domain.n_kv % launch.tile_k else 0.0)
    )
    if not k.cut_cost:
        return cost
    return cost + k.cut_cost * cut_share(
        launch.domain, launch.tile_q, launch.tile_k, launch.heads_per_tile
    )
