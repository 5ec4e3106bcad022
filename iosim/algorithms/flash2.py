"""FlashAttention-2's order: keep a tile of queries and their output, and stream K and V past it.

Query tiles are independent, so each has its own block. When there are too few of them to fill the
card, several blocks share a tile's keys, and combine their results: by a second launch, or on
Hopper within a cluster.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from iosim.algorithms import layout, rows
from iosim.algorithms.layout import WARP, depth, depths, kernel_depth, kv_depth
from iosim.algorithms.method import Method, grid, not_one_of, too_many_registers
from iosim.algorithms.tensors import load, partial_results, results, store, tensors
from iosim.core.launch import Block, IterationWork, Launch, Tensor, Tiles
from iosim.core.problem import Problem

if TYPE_CHECKING:
    from iosim.hardware.datasheet import Gpu


def stages(problem: Problem, gpu: Gpu, tiles: Tiles) -> tuple[Launch, ...]:
    block = _block(problem, gpu, tiles)
    work = iteration_work(problem, tiles, depths(problem), block.threads // WARP)
    found = query_outer_launches("flash2", problem, gpu, tiles, block, work, rounded=True)
    return launched(found, problem, gpu)


def launched(found: tuple[Launch, ...], problem: Problem, gpu: Gpu) -> tuple[Launch, ...]:
    """What our own kernels add to `query_outer_launches`. They join their splits in clusters where
    those fit, if every sequence has as many."""
    main, *combine = layout.balanced(found, problem)
    if combine:
        even = main._replace(split_keys=None)
        blocks = even.work_tile_count()
        if main.work_tile_count() == blocks <= layout.clustered_blocks(main, main.splits, gpu):
            parts = tuple(move.tensor for move in main.epilogue)
            return (even._replace(joined=parts, epilogue=results(problem)),)
    return layout.with_pdl((main, *(rows.in_groups(s, problem, gpu) for s in combine)), gpu)


def iteration_work(
    problem: Problem, tiles: Tiles, widths: tuple[int, int], readers: int
) -> IterationWork:
    """Each of the `readers`, a warp or a warpgroup, reads its own rows of Q, and all of K and V."""
    (tile_q, tile_k, _), both = tiles, sum(widths)
    shared_reads = (tile_q * widths[0] + readers * tile_k * both) * problem.element_bytes
    return IterationWork(2 * tile_q * tile_k * both, tile_q * tile_k, shared_reads)


def query_outer_launches(
    kernel: str,
    problem: Problem,
    gpu: Gpu,
    tiles: Tiles,
    block: Block,
    work: IterationWork,
    *,
    values: Tensor | None = None,
    heads_per_tile: int = 1,
    blocks: Literal["per_tile", "persistent"] = "per_tile",
    rounded: bool = False,
) -> tuple[Launch, ...]:
    """This order of work, for any kernel that follows it. A split's output is in fp32, unless it is
    `rounded` as O is. A latent one always is: in fp32 it is as large as two tiles of keys."""
    t, splits = tensors(problem), tiles.splits
    part_bytes = t.o.element_bytes if rounded or problem.latent else 4
    parts = store(*partial_results(problem, splits, part_bytes)) if splits > 1 else ()
    kv_bytes = problem.n_kv * problem.kv_width * problem.kv_element_bytes
    sharing = problem.group // heads_per_tile
    main = Launch(
        "attention",
        kernel,
        "online_softmax",
        problem.domain,
        problem.dtype,
        "query",
        tiles.tile_q,
        tiles.tile_k,
        block,
        prologue=load(t.q),
        main_loop=load(t.k, values or t.v),
        epilogue=parts or results(problem),
        work=work,
        pair_flops=2 * (problem.d + problem.d_v),
        skips_masked=True,
        splits=splits,
        heads_per_tile=heads_per_tile,
        blocks=blocks,
        heads_per_group=layout.heads_per_group(problem, gpu, kv_bytes, sharing),
        last_tile_first=problem.causal,
    )
    return (main, rows.combine(problem, splits, part_bytes)) if parts else (main,)


def textbook(problem: Problem, tiles: Tiles, heads_per_tile: int = 1) -> tuple[Launch, ...]:
    """2nd + 2n^2 d/B elements a head, for tiles of B queries."""
    t = tensors(problem)
    return (
        Launch(
            "attention",
            "",
            "online_softmax",
            problem.domain,
            problem.dtype,
            "query",
            tiles.tile_q,
            tiles.tile_k,
            Block(0),
            prologue=load(t.q),
            main_loop=load(t.k, t.v),
            epilogue=results(problem),
            skips_masked=True,
            heads_per_tile=heads_per_tile,
        ),
    )


def _rows_per_warp(problem: Problem, tiles: Tiles) -> int:
    """With 32 rows, each fragment of K and V that a warp reads serves two GEMMs."""
    return 32 if tiles.tile_q >= 128 and depth(problem) <= 128 else 16


def _registers(problem: Problem, tiles: Tiles) -> int:
    accumulators = _rows_per_warp(problem, tiles) * (kernel_depth(problem) + tiles.tile_k) // WARP
    return accumulators + 60


def _block(problem: Problem, gpu: Gpu, tiles: Tiles) -> Block:
    threads = max(1, tiles.tile_q // _rows_per_warp(problem, tiles)) * WARP
    registers = layout.register_budget(_registers(problem, tiles) + 24, threads)
    return Block(threads, shared_bytes(problem, gpu, tiles), registers, "mma", pipeline_stages=2)


def sizes(problem: Problem) -> Sequence[Tiles]:
    return grid((128, 64, 32, 16, 256), (64, 128, 32, 16, 256))


def why_invalid(problem: Problem, gpu: Gpu, tiles: Tiles) -> str | None:
    tile_q_sizes = (16, 32, 64, 128, 256) if depth(problem) <= 128 else (16, 32, 64, 128)
    return (
        not_one_of("tile_q", tiles.tile_q, tile_q_sizes)
        or not_one_of("tile_k", tiles.tile_k, (16, 32, 64, 128, 256))
        or too_many_registers(_registers(problem, tiles))
    )


def shared_bytes(problem: Problem, gpu: Gpu, tiles: Tiles) -> int:
    """Q, and two pipeline stages each for K and V. A cluster's parts then take their room."""
    query_bytes = tiles.tile_q * depths(problem)[0] * problem.element_bytes
    buffers = 2 * tiles.tile_k * kv_depth(problem) * problem.kv_element_bytes
    return max(query_bytes + buffers, layout.inbox_bytes(problem, tiles.tile_q, tiles.splits))


FORMS = ("d_v", "page_size", "top_left", "mask", "softcap", "alibi", "sinks")
METHOD = Method(stages, textbook, sizes, why_invalid, shared_bytes, forms=FORMS, balances=True)
