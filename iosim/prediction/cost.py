"""Everything that the model says about a schedule: counted work and bytes, and predicted time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from iosim.algorithms.schedule import KernelPass, Schedule
from iosim.core.launch import Launch, Tiles
from iosim.errors import Note
from iosim.hardware.datasheet import Gpu
from iosim.perf.constants import Constants
from iosim.perf.launches import LaunchCost, Run
from iosim.perf.plan import Estimate, Plan, Span, estimate
from iosim.perf.roofline import largest, plain_roofline_us
from iosim.perf.traffic import LaunchTraffic, padding_bytes, tensor_traffic
from iosim.perf.visits import block_counts
from iosim.prediction import totals
from iosim.prediction.engine import engine_us, mask_conversion_us, writes_cache
from iosim.prediction.evidence import Evidence, Level, evidence
from iosim.prediction.fits import ChosenFit, ErrorRange, choose_fit
from iosim.prediction.notes import notes_on
from iosim.prediction.terms import TENSOR_CORES, gemm_unit

_KEYS = (
    *("flops", "executed_flops", "textbook_bytes", "sram_bytes", "l2_read_bytes"),
    *("l2_write_bytes", "hbm_bytes", "hbm_read_bytes", "hbm_write_bytes", "compulsory_bytes"),
    *("peak_memory_bytes", "arithmetic_intensity", "roofline_us", "predicted_us"),
    *("predicted_low_us", "predicted_high_us", "sustained_us", "limited_by"),
    *("tflops", "paper_tflops", "flops_share_of_peak", "hbm_share_of_peak", "evidence"),
    *("full_blocks", "partial_blocks", "l2_miss_bytes"),
)
CANNOT_RUN = ("unsupported", "unbuilt", "limit", "does_not_fit")  # kinds of note
_COLUMNS = {
    "member": attrgetter("schedule.algorithm"),
    **{name: attrgetter(f"schedule.tiles.{name}") for name in Tiles._fields},
    **{key: attrgetter(key) for key in _KEYS},
}


class TensorCost(NamedTuple):
    name: str
    l2_read_bytes: int
    l2_write_bytes: int
    hbm_read_bytes: int
    hbm_write_bytes: int


@dataclass(repr=False)
class Cost(Estimate):
    """The cost of one call. FLOPs and the bytes through SRAM and L2 are counted. HBM bytes and
    times are predicted."""

    schedule: Schedule
    fits: tuple[ChosenFit, ...]  # one for each of its passes
    flops: int  # of the useful GEMMs
    compulsory_bytes: int

    @property
    def first_fit(self) -> ChosenFit:
        """Of the first pass that computes attention."""
        return self.fits[self.schedule.first]

    @cached_property
    def _peak_flops(self) -> float:
        return totals.flops_at_peak(self.schedule.problem, self.schedule.gpu)

    @property
    def append_us(self) -> float:
        """The part of its time that writes a KV cache, for a kernel that does."""
        return sum(span.time_us for span in self.spans)

    @property
    def textbook_bytes(self) -> int:
        return totals.textbook_bytes(self.schedule)

    @property
    def peak_memory_bytes(self) -> int:
        return totals.peak_memory_bytes(self.schedule)

    @cached_property
    def _blocks_kept(self) -> tuple[int, int]:
        problem = self.schedule.problem
        return (0, 0) if problem.linear else block_counts(problem.domain)

    @property
    def full_blocks(self) -> int:
        """Squares of `block_size` that the mask keeps wholly, over all heads and sequences."""
        return self._blocks_kept[0]

    @property
    def partial_blocks(self) -> int:
        return self._blocks_kept[1]

    @cached_property
    def _evidence(self) -> Evidence:
        return evidence(self.schedule, self.fits)

    @property
    def evidence(self) -> Level:
        """`fitted`: this kernel was timed on this card, on such calls. `transferred`: on a related
        card. `unchecked`: neither."""
        return self._evidence.level

    @property
    def error_range(self) -> ErrorRange:
        return self._evidence.error

    @property
    def arithmetic_intensity(self) -> float:
        """Useful FLOPs for each byte through HBM."""
        return self.flops / max(1, self.hbm_bytes)

    @property
    def roofline_us(self) -> float:
        """max(FLOPs / peak, HBM bytes / bandwidth), on the datasheet's figures."""
        return plain_roofline_us(self._peak_flops, self.hbm_bytes, self.gemm_dtype, self.gpu)

    @property
    def gemm_dtype(self) -> str:
        """The format whose peak rate bounds it. A kernel may use TF32 unasked, in three passes."""
        dtype = self.schedule.problem.dtype
        return "tf32" if dtype == "fp32" and self.main.traffic.launch.block.tf32_passes else dtype

    @property
    def tflops(self) -> float:
        """Useful FLOPs over the predicted time."""
        return self.flops / self.predicted_us / 1e6

    @property
    def paper_tflops(self) -> float:
        """As the FlashAttention papers count: a backward pass is 2.5 forward passes, not 2."""
        problem = self.schedule.problem
        pass_ = "forward" if problem.linear else problem.pass_  # it has no scores to recompute
        return self.tflops * totals.PAPER_GEMMS[pass_] / totals.USEFUL_GEMMS[pass_]

    @property
    def flops_share_of_peak(self) -> float:
        return self._peak_flops / self.predicted_us / 1e6 / self.gpu.peak_tflops(self.gemm_dtype)

    @property
    def hbm_share_of_peak(self) -> float:
        return self.hbm_bytes / self.predicted_us / 1e3 / self.schedule.gpu.hbm_gb_per_s

    @property
    def limited_by(self) -> str:
        """The resource, or the wait, that would take longest alone, over all the launches."""
        if (limit := largest(self.terms_us)) == TENSOR_CORES:
            return gemm_unit(self.main.traffic.launch)
        return "decays" if limit == "softmax" and self.schedule.problem.linear else limit

    @property
    def main(self) -> LaunchCost:
        """The launch with the most GEMMs."""
        return max(self.launches, key=lambda launch: launch.traffic.executed_flops)

    @property
    def cause(self) -> str | None:
        return self.main.time.cause if self.limited_by == "latency" else None

    @property
    def predicted_low_us(self) -> float:
        """About nine in ten measurements fall between this and `predicted_high_us`. It is never
        below the roofline, of which a warm L2 leaves only the FLOPs certain."""
        problem, gpu = self.schedule.problem, self.schedule.gpu
        hbm_bytes = 0 if problem.warm_l2 else self.hbm_bytes
        least_us = min(
            self.predicted_us, plain_roofline_us(self._peak_flops, hbm_bytes, self.gemm_dtype, gpu)
        )
        return max(least_us, self.predicted_us * self.error_range.low)

    @property
    def predicted_high_us(self) -> float:
        return self.predicted_us * self.error_range.high

    @property
    def notes(self) -> tuple[Note, ...]:
        """What a reader should know before trusting the time."""
        return tuple(dict.fromkeys(notes_on(self.schedule, self.fits, self.launches)))

    @property
    def can_run(self) -> bool:
        """Whether the kernel takes this call, and the card has the memory for it."""
        fits = self.peak_memory_bytes <= self.schedule.gpu.hbm_bytes
        return fits and not any(note.kind in CANNOT_RUN for note in self.notes)

    @cached_property
    def tensors(self) -> tuple[TensorCost, ...]:
        """The bytes of each tensor over the whole call, in order of first use."""
        tensors = []
        for name, l2 in tensor_traffic(self.schedule.launches).items():
            hbm = [one.hbm.tensors[name] for one in self.launches if name in one.hbm.tensors]
            read, written = sum(t.read_bytes for t in hbm), sum(t.write_bytes for t in hbm)
            tensors.append(
                TensorCost(name, l2.loaded_bytes, l2.stored_bytes, round(read), round(written))
            )
        if padding := sum(padding_bytes(launch.traffic) for launch in self.launches):
            tensors.append(TensorCost("padding", padding, 0, 0, 0))
        return tuple(tensors)

    def to_dict(self) -> dict[str, Any]:
        """The figures, and the member and tiles that they are for, as flat scalars."""
        return to_dicts([self])[0]

    def __repr__(self) -> str:
        return f"Cost({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


def to_dicts(costs: Sequence[Cost]) -> list[dict[str, Any]]:
    """Each figure is worked out for all the costs before the next, which is quicker."""
    columns = [list(map(figure, costs)) for figure in _COLUMNS.values()]
    return [dict(zip(_COLUMNS, row, strict=True)) for row in zip(*columns, strict=True)]


def cost(schedule: Schedule, traffic: Sequence[LaunchTraffic] = ()) -> Cost:
    """`traffic` stands in for the launches' own counts, where those depend on the data."""
    gpu, problem = schedule.gpu, schedule.problem
    fits = tuple([choose_fit(p.kernel, p.pass_, p.launches, gpu) for p in schedule.passes])
    total = estimate(plan_of(schedule, fits, traffic), gpu)
    flops, least = totals.useful_flops(problem), totals.compulsory_bytes(problem)
    return Cost(**vars(total), schedule=schedule, fits=fits, flops=flops, compulsory_bytes=least)


def plan_of(
    schedule: Schedule, fits: Sequence[ChosenFit], traffic: Sequence[LaunchTraffic] = ()
) -> Plan:
    """Its launches with their constants. The parts of a mixed batch share no data, so each is a
    plan of its own."""
    gpu, warm_l2 = schedule.gpu, bool(schedule.problem.warm_l2)
    steps: list[Run | Span | Plan] = []
    for one, chosen in zip(schedule.passes, fits, strict=True):
        runs = [Run(each, constants_of(one, each, chosen, gpu)) for each in one.launches]
        if traffic:
            runs = [Run(t.launch, run.constants, t) for run, t in zip(runs, traffic, strict=True)]
        if writes_cache(one, chosen):
            time_us = engine_us(one, gpu, [run.constants for run in runs])
            steps.insert(0, Span("write the KV cache", "HBM", time_us))
        steps += [Plan(one.kernel.name, runs, warm_l2=warm_l2)] if one.queries else runs
    return Plan(schedule.algorithm, steps, warm_l2=warm_l2)


def constants_of(one: KernelPass, launch: Launch, chosen: ChosenFit, gpu: Gpu) -> Constants:
    k = chosen.constants(launch, one.problem)
    converts_mask = one.problem.dense_mask and launch.pass_ == "forward"
    if converts_mask and any(move.tensor.changes_scores for move in launch.main_loop):
        return k._replace(start_us=k.start_us + mask_conversion_us(one, gpu))
    return k


def hbm_by_tensor(schedule: Schedule) -> dict[str, tuple[int, int]]:
    """Each tensor's (read, written) HBM bytes over a whole call, from a cold L2."""
    cold = replace(schedule, problem=replace(schedule.problem, warm_l2=False))
    tensors = cost(cold).tensors[: len(schedule.tensors)]
    return {t.name: (t.hbm_read_bytes, t.hbm_write_bytes) for t in tensors}
