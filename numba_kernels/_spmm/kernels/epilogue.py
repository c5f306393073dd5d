"""How the Hopper kernel's tiles leave: a panel at a time, while the next tile is being multiplied."""

from typing import Any

from numba import cuda

from numba_kernels._spmm.config_sm90 import SpmmConfig
from numba_kernels.device import RegisterArray, rolled_range, static_range, struct

_ROW, _COL, _UNSENT = range(3)


@struct
class DeferredEpilogue:
    """Holds a warpgroup's share of the last tile, and stores it during the steps of the next.

    All blocks finish their tiles together, and a burst of stores would hold up the next loads. Only a 16-bit
    result leaves room in the registers to wait; any other is stored at once, as are the sums of a split.
    """

    config: SpmmConfig
    out: Any
    held: RegisterArray  # the accumulators, rounded
    state: RegisterArray  # three zeros at the start

    def take(self, acc: RegisterArray, row: Any, col: Any, split: Any) -> None:
        """Take over a finished tile, in which acc[part] has the 64 rows from `row + 64 * part`."""
        held, state = self.held, self.state
        if self.config.panels == 0:
            top = row + cuda.threadIdx.x // 32 % 4 * 16
            for part in static_range(len(acc)):
                self.out.member(0, split).store_tiles(acc[part].reshape(1, -1, 4), top + 64 * part, col)
            return
        if self.config.spreads_stores:
            for _ in rolled_range(state[_UNSENT]):  # if there were fewer steps than panels
                self._send_next()
        for part in static_range(len(acc)):
            self.out.hold(held[part], acc[part], row + 64 * part, col)
        state[_ROW], state[_COL], state[_UNSENT] = row, col, self.config.panels
        if not self.config.spreads_stores:
            self._send_all()

    def advance(self, step: Any, steps: Any) -> None:
        """Send a panel if one is due. Call this in each of a tile's `steps`."""
        if self.config.spreads_stores:
            is_behind = self.state[_UNSENT] * steps >= (steps - step) * self.config.panels
            if is_behind:
                self._send_next()

    def finish(self) -> None:
        """Call this after the last `take`, with no `advance` since."""
        if self.config.spreads_stores and self.state[_UNSENT]:
            self._send_all()
        self.out.finish()

    def _send_next(self) -> None:
        state = self.state
        self.out.send(self.held, self.config.panels - state[_UNSENT], state[_ROW], state[_COL])
        state[_UNSENT] -= 1

    def _send_all(self) -> None:
        for number in static_range(self.config.panels):
            self.out.send(self.held, number, self.state[_ROW], self.state[_COL])
