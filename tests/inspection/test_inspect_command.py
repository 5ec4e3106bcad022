import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import triton

import iosim
from benchmarks.collect import triton_styles as styles
from iosim import inspection

FILE = Path(__file__).with_name("users_file.py")
ROW_BYTES = 4096 * 256 * 2
inspect = partial(iosim.inspect, gpu="h100", seconds=0, measure=False)


@pytest.fixture
def run(cli):
    return lambda name, flags="": cli(
        f"inspect {FILE}:{name} --gpu h100 --no-measure --seconds 0 {flags}"
    )


def line_of(text):
    return next(i for i, line in enumerate(FILE.read_text().splitlines(), 1) if text in line)


def test_the_disassemblers_warnings_do_not_reach_the_user(tmp_path, monkeypatch, capfd):
    noisy, ran = tmp_path / "nvdisasm", tmp_path / "ran"
    real = triton.knobs.nvidia.nvdisasm.path
    noisy.write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && touch "{ran}" && echo "old format" >&2\nexec "{real}" "$@"\n'
    )
    noisy.chmod(0o755)
    monkeypatch.setenv("TRITON_NVDISASM_PATH", str(noisy))
    inspect(runpy.run_path(str(FILE))["twice"])
    assert ran.exists() and "old format" not in capfd.readouterr().err


def test_launches_share_l2_and_pytorchs_work_is_named(run):
    result = run("twice", "--json")
    first, second = result.json["launches"]
    assert (first["kernel"], first["grid"]) == ("rows", [4096])
    assert (first["hbm_read_bytes"], second["hbm_read_bytes"]) == (ROW_BYTES, 0)
    assert result.json["l2_read_bytes"] == result.json["compulsory_bytes"] == 2 * ROW_BYTES
    assert result.json["predicted_us"] == pytest.approx(
        first["predicted_us"] + second["predicted_us"]
    )
    assert "left out: softmax" in result.json["notes"][0] and "own words" in result.err
    cost = iosim.predict(iosim.Problem(128, 64), "h100").to_dict()
    assert cost.keys() - result.json.keys() == {"member", "tile_q", "tile_k", "splits"}


def test_the_sheet_has_bytes_by_argument_and_by_line_and_a_chart(run, tmp_path):
    text = run("copy", f"--out {tmp_path}/tiles.svg").out
    assert f"users_file.py:{line_of('tl.store(Y')}  store Y" in text
    assert max(map(len, text.splitlines())) <= 80
    assert "Tiles of X" in (tmp_path / "tiles.svg").read_text()


def test_l2_reads_that_l1_changes_are_called_predicted(run):
    counted, predicted = run("copy").out.split("Predicted")
    assert "  L2 reads" in counted and "before L1" not in counted
    counted, predicted = run("one_row_again").out.split("Predicted")
    assert "before L1" in counted and "  L2 reads" not in counted and "\n  L2 reads" in predicted
    found = run("one_row_again", "--json").json
    assert found["depends_on_l1"] and found["loaded_bytes"] == ROW_BYTES + 4096 * 32
    assert found["l2_read_bytes"] < ROW_BYTES / 10


def test_a_copy_of_a_compiled_file_is_named_as_itself(run, cli, tmp_path):
    (tmp_path / "moved.py").write_text(FILE.read_text())
    for found in run("copy"), cli(f"inspect {tmp_path}/moved.py:copy --seconds 0 --no-measure"):
        assert ("moved.py:2" in found.out) != ("users_file.py:2" in found.out)
    assert "moved.py:2" in found.out


@pytest.mark.parametrize(
    ("name", "words", "is_wider"),
    [("computed", "is taken to be random", True), ("by_top_k", "of random inputs", True),
     ("stray", "reaches outside X", False)],
)  # fmt: skip
def test_nothing_is_guessed_in_silence(run, name, words, is_wider):
    plain, found = run("copy", "--json").json, run(name, "--json").json
    assert words in found["notes"][0] and found["notes"][1:] == plain["notes"]
    assert found["l2_read_bytes"] >= 0.9 * ROW_BYTES and found["hbm_read_bytes"] >= ROW_BYTES
    spans = [one["predicted_high_us"] / one["predicted_us"] for one in (plain, found)]
    assert (spans[1] > 1.1 * spans[0]) == is_wider == (found["evidence"] == "unchecked")


@pytest.mark.parametrize(
    ("name", "words", "at"),
    [
        ("endless", "cannot follow a loop", "while tl.load"),
        ("assembly", "cannot follow inline assembly", "inline_asm"),
        ("uneven", "does not compile for h100: arange's range must be a power of 2", "(0, 100)"),
        ("raises", "raised KeyError", '{}["key"]'),
        ("idle", "launched no Triton kernel", None),
        ("rows", "Its functions are: halves, copy", None),
    ],
)
def test_a_refusal_is_one_line_with_the_users_own(run, name, words, at):
    error = run(name).error
    assert words in error and (not at or f"users_file.py:{line_of(at)}" in error)


def test_the_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setattr(inspection, "find_spec", lambda name: name != "triton")
    assert "needs triton. Run `pip install triton`." in run("copy").error


def test_a_backward_pass_is_caught_and_nothing_stays_patched():
    before = torch.cuda.is_available, triton.JITFunction.run, torch.get_rng_state().tolist()
    assert len(inspect(runpy.run_path(str(FILE))["both_passes"]).launches) == 2
    assert before == (
        torch.cuda.is_available,
        triton.JITFunction.run,
        torch.get_rng_state().tolist(),
    )


def test_an_autotuners_configurations_are_ranked(run):
    (launch,) = run("tuned", "--seconds 600 --json").json["launches"]
    ranks = [(row["arguments"]["BLOCK"], row["state"]) for row in launch["configurations"]]
    assert ranks == [(4096, "predicted"), (32, "predicted"), (24, "cannot run")]
    assert launch["grid"] == [512]


def test_the_shape_adds_the_minimum_and_the_best_kernel():
    problem = iosim.Problem(4096, 128, heads=16)
    found = inspect(styles.planted, 4096, 16, problem=problem)
    assert found.flops == 4 * 16 * 4096**2 * 128
    assert found.compulsory_bytes == iosim.predict(problem).compulsory_bytes
    assert found.compulsory_bytes < found.minimum_bytes < found.l2_read_bytes == 1_090_519_040
    assert found.best_kernel["predicted_us"] < found.predicted_us
    assert (found.launches[0].instruction, found.launches[0].stages) == ("wgmma", 3)


@pytest.mark.parametrize(("gpu", "instruction"), [("mi300x", "MFMA"), ("b200", "tcgen05")])
def test_another_card_gets_its_own_code(gpu, instruction):
    found = inspect(partial(styles.planted, 512, 2, d=64, stages=2, warps=4), gpu=gpu)
    (launch,) = found.launches
    assert instruction in launch.instruction and 32 < launch.registers <= 512
    assert found.l2_read_bytes == 2 * 128 * 512 * (1 + 2 * 4) and found.evidence == "unchecked"
    assert found.executed_flops == found.flops == 4 * 2 * 512**2 * 64


def test_tensors_larger_than_this_machines_memory_are_never_filled():
    found = inspect(partial(styles.unfused, 65536, 64, 4, warps=4))
    scores = 4 * 65536**2 * 2
    rows = [row for launch in found.launches for row in launch.arguments if row.name != "spills"]
    assert found.sampled and all(row.hbm_write_bytes <= row.l2_write_bytes for row in rows)
    assert sum(sum(row[-2:]) for row in rows) == pytest.approx(4 * scores, rel=0.01)
