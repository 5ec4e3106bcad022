"""The approximations' schedules, against executed counts, the patterns and counts by hand."""

from dataclasses import replace

import numpy as np
import pytest

from iosim.core.problem import Problem
from iosim.hardware.datasheet import load_gpu
from iosim.numerics.approx import LENGTHS, faster_from
from iosim.numerics.approximations import APPROXIMATIONS, Settings, reformer, sparse
from iosim.perf.plan import Plan, estimate
from iosim.prediction.cost import cost
from iosim.prediction.planner import plan
from iosim.sim.counter import count
from iosim.sim.executor import execute
from iosim.sim.fast_memory import FastMemory

H100 = load_gpu("h100")


def costs(name, problem, gpu=H100, **sizes):
    steps = APPROXIMATIONS[name].steps(problem, gpu, Settings(**sizes))
    return [estimate(step, gpu) for step in steps]


def pairs(pattern):
    return sum(int(group.seen.sum()) for group in pattern)


@pytest.mark.parametrize("gpu", ["h100", "t4"])
@pytest.mark.parametrize(
    "problem",
    [
        Problem(1000, 64, heads=4, kv_heads=2),
        Problem(777, 80, batch=2, causal=True, dtype="bf16"),
        Problem(130, 128, causal=True, dtype="fp8"),
        Problem(1, 1, dtype="fp32"),
    ],
)
def test_closed_forms_equal_the_simulators_count(problem, gpu):
    if (problem.dtype, gpu) == ("bf16", "t4"):  # which has none
        problem = replace(problem, dtype="fp16", kv_dtype="fp16")
    for name, method in APPROXIMATIONS.items():
        for step in [] if method.why_invalid(problem) else costs(name, problem, load_gpu(gpu)):
            counted = [0, 0]
            for launch in (one.traffic.launch for one in step.launches):
                fast = FastMemory(None)
                count([launch], fast)
                for tensor in {move.tensor for move in launch.moves}:
                    counted[0] += fast.loaded_elements[tensor.name] * tensor.element_bytes
                    counted[1] += fast.stored_elements[tensor.name] * tensor.element_bytes
            assert counted == [step.l2_read_bytes, step.l2_write_bytes], name


def test_linformers_projection_computes_the_product():
    product = costs("linformer", Problem(2000, 8, heads=2), rank=16)[0].launches[0].traffic.launch
    rng = np.random.default_rng(0)
    e, kv = rng.standard_normal((1, 16, 2000)), rng.standard_normal((1, 2000, 2 * 2 * 8))
    slow = execute(
        [product], Problem(16, 32, n_kv=2000), {"E": [e], "K and V": [kv]}, FastMemory(None)
    )
    splits = product.splits
    first_keys = 32 // splits * 64  # the simulator returns the first split's part
    assert splits > 1
    np.testing.assert_allclose(
        slow["partial sums"][0], e[:, :, :first_keys] @ kv[:, :first_keys], atol=1e-9
    )


@pytest.mark.parametrize(("name", "size"), [("linformer", "rank"), ("performer", "features")])
def test_low_rank_methods_do_four_products_of_n_by_k_by_d(name, size):
    steps = costs(name, Problem(8192, 128, batch=2, heads=4), **{size: 256})
    assert sum(step.useful_flops for step in steps) == 4 * 2 * 8192 * 256 * 128 * 8
    assert all(step.executed_flops < 1.01 * step.useful_flops for step in steps)  # a ragged tile


def test_the_strided_schedule_covers_exactly_the_patterns_pairs():
    steps = costs("strided", Problem(2048, 64, causal=True))
    assert sum(s.useful_flops for s in steps) == 4 * 64 * pairs(
        sparse.strided_pattern(2048, True, 128)
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["strided", "fixed", "reformer"])
def test_a_schedule_covers_about_the_pairs_that_numpy_computes(name, causal):
    n, rng = 8192, np.random.default_rng(0)
    steps = costs(name, Problem(n, 64, causal=causal), rounds=1)
    if name == "reformer":  # whose causal mask is applied after the products
        x, steps = rng.standard_normal((n, 64)), steps[2:]
        pattern = reformer.pattern(x, x, False, Settings(rounds=1), rng)
    elif name == "fixed":
        pattern = sparse.fixed_pattern(n, causal, 128, 32)
    else:
        pattern = sparse.strided_pattern(n, causal, 128)
    needed = 4 * 64 * pairs(pattern)
    assert sum(step.useful_flops for step in steps) == pytest.approx(needed, rel=0.02)
    assert sum(step.executed_flops for step in steps) >= needed


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_no_method_skips_reading_its_inputs(name, causal):
    problem = Problem(16384, 64, batch=4, heads=8, causal=causal and name != "linformer")
    assert sum(s.hbm_read_bytes for s in costs(name, problem)) >= 3 * 32 * 16384 * 64 * 2


@pytest.mark.parametrize(
    ("name", "causal", "growth"),
    [("linformer", False, 4), ("performer", False, 4), ("performer", True, 4)]
    + [("fixed", True, 16)],
)
def test_work_grows_linearly_but_for_a_fixed_stride(name, causal, growth):
    short, long = (
        sum(s.executed_flops for s in costs(name, Problem(n, 64, heads=8, causal=causal)))
        for n in (2**16, 2**18)
    )
    assert long / short == pytest.approx(growth, rel=0.2)


def test_reformers_hash_is_not_quadratic():
    n = 2**20  # one rotation into 2n / 64 buckets would be 16,384 columns wide, and not 3 x 16
    hashing = costs("reformer", Problem(n, 64), rounds=4)[0]
    assert hashing.executed_flops == 2 * (2 * n) * 64 * (4 * 3 * 16)


def test_a_head_too_wide_for_the_card_and_a_huge_chunk_are_still_predicted():
    problem = Problem(2**20, 1024, batch=64, dtype="fp32")
    for name in ("linformer", "reformer"):
        assert all(s.predicted_us > 0 for s in costs(name, problem, load_gpu("t4"), chunk=1024))


def test_a_method_is_faster_from_its_crossover_and_not_just_before():
    method, settings = APPROXIMATIONS["performer"], Settings()
    n = faster_from(method, Problem(4096, 64, heads=8), H100, settings)
    before, at = (Problem(length, 64, heads=8) for length in (LENGTHS[LENGTHS.index(n) - 1], n))
    assert (
        estimate(Plan("", method.steps(before, H100, settings)), H100).predicted_us
        >= cost(plan(before, H100)).predicted_us
    )
    assert (
        estimate(Plan("", method.steps(at, H100, settings)), H100).predicted_us
        < cost(plan(at, H100)).predicted_us
    )


def test_a_method_that_does_more_work_than_exact_attention_is_never_faster():
    settings = Settings(stride=128, summary=128)
    assert faster_from(APPROXIMATIONS["fixed"], Problem(4096, 64, heads=8), H100, settings) is None
