"""What a layout costs: its steps as a plan of kernels, merges and transfers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from iosim.core.problem import Problem
from iosim.formats.files import DATA, shipped_toml
from iosim.hardware.datasheet import Gpu
from iosim.hardware.links import LINKS
from iosim.parallel import links
from iosim.parallel.layouts import Layout
from iosim.parallel.steps import Exchange, Sizes, Work, held_bytes, link_bytes, steps_of
from iosim.perf.fitted import RANGES
from iosim.perf.plan import Plan, Span, Transfer, estimate
from iosim.prediction.cost import Cost
from iosim.prediction.evidence import Evidence, Level, weakest
from iosim.prediction.fits import ErrorRange
from iosim.prediction.predict import cached_cost

PATH = DATA / "parallel.toml"
TABLE = shipped_toml(PATH)
_COLLECTIVES = {
    links.ALL_GATHER: links.all_gather,
    links.ALL_TO_ALL: links.all_to_all,
    links.REDUCE_SCATTER: links.reduce_scatter,
    links.SEND: links.pass_on,
}


class Busy(NamedTuple):
    """One GPU's time in a step."""

    attention_us: float
    merges_us: float  # with the copies


@dataclass(frozen=True)
class Machine:
    gpu: Gpu
    gpus: int
    algorithm: str
    stride: int = 1  # other parallelism, such as a model's tensors, may lie between the GPUs
    replicas: int = 1  # and more such machines may follow it
    merge_passes: float = TABLE["merge_passes"]

    def kernel(self, call: Problem) -> Cost:
        return cached_cost(call, self.gpu, self.algorithm)

    def busy(self, work: Work) -> Busy:
        rates = self.gpu.calibration
        merges_us = self.merge_passes * work.merged_bytes / rates.hbm_copy_gb_per_s / 1e3
        merges_us += (rates.launch_us + rates.hbm_startup_us) * bool(work.merged_bytes)
        return Busy(sum(self.kernel(call).sustained_us for call in work.calls), merges_us)

    def transfers(self, exchanges: Sequence[Exchange]) -> list[Transfer]:
        job = self.stride * self.gpus * self.replicas
        return [
            transfer
            for operation, ranks, stride, size_bytes in exchanges
            for transfer in _COLLECTIVES[operation](
                self.gpu, ranks, size_bytes / self.gpus, stride * self.stride, job
            )
        ]


@dataclass(frozen=True)
class LayoutCost:
    """Link bytes and memory are counted. Times are predicted, for calls in a long loop."""

    layout: Layout
    link_bytes: int  # that all the GPUs receive together
    peak_memory_bytes: int  # on one GPU
    fits: bool
    predicted_us: float
    predicted_low_us: float
    predicted_high_us: float
    attention_us: float  # of each step's slowest GPU
    merges_us: float
    exposed_us: float  # of the transfers: what no work hides
    evidence: Level
    links: tuple[str, ...]
    kernels: tuple[Cost, ...]

    def to_dict(self) -> dict[str, Any]:
        layout = self.layout
        named = {"strategy": layout.strategy, "ulysses": layout.ulysses, "name": layout.name}
        ways = {name: getattr(layout, name) for name in ("sequence_ways", "query_ways", "key_ways")}
        figures = {
            key: value for key, value in vars(self).items() if key not in ("layout", "kernels")
        }
        return named | ways | figures


def layout_cost(problem: Problem, layout: Layout, machine: Machine) -> LayoutCost:
    steps = steps_of(problem, layout)
    timed = [
        (
            max(map(machine.busy, step.works), key=sum),
            machine.transfers(step.exchanges),
            step.repeats,
        )
        for step in steps
    ]
    kernels = tuple(
        {c: machine.kernel(c) for s in steps for w in s.works for c in w.calls}.values()
    )
    used = tuple({each.link: None for _, transfers, _ in timed for each in transfers})
    level, (low, high) = _evidence(problem, layout, kernels, used)

    def time_us(work_factor: float = 1, link_factor: float | None = None) -> float:
        each = [_step_plan(*one, work_factor, link_factor) for one in timed]
        return estimate(Plan(layout.name, each), machine.gpu).burst_us

    total_us = time_us()
    attention_us, merges_us = (sum(busy[i] * repeats for busy, _, repeats in timed) for i in (0, 1))
    memory_bytes = sum(held_bytes(problem, layout)) + max(map(_scratch_bytes, kernels), default=0)
    return LayoutCost(
        *(layout, link_bytes(steps), memory_bytes, memory_bytes <= machine.gpu.hbm_bytes),
        *(total_us, time_us(low, low), time_us(high, high)),
        *(attention_us, merges_us, abs(round(total_us - attention_us - merges_us, 3))),
        *(level, used, kernels),
    )


def _step_plan(
    busy: Busy, transfers: list[Transfer], repeats: int, factor: float, link_factor: float | None
) -> Plan:
    """At an end of its range, a link that differs between machines has a factor of its own."""
    sent = []
    for each in transfers:
        scale = link_factor or 1
        if link_factor and each.link not in LINKS["checked"]:
            scale = LINKS["slowest_machine"] if link_factor > 1 else each.least_us / each.time_us
        sent.append(each.times(repeats * scale))
    work = Span("work", "the GPU", repeats * factor * sum(busy))
    return Plan("step", [work, Plan("transfers", sent)], overlapped=True)


def _scratch_bytes(kernel: Cost) -> int:
    call = kernel.schedule.problem
    return max(0, kernel.peak_memory_bytes - Sizes.of(call).held(call.pass_))


def _evidence(
    problem: Problem, layout: Layout, kernels: Sequence[Cost], used: Sequence[str]
) -> Evidence:
    """The weakest of the kernels' and the layout's. Whole calls were timed only in some layouts, on
    long sequences, and through some links."""
    timed = TABLE["timed"]
    is_like_the_rows = (
        layout.strategy in timed["strategies"]
        and layout.gpus <= timed["most_gpus"]
        and problem.n >= timed["fewest_tokens"] * layout.gpus
        and problem.n == problem.n_kv
        and not problem.window
        and set(used) <= set(timed["links"])
    )
    parts = [Evidence(each.evidence, each.error_range) for each in kernels]
    if layout.gpus > 1:
        level: Level = "fitted" if is_like_the_rows else "unchecked"
        error = TABLE["range"] if is_like_the_rows else RANGES["unchecked"]
        parts.append(Evidence(level, ErrorRange(*error)))
    return weakest(parts)
