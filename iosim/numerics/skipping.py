"""Skipping negligible tiles: what a kernel drops on given Q, K and V, and what that saves.

The kernel works out each tile's scores. If in every row the largest lies further than
ln(1 / threshold) below the row's running maximum, it leaves out the softmax, the load of V and the
second GEMM. So no dropped weight is over `threshold` times the row's largest.
"""

from dataclasses import dataclass
from itertools import groupby
from math import inf, log
from typing import NamedTuple

import numpy as np

from iosim.algorithms.schedule import Schedule
from iosim.algorithms.tensors import tensors
from iosim.core.launch import Launch, Tensor
from iosim.core.masks import Mask, ceil_div, tile_range
from iosim.core.progress import Progress
from iosim.numerics.operands import Source, spread
from iosim.perf.traffic import LaunchTraffic, launch_traffic, moved_bytes
from iosim.prediction.cost import Cost, cost
from iosim.sim import reference
from iosim.sim.reference import Array

NAME = "skip"
MAX_SCORES = 2**28  # past this, a sample of the work tiles stands for all
_RANDOM_SHARE = 16  # random inputs are alike all over, and get so much less
MAX_KEY_ELEMENTS = 2**26  # that the sample's heads may hold
MAX_KEYS = 2**17  # of one head. A longer sequence is cut


class Skipped(NamedTuple):
    """Counted on a sample of the work tiles, which is all of them unless the call is large."""

    tiles: int
    tiles_skipped: int
    keys: int  # in those tiles
    keys_skipped: int
    error: float | None
    n: int
    n_kv: int

    @property
    def share(self) -> float:
        return self.tiles_skipped / (self.tiles or 1)


@dataclass
class _Tally:
    tiles: int = 0
    tiles_skipped: int = 0
    keys: int = 0
    keys_skipped: int = 0
    squared_error: float = 0.0
    squared_output: float = 0.0


def count(schedule: Schedule, source: Source, threshold: float, progress: Progress) -> Skipped:
    """With the exact kernel's own tiles, packed heads and KV splits."""
    p, launch, tally = schedule.problem, schedule.main_launch, _Tally()
    mask = Mask(min(p.n, MAX_KEYS), min(p.n_kv, MAX_KEYS), p.causal)
    together, tiles = launch.heads_per_tile, ceil_div(mask.n, launch.tile_q)
    units = p.batch * p.heads // together
    units_taken = spread(units, max(1, MAX_KEY_ELEMENTS // (together * mask.n_kv * p.d)))
    affordable = MAX_SCORES // (together * min(mask.n, launch.tile_q) * mask.n_kv)
    affordable //= 1 if source.path else _RANDOM_SHARE
    chosen = spread(len(units_taken) * tiles, max(8, affordable)).tolist()
    done = 0
    for unit, indices in groupby(chosen, lambda index: units_taken[index // tiles]):
        heads = range(unit * together, (unit + 1) * together)
        _, k, v = source.head(heads[0], 1, mask.n_kv, p.d)
        q = np.array([source.head(head, mask.n, 1, p.d)[0] for head in heads])
        for index in indices:
            rows = np.array(tile_range(index % tiles, launch.tile_q, mask.n))
            _work_tile(q[:, rows], k, v, reference.visible(mask, rows), launch, threshold, tally)
            progress(done := done + 1, len(chosen))
    counts = tally.tiles, tally.tiles_skipped, tally.keys, tally.keys_skipped
    error = (tally.squared_error / tally.squared_output) ** 0.5 if tally.squared_output else None
    return Skipped(*counts, error, mask.n, mask.n_kv)


def _work_tile(
    q: Array, k: Array, v: Array, seen: np.ndarray, launch: Launch, threshold: float, tally: _Tally
) -> None:
    """The queries of some heads, on their keys in order. Each split starts its own maximum."""
    q, seen = q[:, seen.any(1)], seen[seen.any(1)]  # with more queries than keys, some see none
    if not len(seen):
        return
    stop = min(len(k), ceil_div(int(seen.any(0).sum()), launch.tile_k) * launch.tile_k)
    scores = np.where(seen[:, :stop], q @ k[:stop].T * q.shape[-1] ** -0.5, -inf).reshape(-1, stop)
    starts = np.arange(0, stop, launch.tile_k)
    tops, widths = np.maximum.reduceat(scores, starts, 1), np.diff(starts, append=stop)
    cuts = [len(starts) * split // launch.splits for split in range(1, launch.splits)]
    running = np.hstack([np.maximum.accumulate(part, 1) for part in np.split(tops, cuts, 1)])
    is_kept = (tops >= running + (log(threshold) if threshold else -inf)) & (tops > -inf)
    skipped = ~is_kept.any(0)
    weights = np.exp(scores - tops.max(1, keepdims=True))
    exact = weights @ v[:stop] / weights.sum(1, keepdims=True)
    weights[:, skipped.repeat(widths)] = 0
    found = weights @ v[:stop] / weights.sum(1, keepdims=True)
    tally.tiles += len(starts)
    tally.tiles_skipped += int(skipped.sum())
    tally.keys += stop
    tally.keys_skipped += int(widths[skipped].sum())
    tally.squared_error += float(np.sum((found - exact) ** 2))
    tally.squared_output += float(np.sum(exact**2))


def cost_with(schedule: Schedule, skipped: Skipped) -> Cost:
    """The exact kernel's cost with its iterations lightened evenly, as if the test were free."""
    main, keys = schedule.main_launch, tensors(schedule.problem).k
    traffic = [launch_traffic(launch) for launch in schedule.launches]
    traffic = [_lightened(t, skipped, keys) if t.launch is main else t for t in traffic]
    return cost(schedule, traffic)


def _lightened(traffic: LaunchTraffic, skipped: Skipped, keys: Tensor) -> LaunchTraffic:
    work, left = traffic.launch.work, 1 - skipped.share
    work = work._replace(
        flops=round(work.flops * (1 + left) / 2),
        exponentials=round(work.exponentials * left),
        shared_read_bytes=round(work.shared_read_bytes * (1 + left) / 2),
    )
    moves = [
        (move, elements - elements * skipped.keys_skipped // (skipped.keys or 1))
        if move.tensor.rows == "key" and move.tensor != keys  # V, or its transposed copy
        else (move, elements)
        for move, elements in traffic.moves
    ]
    loaded_bytes = moved_bytes(each for each in moves if each[0].kind == "load")
    launch = traffic.launch._replace(work=work)
    return traffic._replace(launch=launch, loaded_bytes=loaded_bytes, moves=moves)
