"""The closed forms against formulas worked by hand, and against plain enumeration."""

import random

import pytest

from iosim.algorithms import build
from iosim.core.launch import Tiles
from iosim.core.masks import BlockMask, Mask, ceil_div
from iosim.core.problem import Problem
from iosim.hardware.datasheet import load_gpu
from iosim.perf import traffic
from iosim.perf.block_visits import floor_sum
from iosim.perf.visits import masked_visits
from iosim.prediction import totals
from iosim.sim.reference import visible

H100 = load_gpu("h100")
N, D = 4096, 128


def schedule(algorithm, tiles=(128, 64), n=N, **shape):
    return build(algorithm, Problem(n, D, **shape), H100, Tiles(*tiles))


def test_floor_sum_equals_the_plain_sum():
    rng = random.Random(0)
    for _ in range(2000):
        count, offset = rng.randint(0, 30), rng.randint(-300, 300)
        slope, divisor = rng.randint(1, 40), rng.randint(1, 40)
        plain = sum(max(0, (slope * i + offset) // divisor) for i in range(count))
        assert floor_sum(count, slope, offset, divisor) == plain


def test_visits_are_the_tiles_with_a_visible_pair():
    rng = random.Random(1)
    for _ in range(1500):
        n, n_kv, tile_q, tile_k = (rng.randint(1, most) for most in (40, 40, 12, 12))
        causal = rng.random() < 0.8
        mask = Mask(n, n_kv, causal, rng.choice((None, rng.randint(1, 50))) if causal else None)
        if rng.random() < 0.4:
            rows, columns = range(ceil_div(n, 5)), range(ceil_div(n_kv, 5))
            table = [[rng.random() < 0.3 for _ in columns] for _ in rows]
            mask = mask._replace(blocks=BlockMask(table, 5))
        seen = visible(mask)
        tiles = [
            seen[i : i + tile_q, j : j + tile_k]
            for i in range(0, n, tile_q)
            for j in range(0, n_kv, tile_k)
        ]
        shapes = [tile.shape for tile in tiles if tile.any()]
        sums = [sum(sizes) for sizes in zip(*((1, h, w, h * w) for h, w in shapes), strict=True)]
        if not (causal and mask.blocks):  # a tile can touch each of these two in a different place
            assert list(masked_visits(mask, tile_q, tile_k)) == (sums or [0] * 4), mask
        assert mask.visible_pairs() == seen.sum(), mask
        assert mask.seen_keys() == seen.any(axis=0).sum(), mask


def test_a_billion_causal_queries_are_counted_without_walking_them():
    n = 2**30
    assert masked_visits(Mask(n, n, causal=True), 1, 1)[0] == n * (n + 1) // 2
    assert masked_visits(Mask(n, n, True, window=3), 1, 1)[0] == 3 * n - 3


def test_textbook_counts():
    assert totals.textbook_bytes(schedule("naive")) == 138_412_032
    assert totals.textbook_bytes(schedule("naive", dtype="fp32")) == 4 * (4 * N * N + 4 * N * D)
    assert totals.textbook_bytes(schedule("flash2")) == 2 * (2 * N * D + 2 * N * N * D // 128)
    flash1 = 2 * N * D + N // 64 * (3 * N * D + 4 * N)
    assert totals.textbook_bytes(schedule("flash1")) == 2 * flash1


def test_the_textbook_reads_an_fp8_cache_at_one_byte():
    decode = schedule("decode", n=1, n_kv=N, kv_dtype="fp8")
    assert totals.textbook_bytes(decode) == 2 * N * D + 2 * 2 * D


def test_naive_really_loads_more_than_the_textbook_says():
    naive = schedule("naive")
    tensors = traffic.tensor_traffic(naive.launches)
    assert tensors["K"].loaded_elements == N * D * (N // 128)
    assert tensors["S"].stored_bytes == 2 * N * N


def test_one_launch_in_full():
    flash2 = schedule("flash2", batch=2, heads=4, kv_heads=2, causal=True)
    (launch,) = flash2.launches
    counts = traffic.launch_traffic(launch)
    steps = 8 * sum(2 * row for row in range(1, 33))
    assert (counts.work_tiles, counts.iterations) == (8 * 32, steps)
    assert counts.loaded_bytes == 2 * (8 * N * D + steps * 2 * 64 * D)
    assert counts.stored_bytes == 2 * 8 * N * D
    assert counts.executed_flops == steps * 4 * 128 * 64 * D
    assert counts.exponentials == steps * 128 * 64
    assert counts.sram_bytes == counts.loaded_bytes + steps * launch.work.shared_read_bytes


@pytest.mark.parametrize(
    ("shape", "pairs"),
    [
        ({"n": N, "batch": 2, "heads": 3}, 6 * N * N),
        ({"n": N, "causal": True}, N * (N + 1) // 2),
        ({"n": 5, "n_kv": 2, "causal": True}, 3),
        ({"n": 1, "n_kv": N, "window": 10}, 10),
        ({"lengths": (3, 4)}, 25),
    ],
)
def test_useful_flops(shape, pairs):
    flops = [totals.useful_flops(Problem(d=D, pass_=p, **shape)) for p in ("forward", "both")]
    assert flops == [4 * pairs * D, 12 * pairs * D]


@pytest.mark.parametrize(
    ("shape", "bytes_per_column"),
    [
        ({"n": N}, 8 * N),
        ({"n": N, "heads": 8, "kv_heads": 2}, 2 * (2 * 8 + 2 * 2) * N),
        ({"n": N, "pass_": "backward"}, 16 * N),
        ({"n": N, "pass_": "both"}, 24 * N),
        ({"n": N, "dtype": "fp8"}, 5 * N),
        ({"n": 1, "n_kv": N, "kv_dtype": "fp8"}, 4 + 2 * N),
        ({"n": 1, "n_kv": N, "window": 100}, 4 + 4 * 100),
    ],
)
def test_compulsory_bytes(shape, bytes_per_column):
    assert totals.compulsory_bytes(Problem(d=D, **shape)) == bytes_per_column * D


def test_peak_memory():
    assert totals.peak_memory_bytes(schedule("flash2")) == 2 * 4 * N * D
    assert totals.peak_memory_bytes(schedule("naive")) == 2 * (4 * N * D + 2 * N * N)
    split = 2 * 4 * N * D + 5 * N * (2 * D + 4)
    assert totals.peak_memory_bytes(schedule("flash2", (128, 64, 5))) == split
    # S is freed before dP and dS exist, and P is kept.
    both = 2 * (8 * N * D + 3 * N * N) + 4 * N
    assert totals.peak_memory_bytes(schedule("naive", pass_="both")) == both
