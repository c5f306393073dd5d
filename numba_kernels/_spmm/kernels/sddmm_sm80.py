"""x @ y.T at the blocks of a pattern, for any block size and type."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config import Gathering, Stores
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels._spmm.kernels.gather import Gathered
from numba_kernels.device import (
    Matrix,
    SharedTile,
    ceil_div,
    convert,
    device_function,
    multistage_mainloop,
    register_array,
    rolled_range,
    static_range,
    struct,
    tile_over,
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


@device_function
def _store_into_slots(
    stores: Stores,
    tile: SharedTile,
    values: Matrix,
    y: Gathered,
    slots: Any,
    first: Any,
    rows: Any,
    threads: Any,
) -> None:
    """The tile's columns are those of a row's blocks, side by side. Past y's end and x's `rows` it is 0."""
    size, lanes = y.gathering.size, tile.layout.cols // stores.vector
    col = cuda.threadIdx.x % lanes * stores.vector
    place = first + col
    if place >= y.count:
        return
    inside, left = y.matrix.rows - y.row(place, True), slots[place // size] * size + place % size
    sums, vector = (
        register_array(stores.vector, tile.layout.dtype),
        register_array(stores.vector, values.data.dtype),
    )
    for row in rolled_range(cuda.threadIdx.x // lanes, min(values.rows, tile.layout.rows), threads // lanes):
        if stores.vector == 1:
            is_kept = row < rows and inside > 0
            values.pointer(row, left)[0] = tile.get(row, col) if is_kept else convert(0, sums.dtype)
        else:
            ptx.load_vector(sums, tile.pointer(row, col))
            vector.assign(sums)
            if row >= rows or inside < stores.vector:
                for i in static_range(stores.vector):
                    if row >= rows or i >= inside:
                        vector[i] = convert(0, sums.dtype)
            ptx.store_vector(values.pointer(row, left), vector)


@cuda.jit
def sddmm_tiles(
    tiling: Any,
    stores: Stores,
    gathering: Gathering,
    blocks: StoredBlocks,
    strips: Any,
    x: Matrix,
    y: Matrix,
    values: Matrix,
) -> None:
    """values = x @ y.T at the stored blocks. Padding is left untouched.

    A block multiplies `tiling.rows` rows of x by `tiling.cols` of the rows of y that their blocks name, on
    tensor cores or not as `tiling` says. `multistage_mainloop` has the loop and its one barrier. Between two
    more barriers the sums go to shared memory, from where they leave in stores of up to 16 bytes.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    size = gathering.size
    parts = ceil_div(size, tiling.rows)
    part, col = cuda.blockIdx.x // strips, cuda.blockIdx.x % strips * tiling.cols
    block_row, row = part // parts, part % parts * tiling.rows
    top, first = block_row * size, blocks.starts[block_row]
    gathered = Gathered(gathering, y, blocks.columns + first, (blocks.starts[block_row + 1] - first) * size)
    if col >= gathered.count:
        return
    x = x.window(top, 0).cut(size, x.cols).window(row, 0)
    steps = ceil_div(x.cols, tiling.depth)
    is_whole = x.rows >= tiling.rows and y.rows % size == 0 and gathered.count - col >= tiling.cols
    acc = register_array(tiling.accumulators, tiling.sum_type)
    whole_steps = x.cols // tiling.depth if is_whole else 0
    multistage_mainloop(acc, tiling, shared, _AlongDepth(tiling, x, gathered, col, steps, whole_steps))
    sums = tile_over(shared, stores.layout)
    cuda.syncthreads()
    tiling.stash(sums, acc)
    cuda.syncthreads()
    mine = values.window(top + row, 0).cut(size - row, values.cols)
    _store_into_slots(stores, sums, mine, gathered, blocks.slots + first, col, x.rows, tiling.threads)
