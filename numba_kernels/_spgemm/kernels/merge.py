"""The masked product by merging, after spla's `mxmT_masked`."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._compiler import device_function
from numba_kernels._spgemm.config import HUB
from numba_kernels._spgemm.kernels.bins import Bins
from numba_kernels._spgemm.kernels.product import MaskedProduct


@cuda.jit
def masked_merge(product: MaskedProduct, bins: Bins, group: Any) -> None:
    """`group` threads to a mask row and one thread to an entry, which walks its two sorted lists together.

    The sum is formed from left to right, so any semiring works. Threads never wait for each other.
    """
    row, member = np.int32(ptx.thread_index() // group), cuda.threadIdx.x % group
    if row < product.mask.count:
        start, stop = product.mask.span(row)
        for entry in range(max(start, bins.first) + member, min(stop, start + HUB, bins.last), group):
            _merge(product, bins, row, entry)


@cuda.jit
def masked_merge_hubs(product: MaskedProduct, bins: Bins) -> None:
    """The rest of the mask's longest rows. Of a warp's `HUB` entries, only the first row's can be that."""
    first = bins.first + np.int32(ptx.thread_index() // 32) * HUB
    if first < bins.last:
        row = product.mask.row_of(first)
        start, stop = product.mask.span(row)
        for entry in range(
            max(first, start + HUB) + cuda.threadIdx.x % 32, min(stop, first + HUB, bins.last), 32
        ):
            _merge(product, bins, row, entry)


@device_function
def _merge(product: MaskedProduct, bins: Bins, row: Any, entry: Any) -> None:
    """Where the semiring may be reordered, a long entry is only counted into its bin."""
    a, b, col = product.a, product.b, product.mask.columns[entry]
    result, found = product.init, False
    if product.selects(entry):
        (a_it, a_end), (b_it, b_end) = a.span(row), b.span(col)
        if (
            bins.sharing.bins
            and min(a_end - a_it, b_end - b_it) > 0
            and a_end - a_it > bins.sharing.long - (b_end - b_it)
        ):
            bins.enter(product, entry, row, col)
            return
        while a_it < a_end and b_it < b_end:
            a_col, b_col = a.columns[a_it], b.columns[b_it]
            if a_col == b_col:
                result, found = product.config.add(result, product.terms(0, 0).at(a_it, b_it)), True
            a_it += a_col <= b_col
            b_it += b_col <= a_col
    product.store(entry, result, found)
    if bins.sharing.bins:
        bins.settle(entry)
