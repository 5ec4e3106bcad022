"""Rewrites the manual's figures that come from the recorded times of iosim's own kernels.

    python -m benchmarks.figures

A table is found by its header, and a figure in a sentence by the words around it. One that is not
found is an error. `make pictures` redraws the images, and the commands' and notebooks' output.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.accuracy.other_cards import never_fitted, table_lines
from benchmarks.accuracy.times import error_cell, regrets
from benchmarks.files import (
    ABLATIONS,
    DATA,
    FORMS_TEST,
    LIBRARY_TESTS,
    OWN_TESTS,
    ROOT,
    TUNE_TESTS,
    timed_rows,
)
from benchmarks.races import linear_race, race
from benchmarks.shapes.kernel_shapes import on_grid
from iosim.core.problem import Problem
from iosim.fitting.validate import ScoredRow, validate
from iosim.formats.files import read_text, write_text
from iosim.hardware.datasheet import load_gpu
from iosim.studies.recorded import recorded_rows

Figure = tuple[str, str, str]  # a page, a pattern whose one group is the figure, and its new text

FORWARD, BACKWARD = (on_grid(4096, 128, False, pass_) for pass_ in ("forward", "backward"))
DECODE = Problem(1, 128, n_kv=8192, batch=16, heads=32, kv_heads=8, dtype="bf16")
RUNGS = {
    "Forward": [(name, FORWARD) for name in ("naive", "flash1", "flash2", "tiled")]
    + [("tiled", replace(FORWARD, dtype="fp8", kv_dtype="fp8"))],
    "Backward": [(name, BACKWARD) for name in ("naive", "flash2", "tiled")],
    "Decode": [(name, DECODE) for name in ("naive", "tiled")],
}


def ladder() -> str:
    rows = {(row.algorithm, row.problem): row for row in recorded_rows(load_gpu("h100"))}
    lines = []
    for work, rungs in RUNGS.items():
        before = None
        for name, problem in rungs:
            row = rows[name, problem]
            time_us, kernel = row.figures["time_us"], f"`{row.source.text('member')}`"
            kernel += ", fp8" * (problem.dtype == "fp8")
            gain = f"{before / time_us:.2f}" if before else ""
            lines.append(f"| {work} | {kernel} | {time_us:,.0f} | {gain} |")
            before = time_us
    return "\n".join(lines)


def forms() -> str:
    rows = validate(timed_rows([FORMS_TEST])).rows
    groups: dict[str | None, list[ScoredRow]] = {}
    for row in rows:
        groups.setdefault(row.row.source.text("work"), []).append(row)
    lines = []
    for work, own in (groups | {"all": rows}).items():
        time, hbm = (error_cell(r.error(name) for r in own) for name in ("time_us", "hbm_bytes"))
        inside = sum(row.in_range for row in own) / len(own)
        lines.append(f"| {work} | {len(own)} | {time} | {inside:.0%} | {hbm} |")
    return "\n".join(lines)


def planner() -> str:
    """A choice that was not timed counts as a miss."""
    rows = validate(timed_rows(TUNE_TESTS)).rows
    cells, worst = [], 0.0
    for shapes in regrets(rows).values():
        timed = [regret for regret in shapes if regret is not None]
        close, worst = sum(regret <= 0.05 for regret in timed), max(worst, *timed)
        cells.append(f"{close} ({close / len(shapes):.0%})")
    cells += [f"{worst:.1%} slower", error_cell(row.error("time_us") for row in rows)]
    return f"| {' | '.join(cells)} |"


def _under(header: str) -> str:
    """The rows of the table whose header starts so."""
    return rf"^{re.escape(header)}.*\n.*\n(\|.*(?:\n\|.*)*)"


def figures() -> Iterator[Figure]:
    accuracy, kernels = "docs/accuracy.md", "docs/kernels.md"
    for line in table_lines(never_fitted(timed_rows(OWN_TESTS))):
        yield accuracy, rf"^({re.escape('|'.join(line.split('|')[:5]))}\|.*)", line
    yield accuracy, _under("| The default plan |"), planner()
    yield "docs/forms.md", _under("| Work | Rows | Time | In range |"), forms()
    yield kernels, _under("| Work | Kernel | Time (µs) |"), ladder()
    for page, raced, name in (
        (kernels, race, "race_h100.csv"),
        ("docs/linear-and-top-k.md", linear_race, "linear_race_h100.csv"),
    ):
        table = raced.table(race.read(DATA / "races" / name))
        yield page, _under("| Work | Shapes |"), table.split("\n", 2)[2]
    for row in csv.DictReader(read_text(ABLATIONS / "h100.csv").splitlines()):
        ratio = float(row["without_us"]) / float(row["with_us"])
        yield kernels, rf"(?i)^\| {row['idea']} \| ([\d.]+) \|", f"{ratio:.2f}"
    for whose, path in (
        ("iosim's kernels", OWN_TESTS[0]),
        ("PyTorch's backends", LIBRARY_TESTS[0]),
    ):
        rows, name = validate(timed_rows([path])).rows, whose.replace(" ", r"\s")
        error = median(abs(row.error("time_us")) for row in rows)
        plain = median(abs(row.cost.roofline_us / row.measured["time_us"] - 1) for row in rows)
        yield "README.md", rf"([\d.]+%)\sfor\s{name}", f"{error:.1%}"
        yield accuracy, rf"(\d+%)\sfor\s{name}", f"{plain:.0%}"


def rewrite(root: Path = ROOT) -> None:
    pages: dict[str, str] = {}
    for page, pattern, figure in figures():
        text = pages.get(page) or read_text(root / page)
        places = list(re.finditer(pattern, text, re.MULTILINE))
        if len(places) != 1:
            raise SystemExit(f"{page} has {len(places)} places like {pattern}, and needs one.")
        pages[page] = text[: places[0].start(1)] + figure + text[places[0].end(1) :]
    for page, text in pages.items():
        write_text(root / page, text)


if __name__ == "__main__":
    rewrite()
