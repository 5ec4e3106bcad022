"""Run a schedule in the simulators, and set what they count beside the closed forms."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from iosim.algorithms import build, for_call, lookup, with_options
from iosim.algorithms.schedule import Schedule
from iosim.bound.formula import checked_capacity, sm_capacity_elements
from iosim.core.launch import Launch, Tiles
from iosim.core.problem import Problem
from iosim.core.progress import Progress, no_progress
from iosim.errors import ConflictError, InputError, LimitError, UnsupportedError, checked_whole
from iosim.gpu import cards
from iosim.gpu.cards import GpuLike, choose_gpu
from iosim.hardware.datasheet import Gpu
from iosim.perf import traffic
from iosim.prediction import totals
from iosim.prediction.cost import cost, hbm_by_tensor
from iosim.prediction.planner import plan
from iosim.prediction.predict import check_problem
from iosim.sim import inputs, top_k
from iosim.sim.changes import Changes
from iosim.sim.counter import count
from iosim.sim.executor import execute
from iosim.sim.fast_memory import CapacityError, FastMemory
from iosim.sim.places import is_row_pass
from iosim.studies import simulate_linear
from iosim.studies.dies import in_each_order

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

TOLERANCE = 1e-9  # of the largest result. Both sides are float64, and differ by rounding alone.

# Each keeps a run within about a minute and a few gigabytes.
ARITHMETIC_LIMITS = {
    "scores": 2**28,
    "FLOPs": 2**38,
    "array elements": 2**28,
    "work tiles and iterations": 300_000,
}
MAX_COUNTED_WORK_TILES = 3_000_000
MAX_REPLAYED_MOVES = 500_000_000
_QUICK_SHARE = 1 / 8  # of those limits: a cache replay does no more arithmetic than this


class TensorCount(NamedTuple):
    loaded_elements: int
    stored_elements: int


class TensorCache(NamedTuple):
    """One tensor's HBM traffic, by the cache replay and by the closed form."""

    hbm_read_bytes: int
    hbm_write_bytes: int
    predicted_hbm_read_bytes: int
    predicted_hbm_write_bytes: int


class L2Misses(NamedTuple):
    """What the dies' L2s read from the cache behind them."""

    simulated_bytes: int
    predicted_bytes: int


class CacheReplay(NamedTuple):
    accesses: int
    l2_read_bytes: int
    l2_write_bytes: int
    hbm_bytes: int
    hbm_read_bytes: int
    hbm_write_bytes: int
    left_dirty_bytes: int
    predicted_hbm_bytes: int
    cache_tensors: dict[str, TensorCache]
    l2_misses: dict[str, L2Misses]  # on such a card, for each of dies.ORDERS


@dataclass(frozen=True)
class Simulation:
    """What a run counted. `max_error`, `output` and `gradients` are None if it only counted.

    Arrays are (batch, heads, rows, d), or a list of (heads, rows, d) for a varlen batch.
    """

    schedule: Schedule = field(repr=False)
    loaded_elements: int
    stored_elements: int
    peak_elements: int
    capacity_elements: int
    tensors: dict[str, TensorCount] = field(repr=False)
    closed_form: dict[str, TensorCount] = field(repr=False)
    max_error: float | None = None
    allowed_error: float | None = field(default=None, repr=False)
    output: Any = field(default=None, repr=False)
    gradients: dict[str, Any] | None = field(default=None, repr=False)  # dQ, dK and dV
    state: Any = field(default=None, repr=False)  # a recurrence's last, of d x d_v
    cache: CacheReplay | None = field(default=None, repr=False)
    sent_elements: int = field(default=0, repr=False)  # from SM to SM, within clusters

    @property
    def matches_closed_form(self) -> bool:
        sent_elements = traffic.sent_elements(self.schedule.launches)
        return (self.tensors, self.sent_elements) == (self.closed_form, sent_elements)

    @property
    def failure(self) -> str | None:
        """Which of the two checks did not hold, if either."""
        if not self.matches_closed_form:
            return "The simulator's counts differ from the closed forms."
        if self.allowed_error is not None and not (self.max_error or 0) <= self.allowed_error:
            return f"The result differs from the float64 reference by {self.max_error:.3g}."
        return None

    def to_dict(self) -> dict[str, Any]:
        return {
            "gpu": self.schedule.gpu.name,
            "member": self.schedule.algorithm,
            **self.schedule.tiles._asdict(),
            "loaded_elements": self.loaded_elements,
            "stored_elements": self.stored_elements,
            "sent_elements": self.sent_elements,
            "peak_elements": self.peak_elements,
            "capacity_elements": self.capacity_elements,
            "max_error": self.max_error,
            "matches_closed_form": self.matches_closed_form,
            "tensors": self.tensors,
            **(self.cache._asdict() if self.cache else {}),
        }


def simulate(
    problem: Problem,
    gpu: GpuLike = None,
    algorithm: str = "tiled",
    *,
    tiles: Iterable[int] | None = None,
    m: int | None = None,
    q: ArrayLike | None = None,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    d_out: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    g: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    state: ArrayLike | None = None,
    seed: int = 0,
    count_only: bool = False,
    cache: bool = False,
    progress: Progress = no_progress,
    gpu_set: cards.Changes = None,
    warps: int | None = None,
    stages: int | None = None,
    registers: int | None = None,
) -> Simulation:
    """Run an algorithm in float64 through a fast memory of `m` elements (by default, one SM's).

    `tiles` are (tile_q, tile_k) or (tile_q, tile_k, splits), of any size that fits. Without them
    the planner's are used, halved until they fit. Inputs that are not given are drawn with `seed`.
    `cache` also replays the transfers through the card's L2. A library's kernel is only counted,
    as is a recurrence's backward pass. Its `g`, `beta` and first `state` have four axes too.
    """
    check_problem(problem)
    if cache and problem.warm_l2:
        raise ConflictError("The replay starts from a cold L2. Drop `warm_l2` or `cache`.")
    if cache and problem.top_k:
        raise ConflictError("The replay takes whole tiles, and not gathered keys. Drop `cache`.")
    if cache and problem.linear:
        raise ConflictError("The replay takes scores, and not a recurrence's states. Drop `cache`.")
    checked_whole("seed", seed, 0)
    options = {"warps": warps, "stages": stages, "registers": registers}
    card, name = choose_gpu(gpu, gpu_set), with_options(algorithm, options)
    name = for_call(lookup(name), problem).name
    capacity = sm_capacity_elements(problem, card) if m is None else checked_capacity(m)
    schedule = _schedule(problem, card, name, tiles)
    given = {"Q": q, "K": k, "V": v, "dO": d_out, "bias": bias, "sinks": sinks}
    gates = {"g": g, "beta": beta, "state": state}
    if not problem.linear and any(array is not None for array in gates.values()):
        raise ConflictError("`g`, `beta` and `state` belong to a recurrence. Give it `linear`.")
    given |= gates
    computes = not count_only and lookup(name).runnable
    computes &= not problem.linear or problem.pass_ == "forward"
    has_arrays = any(array is not None for array in given.values())
    if has_arrays and not computes:
        raise ConflictError("This run only counts, so it takes no arrays. Leave them out.")
    if cache and not has_arrays and _too_much_arithmetic(schedule, _QUICK_SHARE):
        computes = False

    while True:
        _check_size(schedule, computes, cache)
        fast = FastMemory(capacity)
        try:
            count(schedule.launches, fast)
            break
        except CapacityError:
            if tiles is not None or not lookup(name).takes_tiles or max(schedule.tiles[:2]) == 1:
                raise
            schedule = _laid_out(problem, card, schedule.algorithm, _halved(schedule.tiles))

    results: dict[str, Any] = {}
    if computes and problem.linear:
        fast = FastMemory(capacity)
        ours, expected = simulate_linear.run(schedule, problem, given, seed, fast, progress)
        results = _compared(ours, expected, list(ours), problem)
    elif computes:
        fast = FastMemory(capacity)
        operands = inputs.operands(problem, given, seed)
        changes = inputs.changes(problem, given, seed)
        if problem.top_k:
            found, right = top_k.run(schedule, problem, operands, changes, fast, progress, seed)
            results = _compared({"O": found}, {"O": right}, ["O"], problem)
        else:
            results = _compute(schedule, problem, operands, changes, fast, progress)
    loaded, stored = fast.loaded_elements, fast.stored_elements
    moved = traffic.tensor_traffic(schedule.launches)
    return Simulation(
        schedule,
        loaded.total(),
        stored.total(),
        fast.peak_elements,
        capacity,
        {t.name: TensorCount(loaded[t.name], stored[t.name]) for t in schedule.tensors},
        {name: TensorCount(t.loaded_elements, t.stored_elements) for name, t in moved.items()},
        cache=_replay(schedule) if cache else None,
        sent_elements=fast.sent_elements,
        **results,
    )


def _schedule(problem: Problem, gpu: Gpu, name: str, sizes: Iterable[int] | None) -> Schedule:
    """Given tiles need fit only the fast memory, and not a kernel."""
    if sizes is None:
        return plan(problem, gpu, name)
    try:
        tiles = Tiles(*map(operator.index, sizes))
    except TypeError:
        tiles = Tiles(0, 0)
    if min(tiles) < 1:
        raise InputError(
            f"The tiles are {sizes!r}. Give (tile_q, tile_k), each 1 or more.", field="tiles"
        )
    try:
        return plan(problem, gpu, name, tiles)
    except InputError:
        if not lookup(name).takes_tiles:
            raise
    if (kernel := lookup(name)).forward is None and kernel.backward is None:
        name = kernel.starts_from  # a choice among kernels has no rule of its own
    schedule = _laid_out(problem, gpu, name, tiles)
    unsplit = _laid_out(problem, gpu, name, tiles._replace(splits=1))
    if tiles.splits > 1 and schedule.launches == unsplit.launches:
        raise UnsupportedError(f"{name} does not split its inner loop in this pass. Drop `splits`.")
    return schedule


def _laid_out(problem: Problem, gpu: Gpu, name: str, tiles: Tiles) -> Schedule:
    """These tiles in both passes, and none taller in the passes along rows."""
    schedule = build(name, problem, gpu, tiles, tiles._replace(splits=1))

    def no_taller(launch: Launch) -> Launch:
        is_taller = is_row_pass(launch) and launch.tile_q > tiles.tile_q
        is_taller &= launch.outer == "query"
        return launch._replace(tile_q=tiles.tile_q) if is_taller else launch

    return schedule.with_each_launch(no_taller)


def _halved(tiles: Tiles) -> Tiles:
    """Halve the longer side, and give up the KV splits, whose parts take room to combine."""
    if tiles.tile_k >= tiles.tile_q:
        return Tiles(tiles.tile_q, tiles.tile_k // 2)
    return Tiles(tiles.tile_q // 2, tiles.tile_k)


def _too_much_arithmetic(schedule: Schedule, share: float = 1) -> str | None:
    problem = schedule.problem
    counts = [traffic.launch_traffic(launch) for launch in schedule.launches]
    scores = problem.domain.scores
    sizes = {
        "scores": scores,
        "FLOPs": totals.USEFUL_GEMMS[problem.pass_] * scores * (problem.d + problem.d_v)
        + totals.index_flops(problem),
        "array elements": sum(t.elements(schedule.domain_of(t)) for t in schedule.tensors),
        "work tiles and iterations": sum(each.work_tiles + each.iterations for each in counts),
    }
    if problem.linear:  # the reference takes its tokens one at a time
        sizes["scores"] = problem.domain.queries * schedule.tiles.tile_k
        sizes["FLOPs"] = sum(each.executed_flops for each in counts)
        sizes["array elements"] = totals.peak_memory_bytes(schedule) // problem.element_bytes
        sizes["work tiles and iterations"] += problem.domain.queries
    for what, limit in ARITHMETIC_LIMITS.items():
        if sizes[what] > limit * share:
            return f"This has {sizes[what]:,} {what}, and the simulator takes {limit:,}."
    return None


def _check_size(schedule: Schedule, computes: bool, cache: bool) -> None:
    smaller = "Use shorter sequences, fewer heads or larger tiles"
    work_tiles = sum(launch.work_tile_count() for launch in schedule.launches)
    if work_tiles > MAX_COUNTED_WORK_TILES:
        raise LimitError(
            f"This has {work_tiles:,} work tiles, and the simulator counts up to "
            f"{MAX_COUNTED_WORK_TILES:,}. {smaller}, or `iosim predict`."
        )
    if computes and (reason := _too_much_arithmetic(schedule)):
        raise LimitError(f"{reason} {smaller}, or `count_only=True`.")
    if cache:
        counts = (traffic.launch_traffic(launch) for launch in schedule.launches)
        moves = sum(launch.iterations * len(launch.launch.main_loop) for launch in counts)
        if moves > MAX_REPLAYED_MOVES:
            raise LimitError(
                f"This has {moves:,} transfers, and the cache simulation takes "
                f"{MAX_REPLAYED_MOVES:,}. {smaller}, or `iosim predict`."
            )


def _compute(
    schedule: Schedule,
    problem: Problem,
    operands: inputs.Arrays,
    changes: list[Changes],
    fast: FastMemory,
    progress: Progress,
) -> dict[str, Any]:
    """The fields of a Simulation that need the arithmetic. The reference takes the problem as it
    was given, and so checks its normal form too."""
    schedule = schedule.for_arrays_of(problem)
    input_names = [tensor.name for tensor in schedule.tensors if tensor.role == "input"]
    known = operands | inputs.expected(problem, operands, input_names, changes)
    given = {name: known[name] for name in input_names if name in known}
    found = known | execute(schedule.launches, schedule.problem, given, fast, progress, changes)
    names = [tensor.name for tensor in schedule.tensors if tensor.role == "output"]
    return _compared(found, known, names, problem)


def _compared(
    found: inputs.Arrays, known: inputs.Arrays, names: list[str], problem: Problem
) -> dict[str, Any]:
    pairs = [pair for name in names for pair in zip(found[name], known[name], strict=True)]

    def whole(name: str) -> Any:
        return found[name] if problem.lengths else np.stack(found[name])

    return {
        "max_error": float(np.max([np.abs(ours - right).max() for ours, right in pairs])),
        "allowed_error": TOLERANCE * max(1, *(float(np.abs(right).max()) for _, right in pairs)),
        "output": whole("O"),
        "gradients": {name: whole(name) for name in ("dQ", "dK", "dV") if name in names} or None,
        "state": whole("state") if "state" in names else None,
    }


def _replay(schedule: Schedule) -> CacheReplay:
    from iosim.sim.replay import TensorReplay, replay

    tensors, predicted = replay(schedule), hbm_by_tensor(schedule)
    total = TensorReplay(*map(sum, zip(*tensors.values(), strict=True)))
    return CacheReplay(
        **total._asdict(),
        hbm_bytes=total.hbm_read_bytes + total.hbm_write_bytes,
        predicted_hbm_bytes=sum(map(sum, predicted.values())),
        cache_tensors={
            name: TensorCache(tensor.hbm_read_bytes, tensor.hbm_write_bytes, *predicted[name])
            for name, tensor in tensors.items()
        },
        l2_misses={
            order: L2Misses(
                sum(tensor.hbm_read_bytes for tensor in replay(one, level=0).values()),
                cost(one).l2_miss_bytes,
            )
            for order, one in in_each_order(schedule).items()
        },
    )
