"""From a dense matrix to Blocked-ELL."""

from typing import Any

from numba import cuda

from numba_kernels._compiler import convert
from numba_kernels.device._matrix import Matrix
from numba_kernels.ptx import thread_index


@cuda.jit
def mark_blocks(marks: Matrix, dense: Matrix, size: Any) -> None:
    """Set the mark of each block that holds a non-zero. A thread for each row of each block."""
    row, block_col = thread_index() // marks.cols, thread_index() % marks.cols
    if row < dense.rows:
        for col in range(block_col * size, min((block_col + 1) * size, dense.cols)):
            if dense.pointer(row, col)[0] != 0:
                marks.pointer(row // size, block_col)[0] = True
                return


@cuda.jit
def gather_blocks(values: Matrix, dense: Matrix, columns: Matrix, size: Any) -> None:
    """Copy the blocks that `columns` names. A thread for each element of `values`."""
    row, place = thread_index() // values.cols, thread_index() % values.cols
    if row < values.rows:
        col = columns.pointer(row // size, place // size)[0] * size + place % size
        inside = col >= 0 and dense.contains(row, col)
        values.pointer(row, place)[0] = dense.pointer(row, col)[0] if inside else convert(0, dense.data.dtype)
