"""The masked product of small matrices in one launch, where bins and tables cost more than they save."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spgemm.config import SUBWARP
from numba_kernels._spgemm.kernels.product import MaskedProduct
from numba_kernels.device import (
    CsrMatrix,
    binary_search,
    device_function,
    lower_bound,
    register_array,
    rolled_range,
    shuffle_xor,
    static_range,
)

_TOGETHER = 4  # lookups of one thread that are under way at a time
_LONG = 128  # entries in the shorter list, past which the whole warp takes it
_LEVELS = SUBWARP.bit_length() - 1


@cuda.jit
def masked_subwarps(product: MaskedProduct, first: Any, last: Any) -> None:
    """A subwarp has one of the mask's entries, and looks the shorter list's columns up in the longer one.

    Lanes meet only in shuffles and votes, and add up by a fixed tree.
    """
    lane, earliest = cuda.threadIdx.x % 32, first + np.int32(cuda.grid(1) // 32) * (32 // SUBWARP)
    if earliest >= last:
        return
    entry = min(earliest + lane // SUBWARP, last - 1)
    is_own, col = earliest + lane // SUBWARP < last, product.mask.columns[entry]
    b_start, b_stop = product.b.span(col)
    a_start, a_stop = product.a.span(_row_of(product.mask, entry))
    if not (is_own and product.selects(entry)):
        a_stop = a_start
    is_long = min(a_stop - a_start, b_stop - b_start) > _LONG
    total, found = _look_up(product, a_start, a_start if is_long else a_stop, b_start, b_stop, SUBWARP)
    for level in static_range(_LEVELS):
        total = product.config.add(total, shuffle_xor(total, 1 << level, product.config.dtype))
    found = ptx.ballot(found) >> lane & (1 << SUBWARP) - 1 != 0  # as a subwarp's first lane sees it
    waiting = ptx.ballot(is_long and lane % SUBWARP == 0)
    while waiting:
        turn = ptx.lowest_set_bit(waiting)
        waiting &= waiting - 1
        a_first, a_last = ptx.shuffle(a_start, turn), ptx.shuffle(a_stop, turn)
        share, hit = _look_up(
            product, a_first, a_last, ptx.shuffle(b_start, turn), ptx.shuffle(b_stop, turn), 32
        )
        for level in static_range(5):
            share = product.config.add(share, shuffle_xor(share, 1 << level, product.config.dtype))
        hit = ptx.ballot(hit) != 0
        if lane == turn:
            total, found = share, hit
    if is_own and lane % SUBWARP == 0:
        product.store(entry, product.config.add(product.init, total) if found else product.init, found)


@device_function
def _row_of(rows: CsrMatrix, entry: Any) -> Any:
    """For entries that rise with the lanes. The warp narrows the rows to a 32nd with each load."""
    lane, earliest, latest = cuda.threadIdx.x % 32, ptx.shuffle(entry, 0), ptx.shuffle(entry, 31)
    low, high = np.int32(0), rows.count
    for _ in rolled_range(4):
        if high - low > 32:
            step = (high - low) // 32 + 1
            start = rows.starts[min(low + (lane + 1) * step, high)]
            high = min(low + (ptx.count_bits(ptx.ballot(start <= latest)) + 1) * step, high)
            low += ptx.count_bits(ptx.ballot(start <= earliest)) * step
    return lower_bound(rows.starts, low + 1, high, entry + 1) - 1


@device_function
def _look_up(product: MaskedProduct, a_start: Any, a_stop: Any, b_start: Any, b_stop: Any, lanes: int) -> Any:
    """This lane's part of the sum that so many lanes form, and whether it has any term."""
    total, found, terms = product.identity, False, product.terms(a_start, b_start)
    streams_a = a_stop - a_start <= b_stop - b_start
    a_list, b_list = product.a.columns + a_start, product.b.columns + b_start
    short, long = (a_list, b_list) if streams_a else (b_list, a_list)
    count, length = min(a_stop - a_start, b_stop - b_start), max(a_stop - a_start, b_stop - b_start)
    keys, places = register_array(_TOGETHER, np.int32), register_array(_TOGETHER, np.int32)
    for first in rolled_range(cuda.threadIdx.x % lanes, count, _TOGETHER * lanes):
        for i in static_range(_TOGETHER):
            keys[i] = short[first + i * lanes] if first + i * lanes < count else -1
        binary_search(places, long, length, keys)
        for i in static_range(_TOGETHER):
            mine, theirs = first + i * lanes, places[i]
            if theirs >= 0:
                term = terms.at(mine if streams_a else theirs, theirs if streams_a else mine)
                total, found = product.config.add(total, term), True
    return total, found
