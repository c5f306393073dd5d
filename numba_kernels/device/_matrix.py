"""Matrices in global memory."""

from typing import Any

import numpy as np

from .._compiler import struct


@struct
class Matrix:
    """Lengths are int32 and strides, counted in elements, int64. A length below 1 means empty."""

    data: Any
    rows: Any
    cols: Any
    row_stride: Any
    col_stride: Any

    def pointer(self, row: Any, col: Any) -> Any:
        return self.data + (row * self.row_stride + col * self.col_stride)

    def contains(self, row: Any, col: Any) -> Any:
        return (row < self.rows) & (col < self.cols)

    def window(self, row: Any, col: Any) -> "Matrix":
        """The part from (row, col) on."""
        return Matrix(
            self.pointer(row, col), self.rows - row, self.cols - col, self.row_stride, self.col_stride
        )

    def moved(self, elements: Any) -> "Matrix":
        """Another member of a batch."""
        return Matrix(self.data + elements, self.rows, self.cols, self.row_stride, self.col_stride)

    def transposed(self) -> "Matrix":
        return Matrix(self.data, self.cols, self.rows, self.col_stride, self.row_stride)


def matrix_of(tensor: Any) -> Matrix:
    """On the host: the last two axes of a tensor, as a kernel argument."""
    return Matrix(tensor, *map(np.int32, tensor.shape[-2:]), *map(np.int64, tensor.steps[-2:]))
