"""Multi-head latent attention on Hopper: flash3's order of work, with a main loop of its own."""

from dataclasses import replace

from iosim.algorithms import flash3
from iosim.core.problem import Problem
from iosim.core.schedule import Stage, Tiles
from iosim.hardware.datasheet import Gpu


def stages(problem: Problem, gpu: Gpu, tiles: Tiles) -> tuple[Stage, ...]:
    launches = flash3.stages(problem, gpu, tiles)
    return tuple(s._replace(kernel="latent") if s.main_loop else s for s in launches)


def objection(problem: Problem, gpu: Gpu, tiles: Tiles) -> str | None:
    if not problem.latent:
        return "this kernel takes only a V that is a view of K (`latent`)"
    return flash3.objection(problem, gpu, tiles)


METHOD = replace(
    flash3.METHOD, stages=stages, objection=objection, forms=(*flash3.METHOD.forms, "latent")
)
