"""Attempts to get under the lower bound. Each figure is the count of a replayed schedule."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from iosim.bound.formula import Bound, lower_bound
from iosim.bound.pebble import exact, game, search
from iosim.bound.pebble.graph import Graph, check_size
from iosim.bound.pebble.schedules import SCHEDULES
from iosim.bound.standings import count_schedule, one_head
from iosim.core.masks import BlockMask, ceil_div
from iosim.core.problem import Problem
from iosim.core.progress import Progress, no_progress
from iosim.errors import checked_whole

EXACT_METHODS = {False: "exact", True: "exact, products only"}  # by `products_only`
SEEDED_METHODS = {False: "seeded search", True: "seeded, several SMs"}
TRIES_PER_GRAPH = 100
MAX_SEARCH_PRODUCTS = 2**16
MAX_SEARCH_SMS = 256
_SHAPE = ("n", "n_kv", "d", "heads", "kv_heads", "causal", "window")

# (n, n_kv, d, causal, M), for the exact search without and with the softmax's division.
TINY_PRODUCTS = ((2, 2, 1, False, 3), (2, 2, 1, False, 4), (2, 2, 1, False, 5), (1, 2, 2, False, 3),
    (2, 1, 2, False, 4), (2, 3, 1, False, 4), (3, 2, 1, False, 3))  # fmt: skip
TINY_ATTENTION = ((2, 2, 1, True, 3), (2, 2, 1, True, 4), (1, 2, 2, False, 3), (2, 1, 2, False, 4),
    (1, 3, 1, False, 4))  # fmt: skip


class Attempt(NamedTuple):
    """Some schedules of one graph, found in one way."""

    method: str
    problem: Problem
    bound: Bound
    counts: tuple[int, ...]

    @property
    def least(self) -> int:
        return min(self.counts)

    @property
    def violations(self) -> int:
        return sum(count < self.bound.elements for count in self.counts)

    def to_dict(self) -> dict[str, object]:
        problem = self.problem
        return {
            "method": self.method,
            **{name: getattr(problem, name) for name in _SHAPE},
            "block_mask": problem.block_mask and problem.block_mask.table(),
            "m": self.bound.capacity_elements,
            "sms": self.bound.sms,
            "schedules": len(self.counts),
            "least": self.least,
            "lower_bound": self.bound.elements,
            "violations": self.violations,
        }


def attack(
    problem: Problem, m: int, tries: int, seed: int, progress: Progress, sms: int = 1
) -> list[Attempt]:
    """The seeded search on one graph, and on one SM the exact one if the graph is tiny."""
    shape = problem.n, problem.n_kv, problem.d
    check_size(*shape, lambda n, n_kv, d: n * n_kv * d, MAX_SEARCH_PRODUCTS, "to search")
    checked_whole("search", tries, 1, search.MAX_TRIES)
    checked_whole("sms", sms, 1, MAX_SEARCH_SMS, "The search takes no more.")
    attempts = [seeded_search(problem, m, tries, seed, progress, sms)]
    for products_only, limit in exact.MAX_PRODUCTS.items():
        if problem.n * problem.n_kv * problem.d <= limit and sms == 1:
            attempts.append(exact_optimum(problem, m, products_only=products_only))
    return attempts


def seeded_search(
    problem: Problem, m: int, tries: int, seed: int, progress: Progress = no_progress, sms: int = 1
) -> Attempt:
    bound, counts = lower_bound(problem, m, sms), []
    for _, count in search.search(Graph(one_head(problem), problem.d), m, tries, seed, sms):
        counts.append(count.transfers)
        progress(len(counts), tries)
    return Attempt(SEEDED_METHODS[sms > 1], problem, bound, tuple(counts))


def exact_optimum(problem: Problem, m: int, *, products_only: bool) -> Attempt:
    graph = Graph(one_head(problem), problem.d)
    played = game.Game(graph, m)
    played.play(game.as_batch(exact.cheapest(graph, m, products_only=products_only)))
    count = played.finish(divided=not products_only)
    return Attempt(
        EXACT_METHODS[products_only], problem, lower_bound(problem, m), (count.transfers,)
    )


def known_schedules(problem: Problem, m: int) -> Attempt:
    counted = (count_schedule(s, one_head(problem), problem.d, m, replay=True) for s in SCHEDULES)
    counts = tuple(schedule.transfers for schedule in counted if schedule.fits)
    return Attempt("known schedules", problem, lower_bound(problem, m), counts)


def tiny_optima() -> Iterator[Attempt]:
    for products_only, cases in ((True, TINY_PRODUCTS), (False, TINY_ATTENTION)):
        for n, n_kv, d, causal, m in cases:
            problem = Problem(n, d, n_kv=n_kv, causal=causal)
            yield exact_optimum(problem, m, products_only=products_only)


def seeded_attacks(schedules: int, seed: int) -> Iterator[Attempt]:
    """So many searched schedules over random graphs, and the known ones on the same graphs."""
    rng = Random(seed)
    for done in range(0, schedules, TRIES_PER_GRAPH):
        problem, m = random_case(rng)
        yield seeded_search(problem, m, min(TRIES_PER_GRAPH, schedules - done), rng.getrandbits(32))
        yield known_schedules(problem, m)


def parallel_attacks(schedules: int, seed: int) -> Iterator[Attempt]:
    """So many searched schedules on 2 to 16 SMs. Half the graphs are one to three square heads,
    side by side under a block mask, where an SM can take a square of scores: the bound's best."""
    rng = Random(seed)
    for done in range(0, schedules, TRIES_PER_GRAPH):
        (problem, m), sms = random_case(rng), rng.randint(2, 16)
        if rng.random() < 0.5:
            d, cuts, heads = rng.choice((1, 1, 2)), rng.randint(2, 3), rng.randint(1, 3)
            n, sms = cuts * rng.randint(2, 5), rng.choice((sms, cuts * cuts))
            table = [[i == j for j in range(heads)] for i in range(heads)]
            problem = Problem(heads * n, d, block_mask=BlockMask(table, n))
            m = rng.randint(3, 4 * n * d)
        tries = min(TRIES_PER_GRAPH, schedules - done)
        yield seeded_search(problem, m, tries, rng.getrandbits(32), sms=sms)


def random_case(rng: Random) -> tuple[Problem, int]:
    """A small graph and its M, with the corners well represented: d = 1, unequal lengths, queries
    that see no key, keys that no query sees, and memories of three elements."""
    d = rng.choice((1, 1, 1, 2, 2, 3, 4, 6))
    n = rng.randint(1, 24 // (1 + d // 2))
    n_kv = rng.choice((n, rng.randint(1, 24 // (1 + d // 2))))
    mask = rng.choice(("none", "none", "none", "causal", "window", "blocks"))
    size = rng.randint(1, 4)
    table = [[rng.random() < 0.6 for _ in range(ceil_div(n_kv, size))] for _ in range(0, n, size)]
    table[-1][-1] = True
    problem = Problem(
        n,
        d,
        n_kv=n_kv,
        causal=mask == "causal",
        window=rng.randint(1, n_kv) if mask == "window" else None,
        block_mask=BlockMask(table, size) if mask == "blocks" else None,
    )
    return problem, 2 + int((3 * n * d) ** rng.random())
