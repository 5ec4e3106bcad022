import csv
import errno
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iosim
from iosim.algorithms import ALGORITHMS
from iosim.app.sweep import sizes
from iosim.core.measurements import read_rows
from iosim.errors import CheckError, InputError
from iosim.formats import files
from iosim.hardware.datasheet import load_gpu
from iosim.studies.sweep.rows import Predictor, folds_heads

CLI = Path(__file__).parents[2] / "cli.py"
SMALL = "sweep --n 256:1024:256 --d 64 --algorithm naive,tiled --gpu h100"


def read(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("512", [512]),
        ("64, 128", [64, 128]),
        ("512:2048:512", [512, 1024, 1536, 2048]),
        ("512:2000:512", [512, 1024, 1536]),
        ("1:3", [1, 2, 3]),
        ("256:1024:x2", [256, 512, 1024]),
        ("1,8:24:8", [1, 8, 16, 24]),
    ],
)
def test_a_flag_takes_lists_and_inclusive_ranges(text, values):
    assert sizes(text, "n") == values


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--n 4096:512:512 --d 64", "does not rise"),
        ("--n 1:9:0 --d 64", "does not rise"),
        ("--n 1:9:x1 --d 64", "does not rise"),
        ("--n 1.5 --d 64", "whole numbers"),
        ("--n 0:9 --d 64", "n is 0"),
        ("--n 0:9:x2 --d 64", "n is 0"),
        ("--n 8 --d 64 --kv-heads 0", "kv_heads is 0"),
        ("--n 8 --d 64 --tile-q 0", "--tile-q is 0"),
        ("--n 8 --d 64 --m 1", "--m is 1"),
        ("--n 8", "d is missing"),
        ("--d 8", "n is missing"),
        ("--n 8 --d 64 --dtype fp16,int3", "Unknown dtype"),
        ("--n 8 --d 64 --gpu h100,h300", "Unknown GPU"),
        ("--n 8 --d 64 --algorithm ,", "no values"),
        ("--n 8 --d 64 --heads 12 --kv-heads 5,7", "not divisible"),
        ("--n 8 --d 64 --counters", "Add --measure"),
        ("--n 1:999999999999999999 --d 64", "limit of 500,000"),
        ("--n 1:1000 --d 1:1000 --batch 1:1000 --heads 1:1000", "limit of 500,000"),
        ("--n 1:500001 --d 64", "limit of 500,000"),
    ],
)
def test_bad_input_gets_one_line(cli, flags, words):
    assert words in cli(f"sweep {flags}").error


def test_an_endless_axis_is_refused():
    with pytest.raises(InputError, match="limit"):
        iosim.sweep(n=itertools.count(1), d=64)
    with pytest.raises(InputError, match="Cannot sweep head_dim"):
        iosim.sweep(n=64, head_dim=64)


def test_each_combination_has_the_row_that_predict_gives():
    axes = {"n": np.array([100, 4096]), "heads": range(1, 3), "causal": [False, True]}
    axes |= {"gpu": ["H100", "t4"], "algorithm": ["naive", "split-kv", "torch-flash"]}
    frame = iosim.sweep(d=64, **axes)
    assert len(frame.drop_duplicates(["n", "heads", "causal", "gpu", "impl"])) == len(frame) == 48
    for row in frame[frame.error.isna()].to_dict("records"):
        problem = iosim.Problem(row["n"], 64, heads=row["heads"], causal=row["causal"])
        expected = iosim.predict(problem, row["gpu"], row["impl"]).to_dict()
        assert all(row[key] == value for key, value in expected.items() if value is not None)
    naive = frame.query("impl == 'naive' and heads == 1")
    assert (naive.textbook_bytes == 2 * (4 * naive.n**2 + 4 * naive.n * 64)).all()


@settings(max_examples=60)
@given(
    n=st.sampled_from([1, 7, 300, 4096, 50_000]),
    n_kv=st.integers(1, 40_000),
    d=st.sampled_from([40, 64, 128, 256]),
    batch=st.integers(1, 40),
    kv_heads=st.integers(2, 40),
    group=st.sampled_from([1, 3, 8]),
    mask=st.sampled_from([{}, {"causal": True}, {"window": 500}]),
    pass_=st.sampled_from(["forward", "backward", "both"]),
    gpu=st.sampled_from(["h100", "t4"]),
)
def test_shapes_that_share_a_prediction_do_cost_the_same(group, mask, gpu, **shape):
    batch, kv_heads = shape.pop("batch"), shape.pop("kv_heads")
    predictor, shape = Predictor(), shape | mask | {"gpu": load_gpu(gpu)}
    for algorithm in (n for n, k in ALGORITHMS.items() if folds_heads(n) and k.family == "exact"):
        folded = {"batch": batch * kv_heads, "heads": group, "kv_heads": 1, "algorithm": algorithm}
        point = shape | folded | {"batch": batch, "heads": group * kv_heads, "kv_heads": kv_heads}
        predictor.row(shape | folded)
        assert predictor.row(point) == Predictor().row(point)


def test_several_processes_give_the_rows_of_one(monkeypatch):
    monkeypatch.setattr("iosim.studies.sweep.run.ROWS_IN_A_TASK", 7)
    axes = {"n": range(100, 4100, 100), "d": 64, "gpu": "h100"}
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    several = iosim.sweep(**axes)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    assert several.equals(iosim.sweep(**axes))


def test_csv_json_and_the_frame_agree(cli, tmp_path):
    printed = cli(SMALL, "--json", "--out", tmp_path / "a.csv").json["rows"]
    assert cli(SMALL, "--out", tmp_path / "a.json").out == ""
    assert json.loads((tmp_path / "a.json").read_text())["rows"] == printed
    assert cli(SMALL, "--out", "-").out == (tmp_path / "a.csv").read_text()
    frame = iosim.sweep(n=range(256, 1025, 256), d=64, algorithm=["naive", "tiled"], gpu="h100")
    assert list(frame.predicted_us) == [row["predicted_us"] for row in printed]
    assert [row.problem.n for row in read_rows(tmp_path / "a.csv").rows] == list(frame.n)
    assert cli(SMALL, "--json", "--out", tmp_path / "a.csv").json["rows"] == printed  # read back


def test_the_table_fits_80_columns(cli):
    flags = "--d 64,128 --batch 1,1024 --heads 8,64 --causal --unmasked --gpu h100,a100-80gb"
    run = cli(f"sweep --n 65536 {flags} --algorithm naive,torch-efficient")
    assert run.status == 0
    assert max(map(len, run.out.splitlines())) <= 80


def test_a_combination_that_cannot_run_keeps_its_row(cli):
    run = cli("sweep --n 512 --d 64 --heads 12 --kv-heads 4,8 --tile-q 64,100 --tile-k 64 --json")
    assert [bool(row["predicted_us"]) for row in run.json["rows"]] == [True, False, False, False]
    assert [bool(row["error"]) for row in run.json["rows"]] == [False, True, True, True]
    assert "3 of 4 rows could not run" in run.err


def test_m_adds_what_the_bound_command_gives(cli):
    for row in cli("sweep --n 512 --d 16 --m 128,2048 --algorithm naive,tiled --json").json["rows"]:
        bound = cli(f"bound --n 512 --d 16 --m {row['m']} --json").json
        counts = {each["name"]: each["transfers"] for each in bound["schedules"]}
        assert row["lower_bound"] == bound["lower_bound"] <= row["transfers"]
        assert row["transfers"] == counts[row["schedule"]]
        assert row["schedule"].startswith("naive") == (row["impl"] == "naive")


def test_a_name_stays_text_in_csv(cli, tmp_path):
    table = load_gpu("t4").to_dict() | {"name": "=1+1", "driver_names": []}
    (tmp_path / "card.json").write_text(json.dumps(table))
    arguments = ("sweep --n 64 --d 64 --gpu", tmp_path / "card.json", "--out", tmp_path / "a.csv")
    assert cli(*arguments).status == 0
    assert read(tmp_path / "a.csv")[0]["gpu"] == "'=1+1"
    assert "already" in cli(*arguments).err


def test_measured_rows_are_a_measurement_file(cli, card, tmp_path):
    assert cli(SMALL, "--measure", "--out", tmp_path / "a.csv").status == 0
    rows = read_rows(tmp_path / "a.csv").rows
    assert [row.figures for row in rows[:2]] == [
        {"time_us": 50, "spread": 0.01},  # and no predicted bytes that pass for counters
        {"time_us": 20, "spread": 0.01},
    ]
    assert [row.ran for row in rows] == [(each.algorithm, each.tiles) for each in card.timed]
    first = read(tmp_path / "a.csv")[0]
    assert first["measured_source"] == "live"
    assert float(first["prediction_error"]) == pytest.approx(float(first["predicted_us"]) / 50 - 1)


def test_an_interrupted_measurement_resumes(cli, card, tmp_path):
    arguments = (SMALL, "--measure", "--out", tmp_path / "a.csv")
    card.errors[768] = KeyboardInterrupt()
    assert cli(*arguments).status == 130
    assert [row["n"] for row in read(tmp_path / "a.csv")] == ["256", "256", "512", "512"]
    card.errors[768] = CheckError("The output is wrong.")
    assert cli(*arguments).status == 1
    del card.errors[768]
    assert cli(*arguments).status == 0
    assert [each.problem.n for each in card.timed] == [256, 256, 512, 512, 1024, 1024, 768, 768]
    assert [bool(row["time_us"]) for row in read(tmp_path / "a.csv")] == [True] * 8


def test_another_card_gets_its_recorded_results(cli, card, recordings):
    cli("bench --n 512 --d 64 --out", recordings / "h100.csv")
    card.name = "NVIDIA H200"
    rows = cli("sweep --n 512,1024 --d 64 --gpu h100,h200 --measure --json").json["rows"]
    assert [row["measured_source"] for row in rows] == ["recorded", None, "live", "live"]


def test_a_killed_sweep_keeps_its_rows_and_resumes(cli, tmp_path):
    words, path = "sweep --n 1:3000 --d 64 --gpu h100", tmp_path / "a.csv"
    command = [sys.executable, CLI, *words.split(), "--out", path]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
        assert b"Traceback" not in process.communicate(timeout=60)[1]  # so its workers have ended
    kept = read(path)
    assert 0 < len(kept) < 3000
    with path.open("a") as file:
        file.write("h100,tiled,forward,1,1,1,29")  # as if the kill had come in mid-line
    assert f"Wrote {3000 - len(kept):,} rows" in cli(words, "--out", path).err
    assert read(path)[: len(kept)] == kept
    assert [int(row["n"]) for row in read(path)] == list(range(1, 3001))


@pytest.mark.parametrize("other", ["--n 256 --d 128", "--n 256:1024:256 --d 64 --tile-k 16"])
def test_another_sweeps_file_is_replaced_only_with_force(cli, tmp_path, other):
    path = tmp_path / "a.csv"
    cli("sweep --n 256:1024:256 --d 64 --gpu h100 --out", path)
    before = path.read_text()
    assert "--force" in cli(f"sweep {other} --gpu h100 --out", path).error
    assert path.read_text() == before
    assert cli(f"sweep {other} --gpu h100 --force --out", path).status == 0
    assert path.read_text() != before
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_leaves_the_old_file_whole(cli, card, tmp_path, monkeypatch):
    def full(writer, text):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "a.csv"
    path.write_text("n,d,time_us\n64,64,5\n")
    with monkeypatch.context() as patch:
        patch.setattr(files.Writer, "append", full)
        assert "No space" in cli(SMALL, "--measure", "--force", "--out", path).error
    assert path.read_text() == "n,d,time_us\n64,64,5\n"
    assert len(read(tmp_path / "a.partial.csv")) == 1
    assert "Wrote 7 rows" in cli(SMALL, "--measure", "--force", "--out", path).err
    assert (len(read(path)), list(tmp_path.iterdir())) == (8, [path])


@contextmanager
def running(words, path, first_file):
    """A sweep in another process, paused once it has saved some rows."""
    command = [sys.executable, CLI, *words.split(), "--out", path]
    # If the tests run as a shell's background job, their children would ignore Ctrl-C.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        while not first_file.exists() and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(("name", "first"), [("a.csv", "a.csv"), ("a.json", "a.partial.csv")])
def test_a_second_writer_is_refused(cli, card, tmp_path, name, first):
    words, path = "sweep --n 1:3000 --d 64 --gpu h100", tmp_path / name
    (link := tmp_path / "link.csv").symlink_to(path)
    with running(words, path, tmp_path / first) as process:
        for second in (words, "sweep --n 9 --d 64 --force", "bench --n 9 --d 64 --force"):
            assert "Another iosim is writing" in cli(second, "--out", path).error
        for target in (link, tmp_path / first):
            assert "Another iosim is writing" in cli(words, "--out", target).error
    rows = read(path) if name == first else json.loads(path.read_text())["rows"]
    assert (process.returncode, [int(row["n"]) for row in rows]) == (0, list(range(1, 3001)))
    assert sorted(tmp_path.iterdir()) == [path, link]


def test_an_interrupted_sweep_to_json_keeps_its_rows(cli, tmp_path):
    words, path = "sweep --n 1:3000 --d 64 --gpu h100 --causal", tmp_path / "a.json"
    with running(words, path, tmp_path / "a.partial.csv") as process:
        process.send_signal(signal.SIGINT)
    kept = len(read(tmp_path / "a.partial.csv"))
    assert (process.returncode, path.exists()) == (130, False) and 0 < kept < 3000
    assert f"Wrote {3000 - kept:,} rows" in cli(words, "--out", path).err
    assert json.loads(path.read_text()) == cli(words, "--json").json
    assert list(tmp_path.iterdir()) == [path]
    assert "--force" in cli(words, "--out", path).error
