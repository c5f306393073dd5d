"""The full sparse product where all of A's rows are short, as a mesh's are: a thread merges rows of B."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._spgemm.config import WAYS
from numba_kernels._spgemm.kernels.gustavson import FullProduct
from numba_kernels.device import CsrMatrix, convert, register_array, static_range

_END = 2**31 - 1


@cuda.jit
def spgemm_merge(product: FullProduct, places: Any, out: CsrMatrix) -> None:
    """Count each row's entries into `places`; or, given their prefix sums there, fill `out` with them.

    The thread has a cursor in each of the rows of B that its row meets. The least of their columns is the
    next entry's. So rows come sorted, and every sum is formed by rising k.
    """
    config, a, b, row = product.config, product.a, product.b, np.int32(cuda.grid(1))
    if row >= a.count:
        return
    ring, (first, last) = config.ring, a.span(row)
    cursors, stops, columns = (
        register_array(WAYS, np.int32),
        register_array(WAYS, np.int32),
        register_array(WAYS, np.int32),
    )
    factors, reads = register_array(WAYS, ring.dtype), config.fills and ring.reads_values
    for way in static_range(WAYS):
        if first + way < last:
            cursors[way], stops[way] = b.span(a.columns[first + way])
            factors[way] = convert(a.values[first + way], ring.dtype) if reads else product.identity
        columns[way] = b.columns[cursors[way]] if cursors[way] < stops[way] else _END
    place = places[row] if config.fills else np.int32(0)
    while True:
        col, total = np.int32(_END), product.identity
        for way in static_range(WAYS):
            col = min(col, columns[way])
        if col == _END:
            break
        for way in static_range(WAYS):
            if columns[way] == col:
                if config.fills:
                    right = convert(b.values[cursors[way]], ring.dtype) if reads else product.identity
                    total = ring.add(total, ring.multiply(factors[way], right))
                cursors[way] += 1
                columns[way] = b.columns[cursors[way]] if cursors[way] < stops[way] else _END
        if product.keeps(row, col):
            if config.fills:
                out.columns[place], out.values[place] = col, total
            place += 1
    if not config.fills:
        places[row] = place
