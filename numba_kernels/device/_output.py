"""The end of a product: `out = epilogue(alpha * product + beta * out + bias)`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import RegisterArray, convert, make_array, register_array, static, static_range, struct
from ..ptx.threads import latest_read_counts
from ._fragments import ACCUMULATOR, narrow
from ._matrix import Matrix


@static
@dataclass(frozen=True)
class OutputStyle:
    """The parts of an epilogue that are known at compile time."""

    dtype: np.dtype  # of the arithmetic
    scales: bool  # whether alpha is other than 1
    reads: bool  # with beta 0 the old values, which may be NaN, are never looked at
    pairs: bool  # two neighbours can go out in one store
    has_bias: bool
    bias_by_row: bool  # where the bias does not vary, one load serves many elements
    bias_by_col: bool
    epilogue: Any  # a function of one number, or None
    row_scales: bool = False  # each row of the product has a factor of its own, as has each column
    col_scales: bool = False


@struct
class Scales:
    """The factors of an 8-bit product's rows and columns, each broadcast to the output's shape."""

    of_rows: Matrix
    of_cols: Matrix

    def member(self, outer: Any, inner: Any) -> "Scales":
        return Scales(self.of_rows.member(outer, inner), self.of_cols.member(outer, inner))

    def window(self, row: Any, col: Any) -> "Scales":
        return Scales(self.of_rows.window(row, col), self.of_cols.window(row, col))


@struct
class Output:
    """A matrix to store a product into, through the epilogue that `style` describes."""

    style: OutputStyle
    matrix: Matrix
    bias: Matrix
    alpha: Any
    beta: Any
    factors: Any  # `Scales`, if the style has any

    def _factors_from(self, row: Any, col: Any) -> Any:
        return (
            self.factors.window(row, col) if self.style.row_scales or self.style.col_scales else self.factors
        )

    def _part(self, matrix: Matrix, bias: Matrix, factors: Any) -> "Output":
        return Output(self.style, matrix, bias, self.alpha, self.beta, factors)

    def member(self, outer: Any, inner: Any) -> "Output":
        matrix, bias = self.matrix.member(outer, inner), self.bias.member(outer, inner)
        scaled = self.style.row_scales or self.style.col_scales
        return self._part(matrix, bias, self.factors.member(outer, inner) if scaled else self.factors)

    def window(self, row: Any, col: Any) -> "Output":
        matrix, bias = self.matrix.window(row, col), self.bias.window(row, col)
        return self._part(matrix, bias, self._factors_from(row, col))

    def cut(self, rows: Any, cols: Any) -> "Output":
        return self._part(self.matrix.cut(rows, cols), self.bias, self.factors)

    def run(self, first: Any, count: Any) -> "Output":
        matrix, bias = self.matrix.run(first, count), self.bias.run(first, count)
        return self._part(matrix, bias, self._factors_from(first, 0))

    def value(self, row: Any, col: Any, product: Any) -> Any:
        """What is to be stored there. Past the edges it means nothing, but is safe to ask for."""
        style = self.style
        value = convert(product, style.dtype)
        if style.row_scales:
            value *= self.factors.of_rows.nearest(row, 0)
        if style.col_scales:
            value *= self.factors.of_cols.nearest(0, col)
        if style.scales:
            value *= self.alpha
        if style.reads:
            value += self.beta * convert(self.matrix.nearest(row, col), style.dtype)
            latest_read_counts(self.matrix.contains(row, col))
        if style.has_bias:
            bias = self.bias.nearest(row if style.bias_by_row else 0, col if style.bias_by_col else 0)
            value += convert(bias, style.dtype)
        if style.epilogue is None:
            return value
        return style.epilogue(value)

    def pair(self, into: RegisterArray, row: Any, col: Any, left: Any, right: Any) -> None:
        """The values of two neighbours, in the output's type."""
        narrow(into, make_array(self.value(row, col, left), self.value(row, col + 1, right)))

    def store(self, row: Any, col: Any, product: Any) -> None:
        """One element; nothing happens past the edges."""
        if self.matrix.contains(row, col):
            self.matrix.pointer(row, col)[0] = self.value(row, col, product)

    def store_pair(self, row: Any, col: Any, left: Any, right: Any) -> None:
        if self.style.pairs:
            pair = register_array(2, self.matrix.data.dtype)
            self.pair(pair, row, col, left, right)
            target = self.matrix.data + row * self.matrix.row_stride + col
            ptx.store_vector_if(self.matrix.contains(row, col), target, pair)
        else:
            self.store(row, col, left)
            self.store(row, col + 1, right)

    def store_tiles(self, acc: RegisterArray, row: Any, col: Any, cols: Any = 2**30) -> None:
        """The first `cols` columns of a warp's acc[i, j], the 16 x 8 tiles at (row + 16 i, col + 8 j)."""
        down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
        mine = self.window(row + down, col + across)
        for i in static_range(acc.shape[0]):
            for half in static_range(2):
                line = mine.window(16 * i + 8 * half, 0)
                for j in static_range(acc.shape[1]):
                    if 8 * j >= cols:
                        break
                    line.store_pair(0, 8 * j, acc[i, j, 2 * half], acc[i, j, 2 * half + 1])

    def prefetch(self) -> None:
        """These stores have no tensor map to wait for."""

    def finish(self) -> None:
        """These stores need no waiting for, unlike those of a `StagedOutput`."""
