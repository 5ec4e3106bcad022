"""Runs the best kernel on a user's own arrays."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from iosim.algorithms.layout import MAX_KERNEL_DEPTH
from iosim.algorithms.tensors import tensors
from iosim.core.masks import BlockMask
from iosim.core.problem import Problem
from iosim.errors import ConflictError, InputError, UnsupportedError
from iosim.gpu import arrays, device, dlpack
from iosim.gpu.arrays import ALIGNMENT_BYTES, DeviceArray
from iosim.gpu.launch import Launcher
from iosim.gpu.page_table import checked as checked_page_table
from iosim.gpu.sources import with_a_kernel
from iosim.gpu.workspace import fitting
from iosim.hardware.architecture import nearest_architecture, shipped_architecture
from iosim.hardware.datasheet import Gpu, all_gpus, find_gpu
from iosim.prediction.planner import plan


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    window: int | None = None,
    block_mask: BlockMask | None = None,
    lengths: Iterable[int] | None = None,
    kv_lengths: Iterable[int] | None = None,
    scale: float | None = None,
    value_scale: float = 1.0,
    algorithm: str = "tiled",
    mask: Callable[..., Any] | None = None,
    top_left: bool = False,
    softcap: float | None = None,
    alibi: bool = False,
    sinks: Any = None,
    page_table: Any = None,
) -> Any:
    """softmax(q k^T * scale) v * value_scale, as a new CuPy array like `q`, as wide as `v`.

    `q`, `k` and `v` are CuPy arrays or DLPack tensors on the current GPU, shaped (batch, heads,
    n, d), (heads, n, d) or (n, d). `k` and `v` may have fewer heads than `q`, and another length.
    With `lengths`, the sequences lie end to end and the shape is (tokens, heads, d).

    With `page_table`, `k` and `v` are pools of (pages, page_size, kv_heads, d), and row i of the
    table lists the pages of sequence i's `kv_lengths[i]` keys. `lengths` then default to 1.
    If d is over 256, as in MLA, `v` must be a view of the first columns of `k`: `k[..., :512]`.

    They hold fp16 or bf16. `k` and `v` may hold fp8 (e4m3), and on Hopper `q` may too, which
    gives an fp16 result. Fold the quantisation scales of `q` and `k` into `scale` (by default
    1/sqrt(d)), and give that of `v` as `value_scale`. The masks and the changes to the scores are
    those of `Problem`, and `sinks` holds a logit for each head. A query that sees no key gives
    zeros. The kernels run on CuPy's current stream. PyTorch's current stream waits for them, and
    with any other library's arrays the call does.
    """
    given = {"q": q, "k": k, "v": v}
    for name, array in given.items():
        dlpack.check_on_gpu(name, array)
    if reason := device.why_unusable():
        raise UnsupportedError(reason)
    _check_scales(scale, value_scale)
    import cupy

    bits, dtypes = zip(*(dlpack.as_bits(*item) for item in given.items()), strict=True)
    shapes, paged = [array.shape for array in bits], page_table is not None
    if paged:
        _check_pools(shapes, kv_lengths)
        kv_lengths = tuple(kv_lengths)  # type: ignore[arg-type]
        lengths = (1,) * len(kv_lengths) if lengths is None else lengths
        shapes[1:] = [(math.prod(shape[:2]), *shape[2:]) for shape in shapes[1:]]
    packed = lengths is not None
    check_agreement(shapes, dtypes, packed)
    queries, keys, values = (with_five_axes(array, packed) for array in bits)
    is_view = (keys.data.ptr, keys.strides) == (values.data.ptr, values.strides)
    _, batch, heads, n, d = queries.shape
    problem = Problem(
        None if packed else n,
        d,
        n_kv=None if packed else keys.shape[3],
        batch=None if packed else batch,
        heads=heads,
        kv_heads=keys.shape[2],
        causal=causal,
        window=window,
        dtype=dtypes[0],
        kv_dtype=dtypes[1],
        block_mask=block_mask,
        lengths=lengths,
        kv_lengths=kv_lengths,
        d_v=values.shape[-1],
        latent=is_view and d > MAX_KERNEL_DEPTH,
        page_size=keys.shape[3] if paged else None,
        mask=mask,
        top_left=top_left,
        softcap=softcap,
        alibi=alibi,
        sinks=sinks is not None,
    )
    check_tokens("q", problem.lengths, n)
    if not paged:
        check_tokens("k", problem.kv_lengths, keys.shape[3])

    launcher = _launcher(problem, algorithm, cupy.cuda.runtime.getDevice())
    with dlpack.borrowing((q, k, v, sinks, page_table)), fitting(launcher.schedule):
        workspace = {
            "Q": aligned("q", queries),
            "K": aligned("k", keys),
            "V": aligned("v", values),
        }
        out = cupy.empty((*bits[0].shape[:-1], _padded(problem.d_v, 2)), "uint16")
        workspace["O"] = with_five_axes(out, packed)
        if paged:
            workspace[tensors(problem).page_table.name] = checked_page_table(
                page_table, problem, keys.shape[1]
            )
        if problem.sinks:
            workspace[arrays.SINKS] = _logits(sinks, heads)
        for tensor in launcher.schedule.tensors:
            if tensor.name not in workspace:
                workspace[tensor.name] = arrays.allocate(
                    *arrays.largest_use(tensor, launcher.schedule)
                )
        launcher.bind(workspace, scale=scale, value_scale=value_scale)()
        out = cupy.ascontiguousarray(out[..., : problem.d_v])
    return out.view(arrays.NUMPY_TYPES[problem.output_dtype])


def check_tokens(name: str, counts: tuple[int, ...] | None, rows: int) -> None:
    if counts and sum(counts) != rows:
        raise ConflictError(
            f"{name} has {rows} tokens, but its `lengths` add up to {sum(counts)}. "
            "Give each sequence's length, not running totals."
        )


def _check_pools(shapes: list[tuple[int, ...]], kv_lengths: object) -> None:
    q, k, v = shapes
    if (len(q), len(k)) != (3, 4) or k[:-1] != v[:-1]:
        raise InputError(
            f"q is {q}, k is {k} and v is {v}. With `page_table`, give q as (tokens, heads, d), "
            "and k and v as (pages, page_size, kv_heads, d)."
        )
    if not isinstance(kv_lengths, Iterable):
        raise InputError("`page_table` needs `kv_lengths`. Give each sequence's number of keys.")


def _logits(sinks: Any, heads: int) -> DeviceArray:
    import cupy

    logits = cupy.ascontiguousarray(dlpack.as_numbers("`sinks`", sinks), "float32")
    if logits.shape != (heads,):
        raise ConflictError(f"`sinks` is {logits.shape}. Give a logit for each of {heads} heads.")
    return logits


@lru_cache(maxsize=256)
def _launcher(problem: Problem, algorithm: str, ordinal: int) -> Launcher:
    schedule = with_a_kernel(plan(problem, planned_card(ordinal), algorithm), algorithm)
    return Launcher(schedule.for_arrays_of(problem))


@cache
def planned_card(ordinal: int) -> Gpu:
    """A card with no GPU file is planned for as its nearest relative, with its own limits."""
    import cupy

    found = cupy.cuda.runtime.getDeviceProperties(ordinal)
    capability = (found["major"], found["minor"])
    architecture = shipped_architecture(nearest_architecture(capability))
    alike = [card for card in all_gpus() if card.architecture == architecture]
    relative = max(alike, key=lambda c: (not c.calibration.borrowed_from, c.fp16_tensor_tflops))
    return replace(
        find_gpu(found["name"].decode()) or relative,
        name=found["name"].decode(),
        architecture=architecture,
        compute_capability=capability,
        sms=found["multiProcessorCount"],
        shared_bytes_per_sm=found["sharedMemPerMultiprocessor"],
        shared_bytes_per_block=found["sharedMemPerBlockOptin"],
    )


def _check_scales(scale: Any, value_scale: Any) -> None:
    for name, value in (("scale", 1 if scale is None else scale), ("value_scale", value_scale)):
        if not isinstance(value, numbers.Real) or not 1e-30 < float(value) < 1e30:
            raise InputError(f"{name} is {value!r}. Give a positive, finite number.")


def check_agreement(shapes: list[tuple[int, ...]], dtypes: tuple[str, ...], packed: bool) -> None:
    q, k, v = shapes
    layouts = "(tokens, heads, d)" if packed else "(batch, heads, n, d), (heads, n, d) or (n, d)"
    if len(q) not in ((3,) if packed else (2, 3, 4)) or len(k) != len(q):
        raise InputError(f"q is {q} and k is {k}. Give both as {layouts}.")
    if not all(map(math.prod, shapes)):
        raise InputError(f"q is {q}, k is {k} and v is {v}: one is empty. Give at least one row.")
    if k[:-1] != v[:-1]:
        raise ConflictError(f"k is {k} but v is {v}. Give them one shape, but for their width.")
    if q[-1] != k[-1] or q[:-3] != k[:-3]:
        raise ConflictError(f"q is {q} but k is {k}. Give them the same batch and d, as {layouts}.")
    if dtypes[1] != dtypes[2]:
        raise ConflictError(f"k holds {dtypes[1]} but v holds {dtypes[2]}. Give them one format.")


def with_five_axes(array: DeviceArray, packed: bool) -> DeviceArray:
    array = array.swapaxes(-3, -2) if packed else array
    return array[(None,) * (5 - array.ndim)]


def _padded(d: int, element_bytes: int) -> int:
    return d + -d % (ALIGNMENT_BYTES // element_bytes)


def aligned(name: str, array: DeviceArray) -> DeviceArray:
    """The array itself, if the kernels can read it in place. Odd widths are copied and padded."""
    import cupy

    d = array.shape[-1]
    if d > 1 and array.strides[-1] != array.itemsize:
        raise InputError(f"The last axis of {name} is not contiguous. Make a contiguous copy.")
    strides = [
        step for step, size in zip(array.strides[:-1], array.shape, strict=False) if size > 1
    ]
    if all(value > 0 and value % ALIGNMENT_BYTES == 0 for value in (array.data.ptr, *strides)):
        return array
    copy = cupy.empty((*array.shape[:-1], _padded(d, array.itemsize)), array.dtype)
    copy[..., :d] = array
    return copy
