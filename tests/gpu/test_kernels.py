"""Every kernel, against the float64 reference and against its schedule's counts."""

import random
from dataclasses import replace

import numpy as np
import pytest

from iosim.algorithms import ALGORITHMS, build
from iosim.core.launch import BETWEEN_BLOCKS, Tiles
from iosim.core.masks import BlockMask
from iosim.core.problem import Problem
from iosim.errors import InputError
from iosim.gpu import arrays, sources
from iosim.gpu.cards import choose_gpu
from iosim.gpu.launch import Launcher
from iosim.gpu.tally import tally
from iosim.gpu.verify import HostView
from iosim.gpu.workspace import random_workspaces
from iosim.perf.traffic import sent_elements, tensor_traffic
from iosim.prediction.planner import plan
from iosim.sim import reference

pytestmark = pytest.mark.gpu

# The largest error of any row, over the largest row: about ten roundings of the format.
TOLERANCES = {"fp16": 4e-3, "bf16": 3e-2, "fp8": 8e-2}
TILED = ("flash1", "flash2", "flash3", "decode")
FORWARD = ("naive", *TILED)
BACKWARD = ("naive", "flash2", "flash3")


def sparse(n, n_kv, size):
    keep = np.random.default_rng(size).random((-(-n // size), -(-n_kv // size))) < 0.4
    keep[1] = False  # some queries see nothing
    return BlockMask(keep, size)


# Lengths of 1, primes, and one either side of every tile size. They compile to the same code.
LENGTHS = [(1, 1), (1, 257), (5, 2), (63, 65), (64, 64), (65, 63), (127, 129), (129, 127)]
LENGTHS += [(79, 81), (191, 193), (193, 79), (257, 255), (331, 709), (709, 331)]
MASKS = [{}, {"causal": True}, {"window": 1}, {"window": 100}]
VARIED = {"lengths": (1, 300, 129, 64), "kv_lengths": (77, 300, 2, 513)}


def scheduled(name, problem, tiles=None, splits=1):
    gpu, algorithm = choose_gpu(), ALGORITHMS[name]
    first = algorithm.backward if problem.pass_ == "backward" else algorithm.forward
    if problem.pass_ == "both" and not algorithm.backward.candidates(problem, gpu):
        pytest.skip(f"{name} has no such backward pass on {gpu.name}")
    if not first.candidates(problem, gpu):
        pytest.skip(f"{name} cannot run this on {gpu.name}")
    tiles = Tiles(*tiles) if tiles else first.first_choice(problem, gpu)
    tiles = tiles._replace(splits=splits)
    if reason := first.why_unlaunchable(problem, gpu, tiles):
        pytest.skip(reason)
    schedule = build(name, problem, gpu, tiles)
    if reason := sources.why_no_kernel(schedule):
        pytest.skip(reason)
    return schedule


def fixed_tiles(name, problem):
    """The tiles of a long problem, so that many lengths share one compiled kernel."""
    long = Problem(4096, problem.d, heads=64, dtype=problem.dtype, pass_=problem.pass_)
    return (3, 32) if name == "decode" else scheduled(name, long).tiles[:2]


def assert_close(found, expected, dtype, floor=0.0):
    assert np.isfinite(found).all()
    error = np.linalg.norm(found - expected, axis=-1).max()
    assert error <= TOLERANCES[dtype] * max(floor, np.linalg.norm(expected, axis=-1).max())


def assert_right(schedule):
    problem, workspace = schedule.problem, random_workspaces(schedule)[0]
    for tensor in schedule.tensors:
        if tensor.role != "input":
            arrays.poison(workspace[tensor.name])
    call = Launcher(schedule).bind(workspace)
    call()
    call()  # a second run must not depend on what the first left behind
    host, heads, kv_heads = (
        HostView(schedule, workspace),
        range(problem.heads),
        range(problem.kv_heads),
    )
    for sequence in range(problem.batch):
        mask = problem.domain.mask_of(sequence, heads)
        q, k, v = (host.read(name, sequence, heads if name == "Q" else kv_heads) for name in "QKV")
        out = host.read("O", sequence, heads)
        expected = reference.attention(q, k, v, mask, changes=host.changes(heads))[0]
        assert_close(out, expected, problem.dtype)
        sees = np.broadcast_to(reference.visible(mask).any(axis=-1), out.shape[:2])
        assert not out[~sees].any()
        if problem.pass_ == "forward":
            continue
        d_out = host.read("dO", sequence, heads)
        gradients = reference.gradients(q, k, v, d_out, mask, changes=host.changes(heads))
        for name, expected in zip(("dQ", "dK", "dV"), gradients, strict=True):
            found = host.read(name, sequence, heads if name == "dQ" else kv_heads)
            # With one visible key dQ and dK are zero, and what is found is rounding alone.
            assert_close(found, expected, problem.dtype, floor=problem.d**0.5)


def assert_tally_matches(schedule):
    counted = tensor_traffic(schedule.launches)
    expected = {name: (t.loaded_elements, t.stored_elements) for name, t in counted.items()}
    if sent := sent_elements(schedule.launches):
        expected[BETWEEN_BLOCKS] = 0, sent
    assert tally(schedule) == expected


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize(
    ("name", "pass_"), [(n, "forward") for n in FORWARD] + [(n, "both") for n in BACKWARD]
)
def test_awkward_lengths_under_every_mask(name, pass_, d):
    for (n, n_kv), mask in ((pair, mask) for pair in LENGTHS for mask in MASKS):
        problem = Problem(n, d, n_kv=n_kv, batch=2, heads=2, kv_heads=1, pass_=pass_, **mask)
        assert_right(scheduled(name, problem, fixed_tiles(name, problem)))


@pytest.mark.parametrize(("page_size", "tiles"), [(None, None), (16, Tiles(128, 64, 2))])
@pytest.mark.parametrize("name", ["flash2:decode=16", "flash3:decode=1"])
def test_a_mixed_batch_in_two_parts(name, page_size, tiles):
    lengths = {"lengths": (1, 300, 3, 1, 130), "kv_lengths": (4000, 300, 2500, 77, 700)}
    problem = Problem(d=128, heads=8, kv_heads=2, causal=True, page_size=page_size, **lengths)
    try:
        schedule = plan(problem, choose_gpu(), name, tiles).for_arrays_of(problem)
    except InputError as error:
        pytest.skip(str(error))
    assert len(schedule.passes) == 2
    assert_right(schedule)
    assert_tally_matches(schedule)


SPECIAL = {
    "bf16 with groups": Problem(333, 128, batch=3, heads=6, kv_heads=2, dtype="bf16", causal=True),
    "odd d": Problem(200, 37, heads=2),
    "d of 192": Problem(200, 192, n_kv=300, heads=2, window=150),
    "d of 88, with rows left over": Problem(300, 88, heads=7, kv_heads=1, window=150),
    "wide groups of unequal lengths": Problem(d=200, heads=4, kv_heads=2, causal=True, **VARIED),
    "wide blocks": Problem(300, 256, causal=True, block_mask=sparse(300, 300, 24)),
    "unequal lengths": Problem(d=128, heads=4, kv_heads=2, causal=True, **VARIED),
    "whole blocks": Problem(700, 128, n_kv=900, heads=2, block_mask=sparse(700, 900, 128)),
    "small blocks": Problem(300, 64, batch=2, causal=True, block_mask=sparse(300, 300, 24)),
}


@pytest.mark.parametrize("case", SPECIAL)
@pytest.mark.parametrize(
    ("name", "pass_"),
    [("flash1", "forward"), ("decode", "forward")] + [(n, "both") for n in BACKWARD],
)
def test_output_and_tally(name, pass_, case):
    problem = replace(SPECIAL[case], pass_=pass_)
    schedule = scheduled(name, problem, fixed_tiles(name, problem))
    assert_right(schedule)
    assert_tally_matches(schedule)


@pytest.mark.parametrize("name", ["flash2", "flash3", "decode"])
def test_split_keys(name):
    """With 11 splits, some have no key tile at all."""
    for splits, shape in ((3, {"n": 150, "n_kv": 1100}), (11, {"causal": True, **VARIED})):
        problem = Problem(d=128, heads=4, kv_heads=2, pass_="both", **shape)
        schedule = scheduled(name, problem, fixed_tiles(name, problem), splits)
        assert_right(schedule)
        assert_tally_matches(schedule)


@pytest.mark.parametrize(
    ("name", "shape", "tiles"),
    [
        ("flash3", {"n": 150, "d": 128, "heads": 2, "pass_": "both"}, (64, 64)),
        ("flash3", {"n": 21, "d": 72, "heads": 7, "kv_heads": 1, "causal": True}, (64, 80)),
        ("flash3", {"n": 70, "d": 64, "heads": 2, "dtype": "fp8", "sinks": True}, (64, 128)),
        ("flash2", {"n": 150, "d": 100, "heads": 2, "causal": True}, (32, 32)),
        ("flash2", {"n": 40, "d": 64, "d_v": 256}, (64, 16)),
        ("decode", {"n": 1, "d": 128, "heads": 6, "kv_heads": 2, "page_size": 16}, (1, 64)),
        ("decode", {"lengths": (1, 2), "kv_lengths": (13440, 13401), "d": 64}, (2, 16)),
        ("decode", {"n": 5, "d": 200, "heads": 16, "kv_heads": 1, "window": 90}, (3, 32)),
    ],
)
def test_clusters_of_every_size_join_their_splits(name, shape, tiles):
    """Some blocks have no keys, and some own no row."""
    problem = Problem(**shape) if "lengths" in shape else Problem(n_kv=431, **shape)
    for splits in range(2, 9):
        schedule = scheduled(name, problem, tiles, splits)
        if "clusters" not in schedule.gpu.architecture.features:
            pytest.skip("the card has no clusters")
        assert any(launch.joined for launch in schedule.launches)
        assert_right(schedule)
        assert_tally_matches(schedule)


@pytest.mark.parametrize(
    ("n", "d", "splits"), [(1, 64, 9), (3, 128, 40), (1, 200, 150), (5, 192, 17)]
)
def test_groups_of_threads_combine_many_splits(n, d, splits):
    shape = {"lengths": (n, 1), "kv_lengths": (5000, 300), "d_v": d, "heads": 4, "kv_heads": 2}
    schedule = scheduled("decode", Problem(d=64, **shape), (1, 32), splits)
    assert schedule.launches[1].part_groups > 1
    assert_right(schedule)
    assert_tally_matches(schedule)


def by_head_and_sequence(b, h, q, kv):
    return (abs(q - kv) < 40 * (1 + h) + 90 * b) & (q % 7 != 3)


FORMS = {
    "function": {"n": 420, "mask": lambda b, h, q, kv: (kv < 150) | (q // 99 == kv // 99)},
    "function by head": {"n": 300, "n_kv": 500, "batch": 2, "mask": by_head_and_sequence},
    "function on varlen": {"causal": True, "mask": by_head_and_sequence, **VARIED},
    "soft cap and sinks": {"n": 200, "n_kv": 333, "window": 90, "softcap": 1.5, "sinks": True},
    "ALiBi, top-left": {"causal": True, "top_left": True, "alibi": True, **VARIED},
    "ALiBi and sinks": {"n": 150, "n_kv": 400, "alibi": True, "sinks": True},
}


@pytest.mark.parametrize("case", FORMS)
@pytest.mark.parametrize(("name", "splits"), [("flash2", 1), ("flash3", 2), ("decode", 2)])
def test_mask_functions_and_changes_to_the_scores(name, splits, case):
    problem = Problem(d=128, heads=6, kv_heads=2, **FORMS[case])
    schedule = scheduled(name, problem, fixed_tiles(name, problem), splits)
    assert_right(schedule)
    assert_tally_matches(schedule)


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("name", ["flash2", "flash3"])
def test_soft_cap_and_sinks_in_both_passes(name, d):
    problem = Problem(d=d, heads=4, kv_heads=2, pass_="both", **FORMS["soft cap and sinks"])
    assert_right(scheduled(name, problem, fixed_tiles(name, problem)))


@pytest.mark.parametrize("name", BACKWARD)
def test_top_left_in_both_passes(name):
    for n, n_kv, window in ((150, 400, None), (400, 150, None), (400, 150, 70)):
        masks = {"causal": True, "window": window, "top_left": True}
        problem = Problem(n, 64, n_kv=n_kv, heads=2, kv_heads=1, pass_="both", **masks)
        assert_right(scheduled(name, problem, fixed_tiles(name, problem)))


@pytest.mark.parametrize(("d", "d_v", "splits"), [(192, 128, 1), (192, 128, 3), (40, 104, 2)])
@pytest.mark.parametrize("name", ["flash2", "flash3", "decode"])
def test_values_of_their_own_width(name, d, d_v, splits):
    problem = Problem(d=d, d_v=d_v, heads=2, causal=True, **VARIED)
    schedule = scheduled(name, problem, fixed_tiles(name, problem), splits)
    assert_right(schedule)
    assert_tally_matches(schedule)


@pytest.mark.parametrize(
    ("page_size", "shape", "splits"),
    [
        (1, {"d": 128, "causal": True, **VARIED}, 3),
        (16, {"d": 128, "window": 100, **VARIED}, 1),
        (8, {"d": 80, "n": 200, "n_kv": 1000, "batch": 2}, 1),
        (3, {"n": 70, "n_kv": 701, "batch": 3, "d": 60, "sinks": True}, 2),
        (200, {"d": 192, "d_v": 128, "mask": by_head_and_sequence, **VARIED}, 1),
    ],
)
@pytest.mark.parametrize("name", ["flash2", "flash3", "decode"])
def test_a_paged_cache(name, page_size, shape, splits):
    problem = Problem(heads=6, kv_heads=2, page_size=page_size, **shape)
    schedule = scheduled(name, problem, fixed_tiles(name, problem), splits)
    assert_right(schedule)
    assert_tally_matches(schedule)


@pytest.mark.parametrize("d", [64, 128])
def test_a_paged_cache_in_fp8(d):
    lengths = {"lengths": (1, 1, 1), "kv_lengths": (2053, 9, 700)}
    problem = Problem(d=d, heads=8, kv_heads=2, kv_dtype="fp8", page_size=16, **lengths)
    schedule = scheduled("decode", problem, splits=5)
    assert_right(schedule)
    assert_tally_matches(schedule)


@pytest.mark.parametrize(
    ("shape", "splits"),
    [
        ({"heads": 128, "page_size": 64, "lengths": (1, 1, 1), "kv_lengths": (1031, 5, 300)}, 4),
        ({"heads": 16, "page_size": 1, "lengths": (2, 7), "kv_lengths": (500, 129)}, 1),
        ({"heads": 20, "n": 1, "n_kv": 777, "batch": 2}, 3),
        ({"heads": 16, "n": 1, "n_kv": 5000, "page_size": 16, "sinks": True}, 70),
        ({"heads": 8, "n": 40, "n_kv": 333, "d": 288, "d_v": 256, "softcap": 2.0}, 1),
        ({"heads": 8, "n": 3, "n_kv": 333, "d": 400, "d_v": 384, "page_size": 24}, 2),
    ],
)
@pytest.mark.parametrize("name", ["latent", "decode"])
def test_latent_attention(name, shape, splits):
    problem = Problem(**{"d": 576, "d_v": 512} | shape, latent=True, kv_heads=1, causal=True)
    schedule = scheduled(name, problem, splits=splits)
    assert_right(schedule)
    assert_tally_matches(schedule)
    assert "V" not in tally(schedule)


def random_forms(seed):
    rng = random.Random(seed)
    heads, kv_heads = rng.choice([(1, 1), (4, 4), (6, 2), (7, 1), (16, 2)])
    d, d_v = rng.choice([*((d, d) for d in (24, 64, 72, 128, 256)), (192, 128), (64, 96)])
    shape = {"d": d, "d_v": d_v, "heads": heads, "kv_heads": kv_heads}
    if rng.random() < 0.25:
        shape = {"d": 576, "d_v": 512, "latent": True, "heads": 8 * heads, "kv_heads": 1}
    lengths = [rng.choice([1, 1, rng.randint(2, 20), rng.randint(21, 300)]) for _ in range(4)]
    keys = [rng.choice([rng.randint(1, 200), rng.randint(201, 5000)]) for _ in lengths]
    count = rng.randint(1, 4)
    if rng.random() < 0.6:
        shape |= {"lengths": lengths[:count], "kv_lengths": keys[:count]}
    else:
        shape |= {"n": lengths[0], "n_kv": keys[0], "batch": count}
    masks = [*MASKS, {"causal": True, "top_left": True}, {"mask": by_head_and_sequence}]
    changes = [{}, {}, {"softcap": 3.0}, {"alibi": True}, {"sinks": True}]
    page_size = rng.choice([None, 1, 5, 8, 16, 48, 64, 1000])
    shape |= rng.choice(masks) | rng.choice(changes)
    return Problem(**shape, page_size=page_size, dtype=rng.choice(["fp16", "bf16"]))


@pytest.mark.parametrize("seed", range(40))
def test_the_default_plan_on_random_forms(seed):
    problem = random_forms(seed)
    schedule = sources.with_a_kernel(plan(problem, choose_gpu()), "tiled").for_arrays_of(problem)
    assert_right(schedule)
    assert_tally_matches(schedule)


@pytest.mark.parametrize("d", [48, 128, 256])
@pytest.mark.parametrize("name", ["flash2", "flash3"])
def test_split_backward(name, d):
    """Of six heads, 2 and 3 splits take whole ones, 4 cut the loop too, and 7 only cut it."""
    for splits, shape in [(s, {"n": 333, "batch": 2}) for s in (2, 3, 4, 7)] + [(4, VARIED)]:
        problem = Problem(d=d, heads=6, kv_heads=1, causal=True, pass_="both", **shape)
        whole = scheduled(name, problem, fixed_tiles(name, problem))
        tiles = ALGORITHMS[name].backward.first_choice(problem, whole.gpu)._replace(splits=splits)
        schedule = build(name, problem, whole.gpu, whole.tiles, tiles)
        assert_right(schedule)
        assert_tally_matches(schedule)


@pytest.mark.parametrize(("n", "group", "rows"), [(1, 128, 128), (1, 71, 128), (9, 12, 64)])
def test_flash3_reads_each_kv_head_once_for_few_queries(n, group, rows):
    problem = Problem(n, 128, n_kv=1031, batch=2, heads=2 * group, kv_heads=2, causal=True)
    schedule = scheduled("flash3", problem, (rows, 128), splits=3)
    assert_right(schedule)
    assert_tally_matches(schedule)
    assert tally(schedule)["K"] == (-(-n * group // rows) * 2 * 2 * 1031 * 128, 0)


@pytest.mark.parametrize("d", [8, 16, 72, 112, 136, 240])
def test_widths_between_the_powers_of_two(d):
    problem = Problem(333, d, heads=2, causal=True, pass_="both")
    assert_right(scheduled("flash3", problem, fixed_tiles("flash3", problem)))


@pytest.mark.parametrize(
    ("name", "pass_", "d", "tiles"),
    [
        ("naive", "both", 128, (32, 32)),
        ("naive", "both", 128, (64, 64)),
        ("flash1", "forward", 256, (32, 32)),
        ("flash2", "forward", 64, (16, 16)),
        ("flash2", "forward", 128, (128, 32)),
        ("flash2", "forward", 128, (256, 64)),
        ("flash2", "backward", 128, (32, 64)),
        ("flash2", "backward", 256, (32, 32)),
        ("flash3", "forward", 128, (64, 128)),
        ("flash3", "forward", 128, (128, 176)),
        ("flash3", "forward", 96, (192, 96)),
        ("flash3", "forward", 256, (128, 64)),
    ],
)
def test_other_tiles(name, pass_, d, tiles):
    """Among them are those that cards with less shared memory use."""
    problem = Problem(401, d, n_kv=523, heads=2, causal=True, pass_=pass_)
    assert_right(scheduled(name, problem, tiles))


@pytest.mark.parametrize("name", ["flash2", "flash3"])
def test_more_tasks_than_the_card_holds(name):
    problem = Problem(260, 64, batch=5, heads=60, causal=True, pass_="both")
    schedule = scheduled(name, problem, fixed_tiles(name, problem))
    assert_right(schedule.with_each_launch(lambda launch: launch._replace(heads_per_group=7)))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "d", "dtype", "kv_dtype"),
    [
        (32, 8, 128, "bf16", None),
        (71, 1, 64, "fp16", None),
        (32, 8, 128, "fp16", "fp8"),
        (24, 1, 64, "bf16", "fp8"),
        (2, 2, 200, "bf16", "fp8"),
    ],
)
def test_decode_reads_each_kv_head_once(heads, kv_heads, d, dtype, kv_dtype):
    shape = {"heads": heads, "kv_heads": kv_heads, "dtype": dtype, "kv_dtype": kv_dtype}
    schedule = scheduled("decode", Problem(1, d, n_kv=2053, batch=2, **shape), splits=5)
    assert_right(schedule)
    assert_tally_matches(schedule)
    assert tally(schedule)["K"] == (2 * kv_heads * 2053 * d, 0)


@pytest.mark.parametrize(("d", "tile_q"), [(40, 64), (64, 192), (128, 128), (200, 64), (256, 128)])
@pytest.mark.parametrize(("group", "launches"), [(2, 1), (32, 2)])
def test_fp8(d, tile_q, group, launches):
    """V has a launch to transpose it only if many rows see each key."""
    for shape in ({"n": 331, "n_kv": 709, "batch": 2}, {"causal": True, **VARIED}):
        problem = Problem(d=d, heads=2 * group, kv_heads=2, dtype="fp8", **shape)
        schedule = scheduled("flash3", problem, (tile_q, 128))
        assert len(schedule.launches) == launches
        assert_right(schedule)
        assert_tally_matches(schedule)


@pytest.mark.parametrize("n_kv", [5000, 40000, 70001])
def test_naive_long_rows(n_kv):
    schedule = scheduled("naive", Problem(3, 64, n_kv=n_kv, window=n_kv - 9, pass_="both"))
    assert_right(schedule)
    assert_tally_matches(schedule)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", BACKWARD)
def test_gradients_are_within_twice_eager_pytorchs_error(name, dtype):
    torch = pytest.importorskip("torch")
    problem = Problem(509, 128, n_kv=521, heads=3, dtype=dtype, pass_="both")
    schedule = scheduled(name, problem)
    workspace = random_workspaces(schedule)[0]
    Launcher(schedule).bind(workspace)()

    def read(tensor):
        return torch.tensor(HostView(schedule, workspace).read(tensor, 0, range(3)), device="cuda")

    def eager(number):
        q, k, v = (read(tensor).to(number).requires_grad_() for tensor in "QKV")
        out = torch.softmax(q @ k.mT / 128**0.5, -1) @ v
        return torch.autograd.grad(out, (q, k, v), read("dO").to(number))

    rounded = eager(torch.float16 if dtype == "fp16" else torch.bfloat16)
    for tensor, theirs, exact in zip(
        ("dQ", "dK", "dV"), rounded, eager(torch.float64), strict=True
    ):
        assert (read(tensor) - exact).abs().max() <= 2 * (theirs - exact).abs().max(), tensor
