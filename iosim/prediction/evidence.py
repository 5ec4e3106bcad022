"""How much is known of a prediction, and the range that it deserves."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from iosim.algorithms import unbuilt
from iosim.algorithms.limits import limit_notes
from iosim.algorithms.schedule import KernelPass, Schedule
from iosim.core.problem import Problem
from iosim.hardware.datasheet import Gpu, find_gpu
from iosim.perf.fitted import RANGES
from iosim.prediction.fits import WIDEST_USUAL_D, ChosenFit, ErrorRange, Fit

Level = Literal["fitted", "transferred", "unchecked"]
_LEVELS: tuple[Level, ...] = ("fitted", "transferred", "unchecked")
_RELATED_RATES = 1.2  # cards of one architecture whose SMs differ by more are not related


class Evidence(NamedTuple):
    level: Level
    error: ErrorRange


def traits(problem: Problem) -> set[str]:
    """What is unusual about a call. A fit says nothing of a trait that none of its rows had."""
    has = {
        problem.dtype: problem.element_bytes != 2,
        "fp8_cache": problem.kv_dtype != problem.dtype,
        "window": problem.window,
        "varlen": problem.lengths,
        "block_mask": problem.block_mask,
        "wide": problem.d > WIDEST_USUAL_D and not problem.latent,
        "warm_l2": problem.warm_l2,
        "scattered_keys": problem.top_k and problem.overlap != 1,
        str(problem.linear): problem.linear,
        "d_v": problem.linear and problem.d_v != problem.d,
    }
    return {*filter(has.get, has), *problem.forms}


def cache_layout(problem: Problem) -> str:
    """Libraries have other kernels for each, so a width that was timed on one is not on another."""
    return "latent" if problem.latent else "paged" if problem.page_size else "plain"


def untimed_width(problem: Problem, fit: Fit) -> str | None:
    """The fit's widths in words, if this call's lies outside them."""
    if not fit.widths:
        return None
    ends = fit.widths.get(cache_layout(problem)) or sum(fit.widths.values(), ())
    low, high = min(ends), max(ends)
    return None if low <= problem.d <= high else f"d={low}" + f" to {high}" * (high > low)


def evidence(schedule: Schedule, fits: Sequence[ChosenFit]) -> Evidence:
    """The weakest of its passes', each of which has one of the `fits`."""
    each = zip(schedule.passes, fits, strict=True)
    is_built = not unbuilt(schedule)
    return weakest([_of_pass(one, fit, schedule.gpu, is_built) for one, fit in each])


def weakest(parts: Sequence[Evidence]) -> Evidence:
    """The lowest level, and a range that holds them all."""
    levels, errors = zip(*parts, strict=True)
    return Evidence(max(levels, key=_LEVELS.index), _spanning(*errors))


def _of_pass(one: KernelPass, chosen: ChosenFit, gpu: Gpu, is_built: bool) -> Evidence:
    problem, (_, wanted, used, fit, variant) = one.problem, chosen
    own = _spanning(fit.error or RANGES["unchecked"])  # constants written by hand have none
    if one.asked and one.asked is not one.kernel:
        own = _spanning(own, RANGES["other_version"])
    is_covered = is_built and not limit_notes(one.kernel, problem, gpu)
    if not fit.values or not is_covered or used.architecture != wanted.architecture:
        return Evidence("unchecked", _spanning(own, RANGES["foreign"]))
    is_like_the_rows = fit.error and traits(problem).issubset(fit.calls)
    is_like_the_rows = is_like_the_rows and not untimed_width(problem, fit)
    if used == wanted and is_like_the_rows and not variant:
        if was_timed_on(fit, gpu):
            return Evidence("fitted", own)
        is_real = _is_among(gpu, gpu.driver_names)
        if is_real and any(_is_related(gpu, find_gpu(name)) for name in fit.cards):
            is_measured = not gpu.calibration.borrowed_from
            return Evidence(
                "transferred", own if is_measured else _spanning(own, RANGES["related"])
            )
    return Evidence("unchecked", _spanning(own, RANGES["unchecked"]))


def was_timed_on(fit: Fit, gpu: Gpu) -> bool:
    """A copy of a shipped card's file counts under any name, but not with other figures."""
    return _is_among(gpu, fit.cards)


@lru_cache(maxsize=256)
def _is_among(gpu: Gpu, names: tuple[str, ...]) -> bool:
    return any(map(gpu.is_card, names))


def _is_related(gpu: Gpu, other: Gpu | None) -> bool:
    if other is None or other.architecture != gpu.architecture:
        return False
    ratio = (gpu.fp16_tensor_tflops / gpu.sms) / (other.fp16_tensor_tflops / other.sms)
    return 1 / _RELATED_RATES < ratio < _RELATED_RATES


@lru_cache(maxsize=256)
def _spanning(*ranges: tuple[float, float]) -> ErrorRange:
    lows, highs = zip(*ranges, strict=True)
    return ErrorRange(min(1.0, *lows), max(1.0, *highs))
