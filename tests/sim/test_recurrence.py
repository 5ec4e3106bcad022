"""Linear attention: the reference, and the simulator against it and against the closed forms."""

import random

import numpy as np
import pytest

import iosim
from iosim import Problem
from iosim.algorithms.linear.recurrence import RULES
from iosim.errors import InputError
from iosim.sim.recurrence import drawn, recurrence


@pytest.mark.parametrize("rule", RULES)
def test_the_reference_equals_products_of_whole_transition_matrices(rule):
    given = drawn(RULES[rule], 1, 1, 9, 5, 3, np.random.default_rng(0))
    out, last = recurrence(given, scale=1)
    state = given.state[0]
    for t, (q, k, v) in enumerate(zip(given.q[0], given.k[0], given.v[0], strict=True)):
        decay = np.eye(5) * (1 if given.g is None else np.exp(given.g[0, t]))
        beta = 1 if given.beta is None else given.beta[0, t, 0]
        erase = np.eye(5) - (0 if given.beta is None else beta * np.outer(k, k))
        state = erase @ decay @ state + beta * np.outer(k, v)
        np.testing.assert_allclose(out[0, t], state.T @ q, atol=1e-13)
    np.testing.assert_allclose(last[0], state, atol=1e-13)


def test_the_plain_rule_is_causal_attention_without_its_softmax():
    q, k, v = np.random.default_rng(1).normal(size=(3, 70, 16))
    result = iosim.simulate(Problem(70, 16, linear="plain"), "h100", q=q, k=k, v=v)
    np.testing.assert_allclose(result.output[0, 0], np.tril(q @ k.T) @ v / 4, atol=1e-10)
    np.testing.assert_allclose(result.state[0, 0], k.T @ v, atol=1e-10)


def test_the_delta_rule_overwrites_what_a_key_held():
    keys, v = np.eye(8)[[0, 1, 0]], np.arange(24.0).reshape(3, 8)
    gates = {"g": np.zeros((3, 1)), "beta": np.ones((3, 1))}
    problem = Problem(3, 8, linear="gated-delta")
    state = iosim.simulate(problem, "h100", "naive", k=keys, v=v, **gates).state[0, 0]
    np.testing.assert_allclose(state[:2], v[[2, 1]], atol=1e-12)


def random_case(seed):
    rng = random.Random(seed)
    kv_heads, n = rng.randint(1, 2), rng.choice([1, 2, 7, 16, 45])
    shape = {"n": n, "n_kv": n + rng.choice([0, 9]), "batch": rng.randint(1, 2)}
    if seed % 3 == 0:
        shape = {"lengths": [rng.randint(1, 40) for _ in range(rng.randint(1, 3))]}
    sizes = {"d": rng.choice([4, 10]), "d_v": rng.choice([4, 7, 12]), "kv_heads": kv_heads}
    problem = Problem(
        **shape, **sizes, heads=kv_heads * rng.randint(1, 2), linear=rng.choice(list(RULES))
    )
    algorithm, chunk = rng.choice(["naive", "tiled", "tiled"]), rng.choice([1, 3, 8, 64])
    splits = rng.choice([1, 2, 5]) if algorithm == "tiled" and chunk > 1 else 1
    return problem, algorithm, (rng.choice([3, 4, 16]), chunk, splits)


@pytest.mark.parametrize("seed", range(120))
def test_any_tiling_gives_the_recurrence_and_the_closed_forms(seed):
    problem, algorithm, tiles = random_case(seed)
    result = iosim.simulate(problem, "h100", algorithm, tiles=tiles, seed=seed)
    assert result.failure is None
    assert result.max_error < 1e-11
    counted = iosim.simulate(problem, "h100", algorithm, tiles=tiles, count_only=True)
    assert (counted.tensors, counted.peak_elements) == (result.tensors, result.peak_elements)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("algorithm", ["naive", "tiled", "fla", "fla-sglang"])
@pytest.mark.parametrize("shape", [{"n": 150, "batch": 2}, {"lengths": [70, 1, 200]}, {"n": 1}])
@pytest.mark.parametrize("heads", [{"d_v": 96, "kv_heads": 2}, {"d_v": 48}])
def test_both_passes_are_counted_as_the_closed_forms_say(rule, algorithm, shape, heads):
    problem = Problem(**shape, **heads, d=64, heads=4, linear=rule, pass_="both")
    result = iosim.simulate(problem, "h100", algorithm)
    assert result.tensors == result.closed_form
    assert result.max_error is None


@pytest.mark.parametrize("rule", ["mamba2", "gated-delta", "kda"])
def test_a_decay_that_wipes_the_state_overflows_nothing(rule):
    g = -np.random.default_rng(0).exponential(300, (200, 8 if rule == "kda" else 1))
    assert iosim.simulate(Problem(200, 8, linear=rule), "h100", g=g).failure is None


def test_a_small_fast_memory_gets_smaller_tiles():
    result = iosim.simulate(Problem(100, 32, linear="gated-delta"), "h100", "naive", m=2000)
    assert result.failure is None
    assert result.peak_elements <= 2000


@pytest.mark.parametrize(
    ("rule", "arrays"),
    [("plain", "g"), ("mamba2", "beta"), ("kda", "state"), ("kda", "bias"), (None, "g")],
)
def test_an_array_that_the_call_does_not_have_is_refused(rule, arrays):
    with pytest.raises(InputError, match=f"`{arrays}`"):
        iosim.simulate(Problem(4, 4, linear=rule), "h100", **{arrays: np.zeros((4, 1))})
