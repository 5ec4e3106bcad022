"""Races the default plan against FlashInfer and FlexAttention, live and on the same inputs.

    python -m benchmarks.races.forms_race --out benchmarks/data/races/forms_race_h100.csv
    python -m benchmarks.races.forms_race --recorded benchmarks/data/races/forms_race_h100.csv

It needs PyTorch and flashinfer-python 0.5.3, which compiles for some minutes on first use.
Processes prepare their shapes side by side, and when all have, take turns on the card.
"""

import argparse
import multiprocessing
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.files import DATA, FLEX, MASKS
from benchmarks.races.race import ratio_table, read, write
from benchmarks.shapes import flex_masks
from iosim.core.measurements import ShapeRow, problem_cells, read_rows, tiles_cell

FLEX_SHAPES, PROCESSES = 18, 14  # the last of the file, which were given as the target
Row = dict[str, Any]


def shapes() -> list[ShapeRow]:
    flex = read_rows(FLEX, MASKS).rows[-FLEX_SHAPES:]
    return [*read_rows(DATA / "fit/flashinfer_h100.csv").rows, *flex]


def prepare(row: ShapeRow) -> Callable[[], Row]:
    """Compiles both sides and checks that they agree. What it returns times them."""
    import cupy
    import torch

    from benchmarks.races import form_peers
    from iosim.gpu import timing
    from iosim.gpu.cards import choose_gpu
    from iosim.gpu.measure import checked_calls
    from iosim.prediction.planner import plan

    schedule, mask = plan(row.problem, choose_gpu()), row.source.text("mask")
    (calls, workspaces), problem = checked_calls(schedule), schedule.problem
    if mask:
        peer = form_peers.flex(problem, getattr(flex_masks, mask))
    else:
        peer = form_peers.flashinfer(problem, workspaces[0])
    theirs = form_peers.captured(peer, problem, workspaces)

    def race() -> Row:
        with cupy.cuda.Stream.null:
            peer_us = timing.sample(*theirs).time_us
        return {
            "gpu": torch.cuda.get_device_name(),
            "impl": "tiled",
            "work": row.source.text("work") or "masks",
            **problem_cells(row.problem),
            "member": schedule.algorithm,
            "member_tiles": tiles_cell(schedule.tiles),
            "time_us": round(timing.time_calls(calls).time_us, 2),
            "peer_us": round(peer_us, 2),
        }

    return race


def work(first: int, ready: Any, card: Any) -> list[Row]:
    races = []
    for row in shapes()[first::PROCESSES]:
        try:
            races.append(prepare(row))
            print(f"Prepared {row.source.table.path}, line {row.line}.", file=sys.stderr)
        except Exception:  # the table's count of shapes then shows that one is missing
            traceback.print_exc()
    ready.wait()
    with card:
        return [race() for race in races]


def table(rows: list[Row]) -> str:
    groups: dict[str, list[float]] = {}
    for row in sorted(rows, key=lambda row: row["work"]):
        groups.setdefault(row["work"], []).append(float(row["peer_us"]) / float(row["time_us"]))
    return ratio_table(groups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="also write every timing to this CSV file")
    parser.add_argument("--recorded", type=Path, help="print the table of such a file instead")
    options = parser.parse_args()
    if options.recorded:
        rows = read(options.recorded)
    else:
        with multiprocessing.Manager() as manager, multiprocessing.Pool(PROCESSES) as pool:
            turns = manager.Barrier(PROCESSES), manager.Lock()
            shares = pool.starmap(work, [(first, *turns) for first in range(PROCESSES)], 1)
        rows = sorted((row for share in shares for row in share), key=lambda row: row["work"])
    if options.out:
        write(options.out, rows)
    print(table(rows))


if __name__ == "__main__":
    main()
