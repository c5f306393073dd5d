"""Kernels with a thread for each entry that they write."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels.device import Divisor, Matrix, Output, convert, nearest_tf32


@cuda.jit
def read_diagonal(blocks: StoredBlocks, size: Divisor, corner: Any, values: Matrix, out: Output) -> None:
    """out[i, 0] = a[corner[0] + i, corner[1] + i], in which repeated blocks add up."""
    i = np.int32(cuda.grid(1))
    if i >= out.matrix.rows:
        return
    row, total = corner[0] + i, convert(0, out.style.dtype)
    block_row, (block_col, within) = size.divmod(row)[0], size.divmod(corner[1] + i)
    for entry in range(blocks.starts[block_row], blocks.starts[block_row + 1]):
        if blocks.columns[entry] == block_col:
            stored = values.pointer(row, blocks.slots[entry] * size.value + within)[0]
            total += convert(stored, out.style.dtype)
    out.store(i, 0, total)


@cuda.jit
def scale_values(values: Matrix, out: Output) -> None:
    """out = alpha * values"""
    row, col = cuda.grid(1) // values.cols, cuda.grid(1) % values.cols
    if row < values.rows:
        out.store(np.int32(row), np.int32(col), values.pointer(row, col)[0])


@cuda.jit
def round_to_tf32(values: Matrix, out: Matrix) -> None:
    """For a GPU whose tensor cores have no such type."""
    row, col = cuda.grid(1) // values.cols, cuda.grid(1) % values.cols
    if row < values.rows:
        out.pointer(row, col)[0] = nearest_tf32(convert(values.pointer(row, col)[0], np.float32))
