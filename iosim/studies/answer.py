"""What a comparison means, in sentences."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from iosim.bound.explain import assumptions
from iosim.prediction.cost import Cost
from iosim.prediction.totals import USEFUL_GEMMS
from iosim.render.terminal import flops, size, times

if TYPE_CHECKING:
    from iosim.studies.compare import Comparison

_ALIKE = 1.25  # ratios within this factor of each other
_NEXT_TO_NONE = 0.05  # of the compulsory bytes: a ratio to what a warm L2 then misses says little
_LIMITS = {
    "L2": "the bandwidth of L2",
    "HBM": "the bandwidth of HBM",
    "shared memory": "the bandwidth of shared memory",
    "tensor cores": "the tensor cores",
    "ordinary cores": "multiplying on the ordinary cores",
    "softmax": "the softmax",
    "latency": "waiting for its own instructions and loads",
    "launch": "the time of a launch",
    "too few blocks": "having too few blocks to fill the card",
}
# What each limit is a limit on: a verb, its object, and the amount in a cost.
_DEMANDS: dict[str, tuple[str, str, Callable[[Cost], int]]] = {
    "HBM": ("moves", "bytes through HBM", lambda cost: cost.hbm_bytes),
    "L2": ("moves", "bytes between L2 and the SMs", lambda c: c.l2_read_bytes + c.l2_write_bytes),
    "shared memory": ("moves", "bytes through shared memory", lambda cost: cost.sram_bytes),
    "tensor cores": ("executes", "FLOPs", lambda cost: cost.executed_flops),
    "ordinary cores": ("executes", "FLOPs", lambda cost: cost.executed_flops),
}


def answer(comparison: Comparison) -> str:
    """How much faster the second side is, what limits the first, and what became of that limit."""
    return f"{_how_much(comparison)} {why(comparison)}"


def _how_much(comparison: Comparison) -> str:
    (first, second), (predicted, measured) = comparison.names, comparison.speedup
    sources = "predicted"
    if measured and (measurement := comparison.tiled.measurement):
        change = times(measured) if min(predicted, measured) >= 1 else _faster(measured)
        sources += f"; {change} {measurement.how} on {measurement.card}"
        timed = (side.measurement for side in comparison.algorithms.values())
        sources += ", with older kernels" * any(each and each.stale for each in timed)
    if comparison.naive.cost.peak_memory_bytes > comparison.gpu.hbm_bytes:
        sources += f", if {first} fitted in memory"
    subject = f"{second.capitalize()} attention"
    if _second_name(comparison) != second:
        subject = _second_name(comparison)
    joint = "as" if _is_a_tie(predicted) else "than"
    return f"{subject} is {_faster(predicted)} {joint} {first} ({sources})."


def _is_a_tie(speedup: float) -> bool:
    return times(max(speedup, 1 / speedup)) == times(1.0)


def _faster(speedup: float) -> str:
    if _is_a_tie(speedup):
        return "as fast"
    return f"{times(speedup)} faster" if speedup >= 1 else f"{times(1 / speedup)} slower"


def _second_name(comparison: Comparison) -> str:
    """A kernel whose scores go through HBM is not called tiled."""
    kernel = comparison.tiled.cost.schedule.kernels[0]
    return comparison.names[1] if kernel.fused else kernel.name


def why(comparison: Comparison) -> str:
    """From the two limits alone, so that it cannot disagree with the table."""
    first, second = comparison.naive.cost, comparison.tiled.cost
    before, after = first.limited_by, second.limited_by
    opening = f"{comparison.names[0].capitalize()} is limited by {_LIMITS.get(before, before)}"
    name = _second_name(comparison)
    limit = "that too" if after == before else _LIMITS.get(after, after)
    if before not in _DEMANDS:
        return f"{opening}, and {name} by {limit}."
    verb, what, amount = _DEMANDS[before]
    saving = max(1, amount(first)) / max(1, amount(second))
    change = f"{times(saving)} fewer"
    if saving < _ALIKE:
        change = "about as many" if saving > 1 / _ALIKE else f"{times(1 / saving)} more"
    elif before == "HBM" and stays_in_l2(second):
        change = "almost no"
    joint = "but" if saving >= _ALIKE and comparison.speedup.predicted < 1 else "and"
    name = name.capitalize() if name in comparison.names else name
    return f"{opening}. {name} {verb} {change} {what}, {joint} is limited by {limit}."


def stays_in_l2(cost: Cost) -> bool:
    """Whether a warm L2 leaves HBM next to nothing."""
    is_warm = bool(cost.schedule.problem.warm_l2)
    return is_warm and cost.hbm_bytes < _NEXT_TO_NONE * cost.compulsory_bytes


def below_compulsory(cost: Cost, who: str) -> list[str]:
    """Why fewer bytes reach HBM than the inputs and outputs have, if they do."""
    gap_bytes = cost.compulsory_bytes - cost.hbm_bytes
    if gap_bytes <= 0 or size(cost.compulsory_bytes) == size(cost.hbm_bytes):
        return []
    later_bytes = min(gap_bytes, sum(s.hbm.sustained_bytes - s.hbm_bytes for s in cost.launches))
    problem, rest = cost.schedule.problem, "of the inputs is not needed"
    cache = cost.gpu.last_cache.name
    if problem.warm_l2:
        rest = f"stays in a warm {cache} from one call to the next"
    elif problem.pass_ == "both":
        rest = f"is left in {cache} by the forward pass, for the backward"
    reasons = {
        f"of the output is still in {cache} when the call ends, and reaches HBM later": later_bytes,
        rest: gap_bytes - later_bytes,
    }
    why = "; ".join(f"{size(b)} {text}" for text, b in reasons.items() if b > gap_bytes / 50)
    return [f"{who} moves less than the compulsory bytes through HBM: {why}."]


def minimum(comparison: Comparison) -> list[str]:
    """What the one minimum of the first screen is."""
    if not (least_bytes := comparison.tiled.minimum_bytes):
        return []
    return [
        f"No schedule moves less than {size(least_bytes)} between L2 and the SMs. To keep many SMs "
        "busy can take more: `details` shows how much, with FLOPs, tiles and ranges."
    ]


def minimums(comparison: Comparison) -> list[str]:
    """What the two proven minimums assume."""
    if comparison.tiled.minimum_bytes is None:
        return []
    text = (
        f"The minimums count {assumptions(comparison.problem)}. The first holds for any schedule; "
        "the second if the SMs in use share the work evenly"
    )
    ratios = (side.times_parallel_minimum for side in comparison.algorithms.values())
    return [text + (", which here they do not." if any(r and r < 1 for r in ratios) else ".")]


def backward_trade(naive: Cost, tiled: Cost) -> list[str]:
    pass_ = naive.schedule.problem.pass_
    stores_p = [any(tensor.name == "P" for tensor in cost.tensors) for cost in (naive, tiled)]
    if pass_ == "forward" or stores_p != [True, False]:
        return []
    saved_bytes = naive.hbm_bytes - tiled.hbm_bytes
    one_product = tiled.flops // USEFUL_GEMMS[pass_]
    return [
        f"Recomputing P in place of storing it: {size(abs(saved_bytes))} of HBM traffic "
        f"{'saved' if saved_bytes >= 0 else 'added'}, {flops(one_product)} added, and a peak "
        f"memory of {size(tiled.peak_memory_bytes)} against {size(naive.peak_memory_bytes)}."
    ]
