"""Times the stale rows of iosim's own kernels again, on the card that is present.

    python benchmarks/record.py --seconds 380 --out FOLDER

It writes FOLDER/times.csv as it goes, and FOLDER/ablations.csv if flash2's shipped results were
stale. `python -m benchmarks.refresh FOLDER` takes them in. A second run goes on with the rest.

It checks and times rows as `iosim bench` does: shipped results, then held-out rows, then fitted
ones. A row keeps its kernel and tiles if they can still run, and its counters are not read again.
Rows that fail or are not reached stay stale.
"""

from __future__ import annotations

import argparse
import csv
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from multiprocessing.pool import AsyncResult
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import files
from benchmarks.lanes import KEPT_BYTES, SPAWN, Card, Lane, LaneError, in_turn, yield_the_cores
from iosim.algorithms.schedule import Schedule
from iosim.core.measurements import ShapeRow, problem_cells
from iosim.errors import InputError
from iosim.formats.csvfile import write_table
from iosim.gpu import compiler, launch
from iosim.gpu.sources import kernel_hash, why_no_kernel, with_a_kernel
from iosim.gpu.timing import SAMPLES, Timing
from iosim.gpu.workspace import forward_for
from iosim.prediction.planner import plan
from iosim.prediction.totals import peak_memory_bytes
from iosim.studies.bench import timed_cells
from iosim.studies.recorded import is_stale

NEW_CELLS = ("time_us", "spread", "member", "member_tiles", "kernel_hash", "versions", "date")
COLUMNS = ("file", "row", *NEW_CELLS, "error")
ABLATED = "--n 4096 --d 128 --batch 4 --heads 16"
PATIENCE_S = 30.0  # for one check or one timing, before it counts as hung
MOST_FAILURES = 25  # in a row, after which the fault is not the rows'
# A container may show more cores than it can use. Two are left to the lane that is timing.
COMPILERS = max(1, min(16, os.cpu_count() or 1) - 2)

Build = tuple[str, tuple[tuple[str, int], ...], str]
Place = tuple[Path, int]  # a file, and a row's number among its timed rows


class Job(NamedTuple):
    place: Place  # which a lane is sent, since a mask function cannot be
    row: ShapeRow
    schedule: Schedule
    builds: list[Build]


def row_key(row: ShapeRow) -> str:
    """Names a row by all its cells, so that a new time never lands in a row that has changed."""
    return hashlib.sha256(repr(row.source.cells).encode()).hexdigest()[:16]


def saved(folder: Path) -> list[dict[str, Any]]:
    path = folder / "times.csv"
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.is_file() else []


@cache
def rows_of(path: Path) -> list[ShapeRow]:
    return files.timed_rows([path])


def schedule_at(place: Place) -> Schedule:
    """The row's own kernel and tiles if they can still run, and else the planner's."""
    row = rows_of(place[0])[place[1]]
    with suppress(InputError):
        if row.ran and not why_no_kernel(schedule := plan(row.problem, row.gpu, *row.ran)):
            return schedule
    return with_a_kernel(plan(row.problem, row.gpu, row.algorithm), row.algorithm)


def stale_jobs(card_name: str, done: set[tuple[str, str, str]]) -> Iterator[Job]:
    """The most valuable first. Among files of one worth, the oldest shapes come first, in a mixed
    order, so that a short run is a fair sample. A shape's rows stay together, for the fit."""
    for paths in files.OWN:
        shapes: dict[str, list[tuple[Place, ShapeRow]]] = {}
        for path in paths:
            for number, row in enumerate(rows_of(path)):
                if row.gpu.is_card(card_name) and is_stale(row):
                    shape = hashlib.sha256(repr(problem_cells(row.problem)).encode()).hexdigest()
                    shapes.setdefault(shape, []).append(((path, number), row))
        dates = {s: min(row.source.text("date") or "" for _, row in shapes[s]) for s in shapes}
        for shape in sorted(shapes, key=lambda shape: (dates[shape], shape)):
            for place, row in shapes[shape]:
                try:
                    schedule = schedule_at(place)
                    if (place[0].name, row_key(row), kernel_hash(schedule)) not in done:
                        yield Job(place, row, schedule, _builds(schedule))
                except InputError as error:
                    print(f"{place[0].name}, line {row.line}: {error}", file=sys.stderr)


def _builds(schedule: Schedule) -> list[Build]:
    """With the forward pass that makes a backward pass's inputs."""
    if reason := why_no_kernel(schedule):
        raise InputError(reason)
    wanted = launch.builds(schedule)
    if schedule.problem.pass_ == "backward":
        wanted += launch.builds(forward_for(schedule))
    arch = compiler.architecture(schedule.gpu.compute_capability)
    return [(kernel, tuple(macros.items()), arch) for kernel, macros in wanted]


def next_round(
    jobs: Sequence[Job], compiled: dict[Build, AsyncResult[None]], most: int
) -> list[Job]:
    """The first that are compiled, and that fit in half of the card's memory together."""
    chosen: list[Job] = []
    ready = (job for job in jobs if all(compiled[build].ready() for build in job.builds))
    taken_bytes = 0
    for job in islice(ready, most):
        taken_bytes += peak_memory_bytes(job.schedule) + KEPT_BYTES
        if chosen and taken_bytes > job.row.gpu.hbm_bytes / 2:
            break
        chosen.append(job)
    return chosen


def run_round(
    pairs: list[tuple[Lane, Job]], end: float
) -> Iterator[tuple[Lane, Job, Timing | str]]:
    """Each job's time, or why it has none."""
    jobs = dict(pairs)
    for lane, outcome in in_turn({lane: job.place for lane, job in pairs}, PATIENCE_S, end):
        yield lane, jobs[lane], str(outcome) if isinstance(outcome, LaneError) else outcome


def outcomes(
    jobs: list[Job], card: Card, lanes: list[Lane], end: float
) -> Iterator[tuple[Job, Timing | str]]:
    """Until `end`. A lane that has failed is replaced between rounds, since that uses the card."""
    jobs, builds = list(jobs), dict.fromkeys(build for job in jobs for build in job.builds)
    print(f"{len(jobs):,} stale rows, which compile {len(builds):,} kernels.", flush=True)
    with SPAWN.Pool(COMPILERS, yield_the_cores) as pool:
        # A kernel that does not compile says so again in its own row.
        compiled = {build: pool.apply_async(card.compile, build) for build in builds}
        starting, failures = list(lanes), 0
        while jobs and time.monotonic() < end and failures < MOST_FAILURES:
            for lane in starting:
                try:
                    lane.answer(min(end, time.monotonic() + 3 * PATIENCE_S))
                except LaneError as error:
                    print(f"A process did not start: {error}", file=sys.stderr)
                    lanes.remove(lane)
            if not lanes:
                return
            if not (chosen := next_round(jobs, compiled, len(lanes))):
                time.sleep(0.05)
            taken, failed = {job.place for job in chosen}, []
            jobs = [job for job in jobs if job.place not in taken]
            for lane, job, outcome in run_round(list(zip(lanes, chosen, strict=False)), end):
                if isinstance(outcome, str) and time.monotonic() >= end:
                    return  # it was cut short, and has not failed
                failures = failures + 1 if isinstance(outcome, str) else 0
                failed += [lane] * isinstance(outcome, str)
                yield job, outcome
            starting = [Lane(card, schedule_at) for _ in failed]
            lanes[:] = [lane for lane in lanes if lane not in failed] + starting


def _cells(job: Job, outcome: Timing | str, versions: dict[str, str]) -> dict[str, Any]:
    cells = {"file": job.place[0].name, "row": row_key(job.row)}
    if isinstance(outcome, str):
        print(f"{cells['file']}, line {job.row.line}: {outcome}", file=sys.stderr, flush=True)
        return cells | {"error": outcome}
    figures = {"time_us": round(outcome.time_us, 3), "spread": round(outcome.spread, 4)}
    return cells | figures | timed_cells(job.schedule, versions)


def ablate(out: Path, end: float) -> None:
    command = [sys.executable, "-m", "iosim", "bench", "--force", "--ablate", *ABLATED.split()]
    try:
        timeout = end - time.monotonic()
        subprocess.run([*command, f"--out={out}"], cwd=files.ROOT, timeout=timeout, check=True)
    except subprocess.SubprocessError as error:
        print(f"The ablations were not timed: {error}", file=sys.stderr)


def record(folder: Path, seconds: float, card: Card, lane_count: int) -> None:
    start, name = time.monotonic(), card.name()
    folder.mkdir(parents=True, exist_ok=True)
    rows = [row for row in saved(folder) if row["time_us"]]
    versions = card.versions()
    timed, failed, saved_at = 0, 0, start

    def save() -> None:
        full = (dict.fromkeys(COLUMNS) | row for row in rows)
        write_table(folder / "times.csv", COLUMNS, full, overwrite=True)

    lanes = [Lane(card, schedule_at) for _ in range(lane_count)]
    try:
        done = {(row["file"], row["row"], row["kernel_hash"]) for row in rows}
        jobs = list(stale_jobs(name, done))
        for job, outcome in outcomes(jobs, card, lanes, start + seconds):
            rows.append(_cells(job, outcome, versions))
            failed += isinstance(outcome, str)
            timed += not isinstance(outcome, str)
            if time.monotonic() > saved_at + 2:
                save()
                saved_at = time.monotonic()
    finally:
        save()
        for lane in lanes:
            lane.stop()
    left, taken_s = len(jobs) - timed - failed, time.monotonic() - start
    print(f"Timed {timed:,} rows in {taken_s:.0f} s. {failed:,} failed, and {left:,} are left.")
    if any(job.place[0] in files.SHIPPED and job.schedule.algorithm == "flash2" for job in jobs):
        ablate(folder.resolve() / "ablations.csv", start + seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the new times")
    parser.add_argument("--seconds", type=float, default=3600, help="when to stop")
    parser.add_argument("--lanes", type=int, default=10, help="processes that use the card")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="for each time")
    options = parser.parse_args()
    # The processes share their kernels through a cache that is sure to be writable, and must not
    # each start a thread on every core for the float64 reference.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(XDG_CACHE_HOME=folder, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        record(options.out, options.seconds, Card(options.samples), options.lanes)


if __name__ == "__main__":
    main()
