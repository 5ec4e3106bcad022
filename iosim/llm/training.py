"""The time and memory of one training step: forward, loss, backward and AdamW, all in bf16."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from iosim.core.masks import ceil_div
from iosim.core.problem import Problem
from iosim.errors import Note
from iosim.hardware.datasheet import Gpu
from iosim.llm.operations import ELEMENT_BYTES, Phase, Timeline, in_card_format
from iosim.llm.passes import FITTED, PASSES
from iosim.llm.sharding import Sharding, context_layout, weight_bytes, weight_transfers
from iosim.llm.training_memory import (
    fitting_steps,
    longest_context,
    memory_parts,
    scan_schedule,
    usable_bytes,
)
from iosim.llm.training_step import (
    Elementwise,
    Gemm,
    Regrouping,
    Step,
    head,
    layers,
    loss,
    recomputed,
)
from iosim.parallel import links
from iosim.parallel.timing import Machine, layout_cost
from iosim.perf.plan import Plan, Transfer
from iosim.prediction.cost import cost
from iosim.prediction.default import OURS, best_library
from iosim.prediction.evidence import Level
from iosim.prediction.planner import plan
from iosim.prediction.totals import useful_flops


@dataclass(frozen=True)
class StepCost(Phase):
    """Sizes are for one GPU."""

    peak_memory_bytes: int
    fits: bool
    longest_context: int  # that fits at this batch; 0 if the weights and AdamW's state do not
    memory_parts_bytes: dict[str, int]  # at the peak
    exposed_us: float  # of the transfers: what no work hides
    tokens_per_s: float
    gpu_tokens_per_s: float
    mfu: float  # useful FLOPs over the cards' peak: none that are recomputed or masked


@dataclass(frozen=True)
class Training:
    naive: StepCost
    tiled: StepCost
    speedup: float
    state_bytes: int  # weights, gradients and AdamW's two moments, of the whole model
    notes: tuple[str, ...]
    attention_kernels: tuple[str, ...]  # of the tiled step
    evidence: Level


def training(step: Step, gpu: Gpu, algorithm: str | None = None) -> Training:
    """With naive and with tiled attention. `algorithm` is the tiled kernel, by default the card's
    best library's. Naive attention is always PyTorch's."""
    costs, flops = [], _model_flops(step)
    notes: dict[str, None] = {}
    for each in (step._replace(naive=True), step._replace(naive=False)):
        timeline, parts = step_timeline(each, gpu, algorithm), memory_parts(each, gpu)
        phase, data, gpus = Phase.of(timeline), step.sharding.data, step.sharding.gpus
        tokens_per_s = 1e6 * data * step.batch * step.n / phase.predicted_us
        costs.append(
            StepCost(
                **vars(phase),
                peak_memory_bytes=sum(parts.values()),
                fits=sum(parts.values()) <= usable_bytes(gpu, step.sharding),
                longest_context=longest_context(each, gpu),
                memory_parts_bytes=parts,
                exposed_us=phase.parts_us.get("links", 0.0),
                tokens_per_s=tokens_per_s,
                gpu_tokens_per_s=tokens_per_s / gpus,
                mfu=data * flops / phase.predicted_us / 1e6 / gpus / gpu.fp16_tensor_tflops,
            )
        )
        notes |= timeline.notes
    speedup, kernels = costs[0].predicted_us / costs[1].predicted_us, timeline.attention_kernels
    unchecked, state_bytes = list(_unchecked(step, gpu)), 4 * ELEMENT_BYTES * step.model.parameters
    notes |= dict.fromkeys(Note(f"{what} is unchecked.", "unfitted") for what in unchecked)
    if gpus > 1:
        sort = "data parallelism alone" if gpus == data else "tensor or context parallelism"
        low, high = FITTED["published_ranges"][sort]
        text = f"Published runs with {sort} took {low} to {high} times the predicted time."
        notes[Note(text, "unfitted")] = None
    level: Level = "unchecked" if unchecked else "fitted"
    return Training(costs[0], costs[1], speedup, state_bytes, tuple(notes), tuple(kernels), level)


def _unchecked(step: Step, gpu: Gpu) -> Iterator[str]:
    model, sharding = step.model, step.sharding
    is_plain = not (model.encoder and model.decoder) and not any(
        layer.recurrent or any(mlp.experts > 1 for mlp in layer.mlps) for layer in model.layers
    )
    candidates = {
        "Training on this card": not any(map(gpu.is_card, FITTED["training_cards"])),
        "Training this sort of model": not is_plain,
        "The time of tensor or context parallelism": sharding.tensor * sharding.context > 1,
        "Memory on several GPUs": sharding.gpus > 1,
    }
    return (what for what, applies in candidates.items() if applies)


@lru_cache(maxsize=64)
def fitting_layout(step: Step, gpu: Gpu, algorithm: str | None) -> dict[str, Any] | None:
    """Of the layouts that fit on the fewest GPUs, the one with the most tokens a second."""

    def time_us(option: Step) -> float:
        return step_timeline(option, gpu, algorithm).time_us / option.sharding.data

    best = min(fitting_steps(step, gpu), key=time_us, default=None)
    if best is None:
        return None
    savings = {"checkpointing": best.checkpointing, "chunked_loss": best.chunked_loss}
    return {**best.sharding.keywords(), **savings}


def step_timeline(step: Step, gpu: Gpu, algorithm: str | None = None) -> Timeline:
    timeline, sharding = Timeline(gpu), step.sharding
    attention: Counter[Problem] = Counter()
    groups: list[tuple[Iterable[Any], float]] = [*layers(step), (head(step), 1), loss(step)]
    if step.checkpointing:
        groups += [(recomputed(operations), repeats) for operations, repeats in layers(step)]
    for operation, repeats in ((op, repeats) for ops, repeats in groups for op in ops):
        if isinstance(operation, Problem) and operation.linear:
            timeline.scan(cost(scan_schedule(operation, gpu)), repeats)
        elif isinstance(operation, Problem):
            attention[in_card_format(operation, gpu)] += round(repeats)
        elif isinstance(operation, Elementwise):
            _stream(timeline, operation, repeats)
        elif isinstance(operation, Regrouping):
            among = gpu, sharding.tensor, operation.elements * ELEMENT_BYTES, 1, sharding.gpus
            sent = links.all_gather(*among) + links.reduce_scatter(*among)
            _wait_for(timeline, [each.times(operation.passes * repeats) for each in sent])
        else:
            rows, matrix, copies, _, passes = operation
            moved_bytes = copies * matrix.parameters * ELEMENT_BYTES
            timeline.gemm(rows, matrix, passes * repeats, moved_bytes, padded=False)
    for problem, calls in attention.items():
        _attend(timeline, problem, calls, step, algorithm)
    own_bytes = weight_bytes(step.model, sharding.tensor)
    if sharding.shards > 1:
        timeline.stream("sharding", FITTED["sharding_passes"] * own_bytes, 0)
        passes_us = Timeline(gpu, timeline.plan).time_us
        forward_us = passes_us / (3 + step.checkpointing)
        _wait_for(
            timeline,
            weight_transfers(step.model, gpu, sharding, forward_us, passes_us - forward_us),
        )
    parameters = own_bytes / sharding.shards / ELEMENT_BYTES
    _stream(timeline, Elementwise(PASSES["adamw"], round(parameters), "optimizer"), 1)
    return timeline


def _stream(timeline: Timeline, operation: Elementwise, repeats: float) -> None:
    forward, backward, _, kernels, efficiency, _ = operation.passes
    values = operation.elements * (forward + backward) / efficiency
    timeline.stream(operation.part, repeats * values * ELEMENT_BYTES, repeats * kernels)


def _wait_for(timeline: Timeline, transfers: list[Transfer]) -> None:
    timeline.plan.append(Plan("links", transfers))
    timeline.notes |= dict.fromkeys(links.notes(timeline.gpu, [each.link for each in transfers]))


def _attend(timeline: Timeline, whole: Problem, calls: int, step: Step, asked: str | None) -> None:
    gpu, sharding = timeline.gpu, step.sharding
    n, n_kv = (ceil_div(length, sharding.context) for length in (whole.n, whole.n_kv))
    kernel = _kernel(step, replace(whole, n=n, n_kv=n_kv), gpu, asked)
    if sharding.context == 1:
        one = cost(plan(whole, gpu, kernel))
        timeline.attention(one, calls)
    else:
        problem, layout = context_layout(whole, gpu, sharding, step.naive)
        machine = Machine(gpu, layout.gpus, kernel, sharding.tensor, sharding.data)
        split = layout_cost(problem, layout, machine)
        one = split.kernels[0]
        timeline.attention(one, calls * (split.attention_us + split.merges_us) / one.sustained_us)
        for link in split.links[-1:]:  # a window of one token needs none
            timeline.add("links", link, calls * split.exposed_us)
        if not step.naive:
            text = f"With {sharding._replace(data=1).name}, attention is split by {layout.name}."
            timeline.notes[Note(text)] = None
    timeline.notes |= dict.fromkeys(one.notes)
    if step.model.style.attention_dropout and not step.naive:
        dropout_us = _dropout_us(whole, gpu) / sharding.context
        timeline.add("attention", "attention: dropout", calls * dropout_us)


def _kernel(step: Step, problem: Problem, gpu: Gpu, asked: str | None) -> str:
    """People train with a library's kernel, and with the same one when they recompute."""
    if step.naive:
        return "torch-eager"
    if asked:
        return asked
    return best_library(replace(problem, pass_="both"), gpu) or OURS


def _dropout_us(problem: Problem, gpu: Gpu) -> float:
    scores = problem.domain.visible_pairs()
    exponentials: float = scores * FITTED["dropout_exponentials"]
    exponentials /= 1 if problem.pass_ == "both" else 2
    return exponentials / gpu.calibration.exponentials_per_ns / 1e3


def _model_flops(step: Step) -> float:
    """Of one data-parallel group's sequences."""
    plain = step._replace(naive=False, chunked_loss=False, sharding=Sharding())
    flops = 0.0
    for operations, repeats in (*layers(plain), (head(plain), 1), loss(plain)):
        for operation in operations:
            if isinstance(operation, Problem):
                flops += repeats * useful_flops(operation)
            elif isinstance(operation, Gemm):
                flops += (
                    repeats * 2 * operation.passes * operation.rows * operation.matrix.parameters
                )
    return flops
