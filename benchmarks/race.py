"""Races the default kernel against FlashAttention-3 and cuDNN on the shapes of real models.

    python benchmarks/race.py --out benchmarks/results/race_h100.csv   # a minute on an H100
    python benchmarks/race.py --recorded benchmarks/results/race_h100.csv

Ours and cuDNN are timed live. FlashAttention-3 has to be built from source, so its time is the one
recorded beside cuDNN's in data/race_h100.csv, scaled by how cuDNN's time has changed.
"""

from __future__ import annotations

import argparse
import csv
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from iosim.core.problem import Problem
from iosim.formats.csvfile import write_table

SHAPES = Path(__file__).resolve().parent / "data" / "race_h100.csv"
SIZES = ("batch", "heads", "kv_heads", "n", "n_kv", "d")
Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def problem_of(row: Row) -> Problem:
    sizes: Row = {name: int(row[name]) for name in SIZES}
    return Problem(**sizes, causal=row["causal"] == "1", dtype=row["dtype"], pass_=row["pass"])


def race() -> list[Row]:
    from kernel_speed import release_memory
    from torch_baselines import time_backend

    from iosim.gpu.cards import choose_gpu
    from iosim.gpu.measure import measure, precompile
    from iosim.perf.planner import plan

    rows, raced = read(SHAPES), []
    schedules = [plan(problem_of(row), choose_gpu()) for row in rows]
    precompile(schedules)
    for row, schedule in zip(rows, schedules, strict=True):
        problem = problem_of(row)
        release_memory()
        # cuDNN cannot align a mask bottom-right. On a long cache, none is nearly the same work.
        unaligned = replace(problem, causal=problem.causal and problem.n == problem.n_kv)
        cudnn_us = time_backend("torch-cudnn", unaligned).time_us
        scaled_us = float(row["flash_attn_us"]) * cudnn_us / float(row["cudnn_us"])
        raced.append(
            {name: row[name] for name in ("work", "pass", *SIZES, "causal", "dtype")}
            | {"member": schedule.algorithm, "tiles": "x".join(map(str, schedule.tiles))}
            | {"iosim_us": round(measure(schedule).time_us, 2), "cudnn_us": round(cudnn_us, 2)}
            | {"flash_attn_scaled_us": round(scaled_us, 2)}
        )
    return raced


def table(rows: list[Row]) -> str:
    groups: dict[str, list[float]] = {}
    for row in rows:
        peer_us = min(float(row["cudnn_us"]), float(row["flash_attn_scaled_us"]))
        groups.setdefault(row["work"], []).append(peer_us / float(row["iosim_us"]))
    groups["all"] = [ratio for ratios in groups.values() for ratio in ratios]
    return ratio_table(groups)


def ratio_table(groups: dict[str, list[float]]) -> str:
    lines = ["| Work | Shapes | Geometric mean | Lowest | Highest |", "|---|---|---|---|---|"]
    for work, ratios in groups.items():
        figures = (statistics.geometric_mean(ratios), min(ratios), max(ratios))
        lines.append(f"| {work} | {len(ratios)} | {' | '.join(f'{x:.2f}' for x in figures)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="also write every timing to this CSV file")
    parser.add_argument("--recorded", type=Path, help="print the table of such a file instead")
    options = parser.parse_args()
    rows = read(options.recorded) if options.recorded else race()
    if options.out:
        write_table(options.out, list(rows[0]), rows, overwrite=True)
    print(table(rows))


if __name__ == "__main__":
    main()
