"""Every view of the report's explorer, worked out beforehand. The page only looks them up."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import Any

from iosim.algorithms import credited, lookup, members
from iosim.bound.formula import lower_bound, sm_capacity_elements
from iosim.core.launch import Tiles
from iosim.core.problem import Problem
from iosim.core.progress import Progress, collector_paused
from iosim.errors import InputError
from iosim.gpu.cards import card_notes, why_unable
from iosim.hardware.datasheet import Gpu, load_gpu
from iosim.prediction.cost import Cost
from iosim.prediction.default import OURS
from iosim.prediction.predict import predict
from iosim.prediction.search import nearly_best
from iosim.sim.counter import held_elements
from iosim.studies import answer
from iosim.studies.charts.curves import Curves
from iosim.studies.compare import Comparison, Side

Json = dict[str, Any]

LENGTHS = tuple(2**power for power in range(8, 17))
WIDTHS = (32, 64, 128, 256)
HEADS = (1, 32)
TILES = (16, 32, 64, 128, 256)  # queries
MOST_KEYS = 64  # in such a tile, which is also no wider than it is tall
SMALL_NAIVE = Tiles(32, 32)  # for an M that has no room for naive's usual tiles
MEMORIES = tuple(2**power for power in range(12, 23))
CARDS = ("a100-80gb", "rtx4090", "h100")  # and the report's own. Each takes two seconds more
WINDOW = 1024
# Flows are drawn in three parts: these two, and all other tensors.
_PARTS = {"S": 0, "P": 0, "K": 1, "V": 1}


@collector_paused()
def explore(curves: Curves, spell: Callable[[str], str], progress: Progress) -> Json:
    """Plain calls, and among them the report's own as nearly as may be. `views` and `minimums` are
    keyed by their settings, joined by spaces. `spell` rewrites the arguments that a text names."""
    own, window = curves.problem, curves.problem.window or WINDOW
    masks: dict[str, Json] = {"none": {}, "causal": {"causal": True}, "window": {"window": window}}
    dtype = own.dtype if own.element_bytes == 2 else "fp16"
    start: Json = {
        "n": own.n if own.n == own.n_kv else 4096,
        "d": own.d if own.d <= WIDTHS[-1] else 128,
        "heads": own.heads,
        "mask": "window" if own.window else "causal" if own.causal else "none",
    }
    axes: Json = {
        "n": sorted({*LENGTHS, start["n"]}),
        "d": sorted({*WIDTHS, start["d"]}),
        "heads": sorted({HEADS[own.heads == 1], own.heads}),
        "mask": list(masks),
    }

    def call(n: int, d: int, heads: int, mask: str) -> Problem:
        return Problem(n, d, batch=own.batch, heads=heads, dtype=dtype, **masks[mask])

    cards = {gpu.name: gpu for gpu in (*map(load_gpu, CARDS), curves.gpu)}
    names = {f"card{place}" if " " in name else name: name for place, name in enumerate(cards)}
    one_sm = {key: sm_capacity_elements(call(**start), cards[name]) for key, name in names.items()}
    memories = sorted({*MEMORIES, *one_sm.values()})
    views, minimums, figures = {}, {}, _Figures()
    settings = list(product(*axes.values()))
    for done, setting in enumerate(settings, 1):
        problem, key = call(*setting), " ".join(map(str, setting))
        minimums[key] = [lower_bound(problem, m).elements * problem.element_bytes for m in memories]
        for card, name in names.items():
            views[f"{key} {card}"] = figures.view(problem, cards[name])
        progress(done, len(settings))
    is_own = call(**start).normal() == own.normal() and not (
        curves.asked or any(curves.tiles or ())
    )
    own_card = next(key for key, name in names.items() if name == curves.gpu.name)
    below, above = ([m for m in MEMORIES if (m > one_sm[own_card]) == side] for side in (0, 1))
    return {
        "axes": axes | {"gpu": list(names), "tile": ["best", *TILES], "m": [*below, "sm", *above]},
        "start": start | {"gpu": own_card, "tile": "best", "m": "sm"},
        "is_own": is_own,
        "fixed": f"batch of {own.batch:,}, " * (own.batch > 1) + f"{dtype}, forward",
        "window": window,
        "cards": {key: _card(cards[name], dtype, one_sm[key]) for key, name in names.items()},
        "memories": memories,
        "minimums": minimums,
        "views": views,
        "texts": list(map(spell, figures.texts)),
    }


def _card(gpu: Gpu, dtype: str, sm_elements: int) -> Json:
    sizes = {name: getattr(gpu, name) for name in ("name", "sms", "l2_bytes", "hbm_bytes")}
    return sizes | {
        "gb_per_s": gpu.hbm_gb_per_s,
        "tflops": gpu.peak_tflops(dtype),
        "m": sm_elements,
    }


class _Figures:
    """To keep the page small a side is a list, and a text is its place in `texts`."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self.held: dict[tuple[object, ...], int] = {}  # the same for every card, mask and head

    def text(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def view(self, problem: Problem, gpu: Gpu) -> list[Any]:
        """Naive's plans and tiled attention's, the planner's own first. M chooses among them.
        One that cannot run is its reason."""
        naive = [_able(problem, gpu, "naive", tiles) for tiles in (None, SMALL_NAIVE)]
        tiled = [_able(problem, gpu, None, tiles) for tiles in (None, *_slider_tiles(problem, gpu))]
        return [[self.side(one, []) for one in naive], [self.side(one, naive) for one in tiled]]

    def side(self, cost: Cost | str, naives: list[Cost | str]) -> list[Any] | int:
        """In the order of `unpack` in explorer.js. It has a sentence for each plan of naive's."""
        if isinstance(cost, str):
            return self.text(cost)
        schedule, side = cost.schedule, Side(cost, None)
        whys = [
            answer.why(Comparison(schedule.problem, schedule.gpu, Side(naive, None), side, ()))
            if isinstance(naive, Cost)
            else ""
            for naive in naives
        ]
        l2: Counter[int] = Counter()
        hbm: Counter[int] = Counter()
        for tensor in cost.tensors:
            l2[_PARTS.get(tensor.name, 2)] += tensor.l2_read_bytes + tensor.l2_write_bytes
            hbm[_PARTS.get(tensor.name, 2)] += tensor.hbm_read_bytes + tensor.hbm_write_bytes
        tile_q, tile_k, splits = schedule.tiles
        name = "three passes" if schedule.algorithm == "naive" else credited(schedule.algorithm)
        plan = f"{name}, tiles of {tile_q} × {tile_k}"
        plan += " and whole rows" * any(each.compute == "softmax" for each in schedule.launches)
        plan += f", keys split {splits} ways" * (splits > 1)
        plan += " and joined from SM to SM" * any(launch.joined for launch in schedule.launches)
        if (alike := (plan, schedule.problem.n, schedule.problem.d)) not in self.held:
            self.held[alike] = held_elements(schedule.launches)
        notes = " ".join(card_notes(schedule.gpu, [cost]))
        rates = cost.predicted_us, cost.arithmetic_intensity, cost.tflops
        return [
            *map(self.text, (plan, cost.limited_by, cost.evidence, notes)),
            list(map(self.text, whys)),
            *(float(f"{rate:.6g}") for rate in rates),
            side.moved_bytes,
            cost.hbm_bytes,
            *(
                [round(100 * each[part] / (each.total() or 1)) for part in (0, 1)]
                for each in (l2, hbm)
            ),
            side.parallel_sms,
            self.held[alike],
        ]


def _slider_tiles(problem: Problem, gpu: Gpu) -> list[Tiles]:
    """Each height with the most keys that can run, and the splits that the planner would give it.
    Unsplit, a short call would leave SMs idle, and a small M would take the blame."""
    kernels = members(lookup(OURS), problem, gpu, "forward", every=True)
    ranked = [tiles for _, (_, tiles) in nearly_best(kernels, problem, gpu, "forward", math.inf)]

    def widest(tile_q: int) -> Tiles:
        most = min(tile_q, MOST_KEYS)
        able = (tiles for tiles in ranked if tiles.tile_q == tile_q and tiles.tile_k <= most)
        return max(able, key=lambda tiles: tiles.tile_k, default=Tiles(tile_q, most))

    return list(map(widest, TILES))


def _able(problem: Problem, gpu: Gpu, algorithm: str | None, tiles: Tiles | None) -> Cost | str:
    """The cost, or why it cannot run. As in `compare`, naive is the baseline even on a card
    for which iosim has no kernel."""
    try:
        cost = predict(problem, gpu, algorithm, tiles=tiles)
    except InputError as error:
        return str(error)
    if algorithm == "naive" and cost.peak_memory_bytes <= gpu.hbm_bytes:
        return cost
    return why_unable(cost) or cost
