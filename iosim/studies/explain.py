"""Each figure of a cost as its formula, with the numbers filled in."""

from iosim.algorithms import credited
from iosim.algorithms.schedule import Schedule
from iosim.bound.explain import explain_bound
from iosim.bound.formula import sm_capacity_elements
from iosim.core.problem import Problem
from iosim.perf import traffic
from iosim.prediction import totals
from iosim.prediction.cost import Cost
from iosim.prediction.time_formulas import explain_time
from iosim.render.terminal import number, paragraph, size, table, times
from iosim.studies import explain_linear, explain_top_k
from iosim.studies.compare import Comparison, Side

_COMPULSORY = {
    "forward": (4, "Q, K, V and O"),
    "backward": (8, "Q, K, V, O and their gradients"),
    "both": (12, "each pass's inputs and outputs"),
}


def explain(cost: Cost) -> list[str]:
    name = credited(cost.schedule.algorithm)
    if cost.schedule.problem.linear:
        useful = explain_linear.useful_flops(cost)
        counts = [*explain_linear.formulas(cost), _sram(cost)]
    else:
        useful = _useful_flops(cost)
        counts = [*_textbook(cost), _sram(cost), *_sent(cost), _compulsory(cost), _peak(cost)]
    formulas = [
        useful,
        _executed_flops(cost),
        *counts,
        _hbm(cost),
        f"intensity = useful FLOPs / HBM bytes = {cost.flops:,} / {cost.hbm_bytes:,} "
        f"= {number(cost.arithmetic_intensity)}",
    ]
    return [
        f"{name}\n{'=' * len(name)}",
        "\n".join(paragraph(formula, hanging="    ") for formula in formulas),
        paragraph(
            "Bytes of each tensor. The textbook count has two levels of memory, and lets naive "
            "move each operand once a pass. L2's are the tiles that the blocks really load and "
            "store. HBM's are predicted: what misses L2, and what is written back before the end."
        ),
        _tensors(cost),
        *explain_top_k.overlaps(cost),
        explain_time(cost),
    ]


def explain_comparison(comparison: Comparison) -> list[str]:
    naive, tiled = comparison.naive.cost, comparison.tiled.cost
    formulas = [
        *_minimums(comparison),
        f"predicted speedup = {number(naive.predicted_us)} us / {number(tiled.predicted_us)} us = "
        f"{times(comparison.speedup.predicted)}",
    ]
    both = "\n".join(paragraph(formula, hanging="    ") for formula in formulas)
    return [*explain(naive), *explain(tiled), "both\n====", both]


def _minimums(comparison: Comparison) -> list[str]:
    problem, gpu = comparison.problem, comparison.gpu
    sides = {name: s for name, s in comparison.algorithms.items() if s.minimum_bytes is not None}
    if not sides:
        return []
    m = sm_capacity_elements(problem, gpu)
    return [
        f"M = one SM's shared memory and registers = ({gpu.shared_bytes_per_sm:,} + 4 x "
        f"{gpu.registers_per_sm:,}) / {problem.kv_element_bytes} = {m:,} elements",
        *explain_bound(problem, m, {side.parallel_sms for side in sides.values()}),
        *(line for name, side in sides.items() for line in _ratios(name, side)),
    ]


def _ratios(name: str, side: Side) -> list[str]:
    cost, sms = side.cost, side.parallel_sms
    return [
        f"{name}, L2 reads + writes = {cost.l2_read_bytes:,} + {cost.l2_write_bytes:,} "
        f"= {side.moved_bytes:,}",
        f"{name}, times the minimum for one SM = {side.moved_bytes:,} / {side.minimum_bytes:,} = "
        f"{times(side.times_minimum)}, and for its {sms:,} = {side.moved_bytes:,} / "
        f"{side.parallel_minimum_bytes:,} = {times(side.times_parallel_minimum)}",
    ]


def _compulsory(cost: Cost) -> str:
    problem = cost.schedule.problem
    if problem.top_k:
        return explain_top_k.compulsory(cost)
    tensors, what = _COMPULSORY[problem.pass_]
    what += ", and the bias or mask" * (problem.bias or problem.dense_mask)
    sizes = [totals.compulsory_bytes(problem, pass_) for pass_ in ("forward", "backward")]
    terms = f"{sizes[0]:,} + {sizes[1]:,} = " if problem.pass_ == "both" else ""
    heads, n, d, each = problem.batch * problem.heads, problem.n, problem.d, problem.element_bytes
    if cost.compulsory_bytes == tensors * heads * n * d * each:
        numbers = f"{tensors} x {n:,} x {d} x {heads} x {each}"
        terms = f"{tensors}nd x batch x heads x bytes = {numbers} = "
    return f"compulsory bytes = {what}, once each = {terms}{cost.compulsory_bytes:,}"


def _hbm(cost: Cost) -> str:
    return (
        "HBM bytes = loads that miss L2 + stores that leave L2 before the call ends = "
        f"{cost.hbm_read_bytes:,} + {cost.hbm_write_bytes:,} = {cost.hbm_bytes:,}"
    )


def _useful_flops(cost: Cost) -> str:
    problem = cost.schedule.problem
    if problem.top_k:
        return explain_top_k.useful_flops(cost)
    factor, width, columns = 2 * totals.USEFUL_GEMMS[problem.pass_], "d", f"{problem.d}"
    if problem.d_v != problem.d:
        factor, width, columns = factor // 2, "(d + d_v)", f"({problem.d} + {problem.d_v})"
    if _is_dense(problem):
        names, pairs = "n x n_kv x batch", f"{problem.n:,} x {problem.n_kv:,} x {problem.batch}"
    else:
        visible, rest = divmod(total := problem.domain.visible_pairs(), problem.heads)
        names, pairs = "visible pairs", f"{total:,}/{problem.heads}" if rest else f"{visible:,}"
    return (
        f"useful FLOPs = {factor} x {names} x heads x {width} = {factor} x {pairs} x "
        f"{problem.heads} x {columns} = {cost.flops:,}"
    )


def _executed_flops(cost: Cost) -> str:
    with_gemms = [launch.traffic for launch in cost.launches if launch.traffic.executed_flops]
    steps = " + ".join(f"{t.iterations:,} x {t.launch.work.flops:,}" for t in with_gemms) or "0"
    return (
        f"executed FLOPs = iterations x FLOPs of a whole tile = {steps} = {cost.executed_flops:,}"
    )


def _is_dense(problem: Problem) -> bool:
    return not (problem.causal or problem.is_irregular or problem.lengths)


def _textbook(cost: Cost) -> list[str]:
    schedule, problem = cost.schedule, cost.schedule.problem
    tensors = traffic.tensor_traffic(schedule.textbook)
    moved = {name: t.loaded_elements + t.stored_elements for name, t in tensors.items()}
    elements = sum(moved.values())
    terms = _papers_formula(schedule, elements) or " + ".join(
        f"{name} {count:,}" for name, count in moved.items()
    )
    by_size: dict[int, list[str]] = {}
    for name, counted in tensors.items():
        by_size.setdefault(totals.textbook_element_bytes(counted.tensor, problem), []).append(name)
    sized = " + ".join(
        f"{sum(map(moved.__getitem__, names)):,} x {each}"
        + f" ({' and '.join(names)})" * (each != problem.element_bytes)
        for each, names in by_size.items()
    )
    return [
        f"textbook elements = {terms} = {elements:,}",
        f"textbook bytes = {sized} = {cost.textbook_bytes:,}",
    ]


def _papers_formula(schedule: Schedule, elements: int) -> str | None:
    """The familiar form, where it is exactly what was counted."""
    problem, tile_q = schedule.problem, schedule.tiles.tile_q
    n, d, heads = problem.n, problem.d, problem.batch * problem.heads
    forms = (
        (4 * n * n + 4 * n * d, "4n^2 + 4nd", f"4 x {n:,}^2 + 4 x {n:,} x {d}"),
        (
            2 * n * d + 2 * n * d * -(-n // tile_q),
            "2nd + 2nd x query tiles",
            f"2 x {n:,} x {d} + 2 x {n:,} x {d} x {-(-n // tile_q):,}",
        ),
    )
    value, symbols, numbers = forms[schedule.kernels[0].fused]
    if value * heads != elements:
        return None
    if heads == 1:
        return f"{symbols} = {numbers}"
    return f"batch x heads x ({symbols}) = {heads} x ({numbers})"


def _sram(cost: Cost) -> str:
    terms = []
    for launch in cost.launches:
        counted, work = launch.traffic, launch.traffic.launch.work
        step_bytes = work.shared_read_bytes + work.shared_write_bytes
        if counted.sram_bytes:
            staged_bytes = counted.sram_bytes - counted.iterations * step_bytes
            terms.append(f"({staged_bytes:,} + {counted.iterations:,} x {step_bytes:,})")
    return (
        "SRAM bytes = tiles brought into it + iterations x operand bytes = "
        f"{' + '.join(terms) or 0} = {cost.sram_bytes:,}"
    )


def _sent(cost: Cost) -> list[str]:
    """A line for each launch that joins its splits in clusters."""
    lines = []
    for counted in (launch.traffic for launch in cost.launches):
        if sent_bytes := traffic.moved_bytes(counted.sent):
            others = counted.launch.splits - 1
            numbers = f"{others} x {sent_bytes // others:,} = {sent_bytes:,}"
            lines.append(f"bytes from SM to SM = (splits - 1) x (O + log-sum-exp) = {numbers}")
    return lines


def _peak(cost: Cost) -> str:
    schedule = cost.schedule
    sizes = {t.name: t.stored_bytes(schedule.domain_of(t)) for t in schedule.tensors}
    terms = " + ".join(f"{name} {size_bytes:,}" for name, size_bytes in sizes.items())
    if freed_bytes := sum(sizes.values()) - cost.peak_memory_bytes:
        terms += f" - {freed_bytes:,} of the other pass's scratch"
    return f"peak memory = {terms} = {cost.peak_memory_bytes:,} bytes"


def _tensors(cost: Cost) -> str:
    textbook = totals.textbook_tensor_bytes(cost.schedule)
    rows = [[name, size(textbook.get(name)), *map(size, moved)] for name, *moved in cost.tensors]
    sums = (cost.l2_read_bytes, cost.l2_write_bytes, cost.hbm_read_bytes, cost.hbm_write_bytes)
    rows.append(["all", size(cost.textbook_bytes), *map(size, sums)])
    return table(rows, ["tensor", "textbook", "L2 reads", "L2 writes", "HBM reads", "HBM writes"])
