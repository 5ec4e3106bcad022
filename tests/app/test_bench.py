import csv

import pytest

from benchmarks.collect import linear_times
from iosim.core.measurements import read_rows
from iosim.errors import CheckError
from iosim.gpu import ablate, counters
from iosim.gpu.sources import kernel_hash


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.csv"


@pytest.fixture
def bench(cli, card, out):
    def run(shapes, flags=""):
        out.with_name("in.csv").write_text(shapes)
        return cli(f"bench --d 128 {flags} --out", out, "--shapes", out.with_name("in.csv"))

    return run


def column(path, name):
    return [row[name] for row in csv.DictReader(path.read_text().splitlines())]


def test_a_row_records_what_ran_and_where(cli, card, out):
    run = cli("bench --n 1024 --d 64 --causal --algorithm naive,tiled --out", out)
    rows = read_rows(out).rows
    assert (run.status, len(rows)) == (0, 2)
    for row, schedule in zip(rows, card.timed, strict=True):
        assert (row.problem, row.ran) == (schedule.problem, (schedule.algorithm, schedule.tiles))
        assert row.source.text("kernel_hash") == kernel_hash(schedule)
        assert row.source.text("gpu") == card.name
        assert "cupy=14.2" in row.source.text("versions")
        assert row.source.text("format_version") == "1"
    assert [(r.algorithm, r.figures["time_us"]) for r in rows] == [("naive", 50), ("tiled", 20)]


def test_the_script_for_linear_attention_records_what_bench_does(cli, card, out):
    cli("bench --n 1024 --d 128 --linear plain --algorithm tiled --out", out)
    (row,), (schedule,) = read_rows(out).rows, card.timed
    cells = linear_times.cells(schedule)
    for name in ("gpu", "impl", "member", "member_tiles", "kernel_hash", "versions", "date"):
        assert cells[name] == row.source.text(name)


def test_rows_that_cannot_run_are_reported_and_the_rest_go_on(bench, out):
    shapes = "n,impl,gpu,mine\n262144,naive,,a\n64,torch-cudnn,,b\n64,,t4,c\n64,,,=d\n"
    run = bench(shapes)
    assert (run.status, run.err.count("Not measured")) == (0, 3)
    assert column(out, "time_us") == ["", "", "", "20.0"]
    assert list(map(bool, column(out, "error"))) == [True, True, True, False]
    assert column(out, "mine") == ["a", "b", "c", "'=d"]


def test_an_old_measurement_is_not_carried_into_the_new_file(bench, out):
    bench("n,Time (us),hbm_read_bytes\n64,999,999\n")
    assert "999" not in out.read_text().replace(column(out, "kernel_hash")[0], "")


def test_a_wrong_output_fails_the_command_but_only_at_the_end(bench, card, out):
    card.errors[64] = CheckError("The output is wrong.")
    assert bench("n\n64\n128\n").status == 1
    assert column(out, "time_us") == ["", "20.0"]


def test_an_interrupted_run_keeps_its_finished_rows(bench, card, out):
    card.errors[256] = KeyboardInterrupt()
    assert bench("n\n64\n128\n256\n512\n").status == 130
    assert column(out, "n") == ["64", "128"]


def test_a_file_is_replaced_only_when_asked_and_only_by_a_measurement(bench, card, out):
    out.write_text("old")
    assert "--force" in bench("n\n64\n").error
    assert "Nothing could be measured" in bench("n,impl\n262144,naive\n", "--force").error
    assert (out.read_text(), card.timed) == ("old", [])
    bench("n\n64\n", "--force")
    assert column(out, "n") == ["64"]


def test_counters_go_to_their_own_rows(bench, out, monkeypatch):
    def read(schedules):
        return [counters.Counters(1, s.problem.n, 0, 1, 1, 1) for s in schedules]

    monkeypatch.setattr(counters, "read_counters", read)
    assert bench("n,impl\n64,\n96,torch-flash\n128,\n", "--counters").status == 0
    assert column(out, "hbm_read_bytes") == ["64", "", "128"]


def test_ablations(cli, card, out, monkeypatch):
    found = [ablate.Ablation("coalescing", with_us=10.0, without_us=25.0)]
    monkeypatch.setattr(ablate, "ablate", lambda problem, gpu: found)
    assert "2.50x" in cli("bench --n 64 --d 64 --ablate --out", out).out
    assert column(out, "without_us") == ["25.0"]


def test_without_a_gpu_nothing_is_written(cli, no_gpu, out):
    assert "No NVIDIA driver" in cli("bench --n 64 --d 64 --out", out).error
    assert not out.exists()


@pytest.mark.gpu
def test_on_a_real_card(cli, out):
    rows = cli("bench --n 1024 --d 64 --heads 16 --algorithm naive,tiled --json --out", out).json
    naive, tiled = rows["rows"]
    assert naive["time_us"] > tiled["time_us"] > 1
    sides = cli("compare --n 1024 --d 64 --heads 16 --json").json["algorithms"]
    assert sides["tiled"]["measured_source"] == "live"
    assert sides["tiled"]["measured_us"] == pytest.approx(tiled["time_us"], rel=0.25)
