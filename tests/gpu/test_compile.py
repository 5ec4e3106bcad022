"""Every kernel compiles through NVRTC, which needs no GPU."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from iosim.algorithms import ALGORITHMS, build
from iosim.core.masks import BlockMask
from iosim.core.problem import Problem
from iosim.gpu import compiler, launch, sources
from iosim.hardware.datasheet import load_gpu
from iosim.prediction.planner import plan
from tests.gpu.early_start import LOADS_INPUTS, accesses_before_waiting

DETERMINISTIC = "flash3:deterministic=1"
LOAD_EARLY = ("backward_hopper", "backward_keys")


@pytest.fixture(autouse=True)
def nvrtc():
    cupy = pytest.importorskip("cupy", reason="compiling needs the nvrtc extra")
    try:
        cupy.cuda.nvrtc.getVersion()
    except RuntimeError:
        pytest.skip("compiling needs the nvrtc extra")


def builds(card, name, problem, overrides=None, splits=1):
    gpu, algorithm = load_gpu(card), ALGORITHMS[name]
    method = algorithm.backward if problem.pass_ == "backward" else algorithm.forward
    schedule = build(name, problem, gpu, method.first_choice(problem, gpu)._replace(splits=splits))
    assert sources.why_no_kernel(schedule) is None
    arch = compiler.architecture(gpu.compute_capability)
    return [(*found, arch) for found in launch.builds(schedule, overrides)]


def logs(wanted):
    distinct = list({repr(one): one for one in wanted}.values())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = list(pool.map(lambda one: compiler.compile_kernel(*one), distinct))
    assert all(result.cubin.startswith(b"\x7fELF") for result in compiled)
    for (kernel, macros, arch), result in zip(distinct, compiled, strict=True):
        if int(re.sub(r"\D", "", arch)) >= 90 and kernel != "random_normal":  # CuPy launches that
            assert unsafe_accesses(kernel, macros, result.ptx) == [], (kernel, macros)
    return [(one, result.log) for one, result in zip(distinct, compiled, strict=True)]


def unsafe_accesses(kernel, macros, ptx):
    if macros["OVERLAPS"]:
        assert b"griddepcontrol.wait" in ptx  # or it might end before the launch ahead does
        return accesses_before_waiting(ptx, "fence.acq_rel.gpu")
    early = accesses_before_waiting(ptx)
    return [line for line in early if kernel not in LOAD_EARLY or not LOADS_INPUTS.match(line)]


def large(d, **options):
    return Problem(4096, d, heads=16, **options)


def decoding(d, **options):
    return Problem(1, d, n_kv=70000, heads=32, kv_heads=8, **options)


def test_every_kernel_compiles_for_hopper_without_spills():
    wanted = builds("h100", "naive", decoding(128)) + builds(
        "h100", "naive", large(128, pass_="both")
    )
    wanted += builds("h100", "decode", decoding(128, dtype="bf16", kv_dtype="fp8"))
    wanted += builds("h100", "flash3", large(256, dtype="fp8"))
    for d in (64, 128, 256):
        wanted += builds("h100", "flash1", large(d)) + builds("h100", "decode", decoding(d))
        wanted += builds("h100", "flash2", large(d, pass_="both"))
        wanted += builds("h100", "flash3", large(d, pass_="both"))
    wanted += builds("h100", "flash3", decoding(96), splits=2)
    for d in (64, 96, 128):  # the most that a producer has to work out, with the fewest registers
        wanted += builds("h100", "flash3", large(d, kv_heads=4, pass_="backward"), splits=2)
    wanted += builds("h100", "flash3", Problem(512, 64, dtype="fp8"))
    for name in ("flash3", "decode"):
        wanted += builds("h100", name, decoding(128, page_size=16), splits=40)
    for name in ("latent", "decode"):
        wanted += builds("h100", name, decoding(576, d_v=512, latent=True, page_size=64), splits=20)
    plain = {"BF16": 0, "FP8": 0, "THREADS": 256, "MIN_BLOCKS": 1}
    wanted.append(("random_normal", plain, "sm_90a"))

    shipped = {path.stem for path in sources.KERNELS.glob("*.cu") if "calibrate" not in path.stem}
    shipped -= {name for name in shipped if name.startswith("linear_")}  # test_linear_kernels.py
    assert {kernel for kernel, _, _ in wanted} == shipped
    for one, log in logs(wanted):
        assert re.findall(r"(\d+) bytes spill stores", log) == ["0"], one
        assert "Performance Loss" not in log, one  # as when products are made to run one by one


@pytest.mark.parametrize("card", ["a100-40gb", "rtx4090", "b200"])
def test_portable_kernels_compile_for_other_cards(card):
    wanted = builds(card, "flash2", large(128, dtype="bf16", pass_="both"))
    wanted += builds(card, "naive", large(64)) + builds(card, "flash1", large(64))
    wanted += builds(card, "decode", decoding(64, kv_dtype="fp8"))
    wanted += builds(card, "decode", decoding(576, d_v=512, latent=True, page_size=16))
    assert len(logs(wanted)) >= 11


@pytest.mark.parametrize("name", ["flash2", "flash3", "decode"])
def test_mask_functions_and_changes_to_the_scores_compile(name):
    changes = {"softcap": 30, "alibi": True, "sinks": True, "d_v": 64, "page_size": 1}
    problem = Problem(256, 128, mask=lambda b, h, q, kv: (q + kv) % 3 > 0, **changes)
    assert len(logs(builds("h100", name, problem, splits=9))) == 2


@pytest.mark.parametrize(
    ("card", "name", "d"), [("h100", "flash3", 128), ("h100", "flash3", 256), ("a10", "flash2", 64)]
)
def test_ranges_and_a_soft_cap_compile_in_both_passes(card, name, d):
    wanted = builds(card, name, large(d, pass_="both", softcap=30), {"RANGES": 1})
    for one, log in logs(wanted):
        assert "Performance Loss" not in log, one


@pytest.mark.parametrize("name", ["flash2", "flash3"])
def test_a_kernel_that_does_not_wait_for_the_one_ahead_is_noticed(name):
    ptx = compiler.compile_kernel(*builds("h100", name, large(64))[0]).ptx
    assert accesses_before_waiting(ptx.replace(b"griddepcontrol.wait;", b""))


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(("name", "d"), [("flash3", 64), ("flash3", 256), (DETERMINISTIC, 128)])
def test_what_is_touched_early_is_not_written_by_the_launch_ahead(name, d, splits):
    problem, gpu = large(d, pass_="backward"), load_gpu("h100")
    tiles = plan(problem, gpu, name).tiles._replace(splits=splits)
    early = 0
    for ahead, own in pairwise(plan(problem, gpu, name, tiles).launches):
        written = {move.tensor for move in ahead.moves if move.kind != "load"}
        if own.kernel in LOAD_EARLY:
            by_tma = {m.tensor for m in own.moves if m.kind == "load" and m.tensor.columns == "d"}
            assert not ahead.overlaps
            assert not by_tma & written
        if own.overlaps:
            assert not {move.tensor for move in own.moves} & written
            assert not {move.tensor for move in own.epilogue} & {m.tensor for m in ahead.moves}
        early += own.kernel in LOAD_EARLY or own.overlaps
    assert early == 1 + (d > 64)


def test_tallying_and_ablated_builds_compile():
    problem = Problem(256, 64, heads=200, block_mask=BlockMask([[1, 0], [1, 1]]))
    wanted = builds("h100", "flash3", problem, {"TALLY": 1})
    wanted += builds(
        "h100", "flash2", problem, {f"WITHOUT_{name}": 1 for name in sources.ABLATIONS}
    )
    assert len(logs(wanted)) == 2
