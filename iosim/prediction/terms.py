"""The terms of a launch's time, by the names that users read."""

from iosim.core.launch import Launch
from iosim.perf.launches import LaunchCost

TENSOR_CORES, ORDINARY_CORES = "tensor cores", "ordinary cores"


def gemm_unit(launch: Launch) -> str:
    """What multiplies. To the time model it is all one unit, whose rate differs."""
    if launch.dtype == "fp32":
        return TENSOR_CORES if launch.block.tf32_passes else ORDINARY_CORES
    return TENSOR_CORES if launch.block.instruction else ORDINARY_CORES


def named_terms_us(launch: LaunchCost) -> dict[str, float]:
    unit = gemm_unit(launch.traffic.launch)
    return {unit if name == TENSOR_CORES else name: us for name, us in launch.time.terms_us.items()}
