"""AMD's cards, older cards, and fp32."""

import ast
import re
from pathlib import Path
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import iosim
from benchmarks.accuracy import formats
from benchmarks.files import timed_rows
from iosim import Problem
from iosim.algorithms import lookup
from iosim.errors import InputError
from iosim.fitting.fit import fit_rows
from iosim.hardware.datasheet import all_gpus, load_gpu
from iosim.hardware.links import links_of
from iosim.prediction import cost as costs
from iosim.sim.replay import replay
from iosim.studies.dies import in_each_order
from iosim.studies.kernels import line_up

AMD = ("mi300x", "mi325x", "mi355x")
LONG = Problem(4096, 128, heads=32, dtype="bf16")


def names(problem, gpu):
    return {one.algorithm for one in line_up(problem, load_gpu(gpu)).kernels}


@pytest.mark.parametrize("gpu", all_gpus(), ids=lambda gpu: gpu.name)
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_every_call_that_eager_pytorch_runs_has_a_kernel(gpu, data):
    for dtype in {"fp16", "bf16", "fp32"} - {*gpu.architecture.lacks}:
        problem = Problem(
            n=data.draw(st.sampled_from((700, 1, 17))),
            n_kv=data.draw(st.sampled_from((1001, 1, 2048))),
            d=data.draw(st.sampled_from((512, 7, 72, 128, 1024))),
            heads=4,
            kv_heads=data.draw(st.sampled_from((2, 4))),
            dtype=dtype,
            tf32=data.draw(st.booleans()),
            pass_=data.draw(st.sampled_from(("both", "forward", "backward"))),
            **data.draw(st.sampled_from([{"causal": True}, {}, {"window": 9}, {"bias": True}])),
        )
        kernels = line_up(problem, gpu).kernels
        assert "torch-eager" in {one.algorithm for one in kernels}
        assert all(one.cost.predicted_us >= one.cost.roofline_us for one in kernels)


def test_aiter_is_within_its_targets_on_rows_left_out_of_the_fit(shared):
    fitted = fit_rows(timed_rows([shared / "measurements" / "amd.csv"])).fitted
    assert len(fitted) == 4
    for one in fitted:
        errors = sorted(abs(error) for _, error in one.cross_validated)
        assert median(errors) < 0.06 and errors[int(0.9 * len(errors))] < 0.15


@pytest.mark.parametrize("gpu", AMD)
def test_amds_cards_get_aiter_and_none_of_cudas_kernels(cli, gpu):
    cost = iosim.predict(LONG, gpu)
    assert cost.schedule.algorithm == "aiter"
    assert cost.evidence == ("transferred" if gpu == "mi325x" else "fitted")
    assert names(LONG, gpu) == {"aiter", "triton", "torch-flex", "torch-eager", "torch-math"}
    assert iosim.predict(Problem(4096, 128, heads=32), gpu).evidence == "unchecked"  # fp16
    assert "does not run on" in cli("bench --n 512 --d 64 --gpu", gpu).error
    for command in ("predict", "compare --details", "sweep"):
        run = cli(f"{command} --n 512 --d 64 --gpu", gpu)
        assert "No hardware counter" in run.out + run.err


@pytest.mark.parametrize("gpu", ["t4", "v100"])
def test_grouped_heads_before_ampere_get_the_kernel_that_runs_there(gpu):
    problem = Problem(4096, 128, heads=32, kv_heads=8, causal=True)
    found = iosim.predict(problem, gpu)
    assert found.schedule.algorithm == "torch-efficient" and "repeated first" in str(found.notes)
    assert "do not run on" in str(iosim.predict(problem, gpu, "tiled").notes)


@pytest.mark.parametrize("fields", [{"d": 128, "dtype": "fp32"}, {"d": 512}])
def test_what_aiter_refuses_does_not_default_to_a_kernel_that_spills(fields):
    problem = Problem(4096, heads=32, **fields)
    eager_us = iosim.predict(problem, "mi355x", "torch-eager").predicted_us
    assert iosim.predict(problem, "mi355x").predicted_us < 2 * eager_us


def test_aiter_in_fp16_points_to_the_kernel_that_was_timed():
    def hints(**fields):
        found = iosim.predict(Problem(4096, **fields, heads=32), "mi300x")
        return [note for note in found.notes if "bf16" in note], found.evidence

    assert hints(d=128) == (["With `dtype='bf16'` it runs assembly, which was timed."], "unchecked")
    assert hints(d=128, dtype="bf16") == ([], "fitted")
    assert hints(d=64) == ([], "unchecked")  # Composable Kernel's in either format


@pytest.mark.parametrize(("n", "heads", "kv_heads"), [(5195, 16, 16), (6705, 8, 8), (6529, 16, 4)])
def test_what_the_dies_fetch_under_a_causal_mask_is_near_the_replay(n, heads, kv_heads):
    problem = Problem(n, 128, heads=heads, kv_heads=kv_heads, causal=True, dtype="bf16")
    for one in in_each_order(iosim.predict(problem, "mi300x").schedule).values():
        replayed = sum(tensor.hbm_read_bytes for tensor in replay(one, level=0).values())
        assert costs.cost(one).l2_miss_bytes == pytest.approx(replayed, rel=0.3)


@pytest.mark.parametrize(
    ("gpu", "mask", "warnings"),
    [("mi300x", "--causal", 1), ("mi355x", "--window 300", 1), ("mi300x", "", 0)]
    + [("h100", "--causal", 0)],
)
def test_every_answer_warns_once_of_what_the_dies_fetch_under_a_mask(cli, gpu, mask, warnings):
    for command in ("predict", "compare --details", "sweep"):
        call = f"{command} --n 2048 --d 128 --heads 16 {mask} --gpu {gpu}"
        shown = [str(cli(f"{call} --json").json)]
        shown += [" ".join(cli(call).out.split())] if command != "sweep" else []
        for text in shown:
            assert text.count("dies fetch can be several times off") == warnings, call


@pytest.mark.parametrize("family", [{}, {"top_k": 64}, {"linear": "plain"}])
def test_that_warning_offers_the_replay_only_where_there_is_one(family):
    notes = iosim.predict(Problem(256, 64, causal=True, **family), "mi300x").notes
    (note,) = (note for note in notes if note.kind == "uncertain_bytes")
    assert ("iosim simulate" in note) == (not family)


def test_a_causal_block_of_aiter_takes_two_tiles():
    """32 heads of 8 tiles are 128 blocks, which leave most of the 304 SMs idle."""
    causal = iosim.predict(Problem(2048, 128, heads=32, causal=True, dtype="bf16"), "mi300x")
    assert causal.main.traffic.launch.sms_in_use(causal.gpu) == 128


def test_the_order_among_dies_changes_what_the_l2s_fetch(cli):
    shape = "--n 2048 --d 128 --heads 16 --dtype bf16"
    run = cli(f"simulate {shape} --gpu mi300x --algorithm aiter --cache --json")
    tensor_bytes = 16 * 2048 * 128 * 2
    for order, copies in (("in_turn", 8), ("by_head", 1)):  # of K and V. Q is read once
        for fetched_bytes in run.json["l2_misses"][order].values():
            assert fetched_bytes == pytest.approx((1 + 2 * copies) * tensor_bytes, rel=0.02)
    assert run.json["hbm_read_bytes"] == 3 * tensor_bytes


def test_two_gpus_of_a_mesh_have_one_link():
    assert [link.gb_per_s for link in links_of(load_gpu("mi300x"))[:7]] == [*range(64, 449, 64)]


@pytest.mark.parametrize("gpu", ["t4", "v100"])
def test_an_older_card_has_what_pytorch_runs_there(cli, gpu):
    for dtype in ("fp16", "fp32"):
        problem = Problem(2048, 64, heads=8, dtype=dtype)
        assert names(problem, gpu) == {"torch-efficient", "torch-eager", "torch-math"}
    for command in ("kernels", "predict", "compare"):
        assert "has no bf16" in cli(f"{command} --n 512 --d 64 --dtype bf16 --gpu", gpu).error
    plain, allowed = (Problem(2048, 64, dtype="fp32", tf32=tf32) for tf32 in (False, True))
    times_us = {iosim.predict(p, gpu, "torch-eager").predicted_us for p in (plain, allowed)}
    assert len(times_us) == 1
    assert lookup(
        iosim.predict(Problem(512, 64, heads=4, kv_heads=1), gpu).schedule.algorithm
    ).fused


@pytest.mark.parametrize("d", [64, 128, 192, 256, 512])
def test_flex_attention_fits_100_kb(d):
    cost = iosim.predict(Problem(4096, d), "a6000", "torch-flex")
    assert cost.can_run and cost.main.traffic.launch.block.shared_bytes <= 101376
    assert any("must be given smaller" in note for note in cost.notes) == (d > 128)
    assert d > 128 or cost.schedule.tiles[:2] == (128, 64)  # PyTorch's default for Ampere


@pytest.mark.parametrize(("name", "d"), [("latent", 64), ("torch-flex", 4096)])
def test_a_refusal_names_the_kernel_that_was_asked_for(name, d):
    with pytest.raises(InputError, match=name) as error:
        iosim.predict(Problem(512, d), "a6000", name)
    assert "flash3" not in str(error.value)


def test_tf32_speeds_up_only_the_kernels_that_heed_it():
    plain, allowed = (Problem(4096, 128, heads=8, dtype="fp32", tf32=on) for on in (False, True))
    for name, heeds in (("torch-eager", True), ("triton", True), ("torch-efficient", False)):
        slow, fast = (iosim.predict(p, "h100", name).predicted_us for p in (plain, allowed))
        assert slow > 1.5 * fast if heeds else slow == fast


@pytest.mark.parametrize(
    ("more", "unit", "absent"),
    [
        ("--algorithm tiled", "ordinary cores", "tensor cores"),
        ("--algorithm tiled --tf32", "tensor cores", "ordinary cores"),
        ("--algorithm torch-efficient", "tensor cores", "ordinary cores"),  # in three passes
        ("--algorithm torch-efficient --tf32 --gpu t4", "ordinary cores", "tensor cores"),
    ],
)
def test_the_limit_in_fp32_is_the_unit_that_multiplies(cli, more, unit, absent):
    call = f"--n 4096 --d 64 --heads 8 --dtype fp32 {more}"
    assert cli(f"predict {call} --json").json["limited_by"] == unit
    text = " ".join(cli(f"predict {call} --explain").out.split())
    assert f"limited by {unit}" in text and f"Each alone: {unit}" in text
    assert not re.search(rf"{absent} \d|limited by {absent}", text)


def test_a_comparison_in_fp32_blames_no_tensor_cores(cli):
    text = cli("compare --n 4096 --d 64 --heads 8 --dtype fp32 --algorithm tiled --no-measure").out
    sentence = "limited by multiplying on the ordinary cores. Tiled executes about as many FLOPs"
    assert sentence in " ".join(text.split())


@pytest.mark.parametrize(
    ("more", "tflops", "peak_tflops", "unit"),
    [
        ("--gpu a100-80gb", 15, 19.5, "ordinary cores"),
        ("--gpu a100-80gb --tf32", 120, 156, "tensor cores"),
        ("--gpu a100-80gb --algorithm torch-efficient", 36, 156, "tensor cores"),
        ("--gpu t4 --tf32", 6, 8.1, "ordinary cores"),
    ],
)
def test_a_time_in_fp32_is_judged_by_the_unit_that_multiplies(cli, more, tflops, peak_tflops, unit):
    time_us = 4 * 8 * 4096**2 * 64 / tflops / 1e6
    found = cli(f"judge --time-us {time_us} --n 4096 --d 64 --heads 8 --dtype fp32 {more} --json")
    assert found.json["flops_share_of_peak"] == pytest.approx(tflops / peak_tflops, rel=0.01)
    assert found.json["limited_by"] == unit and "% busy" in found.json["limit_evidence"]


@pytest.mark.parametrize("format_", ["fp32 --tf32", "fp32", "FP32"])
def test_the_default_kernel_in_fp32_is_one_that_exists(cli, format_):
    call = f"--n 4096 --d 128 --heads 8 --dtype {format_} --json"
    (row,), alone = cli(f"sweep {call}").json["rows"], cli(f"predict {call}").json
    assert row["member"] == alone["member"] and not lookup(row["member"]).runnable


@pytest.mark.parametrize("n", [1, 1024])
@pytest.mark.parametrize("family", [{"linear": "plain"}, {"linear": "kda"}, {"top_k": 256}])
def test_in_fp32_ours_is_the_default_only_since_no_description_takes_the_call(n, family):
    """If one comes to take it, `default_kernel` should choose that, and the note must go."""
    problem = Problem(n, 128, n_kv=1024, heads=8, dtype="fp32", **family)
    with pytest.raises(InputError, match="No kernel that is described"):
        names(problem, "h100")
    notes = " ".join(iosim.predict(problem, "h100").notes)
    assert "No library's is described" in notes and "iosim kernels" not in notes


def test_the_math_backend_keeps_its_scores_in_fp32():
    scores = 32 * 4096**2
    eager, math = (iosim.predict(LONG, "h100", name) for name in ("torch-eager", "torch-math"))
    assert eager.l2_write_bytes == pytest.approx(scores * (2 + 2), rel=0.05)
    # S, P, which scores are hidden, P again with those rows zeroed, and P rounded.
    assert math.l2_write_bytes == pytest.approx(scores * (4 + 4 + 1 + 4 + 2), rel=0.08)


def test_no_code_outside_hardware_asks_for_a_vendor():
    vendor = re.compile(r"(?i)nvidia|\bamd\b|_amd|instinct|radeon|\bmi3\d\d|cdna|gfx\d")
    root = Path(iosim.__file__).parent
    for path in set(root.rglob("*.py")) - set(root.glob("hardware/*.py")):
        tests = (getattr(node, "test", None) for node in ast.walk(ast.parse(path.read_text())))
        assert not [t.lineno for t in tests if t and vendor.search(ast.unparse(t))], path


def test_fp32_and_wide_heads_are_within_a_fifth_on_fresh_shapes():
    for name, rows in formats.scored().items():
        for dtype in {one.row.problem.gemm_dtype for one in rows}:
            own = [one for one in rows if one.row.problem.gemm_dtype == dtype]
            assert median(abs(one.error("time_us")) for one in own) < 0.2, (name, dtype)


def test_the_search_for_tiles_weighs_them_in_tf32():
    problem = Problem(4096, 64, heads=32, causal=True, dtype="fp32", tf32=True)
    chosen = iosim.predict(problem, "h100", "tiled").predicted_us
    assert chosen <= iosim.predict(problem, "h100", "flash2", tiles=(256, 128, 1)).predicted_us
