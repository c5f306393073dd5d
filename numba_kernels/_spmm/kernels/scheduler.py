"""The order in which tiles are formed, which balances rows of uneven fill."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._spmm.config_sm90 import SpmmConfig
from numba_kernels.device import Divisor, rolled_range, static, struct


@struct
class StripScheduler:
    """Numbers the pairs of a row and a strip of B's columns.

    The heavy rows come first, in all strips, so that none is left for the end. The others go down one strip
    after another, so that the strip stays in the L2 cache.
    """

    count: Any
    order: Any
    is_plain: Any  # the order is 0, 1, 2..., which spares a wait for memory
    heavy: Any
    strips: Divisor
    light: Divisor

    def at(self, index: Any) -> tuple[Any, Any]:
        """The row and the strip that have this number."""
        place, strip = self.strips.divmod(index)
        if place >= self.heavy:
            strip, place = self.light.divmod(index - self.heavy * self.strips.value)
            place += self.heavy
        return place if self.is_plain else self.order[place], strip


@struct
class Splits:
    """Split-K: where tiles are too few to fill the GPU, `count` blocks share each one's steps.

    Each stores its sums in its own member of the output, and another kernel adds those up.
    """

    count: Divisor

    def times(self, tiles: Any) -> Any:
        return tiles * self.count.value

    def at(self, index: Any) -> tuple[Any, Any]:
        """The tile and the split that have this number."""
        return self.count.divmod(index)

    def share(self, split: Any, steps: Any) -> tuple[Any, Any]:
        """A split's first step, and one past its last."""
        each, extra = self.count.divmod(steps)
        return split * each + min(split, extra), (split + 1) * each + min(split + 1, extra)


@static
@dataclass(frozen=True)
class Unsplit:
    """In place of `Splits` with a count of 1. A short tile would feel their divisions."""

    def times(self, tiles: Any) -> Any:
        return tiles

    def at(self, index: Any) -> tuple[Any, Any]:
        return index, 0

    def share(self, split: Any, steps: Any) -> tuple[Any, Any]:
        return np.int32(0), steps


@struct
class GroupTile:
    """The corner of a tile of the result, and its `count` steps."""

    row: Any
    col: Any
    cols: Any  # a warpgroup whose half lies past B's edge has nothing to do
    steps: Any
    count: Any
    split: Any


@struct
class GroupScheduler:
    """Deals the Hopper kernel's tiles, each a group of block rows by a strip of B, to persistent blocks."""

    config: SpmmConfig
    scheduler: StripScheduler
    splits: Splits | Unsplit
    steps: Any
    starts: Any
    length: Any  # of those two, which lie one after the other
    cols: Any  # of B

    def mine(self) -> Any:
        cluster = self.config.ring.cluster
        count = self.splits.times(self.scheduler.count)
        return rolled_range(cuda.blockIdx.x // cluster, count, cuda.gridDim.x // cluster)

    def at(self, index: Any) -> GroupTile:
        """The blocks of a cluster take neighbouring strips, and share their loads of A."""
        config, cluster, fields = self.config, self.config.ring.cluster, self.config.grouping.fields
        tile, split = self.splits.at(index)
        group, strip = self.scheduler.at(tile)
        row, col = group * config.grouping.rows, (strip * cluster + cuda.blockIdx.x % cluster) * config.cols
        start = self.starts[group]
        first, last = self.splits.share(split, self.starts[group + 1] - start)
        is_half = not config.b_tiles.layout.by_columns and self.cols - col <= config.cols // 2
        cols = config.cols // 2 if is_half else config.cols
        return GroupTile(row, col, cols, self.steps + np.int64(start + first) * fields, last - first, split)
