"""Attention under the card's ceilings: at one shape, and as the sequence grows."""

from collections.abc import Iterable, Sequence

from iosim.core.describe import NAIVE, TILED, shape_on
from iosim.core.problem import Problem
from iosim.errors import UnsupportedError
from iosim.render import parts
from iosim.render.parts import Area, Axis, Corner, Label, Lines, Look, Point, Series
from iosim.render.terminal import number, size
from iosim.studies.charts import over_length
from iosim.studies.charts.curves import Curves
from iosim.studies.compare import Side
from iosim.studies.recorded import counter_bytes

_END_SIDES: dict[int, tuple[Corner, Corner]] = {  # where the lengths at a track's ends are written
    NAIVE: ("below right", "above right"),
    TILED: ("above left", "below right"),
}


def classic(curves: Curves) -> Lines:
    """The two ceilings, their ridge, and a point for each algorithm."""
    comparison, gpu = curves.comparison, curves.gpu
    if not comparison.tiled.cost.flops:
        raise UnsupportedError("The mask hides every pair, so there is no arithmetic to draw.")
    peak = gpu.peak_tflops(curves.problem.gemm_dtype)
    ridge = 1e3 * peak / gpu.hbm_gb_per_s
    sides = {NAIVE: ("naive", comparison.naive), TILED: (curves.algorithm, comparison.tiled)}
    series, texts, names = [], [], []
    for colour, (name, side) in sides.items():
        predicted = _point(side, "HBM", is_measured=False)
        measured = [_point(side, "HBM", is_measured=True)] if side.measured_us else []
        series += [
            Series(f"{name}, predicted", "hollow", [predicted], colour),
            Series(f"{name}, {over_length.source(curves, [side])}", "markers", measured, colour),
        ]
        intensity, rate = place = (measured or [predicted])[0]
        names.append(Label(name, place, "below right", colour))
        how = over_length.source(curves, [side]) if measured else "predicted"
        texts.append(f"{name}: {number(intensity)} FLOP/byte, {number(rate)} TFLOP/s {how}")
    intensities = [ridge, *(x for each in series for x, _ in each.points)]
    x = parts.log_axis("Intensity (FLOP per byte through HBM)", intensities, number, margin=12)
    foot = (x.limits[0], x.limits[0] * peak / ridge)
    heights = [1.2 * peak, foot[1] * 2, *(rate / 3 for rate in parts.heights(series))]
    y = parts.log_axis(rate_label([curves.problem]), heights, number, margin=2)
    ceiling, bottom = roof(x, peak, gpu.hbm_gb_per_s), y.limits[0]
    series += [
        Series("the datasheet's ceilings", "guide", ceiling, in_legend=False),
        Series("ridge", "dashed guide", [(ridge, bottom / 100), (ridge, peak)], in_legend=False),
    ]
    labels = [
        Label(f"peak: {number(peak)} TFLOP/s", (x.limits[1], peak), "above left"),
        Label(f"ridge:\n{number(ridge)} FLOP/byte", (ridge, peak), "above left"),
        Label(f"HBM: {size(gpu.hbm_gb_per_s * 1e9)}/s", (ridge / 2, peak / 2), "above left"),
        Label("memory-bound", (ridge, bottom), "above left"),
        Label("compute-bound", (ridge, bottom), "above right"),
        *names,
    ]
    return Lines(
        "Roofline",
        "\n".join([shape_on(curves.problem, gpu), *texts]),
        "No call can lie above the roof. Left of the ridge, HBM cannot feed the arithmetic; right "
        "of it, the arithmetic is the limit. Tiling does the same FLOPs on fewer bytes, which "
        "moves it right. The gap to the roof goes to L2, the softmax, launches and waits.",
        x,
        y,
        series,
        [above(ceiling, y)],
        labels,
    )


def roof(x: Axis, peak: float, gb_per_s: float) -> list[Point]:
    """It goes on past the limits, which a user may widen to compare cards."""
    left, right = x.limits[0] / 1e4, x.limits[1] * 100
    return [(left, left * gb_per_s / 1e3), (1e3 * peak / gb_per_s, peak), (right, peak)]


def above(roof: list[Point], y: Axis) -> Area:
    return Area([p[0] for p in roof], [p[1] for p in roof], [y.limits[1] * 100] * 3)


def _point(side: Side, level: str, is_measured: bool) -> Point:
    """A measured point has the counters' bytes, if they were read."""
    cost, time_us, counted = side.cost, side.cost.predicted_us, None
    if is_measured and side.measured_us:
        names = over_length.HBM_COUNTERS if level == "HBM" else over_length.L2_COUNTERS
        time_us, counted = side.measured_us, counter_bytes(side.measurement, names)
    moved = counted or (cost.hbm_bytes if level == "HBM" else side.moved_bytes)
    return cost.flops / max(1, moved), cost.flops / time_us / 1e6


def rate_label(problems: Iterable[Problem]) -> str:
    has_backward = any(problem.pass_ != "forward" for problem in problems)
    return "Useful TFLOP/s" + " (backward as 2 forward passes)" * has_backward


def tracks(curves: Curves) -> Lines:
    """Each algorithm is drawn twice: by its bytes through HBM, and by those through L2."""
    gpu, rates = curves.gpu, curves.gpu.calibration
    peak = gpu.peak_tflops(curves.problem.gemm_dtype)
    series, labels = [], []
    for name, colour, every_side in over_length.both_sides(curves):
        sides = [s for s in every_side if s.measured_us or _length(s).bit_count() == 1]
        sides = [side for side in sides or every_side if side.cost.flops]
        timed = [side for side in sides if side.measured_us]
        looks: dict[str, tuple[Look, Look]] = {
            "HBM": ("line", "markers"),
            "L2": ("dashed", "hollow"),
        }
        for level, (line, marker) in looks.items():
            how = over_length.source(curves, timed)
            series += [
                _track(f"{name} at {level}, predicted", line, colour, level, sides),
                _track(f"{name}, {how}", marker, colour, level, timed),
            ]
        if ends := series[-4].points:
            first, last = (f"{curves.varied}={parts.short(_length(sides[i]))}" for i in (0, -1))
            labels.append(Label(first, ends[0], _END_SIDES[colour][0], colour))
            labels.append(Label(last, ends[-1], _END_SIDES[colour][1], colour))
    ceilings = {
        "HBM": gpu.hbm_gb_per_s,
        "L2": max(rates.l2_broadcast_gb_per_s, rates.l2_read_gb_per_s),
    }
    ridges = [1e3 * peak / rate for rate in ceilings.values()]
    intensities = [*ridges, *(x for each in series for x, _ in each.points)]
    x = parts.log_axis("Intensity (FLOP per byte)", intensities, number, margin=4)
    y = parts.log_axis(
        rate_label([curves.problem]), [peak, *parts.heights(series)], number, margin=2
    )
    for name, rate in ceilings.items():
        ceiling = roof(x, peak, rate)
        look: Look = "guide" if name == "HBM" else "dashed guide"
        how = "datasheet" if name == "HBM" else f"{rates.label} on shared lines"
        series.append(Series(f"{name}: {size(rate * 1e9)}/s, {how}", look, ceiling))
    labels.append(Label(f"{number(peak)} TFLOP/s", (x.limits[1], peak), "above left"))
    return Lines(
        "Rooflines of HBM and L2, as the sequence grows",
        f"{over_length.subtitle(curves)}\nEach length has its own tiles. Hollow markers are at L2",
        "No call can lie above the ceiling of its level. Each line follows an algorithm from short "
        "sequences to long ones, once by its HBM bytes and once by its L2 bytes. Naive turns back "
        "where its scores outgrow L2, and tiled zigzags where its tiles change. A marker's height "
        "is measured. Its bytes are the counters' if they were read, and otherwise the model's.",
        x,
        y,
        series,
        [above(ceiling, y)],
        labels,
    )


def _length(side: Side) -> int:
    return side.cost.schedule.problem.n_kv


def _track(label: str, look: Look, colour: int, level: str, sides: Sequence[Side]) -> Series:
    points = [_point(side, level, look in ("markers", "hollow")) for side in sides]
    hints = [f"{_length(side):,} keys, by the bytes through {level}" for side in sides]
    return Series(label, look, points, colour, hints, in_legend=look != "hollow")
