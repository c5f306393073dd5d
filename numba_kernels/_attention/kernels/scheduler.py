"""The kernels' common argument, and one block's share of it."""

from typing import Any

from numba_kernels._attention.config import Features
from numba_kernels._attention.kernels.features import FeatureArgs
from numba_kernels._attention.kernels.mask import Mask
from numba_kernels._compiler import struct
from numba_kernels.device._matrix import Matrix
from numba_kernels.device._numbers import Divisor


@struct
class WorkTile:
    """A tile of rows, from `row` on, of one head of one sequence. `part` is a slice of columns or of keys.

    `head` counts key heads if the rows are keys or packed queries.
    """

    params: Any
    batch: Any
    head: Any
    row: Any
    part: Any
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    broken: Any  # its lengths or its pages are out of range

    def key_head(self) -> Any:
        features = self.params.features
        return self.head if features.by_keys or features.packed else self.params.group.split(self.head)[0]

    def query_head(self, member: Any) -> Any:
        """One of the query heads that the task stands for."""
        features = self.params.features
        return (
            self.head * self.params.group.value + member if features.by_keys or features.packed else self.head
        )

    def members(self) -> Any:
        """How many query heads the tile has to go through, one after the other."""
        return self.params.group.value if self.params.features.by_keys else 1

    def visibility(self, member: Any) -> Mask:
        params, head = self.params, self.query_head(member)
        packing = params.queries, params.group.value
        return Mask(params.features, params.args, self.batch, head, self.queries, self.keys, packing)

    def of_queries(self, matrix: Matrix, member: Any) -> Matrix:
        """This sequence's rows of q, or of anything else that has a row for each query."""
        if self.params.features.packed:
            return matrix.member(self.batch, self.head)
        rows = matrix.member(self.batch, self.query_head(member)).window(self.first_query, 0)
        return rows.cut(self.queries, matrix.cols)

    def of_keys(self, matrix: Any) -> Any:
        if self.params.features.paged:
            return matrix.sequence(self.batch, self.key_head(), self.keys)
        return (
            matrix.member(self.batch, self.key_head()).window(self.first_key, 0).cut(self.keys, matrix.cols)
        )

    def of_results(self, result: Any) -> Any:
        """The rows that the sequence has to write: in a padded batch, the padding too."""
        features = self.params.features
        mine = result.member(self.batch, self.head)
        if features.varlen:
            first, count = (
                (self.first_key, self.keys) if features.by_keys else (self.first_query, self.queries)
            )
            return mine.window(first, 0).cut(count, 2**30)
        return mine


@struct
class AttentionParams:
    features: Features
    args: FeatureArgs
    queries: Any
    keys: Any
    extents: Any  # with lengths: each sequence's first query, queries, first key, and keys or -1
    sequences: Any
    group: Divisor  # query heads to a key head
    heads: Divisor
    tiles: Divisor  # of a head; with `varlen`, of all its sequences
    num_splits: Divisor

    def work(self, index: Any, rows: Any) -> WorkTile:
        """The `index`-th, for tiles of so many rows."""
        index, part = self.num_splits.split(index)
        flat_head, tile = self.tiles.split(index)
        # Under a causal mask, the longest tiles first: short ones then fill the gaps at the end.
        return self.work_at(
            flat_head, tile if self.features.by_keys else self.tiles.value - 1 - tile, part, rows
        )

    def work_at(self, flat_head: Any, tile: Any, part: Any, rows: Any) -> WorkTile:
        batch, head = self.heads.split(flat_head)
        if not self.features.has_lengths:
            return WorkTile(self, batch, head, tile * rows, part, 0, self.queries, 0, self.keys, False)
        if self.features.varlen:
            batch = self._sequence_of(tile, rows)
            tile -= self._first_tile(batch, rows)
            tile = tile if tile >= 0 else self.tiles.value  # before the first sequence: no rows
        extent = self.extents + 4 * batch
        keys = extent[3]
        return WorkTile(
            self, batch, head, tile * rows, part, extent[0], extent[1], extent[2], max(keys, 0), keys < 0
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
    """The tasks of persistent blocks. A head's tile t goes with its t-th from the end, so that under a causal
    mask all pairs cost the same."""

    count: Any
    per_head: Divisor
    size: Any  # 2, or 1 where there are too few tiles to pair

    def sides(self, params: AttentionParams, pair: Any) -> Any:
        tile = self.per_head.split(params.num_splits.split(pair)[0])[1]
        return 1 if 2 * tile + 1 == params.tiles.value else self.size

    def work(self, params: AttentionParams, pair: Any, side: Any, rows: Any) -> WorkTile:
        index, part = params.num_splits.split(pair)
        flat_head, tile = self.per_head.split(index)
        return params.work_at(flat_head, tile if side else params.tiles.value - 1 - tile, part, rows)
