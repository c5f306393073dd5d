"""The masked product by merging, after spla's `mxmT_masked`."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._spgemm.config import HUB, SKEW
from numba_kernels._spgemm.kernels.bins import Bins
from numba_kernels._spgemm.kernels.product import MaskedProduct
from numba_kernels.device import device_function, lower_bound


@cuda.jit
def masked_merge(product: MaskedProduct, bins: Bins, group: Any) -> None:
    """out[entry] = the semiring's sum of a[row, k] * b[col, k], for the mask's entry at (row, col).

    `group` threads take a mask row, and one thread an entry, whose two sorted lists it walks together.
    The sum is formed from left to right, so any semiring works. Threads never wait for each other.
    """
    row, member = np.int32(cuda.grid(1) // group), cuda.threadIdx.x % group
    if row < product.mask.count:
        start, stop = product.mask.span(row)
        for entry in range(max(start, bins.first) + member, min(stop, start + HUB, bins.last), group):
            _merge(product, bins, row, entry)


@cuda.jit
def masked_merge_hubs(product: MaskedProduct, bins: Bins) -> None:
    """Form the entries past the first `HUB` of each mask row, which `masked_merge` has left.

    A warp looks at `HUB` consecutive entries, of which only those in the first one's row can be such.
    """
    first = bins.first + np.int32(cuda.grid(1) // 32) * HUB
    if first < bins.last:
        row = product.mask.row_of(first)
        start, stop = product.mask.span(row)
        start, stop = max(first, start + HUB), min(stop, first + HUB, bins.last)
        for entry in range(start + cuda.threadIdx.x % 32, stop, 32):
            _merge(product, bins, row, entry)


@device_function
def _merge(product: MaskedProduct, bins: Bins, row: Any, entry: Any) -> None:
    """Form one entry. Where the semiring may be reordered, a long one is only counted into its bin."""
    a, b, col = product.a, product.b, product.mask.columns[entry]
    result, found = product.init, False
    if product.selects(entry):
        (a_it, a_end), (b_it, b_end) = a.span(row), b.span(col)
        a_length, b_length = a_end - a_it, b_end - b_it
        may_share = bins.sharing.bins and min(a_length, b_length) > 0
        if may_share and a_length > bins.sharing.long - b_length:
            bins.enter(product, entry, row, col)
            return
        searches_a = not bins.sharing.bins and a_length // SKEW > b_length
        searches_b = not bins.sharing.bins and b_length // SKEW > a_length
        while a_it < a_end and b_it < b_end:
            a_col, b_col = a.columns[a_it], b.columns[b_it]
            if a_col == b_col:
                result, found = product.config.add(result, product.terms(0, 0).at(a_it, b_it)), True
            a_it += a_col <= b_col
            b_it += b_col <= a_col
            if searches_a and a_col < b_col:  # a hub's list is not walked for the sake of a few columns
                a_it = lower_bound(a.columns, a_it, a_end, b_col)
            if searches_b and b_col < a_col:
                b_it = lower_bound(b.columns, b_it, b_end, a_col)
    product.store(entry, result, found)
    if bins.sharing.bins:
        bins.settle(entry)
