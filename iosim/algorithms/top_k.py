"""Top-k attention is paged decode: each query is a sequence, whose pages are its chosen keys.

So any kernel that takes pages of one token can run it, as in SGLang. What differs from decode is
that those sequences share their keys, which `Tensor.gather` tells the cache model.
"""

from dataclasses import replace

from iosim.algorithms import description
from iosim.algorithms.indexer import INDICES
from iosim.algorithms.kernel import Algorithm
from iosim.algorithms.schedule import KernelPass, Schedule
from iosim.core.checks import MAX_SIZE
from iosim.core.launch import Launch, Move
from iosim.core.problem import Problem
from iosim.errors import LimitError


def as_decode(problem: Problem, kernel: Algorithm) -> Problem:
    """All queries have as many slots, and an empty one costs as much as any. An unfused kernel
    gets a KV head's query heads as the rows of its GEMMs, unless sinks tell them apart."""
    assert problem.top_k
    queries = problem.domain.queries // problem.heads
    if queries > MAX_SIZE:
        raise LimitError(
            f"This has {queries:,} queries, and top-k attention takes {MAX_SIZE:,}. "
            "Use a smaller `batch`."
        )
    slots = problem.top_k if "all_slots" in kernel.conventions else min(problem.top_k, problem.n_kv)
    rows = 1 if kernel.fused or problem.sinks else problem.group
    sizes = {"n": rows, "n_kv": slots, "batch": queries, "heads": problem.heads // rows}
    unset = dict.fromkeys(("lengths", "kv_lengths", "index_heads", "index_d"))
    return replace(problem, causal=False, page_size=1, top_k=slots, **sizes, **unset)  # type: ignore[arg-type]


def indexer_problem(problem: Problem, slots: int) -> Problem:
    """It reads every key, so no overlap matters to it."""
    shared = ("n", "n_kv", "batch", "lengths", "kv_lengths", "causal", "warm_l2")
    return Problem(
        d=problem.index_d,
        heads=problem.index_heads or 1,
        kv_heads=1,
        dtype="fp8",
        top_k=slots,
        overlap=1,
        **{name: getattr(problem, name) for name in shared},
    )


def composed(problem: Problem, decode: Schedule) -> Schedule:
    """The call's schedule, from that of `as_decode`."""
    problem = replace(problem, warm_l2=decode.problem.warm_l2).normal()

    def gathered(move: Move) -> Move:
        tensor = move.tensor
        if tensor.columns == "pages":
            tensor = tensor._replace(name=INDICES, role="scratch" if problem.index_d else "input")
        elif tensor.rows == "key" and tensor.role == "input":
            tensor = tensor._replace(gather=problem.gather)
        return move._replace(tensor=tensor)

    def gathering(launch: Launch) -> Launch:
        parts = launch.prologue, launch.main_loop, launch.epilogue
        before, loop, after = (tuple(map(gathered, moves)) for moves in parts)
        return launch._replace(prologue=before, main_loop=loop, epilogue=after)

    passes = [one._replace(stands_alone=True) for one in decode.with_each_launch(gathering).passes]
    if problem.index_d:
        kernel, own = description.shipped("indexer"), indexer_problem(problem, decode.problem.n_kv)
        laid_out = kernel.rule("forward")(own, decode.gpu)  # type: ignore[operator]
        first = KernelPass(kernel, "forward", own, *laid_out)
        passes.insert(0, first._replace(stands_alone=True, prepares=True))
    return Schedule(decode.algorithm, problem, decode.gpu, tuple(passes))


def with_overlap(schedule: Schedule, overlap: float) -> Schedule:
    """The same kernels and tiles."""
    attend = schedule.passes[-1]
    decode = replace(schedule, problem=attend.problem, passes=(attend,))
    return composed(replace(schedule.problem, overlap=overlap), decode)
