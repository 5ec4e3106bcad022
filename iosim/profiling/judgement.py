"""What `iosim judge` finds: the measured figures of one call, and what they are set against."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from iosim.algorithms.linear import recurrence
from iosim.core.fields import ELEMENT_BYTES
from iosim.core.measurements import problem_dict
from iosim.core.problem import Problem
from iosim.errors import Note
from iosim.formats.ncu_export import Launch
from iosim.hardware.datasheet import Gpu
from iosim.prediction.cost import Cost
from iosim.prediction.predict import TilesLike
from iosim.prediction.totals import compulsory_bytes, flops_at_peak, useful_flops
from iosim.profiling.card import Card
from iosim.profiling.kernel_calls import Calls
from iosim.profiling.kernel_names import short_name

MOST_FLOPS_SHARE, MOST_HBM_SHARE = 1.1, 1.05  # of a datasheet's peak: clocks can be set higher
HBM_SOURCES = ("counters", "rate x duration", "share of peak x duration")  # best first


class Question(NamedTuple):
    """What the user says beside a profile. The profile supplies what is left open."""

    shape: Mapping[str, Any]  # fields of a Problem
    gpu: Gpu | None
    algorithm: str | None  # the kernel to predict. In a trace, no other is proposed
    kernel: str | None  # picks the attention kernels by name
    calls: int | None  # that those of an ncu export make
    tiles: TilesLike


class Kernel(NamedTuple):
    """Means over the launches of one kernel."""

    name: str
    full_name: str
    launches_per_call: float
    blocks: int | None
    time_us: float | None
    hbm_bytes: float | None


class Measured(NamedTuple):
    """Means per call. A figure is None unless the export has it for every launch."""

    calls: int
    time_us: float | None
    hbm_bytes: int | None
    hbm_source: str | None
    hbm_read_bytes: int | None
    hbm_write_bytes: int | None
    l2_read_bytes: int | None
    l2_write_bytes: int | None
    local_store_bytes: int | None
    kernels: list[Kernel]
    main: list[Launch]  # the launches of the kernel that takes longest

    def of_main(self, figure: str) -> float | None:
        return _mean([launch.figures.get(figure) for launch in self.main])


def hbm_bytes_of(launch: Launch, card: Card) -> tuple[float | None, str | None]:
    """The bytes, and where they come from: ncu's usual sections have rates and no counts."""
    figures, time_s = launch.figures, launch.figures.get("time_s")
    read, written = figures.get("hbm_read_bytes"), figures.get("hbm_write_bytes")
    if read is not None and written is not None:
        return read + written, HBM_SOURCES[0]
    if "hbm_bytes" in figures:
        return figures["hbm_bytes"], HBM_SOURCES[0]
    if (total := _bytes(launch, "hbm_bytes")) is not None:
        return total, HBM_SOURCES[1]
    read, written = _bytes(launch, "hbm_read_bytes"), _bytes(launch, "hbm_write_bytes")
    if read is not None and written is not None:
        return read + written, HBM_SOURCES[1]
    if time_s and "hbm_share" in figures and card.status == "known":
        return figures["hbm_share"] * card.gpu.hbm_gb_per_s * 1e9 * time_s, HBM_SOURCES[2]
    return None, None


def _bytes(launch: Launch, figure: str) -> float | None:
    rate, time_s = launch.figures.get(figure + "_per_s"), launch.figures.get("time_s")
    return launch.figures.get(figure, rate * time_s if rate is not None and time_s else None)


def _time_us(launch: Launch) -> float | None:
    return launch.figures.get("time_s", 0) * 1e6 or None


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


def measured(sorts: Sequence[Calls], card: Card) -> Measured:
    """One call of each sort, added up: that is one sort, or a forward and a backward one."""

    def per_call(value: Callable[[Launch], float | None]) -> float | None:
        total = 0.0
        for sort in sorts:
            if (mean := _mean(list(map(value, sort.launches)))) is None:
                return None
            total += mean * len(sort.launches) / sort.calls
        return total

    def whole(value: Callable[[Launch], float | None]) -> int | None:
        return None if (total := per_call(value)) is None else round(total)

    def hbm(launch: Launch) -> float | None:
        return hbm_bytes_of(launch, card)[0]

    kernels: list[tuple[Kernel, list[Launch]]] = []
    for sort in sorts:
        by_name: dict[tuple[str, int | None], list[Launch]] = {}
        for launch in sort.launches:
            by_name.setdefault((launch.kernel, launch.blocks), []).append(launch)
        for (name, blocks), same in by_name.items():
            means = _mean(list(map(_time_us, same))), _mean(list(map(hbm, same)))
            kernel = Kernel(short_name(name), name, len(same) / sort.calls, blocks, *means)
            kernels.append((kernel, same))
    sources = {hbm_bytes_of(launch, card)[1] for sort in sorts for launch in sort.launches}
    time_us = per_call(_time_us)
    return Measured(
        calls=min(sort.calls for sort in sorts),
        time_us=time_us and float(f"{time_us:.12g}"),
        hbm_bytes=whole(hbm),
        hbm_source=next((s for s in (None, *reversed(HBM_SOURCES)) if s in sources), None),
        hbm_read_bytes=whole(lambda launch: _bytes(launch, "hbm_read_bytes")),
        hbm_write_bytes=whole(lambda launch: _bytes(launch, "hbm_write_bytes")),
        l2_read_bytes=whole(lambda launch: _bytes(launch, "l2_read_bytes")),
        l2_write_bytes=whole(lambda launch: _bytes(launch, "l2_write_bytes")),
        local_store_bytes=whole(lambda launch: _bytes(launch, "local_store_bytes")),
        kernels=[kernel for kernel, _ in kernels],
        main=max(kernels, key=lambda pair: pair[0].time_us or 0)[1],
    )


class Needs(NamedTuple):
    """The compulsory bytes, in their two directions."""

    read_bytes: int
    write_bytes: int


def needs(problem: Problem) -> Needs:
    queries, keys = problem.domain.queries, problem.domain.keys
    output, gradients = queries * problem.d_v, (queries + keys) * problem.d + keys * problem.d_v
    elements = {"forward": output, "backward": gradients, "both": output + gradients}
    written = elements[problem.pass_] * ELEMENT_BYTES[problem.output_dtype]
    if problem.linear:
        written = recurrence.result_bytes(problem)
    return Needs(compulsory_bytes(problem) - written, written)


class Judgement(NamedTuple):
    problem: Problem | None
    card: Card
    measured: Measured
    algorithm: str | None  # what the prediction is for
    predicted: Cost | None
    is_of_its_kernel: bool  # the prediction is, and not of the card's default
    limited_by: str | None = None
    limit_evidence: str | None = None
    warnings: tuple[Note, ...] = ()  # reasons to doubt the figures, and traffic that should not be
    advice: tuple[str, ...] = ()
    profiled: bool = True  # if not, the user gave the time, and nothing else is known

    @property
    def gpu(self) -> Gpu:
        return self.card.gpu

    @property
    def tflops(self) -> float | None:
        """Useful FLOPs only: masked pairs and recomputed scores do not count."""
        time_us = self.measured.time_us
        return useful_flops(self.problem) / time_us / 1e6 if self.problem and time_us else None

    @property
    def tf32_passes(self) -> int:
        """That each GEMM in fp32 takes on the tensor cores. A kernel may use them unasked."""
        if not self.problem or self.problem.dtype != "fp32":
            return 0
        if self.predicted and self.is_of_its_kernel:
            return self.predicted.main.traffic.launch.block.tf32_passes
        return int(self.problem.tf32 and "tf32" not in self.gpu.architecture.lacks)

    @property
    def flops_share(self) -> float | None:
        problem, time_us = self.problem, self.measured.time_us
        if not (problem and time_us):
            return None
        peak_tflops = self.gpu.peak_tflops("tf32" if self.tf32_passes else problem.dtype)
        return flops_at_peak(problem, self.gpu) / time_us / 1e6 / peak_tflops

    @property
    def hbm_gb_per_s(self) -> float | None:
        moved, time_us = self.measured.hbm_bytes, self.measured.time_us
        return moved / time_us / 1e3 if moved is not None and time_us else None

    @property
    def hbm_share(self) -> float | None:
        if self.card.status != "known" and self.measured.of_main("hbm_share") is not None:
            return self.measured.of_main("hbm_share")
        return self.hbm_gb_per_s and self.hbm_gb_per_s / self.gpu.hbm_gb_per_s

    @property
    def is_impossible(self) -> bool:
        """Whether the card cannot do this shape in this time, so that no rate of it is a fact."""
        flops_share, hbm_share = self.flops_share or 0, self.least_hbm_share or 0
        return flops_share > MOST_FLOPS_SHARE or hbm_share > MOST_HBM_SHARE

    @property
    def least_hbm_share(self) -> float | None:
        """As recorded, or else that of the compulsory bytes which L2 cannot hold."""
        if self.hbm_share or not (self.problem and self.measured.time_us):
            return self.hbm_share
        beyond_l2 = max(0, compulsory_bytes(self.problem) - self.gpu.last_cache.size_bytes)
        return beyond_l2 / self.measured.time_us / 1e3 / self.gpu.hbm_gb_per_s

    def to_dict(self) -> dict[str, Any]:
        figures = self.measured._asdict()
        del figures["main"]
        return {
            "gpu": self.gpu.name if self.problem or self.card.status == "known" else None,
            "gpu_known": self.card.status == "known",
            "problem": self.problem and problem_dict(self.problem),
            **figures,
            "compulsory_bytes": self.problem and compulsory_bytes(self.problem),
            "tflops": self.tflops,
            "flops_share_of_peak": self.flops_share,
            "hbm_share_of_peak": self.hbm_share,
            "limited_by": self.limited_by,
            "limit_evidence": self.limit_evidence,
            "algorithm": self.algorithm,
            "predicted": self.predicted,
            "warnings": self.warnings,
            "advice": self.advice,
        }
