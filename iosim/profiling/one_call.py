"""Sets one call against what its problem needs: from an Nsight Compute export, or a bare time."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from iosim.algorithms import lookup
from iosim.algorithms.limits import refusals
from iosim.core.problem import Problem
from iosim.errors import ConflictError, InputError, MissingError, Note, checked_whole
from iosim.formats.ncu_export import Export, Launch
from iosim.gpu.cards import choose_gpu
from iosim.hardware.datasheet import Gpu
from iosim.prediction.cost import Cost
from iosim.prediction.default import default_kernel
from iosim.prediction.predict import TilesLike, predict
from iosim.prediction.totals import compulsory_bytes
from iosim.profiling import diagnosis
from iosim.profiling.card import Card, Clues, identify
from iosim.profiling.judgement import Judgement, Question, hbm_bytes_of, measured
from iosim.profiling.kernel_calls import Calls, find_calls, passed_over, unfused_calls
from iosim.profiling.rivals import called_as, predicted, rivals


def judge_export(export: Export, question: Question) -> Judgement:
    """With no shape, only the measured figures are reported."""
    shape, gpu, algorithm, kernel, calls, tiles = question
    calls = None if calls is None else checked_whole("calls", calls, 1)
    problem = Problem(**shape) if shape else None
    sorts, stray = find_calls(export.launches, kernel, not lookup(algorithm or "tiled").fused)
    card = identify(_clues(sorts[0].launches[0]), gpu)
    warnings = list(card.warnings)
    if problem and "pass_" not in shape and all(sort.pass_ == "backward" for sort in sorts):
        problem = Problem(**shape, pass_="backward")

    if calls is None:
        chosen = _choose(sorts, problem, shape, card)
        warnings += _left_out(sorts, chosen, stray, problem is not None)
    else:
        every = [launch for sort in sorts for launch in sort.launches] + stray
        if calls > len(every):
            raise ConflictError(f"`calls` is {calls}, but the launches are {len(every)}. Lower it.")
        chosen = [sorts[0]._replace(calls=calls, launches=every)]
    is_fused = kernel is None and not any(unfused_calls(chosen[0].launches))
    if is_fused and (other := next(unfused_calls(export.launches), None)):
        text = (
            f"The export also holds what may be attention in separate kernels ({other.names}). "
            f"Give `algorithm='{other.algorithm}'` to judge that."
        )
        warnings.append(Note(text, "left_out"))
    if kernel is None:
        warnings += passed_over((launch.kernel for launch in export.launches), ())
    if lines := export.unread_lines:
        more = f" and {len(lines) - 5} more" if len(lines) > 5 else ""
        text = f"Not read, as no kernel's metric is there: line {str(lines[:5])[1:-1]}{more}."
        warnings.append(Note(text, "left_out"))

    figures = measured(chosen, card)
    if figures.time_us is None and figures.hbm_bytes is None:
        raise MissingError(
            f"The export has neither a duration nor HBM bytes. {diagnosis.PROFILE_AGAIN}"
        )
    ran = called_as(chosen[0].algorithm, problem, card.gpu, figures.time_us) if problem else None
    result = Judgement(problem, card, figures, *_predict(problem, card.gpu, algorithm, ran, tiles))
    warnings += diagnosis.about_the_profile(result, export.caches_left_alone)
    return _diagnosed(result, warnings, algorithm or ran, algorithm)


def judge_time(time_us: float, question: Question) -> Judgement:
    """For a time that the user measured. Its bytes are unknown."""
    if isinstance(time_us, bool) or not isinstance(time_us, Real) or not 1e-3 <= time_us <= 1e12:
        raise InputError(f"`time_us` is {time_us!r:.40}. Give one call's time in microseconds.")
    shape, gpu, algorithm, _, _, tiles = question
    problem, card = Problem(**shape), Card(choose_gpu(gpu))
    launch = Launch("", figures={"time_s": float(time_us) / 1e6})
    figures = measured([Calls(1, [launch], None, None)], card)._replace(kernels=[])
    result = Judgement(problem, card, figures, *_predict(problem, card.gpu, algorithm, None, tiles))
    assumed = f"The time is taken to be of the {card.gpu.name}. If it is not, give `gpu`."
    notes = [Note(assumed, "unknown_card")] if gpu is None else []
    return _diagnosed(result._replace(profiled=False), notes, algorithm, algorithm)


def _diagnosed(
    result: Judgement, warnings: list[Note], ran: str | None, asked: str | None
) -> Judgement:
    """`ran` is the kernel, if its name or the user says so, and `asked` only the latter."""
    problem, time_us = result.problem, result.measured.time_us
    doubts = list(diagnosis.doubts(result, problem, ran)) if problem else []
    result = result._replace(warnings=(*warnings, *doubts, *diagnosis.about_writes(result)))
    if problem is None or time_us is None:
        return result
    able = rivals(problem, result.gpu)
    if not result.is_impossible:
        limited_by, evidence = diagnosis.limit(result, result.predicted if asked else None)
        result = result._replace(limited_by=limited_by, limit_evidence=evidence)
    if doubts or result.card.status == "other":
        return result._replace(advice=("Settle the warnings first: advice depends on them.",))
    return result._replace(advice=tuple(diagnosis.advice(result, next(iter(able.items()), None))))


def _clues(launch: Launch) -> Clues:
    figures = launch.figures
    share, rate = figures.get("hbm_share", 0), figures.get("hbm_bytes_per_s", 0)
    return Clues(
        launch.device,
        launch.compute_capability,
        figures.get("sms"),
        hbm_gb_per_s=rate / share / 1e9 if share > 0.005 else None,
        memory_mhz=figures.get("memory_hz", 0) / 1e6 or None,
    )


def _choose(
    sorts: list[Calls], problem: Problem | None, shape: Mapping[str, Any], card: Card
) -> list[Calls]:
    """One sort of call for each pass: a mean over different problems would mean nothing."""
    if problem is None or (problem.pass_ == "both" and any(sort.pass_ is None for sort in sorts)):
        return [max(sorts, key=lambda sort: sort.calls)]
    chosen = []
    for pass_ in problem.passes:
        options = [sort for sort in sorts if sort.pass_ in (pass_, None)]
        options = [sort for sort in options if sort.is_linear == bool(problem.linear)] or options
        if not options:
            raise InputError(
                f"The export has no {pass_} kernels, only {sorts[0].names}. "
                f"Give `pass_='{sorts[0].pass_}'`, or name them with `kernel` and `calls`."
            )
        needed = compulsory_bytes(Problem(**{**shape, "pass_": pass_}))
        chosen.append(min(options, key=lambda sort: _misfit(sort, needed, card)))  # noqa: B023
    return chosen


def _misfit(sort: Calls, needed_bytes: int, card: Card) -> tuple[float, int]:
    moved = sum(hbm_bytes_of(launch, card)[0] or 0 for launch in sort.launches) / sort.calls
    return round(abs(math.log(max(1, moved) / needed_bytes)), 1), -sort.calls


def _left_out(
    sorts: list[Calls], chosen: list[Calls], stray: Sequence[Launch], has_shape: bool
) -> list[Note]:
    warnings, why = [], "fit the shape best" if has_shape else "ran most often"
    if others := [sort for sort in sorts if not any(sort is one for one in chosen)]:
        listed = "; ".join(
            f"{sort.calls} x {sort.names} on {sort.launches[0].blocks or 'unknown'} blocks"
            for sort in others[:3]
        )
        text = (
            f"The export also holds calls of another kernel, size or pass, which are left out: "
            f"{listed}{'; and more' if len(others) > 3 else ''}. The ones judged {why}. "
            "Choose others with the shape, `pass_` or `kernel`."
        )
        warnings.append(Note(text, "left_out"))
    if stray:
        text = (
            "Left out, as part of no complete call: "
            f"{Calls(0, list(stray), None, None).names}. Give `calls` to count every launch."
        )
        warnings.append(Note(text, "left_out"))
    return warnings


def _predict(
    problem: Problem | None, gpu: Gpu, asked: str | None, recognised: str | None, tiles: TilesLike
) -> tuple[str | None, Cost | None, bool]:
    """A kernel that iosim has no description of is set against the card's default."""
    if problem is None:
        return None, None, False
    if asked:
        return asked, predict(problem, gpu, asked, tiles=tiles), True
    if recognised and refusals(kernel := lookup(recognised), kernel.as_run(problem, gpu), gpu):
        recognised = None  # so it was called through another interface than the one described
    if own := predicted(problem, gpu, recognised):
        return recognised, own, True
    with suppress(InputError):
        name = default_kernel(problem, gpu)
        return name, predict(problem, gpu, name), False
    return None, None, False
