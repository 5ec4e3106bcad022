"""Performer: exp(q.k) is the mean of f(q) f(k) over Gaussian w, with f(x) = exp(w.x - |x|^2 / 2).

Choromanski and others, "Rethinking Attention with Performers" (2021), whose FAVOR+ draws m
orthogonal w. The keys can then be summed once for each feature, before any query is seen.

Each feature's sum is a softmax over the keys, and each query takes a softmax over the features. So
without a mask the method is two small attentions. We subtract maxima as a softmax does, which
leaves no need for the small constant that the authors' code adds to every feature.
"""

import numpy as np
from numpy.random import Generator

from iosim.algorithms.layout import depth
from iosim.algorithms.tensors import load, tensors
from iosim.core.domain import Domain
from iosim.core.launch import IterationWork
from iosim.core.masks import Mask, ceil_div
from iosim.core.problem import Problem
from iosim.hardware.datasheet import Gpu
from iosim.numerics.approximations.method import Approximation, Settings
from iosim.numerics.approximations.steps import (
    LSE,
    attention,
    by_query,
    in_l2,
    one_by_query,
    resized,
    row_pass,
    timed_as,
)
from iosim.perf.plan import Plan
from iosim.prediction.planner import plan
from iosim.sim.reference import Array

_CHUNK = 128
_UNDERFLOW = 1e-250


def orthogonal_features(count: int, d: int, rng: Generator) -> Array:
    """Rows that are each a standard normal vector, and orthogonal within each block of d."""
    bases, triangles = np.linalg.qr(rng.standard_normal((ceil_div(count, d), d, min(count, d))))
    bases = bases * np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None]  # QR favours a sign
    directions = bases.transpose(0, 2, 1).reshape(-1, d)[:count]
    return np.asarray(directions * np.sqrt(rng.chisquare(d, (count, 1))))


def attend(q: Array, k: Array, v: Array, causal: bool, settings: Settings, rng: Generator) -> Array:
    w = orthogonal_features(settings.features, q.shape[1], rng)
    q, k = (x / q.shape[1] ** 0.25 for x in (q, k))
    v = np.hstack([v, np.ones((len(v), 1))])  # the last column gathers the denominator
    out = np.empty((len(q), v.shape[1]))
    # For each feature: the sum of f(k) v so far, over exp(largest).
    sums, largest = np.zeros((len(w), v.shape[1])), np.full(len(w), -np.inf)

    def of_queries(rows: slice, shift: Array) -> Array:
        logs = q[rows] @ w.T + shift  # a query's own |q|^2 cancels
        return np.asarray(np.exp(logs - logs.max(axis=1, keepdims=True)))

    start, size = 0, _CHUNK
    while start < len(k):
        rows = slice(start, start + size)
        logs = k[rows] @ w.T - (k[rows] ** 2).sum(axis=1, keepdims=True) / 2
        raised = np.maximum(largest, logs.max(axis=0))
        f_k, earlier = np.exp(logs - raised), sums * np.exp(largest - raised)[:, None]
        if causal:
            f_q = of_queries(rows, raised)
            out[rows] = f_q @ earlier + np.tril(f_q @ f_k.T) @ v[rows]
            if size > 1 and out[rows, -1].min() < _UNDERFLOW:  # a later key dwarfs all before it
                size //= 2
                continue
        sums, largest = earlier + f_k.T @ v[rows], raised
        start, size = start + size, _CHUNK
    if not causal:
        for start in range(0, len(q), _CHUNK):
            rows = slice(start, start + _CHUNK)
            out[rows] = of_queries(rows, largest) @ sums
    return out[:, :-1] / out[:, -1:]


def steps(problem: Problem, gpu: Gpu, settings: Settings) -> list[Plan]:
    m, t = settings.features, tensors(problem)
    if problem.causal:
        return _causal_steps(problem, gpu, m)
    over_keys = resized(problem, n=m, heads=problem.kv_heads)
    over_features = resized(problem, n_kv=m)
    return [
        attention("sum the keys for each feature", over_keys, gpu, stores=[LSE], constant=t.q),
        attention("attention over the features", over_features, gpu, constant=t.k),
    ]


def _causal_steps(problem: Problem, gpu: Gpu, m: int) -> list[Plan]:
    """The paper's prefix sum, over chunks and not single keys, so that it runs in parallel."""
    like = plan(resized(problem, n=4096, n_kv=m, batch=gpu.sms), gpu)  # a full card's kernel
    main = like.main_launch
    t, chunk = tensors(problem), min(like.tiles.tile_q, problem.n)
    chunks, d, size = ceil_div(problem.n, chunk), problem.d, t.o.element_bytes

    summing = resized(
        problem, n=m, n_kv=chunk, batch=problem.batch * chunks, heads=problem.kv_heads
    )
    own = by_query("sums", d, size, chunks), one_by_query("LSE", parts=chunks)
    earlier = [tensor._replace(name=f"earlier {tensor.name}") for tensor in own]
    features = Domain.dense(m, batch=problem.batch, heads=problem.kv_heads)
    scan = row_pass("prefix sums", features, own, earlier)

    # A work tile holds a chunk's Q, K and V, and steps along the features and the earlier sums.
    tile_q, tile_k, width = main.tile_q, main.tile_k, depth(problem)
    products = (
        3 * tile_q * tile_k * width  # f(Q), f(K), and f(Q) x the earlier sums
        + tile_q * tile_q * tile_k  # f(Q) f(K)'
        + tile_q * tile_q * width // ceil_div(m, tile_k)  # a step's share of that x V
    )
    reads_bytes = main.work.shared_read_bytes * 2 * products // main.work.flops
    main = main._replace(
        compute="",
        domain=Domain.of(
            ((Mask(chunk, m), problem.batch * chunks),), problem.heads, problem.kv_heads
        ),
        pair_flops=6 * d,
        prologue=load(t.q, *(by_query(name, d, problem.element_bytes) for name in "KV")),
        main_loop=load(
            in_l2("W", d, problem.element_bytes),
            t.v._replace(name="earlier sums", element_bytes=size),
        ),
        work=IterationWork(2 * products, 2 * tile_q * tile_k, reads_bytes, tile_q * tile_k * size),
    )
    return [
        attention("sum each chunk's keys", summing, gpu, stores=[LSE], constant=t.q),
        timed_as("prefix sums over the chunks", "flash2", gpu, scan),
        timed_as("each chunk's output", like.algorithm, gpu, main),
    ]


METHOD = Approximation("performer", ("features",), attend, steps)
