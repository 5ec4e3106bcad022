"""FlashInfer, FlexAttention and FlashAttention-3, called on one of iosim's workspaces."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch

from iosim.core.problem import Problem
from iosim.gpu.arrays import Arrays, page_counts

# For one set of inputs, the call. It returns O, as `by_token` or `as_tensor` gives it.
Peer = Callable[[Arrays], Callable[[], Any]]
_BF16 = torch.bfloat16


def as_tensor(workspace: Arrays, name: str, dtype: Any = _BF16) -> Any:
    """As (sequences or pages, heads, tokens, d)."""
    return torch.from_dlpack(workspace[name][0]).view(dtype)


def by_token(workspace: Arrays, name: str, problem: Problem) -> Any:
    """As (tokens, heads, d), or a paged cache as (pages, tokens, heads, d)."""
    tensor = as_tensor(workspace, name).transpose(1, 2).contiguous()
    return tensor if problem.page_size and name in ("K", "V") else tensor.flatten(0, 1)


def integers(values: Any) -> Any:
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def captured(
    peer: Peer, problem: Problem, workspaces: list[Arrays]
) -> tuple[Callable[[], object], int]:
    """A graph of its calls, and their number. The first must give the O that ours left there."""
    is_fp8, first = problem.dtype == "fp8", workspaces[0]
    calls, graph = list(map(peer, workspaces)), torch.cuda.CUDAGraph()
    theirs, ours = calls[0](), as_tensor(first, "O", torch.float16 if is_fp8 else _BF16)
    ours = (by_token(first, "O", problem) if theirs.ndim == 3 else ours).float()
    if not (theirs - ours).norm() < (0.1 if is_fp8 else 0.02) * ours.norm():
        raise RuntimeError("The peer gives another output.")
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def replay(kept: object = calls) -> None:
        graph.replay()

    return replay, len(calls)


def flash_attn(problem: Problem, workspace: Arrays) -> Iterator[Peer]:
    """In fp8, or on a paged cache. There it plans in each call, or as in vLLM once beforehand."""
    library, p = import_module("flash_attn_interface"), problem

    def dense(*inputs: Any) -> Any:
        return library.flash_attn_func(*inputs, causal=p.causal, num_splits=0).transpose(1, 2)

    if not p.page_size:
        fp8 = torch.float8_e4m3fn
        yield lambda own: partial(dense, *(as_tensor(own, x, fp8).transpose(1, 2) for x in "QKV"))
        return
    batch = {
        "cache_seqlens": integers(p.kv_lengths or [p.n_kv] * p.batch),
        "cu_seqlens_q": integers(accumulate(p.lengths or [p.n] * p.batch, initial=0)),
        "causal": p.causal,
    }
    table = integers(workspace["page table"].get()[0, :, 0, :, 0].tolist())
    call = partial(library.flash_attn_with_kvcache, page_table=table, max_seqlen_q=p.n, **batch)

    def paged(plan: Any, own: Arrays) -> Callable[[], Any]:
        return partial(call, *(by_token(own, x, p) for x in "QKV"), scheduler_metadata=plan)

    sizes = p.batch, p.n, table.shape[1] * p.page_size, p.heads, p.kv_heads, p.d
    yield partial(paged, None)
    yield partial(paged, library.get_scheduler_metadata(*sizes, page_size=p.page_size, **batch))


def flex(problem: Problem, mask: Callable[..., Any]) -> Peer:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    heads = problem.heads if problem.domain.mask_spread[1] > 1 else None
    blocks = create_block_mask(mask, None, heads, problem.n, problem.n_kv, device="cpu").to("cuda")
    compiled = torch.compile(flex_attention, dynamic=False)
    call = partial(compiled, block_mask=blocks, enable_gqa=problem.group > 1)
    return lambda workspace: partial(call, *(as_tensor(workspace, x) for x in "QKV"))


def flashinfer(problem: Problem, workspace: Arrays) -> Peer:
    """With the backends of flashinfer_h100.csv. Its `run` is timed, and not its `plan`."""
    import flashinfer

    def scratch() -> Any:
        return torch.zeros(2**28, dtype=torch.uint8, device="cuda")

    p, page = problem, problem.page_size or 1
    lengths, kv_lengths = p.lengths or [p.n] * p.batch, p.kv_lengths or [p.n_kv] * p.batch
    queries, pages = (integers(accumulate(ns, initial=0)) for ns in (lengths, page_counts(p)))
    heads, options = (p.heads, p.kv_heads, p.d), {"q_data_type": _BF16, "kv_data_type": _BF16}
    if not p.page_size:
        ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(scratch(), backend="fa3")
        ragged.plan(queries, pages, *heads, head_dim_vo=p.d_v, causal=p.causal, **options)
        return lambda own: partial(ragged.run, *(by_token(own, x, p) for x in "QKV"))

    table = workspace["page table"].get()[0, :, 0, :, 0].tolist()
    rows = zip(table, page_counts(p), strict=True)
    cache = pages, integers(number for row, count in rows for number in row[:count])
    in_last_page = integers((n_kv - 1) % page + 1 for n_kv in kv_lengths)

    def paged(wrapper: Any, own: Arrays) -> Callable[[], Any]:
        q, k, v = (by_token(own, x, p) for x in "QKV")
        return partial(wrapper.run, q, (k, v))

    def latent(wrapper: Any, own: Arrays) -> Callable[[], Any]:
        both = by_token(own, "Q", p), by_token(own, "K", p)[:, :, 0]
        return partial(wrapper.run, *(y.contiguous() for x in both for y in x.split(p.d_v, -1)))

    if p.latent:
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(scratch(), backend="fa3")
        sizes = p.heads, p.d_v, p.d - p.d_v, page
        wrapper.plan(queries, *cache, integers(kv_lengths), *sizes, False, p.d**-0.5, **options)
        return partial(latent, wrapper)
    if p.n == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scratch(), use_tensor_cores=True)
        wrapper.plan(*cache, in_last_page, *heads, page, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch(), backend="fa2")
        wrapper.plan(queries, *cache, in_last_page, *heads, page, causal=p.causal, **options)
    return partial(paged, wrapper)
