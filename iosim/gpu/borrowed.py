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
_SHORT, _LONG = 1024, 4096  # the typical lengths
_LEAST_CACHE, _LEAST_KEYS = 512, 128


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


def planned_lengths(n: int, n_kv: int, pass_: str) -> tuple[int, int]:
    """Powers of two. They are equal for a prompt, which has about as many keys as queries. The
    backward pass has few work tiles, so its splits need lengths that are nearer the true ones."""
    if pass_ == "backward":
        step, kv_step = (max(_LEAST_KEYS, 1 << length.bit_length() >> 3) for length in (n, n_kv))
        return n + -n % step, n_kv + -n_kv % kv_step
    queries, keys = 1 << (n - 1).bit_length(), 1 << (n_kv - 1).bit_length()
    if n == 1 or n_kv > 2 * n:
        queries = next((few for few in _FEW_QUERIES if few >= n), queries)
        return queries, max(_LEAST_CACHE, keys)
    queries = max(_SHORT, queries)
    return queries, queries if 2 * n_kv >= n else max(_LEAST_KEYS, keys)


def schedule_for(request: Request, pass_: str, algorithm: str, gpu: Gpu) -> Schedule:
    n, is_prompt = request.n, request.n == request.n_kv
    typical = n if n in _FEW_QUERIES else _SHORT if n <= _SHORT else _LONG
    if is_prompt or pass_ == "backward":
        keys = typical
    else:
        keys = min(typical, request.n_kv) if request.n_kv < n else max(_LONG, 2 * typical)
    kernel, tiles = _chosen(request._replace(n=typical, n_kv=keys), pass_, algorithm, gpu)
    problem = _problem(request, pass_).normal()
    if is_prompt and pass_ == "forward":  # splitting a short one gains less than its launch costs
        tiles = tiles._replace(splits=1) if typical == _SHORT else tiles
    elif alike := [c for c in candidates([kernel], problem, gpu, pass_) if c[1][:2] == tiles[:2]]:
        _, tiles = quickest_of(alike, problem, gpu, pass_)
    return Schedule(kernel.name, problem, gpu, (kernel_pass(kernel, pass_, problem, gpu, tiles),))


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
