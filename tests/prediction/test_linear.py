"""Linear attention's counts by hand, its predictions, and the commands that use them."""

import json
from dataclasses import replace

import pytest

import iosim
from benchmarks import files
from benchmarks.files import DATA, LINEAR
from iosim import Problem
from iosim.core.measurements import read_rows
from iosim.fitting.validate import quantile, validate
from iosim.hardware.datasheet import load_gpu
from iosim.llm.training_memory import memory_parts
from iosim.llm.training_step import Regrouping, Step
from iosim.profiling.judgement import needs
from iosim.studies.charts.crossover import lower_from

LAYER = Problem(10162, 128, batch=5, heads=32, kv_heads=16, dtype="bf16", linear="gated-delta")
FLAGS = "--linear gated-delta --n 10162 --d 128 --batch 5 --heads 32 --kv-heads 16 --dtype bf16"
TOKENS, STATES = 5 * 10162, 5 * 32 * 128 * 128


@pytest.mark.parametrize(
    ("rule", "products", "gates"),
    [("plain", 2, 0), ("mamba2", 2, 1), ("gated-delta", 3, 2), ("kda", 3, 129)],
)
def test_useful_flops_and_compulsory_bytes(rule, products, gates):
    problem = replace(LAYER, linear=rule)
    inputs = TOKENS * (2 * 16 * 128 * 2 + 32 * 128 * 2 + 32 * gates * 4)
    out = TOKENS * 32 * 128 * 2
    for algorithm in ("naive", "tiled", "fla"):
        cost = iosim.predict(problem, "h100", algorithm)
        assert cost.flops == cost.useful_flops == 2 * products * 128 * 128 * 32 * TOKENS
        assert cost.compulsory_bytes == inputs + out + 4 * STATES
        assert cost.flops < cost.executed_flops
        backward = iosim.predict(replace(problem, pass_="backward"), "h100", algorithm)
        assert backward.flops == backward.useful_flops == 2 * cost.flops
        assert backward.compulsory_bytes == 2 * inputs + out
        assert backward.evidence == "unchecked"


def test_only_the_staged_schedule_moves_a_state_for_each_chunk():
    naive, tiled = (iosim.predict(LAYER, "h100", name) for name in ("naive", "tiled"))
    (states,) = (tensor for tensor in naive.tensors if tensor.name == "chunk states")
    assert states.l2_read_bytes == states.l2_write_bytes == 159 * STATES * 2
    assert naive.hbm_bytes - tiled.hbm_bytes > 2 * states.l2_read_bytes
    assert tiled.hbm_bytes < 1.6 * tiled.compulsory_bytes


def test_the_fused_backward_pass_is_two_scans_where_no_sums_are_shared():
    """Backwards, Q, K, V and dO give dK and dV. Forwards, K, V and dO give dQ."""
    problem = replace(LAYER, kv_heads=32, linear="plain", pass_="backward")
    naive, tiled = (iosim.predict(problem, "h100", name) for name in ("naive", "tiled"))
    ten_tensors = 10 * TOKENS * 32 * 128 * 2
    assert tiled.textbook_bytes == tiled.l2_read_bytes + tiled.l2_write_bytes == ten_tensors
    assert tiled.hbm_bytes < 0.6 * naive.hbm_bytes


@pytest.mark.parametrize("rule", ["plain", "mamba2", "gated-delta", "kda"])
@pytest.mark.parametrize("kv_heads", [16, 32])
def test_a_backward_pass_writes_every_gradient(rule, kv_heads):
    problem = replace(LAYER, kv_heads=kv_heads, linear=rule, pass_="backward")
    gates = {"plain": 0, "mamba2": 1, "gated-delta": 2, "kda": 129}[rule]
    for algorithm, columns in (("naive", 64), ("tiled", 64), ("tiled", 128)):
        cost = iosim.predict(problem, "h100", algorithm, tiles=(columns, 32))
        written = {tensor.name: tensor.l2_write_bytes / TOKENS for tensor in cost.tensors}
        assert written["dQ"] == written["dK"] == kv_heads * 128 * 2
        assert written["dV"] == 32 * 128 * 2
        assert written.get("dg", 0) + written.get("dbeta", 0) >= 32 * gates * 4


def test_a_longer_chunk_trades_flops_for_bytes():
    short, long = (iosim.predict(LAYER, "h100", "naive", tiles=(32, c)) for c in (32, 128))
    assert short.executed_flops < long.executed_flops
    assert short.hbm_bytes > long.hbm_bytes


def test_decode_reads_and_writes_the_state_whatever_the_context():
    costs = [iosim.predict(replace(LAYER, n=1, n_kv=n), "h100") for n in (1, 2**20)]
    assert costs[0].to_dict() == costs[1].to_dict()
    (state,) = (tensor for tensor in costs[0].tensors if tensor.name == "state")
    assert state.l2_read_bytes == state.l2_write_bytes == 4 * STATES


def test_few_heads_on_a_long_sequence_fill_the_card():
    cost = iosim.predict(Problem(32768, 128, heads=2, linear="gated-delta"), "h100")
    assert cost.main.traffic.work_tiles >= 128
    assert iosim.predict(LAYER, "h100").schedule.tiles.splits == 1


def test_a_sweep_tells_the_rules_apart():
    rules = ["plain", "mamba2", "gated-delta"]
    rows = iosim.sweep(n=1000, d=64, d_v=[64, 32], linear=[None, *rules], gpu="h100")
    assert rows[rows.linear.notna()].compulsory_bytes.nunique() == 6


def test_the_bytes_agree_with_counters_that_no_fit_has_seen():
    scored = validate(read_rows(DATA / "counters/linear_h100_counters.csv").rows)
    hbm = scored.overall("hbm_bytes")
    assert hbm.median < 0.05 and hbm.p90 < 0.25
    assert scored.overall("l2_read_bytes").p90 < 0.01


def test_the_usual_shape_is_recorded_and_not_fitted(cli):
    flags = "--linear gated-delta --n 4096 --d 128 --heads 32 --gpu h100 --no-measure --json"
    for side in cli("compare " + flags).json["algorithms"].values():
        assert side["measured_source"] == "recorded" and abs(side["error"]) < 0.05
    fitted = {row.problem for row in read_rows(LINEAR).rows}
    assert Problem(4096, 128, heads=32, linear="gated-delta") not in fitted


def test_the_servers_rows_are_of_their_own_copy_of_fla(shared):
    scored = validate(read_rows(shared / "measurements/linear.csv").rows[::5])
    assert {row.cost.schedule.algorithm for row in scored.rows} == {"fla-sglang"}
    assert scored.overall("time_us").p90 < 0.3


def test_those_rows_are_met_by_flags_too(shared):
    for card in ("h100", "h200"):
        rows = read_rows(shared / "measurements/linear.csv").rows[::3]
        errors = [
            abs(iosim.predict(row.problem, card, "fla").predicted_us / row.figures["time_us"] - 1)
            for row in rows
            if row.gpu.name == card
        ]
        assert quantile(errors, 0.5) < 0.1 and quantile(errors, 0.9) < 0.3


def test_fla_says_which_version_it_is_and_its_range_holds_the_other():
    for gpu, warm, version, other in (
        ("h100", False, "fla", "fla-sglang"),
        ("h100", True, "fla-sglang", "fla-core"),
        ("b200", False, "fla-sglang", "fla-core"),
    ):
        problem = replace(LAYER, warm_l2=warm)
        cost = iosim.predict(problem, gpu, "fla")
        (note,) = (note for note in cost.notes if note.kind == "version")
        assert cost.schedule.algorithm == version and f"'{other}'" in note
        assert iosim.predict(problem, gpu, other).schedule.algorithm == other
    rows = read_rows(files.FLA).rows  # of fla-core
    costs = (iosim.predict(replace(row.problem, warm_l2=True), "h100", "fla") for row in rows)
    inside = [
        cost.predicted_low_us <= row.figures["time_us"] <= cost.predicted_high_us
        for row, cost in zip(rows, costs, strict=True)
        if row.problem.n > 1  # a warm L2 holds little of these
    ]
    assert sum(inside) > 0.85 * len(inside)


def test_fla_core_has_flas_description(cli):
    assert cli("describe fla-core").out == cli("describe fla").out != ""


@pytest.mark.parametrize("gpu", ["t4", "mi300x"])
def test_fla_runs_in_64_kb_of_shared_memory(cli, gpu):
    flags = f"kernels --linear gated-delta --n 4096 --d 128 --heads 32 --gpu {gpu}"
    assert "fla" in [one["algorithm"] for one in cli(f"{flags} --json").json["kernels"]]
    assert cli(f"{flags} --batch 4096").status == 2  # nothing fits


@pytest.mark.parametrize(
    "more",
    [
        *("--window 64", "--alibi", "--page-size 16", "--latent", "--top-k 8", "--n-kv 5"),
        *("--kv-dtype fp8", "--algorithm flash2", "--algorithm fla --tile-k 32"),
    ],
)
def test_flags_that_make_no_sense_together_get_one_line(cli, more):
    assert cli(f"predict {FLAGS} {more}").error


@pytest.mark.parametrize("command", ["bound", "tune", "approx", "simulate --cache"])
def test_what_knows_only_the_softmax_refuses(cli, command):
    assert cli(f"{command} {FLAGS}").error


def test_compare_has_both_sides_and_no_bound(cli):
    sides = cli(f"compare {FLAGS} --gpu h100 --no-measure --json").json["algorithms"]
    assert [side["member"] for side in sides.values()] == ["linear-staged", "linear-fused"]
    assert sides["tiled"]["minimum_bytes"] is None
    text = cli(f"compare {FLAGS} --gpu h100 --no-measure --explain").out
    assert "2 x 3 x 128 x 128 x 50,810 x 32" in " ".join(text.split())


def test_a_crossing_counts_only_if_it_lasts():
    assert lower_from([1, 2, 3, 4], [0, 2, 0, 0], [1] * 4) == 3
    assert lower_from([1, 2], [0, 2], [1, 1]) is None


HYBRID = {
    "model_type": "qwen3_next",
    **{"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 1000},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "num_experts": 0},
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


def test_a_model_takes_its_scans_from_the_same_code():
    scan = replace(LAYER, n=4096, n_kv=4096, batch=1)
    served = iosim.study_model(HYBRID, "h100", context=4096).to_dict()
    one_us = iosim.predict(scan, "h100", "fla-sglang").sustained_us
    assert served["inference"]["prefill"]["parts_us"]["state"] == pytest.approx(3 * one_us, 0.01)
    trained = iosim.study_model(HYBRID, "h100", context=4096, train=True).to_dict()["training"]
    both_us = iosim.predict(replace(scan, pass_="both"), "h100", "fla").sustained_us
    assert trained["tiled"]["parts_us"]["state"] == pytest.approx(3 * both_us)


def test_training_keeps_a_scans_inputs_and_output(monkeypatch):
    def activation_bytes():
        step = Step(iosim.study_model(HYBRID, "h100").model, 1, 4096, naive=False)
        return memory_parts(step, load_gpu("h100"))["activations"]

    with_scans = activation_bytes()
    monkeypatch.setattr("iosim.llm.training_step.scan_problem", lambda *_: Regrouping(0))
    a_token = 2 * (2 * 16 * 128 + 2 * 32 * 128) + 2 * 4 * 32  # Q, K, V and O, and two gates
    assert with_scans - activation_bytes() == 3 * (4096 * a_token + 4 * 32 * 128 * 128)


FLA = {
    "chunk_gate_cumsum_fwd_scalar_kernel": 36,
    "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": 300,
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": 700,
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": 1000,
    "chunk_fwd_kernel_o": 900,
}
IN_SEGMENTS = ["linear_solve", "linear_segments", "linear_segments", "linear_carry", "linear_fused"]
BACKWARD = [
    *("chunk_gated_delta_rule_fwd_kernel_wy", "chunk_gated_delta_rule_fwd_kernel_h_blockdim64"),
    *("chunk_bwd_kernel_dv_local", "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"),
    *("chunk_bwd_kernel_dqkwg", "chunk_gated_delta_rule_bwd_kernel_wy"),
]


def trace(tmp_path, kernels):
    """Made up, in the format of PyTorch's profiler."""
    events, now = [], 0
    for name, time_us in kernels:
        where = {"pid": 0, "tid": 7, "args": {"device": 0, "stream": 7}}
        events.append(
            {"ph": "X", "cat": "kernel", "name": name, "ts": now, "dur": time_us, **where}
        )
        now += time_us + 1
    (path := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    return path


def test_judge_tells_a_hybrid_models_layers_apart(cli, tmp_path):
    path = trace(tmp_path, ([*FLA.items(), ("nvjet_gemm", 500)] * 3 + [("flash3", 2900)]) * 2)
    groups = cli("judge --gpu h100 --json", path).json["groups"]
    assert [(g["algorithm"], g["calls"], g["time_us"]) for g in groups] == [
        ("fla", 6, 2936),
        ("flash3", 2, 2900),
    ]
    linear, exact = cli(f"judge --gpu h100 --json {FLAGS}", path).json["groups"]
    assert (linear["problem"]["linear"], linear["best_algorithm"]) == (
        "gated-delta",
        "linear-fused",
    )
    assert exact["problem"] is None
    linear, exact = cli("judge --gpu h100 --json --n 16384 --d 128 --heads 14", path).json["groups"]
    assert linear["problem"] is None
    assert exact["problem"]["n"] == 16384


def test_judge_asks_for_the_rule(cli, tmp_path):
    path = trace(tmp_path, FLA.items())
    assert "Give --linear" in " ".join(cli("judge --gpu h100 --n 9000 --d 128", path).out.split())


@pytest.mark.parametrize(("names", "pass_"), [(IN_SEGMENTS, "forward"), (BACKWARD, "backward")])
def test_judge_finds_where_a_call_of_many_launches_ends(cli, tmp_path, names, pass_):
    path = trace(tmp_path, [(name, 10) for name in names] * 3)
    (group,) = cli("judge --gpu h100 --json", path).json["groups"]
    assert (group["calls"], group["time_us"], group["pass"]) == (3, 10 * len(names), pass_)


def test_judge_counts_the_state_among_what_a_timed_call_writes(cli):
    judged = cli(f"judge --time-us 2936 --gpu h100 --algorithm fla {FLAGS}")
    assert judged.status == 0
    assert "linear-fused" in judged.out
    assert "scores" not in judged.out
    assert needs(LAYER).write_bytes == TOKENS * 32 * 128 * 2 + 4 * STATES
