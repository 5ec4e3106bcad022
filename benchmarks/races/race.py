"""Races the default plan against FlashAttention-3 and cuDNN, all three live and on one card.

    python -m benchmarks.races.race --out benchmarks/data/races/race_h100.csv  # takes 3 minutes
    python -m benchmarks.races.race --recorded benchmarks/data/races/race_h100.csv

It needs PyTorch, and FlashAttention-3 built from its source. The shapes are real models', and as
many again that `--seed` draws. cuDNN takes no paged cache and no fp8 through PyTorch. Processes
prepare a shape each, side by side, and then take turns on the card.

Tried on an H100, and not kept:

- Multicast of K and V to pairs of blocks, unmasked. Bursts were no faster, and one head at n=4096
  was 6% slower. A long loop gained 3% at n=8192 and d=128, and under 1% on two other shapes. The
  pairs then take their work in a fixed order, and so wait for any SM that other work holds.
- Joining tiles of 128 rows in clusters, which costs up to 1 us more than a second launch.
- Asking L2 to evict K and V first. Most of its 2% went once the inputs in turn totalled 2 GB.
- Q in registers, a polynomial exponential in 16 bits, and prefetching tensor maps: 2% at most.
- Asking L2 for whole lines where rows straddle them, as at d=80. Decode gained up to 2%, but lost
  up to 7% on a cache whose heads are interleaved.
- Prefetching later tiles into L2, which was up to 70% slower.
- Drawing the next work tile early, and letting the next launch start later.
- In decode, eight warps or more stages.
- In the backward pass, a third stage, warpgroups that take turns, a group's heads in the inner
  loop, and helper launches that run in reverse or discard their lines from L2.
- In fp8, warpgroups that take turns. Also transposing V by the producer's warps, which lack the
  registers, or in every work tile, which slows long rows by a tenth.
"""

from __future__ import annotations

import argparse
import csv
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.lanes import Card, Lane, LaneError, in_turn
from benchmarks.shapes import race_shapes
from iosim.algorithms.schedule import Schedule
from iosim.core.measurements import problem_cells, tiles_cell
from iosim.core.problem import Problem
from iosim.formats.csvfile import write_table
from iosim.gpu import measure, timing
from iosim.gpu.cards import choose_gpu
from iosim.prediction.planner import plan

PEERS = ("flash_attn_us", "cudnn_us")
LONG_US, LANES = 400, 8
Row = dict[str, Any]
Replay = tuple[Callable[[], object], int]  # a graph, and its calls


def planned(problem: Problem) -> Schedule:
    return plan(problem, choose_gpu())


def peers(
    problem: Problem, workspaces: list[Any], stack: ExitStack
) -> Iterator[tuple[str, Replay]]:
    """A peer that can be called in several ways comes once for each."""
    from benchmarks.collect.torch_baselines import replaying
    from benchmarks.collect.torch_calls import UnsupportedError
    from benchmarks.races import form_peers

    if problem.page_size or problem.dtype == "fp8":
        for peer in form_peers.flash_attn(problem, workspaces[0]):
            yield "flash_attn_us", form_peers.captured(peer, problem, workspaces)
        return
    yield "flash_attn_us", stack.enter_context(replaying("flash-attn", problem))
    # cuDNN cannot align a mask bottom-right. On a long cache, none is nearly the same work.
    problem = replace(problem, causal=problem.causal and problem.n == problem.n_kv)
    with suppress(UnsupportedError):
        yield "cudnn_us", stack.enter_context(replaying("torch-cudnn", problem))


class Track(Card):
    """A card on which a call is timed beside its peers."""

    @contextmanager
    def checked(self, schedule: Schedule) -> Iterator[Callable[[], Any]]:
        import cupy
        import torch

        def race() -> Row:
            times = {"iosim_us": timing.time_calls(calls).time_us}
            for name, replay in rivals:
                time_us = timing.sample(*replay).time_us
                times[name] = min(time_us, times.get(name, time_us))
            ran = {"member": schedule.algorithm, "member_tiles": tiles_cell(schedule.tiles)}
            return ran | {name: round(time_us, 2) for name, time_us in times.items()}

        calls, workspaces = measure.checked_calls(schedule)
        with ExitStack() as stack:
            rivals = list(peers(schedule.problem, workspaces, stack))
            self.wait()
            yield race
        for held in (calls, workspaces, rivals):
            held.clear()
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()


def raced(problems: list[Problem]) -> Iterator[Row]:
    """A shape that fails is reported, and the table's count then shows that one is missing."""
    track, lanes = Track(), list[Lane]()
    for first in range(0, len(problems), LANES):
        fresh = [Lane(track, planned) for _ in range(LANES - len(lanes))]
        for lane in fresh:
            lane.answer(time.monotonic() + 120)
        lanes += fresh
        own = dict(zip(lanes, problems[first : first + LANES], strict=False))
        for lane, outcome in in_turn(own, patience_s=90):
            if isinstance(outcome, LaneError):
                print(f"{own[lane]}: {outcome}", file=sys.stderr)
                lanes.remove(lane)
            else:
                yield {"gpu": track.name(), **problem_cells(own[lane]), **outcome}


def peer_us(row: Row) -> float:
    return min(float(row[peer]) for peer in PEERS if row.get(peer))


def work_of(row: Row) -> str:
    if row["pass"] == "backward":
        is_long = peer_us(row) > LONG_US and int(row["d"]) <= 128
        return f"Backward, over {LONG_US} µs, d up to 128" if is_long else "Backward, others"
    if row.get("page_size"):
        return "Paged decode" if int(row["n"]) == 1 else "Mixed batches"
    if row["dtype"] == "fp8":
        return "Prefill in fp8"
    return "Decode" if int(row["n"]) == 1 else "Prefill, and few queries"


def table(rows: list[Row]) -> str:
    groups: dict[str, list[float]] = {}
    for row in sorted(rows, key=work_of):
        groups.setdefault(work_of(row), []).append(peer_us(row) / float(row["iosim_us"]))
    groups["All"] = [ratio for ratios in groups.values() for ratio in ratios]
    return ratio_table(groups)


def ratio_table(groups: dict[str, list[float]]) -> str:
    lines = ["| Work | Shapes | Geometric mean | Lowest | Highest |", "|---|---|---|---|---|"]
    for work, ratios in groups.items():
        figures = (statistics.geometric_mean(ratios), min(ratios), max(ratios))
        lines.append(f"| {work} | {len(ratios)} | {' | '.join(f'{x:.2f}' for x in figures)} |")
    return "\n".join(lines)


def read(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def write(path: Path, rows: list[Row]) -> None:
    """With only the columns that some row fills."""
    columns = [*dict.fromkeys(name for row in rows for name in row if row[name] not in ("", None))]
    write_table(path, columns, rows, overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="also write every timing to this CSV file")
    parser.add_argument("--recorded", type=Path, help="print the table of such a file instead")
    parser.add_argument("--seed", type=int, default=2, help="of the drawn shapes")
    options = parser.parse_args()
    rows = read(options.recorded) if options.recorded else []
    if not options.recorded:
        problems = [*race_shapes.of_models(), *race_shapes.drawn(random.Random(options.seed))]
        measure.precompile(map(planned, problems))
        for row in raced(problems):
            rows.append(row)
            if options.out:  # at once, so that a run which is cut short keeps its rows
                write(options.out, rows)
    print(table(rows))


if __name__ == "__main__":
    main()
