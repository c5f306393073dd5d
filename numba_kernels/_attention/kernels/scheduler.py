"""The tile scheduler: which rows, of which head of which sequence, a block works on."""

from typing import Any

from numba_kernels._attention.config import Features
from numba_kernels._attention.kernels.features import FeatureArgs
from numba_kernels.device import Divisor, struct


@struct
class WorkTile:
    """One block's work: a tile of rows, from `row` on, of one head of one sequence.

    The rows are queries, or keys in the kernels that form dk and dv. If they are keys or packed queries,
    `head` stands for a group of query heads, and `peer` below says which of them is meant.
    `split` numbers a range of the keys under split-KV, and otherwise a slice of the result's columns.
    """

    params: Any
    batch: Any
    head: Any
    row: Any
    split: Any
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    broken: Any  # its lengths or its pages are out of range

    def key_head(self) -> Any:
        return self.params.sharing.divmod(self.head)[0]

    def query_head(self, peer: Any) -> Any:
        features = self.params.features
        if features.by_keys or features.packed:
            return self.head * self.params.group + peer
        return self.head

    def group_size(self) -> Any:
        """How many query heads the tile has to go through, one after the other."""
        return self.params.group if self.params.features.by_keys else 1

    def of_queries(self, matrix: Any, peer: Any = 0) -> Any:
        """This sequence's rows of q, or of anything else that has a row for each query."""
        if self.params.features.packed:
            return matrix.member(self.batch, self.head)
        return matrix.member(self.batch, self.query_head(peer)).run(self.first_query, self.queries)

    def of_keys(self, matrix: Any) -> Any:
        """This sequence's rows of k or v."""
        if self.params.features.paged:
            return matrix.sequence(self.batch, self.key_head(), self.keys)
        return matrix.member(self.batch, self.key_head()).run(self.first_key, self.keys)

    def of_results(self, result: Any) -> Any:
        """The rows that the sequence has to write: in a padded batch, the padding too."""
        features = self.params.features
        if features.packed:  # each split of the keys has results of its own
            return result.member(self.split * self.params.sequences + self.batch, self.head)
        mine = result.member(self.batch, self.head)
        if features.varlen:
            first = self.first_key if features.by_keys else self.first_query
            count = self.keys if features.by_keys else self.queries
            return mine.run(first, count)
        return mine


@struct
class AttentionParams:
    """The argument that all attention kernels take: the options, the lengths and the numbers of tiles."""

    features: Features
    args: FeatureArgs
    queries: Any
    keys: Any
    extents: Any  # with lengths: each sequence's first query, queries, first key, and keys or -1
    sequences: Any
    group: Any  # query heads to one of `heads`
    sharing: Divisor  # how many of `heads` read the same key head
    heads: Divisor  # those that have tiles of their own
    tiles: Divisor  # of a head; with `varlen`, of all its sequences
    num_splits: Divisor

    def work_tile(self, index: Any, rows: Any) -> WorkTile:
        """The work of block `index`, in a grid that has a block for each tile of `rows` rows."""
        index, split = self.num_splits.divmod(index)
        flat_head, tile = self.tiles.divmod(index)
        # Under a causal mask, the longest tiles first: short ones then fill the gaps at the end.
        place = tile if self.features.by_keys else self.tiles.value - 1 - tile
        return self.work_tile_at(flat_head, place, split, rows)

    def work_tile_at(self, flat_head: Any, tile: Any, split: Any, rows: Any) -> WorkTile:
        batch, head = self.heads.divmod(flat_head)
        if not self.features.has_lengths:
            return WorkTile(self, batch, head, tile * rows, split, 0, self.queries, 0, self.keys, False)
        if self.features.varlen:
            batch = self._sequence_of(tile, rows)
            tile -= self._first_tile(batch, rows)
            tile = tile if tile >= 0 else self.tiles.value  # before the first sequence: no rows
        extent = self.extents + 4 * batch
        keys = extent[3]
        return WorkTile(
            self, batch, head, tile * rows, split, extent[0], extent[1], extent[2], max(keys, 0), keys < 0
        )

    def _first_tile(self, sequence: Any, rows: Any) -> Any:
        """Each sequence wastes at most one tile, so this leaves it room without a sum over those before."""
        return self.extents[4 * sequence + (2 if self.features.by_keys else 0)] // rows + sequence

    def _sequence_of(self, tile: Any, rows: Any) -> Any:
        low, high = 0, self.sequences - 1
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self._first_tile(middle, rows) <= tile else (low, middle - 1)
        return low


@struct
class TileScheduler:
    """Deals work to persistent blocks, in pairs of tiles.

    A head's tile t goes with its t-th tile from the end, so that under a causal mask all pairs cost the same.
    """

    count: Any  # of pairs
    per_head: Divisor
    size: Any  # 2, or 1 where there are too few tiles to pair

    def tiles_in(self, params: AttentionParams, pair: Any) -> Any:
        """How many tiles a pair has: the middle one of an odd number stands alone."""
        tile = self.per_head.divmod(params.num_splits.divmod(pair)[0])[1]
        return 1 if 2 * tile + 1 == params.tiles.value else self.size

    def work_tile(self, params: AttentionParams, pair: Any, side: Any, rows: Any) -> WorkTile:
        """The first tile of a pair if `side` is 0, else the second."""
        index, split = params.num_splits.divmod(pair)
        flat_head, tile = self.per_head.divmod(index)
        return params.work_tile_at(flat_head, tile if side else params.tiles.value - 1 - tile, split, rows)
