"""Times calls on the GPU, in CUDA graphs and from a cold L2. docs/kernels.md gives the method."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

COLD_BYTES = 200_000_000  # inputs that pass through L2 before one set is used again
MAX_INPUT_SETS = 400
SAMPLES = 7
SAMPLE_MS = 2.0
IDLE_S = 0.02  # between samples, so that the card stays under its power limit


class Timing(NamedTuple):
    time_us: float  # the median, for one call
    spread: float  # the samples' range over their median


def input_sets(bytes_per_set: int, l2_bytes: int = 0) -> int:
    """How many sets of inputs it takes for each call to find L2 cold."""
    return min(MAX_INPUT_SETS, math.ceil(max(COLD_BYTES, 3 * l2_bytes) / bytes_per_set))


def time_calls(calls: Sequence[Callable[[], object]], *, graph: bool = True) -> Timing:
    """Each call launches on CuPy's current stream, and works on its own set of inputs."""
    with replaying(calls, graph=graph) as replay:
        return sample(replay, len(calls))


@contextmanager
def replaying(
    calls: Sequence[Callable[[], object]], *, graph: bool = True
) -> Iterator[Callable[[], object]]:
    """A function that runs all the calls once, on a stream that is current meanwhile."""
    import cupy

    def run_all() -> None:
        for call in calls:
            call()

    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        calls[0]()  # loads the kernels, which cannot be done during a capture
        if not graph:
            yield run_all
            return
        stream.begin_capture()
        try:
            run_all()
        finally:
            captured = stream.end_capture()
        yield lambda: captured.launch(stream)


def sample(replay: Callable[[], object], calls_per_replay: int, count: int = SAMPLES) -> Timing:
    """Times `replay`, which puts its work on CuPy's current stream."""
    import cupy

    start, stop = cupy.cuda.Event(), cupy.cuda.Event()

    def time_ms(replays: int) -> float:
        # Without the untimed replays, a short memory-bound burst reads up to 40% slow.
        for event in (start, stop):
            for _ in range(replays):
                replay()
            event.record()
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) / replays

    replays = math.ceil(SAMPLE_MS / time_ms(1))
    samples = []
    for _ in range(count):
        time.sleep(IDLE_S)
        samples.append(1000 * time_ms(replays) / calls_per_replay)
    median = statistics.median(samples)
    return Timing(median, (max(samples) - min(samples)) / median)
