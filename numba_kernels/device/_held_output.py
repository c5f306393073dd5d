"""A 16-bit output that waits in registers, and leaves while the next tile is being multiplied (sm_90)."""

from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import RegisterArray, static_range, struct
from ..layout import Swizzled
from ._fragments import ACCUMULATOR
from ._output import Output
from ._staged_output import Staging
from ._tma import TmaTensor


@struct
class HeldOutput:
    """Rounded, a tile takes half the registers of its accumulators, which are then free for the next one.

    It leaves in panels of 64 rows, which the warps of a warpgroup share: in a column-major `out`, one
    warp's 16 rows would make lines of only 32 bytes. A whole warpgroup calls these methods.
    """

    out: Output
    target: TmaTensor
    staging: Staging

    def hold(self, held: RegisterArray, acc: RegisterArray, row: Any, col: Any) -> None:
        """Round the accumulators of the 64 rows from (row, col) on into `held`."""
        down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
        mine = self.out.window(row + cuda.threadIdx.x // 32 % 4 * 16 + down, col + across)
        pairs, sums = held.reshape(-1, 2), acc.reshape(-1, 2)
        for i in static_range(len(pairs)):
            mine.pair(pairs[i], i % 2 * 8, i // 2 * 8, sums[i, 0], sums[i, 1])

    def send(self, held: RegisterArray, number: Any, row: Any, col: Any) -> None:
        """Start to store one panel of `held`, whose parts held[i] lie one below the other."""
        thread, tiles, count = cuda.threadIdx.x, self.staging.tiles, self.staging.count
        group, lane, width = thread // 128, thread % 32, tiles.layout.cols
        panels, tile = held.reshape(-1, width // 16, 8), tiles.at(group * count + number % count)
        if thread % 128 == 0:  # for the last store from this tile
            if len(panels) % count and number == 0:
                ptx.tma_store_wait(0)
            ptx.tma_store_wait(count - 1)
        ptx.bar_sync(1 + group, 128)
        down, across = thread // 32 % 4 * 16 + lane // 8 % 2 * 8, lane // 16 * 8
        down, across = (down, across + lane % 8) if tiles.layout.by_columns else (down + lane % 8, across)
        for i in static_range(len(panels)):
            if i == number:  # a register's index must be a constant
                for j in static_range(width // 16):
                    ptx.stmatrix(tile.beyond(down, across, 0, 16 * j), panels[i, j], tiles.layout.by_columns)
        ptx.fence_proxy_async()
        ptx.bar_sync(1 + group, 128)
        if thread % 128 == 0:
            part, panel = number // (len(panels) // len(held)), number % (len(panels) // len(held))
            self.target.store(tile, row + 64 * part, col + width * panel, self.staging.passing)

    def prefetch(self) -> None:
        """One thread spares the first store the wait for the tensor map."""
        self.target.prefetch()

    def finish(self) -> None:
        if cuda.threadIdx.x % 128 == 0:
            ptx.tma_store_wait(0)


def panel_layout(cols: int, dtype: np.dtype, by_columns: bool) -> Swizzled:
    """One panel of a warpgroup's `cols` columns."""
    widths = (16, 32, 48, 64) if by_columns else (16, 32, 64)
    return Swizzled(64, max(n for n in widths if cols % n == 0), dtype, by_columns=by_columns)
