"""The row in which each tile of entries begins, noted beforehand so that no warp has to search for it."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._csrmm.config import ROWS_PER_WARP
from numba_kernels._csrmm.kernels.product import CsrProduct
from numba_kernels.device import (
    CsrMatrix,
    launch_dependents,
    register_array,
    rolled_range,
    static_range,
    struct,
)

_TURNS = ROWS_PER_WARP // 32


@struct
class FirstRows:
    """For each of `tiles` tiles of `1 << shift` entries, the row of its first; and then the last row."""

    rows: Any
    tiles: Any
    shift: Any

    def note(self, a: CsrMatrix, row: Any, start: Any, stop: Any) -> None:
        rest = (np.int32(1) << self.shift) - 1
        for tile in rolled_range(start + rest >> self.shift, stop + rest >> self.shift):
            self.rows[tile] = row
        if row == 0:
            self.rows[self.tiles] = a.count - 1


@cuda.jit
def find_first_rows(firsts: FirstRows, a: CsrMatrix) -> None:
    """A thread has a row."""
    launch_dependents()
    row = np.int32(cuda.grid(1))
    if row < a.count:
        start, stop = a.span(row)
        firsts.note(a, row, start, stop)


@cuda.jit
def csr_spmm_start(product: CsrProduct, firsts: FirstRows, blocks: Any) -> None:
    """Note the first rows, and store the empty rows, which lie in no tile."""
    launch_dependents()
    config, a, (warp, col) = product.config, product.a, product.place(blocks)
    lane, totals = cuda.threadIdx.x % 32, register_array(config.piece, config.ring.dtype)
    if warp > (a.count - 1) // ROWS_PER_WARP:
        return
    top, member, spans = warp * ROWS_PER_WARP, lane % config.lanes, register_array((_TURNS, 2), np.int32)
    totals.fill(product.identity)
    for turn in static_range(_TURNS):
        spans[turn, 0], spans[turn, 1] = a.span(min(top + 32 * turn + lane, a.count - 1))
    for turn in static_range(_TURNS):
        row, start, stop = top + 32 * turn + lane, spans[turn, 0], spans[turn, 1]
        if row < a.count and cuda.blockIdx.x < blocks:
            firsts.note(a, row, start, stop)
        empty = ptx.ballot(start == stop) >> lane - member
        for other in rolled_range(config.lanes if empty else 0):
            if empty >> other & 1:
                product.store(row - member + other, col, totals)
