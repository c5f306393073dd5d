"""The tile scheduler: which rows, of which head of which sequence, a block works on."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config import Features, TileQueue
from numba_kernels._attention.kernels.features import FeatureArgs
from numba_kernels.device import (
    Divisor,
    launch_dependents,
    make_array,
    register_array,
    rolled_range,
    struct,
    wait_for_prerequisites,
)

TURNS = 2**31 - 1  # a block leaves its loop when the scheduler has no tile left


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
        mine = matrix.member(self.batch, self.query_head(peer))
        return mine.run(self.first_query, self.queries) if self.params.features.has_lengths else mine

    def of_keys(self, matrix: Any) -> Any:
        """This sequence's rows of k or v."""
        if self.params.features.paged:
            return matrix.sequence(self.batch, self.key_head(), self.keys)
        mine = matrix.member(self.batch, self.key_head())
        return mine.run(self.first_key, self.keys) if self.params.features.has_lengths else mine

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
        if self.features.varlen:
            batch = self._sequence_of(tile, rows)
            tile -= self._first_tile(batch, rows)
            tile = tile if tile >= 0 else self.tiles.value  # before the first sequence: no rows
        return self.tile_of(batch, head, tile * rows, split)

    def tile_of(self, batch: Any, head: Any, row: Any, split: Any) -> WorkTile:
        if not self.features.has_lengths:
            return WorkTile(self, batch, head, row, split, 0, self.queries, 0, self.keys, False)
        extent = self.extents + 4 * batch
        keys = extent[3]
        return WorkTile(
            self, batch, head, row, split, extent[0], extent[1], extent[2], max(keys, 0), keys < 0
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
    """Deals tiles to persistent blocks. In each turn one thread announces a tile, which the warps receive.

    Tiles of equal cost are dealt round. Otherwise a block draws its next ticket from a counter when it needs
    one. Packed sequences go longest first, in the order that `order_sequences` has left after the counter.
    """

    queue: TileQueue
    count: Any  # of tiles; with `varlen`, a bound
    section: Any  # about how many tiles have their heads served together
    draws: Any
    table: Any  # the counter; then pairs of the tiles before a sequence, and its number

    def start(self) -> None:
        """Every thread calls this before the roles part, and before it touches global memory."""
        self.queue.ring.start()
        self.queue.requests.start()
        wait_for_prerequisites()
        launch_dependents()

    def deal(self, params: AttentionParams) -> None:
        """The whole job of one warp."""
        ring = self.queue.ring
        for turn in rolled_range(TURNS if cuda.threadIdx.x % 32 == 0 else 0):
            ticket = ptx.fetch_add(self.table, 1) if self.draws else cuda.blockIdx.x + turn * cuda.gridDim.x
            place = make_array(*self._place(params, ticket))
            ring.reserve(turn)
            ptx.store_vector(self.queue.slots.at(ring.stage(turn)).data, place)
            ring.commit(turn)
            if place[1] < 0:
                break
            if self.draws:
                self.queue.requests.wait(turn)

    def ask(self, turn: Any) -> None:
        """The loader is nearly through a turn. A ticket drawn earlier might have found an idler block."""
        if self.draws and cuda.threadIdx.x % 32 == 0:
            self.queue.requests.commit(turn)

    def receive(self, params: AttentionParams, turn: Any) -> WorkTile:
        """After the last tile comes one whose head is negative."""
        ring, place = self.queue.ring, register_array(4, np.int32)
        ring.wait(turn)
        ptx.load_vector(place, self.queue.slots.at(ring.stage(turn)).data)
        ring.release(turn)
        cuda.syncwarp()
        return params.tile_of(place[0], place[1], place[2], place[3])

    def _place(self, params: AttentionParams, ticket: Any) -> tuple[Any, Any, Any, Any]:
        """The ticket's sequence, head, first row and split."""
        index, split = params.num_splits.divmod(ticket)
        heads, tiles, exists = params.heads.value, params.tiles.value, ticket < self.count
        if params.features.varlen:
            order, low, high = self.table + 1, 0, params.sequences
            while low < high:
                middle = (low + high + 1) // 2
                low, high = (middle, high) if order[2 * middle] * heads <= index else (low, middle - 1)
            exists, mine = low < params.sequences, order + 2 * min(low, params.sequences - 1)
            batch, tiles = mine[1], max(mine[2] - mine[0], 1)
            head, rank = self._in_sections(params, index - mine[0] * heads, heads, tiles)
        else:
            flat_head, rank = self._in_sections(params, index, params.sequences * heads, tiles)
            batch, head = params.heads.divmod(flat_head)
        row = (rank if params.features.by_keys else tiles - 1 - rank) * self.queue.rows
        return np.int32(batch if exists else 0), np.int32(head if exists else -1), np.int32(row), split

    def _in_sections(self, params: AttentionParams, index: Any, heads: Any, tiles: Any) -> tuple[Any, Any]:
        """A tile's head, and its rank by cost in that.

        The last few heads are a section: each one's longest tile, then the next, so that short tiles fill the
        gaps at the end. In one pass a head's tiles wait for each other, so there all heads go in sections.
        """
        if not params.features.varlen and self.section == 0:  # spares the first tile some slow divisions
            return params.tiles.divmod(index)
        size, head = self.section // tiles + 1, index // tiles
        stop = heads - (heads - 1 - min(head, heads - 1)) // size * size
        first = max(stop - size, 0)
        if stop < heads and not params.features.one_pass:
            first, stop = head, head + 1
        index -= first * tiles
        return first + index % (stop - first), index // (stop - first)
