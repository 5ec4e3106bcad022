"""Where a work tile stands in its domain, and so which part of each tensor its moves carry."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from iosim.core.checks import MAX_SIZE
from iosim.core.launch import Launch, Move, Tensor, WorkTile
from iosim.core.masks import ceil_div, tile_range


class Place(NamedTuple):
    heads: range
    kv_head: int
    queries: range
    keys: range
    columns: slice  # the work tile's slice of a head dimension
    part: int | None  # its KV split, in a launch that has them
    tile_k: int
    most_parts: int | None = None  # of a split-KV result, if sequences differ in their splits

    def tile(self, tensor: Tensor, sliced: bool = False) -> tuple[range, range, range, range]:
        """The tile of an array of (parts, heads, rows, columns)."""
        parts = range(tensor.parts)[: self.most_parts]
        if self.part is not None and tensor.parts > 1:
            parts = range(self.part, self.part + 1)
        if tensor.per_keys:
            parts = range(
                self.keys.start // tensor.per_keys, ceil_div(self.keys.stop, tensor.per_keys)
            )
        if tensor.columns == "pages":
            first = self.keys.start // (tensor.page_size or 1)
            return (
                parts,
                range(1),
                range(first, first + tensor.pages_per_tile(self.tile_k)),
                range(1),
            )
        columns = self.keys if tensor.columns == "key" else range(tensor.width)
        if sliced and tensor.columns == "d":
            columns = columns[self.columns]
        if tensor.rows == "query":
            return parts, self.heads, self.queries, columns
        heads = self.heads if tensor.repeated else range(self.kv_head, self.kv_head + 1)
        return parts, heads, self.keys, columns

    def shapes(self, moves: Iterable[Move], working: Iterable[Tensor]) -> dict[str, list[int]]:
        """The tiles, by name, that these moves and working arrays need in fast memory."""
        tiles = [(move.tensor, move.sliced) for move in moves] + [(t, False) for t in working]
        return {t.name: [len(axis) for axis in self.tile(t, sliced)] for t, sliced in tiles}


def elements(shapes: dict[str, list[int]]) -> dict[str, int]:
    return {name: prod(shape) for name, shape in shapes.items()}


def is_row_pass(launch: Launch) -> bool:
    """Whether work tiles keep to their own rows, as in a softmax: any size moves the same bytes."""
    return all(move.tensor.rows == launch.outer for move in launch.main_loop)


def work_tile_place(launch: Launch, work: WorkTile) -> Place:
    """Outside its iterations, a work tile spans the whole inner axis."""
    queries, keys = range(work.mask.n), range(work.mask.n_kv)
    if launch.outer == "query":
        queries = tile_range(work.tile, launch.tile_q, work.mask.n)
    else:
        keys = tile_range(work.tile, launch.tile_k, work.mask.n_kv)
    width = launch.slice_width or MAX_SIZE
    return Place(
        range(work.head, work.head + launch.heads_per_split),
        work.head // launch.domain.group,
        queries,
        keys,
        slice(work.column_slice * width, (work.column_slice + 1) * width),
        work.split if launch.splits > 1 else None,
        launch.tile_k,
        launch.split_keys and len(range(0, work.mask.n_kv, launch.split_keys)),
    )


def iteration_places(launch: Launch, place: Place, tiles: Iterable[int]) -> list[Place]:
    """The iterations that visit these inner tiles. Under a key tile, the heads take turns."""
    if launch.outer == "query":
        return [place._replace(keys=tile_range(j, launch.tile_k, len(place.keys))) for j in tiles]
    queries = [tile_range(i, launch.tile_q, len(place.queries)) for i in tiles]
    return [
        place._replace(heads=range(head, head + 1), queries=rows)
        for head in place.heads
        for rows in queries
    ]


def stores_results(launch: Launch, work: WorkTile) -> bool:
    """The blocks of a cluster each store some rows. Here the last stores for them all."""
    return not launch.joined or work.split == launch.splits - 1


def sent_elements(launch: Launch, work: WorkTile, place: Place) -> int:
    """Of a joined split's results: those in the rows that other blocks own."""
    if not launch.joined:
        return 0
    rows = range(len(place.heads) * len(place.queries))
    others = len(rows) - len(rows[work.split :: launch.splits])
    return others * sum(tensor.width for tensor in launch.joined)
