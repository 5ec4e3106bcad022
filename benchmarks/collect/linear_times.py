"""Times our kernels for linear attention, for their constants and for the race.

    python -m benchmarks.collect.linear_times --out benchmarks/data/fit/linear_h100.csv

Every row is checked against float64 and then timed. To keep the card for less long, run it first
with `--only check`, which may share the card, and then with `--only time`. `--only count` reads
the bytes of a few rows with Nsight Compute.
"""

import argparse
import csv
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.files import FLA
from iosim.algorithms import lookup
from iosim.algorithms.schedule import Schedule
from iosim.core.measurements import COUNTER_COLUMNS, problem_cells, read_rows
from iosim.core.problem import Problem
from iosim.gpu import counters, device, measure, timing
from iosim.gpu.cards import choose_gpu
from iosim.gpu.linear import workspace
from iosim.gpu.linear.launch import Launcher
from iosim.hardware.datasheet import Gpu
from iosim.prediction.planner import plan
from iosim.studies.bench import COLUMNS, timed_cells


def call(rule: str, batch: int, heads: int, kv_heads: int, n: int, **more: Any) -> Problem:
    more = {"d": 128, "dtype": "bf16", **more}
    return Problem(n, linear=rule, batch=batch, heads=heads, kv_heads=kv_heads, **more)


MAMBA = {"d_v": 64}  # a state of 128 x 64, as in Mamba-2
OTHERS = (
    call("mamba2", 4, 64, 8, 2000, **MAMBA),
    call("plain", 8, 16, 16, 3000),
    call("gated-delta", 16, 48, 16, 300),
    call("gated-delta", 3, 16, 16, 6000, d=64),
    call("mamba2", 1, 24, 1, 9000, **MAMBA),
    call("plain", 1, 8, 8, 5000, d=64),
    call("gated-delta", 1, 16, 16, 60),
    call("gated-delta", 1, 2, 1, 32768),
    call("mamba2", 32, 32, 8, 128),
    Problem(d=128, lengths=(5000, 900, 2100, 30), heads=32, dtype="bf16", linear="gated-delta"),
)
DECODE = (
    *(call("gated-delta", batch, 48, 16, 1) for batch in (1, 2, 8, 16, 128)),
    *(call("mamba2", batch, 64, 8, 1, **MAMBA) for batch in (1, 6, 24, 100)),
    *(call("plain", batch, 16, 16, 1, d=64) for batch in (3, 40, 500)),
    call("gated-delta", 16, 32, 16, 3, n_kv=1000),
    call("gated-delta", 1, 8, 2, 1),
)


def race_shapes() -> list[Problem]:
    problems = (row.problem for row in read_rows(FLA).rows)
    return [problem for problem in dict.fromkeys(problems) if problem.linear == "gated-delta"]


def schedules(gpu: Gpu) -> list[Schedule]:
    """The fused kernel runs with each number of segments on its list."""
    race, shortlist = race_shapes(), lookup("linear-fused").method("forward").shortlist
    assert shortlist

    def fused(*problems: Problem) -> Iterator[Schedule]:
        return (plan(p, gpu, "tiled", tiles) for p in problems for tiles in shortlist(p, gpu))

    staged = (*race[1:20:4], *OTHERS[:4], DECODE[2])
    return [*fused(*race, *DECODE, *OTHERS), *(plan(problem, gpu, "naive") for problem in staged)]


def cells(schedule: Schedule) -> dict[str, Any]:
    return {
        "gpu": device.present_name(),
        "impl": "tiled" if schedule.kernels[0].fused else "naive",
        **problem_cells(schedule.problem),
        **timed_cells(schedule, measure.versions()),
    }


def run(schedule: Schedule, only: str | None) -> dict[str, Any]:
    count = timing.input_sets(workspace.drawn_bytes(schedule), schedule.gpu.l2_bytes)
    sets = workspace.random_workspaces(schedule, 1 if only == "check" else count)
    calls = list(map(Launcher(schedule).bind, sets))
    if only != "time":
        error = workspace.check(schedule, calls[0], sets[0])
        print(f"{error:.2e} from float64", flush=True)
    if only == "check":
        return {}
    time_us, spread = timing.time_calls(calls)
    return {"time_us": round(time_us, 3), "spread": round(spread, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", choices=("check", "time", "count"))
    parser.add_argument("--seconds", type=float, default=600, help="start no row after this")
    options = parser.parse_args()
    deadline, wanted = time.monotonic() + options.seconds, schedules(choose_gpu())
    measure.precompile(wanted)
    with options.out.open("w", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        if options.only == "count":
            wanted = wanted[::5]
            for schedule, found in zip(wanted, counters.read_counters(wanted), strict=True):
                writer.writerow(cells(schedule) | {c: getattr(found, c) for c in COUNTER_COLUMNS})
            return
        for schedule in (one for one in wanted if time.monotonic() < deadline):
            try:
                figures = run(schedule, options.only)
            except Exception as error:  # CuPy's errors share no other base
                figures = {"error": " ".join(str(error).split())}
            writer.writerow(cells(schedule) | figures)


if __name__ == "__main__":
    main()
