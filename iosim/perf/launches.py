"""The cost of launches that run one after another: their traffic, then the caches, then time."""

from collections.abc import Sequence
from typing import NamedTuple

from iosim.core.launch import Launch
from iosim.hardware.datasheet import Gpu
from iosim.perf.constants import Constants
from iosim.perf.fitted import SHARPNESS
from iosim.perf.l2 import LaunchHbm, hbm_traffic
from iosim.perf.roofline import LaunchTime, launch_time
from iosim.perf.traffic import LaunchTraffic, launch_traffic


class Run(NamedTuple):
    """A launch, and how well its kernel uses the card."""

    launch: Launch
    constants: Constants = Constants()
    traffic: LaunchTraffic | None = None  # in place of its own counts, if those depend on the data
    hbm: LaunchHbm | None = None  # in place of the closed form, if all the runs were replayed


class LaunchCost(NamedTuple):
    traffic: LaunchTraffic
    hbm: LaunchHbm
    time: LaunchTime

    @property
    def name(self) -> str:
        return self.traffic.launch.name

    @property
    def hbm_bytes(self) -> int:
        return self.hbm.read_bytes + self.hbm.write_bytes


def launch_costs(runs: Sequence[Run], gpu: Gpu, warm_l2: bool) -> list[LaunchCost]:
    traffic = [run.traffic or launch_traffic(run.launch) for run in runs]
    hbm = [run.hbm for run in runs if run.hbm] or hbm_traffic(traffic, gpu)
    times = launch_times(traffic, hbm, [run.constants for run in runs], gpu, warm_l2)
    if warm_l2:
        hbm = list(map(_warmed, hbm, [cold_share(hbm, run.constants, gpu) for run in runs]))
    return list(map(LaunchCost, traffic, hbm, times))


def launch_times(
    traffic: Sequence[LaunchTraffic],
    cold_hbm: Sequence[LaunchHbm],
    constants: Sequence[Constants],
    gpu: Gpu,
    warm_l2: bool,
) -> list[LaunchTime]:
    """Only this step depends on the constants, so a fit repeats it alone."""
    times: list[LaunchTime] = []
    for counted, hbm, k in zip(traffic, cold_hbm, constants, strict=True):
        missed = cold_share(cold_hbm, k, gpu) if warm_l2 else 1.0
        hbm_bytes = hbm.read_bytes * missed, (hbm.sustained_bytes - hbm.read_bytes) * missed
        mask_wait = _mask_wait(hbm, k) if k.l2_wait or k.hbm_wait else 0.0
        time = launch_time(counted, hbm_bytes, gpu, k, mask_wait, outer_us=hbm.outer_us)
        times.append(time.overlapping(times[-1], gpu.sms) if counted.launch.overlaps else time)
    return times


def _mask_wait(hbm: LaunchHbm, k: Constants) -> float:
    """The share of an iteration that waiting for its tile of a mask or a bias adds."""
    for use in hbm.tensors.values():
        if use.tensor.changes_scores and use.loaded_bytes:
            return k.l2_wait + (k.hbm_wait - k.l2_wait) * use.read_bytes / use.loaded_bytes
    return 0.0


def cold_share(hbm: Sequence[LaunchHbm], k: Constants, gpu: Gpu) -> float:
    """The share of their bytes that these launches do not find in a warm L2."""
    cache = gpu.last_cache
    kept_share = k.warm_l2_share + k.warm_partition_share / cache.partitions
    touched = {name: use.touched_bytes for launch in hbm for name, use in launch.tensors.items()}
    fullness = sum(touched.values()) / (kept_share or cache.warm_share) / cache.size_bytes
    return float(1 - 1 / (1 + min(fullness, 100.0) ** SHARPNESS.warm_l2))


def _warmed(hbm: LaunchHbm, missed: float) -> LaunchHbm:
    for use in hbm.tensors.values():
        use.read_bytes *= missed
        use.write_bytes *= missed
    read, written, sustained = (round(size * missed) for size in hbm[:3])
    return hbm._replace(read_bytes=read, write_bytes=written, sustained_bytes=sustained)
