"""What a reader should know before trusting a prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from iosim.algorithms import lookup, unbuilt
from iosim.algorithms.limits import limit_notes
from iosim.algorithms.schedule import KernelPass, Schedule
from iosim.core.gather import USUAL_OVERLAP
from iosim.errors import Note
from iosim.hardware.datasheet import Gpu
from iosim.perf.l2 import is_crowded
from iosim.perf.launches import LaunchCost
from iosim.prediction.engine import writes_cache
from iosim.prediction.evidence import untimed_width
from iosim.prediction.fits import ENOUGH_SHAPES, ChosenFit


def notes_on(
    schedule: Schedule, fits: Sequence[ChosenFit], launches: Sequence[LaunchCost]
) -> Iterator[Note]:
    for one, chosen in zip(schedule.passes, fits, strict=True):
        yield from _on_versions(one)
        yield from _on_constants(one, chosen)
        if chosen.variant and (own := _variant_in_bf16(one, schedule.gpu)):
            yield Note(f"With `dtype='bf16'` it runs {own}, which was timed.", "unfitted")
    yield from _on_forms(schedule)
    yield from _on_the_card(schedule, launches)


def _on_versions(one: KernelPass) -> Iterator[Note]:
    if not (asked := one.asked):
        return
    text = f"{asked.name} stands here for {one.kernel.summary}."
    if asked is one.kernel:
        other = asked.defers[0].fastest_of[0]
        text += f" `algorithm='{other}'` is {lookup(other).summary}."
    else:
        text += f" Only that was timed in such a setting. The range also covers {asked.summary}"
        text += f" (`algorithm='{asked.own_name}'`)." if asked.own_name else "."
    yield Note(text, "version", "algorithm")


def _variant_in_bf16(one: KernelPass, gpu: Gpu) -> str | None:
    """The kernel that a library would run for the same call in bf16, if none stands in for it."""
    if one.problem.kv_dtype != "fp16" or not callable(rule := one.kernel.rule(one.pass_)):
        return None
    launches = rule(replace(one.problem, dtype="bf16", kv_dtype="bf16"), gpu).launches
    is_own = all(launch.kernel not in one.kernel.stand_ins for launch in launches)
    return next((x.kernel for x in launches if x.pair_flops and is_own), None)


def _on_constants(one: KernelPass, chosen: ChosenFit) -> Iterator[Note]:
    _, wanted, used, fit, variant = chosen
    if variant:
        text = f"{one.kernel.name} runs {variant} for this call. The constants of "
        yield Note(f"{text}{used.algorithm} stand in.", "unfitted", "algorithm")
    elif wanted.algorithm != used.algorithm or not fit.values:
        stand_in = f" Those of {used.algorithm} stand in." if fit.values else ""
        text = f"No constants are fitted for {wanted.algorithm} in this pass.{stand_in}"
        yield Note(text, "unfitted", "algorithm")
    elif wanted.direction != used.direction:
        text = f"No backward pass of {wanted.algorithm} was timed. Its forward constants stand in."
        yield Note(text, "unfitted", "pass_")
    elif wanted.architecture != used.architecture:
        text = f"The kernel's constants were fitted on {used.architecture.title()} cards."
        yield Note(text, "unfitted", "gpu")
    if widths := untimed_width(one.problem, fit):
        text = f"The constants for {used.pass_} were fitted on such calls only at {widths}."
        yield Note(text, "unfitted", "d")
    if 0 < fit.rows < ENOUGH_SHAPES:
        text = f"The constants rest on {fit.rows} timings. Trust the range only for such calls."
        yield Note(text, "few_timings", "algorithm")
    if writes_cache(one, chosen):
        yield Note("The time includes writing the new keys and values to the KV cache.")
    if one.problem.warm_l2 and one.kernel.warm_l2:
        yield Note("The time is with a warm L2. A server's calls find it cold.", field="warm_l2")


def _on_forms(schedule: Schedule) -> Iterator[Note]:
    """Where a kernel would not run a call as it is written."""
    kernels, problem = schedule.kernels, schedule.problem
    if note := unbuilt(schedule):
        yield note
    for one in schedule.passes:
        yield from limit_notes(
            one.kernel, one.problem if one.stands_alone else problem, schedule.gpu
        )
    if problem.top_k and problem.overlap is None and problem.n > 1:
        text = f"A query is taken to share {USUAL_OVERLAP:.0%} of its keys with the one before it."
        yield Note(f"{text} Give `overlap` if you know yours.", "assumed")
    if problem.top_k and not problem.index_d:
        yield Note("Choosing the keys is left out. `index_heads` and `index_d` add it.", "assumed")
    if problem.given.top_left and not problem.given.causal:
        yield Note("`top_left` aligns a causal mask, and this call has none. Add `causal` for one.")
    if problem.given.mask and any(mask.n != mask.n_kv for mask, _ in problem.sequences):
        yield Note(
            "A mask function counts both q and kv from 0, as in FlexAttention. If the queries are "
            "the last tokens, add their offset to q in `mask`.",
            "convention",
        )
    if (scan := problem.given.domain.scan) and scan.is_sampled:
        yield Note(
            "The mask is sampled: a square of 128 whose border is all kept, or all hidden, is "
            "taken to be so inside too.",
            "sampled",
            "mask",
        )
    if (
        any("top_left" in kernel.conventions for kernel in kernels)
        and problem.given.is_bottom_right
    ):
        yield Note(
            "This mask is aligned bottom-right, and PyTorch's is_causal top-left. They differ with "
            "unequal numbers of queries and keys: add `top_left` if the call uses is_causal.",
            "convention",
        )
    if problem.dense_mask and kernels[0].needs_mask_tensor(problem, schedule.gpu):
        yield Note(
            f"{kernels[0].name} can get this mask only as a tensor, so it skips nothing. "
            "`iosim kernels` lists those that do.",
            "convention",
        )


def _on_the_card(schedule: Schedule, launches: Sequence[LaunchCost]) -> Iterator[Note]:
    problem, gpu = schedule.problem, schedule.gpu
    if any(is_crowded(launch.traffic, gpu) for launch in launches):
        yield Note(
            "Thread blocks fall out of step here, and the tiles that they share crowd L2. The "
            "bytes through HBM may be several times too high or too low. `iosim simulate` can "
            "replay them through a cache.",
            "uncertain_bytes",
        )
    if gpu.dies > 1 and (problem.domain.causal or problem.domain.is_irregular):
        text = f"For such a call, what the {gpu.dies} dies fetch can be several times off."
        if not (problem.top_k or problem.linear):
            text += " `iosim simulate` can replay them through a cache."
        yield Note(text, "uncertain_bytes")
    if problem.dtype == "fp8" and not gpu.fp8_tensor_tflops:
        text = f"{gpu.name} has no fp8 tensor cores, so the GEMMs run in 16 bits."
        yield Note(text, field="dtype")
    if problem.tf32 and problem.dtype != "fp32":
        yield Note("`tf32` changes only calls in fp32. Add `dtype='fp32'`.", field="tf32")
    if problem.dtype == "fp32" and not any(
        launch.block.tf32_passes for launch in schedule.launches
    ):
        text = "In fp32 the GEMMs run on the ordinary cores, not the tensor cores."
        if not (problem.tf32 or "tf32" in gpu.architecture.lacks):
            text += " If TF32 is allowed, as it is by default in Triton's tl.dot, add `tf32`."
        yield Note(text, field="dtype")
    if problem.dtype == "fp32" and schedule.runnable:
        text = "iosim's own kernels are not built for fp32. This is what a port might cost. "
        if problem.family == "exact":
            text += "`iosim kernels` lists any that take the call."
        else:
            text += "No library's is described for such a call in fp32."
        yield Note(text, field="dtype")
    for one in schedule.passes:
        if block := next((x.block for x in one.launches if x.block.is_cut_down), None):
            yield Note(
                f"The default tiles of {one.kernel.name} need more shared memory than {gpu.model} "
                f"has, so it must be given smaller ones. This is with {one.tiles.tile_q} x "
                f"{one.tiles.tile_k} and num_stages={block.pipeline_stages}.",
                "assumed",
            )
    is_foreign = gpu.architecture.library and not gpu.compute_capability
    if schedule.runnable and (is_foreign or "async_copies" not in gpu.architecture.features):
        text = f"iosim's own kernels do not run on {gpu.model}. This is what a port might cost."
        yield Note(text, "portable")
    if gpu.architecture.instruction == "tcgen05" and schedule.runnable:
        text = (
            f"On {gpu.model} this is iosim's portable kernel, which reaches about a quarter of "
            "the card's tensor rate. "
        ) + (
            "No library's is fused, but `iosim kernels` ranks them beside it."
            if schedule.problem.linear
            else "With no `algorithm`, `predict` takes a library's native one."
        )
        yield Note(text, "portable")
    needed = max(launch.block.shared_bytes for launch in schedule.launches)
    if needed > gpu.shared_bytes_per_block:
        text = f"a block needs {needed:,} bytes of shared memory, and {gpu.name} allows "
        cause = (
            "No kernel can run this"
            if schedule.kernels[0].takes_tiles
            else "As described it cannot run"
        )
        yield Note(f"{cause}: {text}{gpu.shared_bytes_per_block:,}.", "limit", "d")
