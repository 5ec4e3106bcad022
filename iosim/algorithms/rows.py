"""Small stages that make one pass over the rows of arrays shaped like Q or K."""

from typing import Literal

from iosim.algorithms.layout import depth
from iosim.algorithms.tensors import gradient_parts, load, partial_results, results, store, tensors
from iosim.core.problem import Problem
from iosim.core.schedule import Block, Move, Stage

_BLOCK = Block(threads=256, registers=32)
_COMBINE_BLOCK = Block(threads=128, registers=64)


def _row_stage(
    name: str,
    kernel: str,
    problem: Problem,
    loads: tuple[Move, ...],
    stores: tuple[Move, ...],
    pass_: Literal["forward", "backward"] = "forward",
) -> Stage:
    block, columns_per_thread = (_COMBINE_BLOCK, 4) if kernel == "combine" else (_BLOCK, 8)
    rows = max(1, block.threads * columns_per_thread // depth(problem))
    return Stage(
        name, kernel, kernel, "query", rows, problem.n_kv, block, loads, (), stores, pass_=pass_
    )


def clear(problem: Problem) -> Stage:
    """O_part = 0 and LSE_part = -inf: attention over no keys."""
    return _row_stage("clear", "clear", problem, (), store(*partial_results(1)))


def combine(problem: Problem, parts: int) -> Stage:
    """O is the mean of the partial outputs, weighted by exp(LSE_part)."""
    loads = load(*partial_results(parts))
    return _row_stage("combine", "combine", problem, loads, results(problem))


def delta(problem: Problem, clear_dq: bool) -> Stage:
    """delta = rowsum(dO * O), which equals rowsum(dP * P). Also sets dQ_sum = 0, if asked."""
    t = tensors(problem)
    stores = store(t.delta, t.dq_sum) if clear_dq else store(t.delta)
    return _row_stage("delta", "delta", problem, load(t.do, t.o), stores, "backward")


def finish_dq(problem: Problem) -> Stage:
    """dQ = dQ_sum / sqrt(d), rounded to the output's format."""
    t = tensors(problem)
    return _row_stage("finish dQ", "finish_dq", problem, load(t.dq_sum), store(t.dq), "backward")


def finish_dk_dv(problem: Problem, parts: int) -> Stage:
    """dK and dV are the sums of their parts, rounded to the output's format."""
    t, rows = tensors(problem), max(1, _BLOCK.threads * 4 // depth(problem))
    return Stage(
        "finish dK and dV",
        "finish_dk_dv",
        "sum_parts",
        "key",
        problem.n,
        rows,
        _BLOCK,
        prologue=load(*gradient_parts(parts)),
        epilogue=store(t.dk, t.dv),
        pass_="backward",
        heads_per_tile=problem.group,
    )
