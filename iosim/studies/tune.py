"""Ranks the tile configurations of a shape on a card, and says why the others cannot run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from iosim.algorithms import Algorithm, first_pass, lookup, members, variants
from iosim.algorithms.layout import WARP
from iosim.algorithms.method import grid
from iosim.core.launch import Tiles
from iosim.core.problem import Problem
from iosim.core.progress import Progress, no_progress
from iosim.errors import InputError, LimitError, UnsupportedError
from iosim.hardware.datasheet import Gpu
from iosim.prediction import search
from iosim.prediction.cost import Cost, cost
from iosim.prediction.planner import plan, with_first_pass
from iosim.prediction.sketch import SHORT
from iosim.studies.bench import measure_live

_USUAL_SIZES = (64, 128, 256)  # people ask about these, so every refusal of them is explained


class Candidate(NamedTuple):
    cost: Cost
    is_default: bool  # what the planner picks
    measured_us: float | None = None
    why_unmeasured: str | None = None

    def to_dict(self) -> dict[str, Any]:
        figures = self.cost.to_dict()
        keys = ("member", *Tiles._fields, "predicted_us", "predicted_low_us", "predicted_high_us")
        main = self.cost.main
        block = main.traffic.launch.block
        return {
            **{key: figures[key] for key in (*keys, "limited_by")},
            "cause": self.cost.cause,
            "warps": block.threads // WARP,
            "stages": block.pipeline_stages,
            "registers": block.registers,
            "instruction": block.instruction_on(self.cost.schedule.gpu),
            "shared_bytes": block.shared_bytes,
            "blocks_per_sm": main.time.occupancy,
            "waves": main.time.waves,
            "default": self.is_default,
            "measured_us": self.measured_us,
        }


class Refused(NamedTuple):
    member: str
    tile_q: int
    tile_k: int
    reason: str


@dataclass(frozen=True)
class Tuning:
    problem: Problem
    gpu: Gpu
    candidates: list[Candidate]  # the best prediction first
    refused: list[Refused]


def tune(problem: Problem, gpu: Gpu, algorithm: str = "tiled") -> Tuning:
    """With both passes, the forward tiles vary and backward keeps the planner's."""
    if problem.top_k:
        raise UnsupportedError(
            "No kernel of iosim's is built for `top_k`, so there are no tiles to rank. "
            "`iosim kernels` compares the libraries."
        )
    if problem.linear:
        raise UnsupportedError(
            "The kernels for `linear` have one tile size. To weigh other chunks or segments, give "
            "`iosim sweep` lists for tile_k or splits."
        )
    problem, pass_ = problem.normal(), first_pass(problem)
    kernels = members(lookup(algorithm), problem, gpu, pass_)
    every = (variant for kernel in kernels for variant in variants(kernel, pass_))
    refused = [one for kernel in every for one in _refused(kernel, problem, gpu, pass_)]
    default = plan(problem, gpu, algorithm)
    options = search.candidates(kernels, problem, gpu, pass_)
    schedules = [with_first_pass(default, kernel, tiles) for kernel, tiles in options]
    schedules += [default] * bool(default.passes[0].queries)
    if not schedules:
        smallest = min(refused, key=lambda one: one.tile_q * one.tile_k)
        raise LimitError(f"Not even the smallest tile fits: {smallest.reason}. Try a smaller `d`.")
    candidates = [Candidate(cost(schedule), schedule == default) for schedule in schedules]
    candidates.sort(key=lambda candidate: (candidate.cost.predicted_us, not candidate.is_default))
    return Tuning(problem, gpu, candidates, refused)


def _refused(kernel: Algorithm, problem: Problem, gpu: Gpu, pass_: str) -> Iterator[Refused]:
    """The kernel's sizes that the card has no room for, and the usual ones that it cannot take."""
    method = kernel.method(pass_)
    usual = grid(_USUAL_SIZES, _USUAL_SIZES) if problem.n > SHORT else ()
    for tiles in sorted({*method.sizes(problem), *usual}):
        is_of_interest = not usual or tiles in usual or not method.why_invalid(problem, gpu, tiles)
        if is_of_interest and (reason := method.why_unlaunchable(problem, gpu, tiles)):
            yield Refused(kernel.name, tiles.tile_q, tiles.tile_k, reason)


def measure_best(tuning: Tuning, count: int, report: Progress = no_progress) -> Tuning:
    """Times the first `count` candidates on the card present. Their order stays the model's."""
    candidates = list(tuning.candidates)
    for index, candidate in enumerate(candidates[:count]):
        report(index, min(count, len(candidates)))
        try:
            time_us = measure_live(candidate.cost.schedule).time_us
            candidates[index] = candidate._replace(measured_us=time_us)
        except InputError as error:  # no kernel for this format or width, or too little memory
            candidates[index] = candidate._replace(why_unmeasured=str(error))
    return replace(tuning, candidates=candidates)
