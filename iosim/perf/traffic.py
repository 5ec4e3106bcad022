"""What a launch moves between the SMs and L2, and what it computes, in closed form.

These counts are exact: the tile simulator must reproduce them. They are not HBM traffic, most of
which L2 absorbs. `iosim.perf.l2` predicts that.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from iosim.core.checks import MAX_SIZE
from iosim.core.launch import Launch, Move, Tensor
from iosim.core.masks import Mask, ceil_div
from iosim.perf.visits import Visits, dense_visits, masked_visits


class TensorTraffic(NamedTuple):
    """The transfers of one tensor. An atomic add counts as a store."""

    tensor: Tensor
    loaded_elements: int
    stored_elements: int

    @property
    def loaded_bytes(self) -> int:
        return self.loaded_elements * self.tensor.element_bytes

    @property
    def stored_bytes(self) -> int:
        return self.stored_elements * self.tensor.element_bytes


class LaunchTraffic(NamedTuple):
    """The totals of one kernel launch."""

    launch: Launch
    work_tiles: int
    iterations: int
    loaded_bytes: int  # from L2 into the SMs
    stored_bytes: int  # from the SMs into L2, atomic adds included
    moves: list[tuple[Move, int]]  # the elements that each of the launch's moves carries

    @property
    def looped(self) -> list[tuple[Move, int]]:
        """The `moves` of the main loop."""
        first = len(self.launch.prologue)
        return self.moves[first : first + len(self.launch.main_loop)]

    @property
    def sent(self) -> list[tuple[Move, int]]:
        """What a cluster's blocks send each other: each row gets a part from all but its owner."""
        launch = self.launch
        if not launch.joined:
            return []
        result, elements = self.moves[-len(launch.epilogue)]
        parts = elements // result.tensor.width * (launch.splits - 1)
        return [(Move("store", tensor), parts * tensor.width) for tensor in launch.joined]

    @property
    def executed_flops(self) -> int:
        """GEMMs as they run: on whole tiles, masked pairs and padding included."""
        return self.iterations * self.launch.work.flops

    @property
    def useful_flops(self) -> int:
        return self.launch.pair_flops * self.launch.domain.visible_pairs()

    @property
    def exponentials(self) -> int:
        return self.iterations * self.launch.work.exponentials

    @property
    def sram_bytes(self) -> int:
        """Reads and writes of shared memory. A launch that has none loads into registers."""
        work = self.launch.work
        staged_bytes = self.loaded_bytes if self.launch.block.shared_bytes else 0
        looped_bytes = self.iterations * (work.shared_read_bytes + work.shared_write_bytes)
        return staged_bytes + looped_bytes + moved_bytes(self.sent)


def moved_bytes(moves: Iterable[tuple[Move, int]]) -> int:
    """Of some of a launch's `moves`."""
    return sum([elements * move.tensor.element_bytes for move, elements in moves])


def padding_bytes(counts: LaunchTraffic) -> int:
    """The zeros that TMA sends to the SMs to fill up ragged tiles. Counters see them."""
    launch, padding = counts.launch, 0
    if launch.padding_columns is None:
        return 0
    iterations = range(len(launch.prologue), len(launch.prologue) + len(launch.main_loop))
    query_rows = launch.tile_q * (launch.heads_per_tile if launch.outer == "query" else 1)
    for position, ((kind, tensor, _), elements) in enumerate(counts.moves):
        if kind == "load" and tensor.columns == "d":
            tiles = counts.iterations if position in iterations else counts.work_tiles
            rows = tiles * (query_rows if tensor.rows == "query" else launch.tile_k)
            padding += (
                rows * (tensor.width + launch.padding_columns) - elements
            ) * tensor.element_bytes
    return padding


def launch_traffic(launch: Launch) -> LaunchTraffic:
    """Count one launch. Each move carries (rows summed over its tiles) x columns x heads."""
    masks = launch.domain.head_masks(launch.heads_per_tile)
    if launch.queries:
        masks = [(mask, count) for mask, count in masks if mask.n in launch.queries]
    if not launch.split_keys:
        return _counted(launch, masks, launch.splits)
    alike: dict[int, list[tuple[Mask, int]]] = {}
    for mask, count in masks:
        alike.setdefault(ceil_div(mask.n_kv, launch.split_keys), []).append((mask, count))
    counts = [
        _counted(launch, same, splits if launch.main_loop else 1, splits)
        for splits, same in alike.items()
    ]
    moves = zip(*(one.moves for one in counts), strict=True)
    totals = (sum(figures) for figures in zip(*(one[1:5] for one in counts), strict=True))
    work_tiles, iterations, loaded_bytes, stored_bytes = totals
    summed = [(same[0][0], sum(elements for _, elements in same)) for same in moves]
    return LaunchTraffic(launch, work_tiles, iterations, loaded_bytes, stored_bytes, summed)


def _counted(
    launch: Launch,
    masks: Sequence[tuple[Mask, int]],
    splits: int,
    most_parts: int = MAX_SIZE,
) -> LaunchTraffic:
    """The part of a launch for these masks, each with its number of heads."""
    held, walked = _batch_visits(launch, masks)
    heads, slices = launch.heads_per_tile, launch.slices()
    # Heads packed into a query tile share each iteration. Under a key tile they take turns.
    loop_heads = 1 if launch.outer == "query" else heads
    moves = []
    loaded_bytes = stored_bytes = 0
    for phase, (tiles, query_rows, key_rows, scores), key_heads, repeats in (
        (launch.prologue, held, 1, splits),
        (launch.main_loop, walked, loop_heads, 1),
        (launch.epilogue, held, 1, 1 if launch.joined else splits),
    ):
        for move in phase:
            tensor = move.tensor
            rows = query_rows if tensor.rows == "query" else key_rows
            rows *= heads if tensor.of_query_heads else key_heads
            if tensor.columns == "d":
                elements = rows * (tensor.width if move.sliced else tensor.width * slices)
            elif tensor.columns == "pages":
                elements = tiles * key_heads * tensor.pages_per_tile(launch.tile_k) * slices
            else:
                elements = (scores * heads if tensor.columns == "key" else rows) * slices
            if splits > 1:
                elements *= repeats
            elif tensor.parts > 1:
                elements *= min(tensor.parts, most_parts)
            moves.append((move, elements))
            if move.kind == "load":
                loaded_bytes += elements * tensor.element_bytes
            else:
                stored_bytes += elements * tensor.element_bytes
    work_tiles, iterations = held[0] * splits * slices, walked[0] * loop_heads * slices
    return LaunchTraffic(launch, work_tiles, iterations, loaded_bytes, stored_bytes, moves)


def _batch_visits(launch: Launch, masks: Sequence[tuple[Mask, int]]) -> tuple[Visits, Visits]:
    """What the work tiles hold and what their iterations visit, summed over the batch and heads.
    Heads that share a work tile count as one."""
    if len(masks) == 1:
        return _visits(launch, *masks[0])
    held, walked = zip(*(_visits(launch, *same) for same in masks), strict=True)
    return _total(held), _total(walked)


def _visits(launch: Launch, mask: Mask, count: int) -> tuple[Visits, Visits]:
    """Outside the main loop there is no inner tile, so a move spans the whole inner axis."""
    n, n_kv, tile_q, tile_k = mask.n, mask.n_kv, launch.tile_q, launch.tile_k
    if launch.outer == "query":
        held = dense_visits(n, n_kv, tile_q, n_kv, count)
    else:
        held = dense_visits(n, n_kv, n, tile_k, count)
    if not launch.main_loop:
        return held, (0, 0, 0, 0)
    if launch.skips_masked and (mask.causal or mask.blocks):
        tiles, queries, keys, scores = masked_visits(mask, tile_q, tile_k)
        return held, (tiles * count, queries * count, keys * count, scores * count)
    return held, dense_visits(n, n_kv, tile_q, tile_k, count)


def _total(visits: Iterable[Visits]) -> Visits:
    tiles, queries, keys, scores = map(sum, zip(*visits, strict=True))
    return tiles, queries, keys, scores


def tensor_traffic(launches: Iterable[Launch]) -> dict[str, TensorTraffic]:
    """The transfers of each tensor over these launches, by name and in order of first use."""
    totals: dict[str, TensorTraffic] = {}
    for launch in launches:
        for (kind, tensor, _), elements in launch_traffic(launch).moves:
            _, loaded, stored = totals.get(tensor.name, (tensor, 0, 0))
            if kind == "load":
                totals[tensor.name] = TensorTraffic(tensor, loaded + elements, stored)
            else:
                totals[tensor.name] = TensorTraffic(tensor, loaded, stored + elements)
    return totals


def sent_elements(launches: Iterable[Launch]) -> int:
    """From SM to SM. They pass through no slow memory, so they are no loads or stores."""
    return sum(elements for s in launches if s.joined for _, elements in launch_traffic(s).sent)


def transferred_elements(launches: Iterable[Launch]) -> int:
    """Loads and stores together: the quantity that the lower bound speaks of."""
    return sum(elements for s in launches for _, elements in launch_traffic(s).moves)
