"""Races our gated delta rule against flash-linear-attention, in time and in error.

    python -m benchmarks.races.linear_race --out benchmarks/data/races/linear_race_h100.csv
    python -m benchmarks.races.linear_race --recorded benchmarks/data/races/linear_race_h100.csv

It needs fla-core, which takes minutes to compile. Each side runs in its own layout, and for the
error both get the same numbers.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.collect.linear_times import race_shapes
from benchmarks.races.race import Row, ratio_table, read, write
from iosim.algorithms.linear.recurrence import RULES
from iosim.core.measurements import problem_cells
from iosim.core.problem import Problem
from iosim.prediction.planner import plan
from iosim.sim.recurrence import Sequence, drawn, recurrence

ERRORS = ((1, 2048), (50, 2048), (0, 32768), (1, 32768))  # times the usual g, and n


def library(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> tuple[Any, Any]:
    from fla.ops import gated_delta_rule as ops

    run = ops.chunk_gated_delta_rule if q.shape[1] > 1 else ops.fused_recurrent_gated_delta_rule
    return run(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)  # type: ignore[no-any-return]


def random_inputs(p: Problem) -> list[Any]:
    import torch

    normal = partial(torch.randn, device="cuda")
    q, k = torch.nn.functional.normalize(normal(2, p.batch, p.n, p.kv_heads, p.d), dim=-1)
    v, gates = normal(p.batch, p.n, p.heads, p.d_v), normal(2, p.batch, p.n, p.heads).sigmoid()
    state = normal(p.batch, p.heads, p.d, p.d_v) if p.n == 1 else None
    return [*(x.bfloat16() for x in (q, k, v)), gates[0].log(), gates[1], state]


def library_us(calls: list[Callable[[], object]]) -> float:
    """By the same method as ours: all the sets of inputs in one graph."""
    import torch

    from iosim.gpu import timing

    calls[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    return timing.sample(graph.replay, len(calls)).time_us


def raced() -> Iterator[Row]:
    from iosim.gpu import measure, timing
    from iosim.gpu.cards import choose_gpu
    from iosim.gpu.linear.workspace import drawn_bytes

    for problem in race_shapes():
        schedule = plan(problem, choose_gpu())
        sets = (random_inputs(problem) for _ in range(timing.input_sets(drawn_bytes(schedule))))
        theirs_us = library_us([partial(library, *one) for one in sets])
        times = {"iosim_us": measure.measure(schedule).time_us, "fla_us": theirs_us}
        yield problem_cells(problem) | {name: round(us, 2) for name, us in times.items()}


def errors(decay: float, n: int) -> list[float]:
    """Of O against float64: ours, and the library's."""
    import torch

    import iosim

    given = drawn(RULES["gated-delta"], 8, 2, n, 128, 128, np.random.default_rng(0))
    q, k, v = (torch.tensor(x[None]).cuda().bfloat16() for x in given[:3])
    g, beta = (torch.tensor(x[None, ..., 0]).cuda().float() for x in (decay * given.g, given.beta))  # type: ignore[operator,index]
    exact = (x[0].double().cpu().numpy() for x in (q, k, v, g[..., None], beta[..., None]))
    right = recurrence(Sequence(*exact))[0]
    ours = iosim.linear_attention(q, k, v, g=g, beta=beta)[0]
    ours = ours.view("uint16").get().view(ours.dtype)[0].astype(np.float64)
    q, k, v, g, beta = (x.transpose(1, 2).contiguous() for x in (q, k, v, g, beta))
    theirs = library(q, k, v, g, beta, None)[0][0].transpose(0, 1).double().cpu().numpy()
    return [float(np.linalg.norm(x - right) / np.linalg.norm(right)) for x in (ours, theirs)]


def table(rows: list[Row]) -> str:
    gains: dict[str, list[float]] = {"Prefill": [], "Decode": []}
    for row in rows:
        gain = float(row["fla_us"]) / float(row["iosim_us"])
        gains["Prefill" if int(row["n"]) > 1 else "Decode"].append(gain)
    return ratio_table(gains)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="also write every timing to this CSV file")
    parser.add_argument("--recorded", type=Path, help="print the table of such a file instead")
    options = parser.parse_args()
    rows = read(options.recorded) if options.recorded else list(raced())
    if options.out:
        write(options.out, rows)
    print(table(rows), flush=True)
    for decay, n in () if options.recorded else ERRORS:
        ours, theirs = errors(decay, n)
        print(f"{decay} times the usual g, n={n}: an error of {ours:.2e} against {theirs:.2e}")


if __name__ == "__main__":
    main()
