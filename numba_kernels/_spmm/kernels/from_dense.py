"""From a dense matrix to Blocked-ELL."""

from typing import Any

from numba import cuda

from numba_kernels.device import Matrix, convert


@cuda.jit
def mark_blocks(marks: Matrix, dense: Matrix, size: Any) -> None:
    """Set the mark of each block that holds a non-zero. A thread for each row of each block."""
    row, block_col = cuda.grid(1) // marks.cols, cuda.grid(1) % marks.cols
    if row < dense.rows:
        for col in range(block_col * size, min((block_col + 1) * size, dense.cols)):
            if dense.pointer(row, col)[0] != 0:
                marks.pointer(row // size, block_col)[0] = True
                return


@cuda.jit
def gather_blocks(values: Matrix, dense: Matrix, columns: Matrix, size: Any) -> None:
    """Copy the blocks that `columns` names. A thread for each element of `values`."""
    row, place = cuda.grid(1) // values.cols, cuda.grid(1) % values.cols
    if row < values.rows:
        col = columns.pointer(row // size, place // size)[0] * size + place % size
        inside = col >= 0 and dense.contains(row, col)
        values.pointer(row, place)[0] = dense.pointer(row, col)[0] if inside else convert(0, dense.data.dtype)
