"""iosim.attention, as a user calls it."""

import ml_dtypes
import numpy as np
import pytest

import iosim
from iosim.core.masks import Mask
from iosim.gpu import device
from iosim.sim import reference

gpu = pytest.mark.gpu
TILED = ("flash1", "flash2", "decode", "tiled")


def normal(*shape, seed=0, dtype=np.float16, spread=1.0):
    return (spread * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def run(q, k, v, **options):
    import cupy

    def upload(x):
        return cupy.asarray(np.ascontiguousarray(x).view(np.uint8)).view(x.dtype)

    return iosim.attention(upload(q), upload(k), upload(v), **options).get().astype(np.float64)


def exact(q, k, v, **mask):
    return reference.attention(q, k, v, Mask(q.shape[1], k.shape[1], **mask))[0]


def test_arrays_in_host_memory_are_refused():
    with pytest.raises(iosim.InputError, match="q is not on a GPU"):
        iosim.attention(normal(4, 64), normal(4, 64), normal(4, 64))
    with pytest.raises(iosim.InputError, match="q is a list"):
        iosim.attention([[1.0]], [[1.0]], [[1.0]])


@gpu
@pytest.mark.parametrize("algorithm", ["naive", *TILED])
def test_five_queries_over_two_keys(algorithm):
    q, k, v = normal(5, 64), normal(2, 64, seed=1), normal(2, 64, seed=2)
    out = run(q, k, v, causal=True, algorithm=algorithm)
    assert not out[:3].any()
    np.testing.assert_allclose(out[3], v[0], atol=2e-3)  # its only key


@gpu
@pytest.mark.parametrize("algorithm", ["naive", *TILED])
def test_scores_that_would_overflow_a_careless_softmax(algorithm):
    """Scores near +-4000, all exact in fp16, and in the last row all very negative."""
    rng = np.random.default_rng(0)
    q, k = (16 * rng.integers(-2, 3, (1, n, 64)).astype(np.float16) for n in (130, 700))
    k[..., 0], q[:, -1], q[:, -1, 0] = 32, 0, -1000
    v = normal(1, 700, 64)
    np.testing.assert_allclose(run(q, k, v, algorithm=algorithm), exact(q, k, v), atol=6e-3)


@gpu
@pytest.mark.parametrize("d", [1, 20, 96])
def test_widths_that_need_padding(d):
    q, k, v = (normal(2, 150, d, seed=seed) for seed in range(3))
    np.testing.assert_allclose(run(q, k, v), exact(q, k, v), atol=2e-3)


@gpu
@pytest.mark.parametrize("algorithm", ["naive", "flash1", "tiled"])
def test_scales(algorithm):
    q, k, v = (normal(1, 600, 64, seed=seed) for seed in range(3))
    out = run(q, k, v, scale=0.25, value_scale=0.5, algorithm=algorithm)
    np.testing.assert_allclose(out, exact(2 * q, k, v) / 2, atol=6e-3)


@gpu
def test_packed_sequences():
    q, k, v = normal(205, 4, 64), normal(205, 2, 64, seed=1), normal(205, 2, 64, seed=2)
    out = run(q, k, v, lengths=[5, 200], causal=True)
    for rows in (slice(0, 5), slice(5, 205)):
        expected = exact(*(x[rows].swapaxes(0, 1) for x in (q, k, v)), causal=True)
        np.testing.assert_allclose(out[rows].swapaxes(0, 1), expected, atol=3e-3)


@gpu
@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4, 64), (4, 32), (4, 32)], {}, "same batch and d"),
        ([(4, 64), (4, 64), (5, 64)], {}, "one shape"),
        ([(64,)] * 3, {}, "Give both as"),
        ([(0, 64), (4, 64), (4, 64)], {}, "empty"),
        ([(3, 4, 64), (2, 4, 64), (2, 4, 64)], {}, "not divisible"),
        ([(4, 512)] * 3, {}, "d up to 256"),
        ([(9, 2, 64)] * 3, {"lengths": [4, 9]}, "add up to 13"),
        ([(4, 64)] * 3, {"scale": -1}, "positive"),
        ([(4, 64)] * 3, {"algorithm": "torch-flash"}, "other people's"),
    ],
)
def test_bad_calls(shapes, options, message):
    with pytest.raises(iosim.InputError, match=message):
        run(*(normal(*shape) for shape in shapes), **options)


@gpu
@pytest.mark.parametrize(("d", "d_v", "kv_heads"), [(128, 128, 2), (576, 512, 1)])
@pytest.mark.parametrize("lengths", [None, (1, 150, 4, 1)])
def test_a_paged_cache_whose_unused_slots_hold_nan(lengths, d, d_v, kv_heads):
    import cupy

    kv_lengths, page, pages = (1500, 150, 37, 1), 16, 120
    counts = lengths or (1,) * 4
    q = normal(sum(counts), 16, d)
    k, v = (np.full((pages * page, kv_heads, width), np.nan, np.float16) for width in (d, d_v))
    free, table, expected = list(np.random.default_rng(0).permutation(pages)), [], []
    for own, n_kv in zip(np.split(q, np.cumsum(counts)[:-1]), kv_lengths, strict=True):
        row = [free.pop() for _ in range(0, n_kv, page)]
        table.append(row + [-1] * (100 - len(row)))
        slots = [row[key // page] * page + key % page for key in range(n_kv)]
        k[slots] = normal(n_kv, kv_heads, d, seed=n_kv)
        v[slots] = k[slots, :, :d_v] if d_v < d else normal(n_kv, kv_heads, d, seed=n_kv + 1)
        found = exact(*(x.swapaxes(0, 1) for x in (own, k[slots], v[slots])), causal=True)
        expected.append(found.swapaxes(0, 1))
    k, v = (cupy.asarray(pool).reshape(pages, page, kv_heads, -1) for pool in (k, v))
    options = {"page_table": table, "lengths": lengths, "kv_lengths": kv_lengths, "causal": True}
    out = iosim.attention(cupy.asarray(q), k, k[..., :d_v] if d_v < d else v, **options)
    np.testing.assert_allclose(out.get(), np.concatenate(expected), atol=4e-3)


@gpu
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_lengths": None}, "needs `kv_lengths`"),
        ({"kv_lengths": [8, 13]}, "the 4 pages of 4 tokens"),
        ({"page_table": [[0, 1, 2], [3, 5, -1]]}, "names page 5"),
        ({"kv_lengths": [8, 9]}, "names page -1"),
        ({"page_table": [[0.0, 1, 2], [3, 4, 0]]}, "integers"),
        ({"page_table": [[0, 1], [2]]}, "rows of one length"),
        ({"lengths": [1, 2]}, "add up to 3"),
    ],
)
def test_bad_page_tables(options, message):
    good = {"page_table": [[0, 1, 2], [3, 4, -1]], "kv_lengths": [8, 5]}
    with pytest.raises(iosim.InputError, match=message):
        run(normal(2, 2, 64), *[normal(5, 4, 2, 64)] * 2, **good | options)


@gpu
def test_a_narrow_v_that_is_a_view_of_k_runs_on_any_kernel():
    import cupy

    q, k = normal(2, 150, 192), normal(2, 150, 192, seed=1)
    keys = cupy.asarray(k)
    out = iosim.attention(cupy.asarray(q), keys, keys[..., :128], algorithm="flash2")
    np.testing.assert_allclose(out.get(), exact(q, k, k[..., :128]), atol=2e-3)


@gpu
def test_bad_formats_and_layouts():
    import cupy

    x = cupy.asarray(normal(64, 64))
    with pytest.raises(iosim.InputError, match="holds float32"):
        run(*[normal(4, 64, dtype=np.float32)] * 3)
    with pytest.raises(iosim.InputError, match="do not go with"):
        run(normal(4, 64), *[normal(4, 64, dtype=ml_dtypes.bfloat16)] * 2)
    with pytest.raises(iosim.InputError, match="not contiguous"):
        iosim.attention(x, x.T, x)


@gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("n", "n_kv"), [(1, 1021), (129, 127), (1021, 1021)])
def test_error_is_within_twice_eager_pytorchs(n, n_kv, dtype):
    """The tensors are PyTorch's own, and strided as (batch, n, heads, d)."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, rows, 3, 128, device="cuda", dtype=getattr(torch, dtype)).transpose(1, 2)
        for rows in (n, n_kv, n_kv)
    )

    def eager(q, k, v):
        return torch.softmax(q @ k.transpose(2, 3) / 128**0.5, -1) @ v

    expected = eager(q.double(), k.double(), v.double())
    allowed = 2 * (eager(q, k, v) - expected).abs().max()
    for algorithm in ("naive", *TILED):
        out = torch.from_dlpack(iosim.attention(q, k, v, algorithm=algorithm))
        assert (out - expected).abs().max() <= allowed, algorithm


@gpu
@pytest.mark.parametrize("d", [64, 128, 256])
def test_fp8_sums_over_long_rows_do_not_drift(d):
    """With every value 1, the output is 1. Summed on the tensor cores alone it would be 0.8."""
    if device.card().compute_capability != (9, 0):
        pytest.skip("fp8 products need a Hopper card")
    fp8 = ml_dtypes.float8_e4m3fn
    q, k = normal(140, 128, d, dtype=fp8), normal(1, 16384, d, seed=1, dtype=fp8)
    np.testing.assert_allclose(run(q, k, np.ones_like(k)), 1, atol=0.01)


@gpu
@pytest.mark.parametrize("top", [9, 13, 400])
def test_in_fp8_a_large_first_score_leaves_the_later_weights(top):
    """As with an attention sink. At 13, each later key weighs 2^-19 of it, and all together 7%."""
    if device.card().compute_capability != (9, 0):
        pytest.skip("fp8 products need a Hopper card")
    q, k, v = np.zeros((140, 128, 64)), np.zeros((1, 32768, 64)), np.ones((1, 32768, 64))
    q[..., 0], k[0, 0, 0], v[0, 0] = 8, 1, 0
    found = run(*(x.astype(ml_dtypes.float8_e4m3fn) for x in (q, k, v)), scale=top / 8)
    np.testing.assert_allclose(found, 32767 / (32767 + np.exp(top)), rtol=0.03, atol=1e-6)


@gpu
def test_in_fp8_the_largest_scores_stay_finite_and_nan_shows():
    if device.card().compute_capability != (9, 0):
        pytest.skip("fp8 products need a Hopper card")
    fp8 = ml_dtypes.float8_e4m3fn
    q, k = (np.clip(normal(1, 300, 128, seed=s, spread=400), -448, 448).astype(fp8) for s in (0, 1))
    q[0, 7, 3] = np.nan
    found = run(q, k, np.ones_like(k))[0]
    np.testing.assert_allclose(np.delete(found, 7, axis=0), 1, atol=0.01)
    assert np.isnan(found[7]).all()


@gpu
@pytest.mark.parametrize("n_kv", [1000, 100_000])
def test_a_nan_shows_though_the_keys_are_split(n_kv):
    q, k = normal(2, 1, 64), normal(2, n_kv, 64, seed=1)
    q[1, 0, 3] = np.nan
    found = run(q, k, k)
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()


@gpu
def test_fp8_cache_from_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    q = torch.randn(8, 1, 128, device="cuda", dtype=torch.float16)
    k, v = (torch.randn(2, 999, 128, device="cuda").to(torch.float8_e4m3fn) for _ in "kv")
    expected = exact(*(x.float().cpu().numpy() for x in (q, k, v)))
    np.testing.assert_allclose(iosim.attention(q, k, v).get(), expected, atol=5e-4)


@gpu
def test_a_mask_function_changed_scores_and_a_narrower_v():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 4, 300, d, device="cuda").half() for d in (192, 192, 128))
    sinks, index = torch.arange(4.0, device="cuda") + 2, torch.arange(300, device="cuda")
    options = {"softcap": 2.0, "alibi": True, "sinks": sinks}
    found = iosim.attention(q, k, v, mask=lambda b, h, q, kv: (q + kv + h) % 3 > 0, **options)
    head = torch.arange(4, device="cuda")[:, None, None]
    scores = 2 * torch.tanh(q.double() @ k.double().mT / 192**0.5 / 2)
    scores -= 0.25 ** (head + 1) * (index[:, None] - index).abs()
    scores = scores.masked_fill((index[:, None] + index + head) % 3 == 0, -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(2, 4, 300, 1)], -1).softmax(-1)
    expected = weights[..., :300] @ v.double()
    assert (torch.as_tensor(found, device="cuda") - expected).norm() <= 2e-3 * expected.norm()
