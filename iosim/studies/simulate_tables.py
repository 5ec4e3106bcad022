"""A simulation as text."""

from iosim.algorithms import credited
from iosim.core.describe import shape
from iosim.render.terminal import paragraph, percent, size, table
from iosim.studies.dies import ORDERS
from iosim.studies.simulate import CacheReplay, Simulation


def report(result: Simulation) -> list[str]:
    schedule, tiles = result.schedule, result.schedule.tiles
    splits = f", {tiles.splits} KV splits" if tiles.splits > 1 else ""
    sizes = f"{tiles.tile_q} queries x {tiles.tile_k} keys{splits}"
    if schedule.problem.linear:
        sizes = f"{tiles.tile_q} columns x {tiles.tile_k} tokens"
        sizes += splits.replace("KV splits", "segments")
    title = (
        f"{credited(schedule.algorithm)} on {schedule.gpu.name}: {shape(schedule.problem)}. "
        f"Tiles of {sizes}."
    )
    blocks = [paragraph(title), _counts(result), _checks(result)]
    return blocks + _cache(result.cache, schedule.gpu.last_cache.name) if result.cache else blocks


def _counts(result: Simulation) -> str:
    rows: dict[str, tuple[int, ...]] = {
        name: (*counted, *result.closed_form[name]) for name, counted in result.tensors.items()
    }
    rows["total"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    return table(
        ((name, *(f"{count:,}" for count in counts)) for name, counts in rows.items()),
        ("elements", "loaded\n(counted)", "stored\n(counted)")
        + ("loaded\n(closed form)", "stored\n(closed form)"),
    )


def _checks(result: Simulation) -> str:
    agree = "equal" if result.matches_closed_form else "DIFFER FROM"
    lines = [
        f"The counts {agree} the closed forms.",
        f"Fast memory held at most {result.peak_elements:,} of its {result.capacity_elements:,} "
        f"elements ({percent(result.peak_elements / result.capacity_elements)}).",
        "This run only counted: it did no arithmetic, so there is no result to check."
        if result.max_error is None
        else f"Largest difference from the float64 reference: {result.max_error:.2g}.",
    ]
    if result.sent_elements:
        sent = f"{result.sent_elements:,} elements from SM to SM, which are no loads or stores."
        lines.insert(0, f"The splits run as clusters. They join their results by sending {sent}")
    return "\n".join(map(paragraph, lines))


def _cache(cache: CacheReplay, level: str) -> list[str]:
    rows: dict[str, tuple[int, ...]] = dict(cache.cache_tensors)
    rows["total"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    tensors = table(
        ((name, *map(size, counts)) for name, counts in rows.items()),
        ("HBM bytes", "read\n(simulated)", "written\n(simulated)")
        + ("read\n(predicted)", "written\n(predicted)"),
    )
    error = cache.predicted_hbm_bytes / max(1, cache.hbm_bytes) - 1
    summary = (
        f"From a cold {level}, {cache.accesses:,} tile accesses read "
        f"{size(cache.l2_read_bytes)} and wrote {size(cache.l2_write_bytes)}. "
        f"{size(cache.hbm_bytes)} went through HBM, and "
        f"{size(cache.left_dirty_bytes)} of stores were still in {level} at the end. The "
        f"prediction differs by {percent(error, signed=True)}."
    )
    orders = [(ORDERS[name], *map(size, misses)) for name, misses in cache.l2_misses.items()]
    header = (f"Read from {level} by the L2s, if", "simulated", "predicted")
    return [tensors, paragraph(summary), *([table(orders, header)] if orders else [])]
