"""How a block's warps share out a product."""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from numba_kernels.device import static


@static
@dataclass(frozen=True)
class WarpGrid:
    """`down` x `across` of a block's `warps` form `rows` x `cols` of the result each. The others rest."""

    rows: int
    cols: int
    down: int
    across: int
    warps: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a lane's accumulators."""
        return self.rows // 16, self.cols // 8, 4

    def is_active(self) -> Any:
        return self.down * self.across == self.warps or cuda.threadIdx.x < 32 * self.down * self.across

    def corner(self) -> tuple[Any, Any]:
        """Where this warp's part starts."""
        warp = cuda.threadIdx.x // 32
        return warp % self.down * self.rows, warp // self.down % self.across * self.cols
