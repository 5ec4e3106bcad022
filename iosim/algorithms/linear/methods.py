"""Our schedules of a recurrence as rules: the tiles that they take, and those that are built."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt

from iosim.algorithms.linear import backward, forward
from iosim.algorithms.linear.recurrence import rule_of
from iosim.algorithms.method import Method, grid, not_one_of
from iosim.core.launch import Launch, Tiles
from iosim.core.masks import ceil_div
from iosim.core.problem import Problem
from iosim.hardware.datasheet import Gpu, load_gpu

Stages = Callable[[Problem, Gpu, Tiles], tuple[Launch, ...]]
Shortlist = Callable[[Problem, Gpu], Sequence[Tiles]]

CHUNKED, STEPPED = Tiles(64, 64), (Tiles(32, 1), Tiles(16, 1))  # what the CUDA sources are for
_COLUMNS, _CHUNKS = (64, 32, 16, 128), (64, 32, 16, 128, 256)
_MOST_STEPS = 4  # with more tokens, one chunk is quicker
_STEPPING_BLOCKS = 5  # on an SM
_MOST_SEGMENTS = 64


def _why_invalid(problem: Problem, gpu: Gpu, tiles: Tiles, fused: bool = False) -> str | None:
    if tiles.splits > 1 and not (fused and tiles.tile_k > 1):
        return "only the fused forward pass, in chunks, cuts a sequence into segments"
    chunks = (1,) * fused + _CHUNKS
    return not_one_of("tile_q", tiles.tile_q, tuple(sorted(_COLUMNS))) or not_one_of(
        "the chunk, tile_k,", tiles.tile_k, tuple(sorted(chunks))
    )


def _shared_bytes(problem: Problem, gpu: Gpu, tiles: Tiles) -> int:
    return forward.scan_tiling(problem, gpu, tiles).block.shared_bytes


def _sizes(problem: Problem) -> Sequence[Tiles]:
    return grid(_COLUMNS, _CHUNKS)


def _shortlist(problem: Problem, gpu: Gpu) -> Sequence[Tiles]:
    """Segments take further passes over the tokens, so they pay only if the card is mostly idle.
    Each also makes the carry longer, hence the square root."""
    if problem.n <= _MOST_STEPS:
        # Narrow blocks end sooner, which pays while the card holds all of them at once.
        wide, narrow = STEPPED
        blocks = problem.batch * problem.heads * ceil_div(problem.d_v, wide.tile_q)
        return (narrow if blocks <= _STEPPING_BLOCKS * gpu.sms else wide,)
    blocks = problem.batch * problem.heads * ceil_div(problem.d_v, CHUNKED.tile_q)
    if problem.lengths:  # short sequences soon leave the card to the long ones
        blocks = ceil_div(blocks * sum(problem.lengths), problem.batch * problem.n)
    most = min(_MOST_SEGMENTS, isqrt(4 * ceil_div(problem.n, CHUNKED.tile_k)))
    counts = {min(most, slots // blocks) for slots in (gpu.sms, 2 * gpu.sms)}
    passes = rule_of(problem).products  # over the tokens, so fewer segments cannot gain
    return [CHUNKED, *(CHUNKED._replace(splits=n) for n in sorted(counts) if n >= passes)]


def _backward_shortlist(problem: Problem, gpu: Gpu) -> Sequence[Tiles]:
    """A work tile with a whole state shares fewer sums, but leaves fewer to fill the card."""
    return [CHUNKED, *(Tiles(128, chunk) for chunk in (64, 32) if problem.d_v > CHUNKED.tile_q)]


def _why_unbuilt(problem: Problem, tiles: Tiles, pass_: str = "forward") -> str | None:
    widest = 256 if tiles.tile_k == 1 else 128
    lacking = {
        "a recurrence's backward pass": pass_ == "backward",
        "a decay for each row of the state (`linear='kda'`)": rule_of(problem).by_row,
        "a recurrence in fp32": problem.dtype == "fp32",
        f"a state of over {widest} rows (`d`)": problem.d > widest,
        "a `d` or `d_v` that is no multiple of 8": problem.d % 8 or problem.d_v % 8,
        "other tiles than 64 columns in chunks of 64, or 16 or 32 token by token": (
            tiles._replace(splits=1) not in (CHUNKED, *STEPPED)
        ),
    }
    return next((what for what, holds in lacking.items() if holds), None)


def textbook(stages: Stages, problem: Problem, tiles: Tiles) -> tuple[Launch, ...]:
    """As the papers count: a work tile holds a whole state, and walks a whole sequence."""
    return stages(problem, load_gpu("h100"), Tiles(problem.d_v, tiles.tile_k))


def _method(
    stages: Stages, pass_: str, shortlist: Shortlist | None = None, fused: bool = False
) -> Method:
    return Method(
        stages,
        partial(textbook, stages),
        _sizes,
        partial(_why_invalid, fused=fused),
        _shared_bytes,
        preferred=lambda problem, gpu: _sizes(problem),
        shortlist=shortlist,
        why_unbuilt=partial(_why_unbuilt, pass_=pass_),
    )


STAGED = _method(forward.staged, "forward")
FUSED = _method(forward.fused, "forward", _shortlist, fused=True)
STAGED_BACKWARD = _method(backward.staged, "backward")
FUSED_BACKWARD = _method(backward.fused, "backward", _backward_shortlist)
