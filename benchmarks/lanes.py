"""Processes that share one card. They prepare and check a row each, side by side, and time them in
turn while the others wait. A kernel that crashes or hangs takes only its own process with it."""

from __future__ import annotations

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from iosim.algorithms.schedule import Schedule
from iosim.errors import InputError
from iosim.gpu import compiler, device, measure, timing

SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
KEPT_BYTES = 2**31  # of GPU memory, that a process may keep for its next row


class Card:
    """All that a recording asks of the GPU and its compiler."""

    def __init__(self, samples: int = timing.SAMPLES) -> None:
        self.samples = samples

    def name(self) -> str:
        if reason := device.why_unusable():
            raise SystemExit(reason)
        return device.present_name() or ""

    def versions(self) -> dict[str, str]:
        return measure.versions()

    def compile(self, kernel: str, macros: tuple[tuple[str, int], ...], arch: str) -> None:
        compiler.cubin_file(kernel, macros, arch)

    def wait(self) -> None:
        import cupy

        cupy.cuda.runtime.deviceSynchronize()

    @contextmanager
    def checked(self, schedule: Schedule) -> Iterator[Callable[[], timing.Timing]]:
        """The steps of `measure.measure`, with a pause before the samples."""
        import cupy

        calls, workspaces = measure.checked_calls(schedule)
        with timing.replaying(calls) as replay:
            self.wait()
            yield lambda: timing.sample(replay, len(calls), self.samples)
        calls.clear()
        workspaces.clear()
        if (pool := cupy.get_default_memory_pool()).total_bytes() > KEPT_BYTES:
            pool.free_all_blocks()


class LaneError(Exception):
    """Its row has failed, and its process has ended."""


class Lane:
    """Answers once when it has started. After that, it answers a call to `schedule` once the
    output is checked, and the next message with a Timing."""

    def __init__(self, card: Card, schedule: Callable[[Any], Schedule]) -> None:
        self._pipe, theirs = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_serve, args=(theirs, card, schedule), daemon=True)
        self._process.start()
        theirs.close()

    def send(self, message: object) -> None:
        try:
            self._pipe.send(message)
        except OSError:  # `answer` then says that it has ended
            self.stop()

    def answer(self, deadline: float) -> Any:
        try:
            answered = self._pipe.poll(max(0, deadline - time.monotonic()))
            answer = self._pipe.recv() if answered else LaneError("It did not finish in time.")
        except (EOFError, OSError):
            answer = LaneError("Its process ended.")
        if isinstance(answer, LaneError):
            self.stop()
            raise answer
        return answer

    def stop(self) -> None:
        self._process.kill()
        self._process.join(10)


def in_turn(
    messages: Mapping[Lane, object], patience_s: float, end: float = math.inf
) -> Iterator[tuple[Lane, Any]]:
    """Each lane's timing, or its LaneError. Nothing else uses the card while one is timed."""
    for lane, message in messages.items():
        lane.send(message)
    checked, deadline = [], min(end, time.monotonic() + patience_s)
    for lane in messages:
        try:
            lane.answer(deadline)
            checked.append(lane)
        except LaneError as error:
            yield lane, error
    for lane in checked:
        try:
            lane.send("time it")
            yield lane, lane.answer(min(end, time.monotonic() + patience_s))
        except LaneError as error:
            yield lane, error


def _serve(pipe: Connection, card: Card, schedule: Callable[[Any], Schedule]) -> None:
    try:
        card.wait()
        pipe.send(None)
        while True:
            with card.checked(schedule(pipe.recv())) as sample:
                pipe.send(None)
                pipe.recv()
                timed = sample()
            pipe.send(timed)
    except EOFError:
        return
    except Exception as error:  # an illegal access spoils the context, so the process starts anew
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        pipe.send(LaneError(kind + " ".join(str(error).split())))


def yield_the_cores() -> None:
    """For the compilers, which must not delay a lane's launches."""
    os.nice(19)
