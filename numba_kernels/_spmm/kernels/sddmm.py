"""x @ y.T at the blocks of a pattern."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._spmm.config import BlockSize
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels._spmm.kernels.gather import Gathered
from numba_kernels.device import (
    ACCUMULATOR,
    Matrix,
    RegisterArray,
    SharedTile,
    ceil_div,
    multistage_mainloop,
    register_array,
    static_range,
    struct,
)


@struct
class _AlongDepth:
    """The pipeline's operands: slices of x's rows, and of the rows of y from `first` on."""

    tiling: Any
    x: Matrix
    y: Gathered
    first: Any
    steps: Any
    whole_steps: Any

    def fetch(self, a_tile: SharedTile, b_tile: SharedTile, step: Any, whole: bool) -> None:
        k, threads = step * self.tiling.depth, self.tiling.threads
        a_tile.fetch(self.x.window(0, k), threads, whole)
        self.y.window(k).fetch(b_tile.transposed(), self.first, threads, whole)


@struct
class _IntoSlots:
    """An `Output` whose columns are those of a row's blocks, side by side."""

    values: Matrix
    y: Gathered
    slots: Any
    first: Any

    def window(self, row: Any, col: Any) -> "_IntoSlots":
        return _IntoSlots(self.values.window(row, 0), self.y, self.slots, self.first + col)

    def store(self, row: Any, col: Any, product: Any) -> None:
        place, size = self.first + col, self.y.block.size
        if row < self.values.rows and self.y.row(place, False) < self.y.matrix.rows:
            self.values.pointer(row, self.slots[place // size] * size + place % size)[0] = product

    def store_tiles(self, acc: RegisterArray, row: Any, col: Any) -> None:
        for j in static_range(acc.shape[1]):
            for element in static_range(4):
                down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, element)
                for i in static_range(acc.shape[0]):
                    self.store(row + 16 * i + down, col + 8 * j + across, acc[i, j, element])


@cuda.jit
def sddmm_tiles(
    tiling: Any, block: BlockSize, blocks: StoredBlocks, strips: Any, x: Matrix, y: Matrix, values: Matrix
) -> None:
    """values = x @ y.T at the stored blocks. Padding is left untouched.

    A block multiplies `tiling.rows` rows of x by `tiling.cols` of the rows of y that their blocks name, on
    tensor cores or not as `tiling` says. `multistage_mainloop` has the loop and its one barrier.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    size = block.size
    parts = ceil_div(size, tiling.rows)
    part, col = cuda.blockIdx.x // strips, cuda.blockIdx.x % strips * tiling.cols
    block_row, row = part // parts, part % parts * tiling.rows
    top, first = block_row * size, blocks.starts[block_row]
    gathered = Gathered(block, y, blocks.columns + first, (blocks.starts[block_row + 1] - first) * size)
    if col >= gathered.count:
        return
    x = x.window(top, 0).cut(size, x.cols).window(row, 0)
    steps = ceil_div(x.cols, tiling.depth)
    is_whole = x.rows >= tiling.rows and y.rows % size == 0 and gathered.count - col >= tiling.cols
    acc = register_array(tiling.accumulators, tiling.sum_type)
    whole_steps = x.cols // tiling.depth if is_whole else 0
    multistage_mainloop(acc, tiling, shared, _AlongDepth(tiling, x, gathered, col, steps, whole_steps))
    mine = values.window(top + row, 0).cut(x.rows, values.cols)
    tiling.store(_IntoSlots(mine, gathered, blocks.slots + first, col), acc)
