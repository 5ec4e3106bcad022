"""Top-k attention, against counts by hand, drawn keys in a plain LRU cache, and published times."""

import csv
import json
import random
from collections import OrderedDict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import iosim
from iosim import InputError, Problem
from iosim.algorithms import lookup
from iosim.algorithms.top_k import as_decode, composed
from iosim.hardware.datasheet import changed, load_gpu
from iosim.prediction.cost import cost
from iosim.sim import top_k

LAYER = {"d": 576, "d_v": 512, "latent": True, "heads": 128, "kv_heads": 1, "causal": True}
LAYER |= {"top_k": 2048, "dtype": "bf16"}
INDEXER = {"index_heads": 64, "index_d": 128}
FLAGS = "--d 576 --d-v 512 --latent --heads 128 --kv-heads 1 --causal --top-k 2048 --gpu h100"
INDEX_FLAGS = "--index-heads 64 --index-d 128"


def test_counts_of_deepseeks_layer():
    cost = iosim.predict(Problem(4096, **LAYER, **INDEXER, overlap=1), "h100")
    chosen, visible = sum(min(i + 1, 2048) for i in range(4096)), 4096 * 4097 // 2
    assert cost.schedule.algorithm == "flash-mla"
    assert [launch.name for launch in cost.launches] == ["index", "select", "attention"]
    assert cost.flops == 2 * chosen * 128 * 1088 + 2 * visible * 64 * 128
    indexer_bytes = 4096 * (64 * 128 + 64 * 4 + 128 + 4)
    assert cost.compulsory_bytes == 4096 * 128 * 1088 * 2 + 2048 * 1152 + indexer_bytes
    arrays_bytes = 4096 * (128 * 1088 * 2 + 1152 + 4096 * 4 + 2048 * 4)
    assert cost.peak_memory_bytes == arrays_bytes + indexer_bytes
    (keys,) = (tensor for tensor in cost.tensors if tensor.name == "K")
    assert (keys.l2_read_bytes, keys.hbm_read_bytes) == (2 * 4096 * 2048 * 1152, 2048 * 1152)


def test_keys_that_a_rule_loads_in_an_epilogue_are_gathered_too():
    problem = Problem(64, 128, n_kv=8192, heads=16, kv_heads=2, top_k=1024)
    paged = replace(as_decode(problem, lookup("flash2")), top_k=None)
    decode = iosim.predict(paged, "h100", "flash2").schedule

    def with_v_last(launch):
        v = tuple(move for move in launch.main_loop if move.tensor.name == "V")
        return launch._replace(epilogue=v + launch.epilogue)

    usual = cost(composed(problem, decode))
    own = cost(composed(problem, decode.with_each_launch(with_v_last)))
    assert own.l2_read_bytes > usual.l2_read_bytes
    assert own.peak_memory_bytes == usual.peak_memory_bytes  # V has n_kv rows, and not one a slot


def test_keys_that_are_scaled_in_place_keep_their_size():
    problem = Problem(64, 128, n_kv=8192, heads=16, kv_heads=2, top_k=1024, dtype="fp32")
    schedule = iosim.predict(problem, "h100", "torch-math").schedule
    (keys,) = (tensor for tensor in schedule.tensors if tensor.name == "K")
    assert keys.stored_bytes(schedule.domain_of(keys)) == 8192 * 2 * 128 * 4


def draw(rng):
    given = {"d": 16, "heads": 4, "kv_heads": rng.choice((1, 2, 4)), "top_k": rng.randint(1, 40)}
    given |= rng.choice(({}, {"d_v": 8}, {"d_v": 8, "latent": True}, {"page_size": 4}))
    given |= rng.choice(({}, {}, {"softcap": 3}, {"sinks": True}))
    given |= rng.choice(({"overlap": rng.random()}, {"index_heads": 3, "index_d": 8}))
    n, n_kv = rng.choice((1, 2, rng.randint(1, 9))), rng.choice((5, 33, rng.randint(1, 700)))
    sizes = {"lengths": (2, n, 1), "kv_lengths": (7, n_kv, 300)}
    sizes = rng.choice((sizes, {"n": n, "n_kv": n_kv, "batch": 2}))
    return Problem(**given, **sizes, causal=rng.random() < 0.7)


def test_the_simulator_agrees_with_the_closed_forms_and_the_reference():
    rng = random.Random(0)
    for _ in range(60):
        problem, kernel = draw(rng), rng.choice(("tiled", "naive", "flash2"))
        tiles = rng.choice((None, (1, 7, 1 + (kernel != "naive"))))
        run = iosim.simulate(problem, "h100", kernel, tiles=tiles)
        assert run.failure is None and run.max_error < 1e-12, (problem, kernel)


def test_with_room_for_every_key_it_is_exact_attention():
    shape = {"n": 9, "n_kv": 20, "d": 8, "heads": 2, "kv_heads": 1, "causal": True}
    exact = iosim.simulate(Problem(**shape), "h100").output
    for keys, is_same in ((20, True), (19, False)):
        found = iosim.simulate(Problem(**shape, top_k=keys, index_heads=2, index_d=4), "h100")
        assert np.allclose(found.output, exact) == is_same


@pytest.mark.parametrize(
    ("n", "n_kv", "overlap", "causal"),
    [
        *((300, 6000, overlap, True) for overlap in (0, 0.4, 0.9, 1)),
        *((1500, 1500, 0.4, True), (3000, 3000, 0.2, True), (20, 4000, 0.5, False)),
        *((300, 500, 0.4, False), (300, 1200, 0, False), (50, 100, 0, False)),
    ],
)
def test_gathered_bytes_are_those_of_an_lru_cache(n, n_kv, overlap, causal):
    """The cache has one partition, of 1,000 keys. A query's other bytes take room in it too."""
    problem = Problem(n, 2048, n_kv=n_kv, d_v=64, latent=True, top_k=64, overlap=overlap)
    problem = replace(problem, causal=causal)
    gpu = changed(load_gpu("rtx4090"), [f"l2_bytes={1000 * 4096}"])
    assert gpu.last_cache.partitions == 1
    chosen = top_k.drawn(problem.gather, problem.sequences[0][0], 64, np.random.default_rng(0))
    cache, misses = OrderedDict(), 0
    for query, keys in enumerate(chosen.tolist()):
        for key in ((query, "own"), *(key for key in keys if key >= 0)):
            misses += isinstance(key, int) and key not in cache
            cache[key] = cache.pop(key, None)
        while len(cache) > 1000:
            cache.popitem(last=False)
    assert problem.gather.pairs() == (chosen >= 0).sum()
    assert problem.gather.chosen_rows() == pytest.approx(len({*chosen[chosen >= 0]}), rel=0.04)
    (keys,) = (t for t in iosim.predict(problem, gpu, "flash-mla").tensors if t.name == "K")
    assert keys.hbm_read_bytes / 4096 == pytest.approx(misses, rel=0.25 if n_kv < 2000 else 0.1)


@pytest.mark.parametrize("overlap", [0, 0.4, 0.9])
@pytest.mark.parametrize(("keys", "n_kv"), [(128, 225), (128, 300), (192, 225), (192, 500)])
def test_keys_that_nearly_fill_two_partitions_miss_as_in_an_lru_cache(keys, n_kv, overlap):
    """The cache has room for 250 keys. Each partition copies those that its SMs read. The
    model's lines leave by degrees, so near the capacity it misses up to a third more."""
    problem = Problem(150, 2048, n_kv=n_kv, d_v=64, latent=True, top_k=keys, overlap=overlap)
    rng, cache, misses = np.random.default_rng(0), OrderedDict(), 0
    for chosen in top_k.drawn(problem.gather, problem.sequences[0][0], keys, rng):
        for key, side in zip(rng.permutation(chosen), rng.integers(2, size=keys), strict=True):
            misses += (key, 0) not in cache and (key, 1) not in cache
            cache[key, side] = cache.pop((key, side), None)
            if len(cache) > 250:
                cache.popitem(last=False)
    gpu = changed(load_gpu("h100"), [f"l2_bytes={250 * 4096}"])
    (found,) = (t for t in iosim.predict(problem, gpu, "flash-mla").tensors if t.name == "K")
    assert found.hbm_read_bytes / 4096 == pytest.approx(misses, rel=0.35)


def test_less_overlap_costs_more_and_only_the_timed_one_is_fitted():
    costs = [
        iosim.predict(Problem(2048, n_kv=2**17, **LAYER, overlap=overlap), "h100")
        for overlap in (1, 0.7, None, 0)
    ]
    for less, more in pairwise(costs):
        assert less.hbm_bytes < more.hbm_bytes and less.predicted_us < more.predicted_us
    assert [cost.evidence for cost in costs] == ["fitted", *["unchecked"] * 3]


def test_published_times(shared):
    """The constants were fitted to these rows: this guards them, and the benchmark scores them."""
    calls = {}
    for row in csv.DictReader((shared / "measurements/sparse.csv").read_text().splitlines()):
        key = row["gpu"], *(int(row[name]) for name in ("batch", "heads", "n", "n_kv"))
        calls.setdefault(key, {})[row["part"]] = float(row["time_us"])
    alone, together, inside = [], [], []
    for (gpu, batch, heads, n, n_kv), times_us in calls.items():
        shape = LAYER | {"batch": batch, "heads": heads, "n_kv": n_kv, "overlap": 1}
        whole = {"index_heads": 32, "index_d": 128}, sum(times_us.values()), together
        for more, time_us, errors in (({}, times_us["attend"], alone), whole) if n > 2 else ():
            cost = iosim.predict(Problem(n, **shape, **more, warm_l2=True), gpu, "flash-mla")
            errors.append(abs(cost.predicted_us / time_us - 1))
            inside.append(cost.predicted_low_us <= time_us <= cost.predicted_high_us)
            assert cost.evidence == ("transferred" if gpu == "h200" else "fitted")
    for errors in (alone, together):
        assert len(errors) == 120 and (np.quantile(errors, (0.5, 0.9)) < (0.08, 0.25)).all()
    assert np.mean(inside) > 0.85


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("predict --overlap 0", "--top-k"),
        ("predict --index-heads 4 --index-d 64", "--top-k"),
        ("predict --top-k 8 --index-heads 4", "--index-d"),
        ("predict --top-k 8 --overlap 1.5", "from 0 to 1"),
        ("predict --top-k 8 --window 4", "--window"),
        ("predict --top-k 8 --linear plain", "--linear"),
        ("predict --top-k 8 --pass both", "forward only"),
        ("predict --algorithm flash-mla", "top-k attention"),
        ("predict --top-k 8 --algorithm indexer", "flash-mla"),
        ("simulate --top-k 8 --cache", "--cache"),
        *((f"{command} --top-k 8", "--top-k") for command in ("bound", "approx", "tune")),
    ],
)
def test_what_makes_no_sense_gets_one_line(cli, words, named):
    assert named in cli(f"{words} --n 64 --d 64").error


def test_a_fit_on_whole_calls_moves_the_attention_kernel(cli, tmp_path):
    """The attention is made half as slow again, and the indexer is left as it is."""
    lines = []
    for n in range(256, 4096, 512):
        cost = iosim.predict(Problem(n, n_kv=2**16, **LAYER, **INDEXER), "h100")
        lines.append(f"{n},{cost.predicted_us + cost.launches[-1].time.time_us / 2}\n")
    (times := tmp_path / "times.csv").write_text("n,time_us\n" + "".join(lines))
    flags = f"--n-kv 64k {FLAGS} {INDEX_FLAGS} --algorithm flash-mla --json"
    (fitted,) = cli(f"fit {flags}", times).json["fits"]
    assert fitted["algorithm"] == "flash-mla" and fitted["held_out"]["median"] < 0.03


def test_too_many_queries_are_refused():
    with pytest.raises(InputError, match="queries"):
        iosim.predict(Problem(2**20, 64, batch=2**11, top_k=8), "h100")


def test_explain_shows_both_extremes(cli):
    text = cli(f"predict --n 1k --n-kv 64k {FLAGS} {INDEX_FLAGS} --explain").out
    rows = text[text.index("hits L2") :].split("\n")[2:5]
    assert [row.split()[0] for row in rows] == ["0", "0.4", "1"]


def test_a_sweep_keeps_an_overlap_of_0_apart_from_the_default(cli, tmp_path):
    shape = f"--n 1k --n-kv 64k {FLAGS}"
    assert cli(f"sweep {shape} --overlap 0,1 --out", tmp_path / "out.csv").status == 0
    rows = cli("predict --json --shapes", tmp_path / "out.csv").json["rows"]
    alone = [cli(f"predict {shape} --overlap {x} --json").json["hbm_bytes"] for x in (0, 1)]
    assert [int(row["hbm_bytes"]) for row in rows] == alone
    assert cli(f"predict {shape} --json").json["hbm_bytes"] not in alone


def test_a_models_layers_are_these_calls(shared):
    path = shared / "configs/recent/deepseek-ai--DeepSeek-V3.2_config.json"
    served = iosim.study_model(
        path, "b200", tensor_parallel=8, prompt=65536, output=2, engine="vllm"
    )
    layer = iosim.predict(Problem(65536, **LAYER | {"heads": 16}, **INDEXER), "b200")
    assert served.inference.prefill.parts_us["attention"] == pytest.approx(61 * layer.sustained_us)


KERNELS = (
    "void deep_gemm::sm90_fp8_mqa_logits<64u, 128u, 2u, 256u>(unsigned int)",
    "void (anonymous namespace)::topk_transform_prefill_ragged_kernel(FastTopKParams)",
    "void vllm::moe::topkGatingSoftmax<8>(float const*)",
    "void sm90::fwd::sparse_attn_fwd_kernel<sm90::fwd::TmaParams>(SparsePrefillParams)",
)


def test_judge_finds_the_three_kernels_as_one_call(tmp_path):
    shape = LAYER | {"n": 4096, "n_kv": 32768}
    cost = iosim.predict(Problem(**shape, **INDEXER), "h100")
    index_us, select_us, attend_us = (launch.time.time_us for launch in cost.launches)
    names = KERNELS[:2] + KERNELS  # the scores are made in two pieces
    times_us = [index_us / 2, select_us / 2] * 2 + [5, attend_us]
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": 1e4 * i, "dur": us}
        | {"args": {"device": 0, "stream": 7}}
        for i, (name, us) in enumerate([*zip(names, times_us, strict=True)] * 3)
    ]
    (path := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))

    def judged(**given):
        found = iosim.judge(path, gpu="h100", **given)
        (group,) = found.to_dict()["groups"]
        return group, " ".join(note for note in found.warnings if note.kind == "wrong_shape")

    group, warnings = judged(**shape, **INDEXER)
    assert (group["calls"], group["algorithm"], warnings) == (3, "flash-mla", "")
    assert group["time_us"] == pytest.approx(cost.predicted_us)
    assert "index_heads" in judged(**shape)[1]
    assert "top_k" in judged(**shape | {"top_k": None})[1]


def test_the_time_of_one_kernel_is_never_compared_with_the_whole_calls(cli, tmp_path):
    alone_us = iosim.predict(Problem(4096, **LAYER), "h100", "flash-mla").predicted_us
    (path := tmp_path / "parts.csv").write_text(
        f"n,part,time_us\n4096,index,70\n4096,attend,{alone_us}\n4096,select,30\n"
    )
    flags = f"{FLAGS} {INDEX_FLAGS} --dtype bf16 --algorithm flash-mla"
    result = cli(f"validate {flags} --json", path)
    score = result.json["overall"]["time_us"]
    assert score["rows"] == 1 and score["median"] < 1e-9
    assert "left out (2)" in " ".join(result.err.split()) and "not read" not in result.err
