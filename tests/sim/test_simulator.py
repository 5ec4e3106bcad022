"""The simulator and the closed forms know nothing of each other, so each checks the other."""

import random

import numpy as np
import pytest

from iosim.algorithms import ALGORITHMS, build, naive
from iosim.core.fields import PASSES
from iosim.core.launch import Tiles
from iosim.core.masks import BlockMask, ceil_div
from iosim.core.problem import Problem
from iosim.errors import InputError
from iosim.hardware.datasheet import load_gpu
from iosim.perf.traffic import launch_traffic, sent_elements, tensor_traffic
from iosim.sim import inputs
from iosim.sim.counter import count
from iosim.sim.executor import execute
from iosim.sim.fast_memory import CapacityError, FastMemory
from iosim.sim.replay import replay
from iosim.studies.simulate import simulate

OWN = [n for n, k in ALGORITHMS.items() if k.forward and k.runnable and k.family == "exact"]
H100 = load_gpu("h100")
MASKS = ("none", "causal", "window", "blocks", "lengths", "function")


def draw(rng, mask, pass_, longest=24):
    """A small ragged problem, and tiles for it."""
    kv_heads = rng.randint(1, 2)
    shape = {"heads": kv_heads * rng.choice((1, 1, 3)), "kv_heads": kv_heads, "pass_": pass_}
    shape |= rng.choice(({}, {}, {"dtype": "fp8"}, {"dtype": "fp32"}, {"kv_dtype": "fp8"}))
    n, n_kv = rng.randint(1, longest), rng.randint(1, longest)
    if mask == "function":
        shape["mask"] = rng.choice(FUNCTIONS)
        mask = rng.choice(MASKS[:5])
    if mask == "lengths":
        shape |= {"lengths": (n, 1, rng.randint(1, longest)), "kv_lengths": (n_kv, longest, 2)}
    else:
        shape |= {"n": n, "n_kv": n_kv, "batch": rng.randint(1, 2)}
    if mask == "blocks":
        size = rng.randint(1, longest // 3)
        rows, columns = range(ceil_div(n, size)), range(ceil_div(n_kv, size))
        shape["block_mask"] = BlockMask([[rng.random() < 0.5 for _ in columns] for _ in rows], size)
    band = rng.choice(MASKS[:3]) if mask in ("blocks", "lengths") else mask
    shape |= {
        "causal": band == "causal",
        "window": rng.randint(1, longest) * (band == "window") or None,
    }
    tiles = Tiles(rng.randint(2, 13), rng.randint(2, 13), rng.choice((1, 1, 2, 5, 6, 9)))
    d = rng.choice((1, 5, 16, 70, 130))
    return Problem(d=d, **shape, **forms(rng, d)), tiles


def forms(rng, d):
    widths = ({}, {}, {"d_v": rng.choice((1, 9, 140))}, {"d_v": rng.randint(1, d), "latent": True})
    values = {"page_size": rng.choice((1, 3, 4, 50)), "softcap": 1.5, "dropout": 0.25}
    values |= dict.fromkeys(("top_left", "dense_mask", "alibi", "bias", "sinks"), True)
    return rng.choice(widths) | {name: v for name, v in values.items() if rng.random() < 0.25}


FUNCTIONS = (
    lambda b, h, q, kv: (q + kv) % 7 < 2,
    lambda b, h, q, kv: abs(q - kv) < 1 + 3 * h,
    lambda b, h, q, kv: (kv < 2 + 9 * b) & (q > h),
    lambda b, h, q, kv: q // 6 == kv // (5 + b),
    lambda b, h, q, kv: (q >= kv) & (q - kv < 5),
)


def closed_form(launches, problem):
    return {name: t[1:] for name, t in tensor_traffic(launches).items() if any(t[1:])}


def counted(fast):
    loaded, stored = fast.loaded_elements, fast.stored_elements
    return {name: (loaded[name], stored[name]) for name in loaded + stored}


def run(schedule, launches=None):
    """The fast memory after a run, and the largest error of any output."""
    problem, fast = schedule.problem, FastMemory(None)
    operands = inputs.operands(problem, {}, seed=0)
    changes = inputs.changes(problem, {}, seed=0)
    right = operands | inputs.expected(problem, operands, ["P", "S"], changes)
    given = {
        t.name: right[t.name] for t in schedule.tensors if t.role == "input" and t.name in right
    }
    found = execute(launches or schedule.launches, problem, given, fast, changes=changes)
    outputs = [t.name for t in schedule.tensors if t.role == "output"]
    assert len(outputs) == {"forward": 1, "backward": 3, "both": 4}[problem.pass_]
    pairs = [pair for name in outputs for pair in zip(found[name], right[name], strict=True)]
    return fast, np.max([np.abs(a - b).max() for a, b in pairs])


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("algorithm", OWN)
def test_a_run_equals_the_closed_forms_and_the_reference(algorithm, pass_, mask):
    rng = random.Random(f"{algorithm} {pass_} {mask}")
    for _ in range(4):
        problem, tiles = draw(rng, mask, pass_)
        schedule = build(algorithm, problem, H100, tiles, tiles)
        fast, error = run(schedule)
        assert error < 1e-11, (problem, tiles)
        assert counted(fast) == closed_form(schedule.launches, schedule.problem), (problem, tiles)
        count(schedule.launches, quick := FastMemory(None))
        assert (counted(quick), quick.peak_elements) == (counted(fast), fast.peak_elements)
        assert fast.sent_elements == quick.sent_elements == sent_elements(schedule.launches)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("algorithm", OWN)
def test_counts_of_larger_problems_and_of_the_textbook_schedules(algorithm, mask):
    rng = random.Random(f"{algorithm} {mask}")
    for _ in range(5):
        problem, tiles = draw(rng, mask, "both", longest=120)
        schedule = build(algorithm, problem, H100, tiles, tiles)
        for launch in schedule.launches + schedule.textbook:
            count([launch], fast := FastMemory(None))
            assert counted(fast) == closed_form([launch], problem), (problem, launch)
            tasks, totals = list(launch.work_tiles()), launch_traffic(launch)
            turns = launch.heads_per_split if launch.outer == "key" else 1
            assert totals.work_tiles == len(tasks)
            assert totals.iterations == turns * sum(len(task.iterations) for task in tasks)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("algorithm", OWN)
def test_the_cache_replay_makes_the_same_transfers(algorithm, mask):
    rng = random.Random(f"replay {algorithm} {mask}")
    for _ in range(5):
        problem, tiles = draw(rng, mask, "both", longest=60)
        schedule = build(algorithm, problem, H100, tiles, tiles)
        replayed = replay(schedule)
        for name, tensor in tensor_traffic(schedule.launches).items():
            if name == "page table" and problem.dtype == "fp8":
                continue  # the replay joins the tiles in which V is transposed
            moved = replayed[name].l2_read_bytes, replayed[name].l2_write_bytes
            assert moved == (tensor.loaded_bytes, tensor.stored_bytes), (problem, tiles, name)


@pytest.mark.parametrize(
    "profile", ["torch-cudnn", "torch-flash", "torch-efficient", "torch-eager"]
)
@pytest.mark.parametrize("d", [128, 200])
def test_profiles_are_counted_too(profile, d):
    problem = Problem(333, d, heads=4, kv_heads=2, pass_="both")
    result = simulate(problem, H100, profile, cache=True)
    assert (result.failure, result.max_error) == (None, None)
    loaded_bytes = sum(launch_traffic(s).loaded_bytes for s in result.schedule.launches)
    assert result.cache.l2_read_bytes == loaded_bytes


@pytest.mark.parametrize("algorithm", ["flash2", "flash3", "decode"])
def test_a_cluster_joins_its_splits_with_no_partial_results_in_memory(algorithm):
    """Each of 2 x 50 rows gets three parts, of 16 outputs and a log-sum-exp, from other SMs."""
    problem, tiles = Problem(50, 16, heads=2), (8, 4, 4)
    joined, apart = (
        simulate(problem, card, algorithm, tiles=tiles) for card in ("h100", "a100-80gb")
    )
    assert joined.failure is None and apart.failure is None
    assert (joined.sent_elements, apart.sent_elements) == (2 * 50 * 3 * 17, 0)
    assert list(joined.tensors) == ["Q", "K", "V", "O"] and joined.stored_elements == 2 * 50 * 16
    assert apart.stored_elements == joined.stored_elements + 2 * 50 * 4 * 17


def test_rows_too_long_to_hold_take_two_softmax_passes(monkeypatch):
    monkeypatch.setattr(naive, "LONGEST_HELD_ROW", 4)
    problem = Problem(9, 4, n_kv=5000, window=4500)
    schedule = build("naive", problem, H100, Tiles(8, 512))
    assert "row_statistics" in [launch.compute for launch in schedule.launches]
    fast, error = run(schedule)
    assert error < 1e-12
    assert fast.loaded_elements["S"] == 2 * 9 * 5000


def test_a_schedule_that_reads_before_it_writes_is_found_out():
    schedule = build("flash1", Problem(8, 4), H100, Tiles(4, 4))
    with np.errstate(invalid="ignore"):
        assert np.isnan(run(schedule, launches=schedule.launches[1:])[1])


def test_unknown_arithmetic_is_named():
    schedule = build("flash2", Problem(8, 4), H100, Tiles(4, 4))
    with pytest.raises(InputError, match="'mystery'"):
        run(schedule, launches=[schedule.launches[0]._replace(compute="mystery")])


@pytest.mark.parametrize("count_only", [False, True])
def test_fast_memory_holds_exactly_its_capacity(count_only):
    # Q and O, K and V, a tile of scores, and each row's maximum and sum.
    needed = 2 * 8 * 16 + 2 * 4 * 16 + 8 * 4 + 2 * 8
    options = {"gpu": H100, "algorithm": "flash2", "tiles": (8, 4), "count_only": count_only}
    assert simulate(Problem(40, 16), m=needed, **options).peak_elements == needed
    with pytest.raises(CapacityError, match=f"take {needed} elements"):
        simulate(Problem(40, 16), m=needed - 1, **options)


@pytest.mark.parametrize("algorithm", OWN)
def test_scores_that_overflow_a_careless_softmax(algorithm):
    q, k = 300 * np.random.default_rng(0).standard_normal((2, 20, 8))
    result = simulate(Problem(20, 8, causal=True), H100, algorithm, tiles=(4, 4), q=q, k=k)
    assert result.max_error < 1e-9


@pytest.mark.parametrize("algorithm", OWN)
def test_rows_without_a_visible_key_give_zeros(algorithm):
    result = simulate(Problem(5, 4, n_kv=2, causal=True, pass_="both"), H100, algorithm)
    for array in (result.output, result.gradients["dQ"]):
        assert not array[0, 0, :3].any()
        assert array[0, 0, 4].all()
