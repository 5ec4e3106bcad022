"""Picks the kernel, tiles and split-KV for a problem, and lays them out."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial

from iosim.algorithms import (
    Algorithm,
    Method,
    first_pass,
    for_call,
    joined_name,
    lookup,
    members,
    owner,
    top_k,
    unbuilt,
    with_forms,
)
from iosim.algorithms.method import MAX_SPLITS, Layout
from iosim.algorithms.schedule import KernelPass, Schedule
from iosim.core.launch import Tiles
from iosim.core.problem import Problem
from iosim.errors import InputError, UnsupportedError
from iosim.hardware.datasheet import Gpu
from iosim.prediction import what_if
from iosim.prediction.cost import cost
from iosim.prediction.mixed import in_two_parts
from iosim.prediction.search import fastest, quickest_of


def plan(
    problem: Problem, gpu: Gpu, algorithm: str = "tiled", tiles: Tiles | None = None
) -> Schedule:
    """The fastest schedule of that name, by the model. `tiles` fix those of the first pass.

    Each pass gets its own fastest kernel. If they differ, the schedule's name joins the two, as in
    "flash3+flash2". A mixed batch may be cut in two, which is named as in "flash3:decode=16".
    """
    asked = for_call(lookup(algorithm), problem)
    if problem.top_k:
        decode = asked.as_run(top_k.as_decode(problem, asked), gpu)
        return top_k.composed(problem, _whole(asked, decode, gpu, tiles))
    problem = asked.as_run(problem, gpu)
    if not problem.lengths or not (short := asked.short_sequences) or (tiles and asked.choices):
        return _whole(asked, problem, gpu, tiles)
    plan_long, plan_short = (
        partial(_part, kernel, gpu, own)
        for kernel, own in ((owner(asked, "forward"), tiles), (lookup(short.kernel), None))
    )
    options = list(in_two_parts(problem, short, plan_long, plan_short))
    if asked.choices or not options:
        options.insert(0, _whole(asked, problem, gpu, tiles))
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda one: (bool(unbuilt(one)), cost(one).predicted_us))


def with_first_pass(schedule: Schedule, kernel: Algorithm, tiles: Tiles) -> Schedule:
    """The same call with that kernel and those tiles. Of two passes, the second is kept."""
    problem, gpu = schedule.problem, schedule.gpu
    if problem.pass_ != "both":
        return plan(problem, gpu, kernel.name, tiles)
    first, last = _choose(kernel, problem, gpu, "forward", tiles), schedule.passes[-1]
    return Schedule(joined_name(first.kernel, last.kernel), problem, gpu, (first, last))


def _part(kernel: Algorithm, gpu: Gpu, tiles: Tiles | None, problem: Problem) -> Schedule:
    return _whole(kernel, problem.normal(), gpu, tiles)


def _whole(asked: Algorithm, problem: Problem, gpu: Gpu, tiles: Tiles | None) -> Schedule:
    first = _choose(asked, problem, gpu, first_pass(problem), tiles)
    if problem.pass_ != "both":
        return Schedule(first.kernel.name, problem, gpu, (first,))
    last = _choose(asked, problem, gpu, "backward", None)
    return Schedule(joined_name(first.kernel, last.kernel), problem, gpu, (first, last))


def _choose(
    asked: Algorithm, problem: Problem, gpu: Gpu, pass_: str, tiles: Tiles | None
) -> KernelPass:
    """Under a dense mask, a kernel is chosen and laid out as if there were none."""
    seen = problem.unmasked() if problem.dense_mask else problem
    kernel, layout = _laid_out(asked, seen, gpu, pass_, tiles)
    one = with_forms(kernel, pass_, problem, layout)
    return one._replace(asked=asked) if asked.defers else one


def _laid_out(
    asked: Algorithm, problem: Problem, gpu: Gpu, pass_: str, tiles: Tiles | None
) -> tuple[Algorithm, Layout]:
    kernels = members(asked, problem, gpu, pass_)
    if tiles is not None:
        kernel = _taking(tiles, asked, problem, gpu, pass_)
    elif len(kernels) == 1 and callable(dispatch := kernels[0].rule(pass_)):
        return kernels[0], dispatch(problem, gpu)
    else:
        found = _preferred(kernels, problem, gpu, pass_) or _built(kernels, problem, gpu, pass_)
        found = found or fastest(kernels, problem, gpu, pass_)
        kernel, tiles = found or _smallest(kernels, problem, gpu, pass_)
        if found and (halfway := gpu.halfway_to_stock):
            options = (found, *what_if.taller_tiles(tiles.tile_q, kernels, problem, gpu, pass_))
            plans = [(k, k.method(pass_).layout(problem, gpu, own)) for k, own in options]
            of_halfway = _laid_out(asked, problem, halfway, pass_, None)
            return what_if.best_of(plans, of_halfway, problem, gpu, halfway, pass_)
    return kernel, kernel.method(pass_).layout(problem, gpu, tiles)


def _preferred(
    kernels: list[Algorithm], problem: Problem, gpu: Gpu, pass_: str
) -> tuple[Algorithm, Tiles] | None:
    """A kernel with a heuristic of its own needs no search."""
    if len(kernels) == 1 and (method := kernels[0].method(pass_)).preferred:
        listed = method.shortlist(problem, gpu) if method.shortlist else ()
        if able := [
            (kernels[0], t) for t in listed if not method.why_unlaunchable(problem, gpu, t)
        ]:
            return quickest_of(able, problem, gpu, pass_)
        with suppress(InputError):
            return kernels[0], method.first_choice(problem, gpu)
    return None


def _built(
    kernels: list[Algorithm], problem: Problem, gpu: Gpu, pass_: str
) -> tuple[Algorithm, Tiles] | None:
    """A kernel that exists for the problem's forms comes before one that is only predicted."""
    built = [k for k in kernels if problem.forms and {*problem.forms} <= {*k.method(pass_).forms}]
    return fastest(built, problem, gpu, pass_) if built else None


def _taking(tiles: Tiles, asked: Algorithm, problem: Problem, gpu: Gpu, pass_: str) -> Algorithm:
    """The fastest kernel that takes these tiles: of the first choice, or else of a later one."""
    for every in (False, True):
        methods = {k: k.method(pass_) for k in members(asked, problem, gpu, pass_, every)}
        if able := [
            (k, tiles) for k in methods if not methods[k].why_unlaunchable(problem, gpu, tiles)
        ]:
            return quickest_of(able, problem, gpu, pass_)[0]
    raise _refusal(problem, gpu, methods, tiles)


def _smallest(
    kernels: list[Algorithm], problem: Problem, gpu: Gpu, pass_: str
) -> tuple[Algorithm, Tiles]:
    """Nothing fits, as for a very wide head. A kernel that only lacks room is still predicted."""
    for kernel in kernels:
        method = kernel.method(pass_)
        for tiles in sorted(method.sizes(problem), key=math.prod):
            if not (reason := method.why_invalid(problem, gpu, tiles)):
                return kernel, tiles
    raise UnsupportedError(
        f"{kernel.name} has no tiles for this call: {reason}. Use `algorithm='tiled'`."
    )


def _refusal(
    problem: Problem, gpu: Gpu, methods: dict[Algorithm, Method], tiles: Tiles
) -> InputError:
    """Why these tiles cannot run, and the most similar ones that can."""

    def distance(option: tuple[Tiles, Algorithm]) -> float:
        sizes = zip(option[0], tiles, strict=True)
        return sum(abs(math.log(size / max(1, wanted))) for size, wanted in sizes)

    legal = [
        (size._replace(splits=splits), kernel)
        for kernel, method in methods.items()
        for size in method.sizes(problem)
        for splits in (1, min(max(1, tiles.splits), MAX_SPLITS))
        if not method.why_unlaunchable(problem, gpu, size._replace(splits=splits))
    ]
    wanted = f"Tiles of {tiles.tile_q} x {tiles.tile_k}"
    wanted += f" in {tiles.splits} splits" if tiles.splits != 1 else ""
    if not legal:
        reason = [*methods.values()][-1].why_unlaunchable(problem, gpu, tiles)
        return UnsupportedError(
            f"{wanted} cannot run: {reason}. Nor can any: try another card or d.", field="tiles"
        )
    nearest, kernel = min(legal, key=distance)
    advice = f"`tile_q={nearest.tile_q}` `tile_k={nearest.tile_k}`"
    advice += f" `splits={nearest.splits}`" if nearest.splits != tiles.splits else ""
    reason = methods[kernel].why_unlaunchable(problem, gpu, tiles)
    return UnsupportedError(f"{wanted} do not fit {kernel.name}: {reason}. Try {advice}.")
