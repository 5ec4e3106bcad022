"""Decode: a few queries over a long KV cache, where only the bytes of K and V matter.

The query heads that share a KV head are packed into the rows of one tile, so the cache is read
once. The keys are split among blocks to fill the card, and among each block's warps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from iosim.algorithms import flash2, layout
from iosim.algorithms.layout import MAX_KERNEL_DEPTH, WARP, depths, kernel_depth, kv_depth
from iosim.algorithms.method import Method, grid, not_one_of, too_many_registers
from iosim.core.launch import Block, IterationWork, Launch, Tiles
from iosim.core.masks import ceil_div
from iosim.core.problem import Problem

if TYPE_CHECKING:
    from iosim.hardware.datasheet import Gpu

MAX_PACKED_ROWS = 128
PIPELINE_STAGES = 3


def packed_heads(problem: Problem) -> int:
    """A latent head is so wide that a small card has room for only a quarter of the rows."""
    rows = MAX_PACKED_ROWS // (4 if problem.d > MAX_KERNEL_DEPTH else 1)
    return layout.packings(problem.group, rows)[0]


def _warps(problem: Problem, tiles: Tiles) -> tuple[int, int]:
    """Warps along the packed rows, and along the keys."""
    row_warps = ceil_div(packed_heads(problem) * tiles.tile_q, 16)
    return row_warps, max(1, min(4 // row_warps, tiles.tile_k // 16))


def _column_warps(problem: Problem) -> int:
    """Each computes all the scores of its rows and keys."""
    return min(4, layout.column_groups(problem))


def _registers(problem: Problem, tiles: Tiles) -> int:
    return (kernel_depth(problem) + tiles.tile_k // _warps(problem, tiles)[1]) // 2 + 60


def _block(problem: Problem, gpu: Gpu, tiles: Tiles) -> Block:
    row_warps, key_warps = _warps(problem, tiles)
    threads = row_warps * key_warps * _column_warps(problem) * WARP
    registers = layout.register_budget(_registers(problem, tiles) + 40, threads)
    return Block(threads, shared_bytes(problem, gpu, tiles), registers, "mma", PIPELINE_STAGES)


def stages(problem: Problem, gpu: Gpu, tiles: Tiles) -> tuple[Launch, ...]:
    row_warps, key_warps = _warps(problem, tiles)
    rows, repeats = 16 * row_warps, _column_warps(problem)
    width = repeats * depths(problem)[0]
    both = width + depths(problem)[1]
    query_reads = key_warps * rows * width * problem.element_bytes
    key_reads = row_warps * tiles.tile_k * both * problem.kv_element_bytes
    scores = rows * tiles.tile_k
    work = IterationWork(2 * scores * both, repeats * scores, query_reads + key_reads)
    block, heads = _block(problem, gpu, tiles), packed_heads(problem)
    found = flash2.query_outer_launches(
        "decode", problem, gpu, tiles, block, work, heads_per_tile=heads, rounded=True
    )
    return flash2.launched(found, problem, gpu)


def textbook(problem: Problem, tiles: Tiles) -> tuple[Launch, ...]:
    return flash2.textbook(problem, tiles, packed_heads(problem))


def sizes(problem: Problem) -> Sequence[Tiles]:
    """Usually 64 packed rows, or all the queries that there are."""
    rows = (max(1, 64 // packed_heads(problem)), *(2**power for power in range(8)))
    return grid(tuple(dict.fromkeys(min(problem.n, q) for q in rows)), (64, 128, 32, 16, 256))


def why_invalid(problem: Problem, gpu: Gpu, tiles: Tiles) -> str | None:
    rows = packed_heads(problem) * tiles.tile_q
    if rows > MAX_PACKED_ROWS:
        return f"it packs {rows} rows into a tile, and decode takes {MAX_PACKED_ROWS}"
    return not_one_of("tile_k", tiles.tile_k, (16, 32, 64, 128, 256)) or too_many_registers(
        _registers(problem, tiles)
    )


def shared_bytes(problem: Problem, gpu: Gpu, tiles: Tiles) -> int:
    """Q and the pipeline stages of K and V. The warps then merge their results in that space,
    and so may the blocks of a cluster."""
    row_warps, key_warps = _warps(problem, tiles)
    rows, (width, value_width) = 16 * row_warps, depths(problem)
    buffers = PIPELINE_STAGES * tiles.tile_k * kv_depth(problem) * problem.kv_element_bytes
    merging = key_warps * rows * (value_width + 8) * 4
    merging += layout.inbox_bytes(problem, rows, tiles.splits)
    return max(rows * width * problem.element_bytes + buffers, merging)


FORMS = (*flash2.FORMS, "latent")
METHOD = Method(
    stages,
    textbook,
    sizes,
    why_invalid,
    shared_bytes,
    forms=FORMS,
    balances=True,
    over_fp8_cache=("fp16", "bf16"),
)
