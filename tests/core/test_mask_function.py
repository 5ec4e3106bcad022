"""Mask functions, against their own values on every pair and FlexAttention's counts."""

import csv
import random

import numpy as np
import pytest

import iosim
from iosim import BlockMask, InputError, Problem
from iosim.core.mask_function import read_mask
from iosim.perf.visits import block_counts, masked_visits, seen_keys

FUNCTIONS = (
    None,
    lambda b, h, q, kv: q >= kv,
    lambda b, h, q, kv: (kv < 40) | (q >= kv),
    lambda b, h, q, kv: abs(q - kv) < 1 + 30 * h,
    lambda b, h, q, kv: q // 50 == kv // (50 + 9 * b),
    lambda b, h, q, kv: (q * 2654435761 + kv * (h + 1) + b) % 997 == 0,
    lambda b, h, q, kv: kv >= 33,
    lambda b, h, q, kv: False,
)


def draw(rng):
    n = rng.randint(1, 200)
    n_kv, size = rng.choice((n, rng.randint(1, 200))), rng.choice((1, 5, 16, 32, 48))
    given = {"d": 8, "heads": 4, "kv_heads": 2, "mask": rng.choice(FUNCTIONS), "block_size": size}
    given |= rng.choice(({}, {"causal": True}, {"window": rng.randint(1, 150)}))
    given["top_left"] = rng.random() < 0.4
    if rng.random() < 0.25:
        return Problem(lengths=(7, n, 1), kv_lengths=(rng.choice((1, 7, 90)), n_kv, 1), **given)
    if rng.random() < 0.5:
        rows, columns, share = range(0, n, size), range(0, n_kv, size), rng.choice((0.2, 0.95))
        given["block_mask"] = BlockMask(
            [[rng.random() < share for _ in columns] for _ in rows], size
        )
    return Problem(n, n_kv=n_kv, batch=2, **given)


def pairs_of(p):
    """(heads, n, n_kv) for each sequence, from the definitions."""
    lengths = zip(p.lengths, p.kv_lengths, strict=True) if p.lengths else [(p.n, p.n_kv)] * p.batch
    for b, (n, n_kv) in enumerate(lengths):
        h, q, kv = np.indices((p.heads, n, n_kv))
        age = q - kv + (0 if p.top_left else n_kv - n)
        seen = ((age >= 0) | (not p.causal)) & (age < (p.window or np.inf))
        if p.block_mask:
            seen &= np.array(p.block_mask.table())[q // p.block_mask.size, kv // p.block_mask.size]
        yield seen & p.mask.function(b, h, q, kv) if p.mask else seen


def tile_sums(seen, height, width):
    padded = np.pad(seen, ((0, 0), (0, -seen.shape[1] % height), (0, -seen.shape[2] % width)))
    return padded.reshape(len(seen), -1, height, padded.shape[2] // width, width).sum((2, 4))


def test_counts_equal_those_of_every_pair():
    rng = random.Random(0)
    for _ in range(250):
        given = draw(rng)
        tables, size = list(pairs_of(given)), given.block_size
        squares = np.concatenate([tile_sums(seen, size, size).ravel() for seen in tables])
        full = (squares == size * size).sum()
        by_kv_head = [seen.reshape(2, -1, seen.shape[2]).any(1).sum() for seen in tables]
        for problem in (given, given.normal()):
            assert problem.domain.visible_pairs() == sum(seen.sum() for seen in tables), given
            assert seen_keys(problem.domain) == sum(by_kv_head), given
            assert block_counts(problem.domain) == (full, (squares > 0).sum() - full), given
        if given.mask:  # no tile is visited in vain
            tiles = rng.randint(1, 40), rng.choice((16, 48, 7))
            visited = sum(
                masked_visits(m, *tiles)[0] * heads for m, heads in given.domain.head_masks()
            )
            assert visited == sum((tile_sums(seen, *tiles) > 0).sum() for seen in tables), given


def test_blocks_equal_flex_attentions_own_counts(shared):
    masks = read_mask(str(shared / "masks.py"))
    rows = list(csv.DictReader((shared / "measurements/h100_flex.csv").read_text().splitlines()))
    assert len(rows) >= 18
    for row in rows:
        sizes = {name: int(row[name]) for name in ("n", "d", "batch", "heads")}
        counts = block_counts(Problem(**sizes, mask=masks[row["mask"]]).normal().domain)
        assert counts == (int(row["full_blocks"]), int(row["partial_blocks"])), row


@pytest.mark.parametrize(
    ("function", "flags"),
    [
        (lambda b, h, q, kv: True, {}),
        (lambda b, h, q, kv: q + 300 >= kv, {"causal": True}),
        (lambda b, h, q, kv: q >= kv, {"causal": True, "top_left": True}),
        (lambda b, h, q, kv: (q >= kv) & (q - kv < 99 + 0 * h), {"window": 99, "top_left": True}),
    ],
)
def test_a_function_that_draws_a_band_is_that_band(function, flags):
    shape = {"n": 700, "n_kv": 1000, "d": 64, "heads": 3}
    assert Problem(**shape, mask=function).normal() == Problem(**shape, **flags)


def test_it_is_evaluated_once_for_one_head_and_anew_for_each_problem():
    evaluated, reach = [], 100

    def near(b, h, q, kv):
        evaluated.append((kept := abs(q - kv) < reach).size)
        return kept

    for reach in (100, 7):
        evaluated.clear()
        result = iosim.compare(Problem(1000, 64, heads=16, mask=near), "h100", measure=False)
        assert result.tiled.cost.flops == 256 * 16 * (1000 * (2 * reach - 1) - reach * (reach - 1))
        assert result.tiled.cost.partial_blocks and sum(evaluated) == 1000**2 + 1


def test_too_many_pairs_are_refused_before_any_work():
    calls = []
    problem = Problem(2**15, 64, heads=32, mask=lambda b, h, q, kv: calls.append(1) or q > kv + h)
    with pytest.raises(InputError, match="34,359,738,368 pairs, and the limit"):
        iosim.predict(problem, "h100")
    assert calls == [1]


SOURCE = """
import sys
print("loading")
def good(b, h, q, kv): return abs(q - kv) < 8
def python_and(b, h, q, kv): return q >= kv and kv < 4
def numbers(b, h, q, kv): return q - kv
def nothing(b, h, q, kv): pass
def flat(b, h, q, kv): return (q >= kv).ravel()
def leaves(b, h, q, kv): sys.exit(0)
def two(q, kv): return q >= kv
"""


@pytest.fixture
def masks(tmp_path):
    (tmp_path / "masks.py").write_text(SOURCE)
    return tmp_path / "masks.py"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (":python_and", "ValueError in line 5"),
        (":numbers", "returned int64 values"),
        (":nothing", "returned None"),
        (":flat", "returned an array of (4096,)"),
        (":leaves", "SystemExit"),
        (":two", "no function 'two' of (b, h, q, kv). Choose one of: good,"),
        ("", "masks.py:NAME"),
    ],
)
def test_a_wrong_function_gets_a_clear_error(cli, masks, name, words):
    run = cli("predict --n 64 --d 64 --json --mask", f"{masks}{name}")
    assert (run.status, run.out) == (2, "")
    assert words in run.err and "Traceback" not in run.err


def test_a_shape_file_only_names_functions(cli, masks, tmp_path):
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("n,d,mask\n64,16,good\n64,16,\n")
    rows = cli("predict --json --shapes", shapes, "--mask", masks).json["rows"]
    assert [row["flops"] for row in rows] == [64 * (64 * 15 - 56), 64**3]
    assert "--mask FILE.py" in cli("predict --shapes", shapes).error
    shapes.write_text(f"n,d,mask\n64,16,{masks}:good\n")
    assert "loading" not in cli("predict --shapes", shapes).error


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, q, kv: (q >= kv) & ((q - kv < 300) | (kv < 4)),
        lambda b, h, q, kv: q // 450 == kv // 450,
        lambda b, h, q, kv: (kv % 500 == 77) | (q % 700 == 9),
        lambda b, h, q, kv: (q % 128 // 8 % 15 > 0) & (kv % 128 == 60),  # on no square's border
    ],
)
def test_a_sampled_count_says_so_and_finds_these_exactly(function, monkeypatch):
    shape = {"n": 1100, "n_kv": 1300, "d": 64, "mask": function}
    exact = iosim.predict(Problem(**shape), "h100")
    monkeypatch.setattr("iosim.core.patterns.MAX_BLOCKS", 1000)
    sampled = iosim.predict(Problem(**shape), "h100")
    assert sampled.to_dict() == exact.to_dict()
    assert {note.kind for note in sampled.notes} - {note.kind for note in exact.notes} == {
        "sampled"
    }
