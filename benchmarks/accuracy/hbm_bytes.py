"""Fits the L2 model's constants to hardware counters, and scores it on rows left out of the fit.

    python -m benchmarks.accuracy.hbm_bytes --fit A.csv B.csv --test C.csv [--replay]

Rows of `--fit` are scored by cross-validation, each by constants fitted without it. Rows of
`--test` are scored by the shipped constants. `--replay` scores the cache simulation too.

docs/accuracy.md has the errors on the test files. These are the cross-validated ones, as median and
90th percentile in percent, from `--replay --fit` on the files `{torch,own}_h100*counters*.csv` in
benchmarks/data/counters:

    kernel            rows   L2 reads       HBM  cache simulation
    Benchmark grid:
      torch-cudnn       66    0.0/0.5   0.2/1.1           0.2/1.2
      torch-eager       37   3.6/32.8  0.4/11.5          0.4/11.6
      torch-efficient   55    0.0/4.5  1.0/12.0          0.7/54.6
      torch-flash       66    0.0/0.2   0.8/8.5          1.5/20.0
    Irregular:
      torch-cudnn       22    0.0/6.6   0.2/1.8           0.2/4.4
      torch-eager       22   9.1/23.3   1.0/4.2           1.0/4.9
      torch-efficient   19   0.8/16.4   0.8/5.6          1.0/13.3
      torch-flash       23    0.0/4.6   2.8/8.2          2.1/11.8
    Irregular, near or past the size of L2:
      torch-cudnn       16    0.0/0.0   1.6/7.4          1.7/15.2
      torch-eager       14  10.7/24.6  2.7/14.3          4.1/34.4
      torch-efficient   58   3.2/10.9  4.5/26.2         31.0/50.5
      torch-flash       36    0.0/0.5  2.6/11.2          5.4/17.5
    Irregular:
      decode             2    0.0/0.0   0.3/0.4           0.3/0.5
      flash1            12    0.1/0.2   3.9/9.8         26.2/49.9
      flash2            31    0.0/0.0   1.7/5.9           1.2/7.0
      flash3            46   1.3/11.3   1.1/4.8           0.8/7.8
      naive             39   0.1/13.5   1.1/7.5           1.1/8.0
    Backward, with large groups:
      flash2            10    0.0/0.0  7.0/32.6          2.1/16.4
      flash3            24    2.3/5.4  7.8/20.3          8.4/21.3

The model's form and the descriptions' spill sizes were chosen with these rows in view. flash3's
irregular rows are of a build without packed heads or a split backward pass.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from iosim.algorithms.libraries.backward import with_input_copies
from iosim.algorithms.schedule import Schedule
from iosim.core.launch import Tiles
from iosim.core.measurements import read_rows
from iosim.perf.fitted import L2
from iosim.perf.l2 import hbm_traffic
from iosim.perf.traffic import LaunchTraffic, launch_traffic, padding_bytes
from iosim.prediction.planner import plan
from iosim.render.terminal import percent, table
from iosim.sim.replay import replay

FOLDS = 5
START = (6, 1, 1, 0.5, 0.5, 2, 0.5, 0.5)  # round guesses, so that no fold starts from the answer
LEAST_FITTED_BYTES = 20e6  # a call that loads less says nothing about L2's capacity


class Row(NamedTuple):
    file: int  # its place among those given
    schedule: Schedule
    traffic: list[LaunchTraffic]
    counted: dict[str, float]

    def predicted(self, constants: SimpleNamespace) -> tuple[int, int]:
        launches = hbm_traffic(self.traffic, self.schedule.gpu, constants)
        return sum(s.read_bytes for s in launches), sum(s.write_bytes for s in launches)

    def error(self, hbm_bytes: int) -> float:
        return hbm_bytes / (self.counted["hbm_read_bytes"] + self.counted["hbm_write_bytes"]) - 1


def read(paths: Sequence[Path]) -> list[Row]:
    rows = []
    for number, path in enumerate(paths, start=1):
        for row in read_rows(path).rows:
            tiles = Tiles(**row.tiles) if row.tiles else None
            schedule = plan(row.problem, row.gpu, row.algorithm, tiles)
            if row.algorithm == "torch-efficient" and row.source.integer("kernels") == 3:
                # This call was given dO in another layout than O's, and first copied it.
                launches = with_input_copies(row.problem, schedule.launches, ["dO"])
                schedule = replace(
                    schedule, passes=(schedule.passes[0]._replace(launches=launches),)
                )
            traffic = [launch_traffic(launch) for launch in schedule.launches]
            rows.append(Row(number, schedule, traffic, row.figures))
    return rows


def from_logs(logs: Sequence[float]) -> SimpleNamespace:
    return SimpleNamespace(**dict(zip(vars(L2), np.exp(logs).tolist(), strict=True)))


def fit(rows: Sequence[Row]) -> SimpleNamespace:
    """Reads and writes are fitted apart, so that an error in one cannot hide one in the other."""
    rows = [row for row in rows if row.counted["l2_read_bytes"] > LEAST_FITTED_BYTES]
    counted = np.array([(r.counted["hbm_read_bytes"], r.counted["hbm_write_bytes"]) for r in rows])

    def residuals(logs: Sequence[float]) -> object:
        constants = from_logs(logs)
        excess = np.array([row.predicted(constants) for row in rows]) - counted
        return np.log1p(excess / counted.sum(axis=1, keepdims=True)).ravel()

    found = least_squares(residuals, np.log(START), bounds=(-3, 3), loss="soft_l1", f_scale=0.05)
    return from_logs(found.x)


def cross_validated(rows: Sequence[Row]) -> list[tuple[Row, SimpleNamespace]]:
    folds = random.Random(0).choices(range(FOLDS), k=len(rows))
    paired = list(zip(rows, folds, strict=True))
    fits = [fit([row for row, its in paired if its != fold]) for fold in range(FOLDS)]
    return [(row, fits[fold]) for row, fold in paired]


def scores(rows: Sequence[tuple[Row, SimpleNamespace]], with_replay: bool) -> str:
    groups: dict[tuple[int, str], list[list[float]]] = {}
    for row, constants in rows:
        l2_bytes = sum(launch.loaded_bytes + padding_bytes(launch) for launch in row.traffic)
        errors = [l2_bytes / row.counted["l2_read_bytes"] - 1]
        errors.append(row.error(sum(row.predicted(constants))))
        if with_replay:
            tensors = replay(row.schedule).values()
            errors.append(row.error(sum(t.hbm_read_bytes + t.hbm_write_bytes for t in tensors)))
        groups.setdefault((row.file, row.schedule.algorithm), []).append(errors)
    lines = [
        (*group, len(errors), *map(percent, np.percentile(np.abs(errors), (50, 90), 0).T.ravel()))
        for group, errors in sorted(groups.items())
    ]
    names = ("L2", "HBM", "replay") if with_replay else ("L2", "HBM")
    header = [f"{name}\n{level}" for name in names for level in ("median", "90%")]
    return table(lines, ("file", "kernel", "rows", *header), "llr")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", type=Path, nargs="+", default=[])
    parser.add_argument("--test", type=Path, nargs="+", default=[])
    parser.add_argument("--replay", action="store_true")
    options = parser.parse_args()
    if fitted := read(options.fit):
        print(*(f"{name} = {value:.3g}" for name, value in vars(fit(fitted)).items()), sep="\n")
        print("\nCross-validated", scores(cross_validated(fitted), options.replay), sep="\n")
    if tested := [(row, L2) for row in read(options.test)]:
        print("\nShipped constants", scores(tested, options.replay), sep="\n")


if __name__ == "__main__":
    main()
