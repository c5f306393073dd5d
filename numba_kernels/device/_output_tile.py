"""Summing the partial outputs of warps that split k between them."""

from typing import Any

from .. import _dtypes, ptx
from .._compiler import static, static_range, struct
from ..layout import OutputTileLayout
from ..ptx import RegisterArray

static(OutputTileLayout)


@struct
class OutputTile:
    """FlashAttention's `Smem_tile_o`: every warp calls `write`, then comes a barrier, then `read`."""

    layout: OutputTileLayout
    data: Any  # float32 in shared memory

    def write(self, acc: RegisterArray) -> None:
        """This warp's accumulators acc[j], the 16 x 8 tiles from left to right."""
        for tile in static_range(len(acc)):
            for half in static_range(2):
                target = self.data + self.layout.write_offset(ptx.thread_id(), tile, half)
                ptx.store_vector(target, acc[tile].reshape(2, 2)[half])

    def read(self, total: RegisterArray, read: Any) -> None:
        """The four sums at `layout.read_coord(thread, read)`. Only for threads that `layout.is_active`."""
        part = ptx.register_array(4, _dtypes.float32)
        total.fill(0)
        for warp in static_range(self.layout.warps):
            ptx.load_vector(part, self.data + self.layout.read_offset(ptx.thread_id(), read, warp))
            for i in static_range(4):
                total[i] += part[i]
