"""Blocked-ELL times dense by `mma.sync`, for any block size."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._spmm.config import BlockSize
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels._spmm.kernels.gather import Gathered
from numba_kernels._spmm.kernels.scheduler import Splits, StripScheduler
from numba_kernels.device import (
    Matrix,
    MmaTiling,
    Output,
    SharedTile,
    ceil_div,
    fetch_chunk,
    multistage_mainloop,
    register_array,
    static_range,
    struct,
)


@struct
class _AlongBlocks:
    """The pipeline's operands: slices of a block row's values, and the rows of B that they multiply."""

    tiling: MmaTiling
    values: Matrix
    slots: Any
    b: Gathered
    first_step: Any
    steps: Any
    whole_steps: Any

    def fetch(self, a_tile: SharedTile, b_tile: SharedTile, step: Any, whole: bool) -> None:
        tiling = self.tiling
        k, fills_tile = (self.first_step + step) * tiling.depth, self.b.block.size % tiling.rows == 0
        if tiling.a_k_major:
            a_tile.fetch(self.values.window(0, k), tiling.threads, whole and fills_tile)
        else:
            self._fetch_transposed(a_tile.transposed(), k, whole, fills_tile)
        self.b.fetch(b_tile, k, tiling.threads, whole)

    def _fetch_transposed(self, tile: SharedTile, k: Any, whole: bool, fills_tile: bool) -> None:
        """Each row of B meets the same row of `values`, in its block's slot."""
        layout, values, size = tile.layout, self.values, self.b.block.size
        lanes = layout.cols // layout.chunk
        line, col = cuda.threadIdx.x // lanes, cuda.threadIdx.x % lanes * layout.chunk
        for down in static_range(0, layout.rows, self.tiling.threads // lanes):
            if self.tiling.threads // lanes <= layout.rows or line < layout.rows:
                place = k + line + down
                row = self.b.row(place, whole)
                is_inside = (whole or row < self.b.matrix.rows) and (fills_tile or col < values.cols)
                left = self.slots[place // size] * size if is_inside else 0
                origin = values.data + (row * values.row_stride + left + col)
                fetch_chunk(tile.pointer(line + down, col), origin, layout.chunk if is_inside else 0)


@cuda.jit
def spmm_mma(
    tiling: MmaTiling,
    block: BlockSize,
    blocks: StoredBlocks,
    scheduler: StripScheduler,
    splits: Splits,
    values: Matrix,
    b: Matrix,
    out: Output,
) -> None:
    """out = alpha * a @ b + beta * out, one `tiling.rows` x `tiling.cols` tile of a block row to a block.

    Side by side, a row's blocks are a dense matrix, which multiplies the rows of B that they name. So a step
    may span several blocks, or end within one. `values` must have no gaps, and zeros past a ragged edge.
    Unless `tiling.a_k_major`, `a` is the transpose of the stored matrix, whose blocks are gathered too.
    Every warp both copies and multiplies; `multistage_mainloop` has the loop and its one barrier.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    size = block.size
    parts = ceil_div(size, tiling.rows)
    tile, split = splits.at(cuda.blockIdx.x)
    block_row, strip = scheduler.at(tile // parts)
    top, row, col = block_row * size, tile % parts * tiling.rows, strip * tiling.cols
    first, last = blocks.span(block_row)
    count = (last - first) * size
    if tiling.a_k_major:
        values = values.window(top, 0).cut(size, count).window(row, 0)
    else:
        values = values.cut(values.rows, size).window(0, row)
    gathered = Gathered(block, b.window(0, col), blocks.columns + first, count)
    start, stop = splits.share(split, ceil_div(count, tiling.depth))
    is_whole = b.rows % size == 0 and b.cols - col >= tiling.cols
    whole_steps = min(count // tiling.depth, stop) - start if is_whole else 0
    acc = register_array(tiling.accumulators, tiling.sum_type)
    operands = _AlongBlocks(tiling, values, blocks.slots + first, gathered, start, stop - start, whole_steps)
    multistage_mainloop(acc, tiling, shared, operands)
    tiling.store(out.member(0, split).window(top, 0).cut(size, b.cols).window(row, col), acc)
