"""The rows of a dense matrix that one block row names, as one matrix."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config import Gathering
from numba_kernels.device import Matrix, SharedTile, fetch_chunk, register_array, static_range, struct


@struct
class Gathered:
    """Row i of `count` is `matrix[columns[i // size] * size + i % size]`, or zeros if there is none."""

    gathering: Gathering
    matrix: Matrix
    columns: Any
    count: Any

    def row(self, i: Any, whole: bool) -> Any:
        size = self.gathering.size
        return self.columns[i // size] * size + i % size if whole or i < self.count else self.matrix.rows

    def window(self, col: Any) -> "Gathered":
        return Gathered(self.gathering, self.matrix.window(0, col), self.columns, self.count)

    def fetch(self, tile: SharedTile, first: Any, threads: Any, whole: bool) -> None:
        """`SharedTile.fetch`, of the rows from `first` on.

        With `in_chunks`, even a `whole` tile may reach past the last column.
        """
        layout, matrix, thread = tile.layout, self.matrix, cuda.threadIdx.x
        if layout.by_columns:
            # All of a thread's chunks hold the same rows, of one block: it sees a plain matrix, shifted.
            mine = thread % (layout.rows // layout.chunk) * layout.chunk
            # The stride is stated, since that of a single row may be anything.
            packed = Matrix(
                matrix.data, matrix.rows, matrix.cols, np.int64(1), matrix.col_stride, matrix.batch_strides
            )
            tile.fetch(packed.window(self.row(first + mine, whole) - mine, 0), threads, whole)
            return
        lanes = min(layout.cols // layout.chunk, 8)  # to a row: few, so that each looks few rows up
        line, col, step = thread // lanes, thread % lanes * layout.chunk, threads // lanes
        if step > layout.rows and line >= layout.rows:
            return
        # The rows are looked up first, since no load from shared memory may move ahead of a copy into it.
        rows = register_array(layout.rows, np.int32)  # only those in use take a register
        for down in static_range(0, layout.rows, step):
            rows[down] = self.row(first + line + down, whole)
        for down in static_range(0, layout.rows, step):
            origin = matrix.data + col + np.int64(np.uint32(rows[down])) * matrix.row_stride
            for across in static_range(0, layout.cols, lanes * layout.chunk):
                if self.gathering.in_chunks:
                    is_inside = (whole or rows[down] < matrix.rows) & (col + across < matrix.cols)
                    inside = layout.chunk if is_inside else 0
                else:
                    length = matrix.cols if rows[down] < matrix.rows else 0
                    inside = layout.chunk if whole else min(max(length - col - across, 0), layout.chunk)
                target = tile.beyond(line, col, down, across)
                if self.gathering.through_l1:
                    ptx.cp_async_through_l1(target, origin + across, inside * layout.dtype.itemsize)
                else:
                    fetch_chunk(target, origin + across, inside)
