"""CSR times dense, row by row and from left to right, so that any semiring works."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._csrmm.config import SpmmConfig
from numba_kernels._csrmm.kernels.product import CsrProduct
from numba_kernels.device import (
    RegisterArray,
    device_function,
    register_array,
    rolled_range,
    shuffle,
    static_range,
)

_LONG = 32  # terms, past which the whole warp loads them


@cuda.jit
def csr_spmm_rows(product: CsrProduct, blocks: Any) -> None:
    """out[row] = the semiring's sum of a[row, k] * b[k], by rising k. A subwarp has a row of one strip."""
    config, (warp, col) = product.config, product.place(blocks)
    row = warp * config.subwarps + cuda.threadIdx.x % 32 // config.lanes
    start = stop = np.int32(0)
    if _any_in_subwarp(config, product.wants(row, col)):
        start, stop = product.a.span(row)
    totals = register_array(config.piece, config.ring.dtype)
    totals.fill(product.identity)
    fold(config, totals, product, col, start, stop)
    product.store(row, col, totals)


@device_function
def _any_in_subwarp(config: SpmmConfig, vote: Any) -> Any:
    first_lane = cuda.threadIdx.x % 32 // config.lanes * config.lanes
    return ptx.ballot(vote) >> first_lane << 32 - config.lanes != 0


@device_function
def fold(config: SpmmConfig, totals: RegisterArray, source: Any, col: Any, start: Any, stop: Any) -> None:
    """Each subwarp adds to its totals, in order, what `source.load` gives from `start` up to `stop`.

    It walks a short run alone. The long ones go in turn: all the subwarps load, and the owner adds.
    """
    ring, lane = config.ring, cuda.threadIdx.x % 32
    subwarp, member = lane // config.lanes, lane % config.lanes
    terms = register_array((config.ahead, config.piece), ring.dtype)
    is_long = config.subwarps > 1 and stop - start > _LONG
    for first in rolled_range(start, start if is_long else stop, config.ahead):
        for i in static_range(config.ahead):
            source.load(terms[i], min(first + i, stop - 1), col)
        for i in static_range(config.ahead):
            if first + i < stop:
                for j in static_range(config.piece):
                    totals[j] = ring.add(totals[j], terms[i, j])
    waiting = ptx.ballot(is_long and member == 0)
    while waiting:
        owner = ptx.lowest_set_bit(waiting)
        waiting &= waiting - 1
        begin, end = ptx.shuffle(np.int32(start), owner), ptx.shuffle(np.int32(stop), owner)
        for first in rolled_range(begin, end, config.ahead * config.subwarps):
            for i in static_range(config.ahead):
                source.load(terms[i], min(first + i * config.subwarps + subwarp, end - 1), col)
            for i in static_range(config.ahead):
                for other in range(min(end - first - i * config.subwarps, config.subwarps)):
                    for j in static_range(config.piece):
                        term = shuffle(terms[i, j], other * config.lanes + member, ring.dtype)
                        if lane - member == owner:
                            totals[j] = ring.add(totals[j], term)
