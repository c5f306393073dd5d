"""CSR times dense as its kernels see it."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._csrmm.config import WARPS, SpmmConfig
from numba_kernels.device import (
    CsrMatrix,
    Matrix,
    RegisterArray,
    convert,
    device_function,
    nearest_tf32,
    register_array,
    static_range,
    struct,
)


@device_function
def load_piece(into: RegisterArray, source: Any) -> None:
    if len(into) == 1:
        into[0] = source[0]
    else:
        ptx.load_vector(into, source)


@device_function
def as_factor(value: Any, dtype: np.dtype, conjugates: bool, tf32: bool) -> Any:
    """A stored number as it is multiplied."""
    if tf32:
        return nearest_tf32(np.float32(value))
    if conjugates:
        return convert(complex(value.real, -value.imag), dtype)
    return convert(value, dtype)


@struct
class CsrProduct:
    """out = alpha * a @ b + beta * out, in a semiring and under a mask. A row of `b` is contiguous."""

    config: SpmmConfig
    a: CsrMatrix
    entries: Any
    b: Matrix
    out: Matrix
    mask: Matrix
    identity: Any
    alpha: Any
    beta: Any

    def place(self, blocks: Any) -> tuple[Any, Any]:
        """This warp's number among those of its strip, which has `blocks`; and this lane's first column."""
        config, strip = self.config, cuda.blockIdx.x // blocks
        warp = (cuda.blockIdx.x - strip * blocks) * WARPS + cuda.threadIdx.x // 32
        return warp, strip * config.strip + cuda.threadIdx.x % config.lanes * config.piece

    def _selects(self, row: Any, col: Any) -> Any:
        if not self.config.options.masks:
            return True
        return self.mask.pointer(row, col)[0] != self.config.options.complement

    def wants(self, row: Any, col: Any) -> Any:
        """Whether the mask selects any element of a piece."""
        is_wanted = False
        if self.out.contains(row, col):
            for j in static_range(self.config.piece):
                is_wanted |= self._selects(row, col + j)
        return is_wanted

    def a_factor(self, entry: Any) -> Any:
        ring, options = self.config.ring, self.config.options
        if not ring.reads_values:
            return self.identity
        source = self.a.values + entry
        if self.a.values.dtype.kind == "f" and self.a.values.dtype.itemsize >= 4:  # the caches are for B
            return as_factor(ptx.load_streaming(source), ring.dtype, False, options.tf32)
        return as_factor(source[0], ring.dtype, options.conj_a, options.tf32)

    def read_tile(self, columns: RegisterArray, factors: RegisterArray, first: Any, last: Any) -> None:
        """Every 32nd entry from `first` on to each lane; past `last`, the last one again.

        No launch of a product writes A, so this need not wait for the launch before.
        """
        for turn in static_range(len(columns)):
            entry = first + min(32 * turn + cuda.threadIdx.x % 32, last - first - 1)
            columns[turn], factors[turn] = ptx.load_streaming(self.a.columns + entry), self.a_factor(entry)

    def gather(self, into: RegisterArray, k: Any, col: Any) -> None:
        """A piece of B's row k. A lane past the edge reads the last piece, which spares it a branch."""
        if self.config.ring.reads_values:
            load_piece(into, self.b.data + min(col, self.b.cols - len(into)) + k * self.b.row_stride)

    def term(self, a_factor: Any, gathered: Any) -> Any:
        ring, options = self.config.ring, self.config.options
        if not ring.reads_values:
            return ring.multiply(a_factor, a_factor)
        return ring.multiply(a_factor, as_factor(gathered, ring.dtype, options.conj_b, options.tf32))

    def load(self, terms: RegisterArray, entry: Any, col: Any) -> None:
        """The terms that one of A's entries gives a piece."""
        gathered, factor = register_array(len(terms), self.b.data.dtype), self.a_factor(entry)
        self.gather(gathered, self.a.columns[entry], col)
        for j in static_range(len(terms)):
            terms[j] = self.term(factor, gathered[j])

    def _scaled(self, total: Any, target: Any) -> Any:
        if self.config.options.scales:
            total *= self.alpha
        if self.config.options.adds_old:
            total += self.beta * convert(target[0], self.config.ring.dtype)
        return total

    def store(self, row: Any, col: Any, totals: RegisterArray) -> None:
        """A piece of the result; nothing happens past the edges."""
        config, out = self.config, self.out
        if not out.contains(row, col):
            return
        if config.stores_pieces and not config.options.masks:
            piece, target = (
                register_array(config.piece, out.data.dtype),
                out.data + col + row * out.row_stride,
            )
            for j in static_range(config.piece):
                piece[j] = self._scaled(totals[j], target + j)
            ptx.store_vector(target, piece)
            return
        for j in static_range(config.piece):
            element = out.pointer(row, col + j)
            if self._selects(row, col + j):
                element[0] = self._scaled(totals[j], element)
            elif not config.options.keeps_old:
                element[0] = self.identity
