"""The slowing at the power limit, and the figures that no card can reach."""

import csv
import random
from pathlib import Path

import numpy as np
import pytest

import iosim
from iosim import Problem

DATA = Path(__file__).resolve().parents[2] / "benchmarks" / "data"
SIZES = ("n", "d", "n_kv", "batch", "heads", "kv_heads")
PREFILL = Problem(8192, 128, heads=32)


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def slowdown_error(row, kernel, burst, loop):
    sizes = {name: int(row[name]) for name in SIZES}
    problem = Problem(**sizes, causal=row["causal"] == "1", dtype=row["dtype"], pass_=row["pass"])
    cost = iosim.predict(problem, "h100", kernel)
    return abs(cost.sustained_us / cost.predicted_us * float(row[burst]) / float(row[loop]) - 1)


def assert_within_target(errors):
    assert np.median(errors) <= 0.025
    assert np.percentile(errors, 90) <= 0.06


def test_the_slowing_on_loops_that_were_not_fitted():
    loops = rows(DATA / "power/power_test_h100.csv")
    slowed = [row for row in loops if float(row["sustained_us"]) > 1.04 * float(row["time_us"])]
    for some in (loops, slowed):
        assert_within_target(
            [slowdown_error(r, r["impl"], "time_us", "sustained_us") for r in some]
        )


def test_the_slowing_of_full_cards_in_the_reference_loops(shared):
    kernels = {"flash_attn": "flash-attn", "cudnn": "torch-cudnn", "ours": "tiled"}
    assert_within_target(
        [
            slowdown_error(row, kernel, f"{column}_us", f"sustained_{column}_us")
            for row in rows(shared / "measurements" / "h100_sustained.csv")
            for column, kernel in kernels.items()
        ]
    )


def test_a_call_slows_by_itself_as_the_recorded_loops_do():
    """A loop of so many milliseconds stands for one call that long."""
    for row in rows(DATA / "power/power_onset_h100.csv"):
        one = iosim.predict(Problem(8192, int(row["d"]), heads=16), "h100", row["impl"])
        calls = round(1e3 * float(row["loop_ms"]) / float(row["mean_us"]))
        long = iosim.predict(Problem(8192, int(row["d"]), heads=16 * calls), "h100", row["impl"])
        measured = float(row["mean_us"]) / float(row["time_us"])
        assert long.predicted_us / long.burst_us == pytest.approx(measured, abs=0.06), row
        assert one.predicted_us == one.burst_us


def test_a_call_of_many_seconds_runs_at_the_sustained_rate():
    cost = iosim.predict(Problem(2**20, 128, heads=16), "h100")
    assert cost.predicted_us == pytest.approx(cost.sustained_us, rel=0.002)
    assert cost.predicted_us == pytest.approx(12.52e6, rel=0.02)  # that call, timed on an H100


@pytest.mark.parametrize(
    "problem", [Problem(1, 128, n_kv=32768, batch=8, heads=32, kv_heads=8), Problem(512, 64)]
)
def test_waiting_for_hbm_or_leaving_sms_idle_costs_no_clock(problem, cli):
    cost = iosim.predict(problem, "h100")
    assert cost.sustained_us == pytest.approx(cost.predicted_us, rel=0.005)
    assert "long loop" not in repr(cost)


def test_the_time_in_a_loop_is_shown_where_it_differs(cli):
    call = "--n 8192 --d 128 --heads 32 --gpu h100"
    assert "time in a long loop" in cli(f"predict {call}").out
    assert "time in a long loop" in cli(f"compare {call} --no-measure --details").out
    assert "700 W" in cli(f"predict {call} --explain").out.replace("\n  ", " ")
    figures = cli(f"predict {call} --json").json
    assert 1.09 < figures["sustained_us"] / figures["predicted_us"] < 1.17


def test_more_power_never_slows_a_loop():
    factors = ("0.5x", "0.8x", "1x", "1.3x", "2x", "4x")
    costs = [iosim.predict(PREFILL, "h100", gpu_set={"power_w": f}) for f in factors]
    times_us = [cost.sustained_us for cost in costs]
    assert times_us == sorted(times_us, reverse=True)
    assert costs[-1].sustained_us == costs[-1].predicted_us


def test_no_time_or_range_is_below_the_roofline():
    rng = random.Random(24)
    for _ in range(300):
        n_kv, kv_heads = round(2 ** rng.uniform(5, 16)), rng.choice((1, 2, 8, 32))
        pass_ = rng.choice(("forward", "forward", "backward"))
        problem = Problem(
            rng.choice((1, n_kv)) if pass_ == "forward" else n_kv,
            rng.choice((64, 128, 256)),
            n_kv=n_kv,
            batch=rng.choice((1, 3, 16)),
            heads=kv_heads * rng.choice((1, 4)),
            kv_heads=kv_heads,
            pass_=pass_,
        )
        card = rng.choice(("h100", "h200", "a100-80gb", "b200", "rtx4090", "rtx5090", "l40s"))
        cost = iosim.predict(problem, card, rng.choice(("tiled", "naive", "torch-flash")))
        assert cost.roofline_us <= cost.predicted_low_us <= cost.predicted_us, (problem, card)
        assert cost.predicted_us <= cost.sustained_us <= 1.2 * cost.predicted_us


@pytest.mark.parametrize(("pass_", "forwards"), [("forward", 1), ("backward", 2.5), ("both", 3.5)])
def test_the_papers_count_of_flops(pass_, forwards, cli):
    call = f"predict --n 4096 --d 128 --heads 16 --gpu h100 --pass {pass_}"
    figures = cli(f"{call} --json").json
    flops = forwards * 4 * 4096**2 * 128 * 16
    assert figures["paper_tflops"] == pytest.approx(flops / figures["predicted_us"] / 1e6)
    assert ("2.5" in cli(call).out.split("TFLOP/s", 1)[1]) == (pass_ != "forward")
