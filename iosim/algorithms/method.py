"""What a rule in Python supplies for one pass, and the checks that they all share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from iosim.core.launch import Launch, Tiles
from iosim.core.problem import Problem
from iosim.errors import UnsupportedError

if TYPE_CHECKING:
    from iosim.hardware.datasheet import Gpu

MAX_REGISTERS = 255  # for one thread, from CUDA's compilers
MAX_SPLITS = 256


class Layout(NamedTuple):
    """One pass, laid out."""

    tiles: Tiles
    launches: tuple[Launch, ...]
    textbook: tuple[Launch, ...]


@dataclass(frozen=True, eq=False)
class Method:
    """The rule of one pass of a kernel that can be compiled with many tiles.

    `stages` and `textbook` take any positive tile sizes, so that the simulator can run small
    examples. `why_unlaunchable` says whether the kernel can be built with them for a real card.
    """

    stages: Callable[[Problem, Gpu, Tiles], tuple[Launch, ...]]
    textbook: Callable[[Problem, Tiles], tuple[Launch, ...]]
    # Every size to weigh, the usual one first. The planner drops what is refused, and adds splits.
    # It asks once for all lengths past 64 queries, so this should not depend on those.
    sizes: Callable[[Problem], Sequence[Tiles]]
    # Why the kernel's own structure rules this out, if it does.
    why_invalid: Callable[[Problem, Gpu, Tiles], str | None]
    # Shared memory for one block of the hungriest launch.
    shared_bytes: Callable[[Problem, Gpu, Tiles], int]
    # A kernel's own heuristic, in place of the planner's search: the first of these that fits.
    preferred: Callable[[Problem, Gpu], Sequence[Tiles]] | None = None
    # Or the few that the model is to weigh, if any of them fits.
    shortlist: Callable[[Problem, Gpu], Sequence[Tiles]] | None = None
    # What else candidates may differ in, such as {"cluster": (1, 2)}. Each is a keyword of
    # `stages`, `why_invalid` and `shared_bytes`, whose default is the first of its values.
    options: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # Every value that a user may ask of an option, if the planner is to weigh fewer, or none.
    accepts: Mapping[str, Sequence[int]] = field(default_factory=dict)
    runnable: bool = True  # its launches name sources in kernels/
    forms: tuple[str, ...] = ()  # those of fields.FORMS that these sources compute
    why_unbuilt: Callable[[Problem, Tiles], str | None] | None = None  # what else they lack
    over_fp8_cache: tuple[str, ...] = ()  # the formats of Q that they take with K and V in fp8
    balances: bool = False  # its launches are `flash2.launched`: balanced, and joined in clusters

    def layout(self, problem: Problem, gpu: Gpu, tiles: Tiles) -> Layout:
        return Layout(tiles, self.stages(problem, gpu, tiles), self.textbook(problem, tiles))

    def values_of(self, option: str) -> Sequence[int]:
        return self.accepts.get(option) or self.options.get(option, ())

    def with_option(self, option: str, value: int) -> Method:
        names = ("stages", "why_invalid", "shared_bytes")
        bound: dict[str, Any] = {n: partial(getattr(self, n), **{option: value}) for n in names}
        others = {name: values for name, values in self.options.items() if name != option}
        accepts = {**self.accepts, option: self.values_of(option)}
        return replace(self, options=others, accepts=accepts, **bound)

    def why_unlaunchable(self, problem: Problem, gpu: Gpu, tiles: Tiles) -> str | None:
        """Why this configuration cannot run, as a clause without a full stop."""
        if min(tiles) < 1 or tiles.splits > MAX_SPLITS:
            return f"tile sizes must be positive, and splits from 1 to {MAX_SPLITS}"
        if why_invalid := self.why_invalid(problem, gpu, tiles):
            return why_invalid
        needed = self.shared_bytes(problem, gpu, tiles)
        if needed > gpu.shared_bytes_per_block:
            return (
                f"it needs {needed:,} bytes of shared memory a block, "
                f"and {gpu.name} allows {gpu.shared_bytes_per_block:,}"
            )
        return None

    def candidates(self, problem: Problem, gpu: Gpu) -> list[Tiles]:
        """The sizes that can run."""
        return [
            tiles for tiles in self.sizes(problem) if not self.why_unlaunchable(problem, gpu, tiles)
        ]

    def first_choice(self, problem: Problem, gpu: Gpu) -> Tiles:
        """The kernel's preferred or usual tiles, without asking the time model."""
        for tiles in self.preferred(problem, gpu) if self.preferred else self.sizes(problem):
            if not (reason := self.why_unlaunchable(problem, gpu, tiles)):
                return tiles
        raise UnsupportedError(f"No tile size works: {reason}. Try another `algorithm`, card or d.")


@cache
def grid(tile_q: tuple[int, ...], tile_k: tuple[int, ...]) -> tuple[Tiles, ...]:
    return tuple(Tiles(q, k) for q in tile_q for k in tile_k)


def not_one_of(name: str, value: int, choices: tuple[int, ...]) -> str | None:
    if value in choices:
        return None
    return f"{name} is {value}, and this kernel takes {', '.join(map(str, choices))}"


def too_many_registers(needed: int, limit: int = MAX_REGISTERS) -> str | None:
    if needed <= limit:
        return None
    return f"it needs about {needed} registers a thread, and {limit} are allowed"


def unsplit(tiles: Tiles) -> str | None:
    return "this kernel does not split its inner loop" if tiles.splits > 1 else None
