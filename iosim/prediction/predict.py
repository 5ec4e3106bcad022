"""The cost of one algorithm for one problem."""

from collections.abc import Mapping, Sequence, Sized
from functools import lru_cache

from iosim.algorithms import with_options
from iosim.algorithms.schedule import Schedule
from iosim.core.checks import MAX_SIZE
from iosim.core.launch import Tiles
from iosim.core.problem import Problem
from iosim.errors import InputError, checked_whole
from iosim.formats.files import PathLike
from iosim.hardware.datasheet import Gpu
from iosim.prediction.cost import Cost, cost
from iosim.prediction.default import OURS, default_kernel
from iosim.prediction.planner import plan

# (tile_q, tile_k) or (tile_q, tile_k, splits). The planner chooses whatever is None.
TilesLike = Sequence[int | None] | None


def predict(
    problem: Problem, gpu: Gpu, algorithm: str | None = None, *, tiles: TilesLike = None
) -> Cost:
    """Counts and predicts, and never looks at a measurement."""
    return cost(schedule_for(problem, gpu, algorithm, tiles))


@lru_cache(maxsize=4096)
def cached_cost(problem: Problem, gpu: Gpu, algorithm: str) -> Cost:
    """With the planner's tiles, for studies that meet the same call many times."""
    return cost(plan(problem, gpu, algorithm))


def kernel_for(problem: Problem, gpu: Gpu, algorithm: str | None, tiles: TilesLike = None) -> str:
    """The kernel asked for, or else the card's default. Only ours take tiles."""
    check_problem(problem)
    if algorithm is not None:
        return algorithm
    return OURS if given_tiles(tiles) else default_kernel(problem, gpu)


def schedule_for(
    problem: Problem, gpu: Gpu, algorithm: str | None, tiles: TilesLike = None
) -> Schedule:
    algorithm = kernel_for(problem, gpu, algorithm, tiles)
    return plan(problem, gpu, algorithm, complete_tiles(problem, gpu, algorithm, tiles))


def asked_kernel(algorithm: PathLike | None, options: Mapping[str, int | None]) -> str | None:
    """The name of that kernel with those options. None leaves the choice to `kernel_for`."""
    if algorithm is None and not any(value is not None for value in options.values()):
        return None
    return with_options(OURS if algorithm is None else algorithm, options)


def check_problem(problem: object) -> None:
    if not isinstance(problem, Problem):
        raise InputError(f"{problem!r} is not a Problem. Give one, as in Problem(n=4096, d=128).")


def complete_tiles(problem: Problem, gpu: Gpu, algorithm: str, tiles: TilesLike) -> Tiles | None:
    """None if all is left to the planner. With both tile sizes, keys are split only if asked."""
    given = given_tiles(tiles)
    if not given:
        return None
    if "tile_q" in given and "tile_k" in given:
        return Tiles(**given)
    return plan(problem, gpu, algorithm).tiles._replace(**given)


def given_tiles(tiles: TilesLike) -> dict[str, int]:
    if tiles is None:
        return {}
    if not isinstance(tiles, Sized) or len(tiles) not in (2, 3):
        raise InputError(
            f"`tiles` is {tiles!r}. Give (tile_q, tile_k) or (tile_q, tile_k, splits)."
        )
    sizes = zip(Tiles._fields, tiles, strict=False)
    return {name: checked_whole(name, n, 1, MAX_SIZE) for name, n in sizes if n is not None}
