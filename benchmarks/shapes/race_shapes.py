"""The calls on which iosim's kernels race other people's. All but those in fp8 are in bf16."""

import random
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.files import DATA
from benchmarks.shapes.irregular_shapes import MAX_FLOPS, draw
from benchmarks.shapes.kernel_shapes import on_grid
from iosim.core.measurements import read_rows
from iosim.core.problem import Problem
from iosim.hardware.datasheet import load_gpu

KINDS, OF_EACH = ("prefill", "few queries", "decode", "backward", "training"), 16
WIDTHS = (64, 64, 64, 128, 128, 128, 128, 256, 40, 80, 96, 192)
SERVING = ("paged decode", "mixed batch")


def of_models() -> Iterator[Problem]:
    """Real models' layers, the papers' grid, and a server's batches."""
    layers = read_rows(DATA / "races/race_shapes.csv", gpu=load_gpu("h100")).rows
    yield from (row.problem for row in layers)
    served = read_rows(DATA / "fit/flashinfer_h100.csv").rows
    yield from (row.problem for row in served if row.source.text("work") in SERVING)
    for d in (64, 128, 256):
        for n in (1024, 8192):
            for causal in (False, True):
                yield replace(on_grid(n, d, causal), dtype="fp8", kv_dtype="fp8")


def drawn(rng: random.Random) -> Iterator[Problem]:
    for kind in KINDS * OF_EACH:
        p = draw(rng, "decode" if kind == "few queries" else kind, WIDTHS)
        if kind == "few queries":
            most = min(p.n_kv // 8, int(MAX_FLOPS / (4 * p.batch * p.heads * p.n_kv * p.d)))
            p = replace(p, n=min(most, round(2 ** rng.uniform(2, 9))), causal=True)
        yield replace(p, dtype="bf16", kv_dtype="bf16")
    for _ in range(OF_EACH // 4):
        yield replace(draw(rng, "prefill", (128,)), dtype="fp8", kv_dtype="fp8")
