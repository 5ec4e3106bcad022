"""What a launch's tiles cover: a matrix for each sequence and head, and the pairs that count.

Its rows are called queries and its columns keys, as in attention. A plain GEMM has the rows of its
result as queries, and the axis that it sums over as keys.
"""

from __future__ import annotations

from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from iosim.core.masks import Mask

if TYPE_CHECKING:
    from iosim.core.patterns import Scan

USUAL_BLOCK_SIZE = 128


class Domain(NamedTuple):
    """Make one with `Domain.of` or `Domain.dense`, which work out the later fields."""

    # The batch in order, as (mask, number of sequences in a row that have it). Where a mask
    # function tells heads or sequences apart, this is their union: see `head_masks`.
    sequences: tuple[tuple[Mask, int], ...]
    heads: int
    kv_heads: int  # a group of heads shares its keys
    is_varlen: bool  # each sequence is listed alone, and they are packed without padding
    scan: Scan | None  # of its mask function
    block_size: int  # of the squares in which a sparse mask is counted

    batch: int
    group: int
    n: int  # of the longest sequence, like `n_kv`
    n_kv: int
    queries: int  # over all sequences and heads, like the next two
    keys: int
    scores: int
    causal: bool
    window: int | None
    is_sparse: bool  # a block mask or a function hides pairs
    is_irregular: bool  # the mask is other than a band that ends in the last query and the last key

    @classmethod
    def of(
        cls,
        sequences: tuple[tuple[Mask, int], ...],
        heads: int,
        kv_heads: int,
        is_varlen: bool = False,
        scan: Scan | None = None,
        block_size: int = USUAL_BLOCK_SIZE,
    ) -> Domain:
        """The masks differ only in their lengths, and in what a function keeps."""
        batch = n = n_kv = queries = keys = scores = 0
        for mask, count in sequences:
            batch += count
            n, n_kv = n if n > mask.n else mask.n, n_kv if n_kv > mask.n_kv else mask.n_kv
            queries += mask.n * count * heads
            keys += mask.n_kv * count * kv_heads
            scores += mask.n * mask.n_kv * count * heads
        is_sparse = mask.blocks is not None
        given = sequences, heads, kv_heads, is_varlen, scan, block_size
        sizes = batch, heads // kv_heads, n, n_kv, queries, keys, scores
        return cls(*given, *sizes, mask.causal, mask.window, is_sparse, is_sparse or mask.top_left)

    @classmethod
    def dense(cls, n: int, n_kv: int = 1, batch: int = 1, heads: int = 1) -> Domain:
        return cls.of(((Mask(n, n_kv), batch),), heads, heads)

    def head_masks(self, together: int = 1) -> list[tuple[Mask, int]]:
        """The masks of the batch's runs of `together` heads, each with how many runs have it."""
        runs = self.heads // together
        if self.scan is None:
            if len(self.sequences) == 1:
                return [(self.sequences[0][0], self.batch * runs)]
            return [(mask, count * runs) for mask, count in self.sequences]
        sequences, heads = self.scan.spread
        starts = range(0, heads, together)
        times = self.batch // sequences * runs // len(starts)
        each = product(range(sequences), (range(head, head + together) for head in starts))
        return [(self.mask_of(*one), times) for one in each]

    def visible_pairs(self) -> int:
        """Over all heads and sequences."""
        return sum([mask.visible_pairs() * heads for mask, heads in self.head_masks()])

    def mask_of(self, sequence: int, heads: range) -> Mask:
        """What any of these heads of one sequence sees."""
        mask = self.sequences[sequence if self.is_varlen else 0][0]
        if self.scan is None or self.scan.spread == (1, 1):
            return mask
        sequences, different = self.scan.spread
        sequence, heads = min(sequence, sequences - 1), heads if different > 1 else range(1)
        return mask._replace(blocks=self.scan.pattern(range(sequence, sequence + 1), heads))

    @property
    def mask_spread(self) -> tuple[int, int]:
        """How many sequences, and how many heads, have a mask of their own: all of them, or one."""
        return self.scan.spread if self.scan else (len(self.sequences), 1)

    @property
    def heads_share_masks(self) -> bool:
        """Whether `sequences` tell all that there is to tell."""
        return self.mask_spread == (len(self.sequences), 1)
