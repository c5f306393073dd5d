"""Blocked-ELL times dense by `mma.sync`, for any block size."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._spmm.config import BlockSize
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels._spmm.kernels.gather import Gathered
from numba_kernels._spmm.kernels.scheduler import StripScheduler
from numba_kernels.device import (
    Matrix,
    MmaTiling,
    Output,
    SharedTile,
    ceil_div,
    multistage_mainloop,
    register_array,
    struct,
)


@struct
class _AlongBlocks:
    """The pipeline's operands: slices of a block row's values, and the rows of B that they multiply."""

    tiling: MmaTiling
    values: Matrix
    b: Gathered
    steps: Any
    whole_steps: Any

    def fetch(self, a_tile: SharedTile, b_tile: SharedTile, step: Any, whole: bool) -> None:
        tiling = self.tiling
        k, fills_tile = step * tiling.depth, self.b.block.size % tiling.rows == 0
        a_tile.fetch(self.values.window(0, k), tiling.threads, whole and fills_tile)
        self.b.fetch(b_tile, k, tiling.threads, whole)


@cuda.jit
def spmm_mma(
    tiling: MmaTiling,
    block: BlockSize,
    blocks: StoredBlocks,
    scheduler: StripScheduler,
    values: Matrix,
    b: Matrix,
    out: Output,
) -> None:
    """out = alpha * a @ b + beta * out, one `tiling.rows` x `tiling.cols` tile of a block row to a block.

    Side by side, a row's blocks are a dense matrix, which multiplies the rows of B that they name. So a step
    may span several blocks, or end within one. `values` must have no gaps, and zeros past a ragged edge.
    Every warp both copies and multiplies; `multistage_mainloop` has the loop and its one barrier.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    size = block.size
    parts = ceil_div(size, tiling.rows)
    block_row, strip = scheduler.at(cuda.blockIdx.x // parts)
    top, row, col = block_row * size, cuda.blockIdx.x % parts * tiling.rows, strip * tiling.cols
    first = blocks.starts[block_row]
    count = (blocks.starts[block_row + 1] - first) * size
    values = values.window(top, 0).cut(size, count).window(row, 0)
    gathered = Gathered(block, b.window(0, col), blocks.columns + first, count)
    steps = ceil_div(count, tiling.depth)
    is_whole = b.rows % size == 0 and b.cols - col >= tiling.cols
    whole_steps = count // tiling.depth if is_whole else 0
    acc = register_array(tiling.accumulators, tiling.sum_type)
    multistage_mainloop(acc, tiling, shared, _AlongBlocks(tiling, values, gathered, steps, whole_steps))
    tiling.store(out.window(top, 0).cut(size, b.cols).window(row, col), acc)
