import numpy as np
import pytest

import iosim
from iosim.hardware.datasheet import all_gpus
from iosim.hardware.links import links_of
from iosim.parallel import charts, links, ranking, simulator
from iosim.parallel.timing import TABLE

LLAMA = "--d 128 --heads 32 --kv-heads 8 --gpu h100"
CALL = iosim.Problem(2**17, 128, heads=32, kv_heads=8, causal=True)


def one(strategy, problem=CALL, gpus=8, gpu="h100", **more):
    (cost,) = iosim.split_call(problem, gpu, gpus=gpus, strategy=strategy, **more).strategies
    return cost


def test_measured_calls(shared):
    """One constant is fitted on these rows. benchmarks/accuracy/ring.py gives held-out errors."""
    from benchmarks.accuracy.ring import read_rows

    rows = read_rows(shared / "measurements/ring.csv")
    time, low, high = np.array([r.predicted(TABLE["merge_passes"]) / r.time_us for r in rows]).T
    assert np.median(abs(time - 1)) < 0.06 and np.quantile(abs(time - 1), 0.9) < 0.18
    assert np.mean((low <= 1) & (high >= 1)) > 0.8


def test_the_json_ranks_the_layouts_above_the_minimum(cli):
    found = cli(f"parallel --gpus 16 --n 128k --causal {LLAMA} --json").json
    times = [row["predicted_us"] for row in found["strategies"]]
    assert times == sorted(times) and len(times) > 20
    for row in found["strategies"]:
        assert row["link_bytes"] >= found["minimum_link_bytes"] > 0
        assert row["predicted_low_us"] < row["predicted_us"] < row["predicted_high_us"]
        assert 0 <= row["exposed_us"] < row["predicted_us"]
        assert row["peak_memory_bytes"] > 2**17 * 128 * 80 * 2 / 16
        assert (row["evidence"] == "unchecked") == (row["strategy"] == "grid")
    assert found == iosim.split_call(CALL, "h100", gpus=16).to_dict() | {
        key: found[key] for key in ("notes", "verdict")
    }


def test_one_gpu_takes_the_calls_own_time():
    (cost,) = iosim.split_call(CALL, "h100", gpus=1).strategies
    assert cost.predicted_us == iosim.predict(CALL, "h100").sustained_us
    assert (cost.link_bytes, cost.exposed_us) == (0, 0)


def test_zigzag_beats_ring_only_under_a_causal_mask():
    assert one("ring").attention_us / one("zigzag").attention_us == pytest.approx(15 / 8, 0.03)
    plain = CALL.unmasked()
    assert one("ring", plain).predicted_us == one("zigzag", plain).predicted_us


def test_a_ring_hides_its_sends_until_the_network_is_slow():
    fast, slow = (one("zigzag", gpus=16, gpu_set={"network_gb_per_s": r}) for r in (50, 1))
    assert fast.exposed_us == 0 and fast.link_bytes == slow.link_bytes
    assert slow.predicted_us == pytest.approx(15 * 2**13 * 4096 / 0.876e3, 0.05)
    assert one("zigzag", gpus=16, gpu_set={"node_gpus": 16, "nvlink_gpus": 16}).links == ("NVLink",)
    assert one("ulysses", gpu_set={"node_gpus": 4}).links == ("NVLink", "the network")


def test_groups_that_lie_apart_use_the_network():
    gpu = iosim.load_gpu("h100")
    assert [each.link for each in links.all_gather(gpu, 2, 1e6, stride=4)] == ["NVLink"]
    assert [each.link for each in links.all_gather(gpu, 2, 1e6, stride=8)] == ["the network"]


@pytest.mark.parametrize(
    ("gpus", "ulysses", "crosses"), [(24, 8, False), (24, 6, True), (24, 3, True), (12, 6, False)]
)
def test_a_group_that_a_nodes_edge_cuts_uses_the_network(gpus, ulysses, crosses):
    """Three nodes of eight cut the second group of six. Twelve GPUs are two nodes of six."""
    call = iosim.Problem(3 * 2**16, 128, heads=24, causal=True)
    fast, slow = (
        one("zigzag", call, gpus, ulysses=ulysses, gpu_set={"network_gb_per_s": rate}).exposed_us
        for rate in (100, 50)
    )
    assert (slow > 1.2 * fast) == crosses and slow >= fast


def test_no_network_is_assumed_that_the_hosts_link_cannot_carry():
    rates = {gpu.name: links_of(gpu)[-2:] for gpu in all_gpus()}
    assert all(network.gb_per_s < host.gb_per_s for host, network in rates.values())
    assumed = [rates[name][1].gb_per_s for name in ("v100", "a100-80gb", "h200", "gb200")]
    assert assumed == [12.5, 25, 50, 50]


def test_the_note_on_pcie_names_the_figure_that_would_avoid_it(cli):
    for card, figure in (("h100 --gpu-set node_gpus=16", "nvlink-gpus"), ("l40s", "nvlink-gb")):
        notes = cli(f"parallel --gpus 16 --n 4k --d 64 --gpu {card} --json").json["notes"]
        assert any(figure in note.replace("_", "-") for note in notes)


def test_decode_is_told_that_whole_kv_heads_need_no_link(cli):
    for gpus, is_told in ((8, True), (16, False)):
        notes = cli(f"parallel --gpus {gpus} --n 1 --n-kv 1M {LLAMA} --json").json["notes"]
        assert any("whole KV heads" in note for note in notes) == is_told


def test_decode_splits_a_cache_of_any_length(cli):
    found = cli(f"parallel --gpus 8 --n 1 --n-kv 1000003 {LLAMA} --json").json
    (row,) = found["strategies"]
    alone = iosim.predict(iosim.Problem(1, 128, n_kv=1000003, heads=32, kv_heads=8), "h100")
    assert row["strategy"] == "split-cache"
    assert 1 / 8 < row["predicted_us"] / alone.sustained_us < 1 / 6
    assert row["peak_memory_bytes"] == pytest.approx(1000003 * 4096 / 8, 0.01)


def test_a_layout_that_does_not_divide_is_named_and_left_out(cli):
    command = "parallel --gpus 8 --n 64k --d 64 --heads 12 --gpu h100"
    assert {row["ulysses"] for row in cli(f"{command} --json").json["strategies"]} == {1, 2, 4}
    assert "Left out, as the heads (12) do not divide" in cli(command).out


def test_the_winner_is_one_that_fits(cli):
    command = f"parallel --gpus 64 --n 32M --causal --pass both {LLAMA}"
    best = iosim.split_call(iosim.Problem(2**25, 128, heads=32, kv_heads=8), "h100", gpus=64)
    assert best.best.fits and not all(each.fits for each in best.strategies)
    assert "No layout fits" in cli(command.replace("64", "2")).out


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--n 4k", "--gpus"),
        ("--gpus 0 --n 4k", "--gpus"),
        ("--gpus 100000 --n 4k", "16,384"),
        ("--gpus 8 --n 4097", "multiple of 16"),
        ("--gpus 8 --lengths 1000,21", "multiple of 16"),
        ("--gpus 8 --n 4k --strategy tree", "zigzag"),
        ("--gpus 8 --n 4k --ulysses 3", "divisor"),
        ("--gpus 8 --n 4k --strategy ulysses --ulysses 2", "--ulysses"),
        ("--gpus 64 --n 4k --strategy ulysses", "heads"),
        ("--gpus 64 --n 4k --ulysses 64", "heads"),
        ("--gpus 8 --n 8 --strategy zigzag", "16 equal parts"),
        ("--gpus 8 --n 4k --bias", "--bias"),
        ("--gpus 8 --n 4k --linear plain", "--linear"),
        ("--gpus 8 --n 4k --algorithm nothing", "nothing"),
        ("--gpus 8 --n 1M --simulate", "smaller"),
        ("--gpus 8 --n 64 --sinks --simulate", "--sinks"),
        ("--gpus 8 --n 4k --plot a.txt", ".png"),
    ],
)
def test_bad_input(cli, flags, named):
    assert named in cli(f"parallel {flags} {LLAMA}").error


@pytest.mark.parametrize("gpu", all_gpus(), ids=lambda gpu: gpu.name)
def test_every_card_gets_an_answer(gpu):
    found = iosim.split_call(iosim.Problem(2**15, 64, heads=8), gpu, gpus=16, strategy="ring")
    assert found.best.exposed_us >= 0 and found.best.attention_us > 0
    assert max(map(len, repr(found).splitlines())) <= 80


def test_simulate_fails_if_the_counts_differ(cli, monkeypatch):
    command = "parallel --gpus 2 --n 16 --d 16 --heads 2 --causal --gpu h100 --simulate"
    assert cli(command).status == 0
    monkeypatch.setattr(simulator, "FP32_BYTES", 2)
    run = cli(command)
    assert run.status == 1 and "grid" in run.err


def test_a_timeline_is_as_long_as_the_prediction_and_shows_the_rings_idle_gpus():
    found = ranking.rank_layouts(CALL, 8, iosim.load_gpu("h100"))
    ring, zigzag, *_ = charts.overview(found)

    def attention_us(chart):
        own = [s.values for s in chart.segments if s.colour == chart.segments[0].colour]
        return np.sum(own, axis=0)[::2]

    assert attention_us(ring)[-1] / attention_us(ring)[0] == pytest.approx(15, 0.05)
    # Its steps have equal FLOPs but two shapes, of which one fills only 15.5 of its 16 waves.
    assert np.ptp(attention_us(zigzag)) < 0.5 / 16 * attention_us(zigzag)[0]
    for cost in found.strategies:
        assert charts.timeline(found, cost).bars[0].total == pytest.approx(cost.predicted_us, 0.01)


def test_the_pictures_are_drawn(cli, tmp_path):
    path = tmp_path / "layouts.svg"
    assert cli(f"parallel --gpus 2 --n 1 --n-kv 4k {LLAMA} --plot", path).status == 0
    assert "--force" in cli(f"parallel --gpus 2 --n 4k {LLAMA} --plot", path).error
    with pytest.raises(iosim.InputError, match="timeline"):
        iosim.plot("cache", iosim.split_call(CALL, "h100", gpus=2))


@pytest.mark.parametrize("command", ["validate", "fit"])
def test_the_time_of_several_gpus_is_not_compared_with_ones(cli, tmp_path, command):
    (path := tmp_path / "ring.csv").write_text("n,gpus,time_us\n4096,1,90\n4096,8,30\n")
    assert "line 3, column gpus" in cli(f"{command} {LLAMA}", path).error
