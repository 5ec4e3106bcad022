"""`iosim.torch.attention` on padded and packed batches, against attention written out."""

import pytest
import torch

import iosim


def written_out(q, k, v, sinks=None, *, seen, softcap=None):
    """`seen` is (batch, n, n_kv)."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    last = scores.new_full((1,), -1e4) if sinks is None else sinks[:, None, None]
    scores = scores.where(seen[:, None].to(q.device), -torch.inf)
    return torch.cat([scores, last.expand(*q.shape[:3], 1)], 3).softmax(3)[..., :-1] @ v


def band(n, n_kv, causal=False, window=None):
    back = torch.arange(n_kv - n, n_kv)[:, None] - torch.arange(n_kv)
    return (back >= 0) & (back < (window or n_kv)) if causal or window else back == back


def drawn(device, batch, n, n_kv, d, d_v=None, dtype=torch.bfloat16):
    shapes = (n, 4, d), (n_kv, 2, d), (n_kv, 2, d_v or d)
    return [torch.randn(batch, *s, dtype=dtype, device=device).transpose(1, 2) for s in shapes]


def assert_within_twice_eagers_error(function, inputs, **reference):
    def results(function, dtype, **options):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves, **options)
        return out, *torch.autograd.grad(out, leaves, d_out.to(dtype))

    q, _, v, *_ = inputs
    d_out = torch.randn(*q.shape[:3], v.shape[3], dtype=q.dtype, device=q.device)
    found = results(function, q.dtype)
    eager, exact = (results(written_out, dtype, **reference) for dtype in (q.dtype, torch.float64))
    names = ("O", "dQ", "dK", "dV", "dSinks")
    for name, ours, theirs, right in zip(names, found, eager, exact, strict=False):
        allowed = 2 * (theirs - right).norm() if name != "dSinks" else 0.02 * right.norm()
        assert (ours - right).norm() <= allowed, name
        assert (ours - right).abs().max() <= 0.03 * right.abs().max(), name


def attention(**options):
    return lambda q, k, v, sinks=None: iosim.torch.attention(q, k, v, sinks=sinks, **options)


BANDS = [{}, {"causal": True}, {"window": 150}]


@pytest.mark.parametrize("options", BANDS)
@pytest.mark.parametrize(("n", "n_kv"), [(397, 397), (1, 700), (20, 520)])
@pytest.mark.parametrize("has_holes", [False, True])
def test_padding_on_either_side_or_between(device, has_holes, n, n_kv, options):
    is_real = torch.ones(4, n_kv, dtype=torch.long)
    is_real[0, :261] = is_real[1, 130:] = is_real[2] = 0
    is_real[3, 50:190] = not has_holes
    function = attention(attention_mask=is_real.to(device), **options)
    seen = band(n, n_kv, **options) & is_real.bool()[:, None]
    assert_within_twice_eagers_error(function, drawn(device, 4, n, n_kv, 64), seen=seen)


@pytest.mark.parametrize("options", BANDS)
@pytest.mark.parametrize("as_tensors", [False, True])
def test_lengths_of_a_padded_batch(device, as_tensors, options):
    lengths, kv_lengths = [300, 0, 129, 70], [420, 33, 129, 20]
    seen = torch.zeros(4, 300, 420, dtype=torch.bool)
    for row, n, n_kv in zip(seen, lengths, kv_lengths, strict=True):
        row[:n, :n_kv] = band(n, n_kv, **options)
    if as_tensors:
        lengths, kv_lengths = (torch.tensor(x, device=device) for x in (lengths, kv_lengths))
    function = attention(lengths=lengths, kv_lengths=kv_lengths, **options)
    assert_within_twice_eagers_error(function, drawn(device, 4, 300, 420, 128), seen=seen)


@pytest.mark.parametrize("options", BANDS)
@pytest.mark.parametrize("kv_lengths", [None, (300, 9, 5, 0, 401)])
def test_a_packed_batch(device, kv_lengths, options):
    lengths = (257, 0, 1, 40, 333)
    pairs = zip(lengths, kv_lengths or lengths, strict=True)
    seen = torch.block_diag(*(band(*pair, **options) for pair in pairs))[None]

    def packed(*inputs):
        flat = (x[0].transpose(0, 1) for x in inputs)
        out = iosim.torch.attention(*flat, lengths=lengths, kv_lengths=kv_lengths, **options)
        return out.transpose(0, 1)[None]

    assert_within_twice_eagers_error(packed, drawn(device, 1, *seen.shape[1:], 128), seen=seen)


@pytest.mark.parametrize("d", [64, 128, 256])
@pytest.mark.parametrize("is_padded", [False, True])
def test_soft_cap_and_sinks(device, is_padded, d):
    is_real = torch.arange(333) >= torch.tensor([[0], [140 * is_padded]])
    mask = is_real.to(device) if is_padded else None
    inputs = [*drawn(device, 2, 333, 333, d), torch.tensor([-1.0, 0.5, 3, 5], device=device)]
    inputs[3] = inputs[3].bfloat16()
    function = attention(attention_mask=mask, window=200, softcap=1.5)
    seen = band(333, 333, window=200) & is_real[:, None]
    assert_within_twice_eagers_error(function, inputs, seen=seen, softcap=1.5)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 9}])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("batch", "n", "n_kv"), [(70, 29, 29), (70, 40, 61), (2, 5, 1100)])
def test_sequences_shorter_than_a_tile(device, batch, n, n_kv, is_padded, options):
    is_real = torch.arange(n_kv) >= torch.arange(batch)[:, None] % 20 * is_padded
    function = attention(attention_mask=is_real.to(device) if is_padded else None, **options)
    seen = band(n, n_kv, **options) & is_real[:, None]
    assert_within_twice_eagers_error(function, drawn(device, batch, n, n_kv, 64), seen=seen)


@pytest.mark.parametrize(("d", "d_v"), [(192, 128), (36, 64)])
def test_values_of_their_own_width(device, d, d_v):
    inputs, seen = drawn(device, 1, 150, 150, d, d_v), band(150, 150, causal=True)[None]
    assert_within_twice_eagers_error(attention(causal=True), inputs, seen=seen)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["tiled", "flash2", "flash3:deterministic=1"])
@pytest.mark.parametrize(("n", "n_kv", "d"), [(2500, 2500, 128), (3, 5000, 64), (200, 900, 256)])
def test_ranges_and_a_soft_cap_in_every_kernel(monkeypatch, n, n_kv, d, algorithm):
    if "flash3" in algorithm and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("flash3 needs Hopper")

    def named(pass_, _):
        return "flash3" if pass_ == "forward" and "flash3" in algorithm else algorithm

    monkeypatch.setattr(iosim.torch.kernels, "_algorithm", named)
    torch.manual_seed(0)
    is_real = torch.ones(2, n_kv, dtype=torch.bool)
    is_real[0, : n_kv // 3] = is_real[1, -n_kv // 4 :] = False
    function = attention(attention_mask=is_real.cuda(), window=n_kv // 2, softcap=2.0)
    seen = band(n, n_kv, window=n_kv // 2) & is_real[:, None]
    assert_within_twice_eagers_error(function, drawn("cuda", 2, n, n_kv, d), seen=seen, softcap=2.0)


def test_padding_is_traced_without_a_break(device):
    torch.compiler.reset()
    compiled = torch.compile(iosim.torch.attention, fullgraph=True, backend="aot_eager")
    inputs = [*drawn(device, 2, 200, 200, 64), torch.randn(4, device=device).bfloat16()]
    for start in (70, 9):
        is_real = torch.arange(200) >= torch.tensor([[0], [start]])
        options = {"attention_mask": is_real.to(device), "causal": True, "softcap": 2.0}
        assert_within_twice_eagers_error(
            lambda q, k, v, sinks, options=options: compiled(q, k, v, sinks=sinks, **options),
            inputs,
            seen=band(200, 200, causal=True) & is_real[:, None],
            softcap=2.0,
        )


@pytest.mark.gpu
def test_a_graph_follows_the_lengths_of_a_static_cache():
    inputs, graph = drawn("cuda", 2, 1, 700, 64), torch.cuda.CUDAGraph()
    kv_lengths = torch.tensor([5, 9], device="cuda")
    iosim.torch.attention(*inputs, kv_lengths=kv_lengths)
    with torch.cuda.graph(graph):
        out = iosim.torch.attention(*inputs, kv_lengths=kv_lengths)
    kv_lengths += 400
    graph.replay()
    seen = torch.arange(700) < kv_lengths.cpu()[:, None, None]
    exact = written_out(*(x.double() for x in inputs), seen=seen)
    assert (out - exact).norm() <= 0.01 * exact.norm()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lengths": [3]}, "one for each of 2"),
        ({"lengths": [3, 11]}, "does not fit"),
        ({"kv_lengths": [3, -1]}, "does not fit"),
        ({"lengths": [3.0, 4.0]}, "whole numbers"),
        ({"lengths": "34"}, "whole numbers"),
        ({"attention_mask": torch.ones(2, 10)}, "booleans or integers"),
        ({"attention_mask": torch.ones(2, 9).bool()}, "booleans or integers"),
        ({"attention_mask": torch.ones(2, 10).bool(), "lengths": [3, 4]}, "Drop one"),
        ({"softcap": 0}, "softcap"),
        ({"sinks": torch.ones(3)}, "each head"),
        ({"window": 0}, "window"),
    ],
)
def test_bad_options_are_refused(stand_in, options, words):
    with pytest.raises(iosim.InputError, match=words):
        iosim.torch.attention(*drawn("cpu", 2, 10, 10, 64), **options)


def test_running_totals_are_refused(stand_in):
    x = torch.zeros(10, 2, 64).half()
    with pytest.raises(iosim.InputError, match="running totals"):
        iosim.torch.attention(x, x, x, lengths=[0, 4, 10])
