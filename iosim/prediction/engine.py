"""The small launches that an inference engine, or SDPA, puts before its attention kernel."""

from collections.abc import Sequence

from iosim.algorithms.forms import score_input
from iosim.algorithms.schedule import KernelPass
from iosim.core.launch import Block
from iosim.hardware.datasheet import Gpu
from iosim.perf.constants import Constants
from iosim.perf.fitted import ENGINE, LOADS
from iosim.perf.l2 import LaunchHbm, hbm_traffic
from iosim.perf.launches import cold_share
from iosim.perf.traffic import launch_traffic
from iosim.prediction.fits import ChosenFit


def writes_cache(one: KernelPass, chosen: ChosenFit) -> bool:
    is_engine = one.kernel.cache_write_threads or chosen.fit.values.get("append_cost")
    return bool(is_engine) and one.pass_ == "forward"


def engine_us(
    one: KernelPass, gpu: Gpu, constants: Sequence[Constants], cold_hbm: Sequence[LaunchHbm] = ()
) -> float:
    """Writing the new keys and values to the cache, and casting Q. What a launch takes when it
    moves nothing is in the kernel's own start. `constants` are those of the pass's launches, and
    so is `cold_hbm`, if the caller has it already."""
    problem, engine, rates, missed = one.problem, one.kernel, gpu.calibration, 1.0
    k = next(k for k, launch in zip(constants, one.launches, strict=True) if launch.main_loop)
    if problem.warm_l2:
        cold_hbm = cold_hbm or hbm_traffic(list(map(launch_traffic, one.launches)), gpu)
        missed = cold_share(cold_hbm, k, gpu)
    tokens = sum(mask.n * count for mask, count in problem.sequences)
    copy_us = (missed * 2 / rates.hbm_copy_gb_per_s + (1 - missed) / rates.l2_write_gb_per_s) / 1e3
    copied_bytes = tokens * problem.kv_heads * problem.kv_width * problem.kv_element_bytes
    time_us = copied_bytes * copy_us * (k.append_cost or ENGINE.copy_cost)
    if engine.cache_write_threads:  # a block for each token, which waits for memory however small
        threads = min(engine.cache_write_threads, problem.kv_heads * problem.d)
        waves = tokens / (gpu.sms * Block(threads).per_sm(gpu))
        is_cast = problem.kv_dtype == "fp8"
        kilocycles = ENGINE.fp8_token_kilocycles if is_cast else ENGINE.token_kilocycles
        time_us += waves * kilocycles * 1e3 / gpu.boost_mhz
    if engine.casts_queries and problem.dtype == "fp8":  # it reads two bytes and writes one
        time_us += rates.launch_us + 1.5 * tokens * problem.heads * problem.d * copy_us
    return time_us


def mask_conversion_us(one: KernelPass, gpu: Gpu) -> float:
    """SDPA turns a mask of booleans into one to add: two launches of one value, and a pass."""
    problem, mask = one.problem, score_input(one.problem)
    if mask is None or problem.bias or "dense_mask" not in one.kernel.conventions:
        return 0.0
    elements, rates = mask.elements(problem.domain), gpu.calibration
    addressing_us = 2 * elements * float(LOADS.address_cycles) / gpu.sms / gpu.boost_mhz
    moving_us = elements * (1 + mask.element_bytes) / rates.hbm_copy_gb_per_s / 1e3
    return 3 * rates.launch_us + max(addressing_us, moving_us)
