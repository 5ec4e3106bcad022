"""FlashAttention-3: flash2's order of work, on Hopper's asynchronous units.

It is faster because TMA loads the tiles, the tensor cores read them straight from shared memory,
and the softmax runs while they multiply. `tile_q` counts a tile's rows, which the query heads of
one KV head share.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from iosim.algorithms import flash2, layout
from iosim.algorithms.layout import MAX_KERNEL_DEPTH, column_groups, wgmma_depths
from iosim.algorithms.method import Method, grid, not_one_of, too_many_registers
from iosim.algorithms.tensors import load, store, tensors
from iosim.core.launch import Block, Launch, Tiles
from iosim.core.masks import ceil_div
from iosim.core.problem import Problem

if TYPE_CHECKING:
    from iosim.hardware.datasheet import Gpu

WARPGROUP = 128  # threads, which multiply 64 rows together
PANEL_BYTES = 128  # TMA lays tiles out in panels this wide
BARRIER_BYTES = 1024
_TILE_K = (128, 80, 64, 96, 176, 192)
_ASCENDING_TILE_K = tuple(sorted(_TILE_K))
_FEW_QUERIES = 64
_NARROW_STAGES, _KEYS_IN_FLIGHT = 4, 256
_QUARTERS_BYTES = 1024  # in fp8, P times a tile of these gives its rows' sums
_READERS_OF_A_TRANSPOSED_KEY = 1600  # where both ways took as long, on an H100
_SWIZZLE_ROWS = 8  # TMA takes pages of a multiple of these
_CONSUMER_REGISTERS = {64: 255, 128: 240, 192: 160}  # by tile_q
_REGISTERS_BESIDE_GATHERING = {64: 255, 128: 216, 192: 152}  # a producer of pages keeps more


def row_bytes(problem: Problem) -> tuple[int, int]:
    """What a row of K (or Q) and a row of V take in shared memory."""
    (key, value), columns = wgmma_depths(problem), PANEL_BYTES // problem.element_bytes
    return -(-key // columns) * PANEL_BYTES, -(-value // columns) * PANEL_BYTES


def _handover_bytes(problem: Problem, tiles: Tiles) -> int:
    """Under a wide latent V, one consumer gives the other P, and four figures from each thread."""
    return 64 * tiles.tile_k * 2 + WARPGROUP * 16 if column_groups(problem) > 1 else 0


def _packed(problem: Problem, tiles: Tiles) -> tuple[Tiles, int]:
    """The tiles of one head, and how many heads share the rows: as many as leave hardly a row
    over, or with few queries, those that need the fewest tiles."""
    rows = tiles.tile_q
    if problem.group == 1:
        return tiles, 1
    choices = layout.packings(problem.group, rows)
    if problem.n <= _FEW_QUERIES:
        heads = min(choices, key=lambda h: ceil_div(problem.n, rows // h) * (problem.group // h))
    else:
        heads = next(h for h in choices if rows % h <= rows // 40)
    return Tiles(rows // heads, *tiles[1:]), heads


def _transposes_first(problem: Problem) -> bool:
    """The tensor cores transpose 16-bit operands as they read them, but not 8-bit ones. A launch of
    its own pays if many rows see each key. Otherwise each work tile transposes what it loads."""
    return problem.domain.visible_pairs() > _READERS_OF_A_TRANSPOSED_KEY * problem.domain.keys


def stages(problem: Problem, gpu: Gpu, tiles: Tiles) -> tuple[Launch, ...]:
    t = tensors(problem)
    widths, consumers = wgmma_depths(problem), max(1, tiles.tile_q // 64)
    threads = (consumers * column_groups(problem) + 1) * WARPGROUP
    registers = min(255, 65536 // threads // 8 * 8)  # at launch: the producer then gives some up
    room = _room(problem, gpu, tiles)
    block = Block(
        threads,
        room.shared_bytes,
        registers,
        "wgmma",
        pipeline_stages=room.stages,
        overlapped=not problem.latent,
        gathers=layout.page_box(problem, tiles.tile_k) % _SWIZZLE_ROWS > 0,
        exact_rows=True,
        stores_by_tma=room.holds_output,
    )
    work = flash2.iteration_work(problem, tiles, widths, consumers)
    values, transposed_bytes = t.v, 0
    if problem.dtype == "fp8":
        if _transposes_first(problem):
            values = t.v_transposed
        else:
            transposed_bytes = tiles.tile_k * widths[1]
    if passed := transposed_bytes + _handover_bytes(problem, tiles):
        work = work._replace(
            shared_read_bytes=work.shared_read_bytes + passed, shared_write_bytes=passed
        )
    tiles, heads = _packed(problem, tiles)
    main, *combine = flash2.query_outer_launches(
        "flash3",
        problem,
        gpu,
        tiles,
        block,
        work,
        values=values,
        heads_per_tile=heads,
        blocks="persistent",
        rounded=True,
    )
    main = layout.in_full_groups(main, problem, gpu)
    found = flash2.launched((main, *combine), problem, gpu)
    if values == t.v:
        return found
    transpose = Launch(
        "transpose V",
        "transpose_v",
        "transpose",
        problem.domain,
        problem.dtype,
        "key",
        problem.n,
        128,
        Block(threads=128, shared_bytes=128 * widths[1], registers=64),
        prologue=load(t.v),
        epilogue=store(t.v_transposed),
        heads_per_tile=problem.group,
    )
    return layout.with_pdl((transpose, *found), gpu)


def textbook(problem: Problem, tiles: Tiles) -> tuple[Launch, ...]:
    return flash2.textbook(problem, *_packed(problem, tiles))


def sizes(problem: Problem) -> Sequence[Tiles]:
    return grid((128, 192, 64), _TILE_K)


def why_not_on_hopper(problem: Problem, gpu: Gpu) -> str | None:
    if gpu.architecture.instruction != "wgmma" or "tma" not in gpu.architecture.features:
        return f"it needs a Hopper card, and {gpu.name} is not one"
    if problem.dtype == "fp32" or problem.kv_dtype != problem.dtype:
        return "it takes Q, K and V all in fp16, bf16 or fp8"
    is_too_wide = max(problem.d, problem.d_v) > MAX_KERNEL_DEPTH
    if problem.latent and problem.pass_ == "forward" and problem.dtype != "fp8":
        is_too_wide = column_groups(problem) > 2
    return f"it takes d up to {MAX_KERNEL_DEPTH}" if is_too_wide else None


def why_invalid(problem: Problem, gpu: Gpu, tiles: Tiles) -> str | None:
    tile_k_sizes = (128,) if problem.dtype == "fp8" else _ASCENDING_TILE_K
    # A thread holds its share of O and of two tiles of scores, one of them rounded. The fp8 loop
    # has one tile at a time in flight, and less to keep track of.
    groups = column_groups(problem)
    registers = (
        wgmma_depths(problem)[1] // groups // 2 + tiles.tile_k * (4 + problem.element_bytes) // 8
    )
    registers += 16 if problem.dtype == "fp8" else 30
    allowed = _REGISTERS_BESIDE_GATHERING if problem.page_size else _CONSUMER_REGISTERS
    return (
        why_not_on_hopper(problem, gpu)
        or not_one_of("tile_q", tiles.tile_q, tuple(_CONSUMER_REGISTERS) if groups == 1 else (64,))
        or not_one_of("tile_k", tiles.tile_k, tile_k_sizes)
        or too_many_registers(registers, allowed[tiles.tile_q * groups])
    )


class _Room(NamedTuple):
    """What a block keeps in shared memory."""

    shared_bytes: int
    stages: int  # for each of K and V
    holds_output: bool  # from where TMA stores it


def _room(problem: Problem, gpu: Gpu, tiles: Tiles) -> _Room:
    """It needs Q, and two pipeline stages of K and V, or four if they are so narrow that two would
    not cover the wait for HBM. The rest goes first to more stages, if their tiles are short or the
    queries few, then to O on its way out, and then to the next work tile's Q."""
    key_bytes, value_bytes = row_bytes(problem)
    stage_bytes = tiles.tile_k * (key_bytes if problem.latent else key_bytes + value_bytes)
    query_bytes = tiles.tile_q * key_bytes
    output_bytes = tiles.tile_q * ceil_div(2 * wgmma_depths(problem)[1], PANEL_BYTES) * PANEL_BYTES
    stages = _NARROW_STAGES if max(key_bytes, value_bytes) == PANEL_BYTES else 2
    used = query_bytes + stages * stage_bytes + BARRIER_BYTES + _handover_bytes(problem, tiles)
    used += _QUARTERS_BYTES * (problem.dtype == "fp8")

    def take(size: int) -> bool:
        nonlocal used
        fits = used + size <= gpu.shared_bytes_per_block
        used += size * fits
        return fits

    wanted = 3 if problem.n <= _FEW_QUERIES else min(4, ceil_div(_KEYS_IN_FLIGHT, tiles.tile_k))
    while stages < wanted and take(stage_bytes):
        stages += 1
    # Storing by TMA hides behind the next work tile, which split or short tiles seldom have.
    gains_by_tma = tiles.splits == 1 and tiles.tile_q > 64 and not problem.latent
    holds_output = gains_by_tma and take(output_bytes)
    take(query_bytes)
    return _Room(used, stages, holds_output)


def shared_bytes(problem: Problem, gpu: Gpu, tiles: Tiles) -> int:
    return _room(problem, gpu, tiles).shared_bytes


METHOD = Method(
    stages,
    textbook,
    sizes,
    why_invalid,
    shared_bytes,
    forms=flash2.FORMS,
    balances=True,
    over_fp8_cache=("fp8",),
)
