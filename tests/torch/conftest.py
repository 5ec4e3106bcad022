"""Each test here runs twice: on a GPU, and on the CPU with a stand-in for the card.

The stand-in lets the host plan and pack every launch as for an H100. It then computes the pass in
float64 from what a launch is given and nothing else: addresses, strides, the band and the ranges.
"""

import ctypes
import math
import warnings
from types import SimpleNamespace

import pytest

import iosim

torch = pytest.importorskip("torch", reason="iosim.torch needs PyTorch")
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def at(address, shape, dtype, strides_bytes=None):
    """The memory that a kernel would reach."""
    steps = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    if strides_bytes:
        steps[: len(strides_bytes)] = [step // dtype.itemsize for step in strides_bytes]
    count = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, steps)


def pairs_seen(inputs, batch, has_ranges, by_key):
    n, n_kv, causal, window, _, top_left = inputs.band
    if has_ranges:
        outer, inner = (n_kv, n) if by_key else (n, n_kv)
        bounds = at(inputs.ranges[by_key], (batch, 2, outer), torch.int32)
        assert (bounds.diff(dim=2) >= 0).all(), "the kernels count on ranges that never fall"
        places = torch.arange(inner)
        seen = (places >= bounds[:, :1, :, None]) & (places < bounds[:, 1:, :, None])
        return seen.mT if by_key else seen
    back = torch.arange(n)[:, None] + (0 if top_left else n_kv - n) - torch.arange(n_kv)
    return (back >= 0) & (back < (window or math.inf)) if causal else torch.tensor(True)


def compute(schedule, macros, inputs):
    problem, (n, n_kv, *_) = schedule.problem, inputs.band
    batch, heads, group = problem.batch, problem.heads, problem.group

    def tensor(name):
        address, _, *strides = inputs.views[name]
        if name == "LSE":
            return at(address, (batch, heads, n, 1), torch.float32, strides)
        rows = (heads // group, n_kv) if name[-1] in "KV" else (heads, n)
        return at(address, (batch, *rows, problem.d), DTYPES[problem.dtype], strides)

    q, k, v = (tensor(name).double() for name in "QKV")
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    scores, slope = q @ k.mT * inputs.scale, 1
    if macros["SOFTCAP"]:
        share = (scores / problem.softcap).tanh()
        scores, slope = share * problem.softcap, 1 - share**2
    is_backward = schedule.passes[0].pass_ == "backward"
    seen = pairs_seen(inputs, batch, macros["RANGES"], False)
    if is_backward:
        assert torch.equal(seen, pairs_seen(inputs, batch, macros["RANGES"], True))
        log_sums = tensor("LSE").double() * math.log(2)
    else:
        log_sums = scores.where(seen, -math.inf).logsumexp(3, keepdim=True)
        if macros["SINKS"]:
            log_sums = log_sums.logaddexp(at(inputs.sinks, (heads, 1, 1), torch.float32).double())
    p = (scores - log_sums).exp().where(seen, 0)
    if not is_backward:
        tensor("O").copy_(p @ v)
        if any(one.name == "LSE" for one in schedule.tensors):
            tensor("LSE").copy_(log_sums / math.log(2))
        return
    d_out = tensor("dO").double()
    ds = p * (d_out @ v.mT - (d_out * tensor("O")).sum(3, keepdim=True)) * slope * inputs.scale
    tensor("dQ").copy_(ds @ k)
    tensor("dK").copy_((ds.mT @ q).unflatten(1, (-1, group)).sum(2))
    tensor("dV").copy_((p.mT @ d_out).unflatten(1, (-1, group)).sum(2))


@pytest.fixture
def stand_in(monkeypatch):
    """Its `builds` are all that would have been compiled. With `computes` off, it only packs."""
    from iosim.gpu import borrowed, compiler, launch, tensor_map
    from iosim.torch import fallback, kernels

    card = SimpleNamespace(builds=set(), computes=True, gpu=iosim.load_gpu("h100"))
    calls = ("cuLaunchKernelEx", "cuStreamIsCapturing", "cuTensorMapEncodeTiled")
    driver, run = SimpleNamespace(**dict.fromkeys(calls, lambda *_: 0)), borrowed.Pass.run

    def load(kernel, macros):
        card.builds.add((kernel, *macros.items()))
        function = SimpleNamespace(ptr=id(card))
        return SimpleNamespace(kernel=function, macros=macros, shared_size_bytes=0)

    def remember(self, schedule, overrides, launcher=launch.Launcher.__init__):
        launcher(self, schedule, overrides)
        self.macros = launch.builds(schedule, overrides)[0][1]

    def run_and_compute(self, inputs, stream):
        run(self, inputs, stream)
        if card.computes:
            compute(self._launcher.schedule, self._launcher.macros, inputs)

    for owner, name, value in [
        (launch, "driver", lambda: driver),
        (tensor_map, "driver", lambda: driver),
        (compiler, "load", load),
        (compiler, "precompile", list),
        (launch.Launcher, "__init__", remember),
        (borrowed.Pass, "run", run_and_compute),
        (borrowed, "planned_card", lambda _: card.gpu),
        (fallback, "is_on_gpu", lambda x: x.is_cpu),
        (fallback, "_asked_once", lambda _: None),
        (kernels, "chosen_ordinal", lambda: -1),
        (kernels, "_stream", lambda _: 0),
        (kernels, "_PLAIN_KEYS", kernels._PLAIN_KEYS | plain_cpu_keys()),
    ]:
        monkeypatch.setattr(owner, name, value)
    borrowed.prepared.cache_clear()
    yield card
    borrowed.prepared.cache_clear()
    tensor_map.encode.cache_clear()


def plain_cpu_keys():
    return torch._C._dispatch_keys(torch.empty(1)).raw_repr()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A fallback to PyTorch's kernels fails the test, unless it is expected."""
    import iosim.torch  # noqa: F401

    if request.param == "cpu":
        request.getfixturevalue("stand_in")
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "iosim")
        yield request.param
