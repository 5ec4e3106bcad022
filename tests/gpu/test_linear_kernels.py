"""The kernels of linear attention. This file is also the program that compute-sanitizer watches."""

import re

import numpy as np
import pytest

import iosim
from iosim.algorithms import build
from iosim.algorithms.linear.recurrence import RULES
from iosim.core.launch import Tiles
from iosim.core.problem import Problem
from iosim.errors import CheckError, InputError
from iosim.gpu import compiler, launch, measure, sources
from iosim.gpu.arrays import NUMPY_TYPES
from iosim.gpu.cards import choose_gpu
from iosim.gpu.linear import workspace
from iosim.gpu.tally import tally
from iosim.hardware.datasheet import load_gpu
from iosim.perf.traffic import tensor_traffic
from iosim.sim.recurrence import Sequence, drawn, recurrence
from tests.gpu.early_start import accesses_before_waiting

USUAL = {"d": 128, "heads": 4, "kv_heads": 2, "dtype": "bf16", "linear": "gated-delta"}
RAGGED = {"n": 197, "n_kv": 300, "batch": 2}
VARIED = {"lengths": (1, 300, 128)}
NARROW = {"d": 40, "d_v": 72, "dtype": "fp16"}
CHUNKS, STEPS = (64, 64, 1), (32, 1, 1)
# The last item, if there is one, is a card whose instructions are used in place of the present's.
CASES = [
    ("tiled", RAGGED, CHUNKS),
    ("tiled", VARIED, (64, 64, 3)),
    ("tiled", {"n": 1, "batch": 3}, STEPS),
    ("naive", VARIED, CHUNKS),
    ("tiled", RAGGED | NARROW, (64, 64, 2)),
    ("tiled", RAGGED | {"linear": "mamba2", "d": 128, "d_v": 64}, (64, 64, 2)),
    ("tiled", VARIED | {"linear": "plain", "d": 64}, CHUNKS),
    ("naive", RAGGED | NARROW | {"linear": "mamba2"}, CHUNKS),
    ("tiled", {"lengths": (3, 1), "linear": "mamba2"} | NARROW, STEPS),
    ("tiled", {"n": 1, "linear": "plain", "d": 256}, STEPS),
    ("tiled", {"n": 1, "batch": 3}, (16, 1, 1)),
    ("tiled", {"lengths": (3, 1)} | NARROW, (16, 1, 1)),
    ("tiled", RAGGED, (64, 64, 2), "a100-80gb"),
    ("naive", VARIED | NARROW, CHUNKS, "rtx4090"),
]
ROUNDING = {"bf16": 6e-3, "fp16": 8e-4}  # three or four roundings to that format


def laid_out(algorithm, shape, tiles, card=None):
    problem = Problem(**USUAL | shape)
    gpu = load_gpu(card) if card else choose_gpu()
    return build(algorithm, problem, gpu, Tiles(*tiles)).for_arrays_of(problem)


@pytest.mark.parametrize("card", ["h100", "rtx4090"])
def test_every_kernel_compiles_with_its_products_side_by_side(card):
    pytest.importorskip("cupy", reason="compiling needs the nvrtc extra")
    schedules = [laid_out(*case[:3], card) for case in CASES[1:4]]
    assert not any(map(sources.why_no_kernel, schedules))
    builds = {repr(one): one for schedule in schedules for one in launch.builds(schedule)}.values()
    assert {name for name, _ in builds} == {p.stem for p in sources.KERNELS.glob("linear_*.cu")}
    for one in builds if card == "h100" else list(builds)[3:5]:
        arch = compiler.architecture(load_gpu(card).compute_capability)
        _, ptx, log = compiler.compile_kernel(*one, arch)
        assert int(re.findall(r"(\d+) bytes spill stores", log)[0]) <= 32, one
        assert not re.search("Performance Loss|wait is injected", log), one
        assert card != "h100" or accesses_before_waiting(ptx) == [], one


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_kernel_gives_the_recurrence_and_moves_what_its_schedule_says(case):
    schedule = laid_out(*case)
    problem, (arrays,) = schedule.problem, workspace.random_workspaces(schedule)
    heads = list(np.ndindex(problem.batch, problem.heads))
    call = measure.harness_of(schedule).launcher(schedule).bind(arrays)
    errors = workspace.errors(schedule, call, arrays, heads, slice(None))
    assert np.max(errors) < ROUNDING[problem.dtype]
    closed_form = tensor_traffic(schedule.launches)
    assert tally(schedule) == {name: moved[1:] for name, moved in closed_form.items()}


@pytest.mark.gpu
def test_a_wrong_output_is_not_timed():
    with pytest.raises(CheckError, match="away from the float64 reference"):
        measure.measure(laid_out(*CASES[0]), {"READS_STATE": 0})


def rounded(given, dtype="bf16"):
    q, k, v = (x.astype(NUMPY_TYPES[dtype]).astype(np.float64) for x in given[:3])
    return given._replace(q=q, k=k, v=v)


def on_card(array, dtype="bf16"):
    import cupy

    number = np.dtype(NUMPY_TYPES[dtype])
    return cupy.asarray(np.ascontiguousarray(array).astype(number).view(np.uint16)).view(number)


def error(found, right):
    found = found.get() if found.itemsize == 4 else found.view("uint16").get().view(found.dtype)
    return np.linalg.norm(found.astype(np.float64) - right) / np.linalg.norm(right)


def run(given, **more):
    import cupy

    gates = {"g": given.g, "beta": given.beta}
    gates = {
        n: cupy.asarray(x[..., 0].astype("float32")) for n, x in gates.items() if x is not None
    }
    state = None if given.state is None else cupy.asarray(given.state.astype("float32"))
    return iosim.linear_attention(*map(on_card, given[:3]), **gates, state=state, **more)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["plain", "mamba2", "gated-delta"])
def test_a_prefill_hands_its_state_to_a_decode_step(rule):
    given = rounded(drawn(RULES[rule], 4, 2, 101, 128, 128, np.random.default_rng(0)))
    out, last = recurrence(given._replace(state=None), scale=0.5)
    prompt, token = (
        Sequence(*(None if x is None else x[:, part] for x in given[:5]))
        for part in (slice(100), slice(100, None))
    )
    first_out, state = run(prompt, scale=0.5)
    step_out, state = run(token._replace(state=state.get()), scale=0.5)
    assert error(first_out, out[:, :100]) < ROUNDING["bf16"]
    assert error(step_out, out[:, 100:]) < ROUNDING["bf16"]
    assert error(state, last) < ROUNDING["bf16"]


@pytest.mark.gpu
def test_packed_sequences_each_have_their_own_state():
    import cupy

    rng, lengths = np.random.default_rng(1), (70, 5, 130)
    given = [rounded(drawn(RULES["gated-delta"], 4, 2, n, 128, 128, rng)) for n in lengths]
    q, k, v, g, beta = (
        np.concatenate(x, 1).swapaxes(0, 1) for x in list(zip(*given, strict=True))[:5]
    )
    state = cupy.asarray(first := np.stack([one.state for one in given]).astype("float32"))
    gates = {"g": cupy.asarray(g[..., 0].copy()), "beta": cupy.asarray(beta[..., 0].copy())}
    qkv = [on_card(x) for x in (q, k, v)]
    out, last = iosim.linear_attention(*qkv, **gates, state=state, lengths=lengths)
    outs, states = zip(*map(recurrence, given), strict=True)
    assert error(out, np.concatenate(outs, 1).swapaxes(0, 1)) < ROUNDING["bf16"]
    assert error(last, np.stack(states)) < ROUNDING["bf16"]
    assert (state.get() == first).all()
    for wrong in ({"lengths": (70, 75, 205)}, {"state": state[0]}, {"g": qkv[2]}):
        with pytest.raises(InputError, match=f"`{next(iter(wrong))}`"):
            iosim.linear_attention(*qkv, **{"lengths": lengths, **wrong})


HARD = {
    "strong decay": lambda x: x._replace(g=np.where(x.beta < 0.02, -np.inf, -50 * x.beta)),
    "no decay": lambda x: x._replace(g=0 * x.g),
    "a state that lasts": lambda x: x._replace(g=0 * x.g, beta=x.beta / 1000),
    "four keys": lambda x: x._replace(g=0 * x.g, k=x.k[:, (4 * x.beta[0, :, 0]).astype(int)]),
}
LONG = 32768


@pytest.mark.gpu
@pytest.mark.parametrize("name", HARD)
def test_the_error_stays_that_of_rounding_over_a_long_sequence(name):
    given = rounded(drawn(RULES["gated-delta"], 1, 1, LONG, 128, 16, np.random.default_rng(2)))
    given = HARD[name](given)
    errors = list(map(error, run(given), recurrence(given)))
    print(f"{name}: O {errors[0]:.2e}, state {errors[1]:.2e}")
    assert np.max(errors) < ROUNDING["bf16"] * (2 if name == "four keys" else 1)


@pytest.mark.gpu
def test_sanitizer_is_clean(sanitized):
    assert "ran every case" in sanitized(__file__, "--kernel-name", "kns=linear_")


def run_cases():
    import cupy

    cupy.cuda.set_allocator(None)  # a pool would hide an access just past an array's end
    schedules = [laid_out(*case) for case in CASES]
    measure.precompile(schedules)
    for schedule in schedules:
        call = measure.prepare(schedule)
        call()
        cupy.cuda.runtime.deviceSynchronize()
    print("ran every case")


if __name__ == "__main__":
    run_cases()
