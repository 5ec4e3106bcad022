"""The closed forms against the simulator, real processes and sums by hand."""

import importlib.util
import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iosim import Problem
from iosim.parallel import simulator
from iosim.parallel.blocks import Blocks
from iosim.parallel.layouts import STRATEGIES, Layout, candidates, divisors, why_invalid
from iosim.parallel.minimum import minimum_link_bytes
from iosim.parallel.simulator import simulate_layout
from iosim.parallel.steps import link_bytes, steps_of


@st.composite
def split_calls(draw):
    """A call, and a layout that divides it."""
    gpus, strategy = draw(st.sampled_from([1, 2, 3, 4, 6, 8])), draw(st.sampled_from([*STRATEGIES]))
    ulysses = {"ulysses": gpus, "split-cache": 1}.get(strategy)
    ulysses = ulysses or draw(st.sampled_from(divisors(gpus)))
    kv_heads = draw(st.sampled_from([*divisors(ulysses), 2 * ulysses]))
    heads = max(ulysses, kv_heads) * draw(st.integers(1, 2))
    sizes = st.integers(1, 3).map(lambda k: 2 * gpus * k)
    sizes = st.integers(1, 20) if strategy == "split-cache" else sizes
    lengths = kv_lengths = draw(st.lists(sizes, min_size=1, max_size=3))
    mask = draw(st.sampled_from([{}, {"causal": True}, {"window": draw(st.integers(1, 30))}]))
    if not (mask and STRATEGIES[strategy].circulates) and draw(st.booleans()):
        kv_lengths = [draw(sizes) for _ in lengths]
        mask["top_left"] = draw(st.booleans())
    shape = {"lengths": lengths, "kv_lengths": kv_lengths}
    if draw(st.booleans()):
        shape = {"n": lengths[0], "n_kv": kv_lengths[0], "batch": draw(st.integers(1, 4))}
    formats = [{}, {"dtype": "fp32"}, {"dtype": "fp8"}, {"kv_dtype": "fp8"}]
    shape |= draw(st.sampled_from([{}, {"d_v": 2}, {"d_v": 2, "latent": True}]))
    shape |= draw(st.sampled_from(formats)) | mask
    pass_ = draw(st.sampled_from(["forward", "backward", "both"]))
    problem = Problem(d=3, heads=heads, kv_heads=kv_heads, pass_=pass_, **shape)
    (layout,) = candidates(problem, gpus, strategy, ulysses)
    assert why_invalid(problem, layout) is None
    return problem, layout


@settings(max_examples=250)
@given(split_calls())
def test_the_simulator_counts_the_closed_form_and_computes_attention(case):
    found = simulate_layout(*case)
    assert found.link_bytes == link_bytes(steps_of(*case))
    assert found.error < 1e-12
    assert found.link_bytes >= minimum_link_bytes(case[0], case[1].gpus)


@settings(max_examples=200)
@given(split_calls())
def test_the_blocks_hold_every_visible_pair_once(case):
    problem, layout = case
    blocks, groups = Blocks(problem, layout), range(layout.groups)
    if layout.kind.circulates:
        calls = [
            c for g in groups for hop in range(blocks.hops + 1) for c in blocks.in_ring(g, hop)
        ]
    else:
        calls = [call for group in groups for call in blocks.gathered(group)]
    pairs = sum(block.pairs * count for call in calls for block, count in call)
    pairs *= problem.heads * layout.sequence_ways
    if layout.kind.splits_keys:  # each GPU is given the largest share
        assert pairs >= problem.domain.visible_pairs()
    else:
        assert pairs == problem.domain.visible_pairs()


@settings(max_examples=150)
@given(split_calls())
def test_repeated_steps_have_the_busiest_gpu_of_each_step(case):
    def most_pairs(step):
        each = (sum(call.domain.visible_pairs() for call in work.calls) for work in step.works)
        return max(each)

    problem, layout = case
    short, every = steps_of(problem, layout), steps_of(problem, layout, range(layout.groups))
    assert link_bytes(short) == link_bytes(every)
    short, every = (
        [most_pairs(s) for s in each for _ in range(s.repeats)] for each in (short, every)
    )
    assert len(short) == len(every)
    if not problem.window and problem.n == problem.n_kv and problem.lengths == problem.kv_lengths:
        assert short == every


@pytest.mark.parametrize("strategy", ["ring", "zigzag", "stripe"])
def test_a_few_hops_stand_for_a_long_ring_under_a_window(strategy):
    problem = Problem(d=64, lengths=[2**11 * k for k in range(1, 13)], window=4096)
    layout = Layout(strategy, 256)
    blocks, steps = Blocks(problem, layout), steps_of(problem, layout, [255])
    each = [call for hop in range(blocks.hops + 1) for call in blocks.in_ring(255, hop)]
    exact = sum(blocks.kernel_problem(call, "forward").domain.visible_pairs() for call in each)
    found = sum(s.repeats * c.domain.visible_pairs() for s in steps for c in s.works[0].calls)
    assert len(steps) < 32 and found == pytest.approx(exact, 0.03)


@pytest.mark.parametrize("pass_", ["forward", "backward", "both"])
def test_a_grid_has_the_sides_with_the_fewest_bytes_in_its_pass(pass_):
    for gpus, heads in product((8, 24, 60), (1, 2, 3, 5)):
        problem = Problem(120, 8, heads=heads, kv_heads=1, pass_=pass_)
        grids = [Layout("grid", gpus, key_ways=ways) for ways in divisors(gpus)[1:]]
        chosen, *every = (
            link_bytes(steps_of(problem, each))
            for each in candidates(problem, gpus, "grid") + grids
        )
        assert chosen <= 1.03 * min(every)  # it leaves the log-sum-exps out of its choice


def test_a_ring_that_passes_nothing_merges_nothing():
    (step,) = steps_of(Problem(64, 8, window=1), Layout("ring", 4))
    assert not step.exchanges and not any(work.merged_bytes for work in step.works)


def test_the_simulator_notices_a_wrong_merge(monkeypatch):
    monkeypatch.setattr(simulator, "_merged", lambda shards: shards[0])
    assert simulate_layout(Problem(8, 2), Layout("ring", 4)).error > 0.01


def test_bytes_by_hand():
    """One tensor of 64k tokens and one head is 16 MiB."""

    def mib(layout, **more):
        problem = Problem(**{"n": 2**16, "d": 128, "heads": 32, "kv_heads": 8} | more)
        return link_bytes(steps_of(problem, layout)) / 2**24

    assert mib(Layout("ring", 8)) == mib(Layout("all-gather", 8)) == 7 * 16
    assert mib(Layout("ring", 8), pass_="backward") == 7 * 16 + 8 * 32
    assert mib(Layout("ring", 8), window=2**13 + 1) == 16
    assert mib(Layout("ring", 8), window=2**13 + 2) == 32
    assert mib(Layout("ulysses", 8, 8)) == (64 + 16) * 7 / 8
    assert mib(Layout("ulysses", 32, 32)) == (64 + 64) * 31 / 32
    assert mib(Layout("zigzag", 32, 8)) == 70 + 3 * 16
    assert mib(Layout("grid", 16, key_ways=2)) == 7 * 16 + 64 + 0.5
    decode = Layout("split-cache", 8, key_ways=8)
    assert mib(decode, n=1, n_kv=10**6 + 1) * 2**24 == 7 * 32 * (256 + 256 + 4)


@pytest.mark.skipif(
    not (importlib.util.find_spec("torch") and Path("/proc/self/io").exists()),
    reason="it needs PyTorch, and Linux's count of the bytes that a process writes",
)
def test_real_processes_send_the_closed_form(tmp_path):
    script = Path(__file__).with_name("gloo_ranks.py")
    subprocess.run([sys.executable, script, tmp_path], check=True, timeout=300)
    ranks = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert np.shape(ranks) == (4, 4, 5)
    for rows in zip(*ranks, strict=True):
        (strategy, *_), (pass_, *_), received, written, errors = zip(*rows, strict=True)
        problem = Problem(512, 32, heads=8, kv_heads=2, causal=True, pass_=pass_)
        counted = link_bytes(steps_of(problem, *candidates(problem, 4, strategy)))
        assert sum(received) == counted
        assert counted <= sum(written) < 1.02 * counted  # the sockets also carry gloo's headers
        assert max(errors) < 0.02
