"""Seeded irregular shapes for iosim's own kernels, as a file for `iosim bench --shapes`.

    python -m benchmarks.shapes.own_shapes fit --out shapes.csv
    iosim bench --shapes shapes.csv --out benchmarks/data/fit/own_h100.csv

`fit` covers every algorithm and pass, with unlikely tiles too. `usual` and `defaults` have the
planner's own tiles, which is what most people run. `rivals`, `long`, `few`, `caches`, `training`,
`fp8` and `splits` have the configurations between which the planner must decide. Those are fitted,
and the other two never are.
`tune` has the configurations that `iosim tune` ranks first, to see how good its first choice is.
`test` has the planner's tiles, also for windows, unequal lengths, few queries and fp8.
Tiles are chosen by the model of the day, so the measurement files are the record.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.shapes.irregular_shapes import draw
from iosim.algorithms.schedule import Schedule
from iosim.core.launch import Tiles
from iosim.core.measurements import SHAPE_COLUMNS, problem_cells
from iosim.core.problem import Problem
from iosim.formats.csvfile import write_table
from iosim.gpu.sources import why_no_kernel
from iosim.hardware.datasheet import Gpu, load_gpu
from iosim.prediction.cost import cost
from iosim.prediction.planner import plan
from iosim.studies.tune import Tuning, tune

WIDTHS = (64, 64, 64, 128, 128, 128, 128, 256, 256, 40, 80, 96, 192)
LONGEST_US = 6000
# Algorithm, kind of shape, shapes, and further configurations for each.
FIT_PLAN = (
    ("flash3", "prefill", 34, 2),
    ("flash2", "prefill", 22, 2),
    ("decode", "decode", 24, 1),
    ("naive", "prefill", 40, 0),
    ("naive", "decode", 12, 0),
    ("flash1", "prefill", 18, 0),
    ("flash3", "backward", 28, 0),
    ("flash2", "backward", 18, 1),
    ("naive", "backward", 20, 0),
)
# Algorithm, kind of shape, shapes, and the least time.
USUAL_PLAN = (
    ("flash3", "prefill", 45, 100),
    ("flash2", "prefill", 12, 100),
    ("decode", "decode", 24, 0),
    ("naive", "decode", 10, 0),
)
# Kind of shape, shapes, the configurations ranked first, and others that are nearly as good.
RIVAL_PLAN = (("prefill", 75, 3, 3), ("decode", 50, 2, 2), ("backward", 85, 1, 2))
DEFAULT_PLAN = (
    ("tiled", "backward", 40),
    ("flash2", "prefill", 20),
    ("flash2", "backward", 20),
    ("flash1", "prefill", 10),
    ("naive", "prefill", 40),
    ("naive", "decode", 20),
    ("naive", "backward", 20),
)
TEST_PLAN = (
    ("tiled", "prefill", 20),
    ("tiled", "decode", 15),
    ("tiled", "backward", 15),
    ("flash2", "prefill", 10),
    ("flash2", "backward", 5),
    ("flash1", "prefill", 5),
    ("naive", "prefill", 12),
    ("naive", "decode", 10),
    ("naive", "backward", 8),
    ("tiled", "training", 10),
)
FEW_SHAPES, LONG_SHAPES, TRAINING_SHAPES, FP8_SHAPES = 45, 36, 50, 50
CACHE_SHAPES, SPLIT_ROUNDS = 80, 14
UNUSUAL_SHAPES = 10  # of each sort
TUNE_KINDS = ("prefill", "prefill", "decode") * 20
TUNE_RANKS = 6


def _shape(rng: random.Random, gpu: Gpu, algorithm: str, kind: str, least_us: float = 0) -> Problem:
    """One in five has a single head, where waves and splits decide the time."""
    alone = kind in ("prefill", "backward") and not least_us and rng.random() < 0.2
    while True:
        p = draw(rng, kind, WIDTHS)
        batch, heads, kv_heads = (1, 1, 1) if alone else (p.batch, p.heads, p.kv_heads)
        sizes = {"n_kv": p.n_kv, "batch": batch, "heads": heads, "kv_heads": kv_heads}
        problem = Problem(p.n, p.d, causal=p.causal, pass_=p.pass_, **sizes)  # type: ignore[arg-type]
        predicted = cost(plan(problem, gpu, algorithm))
        if least_us < predicted.predicted_us < LONGEST_US and predicted.peak_memory_bytes < 8e9:
            return problem


def fit_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    for algorithm, kind, shapes, others in FIT_PLAN:
        for _ in range(shapes):
            problem = _shape(rng, gpu, algorithm, kind)
            default = plan(problem, gpu, algorithm)
            yield default
            if others:
                ranked = [c.cost for c in tune(problem, gpu, algorithm).candidates]
                near = [c for c in ranked if c.predicted_us < 1.35 * ranked[0].predicted_us]
                rest = [c.schedule for c in near if c.schedule.tiles != default.tiles]
                yield from rng.sample(rest, min(others, len(rest)))


def usual_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    for algorithm, kind, shapes, least_us in USUAL_PLAN:
        while shapes:
            schedule = plan(_shape(rng, gpu, algorithm, kind), gpu, algorithm)
            if cost(schedule).predicted_us > least_us:
                shapes -= 1
                yield schedule


def tune_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    for kind in TUNE_KINDS:
        candidates = tune(_shape(rng, gpu, "tiled", kind), gpu).candidates
        for rank, candidate in enumerate(candidates):
            if rank < TUNE_RANKS or candidate.is_default:
                yield candidate.cost.schedule


def rivals(
    rng: random.Random, tuning: Tuning, best: int, others: int, within: float
) -> list[Schedule]:
    """The `best` configurations, a draw of `others` that take under `within` times as long, and
    the best of each kernel that comes within twice that."""
    ranked = [c.cost for c in tuning.candidates]
    near = [c for c in ranked[best:] if c.predicted_us < within * ranked[0].predicted_us]
    close = [c for c in ranked if c.predicted_us < (2 * within - 1) * ranked[0].predicted_us]
    firsts = {c.schedule.algorithm: c for c in reversed(close)}.values()
    chosen = [*ranked[:best], *rng.sample(near, min(others, len(near))), *firsts]
    return [*dict.fromkeys(c.schedule for c in chosen)]


def rival_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    for kind, shapes, best, others in RIVAL_PLAN:
        for _ in range(shapes):
            yield from rivals(rng, tune(_shape(rng, gpu, "tiled", kind), gpu), best, others, 1.2)


def few_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    for _ in range(FEW_SHAPES):
        cached = _shape(rng, gpu, "tiled", "decode")
        problem = replace(cached, n=round(2 ** rng.uniform(1, 7)), causal=True)
        yield from rivals(rng, tune(problem, gpu), best=2, others=2, within=1.4)


def cache_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    """Long caches, on which the ranking turns on how evenly the SMs are loaded."""
    for index in range(CACHE_SHAPES):
        problem = _shape(rng, gpu, "tiled", "decode", least_us=50)
        if index % 4 == 0:
            problem = replace(problem, n=round(2 ** rng.uniform(1, 5)), causal=True)
        yield from rivals(rng, tune(problem, gpu), best=1, others=5, within=1.05)


def long_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    """Prefill that takes long enough for the main loop alone to rank the tiles."""
    for _ in range(LONG_SHAPES):
        tuning = tune(_shape(rng, gpu, "tiled", "prefill", least_us=60), gpu)
        yield from rivals(rng, tuning, best=3, others=3, within=1.08)


def training_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    """One shape in five is for the portable kernel. Without splits, large groups miss L2."""
    for algorithm in ("flash3", "flash3", "flash3", "flash3", "flash2") * (TRAINING_SHAPES // 5):
        problem = _shape(rng, gpu, algorithm, "training")
        chosen = rivals(rng, tune(problem, gpu, algorithm), best=1, others=2, within=1.15)
        whole = plan(problem, gpu, algorithm, chosen[0].tiles._replace(splits=1))
        yield from dict.fromkeys([*chosen, whole])


def _in_fp8(rng: random.Random, gpu: Gpu) -> Problem:
    return replace(_shape(rng, gpu, "tiled", "prefill"), dtype="fp8", kv_dtype="fp8")


def fp8_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    for _ in range(FP8_SHAPES):
        yield from rivals(rng, tune(_in_fp8(rng, gpu), gpu), best=1, others=2, within=1.5)


def _hard_to_split(rng: random.Random, gpu: Gpu) -> Iterator[Problem]:
    """A chunk of a prompt on a long cache, also in fp8; a few causal heads; a backward pass with
    large groups; and a short one with wide heads."""
    for dtype in ("fp16", "fp16", "fp8"):
        cached = _shape(rng, gpu, "tiled", "decode")
        n = min(cached.n_kv, round(2 ** rng.uniform(6 if dtype == "fp16" else 3, 9)))
        yield replace(cached, n=n, causal=True, dtype=dtype, kv_dtype=dtype)
    heads, group, d = rng.randint(2, 10), rng.choice((8, 12, 16)), rng.choice(WIDTHS)
    yield Problem(rng.randint(2000, 7000), d, heads=heads, causal=True)
    shared: dict[str, Any] = {"pass_": "backward", "causal": True, "kv_heads": heads}
    n, batch = rng.randint(1500, 3500), rng.randint(2, 5)
    yield Problem(n, min(d, 128), batch=batch, heads=heads * group, **shared)
    shared["causal"] = rng.random() < 0.5
    n, heads = rng.randint(300, 2500), heads * rng.choice((1, 2, 4))
    yield Problem(n, rng.choice((192, 256)), heads=heads, **shared)


def split_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    """The best of each height of tile and number of splits, for the first four of those."""
    for problem in (p for _ in range(SPLIT_ROUNDS) for p in _hard_to_split(rng, gpu)):
        ways: dict[tuple[int, int], Schedule] = {}
        for candidate in tune(problem, gpu).candidates:
            schedule = candidate.cost.schedule
            if candidate.cost.predicted_us < LONGEST_US and not why_no_kernel(schedule):
                ways.setdefault((schedule.tiles.tile_q, schedule.tiles.splits), schedule)
        yield from [*ways.values()][:4]


def default_schedules(
    rng: random.Random, gpu: Gpu, kinds: Sequence[tuple[str, str, int]] = DEFAULT_PLAN
) -> Iterator[Schedule]:
    for algorithm, kind, shapes in kinds:
        for _ in range(shapes):
            yield plan(_shape(rng, gpu, algorithm, kind), gpu, algorithm)


def test_schedules(rng: random.Random, gpu: Gpu) -> Iterator[Schedule]:
    yield from default_schedules(rng, gpu, TEST_PLAN)
    for _ in range(UNUSUAL_SHAPES):
        p, cached = (_shape(rng, gpu, "tiled", kind) for kind in ("prefill", "decode"))
        heads: dict[str, Any] = {"d": p.d, "heads": p.heads, "kv_heads": p.kv_heads, "causal": True}
        window = rng.randint(p.n // 16, p.n // 2)
        lengths = tuple(rng.randint(p.n // 16, p.n) for _ in range(p.batch + 1))
        yield plan(Problem(p.n, batch=p.batch, window=window, **heads), gpu)
        yield plan(Problem(lengths=lengths, **heads), gpu)
        yield plan(replace(cached, n=rng.randint(2, 128), causal=True), gpu)
    for _ in range(2 * UNUSUAL_SHAPES):
        yield plan(_in_fp8(rng, gpu), gpu)


PURPOSES = {
    "fit": fit_schedules,
    "usual": usual_schedules,
    "rivals": rival_schedules,
    "defaults": default_schedules,
    "few": few_schedules,
    "caches": cache_schedules,
    "long": long_schedules,
    "training": training_schedules,
    "fp8": fp8_schedules,
    "splits": split_schedules,
    "tune": tune_schedules,
    "test": test_schedules,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=PURPOSES)
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--seed", default="", help="any text gives other shapes")
    parser.add_argument("--out", required=True)
    options = parser.parse_args()
    schedules = PURPOSES[options.purpose]
    rows = [
        {"impl": s.algorithm, **problem_cells(s.problem), **s.tiles._asdict()}
        for s in schedules(random.Random(options.purpose + options.seed), load_gpu(options.gpu))
    ]
    write_table(options.out, ("impl", *SHAPE_COLUMNS, *Tiles._fields), rows)


if __name__ == "__main__":
    main()
