"""Recording stale rows, with real processes and a made-up card."""

import os
import shutil
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from benchmarks import figures, files, lanes, record, refresh, stale
from iosim import __version__
from iosim.core.measurements import read_rows
from iosim.errors import CheckError
from iosim.gpu import measure, timing
from iosim.studies.recorded import is_stale

HEADER = "gpu,impl,n,d,tile_q,tile_k,splits,"
HEADER += "time_us,spread,member,member_tiles,kernel_hash,versions,date\n"
WRONG, CRASHES, HANGS, UNCOMPILED = 1001, 1002, 1003, 24


class MadeUpCard(lanes.Card):
    """A call takes n us. While one is timed, it leaves a file that no other may find."""

    def __init__(self, folder):
        self.busy = folder / "busy"

    def name(self):
        return "NVIDIA H100 80GB HBM3"

    def versions(self):
        return {"cupy": "14.2"}

    def compile(self, kernel, macros, arch):
        assert dict(macros)["HEAD_DIM"] != UNCOMPILED

    def wait(self):
        assert not self.busy.exists()

    @contextmanager
    def checked(self, schedule):
        n = schedule.problem.n
        self.wait()
        if n == WRONG or schedule.problem.d == UNCOMPILED:
            raise CheckError("It is wrong.")

        def sample():
            if n == CRASHES:
                os._exit(1)
            time.sleep(600 * (n == HANGS))
            self.busy.touch(exist_ok=False)
            time.sleep(0.01)
            self.busy.unlink()
            return timing.Timing(n, 0.01)

        yield sample


def line(n, d=64, tiles="64x64x1", gpu="h100", date="2026-01-02"):
    return f"{gpu},flash2,{n},{d},{tiles.replace('x', ',')},5,0.1,flash2,{tiles},older,,{date}\n"


@pytest.fixture
def own(tmp_path, monkeypatch):
    """Writes files of stale rows, the most valuable first, in place of the real ones."""

    def write(*texts):
        paths = [tmp_path / f"{number}.csv" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(HEADER + text)
        for module in (files, stale):
            monkeypatch.setattr(module, "OWN", [[path] for path in paths])
        monkeypatch.setattr(record, "COMPILERS", 1)
        return paths

    return write


def run(folder, seconds=600, lane_count=2):
    record.record(folder / "out", seconds, MadeUpCard(folder), lane_count)
    return record.saved(folder / "out")


def test_stale_rows_get_new_times_and_no_other_line_changes(own, tmp_path):
    good = line(256) + line(512, tiles="128x32x2") + line(768, tiles="7x7x1")
    bad = line(WRONG) + line(CRASHES) + line(300, UNCOMPILED) + line(256, gpu="h200")
    (path,) = own(good + bad)
    errors = sorted(row["error"] for row in run(tmp_path))
    assert errors == ["", "", "", *["CheckError: It is wrong."] * 2, "Its process ended."]
    assert path.read_text() == HEADER + good + bad

    assert refresh.take_in(tmp_path / "out") == {path: 3}
    rows = read_rows(path).rows[:3]
    assert [row.figures["time_us"] for row in rows] == [256, 512, 768]
    assert rows[1].ran == ("flash2", (128, 32, 2))
    assert rows[1].source.text("versions") == f"iosim={__version__} cupy=14.2"
    assert rows[1].source.text("date") > "2026-01-02"
    assert all(tuple(row.tiles.values()) == row.ran[1] for row in rows)
    assert not any(map(is_stale, rows)) and path.read_text().endswith(bad)
    assert refresh.take_in(tmp_path / "out") == {path: 0}
    record.rows_of.cache_clear()
    due = record.stale_jobs(MadeUpCard(tmp_path).name(), set())
    assert {job.row.problem.n for job in due} == {WRONG, CRASHES, 300}


def test_a_run_ends_in_time_and_the_next_goes_on(own, tmp_path, monkeypatch):
    own(line(256), line(512))
    assert run(tmp_path, seconds=0) == []
    jobs = record.stale_jobs
    with monkeypatch.context() as patch:
        patch.setattr(record, "stale_jobs", lambda *given: list(jobs(*given))[:1])
        assert [row["time_us"] for row in run(tmp_path, lane_count=1)] == ["256"]
    assert [row["time_us"] for row in run(tmp_path, lane_count=1)] == ["256", "512"]
    done = {(row["file"], row["row"], row["kernel_hash"]) for row in record.saved(tmp_path / "out")}
    assert list(jobs("h100", done)) == []
    monkeypatch.setattr(record, "kernel_hash", lambda schedule: "edited again")
    assert len(list(jobs("h100", done))) == 2


def test_a_lane_that_hangs_is_ended(own, tmp_path):
    (path,) = own(line(HANGS))
    lane, never = lanes.Lane(MadeUpCard(tmp_path), record.schedule_at), time.monotonic() + 600
    for message in ((path, 0), "time it"):
        lane.answer(never)
        lane.send(message)
    with pytest.raises(lanes.LaneError, match="did not finish"):
        lane.answer(time.monotonic())
    with pytest.raises(lanes.LaneError, match="ended"):
        lane.answer(never)


def test_the_most_valuable_rows_come_first_and_a_shape_stays_together(own):
    older = line(128, date="2026-01-01")
    own(line(64), line(256) + line(512) + older + line(256, tiles="128x64x1"))
    order = [job.row.problem.n for job in record.stale_jobs("h100", set())]
    assert order in ([64, 128, 256, 256, 512], [64, 128, 512, 256, 256])


def test_the_real_card_takes_the_steps_of_a_measurement(monkeypatch):
    steps = []

    @contextmanager
    def replaying(calls):
        yield f"replay of {len(calls)}"
        steps.append("ended")

    pool = SimpleNamespace(total_bytes=lambda: 2**32, free_all_blocks=lambda: steps.append("freed"))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(get_default_memory_pool=lambda: pool))
    monkeypatch.setattr(lanes.Card, "wait", lambda self: steps.append("waited"))
    monkeypatch.setattr(measure, "checked_calls", lambda one: steps.append(one) or ([1, 2], [3]))
    monkeypatch.setattr(timing, "replaying", replaying)
    monkeypatch.setattr(timing, "sample", lambda *given: steps.append(given))
    with lanes.Card().checked("checked") as sample:
        sample()
    assert steps == ["checked", "waited", ("replay of 2", 2, timing.SAMPLES), "ended", "freed"]


def test_the_release_check_fails_until_a_stale_row_is_recorded(own, tmp_path, capsys):
    own(line(256))
    assert stale.main() == 1 and "1 of 1 rows" in capsys.readouterr().out
    run(tmp_path, lane_count=1)
    refresh.take_in(tmp_path / "out")
    assert stale.main() == 0


def test_new_ablations_replace_those_of_their_card(own, tmp_path, monkeypatch):
    own(line(256))
    text = (files.ABLATIONS / "h100.csv").read_text()
    (tmp_path / "ablations.csv").write_text(text)
    monkeypatch.setattr(files, "ABLATIONS", tmp_path)
    refresh.take_in(tmp_path)
    assert (tmp_path / "h100.csv").read_text() == text


def test_every_figure_has_one_place_in_the_manual(tmp_path, monkeypatch):
    shutil.copytree(files.ROOT / "docs", tmp_path / "docs")
    shutil.copy(files.ROOT / "README.md", tmp_path)
    (tmp_path / "h100.csv").write_text("idea,with_us,without_us\ncoalescing,1,77\n")
    monkeypatch.setattr(figures, "ABLATIONS", tmp_path)
    found = list(figures.figures())
    monkeypatch.setattr(figures, "figures", lambda: found)
    figures.rewrite(tmp_path)
    assert "| Coalescing | 77.00 |" in (tmp_path / "docs/kernels.md").read_text()
    assert all(figure in (tmp_path / page).read_text() for page, _, figure in found)
    (tmp_path / "README.md").write_text("Rewritten.")
    with pytest.raises(SystemExit, match="README.md has 0 places"):
        figures.rewrite(tmp_path)
