"""The kernel that is predicted when none is asked for."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from iosim.algorithms import description, lookup
from iosim.core.problem import Problem
from iosim.errors import InputError
from iosim.hardware.datasheet import Gpu
from iosim.prediction.cost import Cost, cost
from iosim.prediction.planner import plan

OURS = "tiled"
_OUR_INSTRUCTIONS = ("mma", "wgmma")


def defaults_to_ours(gpu: Gpu, dtype: str, is_top_k: bool) -> bool:
    """Whether one of our kernels runs on the card, with its fastest matrix instruction. Elsewhere
    it would make the card look slow. None is built for top-k attention, or for fp32."""
    return (
        "async_copies" in gpu.architecture.features
        and gpu.architecture.instruction in _OUR_INSTRUCTIONS
        and not is_top_k
        and dtype != "fp32"
    )


def default_kernel(problem: Problem, gpu: Gpu) -> str:
    """Ours, where that is what the card can do, or no fused library takes the call."""
    is_ours = defaults_to_ours(gpu, problem.dtype, bool(problem.top_k))
    return OURS if is_ours else best_library(problem, gpu) or OURS


@lru_cache(maxsize=1024)
def best_library(problem: Problem, gpu: Gpu) -> str | None:
    """Of the fused libraries that take the call, the one whose likely range ends soonest. So one
    that was never timed on such a card wins only by a wide margin. The card's own comes first,
    and what that refuses may be written in Triton. Failing all, one that takes K and V repeated."""
    costs: dict[str, Cost] = {}
    for kernel in map(lookup, description.SHIPPED):
        is_written = gpu.architecture.library and not (kernel.runnable or kernel.choices)
        if kernel.fused and (is_written or not kernel.takes_tiles):
            with suppress(InputError):
                if (predicted := cost(plan(problem, gpu, kernel.name))).can_run:
                    costs[kernel.name] = predicted
    if not costs and problem.group > 1 and problem.family == "exact" and not problem.latent:
        return best_library(replace(problem, kv_heads=problem.heads), gpu)
    made_for_it = {n: c for n, c in costs.items() if lookup(n).family == problem.family}
    costs = made_for_it or costs
    if gpu.architecture.library in costs:
        return gpu.architecture.library
    return min(costs, key=lambda name: costs[name].predicted_high_us, default=None)
