"""Matrices in global memory."""

from typing import Any

from .._compiler import struct


@struct
class Matrix:
    """A matrix in global memory: the first of a batch, which has two axes. A length below 1 means empty.

    Lengths are int32. Strides count elements, and are int64.
    """

    data: Any
    rows: Any
    cols: Any
    row_stride: Any
    col_stride: Any
    batch_strides: Any

    def pointer(self, row: Any, col: Any) -> Any:
        return self.data + (row * self.row_stride + col * self.col_stride)

    def contains(self, row: Any, col: Any) -> Any:
        return (row < self.rows) & (col < self.cols)

    def nearest(self, row: Any, col: Any) -> Any:
        """The element, or past an edge the last one before it: a read that needs no branch."""
        return self.pointer(min(row, self.rows - 1), min(col, self.cols - 1))[0]

    def _part(self, data: Any, rows: Any, cols: Any) -> "Matrix":
        return Matrix(data, rows, cols, self.row_stride, self.col_stride, self.batch_strides)

    def window(self, row: Any, col: Any) -> "Matrix":
        """The part from (row, col) on."""
        return self._part(self.pointer(row, col), self.rows - row, self.cols - col)

    def cut(self, rows: Any, cols: Any) -> "Matrix":
        """The part before (rows, cols)."""
        return self._part(self.data, min(rows, self.rows), min(cols, self.cols))

    def run(self, first: Any, count: Any) -> "Matrix":
        """`count` rows from `first` on, which must all be in the matrix."""
        return self._part(self.pointer(first, 0), count, self.cols)

    def member(self, outer: Any, inner: Any) -> "Matrix":
        """Another matrix of the batch."""
        offset = outer * self.batch_strides[0] + inner * self.batch_strides[1]
        return self._part(self.data + offset, self.rows, self.cols)

    def transposed(self) -> "Matrix":
        return Matrix(self.data, self.cols, self.rows, self.col_stride, self.row_stride, self.batch_strides)
