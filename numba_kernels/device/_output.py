"""The end of a product: `out = alpha * product + beta * out`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _dtypes, ptx
from .._compiler import convert, static, static_range, struct
from ..ptx import RegisterArray
from ._fragments import ACCUMULATOR, narrow
from ._matrix import Matrix, matrix_of


@static
@dataclass(frozen=True)
class OutputStyle:
    dtype: np.dtype  # of the arithmetic
    reads: bool  # with beta 0 the old values, which may be NaN, are never looked at
    pairs: bool  # two neighbours can go out in one store


@struct
class Output:
    style: OutputStyle
    matrix: Matrix
    alpha: Any
    beta: Any

    def onto(self, matrix: Matrix) -> "Output":
        return Output(self.style, matrix, self.alpha, self.beta)

    def scaled(self, target: Any, product: Any) -> Any:
        value = self.alpha * convert(product, self.style.dtype)
        if self.style.reads:
            value += self.beta * convert(target[0], self.style.dtype)
        return value

    def store(self, row: Any, col: Any, product: Any) -> None:
        """One element; nothing happens past the edges."""
        if self.matrix.contains(row, col):
            target = self.matrix.pointer(row, col)
            target[0] = self.scaled(target, product)

    def store_tiles(self, acc: RegisterArray, row: Any, col: Any) -> None:
        """A warp's accumulators acc[i, j], the 16 x 8 tiles at (row + 16 i, col + 8 j)."""
        down, across = ACCUMULATOR.coord(ptx.thread_id() % 32, 0)
        mine = self.onto(self.matrix.window(row + down, col + across))
        for i in static_range(acc.shape[0]):
            for half in static_range(2):
                line = mine.onto(mine.matrix.window(16 * i + 8 * half, 0))
                for j in static_range(acc.shape[1]):
                    line.store_pair(0, 8 * j, acc[i, j, 2 * half], acc[i, j, 2 * half + 1])

    def store_pair(self, row: Any, col: Any, left: Any, right: Any) -> None:
        if not self.style.pairs:
            self.store(row, col, left)
            self.store(row, col + 1, right)
        elif not self.style.reads or self.matrix.contains(row, col):
            target = self.matrix.data + row * self.matrix.row_stride + col
            pair = ptx.register_array(2, self.matrix.data.dtype)
            narrow(pair, ptx.make_array(self.scaled(target, left), self.scaled(target + 1, right)))
            ptx.store_vector_if(self.matrix.contains(row, col), target, pair)


def output_of(tensor: Any, alpha: Any, beta: Any) -> Output:
    """On the host: the last two axes of a tensor as a kernel argument. `alpha` is a NumPy scalar."""
    pairs = (
        tensor.dtype in (*_dtypes.HALVES, _dtypes.float32)
        and tensor.shape[-1] % 2 == 0
        and tensor.has_aligned_rows(2 * tensor.dtype.itemsize)
    )
    return Output(OutputStyle(alpha.dtype, bool(beta != 0), pairs), matrix_of(tensor), alpha, beta)
