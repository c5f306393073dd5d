"""The order in which tiles are formed, which balances rows of uneven fill."""

from typing import Any

import numpy as np

from numba_kernels import ptx
from numba_kernels._compiler import struct
from numba_kernels._spmm.config_sm90 import SpmmConfig
from numba_kernels.device._numbers import Divisor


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
        """(row, strip)"""
        place, strip = self.strips.split(index)
        if place >= self.heavy:
            strip, place = self.light.split(index - self.heavy * self.strips.value)
            place += self.heavy
        return place if self.is_plain else self.order[place], strip


@struct
class GroupTile:
    """The corner of a tile of the result, and its `count` steps."""

    row: Any
    col: Any
    steps: Any
    count: Any


@struct
class GroupScheduler:
    config: SpmmConfig
    scheduler: StripScheduler
    steps: Any
    starts: Any
    length: Any  # of those two, which lie one after the other

    def mine(self) -> Any:
        cluster = self.config.ring.cluster
        return range(ptx.block_id() // cluster, self.scheduler.count, ptx.block_count() // cluster)

    def at(self, index: Any) -> GroupTile:
        """The blocks of a cluster take neighbouring strips, and share their loads of A."""
        config, cluster, fields = self.config, self.config.ring.cluster, self.config.grouping.fields
        group, strip = self.scheduler.at(index)
        row, col = group * config.grouping.rows, (strip * cluster + ptx.block_id() % cluster) * config.cols
        start, stop = self.starts[group], self.starts[group + 1]
        return GroupTile(row, col, self.steps + np.int64(start) * fields, stop - start)
