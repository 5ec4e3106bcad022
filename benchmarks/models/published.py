"""Print iosim's errors on other people's published figures, as a Markdown table.

    python -m benchmarks.models.published published.csv

The file is a measurement file, with any of time_us, hbm_bytes and peak_memory_bytes, and a
`source` column. A `note` that says "not for scoring" or "unverified" keeps a row out of the
medians. Nothing in iosim is fitted to it.

Its errors on published A100 figures follow. The shape is batch x heads x d. A * marks a setting
that the source leaves open, or an unverified figure. flash1 and flash2 are iosim's kernels, not the
authors', and both have the later backward kernel.

    source  kernel       shape     keys          errors
    1       torch-eager  16x8x64   1024 to 4096  forward -20% to +14%; backward +2% to +4%;
                                                 both -4% to +7%; peak memory +0%
    1       flash1       16x8x64   1024 to 4096  forward -28% to -23%; backward -51% to -49%;
                                                 both -44% to -41%; peak memory -23%
    1*      torch-eager  64x16x64  1024          both -34%; HBM traffic -20%
    1*      flash1       64x16x64  1024          both +22%; HBM traffic +4%
    2       torch-eager  1x16x128  65536         decode +3%
    2       flash2       1x16x128  65536         decode +15%
    2       split-kv     1x16x128  65536         decode -23%
    3*      flash2       8x16x128  2048          forward +29%; causal forward +5%

    1. Dao et al. 2022, FlashAttention, arXiv:2205.14135v2
    2. Dao, Haziza, Massa and Sizov 2023, Flash-Decoding, pytorch.org/blog/flash-decoding
    3. facebookresearch/xformers issue 924
"""

from __future__ import annotations

import argparse
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from statistics import median

from iosim.core.measurements import ShapeRow, read_rows
from iosim.errors import InputError
from iosim.prediction.cost import Cost
from iosim.prediction.predict import predict

# The column, and the cost's name for it.
QUANTITIES = {
    "time": ("time_us", "predicted_us"),
    "HBM traffic": ("hbm_bytes", "hbm_bytes"),
    "peak memory": ("peak_memory_bytes", "peak_memory_bytes"),
}


def predicted(row: ShapeRow) -> Cost:
    """A row whose note says that its kernel does not split the keys is predicted without."""
    unsplit = "does not split" in (row.source.text("note") or "")
    return predict(row.problem, row.gpu, row.algorithm, tiles=(None, None, 1) if unsplit else None)


def _span(values: Collection[float], spec: str) -> str:
    return " to ".join(dict.fromkeys(format(end, spec) for end in (min(values), max(values))))


def table(path: Path) -> list[str]:
    """One kernel's figures for a shape share a line, each with its range over the keys."""
    sources: dict[str, int] = {}
    groups: dict[tuple[str, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    keys: dict[tuple[str, ...], set[int]] = defaultdict(set)
    errors: dict[str, list[float]] = defaultdict(list)
    for row in read_rows(path).rows:
        cost, p, note = predicted(row), row.problem, row.source.text("note") or ""
        work = re.sub(r", (Table|Figure).*", "", row.source.text("source") or "Not given")
        is_scored = "not for scoring" not in note and "unverified" not in note
        source = f"{sources.setdefault(work, len(sources) + 1)}{'' if is_scored else '†'}"
        pass_ = "causal " * p.causal + ("decode" if p.n == 1 else p.pass_)
        for name, (column, attribute) in QUANTITIES.items():
            if published := row.source.number(column):
                error = getattr(cost, attribute) / published - 1
                errors[name] += [abs(error)] * is_scored
                line = source, row.algorithm, f"{p.batch}×{p.heads}×{p.d}"
                groups[line][pass_ if name == "time" else name].append(error)
                keys[line].add(p.n_kv)
    lines = ["| Source | Kernel | Shape | Keys | Errors |", "|---|---|---|---|---|"]
    for names, found in groups.items():
        spans = (f"{figure} {_span(values, '+.0%')}" for figure, values in found.items())
        cells = _span(keys[names], "d"), "; ".join(spans)
        lines.append(f"| {' | '.join((*names, *cells))} |")
    lines += ["", *(f"{number}. {source}" for source, number in sources.items()), ""]
    medians = (f"{median(sizes):.0%} in {name}" for name, sizes in errors.items() if sizes)
    return [*lines, f"Without †, the median error is {' and '.join(medians)}."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    try:
        print("\n".join(table(parser.parse_args().path)))
    except InputError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
