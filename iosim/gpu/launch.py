"""Runs a schedule's launches on arrays.

CuPy loads the kernels, and the driver launches them: only it offers dependent launch and clusters.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iosim.algorithms.schedule import Schedule
from iosim.core.launch import Launch
from iosim.core.masks import Mask
from iosim.errors import CheckError, UnsupportedError
from iosim.gpu import compiler, sources
from iosim.gpu.arguments import Arguments, Inputs, address_of, view_of
from iosim.gpu.arrays import SINKS, Arrays
from iosim.gpu.device import driver
from iosim.hardware.datasheet import Gpu

_CONFIG = struct.Struct("7I2QI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes
_Attribute = ctypes.c_int * 18  # CUlaunchAttribute: its number, and from the third word its value
_CLUSTER_SIZE, _MAY_START_EARLY = 4, 6
_TURNS = itertools.count(), itertools.count()  # of direct launches, and of captured ones


class Kernel:
    """A launch's compiled kernel.

    Where it can, every kernel is let start before the work ahead of it has ended, and waits for
    that itself. Behind a kernel that does not signal early, this still saves about 0.2 us.
    """

    def __init__(self, launch: Launch, build: tuple[str, sources.Defines], gpu: Gpu) -> None:
        self.launch, loaded = launch, compiler.load(*build)
        shares = [launch.block.shared_bytes]
        if not launch.main_loop and not launch.block.shared_bytes:
            shares = spreading_bytes(launch.block.per_sm(gpu), loaded.shared_size_bytes, gpu)
        loaded.max_dynamic_shared_size_bytes = max(shares)  # for all launches of this build
        self._sms, self._shared_bytes = gpu.sms, shares if launch.dependent else shares[-1:]
        self._function = ctypes.c_void_p(loaded.kernel.ptr)
        attributes = [_Attribute(_CLUSTER_SIZE, 0, launch.splits, 1, 1)] if launch.joined else []
        if "dependent_launch" in gpu.architecture.features:
            attributes.append(_Attribute(_MAY_START_EARLY, 0, 1))
        self._attributes = (_Attribute * len(attributes))(*attributes)

    def start(self, blocks: int, packed: Any, stream: int) -> None:
        library: Any = driver()
        block, attributes = self.launch.block, self._attributes
        rounds = min((blocks - 1) // self._sms, len(self._shared_bytes) - 1)
        sizes = blocks, 1, 1, block.threads, 1, 1, self._shared_bytes[rounds]
        config = _CONFIG.pack(*sizes, stream, ctypes.addressof(attributes), len(attributes))
        if status := library.cuLaunchKernelEx(config, self._function, packed, None):
            raise CheckError(f"The driver refused to launch {self.launch.kernel} (error {status}).")


def spreading_bytes(most_blocks: int, static_bytes: int, gpu: Gpu) -> list[int]:
    """Blocks that start early would crowd onto the first SMs that come free. So they ask for shared
    memory that they do not use: by the blocks to an SM, but room for two at least, then none."""
    own_bytes = static_bytes + gpu.reserved_shared_bytes
    shares = (gpu.shared_bytes_per_sm // max(2, blocks) for blocks in range(1, most_blocks))
    return [*(max(0, share // 128 * 128 - own_bytes) for share in shares), 0]


@dataclass(slots=True)
class Call:
    """One run of a schedule on fixed arrays."""

    launches: Sequence[tuple[Kernel, int, Any]]  # each with its blocks and its `pointers`
    owned: Sequence[object]  # the memory that the arguments point to

    def __call__(self) -> None:
        import cupy

        self.on_stream(cupy.cuda.get_current_stream().ptr)

    def on_stream(self, stream: int) -> None:
        for kernel, blocks, packed in self.launches:
            kernel.start(blocks, packed, stream)


def pointers(arguments: Sequence[bytes]) -> Any:
    return (ctypes.c_char_p * len(arguments))(*arguments)


def _counter(stream: int) -> int:
    """Persistent blocks draw their work from a counter, which two launches that run side by side
    must not share. A graph's launches last, so they take turns among counters of their own."""
    library: Any = driver()
    capturing, half = ctypes.c_int(), sources.COUNTERS // 2
    library.cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(capturing))
    return bool(capturing) * half + next(_TURNS[bool(capturing)]) % half


def builds(
    schedule: Schedule, overrides: Mapping[str, int] | None = None
) -> list[tuple[str, sources.Defines]]:
    return [
        (launch.kernel, sources.defines(launch, schedule.problem) | dict(overrides or {}))
        for launch in schedule.launches
    ]


def precompile(schedules: Iterable[Schedule], overrides: Mapping[str, int] | None = None) -> None:
    """Compiles, side by side, the kernels of all the schedules that can run."""
    runnable = (schedule for schedule in schedules if not sources.why_no_kernel(schedule))
    compiler.precompile(build for schedule in runnable for build in builds(schedule, overrides))


def kernels_of(schedule: Schedule, overrides: Mapping[str, int] | None) -> list[Kernel]:
    """`overrides` set macros, for a tallying or ablated build."""
    if reason := sources.why_no_kernel(schedule):
        raise UnsupportedError(reason)
    precompile([schedule], overrides)
    each = zip(schedule.launches, builds(schedule, overrides), strict=True)
    return [Kernel(launch, build, schedule.gpu) for launch, build in each]


class Launcher:
    """A schedule's compiled kernels, and how their arguments are packed."""

    def __init__(self, schedule: Schedule, overrides: Mapping[str, int] | None = None) -> None:
        self.schedule = schedule
        self._kernels = [
            (kernel, self._most_blocks(kernel.launch), Arguments(kernel.launch, schedule.problem))
            for kernel in kernels_of(schedule, overrides)
        ]

    def bind(
        self,
        arrays: Arrays,
        *,
        scale: float | None = None,
        value_scale: float = 1.0,
        tallies: Arrays | None = None,
    ) -> Call:
        """A call on CuPy's arrays, which it keeps alive."""
        import cupy

        problem = self.schedule.problem
        scale = 1 / math.sqrt(problem.d) if scale is None else scale
        views = {name: view_of(array) for name, array in arrays.items() if name != SINKS}
        band = Mask(problem.n, problem.n_kv, problem.causal, problem.window, None, problem.top_left)
        inputs = Inputs(views, scale, value_scale, band, tallies, address_of(arrays.get(SINKS)))
        return self.pack(inputs, cupy.cuda.get_current_stream().ptr, arrays, tallies)

    def pack(self, inputs: Inputs, stream: int, *kept: object) -> Call:
        launches, owned = [], [self, *kept]
        for kernel, most_blocks, arguments in self._kernels:
            counter = _counter(stream) if kernel.launch.blocks == "persistent" else 0
            packed, work_tiles = arguments.pack(inputs, counter, owned)
            launches.append((kernel, min(most_blocks, work_tiles), pointers(packed)))
        return Call(launches, owned)

    def _most_blocks(self, launch: Launch) -> int:
        """With fewer work tiles, it has one for each."""
        problem = self.schedule.problem
        if launch.blocks == "per_head":
            return problem.batch * problem.heads
        is_persistent = launch.blocks == "persistent" and not launch.joined
        return self.schedule.gpu.sms if is_persistent else sources.MAX_BLOCKS
