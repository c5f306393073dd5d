"""Blocked-ELL times dense by `mma.sync`, for any block size."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config import MmaConfig, Stores
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels._spmm.kernels.gather import Gathered
from numba_kernels._spmm.kernels.scheduler import Splits, StripScheduler, Unsplit
from numba_kernels.device import (
    Matrix,
    MmaTiling,
    Output,
    RegisterArray,
    SharedTile,
    ceil_div,
    device_function,
    fetch_chunk,
    launch_dependents,
    multistage_mainloop,
    register_array,
    rolled_range,
    static_range,
    struct,
    tile_over,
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
        k, fills_tile = (self.first_step + step) * tiling.depth, self.b.gathering.size % tiling.rows == 0
        if tiling.a_k_major:
            a_tile.fetch(self.values.window(0, k), tiling.threads, whole and fills_tile)
        else:
            self._fetch_transposed(a_tile.transposed(), k, whole, fills_tile)
        self.b.fetch(b_tile, k, tiling.threads, whole)

    def _fetch_transposed(self, tile: SharedTile, k: Any, whole: bool, fills_tile: bool) -> None:
        """Each row of B meets the same row of `values`, in its block's slot."""
        layout, values, size = tile.layout, self.values, self.b.gathering.size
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
    config: MmaConfig,
    blocks: StoredBlocks,
    scheduler: StripScheduler,
    splits: Splits | Unsplit,
    values: Matrix,
    b: Matrix,
    out: Output,
) -> None:
    """out = alpha * a @ b + beta * out, one `tiling.rows` x `tiling.cols` tile of a block row to a block.

    Side by side, a row's blocks are a dense matrix, which multiplies the rows of B that they name. So a step
    may span several blocks, or end within one. `values` must have no gaps, and zeros past a ragged edge.
    Unless `tiling.a_k_major`, `a` is the transpose of the stored matrix, whose blocks are gathered too.
    Every warp both copies and multiplies; `multistage_mainloop` has the loop and its one barrier. One more
    follows the copy of the row's columns, and two enclose the results' way through shared memory.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    launch_dependents()
    tiling, stores, gathering, size = config.tiling, config.stores, config.gathering, config.gathering.size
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
    stored = blocks.columns + first
    columns = _staged(tiling, shared, stored, last - first) if config.stages_columns else stored
    gathered = Gathered(gathering, b.window(0, col), columns, count)
    start, stop = splits.share(split, ceil_div(count, tiling.depth))
    is_whole = b.rows % size == 0 and (gathering.in_chunks or b.cols - col >= tiling.cols)
    whole_steps = min(count // tiling.depth, stop) - start if is_whole else 0
    acc = register_array(tiling.accumulators, tiling.sum_type)
    operands = _AlongBlocks(tiling, values, blocks.slots + first, gathered, start, stop - start, whole_steps)
    multistage_mainloop(acc, tiling, shared, operands)
    mine = out.member(0, split).window(top, 0).cut(size, b.cols).window(row, col)
    if stores.vector == 1:
        tiling.store(mine, acc)
    else:
        _store_in_lines(tiling, stores, tile_over(shared, stores.layout), mine, acc)


@device_function
def _staged(tiling: MmaTiling, shared: Any, columns: Any, count: Any) -> Any:
    """A row's columns in shared memory. A load from global memory would wait behind the copies under way."""
    staged = ptx.shared_pointer(shared, np.int32, tiling.shared_bytes)
    for i in rolled_range(cuda.threadIdx.x, count, tiling.threads):
        ptx.cp_async_element(staged + i, columns + i, 4)
    ptx.cp_async_commit()
    ptx.cp_async_wait(0)
    cuda.syncthreads()
    return staged


@device_function
def _store_in_lines(
    tiling: MmaTiling, stores: Stores, tile: SharedTile, out: Output, acc: RegisterArray
) -> None:
    """A row of a 16-bit fragment is half a sector, so the results go through the stages' memory first."""
    (row, col), lane = tiling.warp_origin(), cuda.threadIdx.x % 32
    mine = out.window(row + lane // 4, col + lane % 4 * 2)
    for i in static_range(acc.shape[0]):
        for j in static_range(acc.shape[1]):
            for n in static_range(4):
                acc[i, j, n] = mine.value(16 * i + n // 2 * 8, 8 * j + n % 2, acc[i, j, n])
    cuda.syncthreads()
    tiling.stash(tile, acc)
    cuda.syncthreads()
    lanes, vector = tiling.cols // stores.vector, register_array(stores.vector, tile.layout.dtype)
    line, place = cuda.threadIdx.x // lanes, cuda.threadIdx.x % lanes * stores.vector
    target = out.matrix.window(line, place)
    for down in static_range(0, tiling.rows, tiling.threads // lanes):
        ptx.load_vector(vector, tile.pointer(line + down, place))
        ptx.store_vector_if(target.contains(down, 0), target.pointer(down, 0), vector)
