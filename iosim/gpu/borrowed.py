"""Runs the kernels on memory and a stream that another library owns, with little work for the host.

Every prompt and every token brings a new length, and compiling takes seconds. But a kernel is told
its lengths and its band when it is launched. So one plan serves a range of lengths, and a few
typical lengths choose the tiles for all the ranges.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from iosim.algorithms import Algorithm, kernel_pass
from iosim.algorithms.schedule import Schedule
from iosim.core.launch import Tiles
from iosim.core.masks import Mask
from iosim.core.problem import Problem
from iosim.gpu.arguments import Inputs, View
from iosim.gpu.attention import planned_card
from iosim.gpu.launch import Launcher
from iosim.gpu.sources import with_a_kernel
from iosim.hardware.datasheet import Gpu
from iosim.prediction.planner import plan
from iosim.prediction.search import candidates, quickest_of

_ALIGNMENT_BYTES = 256  # of each scratch tensor
_FEW_QUERIES = (1, 16, 64)  # over a cache, so many fill a tile in different ways
_TINY, _SHORT, _LONG, _CACHE = 64, 1024, 4096, 8192  # the typical lengths
_LEAST_CACHE, _LEAST_KEYS = 512, 128
_MANY_HEADS = 256  # in the whole batch. With fewer, tiny sequences gain too little to compile for


class Request(NamedTuple):
    """All that a plan depends on. The lengths are those of `planned_lengths`."""

    n: int
    n_kv: int
    d: int
    batch: int
    heads: int
    kv_heads: int
    dtype: str
    causal: bool
    window: int | None
    softcap: float | None
    sinks: bool
    has_ranges: bool  # they replace the band: see Range in kernels/work.cuh
    trains: bool  # a backward pass follows


def planned_lengths(n: int, n_kv: int, all_heads: int, pass_: str) -> tuple[int, int]:
    """They are one power of two for a prompt, which has about as many keys as queries. A backward
    pass and queries over a cache have few work tiles, so their splits need nearer lengths."""
    keys = 1 << (n_kv - 1).bit_length()
    if pass_ == "forward" and (n == 1 or n_kv > 2 * n):
        return _in_quarter_octaves(n, 1), max(_LEAST_CACHE, keys)
    if max(n, n_kv) <= _TINY and all_heads >= _MANY_HEADS:
        return _TINY, _TINY
    if pass_ == "backward":
        return _in_quarter_octaves(n, _LEAST_KEYS), _in_quarter_octaves(n_kv, _LEAST_KEYS)
    queries = _SHORT if n <= _SHORT else max(_LONG, 1 << (n - 1).bit_length())
    return queries, queries if 2 * n_kv >= n else max(_LEAST_KEYS, keys)


def _in_quarter_octaves(length: int, least_step: int) -> int:
    return length + -length % max(least_step, 1 << length.bit_length() >> 3)


def _typical_lengths(n: int, n_kv: int, pass_: str) -> tuple[int, int]:
    """Those that choose the tiles for these planned lengths."""
    if pass_ == "forward" and n_kv > n:
        queries = next((few for few in _FEW_QUERIES if few >= n), _LONG)
        return queries, _LONG if n == 1 else _CACHE
    queries = next((typical for typical in (_TINY, _SHORT) if typical >= n), _LONG)
    return queries, min(queries, n_kv) if pass_ == "forward" and n_kv < n else queries


def schedule_for(request: Request, pass_: str, algorithm: str, gpu: Gpu) -> Schedule:
    typical, keys = _typical_lengths(request.n, request.n_kv, pass_)
    kernel, tiles = _chosen(request._replace(n=typical, n_kv=keys), pass_, algorithm, gpu)
    problem = _problem(request, pass_).normal()
    if request.n == request.n_kv and pass_ == "forward":
        # Splitting a short prompt gains less than its launch costs.
        tiles = tiles._replace(splits=1) if typical <= _SHORT else tiles
    else:
        tiles = _with_best_splits(kernel, tiles, problem, gpu, pass_)
    return Schedule(kernel.name, problem, gpu, (kernel_pass(kernel, pass_, problem, gpu, tiles),))


def _with_best_splits(
    kernel: Algorithm, tiles: Tiles, problem: Problem, gpu: Gpu, pass_: str
) -> Tiles:
    """A tile that is taller than the queries can be split like one that just holds them."""
    sizes = tiles[:2], (min(tiles.tile_q, problem.n), tiles.tile_k)
    offered = (found for _, found in candidates([kernel], problem, gpu, pass_))
    counts = {1, *(found.splits for found in offered if found[:2] in sizes)}
    options = (tiles._replace(splits=splits) for splits in sorted(counts))
    why_unlaunchable = kernel.method(pass_).why_unlaunchable
    able = [(kernel, option) for option in options if not why_unlaunchable(problem, gpu, option)]
    return quickest_of(able, problem, gpu, pass_)[1] if able else tiles


@lru_cache(maxsize=256)
def _chosen(request: Request, pass_: str, algorithm: str, gpu: Gpu) -> tuple[Algorithm, Tiles]:
    first = with_a_kernel(plan(_problem(request, pass_), gpu, algorithm), algorithm).passes[0]
    return first.kernel, first.tiles


def _problem(request: Request, pass_: str) -> Problem:
    fields = request._asdict()
    has_ranges, trains = fields.pop("has_ranges"), fields.pop("trains")
    fields["causal"] |= has_ranges  # most are, and if not, that order of work costs little
    return Problem(**fields, pass_="both" if trains and pass_ == "forward" else pass_)


class Pass:
    """One pass's kernels, for any lengths."""

    def __init__(self, schedule: Schedule, has_ranges: bool) -> None:
        self._launcher, problem = Launcher(schedule, {"RANGES": int(has_ranges)}), schedule.problem
        self._batch, self._heads = problem.batch, (problem.heads, problem.kv_heads)
        self._scratch = [tensor for tensor in schedule.tensors if tensor.role == "scratch"]

    def scratch(self, band: Mask) -> tuple[dict[str, View], int]:
        """Where the scratch tensors lie in one piece of memory, and its bytes."""
        views, size = {}, 0
        for tensor in self._scratch:
            by_key, row = tensor.rows == "key", tensor.row_bytes
            head = row * (band.n_kv if by_key else band.n)
            sequence = head * self._heads[by_key]
            views[tensor.name] = size, sequence * self._batch, sequence, head, row
            size += sequence * self._batch * tensor.parts
            size += -size % _ALIGNMENT_BYTES
        return views, size

    def run(self, inputs: Inputs, stream: int) -> None:
        self._launcher.pack(inputs, stream).on_stream(stream)


@lru_cache(maxsize=1024)
def prepared(request: Request, pass_: str, algorithm: str, ordinal: int) -> Pass:
    """Call it, and run the result, with that card current. `d` is a multiple of 8."""
    return Pass(schedule_for(request, pass_, algorithm, planned_card(ordinal)), request.has_ranges)


def make_current(ordinal: int) -> None:
    """The driver needs a context in this thread, which a library may not have bound yet."""
    import cupy

    cupy.cuda.runtime.setDevice(ordinal)
