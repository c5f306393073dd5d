"""Summing the partial outputs of warps that split k between them."""

from typing import Any

from numba import cuda

from .. import _dtypes, ptx
from .._compiler import RegisterArray, checked, register_array, static, static_range, struct
from ..layout import OutputTileLayout
from ..ptx.threads import expect_below
from ._checks import require_registers

static(OutputTileLayout)


@struct
class OutputTile:
    """FlashAttention's `Smem_tile_o`: every warp calls `write`, then comes a barrier, then `read`."""

    layout: OutputTileLayout
    data: Any  # float32 in shared memory

    def write(self, acc: RegisterArray) -> None:
        """This warp's accumulators acc[j], the 16 x 8 tiles from left to right."""
        _write(self, acc)

    def read(self, total: RegisterArray, read: Any) -> None:
        """The four sums at `layout.read_coord(thread, read)`. Only for threads that `layout.is_active`."""
        _read(self, total, read)


def _check_write(tile: OutputTile, acc: Any) -> None:
    require_registers("acc", acc, (tile.layout.width // 8, 4), _dtypes.float32)


@checked(_check_write)
def _write(tile: OutputTile, acc: RegisterArray) -> None:
    expect_below("the warp", cuda.threadIdx.x // 32, tile.layout.warps)
    for j in static_range(len(acc)):
        for half in static_range(2):
            target = tile.data + tile.layout.write_offset(cuda.threadIdx.x, j, half)
            ptx.store_vector(target, acc[j].reshape(2, 2)[half])


@checked(lambda tile, total, read: require_registers("total", total, (4,), _dtypes.float32))
def _read(tile: OutputTile, total: RegisterArray, read: Any) -> None:
    expect_below("the row that is read", tile.layout.read_coord(cuda.threadIdx.x, read)[0], 16)
    part = register_array(4, _dtypes.float32)
    total.fill(0)
    for warp in static_range(tile.layout.warps):
        ptx.load_vector(part, tile.data + tile.layout.read_offset(cuda.threadIdx.x, read, warp))
        for i in static_range(4):
            total[i] += part[i]
