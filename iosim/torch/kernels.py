"""The kernels as a PyTorch operator, with its derivative. Its callers have checked the inputs."""

import functools
import math
import operator
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from iosim.core.masks import Mask
from iosim.errors import UnsupportedError
from iosim.gpu import borrowed
from iosim.gpu.arguments import Inputs, View
from iosim.gpu.device import chosen_ordinal
from iosim.hardware.architecture import nearest_architecture, shipped_architecture
from iosim.torch.ranges import Ranges, transposed

DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_ALIGNMENT = 8  # elements: the kernels move 16 bytes at a time
_DETERMINISTIC = "flash3:deterministic=1"
_Key = torch._C.DispatchKey


def _key_bits(*keys: Any) -> int:
    return int(functools.reduce(operator.or_, map(torch._C.DispatchKeySet, keys)).raw_repr())


# All that a plain tensor on a GPU, or a thread that traces nothing, asks of the dispatcher.
_PLAIN_KEYS = _key_bits(
    _Key.CUDA, _Key.AutogradCUDA, _Key.AutocastCUDA, _Key.ADInplaceOrView, _Key.BackendSelect
)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool = False,
    window: int | None = None,
    top_left: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    ranges: Ranges | None = None,
) -> Tensor:
    """`ranges` hold the whole mask, in place of `causal` and `window`."""
    d, d_v, bounds = q.shape[3], v.shape[3], None
    scale = d**-0.5 if scale is None else float(scale)
    if ranges is not None:
        bounds = ranges.bounds.expand(q.shape[0], 2, q.shape[2]).contiguous()
        if ranges.order is not None:
            order = ranges.order[:, None, :, None]
            k, v = (x.gather(2, order.expand(x.shape)) for x in (k, v))
    width = -(-max(d, d_v) // _ALIGNMENT) * _ALIGNMENT
    if not d == d_v == width:
        q, k, v = (torch.nn.functional.pad(x, (0, width - x.shape[3])) for x in (q, k, v))
    sinks = None if sinks is None else sinks.float().contiguous()
    tensors = (q, k, v) if sinks is None else (q, k, v, sinks)
    trains = torch.is_grad_enabled() and any([x.requires_grad for x in tensors])  # noqa: C419
    inputs = q, k, v, causal, window, scale, top_left, softcap, sinks, bounds, trains
    if needs_dispatcher(*tensors):
        out = _forward_op(*inputs)[0]
    else:
        out = _IosimAttention.apply(*inputs) if trains else _forward(*inputs)[0]
    return out if d_v == width else out[..., :d_v]


def needs_dispatcher(*tensors: Tensor) -> bool:
    """Whether something traces this call, or a tensor is more than its memory. A registered
    operator costs the host more than the launch does, so other calls go round it."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return True
    bits = torch._C._dispatch_tls_local_include_set().raw_repr()
    for x in tensors:
        bits |= torch._C._dispatch_keys(x).raw_repr()
    return bool(bits & ~_PLAIN_KEYS)


def lost_derivative(*tensors: Tensor) -> str | None:
    """The dispatcher would pass these by."""
    if torch._C._are_functorch_transforms_active():
        return "The kernels do not work under torch.func's transforms."
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        return "The kernels have no forward-mode derivative."
    return None


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *inputs[8:10], *output)
    ctx.options = inputs[3:8]


def _differentiate(ctx: Any, d_outputs: list[Tensor]) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise UnsupportedError("attention has no second derivative. Leave create_graph off.")
    q, k, v, sinks, ranges, *outputs = ctx.saved_tensors
    if len(outputs) == 1:  # it was traced on inputs that wanted no gradient
        outputs = _forward_op(q, k, v, *ctx.options, sinks, ranges, True)
    (out, log_sums), d_out, d_sinks = outputs, d_outputs[0], None
    tensors = q, k, v, out, log_sums, d_out
    if cause := lost_derivative(*tensors):
        raise UnsupportedError(f"{cause} Take gradients with backward().")
    backward: Any = _backward_op if needs_dispatcher(*tensors) else _backward
    if sinks is not None and ctx.needs_input_grad[8]:  # as for a score whose value is 0
        weights = (sinks[:, None] - log_sums * math.log(2)).exp()
        d_sinks = -(weights * (d_out.float() * out).sum(3)).sum((0, 2))
    return *backward(*tensors, *ctx.options, ranges), *[None] * 5, d_sinks, None, None


class _IosimAttention(torch.autograd.Function):  # type: ignore[misc]
    """The operator's derivative, for calls that go round the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        outputs = _forward(*inputs)
        _save(ctx, inputs, outputs)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, [d_out])


def _like(x: Tensor) -> Tensor:
    """With the axes in the same order in memory, so that transposing it back is free."""
    made = torch.empty_like(x)
    sequence, head, row, column = made.stride()  # an axis of length 1 may have kept any stride
    if column != 1 or sequence % _ALIGNMENT or head % _ALIGNMENT or row % _ALIGNMENT:
        return x.new_empty(x.shape)
    return made if sequence and head and row else x.new_empty(x.shape)


def _outputs(q: Tensor, *inputs: Any) -> list[Tensor]:
    """O, and if a backward pass follows, each row's log-sum-exp in base 2."""
    return [_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)] if inputs[-1] else [_like(q)]


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: int | None,
    scale: float,
    top_left: bool,
    softcap: float | None,
    sinks: Tensor | None,
    ranges: Tensor | None,
    trains: bool,
) -> list[Tensor]:
    outputs = _outputs(q, trains)
    tensors = {"Q": q, "K": k, "V": v, "O": outputs[0]}
    band = Mask(q.shape[2], k.shape[2], causal, window, None, top_left)
    _run("forward", tensors, outputs[1] if trains else None, band, scale, softcap, sinks, ranges)
    return outputs


def _gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [_like(q), _like(k), _like(v)]


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
    causal: bool,
    window: int | None,
    scale: float,
    top_left: bool,
    softcap: float | None,
    ranges: Tensor | None,
) -> list[Tensor]:
    dq, dk, dv = gradients = _gradients(q, k, v)
    tensors = {"Q": q, "K": k, "V": v, "O": out, "dO": d_out, "dQ": dq, "dK": dk, "dV": dv}
    band = Mask(q.shape[2], k.shape[2], causal, window, None, top_left)
    _run("backward", tensors, log_sums.contiguous(), band, scale, softcap, None, ranges)
    return gradients


def can_be_deterministic(ordinal: int) -> bool:
    """Thread blocks add to dQ in whatever order they run. Only Hopper can keep one order."""
    stem = nearest_architecture(torch.cuda.get_device_capability(ordinal))
    return shipped_architecture(stem).instruction == "wgmma"


def _algorithm(pass_: str, ordinal: int) -> str:
    if pass_ == "forward" or not torch.are_deterministic_algorithms_enabled():
        return "tiled"
    if can_be_deterministic(ordinal):
        return _DETERMINISTIC
    text = (
        "iosim's backward pass is deterministic only on Hopper. Use PyTorch's SDPA, or turn "
        "torch.use_deterministic_algorithms off."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise UnsupportedError(text)
    warnings.warn(text, stacklevel=2)
    return "tiled"


def _view(x: Tensor) -> View | None:
    """None if the kernels cannot take it in place. TMA cannot repeat an axis by a stride of 0."""
    (sequence, head, row, column), address = x.stride(), x.data_ptr()
    if (address // 2 | sequence | head | row) % _ALIGNMENT or column != 1:
        return None
    return (address, 0, 2 * sequence, 2 * head, 2 * row) if sequence and head and row else None


def _run(
    pass_: str,
    tensors: dict[str, Tensor],
    log_sums: Tensor | None,
    band: Mask,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    ranges: Tensor | None,
) -> None:
    q = tensors["Q"]
    ordinal, (batch, heads, n, d), views = q.get_device(), q.shape, {}
    if chosen_ordinal() != ordinal:
        with torch.cuda.device(ordinal):
            borrowed.make_current(ordinal)
            return _run(pass_, tensors, log_sums, band, scale, softcap, sinks, ranges)
    for name, x in tensors.items():
        while not (view := _view(x)):  # only an input can need it
            x = tensors[name] = x.new_empty(x.shape).copy_(x)
        views[name] = view
    if log_sums is not None:
        views["LSE"] = log_sums.data_ptr(), 0, 4 * heads * n, 4 * n, 4
    addresses = 0, 0
    if ranges is not None:
        ranges = ranges.contiguous()
        by_key = transposed(ranges, band.n_kv) if pass_ == "backward" else ranges
        addresses = ranges.data_ptr(), by_key.data_ptr()
    seen_keys = min(n, band.n_kv) if band.top_left else band.n_kv
    lengths = borrowed.planned_lengths(n, seen_keys, batch * heads, pass_)
    shape = *lengths, d, batch, heads, tensors["K"].shape[1], DTYPES[q.dtype]
    given = sinks is not None, ranges is not None, log_sums is not None
    request = borrowed.Request(*shape, band.causal, band.window, softcap, *given)
    kernels = borrowed.prepared(request, pass_, _algorithm(pass_, ordinal), ordinal)
    places, size = kernels.scratch(band)
    if size:
        start = (scratch := q.new_empty(size // 2)).data_ptr()  # noqa: F841
        for name, (offset, part, sequence, head, row) in places.items():
            views[name] = start + offset, part, sequence, head, row
    inputs = Inputs(
        views, scale, 1.0, band, None, 0 if sinks is None else sinks.data_ptr(), addresses
    )
    return kernels.run(inputs, _stream(ordinal))


def _stream(ordinal: int) -> int:
    """As PyTorch's compiler asks for it."""
    return int(torch._C._cuda_getCurrentRawStream(ordinal))


_forward_op = torch.library.custom_op("iosim::attention", _forward, mutates_args=())
_forward_op.register_fake(_outputs)
_forward_op.register_autograd(_differentiate, setup_context=_save)
_backward_op = torch.library.custom_op("iosim::attention_backward", _backward, mutates_args=())
_backward_op.register_fake(_gradients)
