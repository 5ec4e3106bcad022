"""Attention's forms, against figures worked out by hand and PyTorch's own results."""

import random
from dataclasses import replace

import numpy as np
import pytest

import iosim
from iosim import BlockMask, Problem
from iosim.algorithms import unbuilt
from iosim.core.fields import FORMS
from iosim.core.measurements import SHAPE_COLUMNS, problem_cells, read_rows
from iosim.formats.csvfile import write_table
from iosim.gpu.sources import why_no_kernel
from iosim.perf.visits import cut_share
from iosim.sim.changes import alibi_slopes

EACH_FORM = {
    **dict.fromkeys(FORMS, True),
    **{"d_v": 32, "page_size": 16, "softcap": 30.0, "dropout": 0.1, "top_k": 64},
    "mask": lambda b, h, q, kv: (q + kv) % 300 < 9,
}
PLAIN = Problem(256, 64, n_kv=1000, heads=4, causal=True)


def tensor(cost, name):
    return next(t for t in cost.tensors if t.name == name)


@pytest.mark.parametrize("form", FORMS)
def test_no_form_is_ignored_or_run_without_a_kernel(form):
    problem = replace(PLAIN, **{form: EACH_FORM[form]})
    plain, formed = (iosim.simulate(p, "h100") for p in (PLAIN, problem))
    assert formed.failure is None
    assert formed.tensors != plain.tensors or not np.allclose(formed.output, plain.output)
    for algorithm in ("naive", "flash1", "flash2", "flash3", "decode"):
        cost = iosim.predict(problem, "h100", algorithm)
        if note := unbuilt(cost.schedule):
            assert note in cost.notes and note.field == form
            assert why_no_kernel(cost.schedule) == note and cost.evidence == "unchecked"
    pass_ = "forward" if problem.top_k else "backward"  # it has no other
    naive = iosim.predict(replace(problem, pass_=pass_), "h100", "naive")
    assert bool(unbuilt(naive.schedule)) == (form != "top_left")


def test_tiled_takes_a_kernel_that_was_built_for_the_form():
    assert not why_no_kernel(iosim.predict(Problem(1024, 192, d_v=128), "h100").schedule)


def test_forms_go_through_a_shape_file(tmp_path):
    problem = replace(PLAIN, **EACH_FORM | {"mask": None, "top_k": None})
    problems = [problem, PLAIN, replace(PLAIN, top_k=9, overlap=0, index_heads=2, index_d=32)]
    write_table(tmp_path / "s.csv", SHAPE_COLUMNS, [problem_cells(p) for p in problems])
    rows = read_rows(tmp_path / "s.csv", gpu=iosim.load_gpu("h100")).rows
    assert [row.problem for row in rows] == problems


def test_replacing_d_moves_a_d_v_that_was_not_set_apart():
    assert replace(PLAIN, d=128).d_v == 128
    assert replace(Problem(8, 192, d_v=128), d=256).d_v == 128


def test_latent_decode_reads_the_cache_once():
    problem = Problem(1, 576, d_v=512, latent=True, n_kv=4096, batch=32, heads=16, kv_heads=1)
    cost, cache_bytes = iosim.predict(problem, "h100"), 32 * 4096 * 576 * 2
    assert cost.flops == 2 * (576 + 512) * 32 * 16 * 4096
    assert cost.compulsory_bytes == cache_bytes + 32 * 16 * (576 + 512) * 2
    assert tensor(cost, "K").l2_read_bytes == cache_bytes
    assert cost.hbm_bytes < 1.05 * cache_bytes
    assert cost.predicted_us < 2.5 * cost.roofline_us
    assert "limit" not in [note.kind for note in cost.notes]


def test_the_bound_holds_for_the_simulators_schedules_and_halves_for_a_latent_v():
    rng = random.Random(0)
    for _ in range(60):
        d = rng.randint(1, 12)
        widths = {"d_v": rng.randint(1, d), "latent": rng.random() < 0.6}
        problem, tiles = Problem(rng.randint(20, 300), d, **widths), (rng.randint(1, 60), 1)
        run = iosim.simulate(problem, "h100", "flash2", tiles=tiles, count_only=True)
        bound = iosim.lower_bound(problem, run.peak_elements).elements
        assert bound <= run.loaded_elements + run.stored_elements, problem
    n, m = 2**20, 2**16
    for latent, factor in ((False, 4), (True, 2)):
        bound = iosim.lower_bound(Problem(n, 48, d_v=32, latent=latent), m).elements
        assert bound == pytest.approx(factor * n * n * 48 * 32 / m, rel=0.01)


def test_pages_add_their_table_and_round_the_cache_up():
    plain = Problem(1, 128, n_kv=1000, batch=3, heads=2)
    flat, tokens, pages = (
        iosim.predict(replace(plain, page_size=size), "h100", "decode", tiles=(1, 64))
        for size in (None, 1, 256)
    )
    assert tokens.l2_read_bytes - flat.l2_read_bytes == 3 * 2 * 1024 * 4
    assert pages.peak_memory_bytes - flat.peak_memory_bytes == 3 * (24 * 2 * 512 + 4 * 4)


def test_a_dense_mask_skips_nothing_and_is_shared_while_a_bias_is_not():
    window = Problem(2048, 64, batch=2, heads=8, window=256)
    dense, biased, unmasked = (
        iosim.predict(problem, "h100", "torch-efficient")
        for problem in (
            replace(window, dense_mask=True),
            replace(window, dense_mask=True, bias=True),
            window.unmasked(),
        )
    )
    assert dense.flops == iosim.predict(window, "h100").flops
    assert dense.executed_flops == unmasked.executed_flops
    assert tensor(dense, "mask").l2_read_bytes == tensor(biased, "bias").hbm_read_bytes == 2**27
    assert tensor(dense, "mask").hbm_read_bytes < 1.1 * 2**23


@pytest.mark.parametrize(
    ("flags", "field"),
    [
        ("--n 1 --n-kv 512 --causal", "--top-left"),
        ("--n 64 --n-kv 512 --causal", "--top-left"),
    ],
)
def test_pytorchs_conventions_are_pointed_out(cli, flags, field):
    def notes(more):
        return " ".join(cli(f"predict --d 64 --json {flags} {more}").json["notes"])

    assert field in notes("--algorithm torch-efficient")
    assert field not in notes(f"--algorithm torch-efficient {field}") + notes("")


def test_a_column_is_causal_is_pointed_out(cli, tmp_path):
    (shapes := tmp_path / "s.csv").write_text("n,n_kv,d,is_causal\n8,8,8,1\n4,8,8,1\n")
    assert "line 3: is_causal" in " ".join(cli("predict --shapes", shapes).err.split())
    run = cli("predict --top-left --json --shapes", shapes)
    assert "is_causal" not in run.err and run.json["rows"][1]["flops"] == 32 * 10


def test_outputs_and_gradients_equal_pytorchs():
    torch = pytest.importorskip("torch")
    rng, n, n_kv = np.random.default_rng(0), 9, 14
    shapes = {"q": (3, n, 8), "k": (3, n_kv, 8), "v": (3, n_kv, 5), "d_out": (3, n, 5)}
    given = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    q, k, v, d_out = (torch.tensor(array, requires_grad=True) for array in given.values())
    problem = Problem(n, 8, d_v=5, n_kv=n_kv, heads=3, causal=True, top_left=True, pass_="both")
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    cases = [(problem, {}, out)]

    bias, sinks = rng.standard_normal((3, n, n_kv)), rng.standard_normal(3)
    age = torch.arange(n)[:, None] - torch.arange(n_kv)
    slopes = torch.tensor([2.0**-4, 2.0**-8, 2.0**-2])[:, None, None]
    scores = 2 * torch.tanh(q @ k.mT / 8**0.5 / 2) - slopes * age + torch.tensor(bias)
    scores = scores.masked_fill(age < 0, -torch.inf)
    scores = torch.cat([scores, torch.tensor(sinks)[:, None, None].expand(3, n, 1)], -1)
    changed = replace(problem, softcap=2, alibi=True, bias=True, sinks=True, page_size=3)
    cases.append((changed, {"bias": bias, "sinks": sinks}, scores.softmax(-1)[..., :-1] @ v))
    for problem, more, out in cases:
        run = iosim.simulate(problem, "h100", "flash2", tiles=(4, 3, 2), **given, **more)
        right = [out.detach(), *torch.autograd.grad(out, (q, k, v), d_out)]
        for found, expected in zip([run.output, *run.gradients.values()], right, strict=True):
            np.testing.assert_allclose(found[0], expected.numpy(), atol=1e-12)
    np.testing.assert_allclose(alibi_slopes(8), 0.5 ** np.arange(1, 9))


def test_a_mixed_batch_costs_no_more_than_its_parts():
    shape = {"d": 128, "heads": 32, "kv_heads": 8, "causal": True}
    mixed = Problem(lengths=[1] * 63 + [512], kv_lengths=[4096] * 64, **shape)
    parts = Problem(512, n_kv=4096, **shape), Problem(1, n_kv=4096, batch=63, **shape)
    for gpu in ("h100", "a100-80gb"):
        whole = iosim.predict(mixed, gpu)
        assert whole.predicted_us <= 1.05 * sum(iosim.predict(p, gpu).predicted_us for p in parts)
        assert whole.flops == sum(iosim.predict(p, gpu).flops for p in parts)
        again = iosim.predict(mixed, gpu, whole.schedule.algorithm, tiles=whole.schedule.tiles)
        assert again.schedule == whole.schedule


@pytest.mark.parametrize("forms", [{}, {"window": 40, "page_size": 4, "sinks": True}])
def test_a_batch_in_two_parts_is_simulated_and_counted_alike(forms):
    lengths = {"lengths": (1, 200, 3, 1, 70), "kv_lengths": (3000, 200, 1500, 7, 900)}
    problem = Problem(d=16, heads=4, kv_heads=2, causal=True, **lengths, **forms)
    run = iosim.simulate(problem, "h100", "flash2:decode=16", cache=True)
    assert len(run.schedule.passes) == 2 and run.failure is None and run.max_error < 1e-12
    assert (
        run.cache.l2_read_bytes == iosim.predict(problem, "h100", "flash2:decode=16").l2_read_bytes
    )


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_a_block_mask_under_a_causal_one_moves_what_the_cache_simulation_does(share):
    kept = (np.random.default_rng(0).random((128, 128)) < share) | np.eye(128, dtype=bool)
    problem = Problem(16384, 128, heads=16, causal=True, block_mask=BlockMask(kept))
    cache = iosim.simulate(problem, "h100", cache=True, count_only=True).cache
    assert cache.predicted_hbm_bytes == pytest.approx(cache.hbm_bytes, rel=0.1)


def test_a_block_mask_on_a_billion_tokens():
    mask = BlockMask([[1, 0, 0, 1], [0, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 0]], 2**28)
    cost = iosim.predict(Problem(2**30, 64, causal=True, block_mask=mask), "h100")
    assert cost.flops == 256 * (2 * 2**56 + 3 * 2**27 * (2**28 + 1))
    assert cost.partial_blocks == 3


def test_a_varlen_batch_is_split_by_each_sequences_keys():
    shape = {"d": 64, "heads": 8, "kv_heads": 2, "page_size": 16}
    problem = Problem(lengths=(1, 1, 1), kv_lengths=(100, 6400, 1300), **shape)
    run = iosim.simulate(problem, "h100", "decode", tiles=(1, 64, 10), cache=True)
    cost = iosim.predict(problem, "h100", "decode", tiles=(1, 64, 10))
    loops = [len(work.iterations) for work in run.schedule.launches[0].work_tiles()]
    assert loops == [10] * 2 * 10 + [7] * 2 * 3 + [2] * 2
    assert tensor(cost, "O_part").l2_read_bytes == (10 + 3 + 1) * 8 * 64 * 2
    assert run.failure is None and run.max_error < 1e-12
    assert run.cache.l2_read_bytes == cost.l2_read_bytes


def test_one_long_cache_among_short_ones_is_shared_out():
    shape = {"d": 128, "heads": 8, "kv_heads": 1, "page_size": 16}
    problem = Problem(lengths=[1] * 1000, kv_lengths=[200_000] + [200] * 999, **shape)
    cost = iosim.predict(problem, "h100")
    assert cost.predicted_us < 1.5 * cost.roofline_us


def test_a_mixed_batchs_partial_results_have_no_rows_for_its_prefill():
    shape = {"d": 128, "heads": 8, "kv_heads": 1, "causal": True}
    problem = Problem(lengths=(8192, 1, 1), kv_lengths=(8192, 50_000, 50_000), **shape)
    cost = iosim.predict(problem, "h100", "flash3:decode=1")
    long, short = (part.tiles.splits for part in cost.schedule.passes)
    assert long == 1 < short
    assert cost.peak_memory_bytes == cost.compulsory_bytes + short * 2 * 8 * (2 * 128 + 4)


@pytest.mark.parametrize("gpu", ["h100", "a100-80gb"])
@pytest.mark.parametrize(
    "shape",
    [
        {"n": 1, "d": 576, "d_v": 512, "latent": True, "kv_heads": 1, "page_size": 64},
        {"n": 1, "d": 128, "kv_heads": 8, "page_size": 1, "kv_dtype": "fp8"},
        {"n": 2000, "d": 192, "d_v": 128, "causal": True, "page_size": 16},
    ],
)
def test_the_default_plan_of_a_serving_form_has_a_kernel(shape, gpu):
    cost = iosim.predict(Problem(n_kv=5000, batch=4, heads=32, **shape), gpu)
    assert why_no_kernel(cost.schedule) is None


def test_the_share_of_tiles_that_a_function_cuts_equals_a_count_of_them():
    def function(b, h, q, kv):
        return (abs(q - kv) < 200 + 90 * h) & (kv % 500 != 7)

    problem, index = Problem(700, 64, heads=4, mask=function).normal(), np.arange(700)
    kept = function(0, np.arange(4)[:, None, None], index[:, None], index)
    tiles = [
        kept[head : head + 2, row : row + 48, key : key + 80]
        for head in (0, 2)
        for row in range(0, 700, 48)
        for key in range(0, 700, 80)
    ]
    cut = [tile.shape[-1] < 80 or not tile.all() for tile in tiles if tile.any()]
    assert 0 < cut_share(problem.domain, 48, 80, 2) == pytest.approx(np.mean(cut)) != 1
