"""The rules by which `iosim judge` warns, names a kernel's limit and says what to try.

It warns of:

- a wrong shape, if the time is 1.35 times below the prediction and outside its range. That warning
  leads, and names the likely flag. Advice is withheld, and so is any limit if the card cannot be
  that fast.
- a warm cache or a wrong shape, if HBM reads are below 98% of Q, K and V.
- register spills, if writes are over twice what O and partial results explain, or local stores pass
  a quarter of O.
- flushed caches, if a call has several kernels and ncu was left to control the caches.
- a clock that was held below 85% of boost.
- calls that differ by more than 1.5 times.
"""

from collections.abc import Iterator
from dataclasses import replace

from iosim.algorithms import credited, lookup
from iosim.core.problem import Problem
from iosim.errors import Note
from iosim.prediction.cost import Cost
from iosim.prediction.terms import ORDINARY_CORES, TENSOR_CORES
from iosim.profiling.judgement import (
    HBM_SOURCES,
    MOST_FLOPS_SHARE,
    MOST_HBM_SHARE,
    Judgement,
    needs,
)
from iosim.profiling.kernel_names import head_dimension, kind_of, needs_combining, unfused_letter
from iosim.profiling.rivals import CLOSE, family_of, misfit, other_work, too_fast

PROFILE_AGAIN = (
    "Profile with --metrics gpu__time_duration.sum,dram__bytes_read.sum,dram__bytes_write.sum."
)
ROUNDING = 0.98  # ncu prints scaled units to two decimals
FAR_ABOVE = 2.0
STRAY_BYTES = 1e6  # left dirty in L2 by whatever ran before, and written out during the call
BUSY = 0.6  # the share of a unit's rate from which it counts as the limit
LAUNCH_BOUND_US = 6.0  # for each kernel, as ncu times it


def _mb(size_bytes: float) -> str:
    return f"{size_bytes / 1e6:,.{0 if size_bytes >= 1e8 else 2 if size_bytes >= 1e6 else 3}f} MB"


def about_the_profile(result: Judgement, caches_left_alone: bool) -> Iterator[Note]:
    if result.problem is None:
        yield Note(
            "No shape was given, so nothing is compared. Add `n`, `d`, `batch` and `heads`.",
            "no_shape",
        )
    m, gpu = result.measured, result.gpu
    if m.hbm_bytes is None and m.time_us and m.of_main("hbm_share") is not None:
        text = "HBM's traffic is given only as a share of its peak, so the bytes need the card:"
        yield Note(f"{text} give `gpu`.", "no_metric")
    elif m.hbm_bytes is None or m.time_us is None:
        missing = "total of HBM bytes" if m.hbm_bytes is None else "duration"
        yield Note(
            f"The export has no {missing} for some of these kernels. {PROFILE_AGAIN}", "no_metric"
        )
    elif m.hbm_source != HBM_SOURCES[0]:
        yield Note(
            f"There is no byte counter, so HBM bytes are {m.hbm_source}. {PROFILE_AGAIN}",
            "no_metric",
        )
    launches = sum(kernel.launches_per_call for kernel in m.kernels)
    if launches > 1 and not caches_left_alone:
        alone = f" iosim predicts {_mb(result.predicted.hbm_bytes)}." if result.predicted else ""
        yield Note(
            "By default Nsight Compute flushes the caches before each kernel, so the later "
            "kernels of a call read from HBM what they would find in L2. Add --cache-control "
            f"none to see the call left alone.{alone}",
            "flushed_caches",
        )
    if launches == 1 and needs_combining(m.kernels[0].full_name):
        yield Note(
            "This is a split-KV kernel, but the kernel that combines its results is not "
            "among those judged. The call's real time and bytes are higher.",
            "left_out",
        )
    clock_hz = m.of_main("clock_hz") if result.problem or result.card.status == "known" else None
    if clock_hz and clock_hz < 0.85e6 * gpu.boost_mhz:
        yield Note(
            f"The SMs ran at {clock_hz / 1e6:,.0f} MHz, and peaks and predictions are for up "
            f"to {gpu.boost_mhz:,.0f}. Nsight Compute may have held the clock down: add "
            "--clock-control none.",
            "low_clock",
        )
    for figure, what in (("time_s", "times"), ("hbm_read_bytes", "HBM reads")):
        values = [launch.figures.get(figure, 0) for launch in m.main]
        if m.calls > 1 and min(values) and max(values) > 1.5 * min(values):
            yield Note(
                f"The calls' {what} differ by {max(values) / min(values):.1f}x, so their mean "
                "says little. Profile calls of one shape, all with a cold or all with a warm "
                "cache.",
                "uneven_calls",
            )
            break


def doubts(result: Judgement, problem: Problem, ran: str | None) -> Iterator[Note]:
    """Signs that the kernel `ran` did not do this problem, from a cold L2, on this card."""
    m, needed = result.measured, needs(problem).read_bytes
    if note := other_work((kernel.full_name for kernel in m.kernels), problem):
        yield note
        return
    if problem.top_k and problem.overlap is None:  # so only the least that it can read is known
        needed = needs(replace(problem, overlap=1)).read_bytes
    read = m.hbm_bytes if m.hbm_read_bytes is None else m.hbm_read_bytes
    if read is not None and read < (0.9 if m.hbm_source == HBM_SOURCES[2] else ROUNDING) * needed:
        inputs = "Q, K and V" if problem.pass_ == "forward" else "Q, K, V and the other inputs"
        unlikely = needed - read > result.gpu.last_cache.size_bytes
        yield Note(
            f"HBM reads of {_mb(read)} are below the {_mb(needed)} of {inputs}: a warm cache "
            "or a wrong shape. "
            + ("L2 is too small to hold the difference, so check" if unlikely else "Check")
            + " `batch`, `heads`, `kv_heads` and `dtype`"
            + ("." if unlikely else ", and let Nsight Compute flush the caches."),
            "wrong_shape",
        )
    if (result.flops_share or 0) > MOST_FLOPS_SHARE:
        yield Note(
            f"This shape would take {result.tflops:,.0f} TFLOP/s, more than the "
            f"{result.gpu.name} has. Check the shape, `causal`, `dtype` and `gpu`.",
            "wrong_shape",
        )
    if m.time_us and (question := too_fast(m.time_us, problem, result.gpu, ran)):
        yield question
    if result.hbm_share is None and (result.least_hbm_share or 0) > MOST_HBM_SHARE:
        yield Note(
            f"The {result.gpu.name} cannot move this shape's {_mb(sum(needs(problem)))} in that "
            "time. Check the shape, `kv_heads`, `kv_dtype` and `gpu`.",
            "wrong_shape",
        )
    if (result.hbm_share or 0) > MOST_HBM_SHARE:
        yield Note(
            f"HBM ran faster than the {result.gpu.name}'s can. Give the right card with `gpu`.",
            "wrong_card",
        )
    built_for = head_dimension(m.main[0].kernel)
    if built_for and not 0 <= built_for - problem.d < (32 if built_for <= 128 else 64):
        yield Note(
            f"The kernel was built for d={built_for}, but `d` is {problem.d}. Check the shape.",
            "wrong_shape",
        )


def _is_unfused(result: Judgement) -> bool:
    letters = {unfused_letter(kernel.full_name) for kernel in result.measured.kernels}
    return bool(letters & {"S", "G"}) and len(result.measured.kernels) > 1


def about_writes(result: Judgement) -> Iterator[Note]:
    if (problem := result.problem) is None:
        return
    m, output = result.measured, needs(problem).write_bytes
    name = "O" if problem.pass_ == "forward" else "the outputs"
    if m.local_store_bytes and m.local_store_bytes > output / 4:
        yield Note(
            f"The kernel stores {_mb(m.local_store_bytes)} to local memory, against "
            f"{_mb(output)} of {name}: register spills, or an array that is indexed at run "
            "time.",
            "spills",
        )
        return
    main_loop = result.predicted.main.traffic.launch.main_loop if result.predicted else ()
    if (
        _is_unfused(result)
        or problem.index_d
        or problem.linear
        or any(move.kind == "store" and move.tensor.columns == "d" for move in main_loop)
    ):  # these write more by design
        return
    explained = output * (1 if problem.pass_ == "forward" else 2.5)  # dQ is summed in fp32
    if len(m.kernels) > 1 or needs_combining(m.main[0].kernel):  # partial results, in fp32
        blocks = min(m.main[0].blocks or 2**30, 8 * result.gpu.sms)
        explained += blocks * min(128, problem.n * problem.group) * problem.d_v * 4
    through_l2 = m.l2_write_bytes if problem.pass_ == "forward" else None  # no atomic adds there
    for level, written in (("HBM", m.hbm_write_bytes), ("L2", through_l2)):
        if written and written > max(FAR_ABOVE * explained, explained + STRAY_BYTES):
            reads_more = (m.hbm_read_bytes or 0) > FAR_ABOVE * needs(problem).read_bytes
            yield Note(
                f"{level} writes of {_mb(written)} are {written / output:,.1f}x the "
                f"{_mb(output)} of {name}: likely register spills, or sums kept in global "
                "memory."
                + (" Reads are high too: check that `batch` and `heads` are given." * reads_more),
                "spills",
            )
            return


def limit(result: Judgement, model: Cost | None) -> tuple[str | None, str]:
    """What limits the call, if anything shows that, and the evidence. `model` is of the kernel that
    the user says it ran. Another's says nothing, however near its time, and nor does a name."""
    m, gpu, time_us = result.measured, result.gpu, result.measured.time_us or 0
    c = gpu.calibration
    least_bytes = sum(needs(result.problem)) if result.problem and m.hbm_bytes is None else 0
    if result.problem and result.problem.warm_l2:
        least_bytes = max(0, least_bytes - gpu.last_cache.size_bytes)
    gb_per_s = result.hbm_gb_per_s or least_bytes / time_us / 1e3
    unit, gemm_share = _gemms(result)
    shares = {
        "HBM": m.of_main("hbm_share") or gb_per_s / c.hbm_read_gb_per_s,
        unit: gemm_share,
        "L2": m.of_main("l2_share") or 0,
        "shared memory": m.of_main("l1_share") or 0,
        "SM instructions": m.of_main("sm_share") or 0,
    }
    if gemm_share > 0.8 * shares["SM instructions"]:  # ncu counts the GEMMs in that share
        shares[unit] = max(gemm_share, shares.pop("SM instructions"))
    busiest = max(shares, key=shares.__getitem__)
    evidence = f"{min(1.0, shares[busiest]):.0%} busy"  # a warm L2 or a fast clock can give more
    if shares[busiest] >= BUSY:
        return busiest, evidence
    evidence = f"no unit is known to be over {evidence}"
    if time_us < LAUNCH_BOUND_US * max(1, len(m.kernels)):
        return "launch", evidence
    if _fills_too_few_sms(result):
        return "too few blocks", evidence
    if m.of_main("sm_share") is not None:
        return "latency", evidence
    if model and misfit(time_us, model) < CLOSE:
        return model.limited_by, f"predicted for {result.algorithm}, which explains this time"
    return None, evidence


def _gemms(result: Judgement) -> tuple[str, float]:
    """The unit that multiplies, and how busy the useful FLOPs keep it."""
    share, gpu, passes = result.flops_share or 0, result.gpu, result.tf32_passes
    if result.problem and result.problem.dtype == "fp32" and not passes:
        return ORDINARY_CORES, share
    reached = gpu.calibration.tensor_tflops / gpu.fp16_tensor_tflops
    return TENSOR_CORES, share * max(1, passes) / reached


def _fills_too_few_sms(result: Judgement) -> bool:
    blocks = result.measured.main[0].blocks
    return blocks is not None and blocks < 0.8 * result.gpu.sms


_FOR_LIMIT = {
    "L2": "Hold more queries in a tile: L2 reads fall in proportion.",
    "shared memory": "Give each warp more rows, and keep Q in registers, so that every tile "
    "read from shared memory feeds more GEMMs.",
    "softmax": "Overlap the softmax of one tile with the GEMMs of the next, and fold the "
    "scale into exp2.",
    "SM instructions": "The SMs are busy, but not with useful GEMMs. Check that these run on "
    "tensor cores, that masked tiles are skipped, and that only edge tiles test the mask.",
    "launch": "The call is too short to fill the card. Batch calls, or put them in a CUDA graph.",
    "latency": "No unit is shown near its ceiling, so warps are probably waiting. Load the next "
    "tile while computing on this one, and see the stall reasons that `ncu --set full` gives.",
}


def advice(result: Judgement, fastest: tuple[str, Cost] | None) -> Iterator[str]:
    """The most specific findings first. `fastest` is the best kernel that takes the call."""
    problem = result.problem
    assert problem is not None
    if not problem.linear:
        yield from _about_the_kernel(result, problem, fastest and fastest[1])
    if fastest:
        yield _about_the_fastest(result, problem, *fastest)


def _about_the_kernel(result: Judgement, problem: Problem, best: Cost | None) -> Iterator[str]:
    m, gpu = result.measured, result.gpu
    assert m.time_us is not None
    if _is_unfused(result) or not (m.kernels or lookup(result.algorithm or "tiled").fused):
        yield "The scores pass through memory between kernels. A tiled kernel never stores them."
    elif not problem.top_k:  # whose reads follow from the keys chosen, more than from the kernel
        yield from _about_traffic(result, problem)
    if _fills_too_few_sms(result) and result.limited_by not in ("HBM", "launch"):
        yield (
            f"Its {m.main[0].blocks} blocks cannot fill {gpu.sms} SMs. Use split-KV, which shares "
            "the keys between thread blocks, or smaller query tiles."
        )
    conflicts, wavefronts = m.of_main("bank_conflicts"), m.of_main("shared_wavefronts")
    if conflicts and wavefronts and conflicts > 0.2 * wavefronts:
        yield (
            f"Bank conflicts make {conflicts / wavefronts:.0%} of its shared-memory accesses. "
            "Swizzle or pad the tiles."
        )
    if result.limited_by in _FOR_LIMIT:
        yield _FOR_LIMIT[result.limited_by]
    elif result.limited_by is None and not (best and m.time_us < CLOSE * best.predicted_us):
        yield (
            "To find the limit, profile it with `ncu --set full`, and judge that. If no unit is "
            "busy there either, warps are probably waiting."
        )
    block = result.predicted.main.traffic.launch.block if result.predicted else None
    if (
        block
        and block.instruction == "mma"
        and not _is_unfused(result)
        and gpu.architecture.instruction == "wgmma"
        and problem.n >= 128
    ):
        share = gpu.calibration.mma_tflops / gpu.calibration.tensor_tflops
        yield (
            f"This kernel uses mma.sync, which reaches {share:.0%} of wgmma's rate on this card. "
            "cuDNN and FlashAttention-3 use wgmma."
        )


def _about_the_fastest(result: Judgement, problem: Problem, name: str, best: Cost) -> str:
    m, name = result.measured, credited(name)
    assert m.time_us is not None
    if m.time_us <= CLOSE * best.predicted_us:
        return f"Tuning has little to gain: iosim predicts {best.predicted_us:,.1f} us at best."
    if problem.linear:
        return (
            f"iosim predicts {best.predicted_us:,.1f} us for {name}, with "
            f"{_mb(best.hbm_bytes)} through HBM. `iosim kernels` ranks others."
        )
    tiles = best.schedule.tiles
    splits = f" and {tiles.splits} KV splits" if tiles.splits > 1 else ""
    ran = {kind.family for kernel in m.kernels if (kind := kind_of(kernel.full_name))}
    name = f"this same kernel ({name})" if family_of(best) in ran - {None} else name
    return (
        f"iosim predicts {best.predicted_us:,.1f} us for {name}, with tiles of "
        f"{tiles.tile_q} x {tiles.tile_k}{splits}. `iosim tune` ranks others."
    )


def _about_traffic(result: Judgement, problem: Problem) -> Iterator[str]:
    m, needed = result.measured, needs(problem)
    if m.of_main("spills") or any(warning.kind == "spills" for warning in result.warnings):
        registers = m.of_main("registers")
        uses = f" It has {registers:.0f} registers a thread, of 255 at most." if registers else ""
        yield f"Look for spills with `ptxas -v`, and give each thread less of the tile.{uses}"
    read = m.hbm_read_bytes
    if read is None and m.hbm_bytes is not None and len(m.kernels) == 1:
        read = m.hbm_bytes - needed.write_bytes
    allowed = 1.5 if problem.pass_ == "forward" else 2.5  # backward reads dO and dQ's sum again
    if read is not None and read > allowed * needed.read_bytes + STRAY_BYTES:
        if problem.group > 1 and problem.n < 128:
            cure = f"Let one block serve all {problem.group} query heads of a KV head."
        else:
            cure = "Order the blocks so that those which run together share a head's keys in L2."
        yield f"It reads its inputs {read / needed.read_bytes:.1f} times from HBM. {cure}"
    elif result.limited_by == "HBM":
        if (
            result.hbm_gb_per_s
            and result.hbm_gb_per_s < 0.85 * result.gpu.calibration.hbm_read_gb_per_s
        ):
            yield "Keep more loads in flight: more blocks, a deeper pipeline, 16 bytes a thread."
        known = "It reads little more than it must. " * (read is not None)
        yield f"{known}An fp8 KV cache or fewer KV heads need fewer bytes."
