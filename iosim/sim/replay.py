"""Replays a schedule's transfers through a simulated cache, to check `iosim.perf.l2`.

The resident thread blocks advance one iteration in turn, and one that ends is replaced by the next.
Nothing is fitted, and nothing comes from the closed forms. Importing this loads numba.

Real blocks drift apart, so the replay finds too few misses where blocks share an SM for long.
"""

from typing import NamedTuple

import numpy as np

from iosim.algorithms.schedule import Schedule
from iosim.core.launch import Launch
from iosim.sim.cache import WRITTEN, Cache, access, compiled, dirty_bytes, inlined, new_cache
from iosim.sim.cells import EPILOGUE, KEY, MAIN_LOOP, PAGES, PROLOGUE, LaunchTables, Layout, Table

WAYS = 16  # a set holds this many of the largest cell

# Where each resident block stands: its work tile, the work tile after its last, the head whose turn
# it is (under a key tile), and its iteration.
WORK_TILE, END, TURN, ITERATION = range(4)
WHOLE_AXIS = -1  # in place of a tile


class TensorReplay(NamedTuple):
    accesses: int
    l2_read_bytes: int
    l2_write_bytes: int
    hbm_read_bytes: int
    hbm_write_bytes: int
    left_dirty_bytes: int


def replay(schedule: Schedule, ways: int | None = WAYS, level: int = -1) -> dict[str, TensorReplay]:
    """Each tensor's traffic through one of the card's caches, from cold. That level sees all the
    transfers, and HBM stands for whatever is behind it. With `ways=None` a partition is one set."""
    gpu, layout = schedule.gpu, Layout(schedule)
    _, partitions, _, size_bytes, _ = gpu.caches[level]
    is_private = gpu.caches[level] is not gpu.last_cache
    sets = max(1, size_bytes // (partitions * ways * layout.largest_cell_bytes)) if ways else 1
    shape = size_bytes, partitions, sets, is_private
    # Dies share data only through the next level, so each launch finds theirs empty.
    cache = new_cache(~layout.is_scratch | is_private, len(layout.tensors), *shape)
    for launch in schedule.launches:
        if is_private:
            cache.totals[:, WRITTEN] += dirty_bytes(cache)
            cache = new_cache(cache.in_hbm, len(layout.tensors), *shape)._replace(
                totals=cache.totals
            )
        joined = layout.in_whole_cells(launch)
        tables = layout.tables(joined)
        # The same rows are in flight, in fewer and taller work tiles.
        share = (
            launch.tile_q / joined.tile_q
            if launch.outer == "query"
            else launch.tile_k / joined.tile_k
        )
        resident = max(1, round(launch.block.per_sm(gpu) * gpu.sms * share))
        slots = np.zeros((max(resident, partitions), 4), dtype=np.int64)
        _run(tables, slots, *_queues(launch, tables, partitions if is_private else 1), cache)
    rows = np.column_stack((cache.totals, dirty_bytes(cache))).tolist()
    return {t.name: TensorReplay(*row) for t, row in zip(layout.tensors, rows, strict=True)}


def _queues(launch: Launch, tables: LaunchTables, dies: int) -> tuple[Table, Table]:
    """The blocks, die by die, and for each die its next place and its end in that list."""
    numbers = np.arange(len(tables.block_starts) - 1)
    if launch.heads_by_partition:
        first = tables.work_tiles[tables.block_starts[:-1]]
        numbers = first["sequence"] * launch.domain.kv_heads + first["kv_head"]
    ends = np.cumsum(np.bincount(numbers % dies, minlength=dies))
    return np.argsort(numbers % dies, kind="stable"), np.column_stack(([0, *ends[:-1]], ends))


@compiled
def _run(tables: LaunchTables, slots: Table, blocks: Table, queues: Table, cache: Cache) -> None:
    """Give each resident block one iteration in turn."""
    finished = 0
    while finished < len(blocks):
        for slot in range(min(len(slots), len(blocks) * len(queues))):
            if slots[slot, WORK_TILE] == slots[slot, END]:
                queue = queues[slot % len(queues)]
                if queue[0] == queue[1]:
                    continue
                slots[slot, WORK_TILE] = tables.block_starts[blocks[queue[0]]]
                slots[slot, END] = tables.block_starts[blocks[queue[0]] + 1]
                queue[0] += 1
            _iterate(tables, slots, slot, cache)
            finished += slots[slot, WORK_TILE] == slots[slot, END]


@inlined
def _iterate(tables: LaunchTables, slots: Table, slot: int, cache: Cache) -> None:
    """Make one iteration of a block's work tile, with the prologue or epilogue if that is due."""
    work = tables.work_tiles[slots[slot, WORK_TILE]]
    turn, iteration = slots[slot, TURN], slots[slot, ITERATION]
    takes_turns = tables.outer == KEY
    ends_turn = iteration >= work["length"] - 1
    ends_tile = ends_turn and (not takes_turns or turn == tables.heads_per_tile - 1)
    stores = ends_tile and work["split"] >= tables.storing_split
    partition = slot % cache.partitions  # neighbours sit in different partitions
    for move in tables.moves:
        phase = move["phase"]
        if phase == MAIN_LOOP and work["length"]:
            inner = tables.iterations[work["start"] + iteration]
            heads = 1 if takes_turns else tables.heads_per_tile
            _transfer(tables, move, work, inner, work["head"] + turn, heads, partition, cache)
        elif (phase == PROLOGUE and turn == iteration == 0) or (phase == EPILOGUE and stores):
            heads = tables.heads_per_tile
            _transfer(tables, move, work, WHOLE_AXIS, work["head"], heads, partition, cache)
    slots[slot, ITERATION] = 0 if ends_turn else iteration + 1
    slots[slot, TURN] = 0 if ends_tile else turn + ends_turn
    slots[slot, WORK_TILE] += ends_tile


@inlined
def _transfer(
    tables: LaunchTables,
    move: np.void,
    work: np.void,
    inner: int,
    head: int,
    heads: int,
    partition: int,
    cache: Cache,
) -> None:
    """Access every cell of one move's tile."""
    if not move["of_query_heads"]:
        head, heads = work["kv_head"], 1
    row_tile = work["tile"] if move["rows"] == tables.outer else inner
    column_tile = work["slice"] if move["sliced"] else WHOLE_AXIS
    if move["columns"] == KEY:
        column_tile = work["tile"] if tables.outer == KEY else inner
    rows = tables.axes[work["sequence"], move["rows"]]
    columns = tables.axes[work["sequence"], move["columns"]]
    row_cells = tables.axes[work["sequence"], move["stored"]]["cells"]
    first_cell = tables.first_cells[move["tensor"], work["sequence"]]
    if move["columns"] == PAGES:  # a tile's entries count as one cell, which all heads share
        cell = first_cell + row_tile * rows["cells_per_tile"]
        access(cache, move["kind"], cell, move["element_bytes"], move["tensor"], partition)
        return

    # There is a matrix for each head and part. A split takes only its own part, and a short
    # sequence may not have them all.
    matrix, stride = head * move["parts"], 1
    if tables.is_split and move["parts"] > 1:
        matrix, stride = matrix + work["split"], move["parts"]
    while matrix < (head + heads) * move["parts"]:
        for row in _cells_of(rows, row_tile):
            cell = first_cell + (matrix * move["heads"] * rows["cells"] + row) * row_cells
            for column in _cells_of(columns, column_tile):
                size = _extent(rows, row) * _extent(columns, column) * move["element_bytes"]
                access(cache, move["kind"], cell + column, size, move["tensor"], partition)
        matrix += stride
        if matrix % move["parts"] == work["parts"]:
            matrix += move["parts"] - work["parts"]


@inlined
def _cells_of(axis: np.void, tile: int) -> range:
    start, stop = 0, axis["cells"]
    if tile != WHOLE_AXIS:
        start, stop = tile * axis["cells_per_tile"], min((tile + 1) * axis["cells_per_tile"], stop)
    return range(start, stop)


@inlined
def _extent(axis: np.void, cell: int) -> int:
    """The last cell is ragged."""
    return int(min(axis["cell_length"], axis["length"] - cell * axis["cell_length"]))
