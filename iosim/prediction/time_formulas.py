"""The time model's formulas, with their numbers filled in."""

from iosim.hardware.datasheet import Gpu
from iosim.perf.block_timing import (
    in_cycles,
    instructions,
    iteration_outputs,
    sm_rates,
    softmax_cost,
)
from iosim.perf.fitted import POWER
from iosim.perf.launches import LaunchCost
from iosim.perf.power import share_of_limit, slowdown
from iosim.perf.roofline import largest
from iosim.prediction.cost import Cost
from iosim.prediction.terms import gemm_unit, named_terms_us
from iosim.prediction.totals import flops_at_peak
from iosim.render.terminal import duration, flops, number, paragraph, size, table


def explain_time(cost: Cost) -> str:
    """From one iteration of one block up to the whole call, and the plain roofline beside it."""
    gpu = cost.schedule.gpu
    parts = [launch.time.time_us for launch in cost.launches] + [cost.append_us] * bool(
        cost.append_us
    )
    total = f"{' + '.join(map(duration, parts))} = " if len(parts) > 1 else ""
    lines = [
        f"Predicted time = {total}{duration(cost.burst_us)}"
        + (", of which the last part writes the KV cache" if cost.append_us else ""),
        *_at_the_power_limit(cost),
        "Each rate is one SM's. The factor after it is fitted to the kernel, and has no unit.",
        "Smooth maximum = (a^p + b^p + c^p)^(1/p): the largest of the three, or a little more "
        "where they are close, since they then hold each other up.",
        f"Plain roofline = max({flops(flops_at_peak(cost.schedule.problem, gpu))} / "
        f"{number(gpu.peak_tflops(cost.gemm_dtype))} TFLOP/s, "
        f"{size(cost.hbm_bytes)} / {number(gpu.hbm_gb_per_s)} GB/s) "
        f"= {duration(cost.roofline_us)}",
    ]
    summary = "\n".join(paragraph(line, "", "  ") for line in lines)
    return "\n\n".join([*(_launch(launch, gpu) for launch in cost.launches), summary])


def _at_the_power_limit(cost: Cost) -> list[str]:
    if cost.sustained_us == cost.burst_us:
        return []
    activity, gpu = cost.activity, cost.schedule.gpu
    lines = [
        f"At that speed its FLOPs, exponentials and bytes ask for "
        f"{share_of_limit(activity, gpu):.2f} times the card's {gpu.power_w:g} W, so the clock "
        f"drops. Time in a long loop = {duration(cost.burst_us)} x {slowdown(activity, gpu):.3f} "
        f"= {duration(cost.sustained_us)}"
    ]
    if cost.predicted_us > cost.burst_us:
        lines.append(
            f"This call slows so by itself after {duration(POWER.grace_us)}, and takes "
            f"{duration(cost.predicted_us)}"
        )
    return lines


def _launch(launch: LaunchCost, gpu: Gpu) -> str:
    traffic, time, terms_us = launch.traffic, launch.time, named_terms_us(launch)
    title = (
        f"Time of {launch.name}: {_count(traffic.work_tiles, 'work tile')}, an occupancy of "
        f"{_count(time.occupancy, 'block')} per SM, so {number(time.waves)} waves"
    )
    rows = _iteration(launch, gpu) if traffic.iterations else []
    for phase, tile_us in time.phases:
        rounds = f"{number(phase.rounds)} rounds x {duration(tile_us)} per work tile"
        blocks = f"{phase.blocks:,.0f} blocks at work, up to {phase.blocks_per_sm} on an SM"
        rows.append(("work tiles", f"{rounds}, with {blocks}", duration(phase.rounds * tile_us)))
    if time.hidden_us:
        rows.append(("overlap", "on SMs that the last launch left", f"-{duration(time.hidden_us)}"))
    rows += [
        ("start", "the launch, and what other blocks cannot hide", duration(time.start_us)),
        ("launch", f"work tiles + start, limited by {largest(terms_us)}", duration(time.time_us)),
    ]
    alone = ", ".join(f"{name} {duration(us)}" for name, us in terms_us.items() if us > 0.005)
    body = table([(f"  {label}", *rest) for label, *rest in rows], align="llr")
    return "\n".join([paragraph(title, "", "  "), body, paragraph(f"Each alone: {alone}.", "  ")])


def _iteration(launch: LaunchCost, gpu: Gpu) -> list[tuple[str, str, str]]:
    """Each resource's work, over one SM's calibrated rate, times the kernel's fitted weight."""
    traffic, timing, k = launch.traffic, launch.time.timing, launch.time.constants
    work, block = traffic.launch.work, traffic.launch.block
    units = (gemm_unit(traffic.launch), "softmax", "shared memory")
    amounts = (flops(work.flops), f"{work.exponentials:,} exp", size(timing.shared_bytes))
    tflops, exponentials_per_ns, gb_per_s = map(number, sm_rates(traffic.launch, gpu))
    rates = (f"{tflops} TFLOP/s", f"{exponentials_per_ns} billion/s", f"{gb_per_s} GB/s")
    costs = (
        in_cycles(k.tensor_cost, traffic.launch, gpu),
        softmax_cost(traffic.launch, k),
        k.shared_cost,
    )
    times_us = (timing.tensor_us, timing.softmax_us, timing.shared_us)
    if work.instructions:
        issued = f"{instructions(traffic.launch, k):,.0f} instructions"
        amounts = (amounts[0], issued, amounts[2])
        issue_per_ns = gpu.architecture.schedulers * gpu.boost_mhz / 1e3
        rates = (rates[0], f"{number(issue_per_ns)} billion/s", rates[2])
        costs = (costs[0], k.softmax_cost, costs[2])
    rows = [
        (name, f"{amount} per iteration / {rate} x {factor:.2f}", _us(us))
        for name, amount, rate, factor, us in zip(
            units, amounts, rates, costs, times_us, strict=True
        )
        if us > 0.0005
    ]
    if timing.rescale_us:
        elements = iteration_outputs(traffic.launch)
        outputs = f"{elements:,.0f} outputs per iteration / {rates[1]}"
        rows.append(("rescaling", f"{outputs} x {k.rescale_cost:.2f}", _us(timing.rescale_us)))
    together = "GEMMs, or their operands if slower, + softmax"
    if timing.stalls:
        together = "GEMMs, or their operands if slower, partly beside the softmax"
        parts = " + ".join(f"{_us(us)} for {cause}" for cause, us in timing.stalls if us)
        rows.append(
            ("stalls", f"its own work x {k.chain_cost:.2f} + {parts}", _us(timing.stalled_us))
        )
    elif block.overlapped:
        together = "GEMMs, or their operands if slower"
        chain = "a warpgroup's Q K^T, then softmax and rescaling beside the others'"
        rows.append(("stalls", chain, _us(timing.stalled_us)))
    elif block.instruction == "wgmma":
        together = "GEMMs and softmax side by side, and barriers"
    blocks = launch.time.blocks_per_sm
    shared = (
        f"smooth maximum of {_us(timing.turns_us(blocks))} "
        f"(the work of {_count(blocks, 'block')}), "
        f"{_us(timing.stalled_us)} (stalls) and {_us(timing.loads_us(blocks))} (loads), "
        f"with p = {number(timing.sharpness)}"
    )
    loop = f"{number(traffic.iterations / traffic.work_tiles)} iterations on average"
    loop += ", with first loads and epilogue, slowed by L2, HBM and the clock"
    return [
        *rows,
        ("work", together, _us(timing.busy_us)),
        ("iteration", shared, _us(timing.iteration_us(blocks))),
        ("work tile", loop, duration(launch.time.phases[0][1])),
    ]


def _us(time_us: float) -> str:
    return duration(round(time_us, 3) + 0.0)


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
