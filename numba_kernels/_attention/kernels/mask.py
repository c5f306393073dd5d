"""Which keys a query sees: the loop bounds and the mask of every kernel.

A tile's rows are queries and its columns keys, or the reverse with `by_keys`. Either way a row sees a band of
columns, less what the user's mask hides.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.config import PLAN_TILE, Features
from numba_kernels._attention.kernels.features import FeatureArgs
from numba_kernels._attention.kernels.scheduler import WorkTile
from numba_kernels.device import (
    ACCUMULATOR,
    RegisterArray,
    ceil_div,
    convert,
    device_function,
    rolled_range,
    static_range,
    struct,
)


@struct
class BlockRange:
    """The blocks of `width` columns that `count` rows from `row` on have to visit.

    A loop starts at `first()`, steps by `after` and ends at `stop`. Both pass over wholly masked blocks.
    """

    mask: Any
    row: Any
    count: Any
    start: Any
    stop: Any
    width: Any

    def _not_hidden(self, col: Any) -> Any:
        if self.mask.features.planned and col < self.stop:
            return max(col, self.mask.planned(self.row)[col // PLAN_TILE] // 2 * PLAN_TILE)
        if self.mask.features.probes:
            while col < self.stop and not self._keeps_any(col):
                col += self.width
        return col

    def _keeps_any(self, col: Any) -> Any:
        """The whole thread block tries the user's mask on the block at `col`."""
        kept = False
        for index in rolled_range(cuda.threadIdx.x, self.count * self.width, cuda.blockDim.x):
            kept |= self.mask.keeps(self.row + index // self.width, col + index % self.width)
        return cuda.syncthreads_or(np.int32(kept))

    def first(self) -> Any:
        return self._not_hidden(self.start)

    def after(self, col: Any) -> Any:
        return self._not_hidden(col + self.width)

    def split(self, index: Any, num_splits: Any) -> "BlockRange":
        """For split-KV: one of `num_splits` ranges of about the same length."""
        length = ceil_div(self.stop - self.start, self.width * num_splits) * self.width
        start = self.start + index * length
        return BlockRange(self.mask, self.row, self.count, start, min(start + length, self.stop), self.width)


@struct
class Mask:
    """The causal mask, the window and the user's mask together, for one head of one sequence."""

    features: Features
    args: FeatureArgs
    batch: Any
    head: Any
    queries: Any
    keys: Any
    packing: Any  # with `packed`: rows to a head, and heads
    split: Any  # with `packed`: which range of the keys is meant

    def shift(self) -> Any:
        """Query i is level with key i + shift."""
        return 0 if self.features.top_left else self.keys - self.queries

    def place(self, row: Any, col: Any) -> tuple[Any, Any, Any]:
        """The head, query and key of an element; past the edges, of the nearest one."""
        head = self.head
        query, key = (col, row) if self.features.by_keys else (row, col)
        if self.features.packed:
            head, query = head + min(row // self.packing[0], self.packing[1] - 1), row % self.packing[0]
        return head, min(query, self.queries - 1), min(key, self.keys - 1)

    def _rows(self) -> Any:
        return self.keys if self.features.by_keys else self.queries

    def _start(self, row: Any) -> Any:
        """The first column that the row sees."""
        if not self.features.has_low:
            return 0
        if self.features.by_keys:
            return max(row - self.shift(), self.args.right) - self.args.right
        return max(row + self.shift(), self.args.left) - self.args.left

    def _stop(self, row: Any) -> Any:
        """One past the last column that the row sees; 0 or less if it sees none."""
        cols = self.queries if self.features.by_keys else self.keys
        if not self.features.has_high:
            return cols
        if self.features.by_keys:
            return min(row - self.shift() + 1, cols - self.args.left) + self.args.left
        return min(row + self.shift() + 1, cols - self.args.right) + self.args.right

    def _ends(self, row: Any, count: Any) -> tuple[Any, Any]:
        """The lowest and the highest position among `count` rows."""
        if self.features.packed:
            return row * 0, self.packing[0] - 1
        return row, row + count - 1

    def planned(self, row: Any) -> Any:
        """The row's line of the mask's plan."""
        return self.args.table.member(self.batch, self.head).pointer(row // PLAN_TILE, 0)

    def keeps(self, row: Any, col: Any) -> Any:
        """Whether the user's mask keeps this score."""
        head, query, key = self.place(row, col)
        return self.features.mask(self.batch, head, query, key, *self.args.mask_args)

    def sink(self, row: Any) -> Any:
        """The score of the row's sink. Padding has none, and under split-KV only the first split has."""
        if self.features.packed:
            has_sink = self.split == 0 and row % self.packing[0] < self.queries
        else:
            has_sink = row < self.queries
        sink = convert(self.args.sinks.pointer(self.place(row, 0)[0], 0)[0], self.features.dtype)
        return sink if has_sink else -math.inf

    def block_range(self, row: Any, count: Any, width: Any) -> BlockRange:
        """The blocks of `width` columns in which the `count` rows from `row` on see anything."""
        lowest, highest = self._ends(row, count)
        start, stop = self._start(lowest), self._stop(min(highest, self._rows() - 1))
        stop = stop if lowest < self._rows() and start < stop else 0
        return BlockRange(self, row, count, start // width * width, stop, width)

    def apply(self, scores: RegisterArray, row: Any, col: Any) -> None:
        """Set to -inf the hidden ones among a warp's scores, whose corner is at (row, col)."""
        features, width = self.features, 8 * scores.shape[1]
        lowest, highest = self._ends(row, 16 * scores.shape[0])
        down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
        ragged = features.hides_extra_rows and highest >= self._rows()
        crosses_band_edge = col < self._start(highest) or col + width > self._stop(lowest)
        if ragged or crosses_band_edge:
            self._apply_band(scores, row + down, col + across)
        if features.mask is not None and self._is_partly_masked(row, col):
            for i in static_range(scores.shape[0]):
                for j in static_range(scores.shape[1]):
                    for n in static_range(4):
                        keeps = self.keeps(row + down + 16 * i + n // 2 * 8, col + across + 8 * j + n % 2)
                        scores[i, j, n] = scores[i, j, n] if keeps else -math.inf

    def _is_partly_masked(self, row: Any, col: Any) -> Any:
        if self.features.planned:
            return self.planned(row)[col // PLAN_TILE] % 2 == 1
        return True

    def _apply_band(self, scores: RegisterArray, row: Any, col: Any) -> None:
        for i in static_range(scores.shape[0]):
            for half in static_range(2):
                position = row + 16 * i + 8 * half
                position = position % self.packing[0] if self.features.packed else position
                start, stop = self._start(position) - col, self._stop(position) - col
                stop = 0 if self.features.hides_extra_rows and position >= self._rows() else stop
                for j in static_range(scores.shape[1]):
                    for side in static_range(2):
                        hidden = 8 * j + side >= stop
                        if self.features.has_low:
                            hidden |= 8 * j + side < start
                        scores[i, j, 2 * half + side] = -math.inf if hidden else scores[i, j, 2 * half + side]


@device_function
def mask_of(work: WorkTile, peer: Any = 0) -> Mask:
    """The mask of a tile's head; if several query heads share the tile, of the `peer`-th."""
    params, head = work.params, work.query_head(peer)
    packing = params.queries, params.group
    return Mask(params.features, params.args, work.batch, head, work.queries, work.keys, packing, work.split)
