"""The fewest transfers with which any classical schedule computes attention.

A transfer is one element loaded into a fast memory of M elements, or stored from it. For W
products P[i,j] * V[j,k], every schedule makes at least

    max(compulsory, max over s of  s * X(W // s) - (s - 1) * M)

transfers, where X(w) = min(4 * sqrt(d * w), 3 * w^(2/3)) is the fewest elements that a stretch of
w products can touch. P processors that share the products evenly each make as many as the second
term says for W // P. docs/bound.md has the proof. All arithmetic here is on whole numbers.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import isqrt
from typing import TYPE_CHECKING, Any, Literal

from iosim.core.masks import ceil_div
from iosim.core.problem import Problem
from iosim.errors import checked_whole

if TYPE_CHECKING:
    from iosim.hardware.datasheet import Gpu

Regime = Literal["small-memory", "large-memory", "compulsory", "per-sm-inputs"]

MIN_CAPACITY_ELEMENTS = 3  # two factors and the sum that their product goes into
MAX_CAPACITY_ELEMENTS = 2**40
MAX_SMS = 2**20
REGISTER_BYTES = 4


@dataclass(frozen=True)
class Bound:
    """No schedule moves fewer than `elements` through a fast memory of `capacity_elements`.

    `regime` names the term that is active: n²d/√M ("small-memory"), n²d²/M ("large-memory": the
    lesser of the two from M = 4d²), or one that does not fall with M. That is "compulsory" (every
    input that matters and every output, once), or with several `sms` "per-sm-inputs" (what each
    one's share of the products touches, once).
    """

    elements: int
    compulsory_elements: int
    capacity_elements: int
    regime: Regime
    sms: int = 1


def lower_bound(problem: Problem, m: int, sms: int = 1) -> Bound:
    """The proven minimum of transfers for `problem`, with a fast memory of `m` elements. With
    several `sms`, each has that memory and an even share of the products.

    Sequences and KV heads share no data, so their bounds add up. The query heads of one KV head
    count as one head with that many more rows. A backward pass is bounded by its product
    dV = Pᵀ·dO alone, which is valid but far from tight.
    """
    problem.require_exact("The lower bound")
    capacity, sms = checked_capacity(m), checked_whole("sms", sms, 1, MAX_SMS)
    passes, depth = _widths_moved(problem), proof_depth(problem)
    alone, compulsory = [0] * len(passes), 0
    for mask, count in problem.domain.head_masks(problem.group):
        queries, keys = mask.seeing_queries(), mask.seen_keys()  # no others need be moved
        products = mask.visible_pairs() * problem.group * problem.d_v
        by_segments = segment_bound(products, depth, capacity)
        for index, (query_width, key_width) in enumerate(passes):
            once = query_width * queries * problem.group + key_width * keys
            once += mask.visible_pairs() * problem.group * problem.bias
            compulsory += count * once
            alone[index] += count * max(once, by_segments)
    share = all_products(problem) // sms if sms > 1 else 0
    by_shares = sms * segment_bound(share, depth, capacity)
    elements = sum(max(one_pass, by_shares) for one_pass in alone)
    regime: Regime = "large-memory" if capacity >= 4 * depth**2 else "small-memory"
    if elements == compulsory:
        regime = "compulsory"
    elif elements > sum(alone) and by_shares == sms * fewest_touched(share, depth):
        regime = "per-sm-inputs"
    return Bound(elements, compulsory, capacity, regime, sms)


def all_products(problem: Problem) -> int:
    """W, over every head and sequence."""
    return problem.domain.visible_pairs() * problem.d_v


def proof_depth(problem: Problem) -> int:
    """The d of X(w). Where one load brings both a key and its value, the proof gives half."""
    return problem.d // 2 if problem.latent else problem.d


def sm_capacity_elements(problem: Problem, gpu: Gpu) -> int:
    """M for one SM: its shared memory and registers, filled with the problem's narrowest format."""
    sm_bytes = gpu.shared_bytes_per_sm + REGISTER_BYTES * gpu.registers_per_sm
    return sm_bytes // problem.kv_element_bytes


def minimum_bytes(problem: Problem, gpu: Gpu, sms: int = 1) -> int:
    """The fewest bytes that enter and leave the SMs, if so many share the products evenly.

    The figure for one holds for any number and any shares, as long as they exchange data through
    L2 alone. It is no bound on HBM traffic, for which L2 is part of the fast memory.
    """
    bound = lower_bound(problem, sm_capacity_elements(problem, gpu), sms)
    return bound.elements * problem.kv_element_bytes


def checked_capacity(m: Any) -> int:
    why = f"A multiply-add needs room for {MIN_CAPACITY_ELEMENTS} or more elements."
    return checked_whole("m", m, MIN_CAPACITY_ELEMENTS, MAX_CAPACITY_ELEMENTS, why)


def fewest_touched(products: int, d: int) -> int:
    """X(w), rounded up: the fewest elements that this many products can touch."""
    return min(_ceil_root(16 * d * products, 2), _ceil_root(27 * products**2, 3))


def segment_bound(products: int, d: int, capacity: int) -> int:
    return best_cut(products, d, capacity)[0]


def best_cut(products: int, d: int, capacity: int) -> tuple[int, int]:
    """The largest s * X(W // s) - (s - 1) * M over all s, and that s.

    Rounding makes that jagged, but it stays under a concave curve. So start at the curve's peak,
    and walk to both sides until the curve has sunk to the best value so far. Of all the s that
    share one value of X, only the largest is worth a look.
    """
    if products == 0:
        return 0, 1

    def value(s: int) -> int:
        return s * fewest_touched(products // s, d) - (s - 1) * capacity

    def curve(s: int) -> int:
        smooth = min(_ceil_root(16 * d * products * s, 2), _ceil_root(27 * products**2 * s, 3))
        return smooth + s - (s - 1) * capacity

    def most_segments(touched: int) -> int:
        """The largest s whose segments each touch at least this many elements."""
        fewer = touched - 1
        return products // (max(fewer**2 // (16 * d), isqrt(fewer**3 // 27)) + 1)

    peaks = (
        4 * d * products // capacity**2,  # of the square root's branch
        isqrt(products**2 // capacity**3),  # of the other branch
        729 * products // (4096 * d**3),  # where the two meet
    )
    start = max((min(max(s, 1), products) for s in peaks), key=value)
    best, s = (value(start), start), start
    while s <= products and curve(s) > best[0]:
        s = most_segments(fewest_touched(products // s, d))
        best, s = max(best, (value(s), s)), s + 1
    s = start
    while (s := most_segments(fewest_touched(products // s, d) + 1)) and curve(s) > best[0]:
        best = max(best, (value(s), s))
    return best


def _widths_moved(problem: Problem) -> list[tuple[int, int]]:
    """For each pass, the elements for each query, and for each key, that it cannot do without."""
    d, d_v, kv_width = problem.d, problem.d_v, problem.kv_width
    forward = d + d_v, kv_width  # Q O and K V
    backward = 2 * d + d_v, 2 * kv_width  # Q dO dQ and K V dK dV
    passes = {"forward": [forward], "backward": [backward], "both": [forward, backward]}
    return passes[problem.pass_]


def _ceil_root(value: int, degree: int) -> int:
    """The least whole number whose `degree`th power is `value` or more, by Newton's method."""
    if value <= 1:
        return value
    below = value - 1
    root = 1 << ceil_div(below.bit_length(), degree)
    while (better := ((degree - 1) * root + below // root ** (degree - 1)) // degree) < root:
        root = better
    return int(root) + 1
