"""Runs linear attention on a user's own arrays."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from iosim.core.checks import checked_length_lists
from iosim.core.problem import Problem
from iosim.errors import ConflictError, InputError, UnsupportedError
from iosim.gpu import device, dlpack
from iosim.gpu.arrays import NUMPY_TYPES, DeviceArray
from iosim.gpu.attention import aligned, check_agreement, check_tokens, planned_card, with_five_axes
from iosim.gpu.linear.launch import FIRST_STATE, Launcher, allocate
from iosim.prediction.planner import plan


def linear_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    g: Any = None,
    beta: Any = None,
    state: Any = None,
    lengths: Iterable[int] | None = None,
    scale: float | None = None,
    algorithm: str = "tiled",
) -> tuple[Any, Any]:
    """The output, like `v`, and the last state, as new CuPy arrays. For each token in turn:

        S = exp(g) S;   S += k^T v, or with `beta`, S += beta k^T (v - k S);   o = scale q S

    `q`, `k` and `v` are CuPy arrays or DLPack tensors in fp16 or bf16, shaped (batch, heads, n, d),
    (heads, n, d) or (n, d). With `lengths`, the sequences lie end to end and the shape is (tokens,
    heads, d). `q` and `k` may have fewer heads than `v`, and are not normalised here.

    `g`, which is at most 0, and `beta` are shaped like `v` without its last axis. `state` is the
    first state, by default zero: (batch, heads, d, d_v), or with as few axes as `v`. It is not
    changed. The states are in fp32, and `scale` is 1/sqrt(d) by default.
    """
    given = {"q": q, "k": k, "v": v}
    for name, array in given.items():
        dlpack.check_on_gpu(name, array)
    if reason := device.why_unusable():
        raise UnsupportedError(reason)
    if scale is not None and not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
        raise InputError(f"scale is {scale!r}. Give a finite number.")
    import cupy

    bits, dtypes = zip(*(dlpack.as_bits(*item) for item in given.items()), strict=True)
    lengths = None if lengths is None else checked_length_lists(lengths, None)[0]
    packed, shape = lengths is not None, bits[2].shape
    _check_agreement([array.shape for array in bits], dtypes, lengths)
    queries, keys, values = (with_five_axes(array, packed) for array in bits)
    _, batch, heads, n, d_v = values.shape
    reads_state = state is not None or max(lengths or (n,)) == 1
    sizes: dict[str, Any] = {"n": n, "n_kv": n + reads_state, "batch": batch}
    if lengths:
        sizes = {"lengths": lengths, "kv_lengths": [each + reads_state for each in lengths]}
    rule = "gated-delta" if beta is not None else "mamba2" if g is not None else "plain"
    sizes |= {"d": keys.shape[-1], "d_v": d_v, "heads": heads, "kv_heads": keys.shape[2]}
    problem = Problem(**sizes, dtype=dtypes[0], linear=rule)
    state_shape = (*((problem.batch, heads) if packed else shape[:-2]), problem.d, d_v)

    launcher = _launcher(problem, algorithm, cupy.cuda.runtime.getDevice())
    with dlpack.borrowing((q, k, v, g, beta, state)):
        out, last = cupy.empty(shape, "uint16"), cupy.empty(state_shape, "float32")
        inputs = zip("QKV", (queries, keys, values), strict=True)
        workspace = {name: aligned(name.lower(), array) for name, array in inputs}
        workspace |= {"O": with_five_axes(out, packed), "state": with_five_axes(last, False)}
        if reads_state:
            first = cupy.ascontiguousarray(_in_fp32("state", state, state_shape))
            first = first.copy() if first.data.ptr % 16 else first
            workspace[FIRST_STATE] = with_five_axes(first, False)
        for tensor in launcher.schedule.tensors:
            if tensor.name in ("g", "beta"):
                gate = _in_fp32(tensor.name, g if tensor.name == "g" else beta, shape[:-1])
                workspace[tensor.name] = with_five_axes(gate[..., None], packed)
            elif tensor.name not in workspace:
                workspace[tensor.name] = allocate(tensor, launcher.schedule)
        launcher.bind(workspace, scale=scale)()
    return out.view(NUMPY_TYPES[problem.dtype]), last


def _check_agreement(
    shapes: list[tuple[int, ...]], dtypes: tuple[str, ...], lengths: tuple[int, ...] | None
) -> None:
    q, k, v = shapes
    check_agreement([q, k, k], (dtypes[0],) * 3, bool(lengths))
    tokens = 0 if lengths else -2
    if q != k or len(v) != len(k) or v[:-3] != k[:-3] or v[tokens] != k[tokens]:
        raise ConflictError(
            f"q is {q}, k is {k} and v is {v}. Give q and k one shape, and v as many tokens."
        )
    if len(set(dtypes)) > 1:
        raise ConflictError(f"q, k and v hold {', '.join(dtypes)}. Give them one format.")
    check_tokens("q", lengths, q[0])


def _in_fp32(name: str, given: Any, shape: tuple[int, ...]) -> DeviceArray:
    import cupy

    if given is None:
        return cupy.zeros(shape, "float32")
    array = dlpack.as_numbers(f"`{name}`", given)
    if array.shape != shape:
        by_row = " A decay for each row, as in kda, has no kernel." * (
            name == "g" and array.shape[:-1] == shape
        )
        raise ConflictError(f"`{name}` is {array.shape}. Give it as {shape}.{by_row}")
    return array.astype("float32", copy=False)


@lru_cache(maxsize=256)
def _launcher(problem: Problem, algorithm: str, ordinal: int) -> Launcher:
    schedule = plan(problem, planned_card(ordinal), algorithm)
    return Launcher(schedule.for_arrays_of(problem) if schedule.runnable else schedule)
