import ast
import operator
import random
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import iosim
from iosim.app import output
from iosim.gpu import counters, sources
from iosim.hardware.datasheet import load_gpu, write_gpu
from iosim.studies.answer import answer
from iosim.studies.cost_tables import comparison_sheet
from iosim.studies.explain import explain_comparison

SHAPE = "--n 4096 --d 128"
COST_KEYS = {
    *("flops", "textbook_bytes", "sram_bytes", "l2_read_bytes", "l2_write_bytes", "hbm_bytes"),
    *("compulsory_bytes", "peak_memory_bytes", "predicted_us", "limited_by"),
}


def measured(result):
    sides = result["algorithms"]
    return [(sides[s]["measured_us"], sides[s]["measured_source"]) for s in ("naive", "tiled")]


@pytest.fixture
def on_record(cli, card, recordings):
    """The headline shape, recorded on an H100 that has since been taken out."""
    assert not cli(f"bench {SHAPE} --algorithm naive,tiled --out", recordings / "h100.csv").status
    card.name = "NVIDIA H200"


def test_without_a_gpu_it_says_so_and_predicts(cli, no_gpu, recordings):
    run = cli(f"compare {SHAPE} --json")
    naive, tiled = run.json["algorithms"].values()
    assert (run.json["gpu"], run.json["problem"]["n_kv"]) == ("h100", 4096)
    assert naive.keys() >= COST_KEYS and tiled.keys() >= COST_KEYS
    assert naive["textbook_bytes"] == 138_412_032
    assert naive["flops"] == tiled["flops"] == 4 * 4096 * 4096 * 128
    assert naive["times_minimum"] > tiled["times_minimum"] > 1
    speedup = naive["predicted_us"] / tiled["predicted_us"]
    assert run.json["speedup"] == {"predicted": speedup, "measured": None}
    assert measured(run.json) == [(None, None)] * 2
    assert "No NVIDIA driver" in run.err


def test_with_the_card_present_it_measures(cli, card):
    result = cli(f"compare {SHAPE} --json").json
    tiled = result["algorithms"]["tiled"]
    assert measured(result) == [(50, "live"), (20, "live")]
    assert result["speedup"]["measured"] == 2.5
    assert tiled["error"] == pytest.approx(tiled["predicted_us"] / 20 - 1)
    assert "2.50x measured live" in " ".join(cli(f"compare {SHAPE}").out.split())


def test_a_measurement_never_changes_the_prediction(cli, card, recordings):
    live, alone = (cli(f"compare {SHAPE} --json {flag}").json for flag in ("", "--no-measure"))
    assert len(card.timed) == 2
    assert live["speedup"]["predicted"] == alone["speedup"]["predicted"]


def test_another_card_is_never_timed_in_place_of_the_one_asked_for(cli, card, recordings):
    run = cli(f"compare {SHAPE} --gpu a100-80gb --json")
    assert (card.timed, measured(run.json)) == ([], [(None, None)] * 2)
    assert "--gpu h100" in " ".join(run.json["notes"])


def test_a_card_without_a_file_is_not_taken_for_the_default(cli, card, recordings):
    card.name = "NVIDIA GeForce RTX 3060"
    result = cli(f"compare {SHAPE} --json").json
    assert (result["gpu"], card.timed) == ("h100", [])
    assert "iosim calibrate" in " ".join(result["notes"])


def test_a_recorded_result_is_labelled(cli, on_record):
    result = cli(f"compare {SHAPE} --gpu h100 --json").json
    assert measured(result) == [(50, "recorded"), (20, "recorded")]
    text = cli(f"compare {SHAPE} --gpu h100").out
    assert "2.50x recorded on NVIDIA H100 80GB HBM3" in " ".join(text.split())
    assert "stale" not in text


@pytest.mark.parametrize(
    "flags",
    ["--gpu h200", "--gpu h100-pcie"]
    + [f"--gpu h100 {flag}" for flag in ("--causal", "--dtype bf16", "--batch 2", "--pass both")],
)
def test_a_recorded_result_is_only_for_its_card_and_shape(cli, on_record, flags):
    assert measured(cli(f"compare {SHAPE} {flags} --no-measure --json").json) == [(None, None)] * 2


def test_a_recorded_result_is_not_for_other_tiles_or_an_edited_card(cli, on_record, tmp_path):
    tiles = cli(f"compare {SHAPE} --gpu h100 --tile-q 32 --tile-k 32 --json").json
    assert measured(tiles) == [(50, "recorded"), (None, None)]
    write_gpu(replace(load_gpu("h100"), sms=66), tmp_path / "half.toml")
    edited = cli(f"compare {SHAPE} --json --gpu", tmp_path / "half.toml").json
    assert measured(edited) == [(None, None)] * 2


def test_a_changed_kernel_makes_its_result_stale(cli, on_record, monkeypatch):
    monkeypatch.setattr(sources, "kernel_hash", lambda schedule: "changed")
    text = " ".join(cli(f"compare {SHAPE} --gpu h100").out.split())
    assert "20.0 us (stale)" in text and "HBM3, with older kernels)" in text
    assert cli(f"compare {SHAPE} --gpu h100 --json").json["algorithms"]["tiled"]["measured_stale"]


def test_when_naive_does_not_fit_tiled_is_still_measured(cli, card):
    result = cli("compare --n 262144 --d 128 --json").json
    needed_bytes = result["algorithms"]["naive"]["peak_memory_bytes"]
    assert measured(result) == [(None, None), (20, "live")]
    assert needed_bytes >= 2 * 262144**2 * 2
    assert sum(f"{needed_bytes:,} bytes" in note for note in result["notes"]) == 1


def test_a_wrong_kernel_output_fails_the_command(cli, card):
    card.errors[4096] = iosim.CheckError("The output is wrong.")
    assert cli(f"compare {SHAPE}") == (1, "", "error: The output is wrong.\n")


def test_counters_stand_beside_the_prediction(cli, card, monkeypatch):
    found = counters.Counters(1, 3_000_000, 500_000, 68_000_000, 1, 1_000_000)
    monkeypatch.setattr(counters, "read_counters", lambda schedules: [None, found])
    assert re.search(r"through HBM +- +3.50 MB", cli(f"compare {SHAPE} --counters").out)


def test_without_counters_it_carries_on_with_timings(cli, card, monkeypatch):
    def refuse(schedules):
        raise counters.CountersUnavailableError("Install Nsight Compute.")

    monkeypatch.setattr(counters, "read_counters", refuse)
    run = cli(f"compare {SHAPE} --counters --json")
    assert run.json["speedup"]["measured"] == 2.5
    assert "Install Nsight Compute." in run.err


def test_backward_reports_the_trade(cli, no_gpu):
    text = " ".join(cli(f"compare {SHAPE} --heads 16 --pass backward --details").out.split())
    recomputed_scores = 2 * 4096 * 4096 * 128 * 16
    assert f"HBM traffic saved, {recomputed_scores / 1e9:.1f} GFLOP added" in text


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--heads 32", "bandwidth of HBM. Tiled moves 35"),
        ("--algorithm flash1", ", but is limited by having too few blocks"),
        ("--n 1 --n-kv 4k --batch 64 --heads 8", "about as many bytes through HBM, and is limited"),
        ("--n 256k", "if naive fitted in memory"),
    ],
)
def test_it_leads_with_the_answer(cli, no_gpu, flags, why):
    first = " ".join(cli(f"compare {SHAPE} {flags}").out.split("\n\n")[0].split())
    gain = cli(f"compare {SHAPE} {flags} --json").json["speedup"]["predicted"]
    factor, word = re.match(r"Tiled attention is ([\d.]+)x (faster|slower)", first).groups()
    assert float(factor) == pytest.approx(gain if word == "faster" else 1 / gain, rel=0.01)
    assert why in first


def test_a_tie_is_neither_faster_nor_slower(no_gpu, recordings):
    comparison = iosim.compare(iosim.Problem(n=4096, d=128), gpu="h100", measure=False)
    assert "is as fast as naive (" in answer(replace(comparison, naive=comparison.tiled))


@pytest.mark.parametrize("seed", range(24))
def test_one_screen_whose_sentence_agrees_with_its_table(cli, no_gpu, seed):
    rng = random.Random(seed)
    flags = (
        f"--n {2 ** rng.randint(7, 18)} --d {rng.choice((64, 128))} --heads {rng.choice((1, 32))}"
    )
    flags += f" --gpu {rng.choice(('h100', 'b200', 't4', 'l40s'))}"
    flags += rng.choice(("", " --causal", " --pass both", " --window 100", " --warm-l2"))
    text, result = cli(f"compare {flags}").out, cli(f"compare {flags} --json").json
    assert len(text.splitlines()) <= 24
    naive, tiled = result["algorithms"].values()
    sentence = " ".join(text.split("\n\n")[0].split())
    of_naive, of_tiled = re.search(r"Naive is limited by (.*?)[.,] .* by (.*)", sentence).groups()
    words = [{"latency": "waiting"}.get(s["limited_by"], s["limited_by"]) for s in (naive, tiled)]
    assert words[0] in of_naive and ("that too" if words[0] == words[1] else words[1]) in of_tiled
    if saving := re.search(r"([\d.,]+)x fewer bytes", sentence):
        keys = ("hbm_bytes",) if words[0] == "HBM" else ("l2_read_bytes", "l2_write_bytes")
        ratio = sum(map(naive.get, keys)) / sum(map(tiled.get, keys))
        assert float(saving[1].replace(",", "")) == pytest.approx(ratio, rel=0.01)


def test_notes_that_do_not_fit_are_counted_and_the_gravest_stays(cli, no_gpu):
    flags = "--n 256k --d 128 --heads 32 --pass both --gpu b200"
    screen, everything = (cli(f"compare {flags} {more}").out for more in ("", "--details"))
    assert "naive does not fit" in screen and re.search(r"--details shows \d more notes", screen)
    assert "so it is loose" in everything and "so it is loose" not in screen


def test_where_no_bound_applies_no_minimum_is_shown(no_gpu):
    result = iosim.compare(iosim.Problem(4096, 128), "h100")
    sides = {name: replace(side, minimum_bytes=None) for name, side in result.algorithms.items()}
    other = replace(result, **sides, names=("softmax", "linear"))
    assert repr(other).startswith("Linear attention is")
    text = "".join([repr(other), *comparison_sheet(other), *explain_comparison(other)])
    assert "minimum" not in text and "No schedule" not in text
    assert other.to_dict()["algorithms"]["linear"]["times_parallel_minimum"] is None


@pytest.mark.parametrize("command", ["compare", "predict", "kernels", "simulate --count-only"])
def test_iosims_kernel_is_not_taken_for_the_library(cli, no_gpu, command):
    assert "iosim's flash3" in cli(f"{command} --n 2048 --d 128 --heads 16 --gpu h100").out
    assert "iosim's own kernels here: flash3" in cli(f"tune {SHAPE} --gpu h100").out
    assert "iosim's" not in cli(f"predict {SHAPE} --algorithm flash-attn").out


def test_it_says_why_hbm_traffic_is_below_the_compulsory(cli, no_gpu):
    for command in ("compare --details", "predict"):
        text = " ".join(cli(f"{command} {SHAPE}").out.split())
        assert "1.05 MB of the output is still in L2 when the call ends" in text
    assert "stays in a warm L2" in " ".join(cli(f"predict {SHAPE} --warm-l2").out.split())
    assert "less than the compulsory" not in cli("predict --n 4k --d 128 --algorithm naive").out


@pytest.mark.parametrize(
    ("flags", "sms"),
    [
        ("--algorithm flash2 --tile-q 128 --tile-k 64 --splits 4", 128),
        ("--algorithm flash2 --tile-q 128 --tile-k 64", 32),
        ("--algorithm flash1 --heads 3", 3),
        ("--heads 32 --causal --pass both", 132),
    ],
)
def test_the_minimum_for_the_sms_in_use(cli, no_gpu, flags, sms):
    tiled = cli(f"compare {SHAPE} {flags} --json").json["algorithms"]["tiled"]
    shape = re.sub(r"--(algorithm|tile-.|splits) \w+", "", flags)
    bound = cli(f"bound {SHAPE} {shape} --sms {sms} --json").json["lower_bound"]
    assert (tiled["parallel_sms"], tiled["parallel_minimum_bytes"]) == (sms, 2 * bound)
    assert tiled["times_minimum"] >= tiled["times_parallel_minimum"] > 1


def test_a_kernel_below_the_minimum_for_even_shares_is_said_to_share_unevenly(cli, no_gpu):
    flags = "--d 64 --algorithm flash2 --tile-q 256 --tile-k 64 --lengths 512" + ",1" * 130
    assert cli(f"compare {flags} --json").json["algorithms"]["tiled"]["times_parallel_minimum"] < 1
    assert "which here they do not" in " ".join(cli(f"compare {flags} --details").out.split())


def value_of(formula):
    operations = {ast.Add: operator.add, ast.Mult: operator.mul, ast.Pow: operator.pow}
    operations[ast.Sub] = operator.sub

    def value(node):
        if isinstance(node, ast.Constant):
            return node.value
        return operations[type(node.op)](value(node.left), value(node.right))

    python = formula.replace(",", "").replace("x", "*").replace("^", "**")
    return value(ast.parse(python, mode="eval").body)


@pytest.mark.parametrize("flags", ["", "--heads 6 --batch 2", "--causal --pass both", "--n-kv 999"])
def test_the_explained_arithmetic_is_right(cli, no_gpu, flags):
    text = cli(f"compare {SHAPE} {flags} --explain").out
    sums = re.findall(r"= ([\d(][-\d,x+^() ]+) = ([\d,]+)$", text.replace("\n    ", " "), re.M)
    assert len(sums) >= 14
    assert [value_of(formula) for formula, _ in sums] == [value_of(total) for _, total in sums]
    assert max(map(len, text.split("\n"))) <= 80


def test_a_name_stays_text_in_the_terminal_and_in_jupyter(no_gpu):
    gpu = replace(load_gpu("t4"), name="<script>[red]\x1b[2J")
    for result in (iosim.compare, iosim.predict):
        shown = result(iosim.Problem(512, 64), gpu)
        assert "<script>[red]\\x1b[2J" in repr(shown)
        assert "&lt;script&gt;" in shown._repr_html_() and "<script>" not in shown._repr_html_()


def test_long_work_says_that_it_goes_on(cli, card, monkeypatch):
    monkeypatch.setattr(output, "_LOG_EVERY_S", 0.01)
    monkeypatch.setattr(card, "timed", SimpleNamespace(append=lambda schedule: time.sleep(0.1)))
    assert "Comparing: 0 s so far" in cli(f"compare {SHAPE}").err


@pytest.mark.parametrize("say", [output.note, output.error])
def test_a_line_is_one_write_so_that_progress_from_another_thread_cannot_split_it(say, monkeypatch):
    written = []
    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=written.append))
    say("Drawing: 1 of 2")
    (line,) = filter(None, written)
    assert line.endswith("Drawing: 1 of 2\n")


def test_a_warm_l2_is_named_and_gets_no_headline_ratio_to_almost_nothing(cli):
    text = cli("compare --n 2048 --d 128 --heads 2 --gpu h100 --no-measure --warm-l2").out
    assert "fp16, warm L2, forward" in text and re.search(r"^through HBM.*B$", text, re.M)


def test_a_note_about_one_side_says_which(cli):
    flags = "--linear plain --n 4096 --d 128 --heads 32 --pass both --gpu h100 --details"
    lines = cli(f"compare {flags} --no-measure").out.splitlines()
    assert any(line.startswith("(naive) The constants rest on") for line in lines)
    assert any(line.startswith("No backward pass of linear-fused") for line in lines)
