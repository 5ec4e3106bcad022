"""A kernel launch: what its thread blocks load, compute and store.

A launch walks tiles of its `Domain`. A *work tile* is one tile of the `outer` axis for one
head. A thread block (CTA) runs it, with a main-loop *iteration* for each inner tile that it visits:

    move `prologue`;  for each visited tile: move `main_loop` and compute;  move `epilogue`

The prologue and epilogue run even if the mask leaves no iteration. Moves are clipped to the tensor,
so a ragged tile moves only the rows that exist.

The closed forms, the simulator and the CUDA kernels all read this, and never one another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import gcd, prod
from typing import Literal, NamedTuple

from iosim.core.domain import Domain
from iosim.core.gather import Gather
from iosim.core.masks import Mask, ceil_div
from iosim.hardware.datasheet import Gpu

Axis = Literal["query", "key"]
Pass = Literal["forward", "backward"]
Role = Literal["input", "output", "saved", "scratch"]  # saved: by forward, for backward

BETWEEN_BLOCKS = (
    "between blocks"  # in counts by tensor: all that a cluster's blocks send each other
)

# What a kernel may be compiled with beside its tiles, each a flag, a keyword and a column.
OPTIONS = ("warps", "stages", "registers")


class Tiles(NamedTuple):
    """The configuration that drives both a schedule and its kernel."""

    tile_q: int
    tile_k: int
    splits: int = 1


class Tensor(NamedTuple):
    """An array in slow memory. There is one for each query head if its rows are queries, and one
    for each KV head if they are keys."""

    name: str
    rows: Axis
    columns: Literal["d", "key", "one", "pages"]  # a vector, scores, one number, or a page table
    element_bytes: int
    role: Role
    parts: int = 1  # of a split result: a split moves its own, and any other launch them all
    width: int = 1  # the elements of a row, if its columns are "d"
    broadcast: tuple[str, ...] = ()  # of "batch" and "heads", along which scores share one array
    repeated: bool = False  # its rows are keys, yet each query head has its own
    transposed: bool = False  # a column's elements lie together, and not a row's
    page_size: int | None = None  # its rows lie in pages, or it is the table of those
    changes_scores: bool = False  # a mask or a bias, which an iteration adds to its scores
    in_room_of: str | None = None  # a scratch tensor that is dead when this one is first written
    gather: Gather | None = None  # the domain's keys are slots, which name rows that queries share
    per_keys: int | None = None  # there is one for each so many keys: an iteration has its own

    @property
    def of_query_heads(self) -> bool:
        return self.rows == "query" or self.repeated

    @property
    def row_bytes(self) -> int:
        return self.width * self.element_bytes

    @property
    def is_paged(self) -> bool:
        return bool(self.page_size) and self.columns == "d"

    def elements(self, domain: Domain) -> int:
        """Over all sequences and heads."""
        if self.gather:
            return self.gather.rows() * domain.kv_heads * self.width
        if self.columns == "key":
            sharing = (getattr(domain, axis) for axis in self.broadcast)
            return domain.scores * self.parts // prod(sharing)
        if self.columns == "pages":
            return self._pages(domain)
        if self.per_keys:
            each = (m.n * ceil_div(m.n_kv, self.per_keys) * c for m, c in domain.sequences)
            return sum(each) * domain.heads * self.width
        rows = domain.queries if self.rows == "query" else domain.keys
        return rows * (domain.group if self.repeated else 1) * self.width * self.parts

    def stored_bytes(self, domain: Domain) -> int:
        """A paged cache takes whole pages."""
        if self.page_size and self.is_paged and not self.gather:
            rows = self._pages(domain) * self.page_size * domain.kv_heads
            return rows * self.row_bytes
        return self.elements(domain) * self.element_bytes

    def _pages(self, domain: Domain) -> int:
        page = self.page_size or 1
        return sum(ceil_div(mask.n_kv, page) * count for mask, count in domain.sequences)

    def copy(self, name: str, role: Role = "scratch") -> Tensor:
        """A new array of the same shape, which is not paged."""
        return self._replace(name=name, role=role, page_size=None)

    def pages_per_tile(self, tile_k: int) -> int:
        """The entries of a page table that come with a tile of keys: the most that one needs."""
        page = self.page_size or tile_k
        return ceil_div(tile_k + page - gcd(tile_k, page), page)


class Move(NamedTuple):
    """The transfer of the tile of `tensor` that belongs to the current work tile and iteration."""

    kind: Literal["load", "store", "add"]  # add: an atomic sum made in L2, counted as a store
    tensor: Tensor
    sliced: bool = False  # only the work tile's own slice of the d columns: see Launch.slice_width


class Block(NamedTuple):
    """What one thread block takes from an SM, and how it works."""

    threads: int
    shared_bytes: int = 0
    registers: int = 32  # for each thread, at most
    instruction: Literal["mma", "wgmma"] | None = None  # which tensor-core instruction, if any
    pipeline_stages: int = 1  # iterations whose loads are held or in flight at once
    overlapped: bool = False  # the softmax runs under the GEMMs, by construction
    gathers: bool = False  # its producer copies small pages row by row, in place of TMA
    exact_rows: bool = False  # TMA loads only the columns that exist, and fills in no zeros
    stores_by_tma: bool = False  # its result goes by way of shared memory, and it does not wait
    tf32_passes: int = 0  # if set, an fp32 GEMM is so many on the tensor cores, in TF32
    is_cut_down: bool = False  # its library's own tiles are more than the card can hold

    def per_sm(self, gpu: Gpu) -> int:
        """The fewest blocks that an SM's threads, registers and shared memory each allow."""
        architecture = gpu.architecture
        threads = max(self.threads, architecture.warp_threads)
        fitting = min(
            architecture.blocks_per_sm,
            gpu.max_threads_per_sm // threads,
            gpu.registers_per_sm // (threads * self.registers),
            gpu.shared_bytes_per_sm // max(1, self.shared_bytes + gpu.reserved_shared_bytes),
        )
        return max(1, fitting)

    def instruction_on(self, gpu: Gpu) -> str | None:
        """Its kind on this card. In a launch, wgmma stands for tcgen05 too."""
        is_newer = self.instruction == "wgmma" and gpu.architecture.instruction == "tcgen05"
        return "tcgen05" if is_newer else self.instruction


class IterationWork(NamedTuple):
    """The work of one iteration, for whole tiles: a ragged or masked tile costs as much as any."""

    flops: int = 0
    exponentials: int = 0
    shared_read_bytes: int = 0  # operands on their way to the tensor cores
    shared_write_bytes: int = 0  # beyond the loaded tiles, which are written there once each
    instructions: int = 0  # that all its warps issue, if they are counted


class Observed(NamedTuple):
    """What a compiled kernel and its addresses show. Figures are for one warp's iteration."""

    lengths: tuple[float, ...]  # in iterations, of work tiles in starting order, or of a sample
    cycles: float  # that it takes on an idle SM, beside waiting for wgmma and for global memory
    barriers: float
    round_trips: float  # for tiles in global memory, one after another, that no pipeline hides
    index_trips: float  # the same for a few numbers, which a cache mostly holds
    fences: float  # that wait until all its stores have arrived
    unpipelined_bytes: float  # of the whole block's loads
    spilled_bytes: float  # that the whole block stores


class Launch(NamedTuple):
    """One kernel launch."""

    name: str  # for people
    kernel: str  # kernels/<kernel>.cu
    compute: str  # the arithmetic, by its name in the simulator
    domain: Domain
    dtype: str  # of its GEMMs' operands
    outer: Axis
    tile_q: int
    tile_k: int
    block: Block
    prologue: tuple[Move, ...] = ()
    main_loop: tuple[Move, ...] = ()  # if empty, there is no loop: a work tile keeps to its rows
    epilogue: tuple[Move, ...] = ()
    work: IterationWork = IterationWork()
    pass_: Pass = "forward"
    pair_flops: int = 0  # its useful work, for each pair that the mask keeps
    output_share: float = 0.5  # of an iteration's FLOPs: those that add to the work tile's result
    skips_masked: bool = False  # visits only the tiles that the mask touches
    splits: int = 1  # work tiles that share the iterations of one outer tile
    # If set, a sequence has a split for each so many of its keys, and `splits` is only the most.
    # In the launch that combines them, the same goes for a tensor's `parts`.
    split_keys: int | None = None
    part_groups: int = 1  # in that launch: the groups of a block's threads that share them out
    # If set, no launch combines them. The splits of an outer tile run as one cluster of blocks,
    # which own its rows in turn. Each sends these partial results to the rows' owners, from SM to
    # SM, and makes the epilogue's moves for its own rows alone.
    joined: tuple[Tensor, ...] = ()
    slice_width: int | None = None  # if set, work tiles take this many columns of d each
    # If set, each load of d columns reaches the SM as a whole tile with so many more, of zeros.
    padding_columns: int | None = None
    # GQA: the query heads of one KV head that a work tile serves. If `outer` is "query" they are
    # packed into its rows and share each iteration. If it is "key" they are walked in turn.
    heads_per_tile: int = 1
    # How work tiles reach the SMs: a thread block for each; one for all those of a head, in order;
    # one for a head's i-th tiles from both ends, which evens out a causal mask; or a persistent one
    # on each SM, which takes the next work tile whenever it is free.
    blocks: Literal["per_tile", "per_head", "per_pair", "persistent"] = "per_tile"
    # Blocks go to the partitions of a cache in turn, unless all those of a KV head go to one.
    heads_by_partition: bool = False
    # Work tiles start in this order: group of heads, outer tile, head in the group, split, slice.
    # Heads are counted over the whole batch, in units of `heads_per_tile`. With `split_keys`, the
    # split comes before the head.
    heads_per_group: int = 1
    last_tile_first: bool = False  # under a causal mask, that is the longest work tile first
    loop_reversed: bool = False  # a work tile visits its inner tiles from last to first
    loop_rotated: bool = False  # outer tile t starts t iterations in, and wraps round
    empty_launches: int = 0  # that come first and move next to nothing, as to clear a counter
    strided_operands: int = 0  # without a loop: the addresses worked out for each element stored
    uses_tile_table: bool = False  # blocks first look up their work tile, and any TMA maps
    dependent: bool = False  # programmatic dependent launch: it starts while the last one runs
    leads: bool = False  # the next launch is dependent
    overlaps: bool = False  # it needs nothing of the last one, and takes each SM that that frees
    queries: range | None = None  # in a mixed batch, it serves only sequences with so many
    observed: Observed | None = None  # if it is a user's own, whose domain says nothing

    @property
    def moves(self) -> tuple[Move, ...]:
        return (*self.prologue, *self.main_loop, *self.epilogue)

    def with_each_tensor(self, change: Callable[[Tensor], Tensor]) -> Launch:
        prologue, main_loop, epilogue = (
            tuple(Move(kind, change(tensor), sliced) for kind, tensor, sliced in moves)
            for moves in (self.prologue, self.main_loop, self.epilogue)
        )
        return self._replace(prologue=prologue, main_loop=main_loop, epilogue=epilogue)

    @property
    def gemm_dtype(self) -> str:
        return "tf32" if self.block.tf32_passes and self.dtype == "fp32" else self.dtype

    @property
    def heads_per_split(self) -> int:
        """Splits share out the heads that are walked in turn, and only then cut the loop."""
        return self.run_length(self.splits) if self.outer == "key" else self.heads_per_tile

    def run_length(self, splits: int) -> int:
        """The query heads that one of so many splits loops over, for each inner tile."""
        heads = self.heads_per_tile
        return heads // gcd(heads, splits) if self.outer == "key" else 1

    def slices(self) -> int:
        if not self.slice_width:
            return 1
        return ceil_div(max(m.tensor.width for m in self.moves if m.sliced), self.slice_width)

    def outer_tiles(self, mask: Mask) -> int:
        if self.queries and mask.n not in self.queries:
            return 0
        if self.outer == "query":
            return ceil_div(mask.n, self.tile_q)
        return ceil_div(mask.n_kv, self.tile_k)

    def work_tile_count(self) -> int:
        tiles = sum(
            c * self.outer_tiles(mask) * self.splits_of(mask) for mask, c in self.domain.sequences
        )
        return tiles * (self.domain.heads // self.heads_per_tile) * self.slices()

    def splits_of(self, mask: Mask) -> int:
        is_uneven = self.split_keys and self.main_loop
        return ceil_div(mask.n_kv, self.split_keys or 1) if is_uneven else self.splits

    def parts_of(self, mask: Mask) -> int:
        """A tile's splits, or in a launch that combines them, how many there were."""
        if self.split_keys:
            return ceil_div(mask.n_kv, self.split_keys)
        return self.splits if self.splits > 1 else max(move.tensor.parts for move in self.moves)

    def sms_in_use(self, gpu: Gpu) -> int:
        """The card's SMs, or the launch's thread blocks if they are fewer."""
        if self.blocks == "per_head":
            return min(gpu.sms, self.domain.batch * self.domain.heads // self.heads_per_tile)
        return min(gpu.sms, self.block_count())

    def block_count(self) -> int:
        """Of a launch whose blocks each take a work tile, or a pair."""
        if self.blocks != "per_pair":
            return self.work_tile_count()
        tiles = self.outer_tiles(self.domain.sequences[0][0])
        return self.work_tile_count() // tiles * ceil_div(tiles, 2)

    def visits(self, mask: Mask, tile: int) -> Sequence[int]:
        """The inner tiles that outer tile `tile` visits, over all its splits."""
        if not self.main_loop:
            return ()
        if not self.skips_masked:
            mask = Mask(mask.n, mask.n_kv)
        walk = mask.key_tiles if self.outer == "query" else mask.query_tiles
        return walk(tile, self.tile_q, self.tile_k)

    def tile_order(self) -> list[tuple[int, int]]:
        """One head's outer tiles in starting order, as (index in domain.sequences, tile).
        Sequences with the most keys come first. Within a group, the longest splits do."""
        masks = [mask for mask, _ in self.domain.sequences]

        def length(entry: tuple[int, int]) -> float:
            mask = masks[entry[0]]
            return len(self.visits(mask, entry[1])) / self.splits_of(mask)

        ranked = sorted(range(len(masks)), key=lambda i: (-masks[i].n_kv, -masks[i].n))
        direction, order = -1 if self.last_tile_first else 1, []
        for group in (ranked[part] for part in self.sequence_groups()):
            tiles = [(i, t) for i in group for t in range(self.outer_tiles(masks[i]))[::direction]]
            if len(group) > 1:
                tiles.sort(key=length, reverse=True)
            order += tiles
        return order

    def split_order(self) -> list[tuple[int, int, range]]:
        """The same, with the splits that each head starts in a row."""
        order = self.tile_order()
        if not self.split_keys:
            return [(index, tile, range(self.splits)) for index, tile in order]
        counts = [self.splits_of(mask) for mask, _ in self.domain.sequences]
        return [(i, tile, range(s, s + 1)) for i, tile in order for s in range(counts[i])]

    def sequence_groups(self) -> list[slice]:
        """The varlen sequences that take turns. Each is in the group of its last head."""
        units, count = self.domain.heads // self.heads_per_tile, len(self.domain.sequences)
        firsts = [u // units for u in range(0, count * units, max(units, self.heads_per_group))]
        return list(map(slice, firsts, [*firsts[1:], count]))

    def work_tiles(self) -> Iterator[WorkTile]:
        """Every work tile, in starting order."""
        units = self.domain.heads // self.heads_per_tile
        all_units = units if self.domain.is_varlen else units * self.domain.batch
        order, is_shared = self.split_order(), self.domain.heads_share_masks
        shares = self.heads_per_tile // self.heads_per_split
        for first in range(0, all_units, self.heads_per_group):
            for index, tile, splits in order:
                mask, visits = self.domain.sequences[index][0], None
                for unit in range(first, min(first + self.heads_per_group, all_units)):
                    sequence, head = index + unit // units, unit % units * self.heads_per_tile
                    if visits is None or not is_shared:
                        mask = self.domain.mask_of(
                            sequence, range(head, head + self.heads_per_tile)
                        )
                        visits = self.visits(mask, tile)
                    pieces = self.splits_of(mask) // shares
                    for split in splits:
                        piece, share = divmod(split, shares)
                        own_head = head + share * self.heads_per_split
                        start, stop = (len(visits) * s // pieces for s in (piece, piece + 1))
                        loop = visits[start:stop]
                        loop = loop[::-1] if self.loop_reversed else loop
                        if self.loop_rotated and loop:
                            loop = [*loop[tile % len(loop) :], *loop[: tile % len(loop)]]
                        for column_slice in range(self.slices()):
                            yield WorkTile(
                                sequence, own_head, mask, tile, split, column_slice, loop
                            )


class WorkTile(NamedTuple):
    sequence: int
    head: int  # the first of its query heads
    mask: Mask
    tile: int  # on the outer axis
    split: int
    column_slice: int
    iterations: Sequence[int]  # tiles on the inner axis
