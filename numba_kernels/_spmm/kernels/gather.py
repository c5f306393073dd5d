"""The rows of a dense matrix that one block row names, as one matrix."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._spmm.config import BlockSize
from numba_kernels.device import Matrix, SharedTile, fetch_chunk, static_range, struct


@struct
class Gathered:
    """Row i of `count` is `matrix[columns[i // size] * size + i % size]`, or zeros if there is none."""

    block: BlockSize
    matrix: Matrix
    columns: Any
    count: Any

    def row(self, i: Any, whole: bool) -> Any:
        size = self.block.size
        return self.columns[i // size] * size + i % size if whole or i < self.count else self.matrix.rows

    def window(self, col: Any) -> "Gathered":
        return Gathered(self.block, self.matrix.window(0, col), self.columns, self.count)

    def fetch(self, tile: SharedTile, first: Any, threads: Any, whole: bool) -> None:
        """`SharedTile.fetch`, of the rows from `first` on."""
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
        line, col = thread // lanes, thread % lanes * layout.chunk
        for down in static_range(0, layout.rows, threads // lanes):
            if threads // lanes <= layout.rows or line < layout.rows:
                row = self.row(first + line + down, whole)
                origin = matrix.data + (row * matrix.row_stride + col)
                length = matrix.cols if row < matrix.rows else 0
                for across in static_range(0, layout.cols, lanes * layout.chunk):
                    inside = layout.chunk if whole else min(max(length - col - across, 0), layout.chunk)
                    fetch_chunk(tile.beyond(line, col, down, across), origin + across, inside)
