"""FlashInfer and FlexAttention, called on the inputs of one of iosim's workspaces."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from iosim.algorithms.forms import PAGE_TABLE
from iosim.core.problem import Problem
from iosim.gpu.arrays import Arrays, page_counts

# For one set of inputs, the call. It returns O in the layout of `as_tensor`.
Peer = Callable[[Arrays], Callable[[], Any]]
_BF16 = torch.bfloat16


def as_tensor(workspace: Arrays, name: str, problem: Problem) -> Any:
    """As (batch, heads, n, d), or if it is packed or paged, with each token's heads together."""
    tensor = torch.from_dlpack(workspace[name][0]).view(_BF16)
    if problem.page_size and name in ("K", "V"):
        return tensor.transpose(1, 2)
    return tensor[0].transpose(0, 1).contiguous() if problem.lengths else tensor


def flex(problem: Problem, mask: Callable[..., Any]) -> Peer:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    heads = problem.heads if problem.mask_spread[1] > 1 else None
    blocks = create_block_mask(mask, None, heads, problem.n, problem.n_kv, device="cpu").to("cuda")
    compiled = torch.compile(flex_attention, dynamic=False)
    call = partial(compiled, block_mask=blocks, enable_gqa=problem.group > 1)
    return lambda workspace: partial(call, *(as_tensor(workspace, x, problem) for x in "QKV"))


def flashinfer(problem: Problem, workspace: Arrays) -> Iterator[tuple[str, Peer]]:
    """Each backend that takes the call, planned. Only its `run` is timed."""
    import flashinfer

    def integers(values: Any) -> Any:
        return torch.tensor(list(values), dtype=torch.int32, device="cuda")

    def scratch() -> Any:
        return torch.zeros(2**28, dtype=torch.uint8, device="cuda")

    p, page = problem, problem.page_size or 1
    assert p.lengths and p.kv_lengths
    queries, pages = (integers(accumulate(ns, initial=0)) for ns in (p.lengths, page_counts(p)))
    heads, options = (p.heads, p.kv_heads, p.d), {"q_data_type": _BF16, "kv_data_type": _BF16}
    if not p.page_size:
        ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(scratch(), backend="fa3")
        ragged.plan(queries, pages, *heads, head_dim_vo=p.d_v, causal=p.causal, **options)
        yield "fa3", lambda own: partial(ragged.run, *(as_tensor(own, x, p) for x in "QKV"))
        return

    table = workspace[PAGE_TABLE.name].get()[0, :, 0, :, 0].tolist()
    rows = zip(table, page_counts(p), strict=True)
    cache = pages, integers(number for row, count in rows for number in row[:count])
    in_last_page = integers((n_kv - 1) % page + 1 for n_kv in p.kv_lengths)

    def paged(wrapper: Any, own: Arrays) -> Callable[[], Any]:
        q, k, v = (as_tensor(own, x, p) for x in "QKV")
        return partial(wrapper.run, q, (k, v))

    def latent(wrapper: Any, own: Arrays) -> Callable[[], Any]:
        both = as_tensor(own, "Q", p), as_tensor(own, "K", p)[:, :, 0]
        return partial(wrapper.run, *(y.contiguous() for x in both for y in x.split(p.d_v, -1)))

    if p.latent:
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(scratch(), backend="fa3")
        sizes = p.heads, p.d_v, p.d - p.d_v, page
        wrapper.plan(queries, *cache, integers(p.kv_lengths), *sizes, False, p.d**-0.5, **options)
        yield "fa3", partial(latent, wrapper)
    elif p.n == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scratch(), use_tensor_cores=True)
        wrapper.plan(*cache, in_last_page, *heads, page, **options)
        yield "fa2", partial(paged, wrapper)
    else:
        for backend in ("fa2", "fa3"):
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch(), backend=backend)
            wrapper.plan(queries, *cache, in_last_page, *heads, page, causal=p.causal, **options)
            yield backend, partial(paged, wrapper)
