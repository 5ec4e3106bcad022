"""A schedule: the kernels that compute one attention call on one card, and their launches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from iosim.algorithms.kernel import Algorithm
from iosim.core.domain import Domain
from iosim.core.launch import Launch, Tensor, Tiles
from iosim.core.problem import Problem
from iosim.hardware.datasheet import Gpu

Launches = tuple[Launch, ...]


class KernelPass(NamedTuple):
    """One kernel's forward or backward pass, over the batch or a part of it."""

    kernel: Algorithm
    pass_: str
    problem: Problem  # in its normal form, with only the sequences that it serves
    tiles: Tiles
    launches: Launches
    textbook: Launches  # as the papers count it: two levels, no split-KV, one element size
    queries: range | None = None  # in a mixed batch, it serves the sequences with so many
    stands_alone: bool = False  # its problem is no part of the batch, and has arrays of its own
    prepares: bool = False  # it only makes an input of the attention, whichever kernel runs that
    asked: Algorithm | None = None  # if it was asked for by a name that several versions bear


@dataclass(frozen=True)
class Schedule:
    algorithm: str  # a name that asks for these very kernels
    problem: Problem  # in its normal form
    gpu: Gpu
    passes: tuple[KernelPass, ...]  # in the order in which they run

    @property
    def first(self) -> int:
        """The place among `passes` of the first that computes attention."""
        return int(self.passes[0].prepares)

    @property
    def tiles(self) -> Tiles:
        """Of that pass."""
        return self.passes[self.first].tiles

    @property
    def kernels(self) -> tuple[Algorithm, ...]:
        return tuple(dict.fromkeys(one.kernel for one in self.passes[self.first :]))

    @property
    def runnable(self) -> bool:
        return all(kernel.runnable for kernel in self.kernels)

    @cached_property
    def launches(self) -> Launches:
        """As they run on the whole batch's arrays."""
        return sum((self._on_the_batch(one, one.launches) for one in self.passes), ())

    @property
    def main_launch(self) -> Launch:
        """The first that has a main loop."""
        return next(launch for launch in self.launches if launch.main_loop)

    @property
    def textbook(self) -> Launches:
        return sum((self._on_the_batch(one, one.textbook) for one in self.passes), ())

    def _on_the_batch(self, one: KernelPass, launches: Launches) -> Launches:
        if one.problem is self.problem or one.stands_alone:
            return launches
        domain = self.problem.domain
        return tuple(launch._replace(domain=domain, queries=one.queries) for launch in launches)

    def for_arrays_of(self, given: Problem) -> Schedule:
        """The same launches on a caller's arrays, whose sequences lie as `given` lists them."""
        if given.linear:  # its launches have domains of their own, so they are laid out again
            (one,) = self.passes
            launches = one.kernel.method(one.pass_).stages(given, self.gpu, one.tiles)
            passes = (one._replace(problem=given, launches=launches),)
            return replace(self, problem=given, passes=passes)
        problem = replace(self.problem, lengths=given.lengths, kv_lengths=given.kv_lengths)
        return replace(self, problem=problem)

    def with_each_launch(self, change: Callable[[Launch], Launch]) -> Schedule:
        passes = (one._replace(launches=tuple(map(change, one.launches))) for one in self.passes)
        return replace(self, passes=tuple(passes))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Everything that the call keeps in slow memory, in order of first use."""
        whole: dict[str, Tensor] = {}
        for tensor in (move.tensor for launch in self.launches for move in launch.moves):
            known = whole.setdefault(tensor.name, tensor)
            # A view may be narrower, and one part of a mixed batch may have fewer splits.
            if (tensor.width, tensor.parts) >= (known.width, known.parts):
                whole[tensor.name] = tensor
        return tuple(whole.values())

    def domain_of(self, tensor: Tensor) -> Domain:
        """Over which one of those has its shape."""
        moving = (s for s in self.launches if any(move.tensor == tensor for move in s.moves))
        return next(moving).domain
