import math
import random
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iosim.algorithms import ALGORITHMS, canonical
from iosim.core.fields import PASSES
from iosim.core.launch import Tiles
from iosim.core.masks import BlockMask
from iosim.core.problem import Problem
from iosim.errors import InputError
from iosim.gpu.sources import why_no_kernel, with_a_kernel
from iosim.hardware.datasheet import all_gpus, load_gpu
from iosim.perf.roofline import largest
from iosim.prediction.cost import cost
from iosim.prediction.planner import plan
from iosim.prediction.time_formulas import explain_time
from iosim.studies.tune import tune

H100 = load_gpu("h100")
LENGTHS = st.sampled_from((1, 2, 63, 65, 1000, 4097, 2**20, 2**30))


@settings(max_examples=400)
@given(
    shape=st.fixed_dictionaries(
        {
            "n": LENGTHS,
            "n_kv": LENGTHS,
            "d": st.sampled_from((1, 40, 64, 128, 192, 256, 576, 4096)),
            "batch": st.sampled_from((1, 3, 4096)),
            "causal": st.booleans(),
            "window": st.sampled_from((None, None, 1, 300)),
            "dtype": st.sampled_from(("fp16", "bf16", "fp32", "fp8")),
            "pass_": st.sampled_from(("forward", "backward", "both")),
        }
    ),
    heads=st.sampled_from(((1, 1), (6, 2), (257, 1))),
    gpu=st.sampled_from(all_gpus()),
    name=st.sampled_from(
        [n for n, k in ALGORITHMS.items() if k.family == "exact" and n not in ("flash3", "latent")]
    ),
)
def test_every_shape_gets_a_time_that_the_hardware_allows(shape, heads, gpu, name):
    problem = Problem(**shape, heads=heads[0], kv_heads=heads[1])
    if problem.dtype == "bf16" and gpu.name.startswith(("t4", "v100")):
        with pytest.raises(InputError, match="has no bf16"):
            plan(problem, gpu, name)
        return
    if not (ALGORITHMS[name].backward or ALGORITHMS[name].choices) and problem.pass_ != "forward":
        with pytest.raises(InputError, match=r"no backward pass|shared memory"):
            plan(problem, gpu, name)
        return
    try:
        c = cost(plan(problem, gpu, name))
    except InputError as error:  # FlexAttention's default tiles do not fit everywhere
        assert name == "torch-flex" and "shared memory" in str(error)
        return
    assert math.isfinite(c.predicted_us)
    assert c.executed_flops >= c.flops
    # Hopper's boost clock is 8% above the one that its datasheet assumes.
    assert c.predicted_us > c.flops / gpu.peak_tflops(c.schedule.problem.dtype) / 1e6 / 1.1
    assert c.predicted_us > 0.9 * c.hbm_bytes / gpu.hbm_gb_per_s / 1e3
    assert max(map(len, explain_time(c).splitlines())) <= 80


@pytest.mark.parametrize(
    ("gpu", "shape", "member"),
    [
        ("h100", {"n": 4096, "heads": 32}, "flash3"),
        ("a100-80gb", {"n": 4096, "heads": 32}, "flash2"),
        ("h100", {"n": 4096, "heads": 32, "dtype": "fp32"}, "flash2"),
        # Recorded at 179 us, against flash3's 186.
        ("h100", {"n": 1, "n_kv": 6905, "batch": 75, "heads": 16, "kv_heads": 2}, "decode"),
        ("h100", {"n": 4096, "heads": 32, "pass_": "both"}, "flash3"),
        ("h100", {"n": 4096, "heads": 32, "pass_": "both", "d": 256}, "flash3"),
        ("h100", {"n": 4096, "heads": 32, "pass_": "both", "dtype": "fp8"}, "flash3+flash2"),
    ],
)
def test_tiled_is_the_fastest_member_that_the_card_runs(gpu, shape, member):
    problem, gpu = Problem(**{"d": 128, **shape}), load_gpu(gpu)
    schedule = plan(problem, gpu)
    assert schedule.algorithm == member
    assert plan(problem, gpu, member, schedule.tiles) == schedule


def test_keys_are_split_only_when_blocks_are_too_few():
    assert plan(Problem(128, 128, n_kv=65536), H100).tiles.splits > 8
    assert plan(Problem(4096, 128, batch=4, heads=16), H100).tiles.splits == 1


def random_problem(rng):
    def size(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    n_kv, kv_heads, pass_ = size(128, 32768), size(1, 16), rng.choice(["forward"] * 6 + [*PASSES])
    n = rng.choice((n_kv, n_kv, n_kv, size(65, n_kv), size(2, 64), 1, 1))
    return Problem(
        n if pass_ == "forward" else n_kv,
        rng.choice((64, 128, 128, 256)),
        n_kv=n_kv,
        batch=size(1, 8 if n > 64 else 64),
        heads=kv_heads * rng.choice((1, 1, 4, 8)),
        kv_heads=kv_heads,
        causal=rng.random() < 0.5,
        window=rng.choice([None] * 9 + [size(64, n_kv)]),
        pass_=pass_,
    )


@pytest.mark.parametrize("card", ["h100", "a100-80gb"])
def test_the_plan_is_listed_by_tune_and_within_3_percent_of_its_first_on_19_shapes_in_20(card):
    rng, gpu, regrets = random.Random(card), load_gpu(card), []
    for _ in range(200):
        problem = random_problem(rng)
        ranked = tune(problem, gpu).candidates
        (default,) = (one.cost for one in ranked if one.is_default)
        assert default.schedule == plan(problem, gpu)
        regrets.append(default.predicted_us / ranked[0].cost.predicted_us)
    assert sorted(regrets)[189] <= 1.03
    assert max(regrets) < 1.3


def test_fp8_decode_reads_its_cache_once_and_runs_on_a_kernel_that_has_a_source():
    problem = Problem(1, 128, n_kv=32768, heads=32, kv_heads=8, batch=8, dtype="fp8")
    cache_bytes = 2 * 8 * 8 * 32768 * 128
    for schedule in (plan(problem, H100), with_a_kernel(plan(problem, H100), "tiled")):
        assert cost(schedule).hbm_bytes == pytest.approx(cache_bytes, rel=0.01)
    assert why_no_kernel(schedule) is None
    asked = plan(problem, H100, "decode")
    assert with_a_kernel(asked, "decode") == asked


def test_a_wide_backward_pass_leaves_idle_sms_to_its_other_launch():
    """On an H100 this took 22.5 us whole, and 34.9 us in two splits."""
    problem = Problem(349, 192, heads=20, kv_heads=10, pass_="backward")
    whole = cost(plan(problem, H100))
    assert whole.schedule.tiles.splits == 1
    assert whole.predicted_us == pytest.approx(22.5, rel=0.2)
    in_turn = whole.schedule.with_each_launch(lambda launch: launch._replace(overlaps=False))
    assert cost(in_turn).predicted_us > 1.25 * whole.predicted_us


def test_a_plan_does_not_depend_on_earlier_ones():
    problems = [Problem(n, 64, heads=3, causal=True) for n in (70, 900, 40000)]
    first, second = replace(H100, name="a"), replace(H100, name="b")
    forth = [plan(p, first).tiles for p in problems]
    assert [plan(p, second).tiles for p in problems[::-1]] == forth[::-1]


@pytest.mark.parametrize("name", ["tiled", "naive", "flash1", "flash2", "decode"])
@pytest.mark.parametrize("pass_", ["forward", "backward"])
@pytest.mark.parametrize("tiles", [Tiles(512, 512), Tiles(100, 100, 3), Tiles(64, 64, 9999)])
def test_a_tile_that_does_not_fit_is_refused_with_one_that_does(name, pass_, tiles):
    problem, gpu = Problem(4096, 128, pass_=pass_), load_gpu("rtx4090")
    with pytest.raises(InputError) as why_unlaunchable:
        plan(problem, gpu, name, tiles)
    advice = re.search(
        r"Try `tile_q=(\d+)` `tile_k=(\d+)`(?: `splits=(\d+))?", str(why_unlaunchable.value)
    )
    offered = Tiles(int(advice[1]), int(advice[2]), int(advice[3] or tiles.splits))
    launches = plan(problem, gpu, name, offered).launches
    assert max(launch.block.shared_bytes for launch in launches) <= 101_376


def test_a_head_too_wide_for_any_tile_is_predicted_with_a_note():
    c = cost(plan(Problem(512, 4096), load_gpu("t4")))
    assert any("No kernel can run this" in note for note in c.notes)


@pytest.mark.parametrize(
    ("gpu", "name", "dtype", "words"),
    [
        ("a100-80gb", "tiled", "fp8", "no fp8 tensor cores"),
        ("h100", "tiled", "fp32", "ordinary cores"),
        ("v100", "torch-flash", "fp16", "a card before Ampere"),
        ("b200", "tiled", "fp16", "fitted on Hopper"),
        ("b200", "tiled", "fp16", "portable kernel"),
    ],
)
def test_a_doubtful_prediction_says_why(gpu, name, dtype, words):
    c = cost(plan(Problem(512, 64, dtype=dtype), load_gpu(gpu), name))
    assert any(words in note for note in c.notes)
    assert not cost(plan(Problem(512, 64), H100)).notes


def test_a_sparse_mask_saves_its_share_of_the_time():
    keep = [[(i + j) % 4 == 0 for j in range(64)] for i in range(64)]
    dense = cost(plan(Problem(8192, 128, heads=16), H100))
    sparse = cost(plan(Problem(8192, 128, heads=16, block_mask=BlockMask(keep)), H100))
    assert 0.25 <= sparse.predicted_us / dense.predicted_us < 0.33


def test_faster_memory_helps_only_what_memory_limits():
    rates = H100.calibration
    names = ("hbm_read_gb_per_s", "hbm_write_gb_per_s", "hbm_copy_gb_per_s")
    rates = replace(rates, **{n: 1.4 * getattr(rates, n) for n in names})
    faster = replace(H100, hbm_gb_per_s=1.4 * H100.hbm_gb_per_s, calibration=rates)
    for shape, gain in (
        ({"n": 1, "n_kv": 32768, "batch": 66}, 1.4),
        ({"n": 16384}, 1.0),
    ):
        before, after = (cost(plan(Problem(d=128, heads=16, **shape), g)) for g in (H100, faster))
        assert (before.limited_by == "HBM") == (gain > 1)
        assert before.predicted_us / after.predicted_us == pytest.approx(gain, rel=0.06)


@pytest.mark.parametrize(
    ("name", "shape", "limits"),
    [
        ("naive", {"n": 4096}, ("L2", "HBM")),
        ("naive", {"n": 16384}, ("HBM",)),
        ("torch-flash", {"n": 4096, "heads": 32}, ("tensor cores",)),
        ("torch-cudnn", {"n": 4096, "heads": 32}, ("tensor cores",)),
        ("tiled", {"n": 4096, "batch": 4, "heads": 32, "d": 64}, ("softmax",)),
        ("tiled", {"n": 64}, ("launch",)),
    ],
)
def test_what_limits_a_call(name, shape, limits):
    c = cost(plan(Problem(**{"d": 128, **shape}), H100, name))
    assert c.limited_by in limits
    assert all(
        largest(launch.time.terms_us) != "softmax"
        for launch in c.launches
        if "softmax" in launch.name
    )


@pytest.mark.parametrize("name", ["flash2", "flash3", "torch-cudnn", "torch-efficient"])
def test_no_unit_is_named_as_the_limit_while_a_wait_sets_the_iteration(name):
    problem = Problem(8192, 128, heads=64)
    takes_tiles = ALGORITHMS[name].takes_tiles
    ranked = tune(problem, H100, name).candidates if takes_tiles else ()
    for c in [one.cost for one in ranked] or [cost(plan(problem, H100, name))]:
        time = c.launches[0].time
        if time.timing.stalled_us > time.timing.turns_us(time.occupancy):
            assert c.limited_by not in ("tensor cores", "shared memory")
        assert c.tflops == pytest.approx(4 * 8192**2 * 128 * 64 / c.predicted_us / 1e6)
        assert c.flops_share_of_peak == pytest.approx(c.tflops / 989)
        assert c.hbm_share_of_peak == pytest.approx(c.hbm_bytes / c.predicted_us / 3352e3)


def test_the_parts_of_a_cost_add_up():
    c = cost(plan(Problem(4096, 128), H100, "naive"))
    assert c.textbook_bytes == 138_412_032
    assert c.roofline_us == pytest.approx(c.hbm_bytes / 3352e3)
    assert c.predicted_us == pytest.approx(sum(launch.time.time_us for launch in c.launches))
    assert sum(t.l2_read_bytes for t in c.tensors) == c.l2_read_bytes
    assert sum(t.hbm_write_bytes for t in c.tensors) == pytest.approx(c.hbm_write_bytes, abs=9)


def test_names():
    assert canonical(" Torch_cuDNN") == "torch-cudnn"
    assert canonical("split-kv") == "decode"
    with pytest.raises(InputError, match="Did you mean torch-flash"):
        canonical("torchflsh")
    with pytest.raises(InputError, match="needs a Hopper card"):
        plan(Problem(64, 64), load_gpu("t4"), "flash3")
    with pytest.raises(InputError, match="chooses its own tiles"):
        plan(Problem(64, 64), H100, "torch-flash", Tiles(64, 64))


@pytest.mark.parametrize("pass_", ["forward", "backward"])
def test_misaligned_rows_of_q_k_and_v_do_not_slow_the_tiles_of_scores(pass_):
    """The H100 takes 86 us for this backward pass at d=40. Nearly all its bytes are scores."""
    narrow, aligned = (
        cost(plan(Problem(2880, d, causal=True, pass_=pass_), H100, "naive")).predicted_us
        for d in (40, 64)
    )
    assert 0.9 < narrow / aligned < 1.3


def test_a_causal_backward_pass_with_few_long_work_tiles_is_split():
    problem = Problem(2575, 128, batch=2, heads=40, kv_heads=5, causal=True, pass_="backward")
    gpu = load_gpu("a100-80gb")
    best_us = tune(problem, gpu).candidates[0].cost.predicted_us
    assert cost(plan(problem, gpu)).predicted_us < 1.03 * best_us


def test_splits_fill_the_last_wave_of_a_backward_pass():
    """102 key tiles leave 30 SMs idle, as do two, three or four times as many."""
    problem = Problem(12971, 64, heads=8, kv_heads=1, pass_="backward")
    waves = plan(problem, H100).launches[1].work_tile_count() / H100.sms
    assert waves / math.ceil(waves) > 0.95


@pytest.mark.parametrize(("tile_k", "occupancy"), [(64, 2), (128, 1)])
def test_a_main_loop_starts_early_only_if_its_blocks_cannot_share_an_sm(tile_k, occupancy):
    problem = Problem(1024, 128, pass_="backward")
    first, main, last = plan(problem, H100, "flash2", Tiles(32, tile_k)).launches
    assert main.block.per_sm(H100) == occupancy
    assert (first.dependent, main.dependent, last.dependent) == (False, occupancy == 1, True)


@pytest.mark.parametrize(
    ("tiles", "splits", "joined"),
    [(66, 2, True), (67, 2, False), (24, 4, True), (32, 4, False), (12, 8, True), (1, 9, False)],
)
def test_splits_are_joined_only_in_clusters_that_an_h100_holds_at_once(tiles, splits, joined):
    """The driver finds room for 66 pairs, 30 clusters of four and 15 of eight."""
    schedule = plan(Problem(64 * tiles, 128), H100, "flash3", Tiles(64, 128, splits))
    assert (bool(schedule.launches[0].joined), len(schedule.launches)) == (joined, 2 - joined)


@pytest.mark.parametrize("n", [256, 512, 1024, 4096])
def test_on_hopper_tiled_attention_needs_less_memory_than_naive(n):
    tiled, naive = (cost(plan(Problem(n, 128), H100, k)) for k in ("tiled", "naive"))
    assert tiled.peak_memory_bytes <= naive.peak_memory_bytes


def test_a_decode_step_under_a_narrow_window_is_not_split():
    """Its 118 keys are one tile, though a window of that width can touch two."""
    problem = Problem(1, 128, n_kv=1270, batch=2, heads=3, window=118)
    assert plan(problem, H100).tiles.splits == 1


@pytest.mark.parametrize(
    ("problem", "slower", "faster"),
    [
        (Problem(1, 80, n_kv=19423, batch=8, heads=26), (64, 1), (64, 5)),  # 464 and 444 us
        (Problem(1, 96, n_kv=21952, batch=3, heads=11), (128, 3), (64, 8)),  # 107 and 98
        (Problem(1, 64, n_kv=6992, batch=45, heads=42, kv_heads=6), (16, 11), (64, 4)),
    ],
)
def test_uneven_sms_and_small_tiles_slow_a_long_cache(problem, slower, faster):
    """Each pair was timed on an H100, and neither is fitted."""
    slow, fast = (plan(problem, H100, "decode", Tiles(1, *cut)) for cut in (slower, faster))
    assert cost(plan(problem, H100)).predicted_us <= cost(fast).predicted_us
    assert cost(fast).predicted_us < cost(slow).predicted_us
