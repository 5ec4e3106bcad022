"""The backward schedules of a recurrence. They are counted and predicted, and have no kernels.

The state's gradient runs from the last token to the first, and dQ and dK need the state itself,
which runs the other way. The staged schedule stores both for every chunk. The fused one takes the
terms of each in a scan of their own. Where work tiles share a token's dQ and dK, because each has
only some of the state's columns or one of a group's heads, they add them up in L2.
"""

from collections.abc import Iterable

from iosim.algorithms.linear import forward
from iosim.algorithms.linear.launches import (
    Gemms,
    Tiling,
    by_chunks,
    elementwise,
    scan,
    useful,
    work,
)
from iosim.algorithms.linear.recurrence import rule_of, tensors
from iosim.algorithms.tensors import load, store
from iosim.core.launch import Launch, Move, Tensor, Tiles
from iosim.core.problem import Problem
from iosim.hardware.datasheet import Gpu


def _reverse(problem: Problem, tiling: Tiling, result: Tensor | Move, *more: Tensor) -> Launch:
    """dV and the state's gradient. Given what each token wrote, also that gradient's part of dK."""
    t, delta, chunk, keys = tensors(problem), rule_of(problem).delta, tiling.chunk, len(more)
    loads = (t.q, t.k, t.do, *t.g, *sum(forward.squares(problem, chunk), ()), *more)
    gemms = Gemms(with_state=2 + delta + keys, of_keys=1 + keys, of_values=1 + delta + keys)
    each = work(problem, tiling, gemms, forward.decay_count(problem, chunk, scores=True))
    launch = scan("state gradients", "", problem, tiling, loads, (t.dv, result), each)
    return launch._replace(epilogue=store(*t.d_first), loop_reversed=True)


def _as_backward(*launches: Launch) -> tuple[Launch, ...]:
    return tuple(launch._replace(pass_="backward") for launch in launches)


def with_snapshots(problem: Problem, scanning: Tiling, tiling: Tiling) -> tuple[Launch, ...]:
    """The staged schedule, after its chunks are solved."""
    t, delta, chunk = tensors(problem), rule_of(problem).delta, tiling.chunk
    d_states = t.snapshots(chunk, "d chunk states")
    loads = (t.snapshots(chunk), d_states, t.do, t.u, *(t.v, t.dv) * delta)
    gemms = Gemms(with_state=2 + delta, of_keys=2 + 2 * delta, of_values=1 + delta)
    each = work(problem, tiling, gemms, forward.decay_count(problem, chunk, scores=True))
    gradients = by_chunks("gradients", "", problem, tiling, loads, (), each)._replace(
        prologue=load(t.q, t.k, *t.g, *t.beta),
        epilogue=store(t.dq, t.dk, *t.d_gates),
        splits=1,
        heads_per_tile=problem.group,
        heads_per_group=1,
    )
    states = forward.states(problem, scanning)._replace(epilogue=())
    reverse = _reverse(problem, scanning, d_states)
    return _as_backward(states, reverse, useful(problem, gradients, passes=2))


def staged(problem: Problem, gpu: Gpu, tiles: Tiles) -> tuple[Launch, ...]:
    scanning = forward.scan_tiling(problem, gpu, tiles, "linear_states")
    tilings = scanning, forward.output_tiling(problem, gpu, tiles)
    return _as_backward(*forward.solve(problem, tiles.tile_k), *with_snapshots(problem, *tilings))


def fused(problem: Problem, gpu: Gpu, tiles: Tiles) -> tuple[Launch, ...]:
    t, rule, chunk = tensors(problem), rule_of(problem), tiles.tile_k
    tiling, delta = forward.scan_tiling(problem, gpu, tiles), rule.delta
    dq_sum, dk_sum = (d.copy(f"{d.name}_sum")._replace(element_bytes=4) for d in (t.dq, t.dk))
    first = load(*t.first)
    written = forward.updates("written values", "", problem, tiling, t.u)._replace(prologue=first)
    loads = (*(t.q,) * rule.decays, t.k, t.u, t.do, *t.g, *t.beta, *(t.v, t.dv) * delta)
    gemms = Gemms(with_state=2 + delta, of_keys=1 + 2 * delta, of_values=1 + delta)
    each = work(problem, tiling, gemms, forward.decay_count(problem, chunk, scores=True))

    def scans(of_dk: Move, results: Iterable[Move], *more: Tensor) -> tuple[Launch, ...]:
        gradients = scan("gradients", "", problem, tiling, (*loads, *more), results, each)
        return _as_backward(
            *forward.solve(problem, chunk),
            *(written,) * delta,
            _reverse(problem, tiling, of_dk, t.u),
            useful(problem, gradients._replace(prologue=first), passes=2),
        )

    if tiles.tile_q >= problem.d_v and problem.group == 1:
        # With the delta rule, each scan has a part of dK, and the second finishes it.
        results = store(t.dq, *(t.dk,) * delta, *t.d_gates)
        return scans(Move("store", dk_sum if delta else t.dk), results, *(dk_sum,) * delta)
    sums = [Move("add", each) for each in (dq_sum, *(dk_sum,) * delta, *t.d_gates)]
    clear = elementwise("clear", problem, (), (dq_sum, dk_sum, *t.d_gates))
    return _as_backward(
        clear._replace(heads_per_tile=problem.group),
        *scans(Move("add", dk_sum), sums),
        elementwise("finish dQ and dK", problem, (dq_sum, dk_sum), (t.dq, t.dk)),
    )
