"""How much of a gather misses a cache: see `iosim.core.gather` for how the rows are chosen.

Thread blocks start one after another, so queries meet the cache in their order. Blocks that share
a query ask for its rows together, and all but one of them hit.
"""

from collections.abc import Iterator
from math import ceil, log

from iosim.core.gather import Gather
from iosim.core.masks import Mask

_STRETCHES, _GAPS = 4, 16  # the points at which a sequence, and the gaps between draws, are taken


def reloads(
    gather: Gather, row_bytes: float, other_bytes: float, partitions: int
) -> Iterator[tuple[float, float]]:
    """The bytes that are loaded again by a later query, in parts, each with its distance. A row
    has `row_bytes` over all KV heads, and the launch moves `other_bytes` besides."""
    query_bytes = other_bytes / sum(mask.n * count for mask, count in gather.sequences)
    for mask, count in gather.sequences:
        again = gather._replace(sequences=((mask, 1),)).pairs() - gather.chosen(mask)
        for share, gap, rows in _gaps(gather, mask) if again >= 1 else ():
            readers = max(1.0, gap * min(gather.top_k, mask.n_kv) / rows)
            copies = 1 + min(partitions - 1, readers) * (1 - 1 / readers)
            yield again * count * share * row_bytes, rows * row_bytes * copies + gap * query_bytes


def _gaps(gather: Gather, mask: Mask) -> list[tuple[float, float, float]]:
    """Shares of the repeated loads, each with the queries since the row's last load, and the
    different rows that those chose. A row that is kept has a gap of one query, and one that is
    drawn again has missed a whole number of them, at least one."""
    top_k, found = min(gather.top_k, mask.n_kv), []
    for stretch in range(_STRETCHES):
        before = (mask.n - 1) * (stretch + 0.5) / _STRETCHES
        others = max(0.0, mask.n_kv - top_k - (mask.n - 1 - before) * mask.causal)
        drawn = min(gather.new_keys, others)
        found.append((top_k - drawn, 1.0, float(top_k)))
        seen = 1 - gather.passed_over(others, before) if drawn else 0.0
        for point in range(_GAPS if seen else 0):
            share = seen * (point + 0.5) / _GAPS  # of the other keys, drawn since
            missed = ceil(log(1 - share) / log(1 - drawn / others)) if drawn < others else 1
            found.append((drawn * seen / _GAPS, missed + 1, top_k + others * share))
    total = sum(loads for loads, _, _ in found)
    return [(loads / total, gap, rows) for loads, gap, rows in found]
