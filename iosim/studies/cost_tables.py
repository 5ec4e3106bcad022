"""Costs as a table, alone or side by side, for the terminal and for Jupyter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from iosim.algorithms import credited
from iosim.algorithms.schedule import Schedule
from iosim.core.describe import shape_on
from iosim.prediction.cost import CANNOT_RUN, Cost
from iosim.render.terminal import (
    MISSING,
    bullets,
    duration,
    duration_range,
    flops,
    number,
    paragraph,
    percent,
    size,
    table,
    times,
)
from iosim.studies import advice, answer, dies

if TYPE_CHECKING:
    from iosim.studies.compare import Comparison, Side
    from iosim.studies.recorded import Measurement

Cells = list[str]
SCREEN_LINES = 24
_GRAVEST_NOTES = (*CANNOT_RUN, "stale")


def _sheet(title: str, header: Cells, rows: list[Cells], remarks: Sequence[str]) -> list[str]:
    """A title, a table in which a row of one cell is a heading, and the remarks."""
    rows = [row if len(row) == 1 else ["  " + row[0], *row[1:]] for row in rows]
    return [paragraph(title), table(rows, header), bullets(remarks, mark="")]


def prediction_sheet(cost: Cost, notes: Sequence[str]) -> list[str]:
    rows = _counted([cost]) + advice.block_rows(cost) + _predicted([cost])
    if cost.schedule.problem.pass_ == "forward" or cost.schedule.problem.linear:
        rows.append(["TFLOP/s", number(cost.tflops)])
    else:
        rows.append(["TFLOP/s, backward as 2 forward passes", number(cost.tflops)])
        rows.append(["TFLOP/s, as 2.5 like the papers", number(cost.paper_tflops)])
    rows += [
        ["share of peak FLOP/s", percent(cost.flops_share_of_peak)],
        ["share of peak HBM rate", percent(cost.hbm_share_of_peak)],
    ]
    remarks = [*answer.below_compulsory(cost, "It"), *advice.remarks(cost)]
    remarks += [*dies.remarks(cost), *notes]
    title = shape_on(cost.schedule.problem, cost.schedule.gpu)
    return _sheet(title, ["", credited(cost.schedule.algorithm)], rows, remarks)


def comparison_screen(comparison: Comparison) -> list[str]:
    """The answer within `SCREEN_LINES`. The gravest notes come first, and those that do not
    fit are counted."""
    sides = [comparison.naive, comparison.tiled]
    costs = [side.cost for side in sides]
    rows = [_figure("time, predicted", costs, "predicted_us", duration)]
    if measured := next((side.measurement for side in sides if side.measurement), None):
        rows.append(_times(f"time, {measured.how}", [side.measurement for side in sides]))
    hbm_bytes = [cost.hbm_bytes for cost in costs]
    rows += [
        _row("limited by, predicted", costs, advice.limit, ratio=False),
        _row("through HBM, predicted", hbm_bytes, size, ratio=not answer.stays_in_l2(costs[1])),
        _row("between L2 and the SMs, counted", [side.moved_bytes for side in sides], size),
    ]
    if any(distances := [side.times_minimum for side in sides]):
        rows.append(_row("  over the proven minimum", distances, times, ratio=False))
    blocks = [
        paragraph(answer.answer(comparison)),
        paragraph(shape_on(comparison.problem, comparison.gpu)),
        table(rows, _header(comparison)),
    ]
    notes = sorted(comparison.notes, key=lambda n: getattr(n, "kind", "") not in _GRAVEST_NOTES)
    notes = [_with_side(note, comparison) for note in notes]
    remarks = [*notes, *answer.minimum(comparison), *answer.backward_trade(*costs)]
    room = SCREEN_LINES - sum(block.count("\n") + 2 for block in blocks)
    kept = len(remarks)
    while (text := _first_remarks(remarks, kept)).count("\n") >= room and kept:
        kept -= 1
    return [*blocks, text]


def _with_side(note: str, comparison: Comparison) -> str:
    """A kernel's note may speak of "this kernel", so beside another it must say whose it is."""
    whose = {name: s.cost for name, s in comparison.algorithms.items() if note in s.cost.notes}
    if len(whose) != 1:
        return note
    ((name, cost),) = whose.items()
    return note if cost.schedule.algorithm in note else f"({name}) {note}"


def _first_remarks(remarks: Sequence[str], kept: int) -> str:
    left = len(remarks) - kept
    more = [f"`details` shows {left} more note{'s' * (left > 1)}, and every figure."] * (left > 0)
    return bullets([*remarks[:kept], *more], mark="")


def _header(comparison: Comparison) -> Cells:
    kernels = {name: side.cost.schedule.algorithm for name, side in comparison.algorithms.items()}
    gap = " " if any(name == kernel for name, kernel in kernels.items()) else "\n"  # two are wide
    names = (name + f"{gap}({credited(k)})" * (k != name) for name, k in kernels.items())
    return ["", *names, "ratio"]


def comparison_sheet(comparison: Comparison) -> list[str]:
    """Every figure and every note."""
    sides = [comparison.naive, comparison.tiled]
    costs = [side.cost for side in sides]
    rows = _counted(costs, _minimums(sides)) + _predicted(costs)
    if measured := next((side.measurement for side in sides if side.measurement), None):
        rows += [["Measured live" if measured.source == "live" else "Measured earlier (recorded)"]]
        rows += _measured([side.measurement for side in sides])
        errors = [side.error for side in sides]
        rows += [_row("error of the prediction", errors, _signed, ratio=False)]
    remarks = [
        *answer.below_compulsory(costs[1], comparison.names[1].capitalize()),
        *answer.minimums(comparison),
        *answer.backward_trade(*costs),
        *(_with_side(note, comparison) for note in comparison.notes),
    ]
    title = shape_on(comparison.problem, comparison.gpu)
    sheet = _sheet(title, _header(comparison), rows, remarks)
    return [paragraph(answer.answer(comparison)), *sheet]


def _row(
    label: str, values: Sequence[Any], show: Callable[[Any], str], ratio: bool = True
) -> Cells:
    """Two values are followed by the first over the second."""
    cells = [label, *(MISSING if value is None else show(value) for value in values)]
    if len(values) == 2:
        cells.append(times(values[0] / values[1]) if ratio and all(values) else "")
    return cells


def _figure(label: str, costs: Sequence[Cost], name: str, show: Callable[[Any], str]) -> Cells:
    return _row(label, [getattr(cost, name) for cost in costs], show)


def _counted(costs: Sequence[Cost], after_l2: Sequence[Cells] = ()) -> list[Cells]:
    axes = "columns x chunk" if costs[0].schedule.problem.linear else "queries x keys"
    return [
        ["Counted"],
        _row(f"tiles ({axes})", [cost.schedule for cost in costs], _tiles, ratio=False),
        _figure("useful FLOPs", costs, "flops", flops),
        _figure("executed FLOPs", costs, "executed_flops", flops),
        _figure("textbook transfers", costs, "textbook_bytes", size),
        _figure("through SRAM", costs, "sram_bytes", size),
        _figure("compulsory (in + out, once)", costs, "compulsory_bytes", size),
        _figure("peak memory", costs, "peak_memory_bytes", size),
        ["Counted between L2 and the SMs"],
        _figure("L2 reads, as blocked", costs, "l2_read_bytes", size),
        _figure("L2 writes", costs, "l2_write_bytes", size),
        *after_l2,
    ]


def _minimums(sides: Sequence[Side]) -> list[Cells]:
    def row(label: str, name: str, show: Callable[[Any], str]) -> Cells:
        return _row(label, [getattr(side, name) for side in sides], show, ratio=False)

    moved = _row("reads + writes", [side.moved_bytes for side in sides], size)
    if all(side.minimum_bytes is None for side in sides):
        return [moved]
    return [
        moved,
        row("proven minimum, for one SM", "minimum_bytes", size),
        row("times the proven minimum", "times_minimum", times),
        row("SMs in use", "parallel_sms", str),
        row("minimum if they share evenly", "parallel_minimum_bytes", size),
        row("times that minimum", "times_parallel_minimum", times),
    ]


def _predicted(costs: Sequence[Cost]) -> list[Cells]:
    outer = costs[0].gpu.caches[1:2]
    rows = [
        ["Predicted"],
        *(_figure(f"read from {level.name}", costs, "l2_miss_bytes", size) for level in outer),
        _figure("through HBM", costs, "hbm_bytes", size),
        _figure("intensity (FLOP/HBM byte)", costs, "arithmetic_intensity", number),
        _row("limited by", costs, advice.limit, ratio=False),
        _figure("time, plain roofline", costs, "roofline_us", duration),
        _figure("time", costs, "predicted_us", duration),
    ]
    if any(cost.predicted_low_us for cost in costs):
        rows.append(_row("likely range", costs, _range, ratio=False))
    if any(cost.slows_in_a_loop for cost in costs):
        rows.append(_figure("time in a long loop", costs, "sustained_us", duration))
    return [*rows, _row("evidence", [cost.evidence for cost in costs], str, ratio=False)]


def _measured(measurements: Sequence[Measurement | None]) -> list[Cells]:
    from iosim.studies.recorded import counter_bytes

    def counted(*names: str) -> list[float | None]:
        return [counter_bytes(each, names) for each in measurements]

    counters = {
        "L2 reads": counted("l2_read_bytes"),
        "L2 writes": counted("l2_write_bytes"),
        "through HBM": counted("hbm_read_bytes", "hbm_write_bytes"),
    }
    spread = _row("spread", [m and m.spread for m in measurements], percent, ratio=False)
    rows = [_row(label, values, size) for label, values in counters.items() if any(values)]
    return [*rows, _times("time", measurements), spread]


def _times(label: str, measurements: Sequence[Measurement | None]) -> Cells:
    row = _row(label, [m and m.time_us for m in measurements], duration)
    for column, measurement in enumerate(measurements, 1):
        row[column] += " (stale)" if measurement and measurement.stale else ""
    return row


def _tiles(schedule: Schedule) -> str:
    tile_q, tile_k, splits = schedule.tiles
    return f"{tile_q}x{tile_k}" + (f", {splits} splits" if splits > 1 else "")


def _range(cost: Cost) -> str:
    return duration_range(cost.predicted_low_us, cost.predicted_high_us)


def _signed(share: float) -> str:
    return percent(share, signed=True)
