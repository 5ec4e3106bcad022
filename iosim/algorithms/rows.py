"""Small launches that make one pass over the rows of arrays shaped like Q or K."""

from math import isqrt

from iosim.algorithms.layout import depth, depths
from iosim.algorithms.tensors import (
    gradient_parts,
    load,
    partial_results,
    results,
    store,
    tensors,
)
from iosim.core.launch import Block, Launch, Move, Pass
from iosim.core.problem import Problem
from iosim.hardware.datasheet import Gpu

_BLOCK = Block(threads=256, registers=32)
_PARTS_AT_ONCE, _MOST_THREADS = 4, 512  # in combine.cu


def _row_launch(
    name: str,
    kernel: str,
    problem: Problem,
    loads: tuple[Move, ...],
    stores: tuple[Move, ...],
    pass_: Pass = "forward",
    block: Block = _BLOCK,
    columns_per_thread: int = 8,
) -> Launch:
    rows = max(1, block.threads * columns_per_thread // depths(problem)[1])
    return Launch(
        name,
        kernel,
        kernel,
        problem.domain,
        problem.dtype,
        "query",
        rows,
        problem.n_kv,
        block,
        loads,
        (),
        stores,
        pass_=pass_,
    )


def clear(problem: Problem) -> Launch:
    """O_part = 0 and LSE_part = -inf: attention over no keys."""
    return _row_launch("clear", "clear", problem, (), store(*partial_results(problem, 1)))


def combine(problem: Problem, parts: int, size: int = 4) -> Launch:
    """O is the mean of the partial outputs, weighted by exp(LSE_part). Their numbers have `size`
    bytes."""
    moves = load(*partial_results(problem, parts, size)), results(problem)
    block = Block(threads=32 * size, registers=64)
    return _row_launch(
        "combine", "combine", problem, *moves, block=block, columns_per_thread=16 // size
    )


def in_groups(combine: Launch, problem: Problem, gpu: Gpu) -> Launch:
    """If the parts are more than a thread loads at once, groups of threads share them out. Merging
    the groups takes time too, and they must leave the launch one wave. A block then has no more
    rows than there are queries."""
    partial = combine.prologue[0].tensor
    if partial.parts <= _PARTS_AT_ONCE:
        return combine
    narrow = combine._replace(tile_q=min(combine.tile_q, 1 << (problem.n - 1).bit_length()))
    threads = narrow.tile_q * depths(problem)[1] * partial.element_bytes // 16
    fitting = gpu.sms * gpu.registers_per_sm // combine.block.registers
    fitting //= threads * narrow.work_tile_count()
    wanted = min(isqrt(2 * partial.parts), fitting, _MOST_THREADS // threads)
    if wanted < 2:
        return combine
    groups = 1 << wanted.bit_length() - 1
    return narrow._replace(
        block=combine.block._replace(threads=groups * threads), part_groups=groups
    )


def delta(problem: Problem, clear_dq: bool) -> Launch:
    """delta = rowsum(dO * O), which equals rowsum(dP * P). Also sets dQ_sum = 0, if asked."""
    t = tensors(problem)
    stores = store(t.delta, t.dq_sum) if clear_dq else store(t.delta)
    return _row_launch("delta", "delta", problem, load(t.do, t.o), stores, "backward")


def finish_dq(problem: Problem) -> Launch:
    """dQ = dQ_sum / sqrt(d), rounded to the output's format."""
    t = tensors(problem)
    return _row_launch("finish dQ", "finish_dq", problem, load(t.dq_sum), store(t.dq), "backward")


def finish_dk_dv(problem: Problem, parts: int) -> Launch:
    """dK and dV are the sums of their parts, rounded to the output's format."""
    t, rows = tensors(problem), max(1, _BLOCK.threads * 4 // depth(problem))
    return Launch(
        "finish dK and dV",
        "finish_dk_dv",
        "sum_parts",
        problem.domain,
        problem.dtype,
        "key",
        problem.n,
        rows,
        _BLOCK,
        prologue=load(*gradient_parts(problem, parts)),
        epilogue=store(t.dk, t.dv),
        pass_="backward",
        heads_per_tile=problem.group,
    )
