"""The order in which a grid's blocks take the heads' tiles."""

from typing import Any

from numba import cuda

from numba_kernels.device import struct


@struct
class Sections:
    """The heads are served `heads` at a time: first each one's first tile, then each one's second, and so on.

    Under a causal mask, the grid's last blocks then all have short tiles. And a block that has to follow the
    one before it in its head starts late enough not to wait. A section is small enough for the L2 cache.
    """

    heads: Any
    tiles: Any  # of a head

    def place(self, number: Any) -> Any:
        """Which tile the `number`-th block takes, if the tiles are counted head by head."""
        first = number // (self.heads * self.tiles) * self.heads
        heads = min(self.heads, cuda.gridDim.x // self.tiles - first)
        within = number - first * self.tiles
        return (first + within % heads) * self.tiles + within // heads
