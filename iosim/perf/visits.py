"""How much of a domain a tiling visits under a mask, without walking the tiles."""

from collections.abc import Sequence
from functools import lru_cache, partial
from random import Random

from iosim.core.blocks import Blocks, block_mask_of, merged, tiles_over
from iosim.core.checks import MAX_SIZE
from iosim.core.domain import Domain
from iosim.core.launch import Axis
from iosim.core.masks import Mask, ceil_div, pairs_up_to, tile_range
from iosim.perf import block_visits
from iosim.perf.block_visits import floor_sum
from iosim.perf.fitted import WAVES

# Sums over the visited tiles: their number, heights (query rows), widths (key rows) and areas
# (scores). A ragged tile counts only the rows that exist.
Visits = tuple[int, int, int, int]

_SAMPLED_TILES = 128


def dense_visits(n: int, n_kv: int, tile_q: int, tile_k: int, sequences: int) -> Visits:
    """Every query tile meets every key tile."""
    rows, columns = -(-n // tile_q) * sequences, -(-n_kv // tile_k)
    return rows * columns, n * sequences * columns, n_kv * rows, n * sequences * n_kv


def masked_visits(mask: Mask, tile_q: int, tile_k: int) -> Visits:
    """The tiles that the mask touches. They are the same whichever axis is the outer one."""
    if mask.blocks is None and not mask.causal:
        return dense_visits(mask.n, mask.n_kv, tile_q, tile_k, 1)
    if mask.blocks is None:
        return _band_visits(mask, tile_q, tile_k)
    key = mask, tile_q, tile_k
    return mask.blocks.remembered(key, lambda: _block_visits(*key))


@lru_cache(maxsize=4096)
def _band_visits(mask: Mask, tile_q: int, tile_k: int) -> Visits:
    n, n_kv, _, window, _, top_left = mask
    if top_left:  # the last query need not see the last key
        return _block_visits(mask, tile_q, tile_k)
    rows, columns, shift = -(-n // tile_q), -(-n_kv // tile_k), n_kv - n
    # Row i sees keys below (i + 1) * tile_q + shift, and from i * tile_q + shift - window + 1.
    first = max(0, (rows - 1) * tile_q + shift - window + 1) // tile_k if window else 0
    in_last_column = rows - max(0, (columns - 1) * tile_k - shift) // tile_q
    tiles = columns - first + floor_sum(rows - 1, tile_q, tile_q + shift + tile_k - 1, tile_k)
    tiles -= floor_sum(rows - 1, tile_q, shift - window + 1, tile_k) if window else 0
    return _trimmed(mask, tile_q, tile_k, tiles, columns - first, in_last_column, True)


def _block_visits(mask: Mask, tile_q: int, tile_k: int) -> Visits:
    blocks, tiles = _blocks(mask, tile_k), (tile_q, tile_k)
    row, column = (mask.n - 1) // tile_q, (mask.n_kv - 1) // tile_k
    in_last_row = in_last_column = in_corner = 0
    if mask.n % tile_q:
        (in_last_row,) = block_visits.in_rows(mask, blocks, [row], *tiles)
    if mask.n_kv % tile_k:
        (in_last_column,) = block_visits.in_columns(mask, blocks, [column], *tiles)
    if in_last_row and in_last_column:
        keys = mask.keys_of(queries := tile_range(row, tile_q, mask.n))
        corner = range(column, ceil_div(keys.stop, tile_k))
        in_corner = len(blocks.kept_tiles(blocks.rows, queries, corner, tile_k))
    count = block_visits.visited(mask, blocks, *tiles)
    return _trimmed(mask, *tiles, count, in_last_row, in_last_column, in_corner)


def _blocks(mask: Mask, tile_k: int) -> Blocks:
    return mask.blocks.for_tiles(tile_k) if mask.blocks else block_mask_of([1], 1, 4 * MAX_SIZE)


def _trimmed(
    mask: Mask, tile_q: int, tile_k: int, tiles: int, last_row: int, last_column: int, corner: int
) -> Visits:
    """Whole tiles, less what those in the last row and the last column overhang."""
    overhang_q, overhang_k = -mask.n % tile_q, -mask.n_kv % tile_k
    query_rows = tiles * tile_q - last_row * overhang_q
    key_rows = tiles * tile_k - last_column * overhang_k
    last_column_height = last_column * tile_q - corner * overhang_q
    return tiles, query_rows, key_rows, query_rows * tile_k - last_column_height * overhang_k


def loop_lengths(
    mask: Mask, outer: Axis, tiles: Sequence[int], tile_q: int, tile_k: int
) -> list[int]:
    """How many inner tiles each of these outer ones visits."""
    count = block_visits.in_rows if outer == "query" else block_visits.in_columns
    return count(mask, _blocks(mask, tile_k), tiles, tile_q, tile_k)


def longest_loop(mask: Mask, outer: Axis, tile_q: int, tile_k: int) -> int:
    """The most inner tiles that an outer one visits, or nearly."""
    blocks, key = _blocks(mask, tile_k), (mask, outer, tile_q, tile_k)

    def find() -> int:
        tiles = block_visits.likely_longest(mask, blocks, outer, tile_q, tile_k)
        return max(loop_lengths(mask, outer, [0, *tiles], tile_q, tile_k))

    return blocks.remembered(key, find) if mask.blocks else find()


def sampled_loops(
    mask: Mask, outer: Axis, tile_q: int, tile_k: int
) -> list[tuple[int, int, float]]:
    """For a sample of the outer tiles: its iterations, those of the tile before it, and the share
    of the inner axis that lies between its first and last."""
    blocks, by_query = _blocks(mask, tile_k), outer == "query"
    size, length, across = (
        (tile_q, mask.n, blocks.height) if by_query else (tile_k, mask.n_kv, blocks.size)
    )
    inner = blocks.columns if by_query else len(blocks.rows)
    lines, count = blocks.rows if by_query else blocks.transposed_rows, ceil_div(length, size)
    tiles = sorted(Random(0).sample(range(count), min(count, _SAMPLED_TILES)))
    own, before = (
        loop_lengths(mask, outer, [abs(tile - back) % count for tile in tiles], tile_q, tile_k)
        for back in (0, 1)
    )
    kept = (merged(lines, tiles_over(tile_range(tile, size, length), across)) for tile in tiles)
    reach = [(line.bit_length() - (line & -line).bit_length() + 1) / inner for line in kept]
    return list(zip(own, before, reach, strict=True))


def block_counts(domain: Domain) -> tuple[int, int]:
    """The squares of `block_size` that the mask keeps wholly, and in part. As in FlexAttention,
    one that overhangs the scores is never whole."""
    size, full, touched = domain.block_size, 0, 0
    for mask, heads in domain.head_masks():
        full += _full_blocks(mask, size) * heads
        touched += masked_visits(mask, size, size)[0] * heads
    return full, touched - full


def _full_blocks(mask: Mask, size: int) -> int:
    """Square (i, j) lies inside the band for low <= j - i < high."""
    rows, columns = mask.n // size, mask.n_kv // size
    full, low, high = rows * columns, None, None
    if mask.causal:
        high = mask.shift + 1
        full = pairs_up_to(range(rows), range(columns), high // size - 1)
    if mask.window:
        low = min(mask.shift + 1, mask.shift + 2 * size - mask.window - 1)
        full -= pairs_up_to(range(rows), range(columns), low // size - 1)
    if mask.blocks and full:
        blocks = mask.blocks.for_tiles(size)
        full -= block_visits.with_holes(blocks, rows, columns, (size, size), (low, high))
    return full


def cut_share(domain: Domain, tile_q: int, tile_k: int, heads: int) -> float:
    """Of the tiles that runs of `heads` visit under a mask function, those that hide a pair."""
    visited = whole = 0
    for mask, count in domain.head_masks(heads):
        assert mask.blocks is not None
        key = mask, tile_q, tile_k
        visited += masked_visits(*key)[0] * count
        whole += mask.blocks.remembered(("whole", *key), partial(_whole_tiles, *key)) * count
    return 1 - whole / visited if visited else 0.0


def _whole_tiles(mask: Mask, tile_q: int, tile_k: int) -> int:
    rows, columns = ceil_div(mask.n, tile_q), mask.n_kv // tile_k
    holes = block_visits.with_holes(_blocks(mask, tile_k), rows, columns, (tile_q, tile_k))
    return rows * columns - holes


def seen_keys(domain: Domain) -> int:
    """The rows of K that any query sees, over all KV heads and sequences."""
    return sum([mask.seen_keys() * heads for mask, heads in domain.head_masks(domain.group)])


def sliding_share(domain: Domain) -> float:
    """From 0, for a window that hides next to nothing, to 1, for one that most queries slide."""
    if not domain.window:
        return 0.0
    hidden = max(0, domain.n_kv - domain.window) / min(domain.n, domain.n_kv)
    return float(min(1.0, hidden / WAVES.uneven_share))
