"""Times kernels on the card present, and describes each run as a row of a measurement file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple

from iosim import __version__
from iosim.algorithms import canonical
from iosim.algorithms.schedule import Schedule
from iosim.core.measurements import (
    COUNTER_COLUMNS,
    FIGURE_COLUMNS,
    FORMAT_VERSION,
    REQUEST_COLUMNS,
    ShapeFile,
    problem_cells,
    tiles_cell,
)
from iosim.core.problem import Problem
from iosim.errors import InputError, Note, UnsupportedError
from iosim.formats.csvfile import column_key
from iosim.gpu.cards import why_not_measurable
from iosim.hardware.datasheet import Gpu
from iosim.prediction.predict import TilesLike, given_tiles, schedule_for
from iosim.prediction.shape_rows import row_tiles
from iosim.studies.recorded import Measurement

COLUMNS = (
    *REQUEST_COLUMNS,
    *FIGURE_COLUMNS,
    *("member", "member_tiles", "kernel_hash", "versions", "date", "error", "format_version"),
)
ROWS_AT_ONCE = 64  # compiled side by side, and counted in one run of Nsight Compute

Notify = Callable[[str], None]


@dataclass(frozen=True)
class Job:
    """One thing to time."""

    problem: Problem
    gpu: Gpu
    algorithm: str
    tiles: TilesLike = None
    kept: Mapping[str, str] = field(default_factory=dict)  # the user's own columns


class Outcome(NamedTuple):
    job: Job
    row: dict[str, Any]  # with `error` in place of a time if the job could not run
    failed: bool = False  # it should have run: its output was wrong, or the GPU gave an error


def jobs_from(shapes: ShapeFile, algorithms: Sequence[str], tiles: TilesLike) -> list[Job]:
    """A row without an `impl` is run with each of `algorithms`."""
    table = shapes.table
    ours = {table.index(name) for name in COLUMNS} | {None}
    kept = [i for i, name in enumerate(table.columns) if i not in ours and column_key(name)]
    jobs = []
    for row in shapes.rows:
        impl = row.source.text("impl")
        try:
            names = [canonical(impl)] if impl else algorithms
        except InputError as error:
            raise row.source.error("impl", error) from None
        cells = {table.columns[i]: row.source.cells[i] for i in kept}
        jobs += [Job(row.problem, row.gpu, name, row_tiles(row, tiles), cells) for name in names]
    return jobs


def measure_live(schedule: Schedule) -> Measurement:
    """Checks the kernel's output and times it. InputError says why it cannot run here."""
    from iosim.gpu import device, measure

    _check_runnable(schedule)
    timing = measure.measure(schedule)
    card = device.present_name() or schedule.gpu.name
    return Measurement(
        timing.time_us, timing.spread, "live", card, schedule.algorithm, schedule.tiles, {}
    )


def _check_runnable(schedule: Schedule) -> None:
    from iosim.gpu.sources import why_no_kernel

    if reason := why_not_measurable(schedule.gpu) or why_no_kernel(schedule):
        raise UnsupportedError(reason)


def read_counters(schedules: Sequence[Schedule], note: Notify) -> list[dict[str, float]] | None:
    """Each schedule's bytes, by Nsight Compute. If that is not possible, a note and None."""
    from iosim.gpu import counters

    try:
        found = counters.read_counters(schedules)
    except counters.CountersUnavailableError as error:
        note(Note(str(error), "unmeasured", "counters"))
        return None
    return [{name: getattr(c, name) for name in COUNTER_COLUMNS} if c else {} for c in found]


def bench(jobs: Sequence[Job], note: Notify, *, counters: bool = False) -> Iterator[Outcome]:
    """Each job's outcome as soon as it is known. No job stops the others."""
    from iosim.gpu import measure

    for start in range(0, len(jobs), ROWS_AT_ONCE):
        batch = jobs[start : start + ROWS_AT_ONCE]
        plans = [_plan(job) for job in batch]
        schedules = [plan for plan in plans if isinstance(plan, Schedule)]
        with suppress(Exception):  # a kernel that does not compile says so again in its own row
            measure.precompile(schedules)
        found = read_counters(schedules, note) if counters and schedules else []
        counters = counters and found is not None
        counted = iter(found or ())
        for job, plan in zip(batch, plans, strict=True):
            if isinstance(plan, Schedule):
                yield _run(job, plan, next(counted, {}))
            else:
                yield Outcome(job, _row(job, error=plan))


def _plan(job: Job) -> Schedule | str:
    from iosim.gpu.sources import with_a_kernel

    try:
        schedule = schedule_for(job.problem, job.gpu, job.algorithm, job.tiles)
        schedule = schedule if given_tiles(job.tiles) else with_a_kernel(schedule, job.algorithm)
        _check_runnable(schedule)
    except InputError as error:
        return str(error)
    return schedule


def _run(job: Job, schedule: Schedule, counters: Mapping[str, float]) -> Outcome:
    from iosim.gpu import measure

    try:
        measured = measure_live(schedule)
    except Exception as error:  # CuPy's compiler, driver and runtime errors share no other base
        reason = " ".join(str(error).split()) or type(error).__name__
        return Outcome(job, _row(job, error=reason), failed=not isinstance(error, InputError))
    row = _row(
        job,
        gpu=measured.card,
        time_us=round(measured.time_us, 3),
        spread=measured.spread and round(measured.spread, 4),
        **timed_cells(schedule, measure.versions()),
        **counters,
    )
    return Outcome(job, row)


def timed_cells(schedule: Schedule, versions: Mapping[str, str]) -> dict[str, str]:
    """Which kernel was timed, under which `versions` of CUDA's software, and when."""
    from iosim.gpu.sources import kernel_hash

    software = {"iosim": __version__, **versions}
    return {
        "member": schedule.algorithm,
        "member_tiles": tiles_cell(schedule.tiles),
        "kernel_hash": kernel_hash(schedule),
        "versions": " ".join(f"{name}={version}" for name, version in software.items()),
        "date": date.today().isoformat(),
    }


def _row(job: Job, **cells: Any) -> dict[str, Any]:
    asked = {"gpu": job.gpu.name, "impl": job.algorithm, **problem_cells(job.problem)}
    asked |= given_tiles(job.tiles)
    stamp = {"date": date.today().isoformat(), "format_version": FORMAT_VERSION}
    return {**dict.fromkeys(COLUMNS), **asked, **cells, **stamp, **job.kept}


def ablations(problem: Problem, gpu: Gpu) -> list[dict[str, Any]]:
    """A row for each idea in the kernels: the time with it, and without."""
    from iosim.gpu import ablate, device

    call = {"gpu": device.present_name(), **problem_cells(problem)}
    return [
        {**call, "idea": a.name, "with_us": a.with_us, "without_us": a.without_us}
        | {"format_version": FORMAT_VERSION}
        for a in ablate.ablate(problem, gpu)
    ]
