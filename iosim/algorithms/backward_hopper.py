"""The tiled backward pass on Hopper's TMA and warpgroup GEMMs.

Up to d=128 it has the portable kernel's order. A wider head leaves room for 64 keys only, and
adding up dQ under so few would overload L2. So a second launch, in the forward pass's order,
computes S and dP again for dQ: seven GEMMs in place of five, and no atomics. With the option
`deterministic=1` a narrow head's dQ comes from that launch too, so its sums keep one order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from iosim.algorithms import backward, flash2, flash3, layout, rows
from iosim.algorithms.flash3 import BARRIER_BYTES, WARPGROUP, row_bytes
from iosim.algorithms.layout import wgmma_depths
from iosim.algorithms.method import Method, not_one_of
from iosim.algorithms.tensors import load, store, tensors
from iosim.core.launch import Block, IterationWork, Launch, Tiles
from iosim.core.problem import Problem

if TYPE_CHECKING:
    from iosim.hardware.datasheet import Gpu

_PIECE_BYTES = 64 * 64 * 4  # of dQ, in fp32
_HELD_COLUMNS = 128  # of K and V, which a wide head's consumers keep in registers


def _is_wide(problem: Problem) -> bool:
    return max(problem.d, problem.d_v) > backward.WIDEST_SLICE


def _block(shared: int) -> Block:
    return Block(
        3 * WARPGROUP, shared, 168, "wgmma", pipeline_stages=2, overlapped=True, exact_rows=True
    )


def stages(problem: Problem, gpu: Gpu, tiles: Tiles, deterministic: int = 0) -> tuple[Launch, ...]:
    tile_q, tile_k, _ = tiles
    width, size, scores = max(wgmma_depths(problem)), problem.element_bytes, tile_q * tile_k
    if _is_wide(problem):
        # Each consumer reads Q and dO once, and P passes from one to the other.
        operands = 4 * tile_q * width + 2 * tile_k * (width - _HELD_COLUMNS) + scores
        kernel = "backward_keys"
        work = IterationWork(8 * scores * width, scores, operands * size, scores * size)
    else:
        # Two consumers each read Q and dO twice, and their own K and V once. Then come dS and K
        # for a piece of dQ, which passes through shared memory on its way out.
        operands = (8 * tile_q + 2 * tile_k) * width + 4 * 64 * tile_k
        kernel, flops = "backward_hopper", 2 * scores * (4 * width + layout.depth(problem))
        staged = 2 * _PIECE_BYTES
        work = IterationWork(flops, scores, operands * size + staged, scores * size + staged)
    block = _block(shared_bytes(problem, gpu, tiles))
    delta, main, *sums, dq = backward.key_outer_launches(kernel, problem, gpu, tiles, block, work)
    main = layout.in_full_groups(main._replace(blocks="persistent", slice_width=None), problem, gpu)
    if problem.causal and main.heads_per_split == 1:  # all blocks then start on the same queries
        main = main._replace(loop_reversed=True)
    if _is_wide(problem):
        main = main._replace(main_loop=main.main_loop[:-1])
        delta = rows.delta(problem, clear_dq=False)
    if not _is_wide(problem) and not deterministic:
        return layout.with_pdl((delta, main, *sums, dq), gpu)
    dq = _query_gradient(problem, gpu)
    main = main._replace(pair_flops=main.pair_flops - dq.pair_flops)
    return layout.with_pdl((delta, main, dq, *sums), gpu)


def _query_gradient(problem: Problem, gpu: Gpu) -> Launch:
    """Each of two consumers has 64 queries. K has two pipeline stages, and V too if they fit."""
    t, width = tensors(problem), max(wgmma_depths(problem))
    tile_q, tile_k = 128, 64
    held_rows = 2 * tile_q + (3 if width > 192 else 4) * tile_k
    shared_reads = (2 * tile_q + 6 * tile_k) * width * problem.element_bytes
    (launch,) = flash2.query_outer_launches(
        "backward_queries",
        problem,
        gpu,
        Tiles(tile_q, tile_k),
        _block(held_rows * max(row_bytes(problem)) + BARRIER_BYTES),
        IterationWork(6 * tile_q * tile_k * width, tile_q * tile_k, shared_reads),
        blocks="persistent",
    )
    return layout.in_full_groups(launch, problem, gpu)._replace(
        name="dQ",
        compute="query_gradient",
        prologue=load(t.q, t.do, t.lse, t.delta),
        epilogue=store(t.dq),
        pass_="backward",
        pair_flops=2 * problem.d,
        overlaps=True,
    )


def sizes(problem: Problem) -> Sequence[Tiles]:
    return [Tiles(128 if layout.depth(problem) == 64 else 64, 64 if _is_wide(problem) else 128)]


def why_invalid(problem: Problem, gpu: Gpu, tiles: Tiles, deterministic: int = 0) -> str | None:
    if problem.dtype == "fp8":
        return "flash3 has no fp8 backward pass"
    (only,) = sizes(problem)
    return (
        flash3.why_not_on_hopper(problem, gpu)
        or not_one_of("tile_q", tiles.tile_q, (only.tile_q,))
        or not_one_of("tile_k", tiles.tile_k, (only.tile_k,))
    )


def shared_bytes(problem: Problem, gpu: Gpu, tiles: Tiles, deterministic: int = 0) -> int:
    """K and V, twice if they are narrow; two pipeline stages each for Q, dO, their row statistics
    and dS (or P); and a piece of dQ for each consumer that computes one."""
    tile_q, tile_k, _ = tiles
    held_rows = (4 if layout.depth(problem) == 64 else 2) * tile_k + 4 * tile_q
    staged = 2 * tile_q * (tile_k * problem.element_bytes + 2 * 4)
    staged += 0 if _is_wide(problem) else 2 * _PIECE_BYTES
    return held_rows * max(row_bytes(problem)) + staged + BARRIER_BYTES


METHOD = Method(
    stages,
    backward.textbook,
    sizes,
    why_invalid,
    shared_bytes,
    accepts={"deterministic": (1,)},
    forms=backward.FORMS,
)
