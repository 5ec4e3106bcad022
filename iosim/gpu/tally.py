"""Runs the build of each kernel that counts its own loads and stores of global memory."""

from __future__ import annotations

from iosim.algorithms.schedule import Schedule
from iosim.core.launch import BETWEEN_BLOCKS
from iosim.gpu.measure import harness_of

TALLYING = {"TALLY": 1}


def tally(schedule: Schedule) -> dict[str, tuple[int, int]]:
    """The elements of each tensor that one call loads and stores, and any that a cluster's blocks
    send each other, as stores. Its output is checked too."""
    import cupy

    harness = harness_of(schedule)
    launcher, workspace = harness.launcher(schedule, TALLYING), harness.workspaces(schedule, 1)[0]
    names = BETWEEN_BLOCKS, *(tensor.name for tensor in schedule.tensors)
    counters = {name: cupy.zeros(2, "uint64") for name in names}
    call = launcher.bind(workspace, tallies=counters)
    call()
    counted = {name: counter.get().tolist() for name, counter in counters.items()}
    if not any(counted[BETWEEN_BLOCKS]):
        del counted[BETWEEN_BLOCKS]
    harness.check(schedule, call, workspace)
    return {name: (loaded, stored) for name, (loaded, stored) in counted.items()}
