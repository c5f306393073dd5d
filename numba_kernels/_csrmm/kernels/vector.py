"""CSR times a vector, in the tiles of `tiles.py`."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._csrmm.config import TILE
from numba_kernels._csrmm.kernels.product import CsrProduct
from numba_kernels._csrmm.kernels.tiles import NO_ROW, Tiles
from numba_kernels.device import (
    device_function,
    launch_dependents,
    lower_bound,
    make_array,
    register_array,
    rolled_range,
    shuffle_xor,
    static_range,
    wait_for_prerequisites,
)

_LONG = 16  # terms, past which the whole warp adds them


@cuda.jit
def csr_spmv_tiles(product: CsrProduct, tiles: Tiles, blocks: Any) -> None:
    """Form the rows that begin and end in a tile; and the tile's lead and tail.

    First neighbouring lanes take neighbouring entries, whose columns tend to be close, and leave the terms
    in shared memory. Then they take neighbouring rows, so that the results leave in whole lines too.
    """
    launch_dependents()
    a, ring, lane, (tile, _) = product.a, product.config.ring, cuda.threadIdx.x % 32, product.place(blocks)
    if tile >= tiles.count:
        return
    shared = cuda.shared.array(0, np.uint8, alignment=16)
    terms = ptx.shared_pointer(shared, ring.dtype) + cuda.threadIdx.x // 32 * TILE
    first = tile * tiles.size
    last = first + min(tiles.size, product.entries - first)

    factors, columns = register_array(TILE // 32, ring.dtype), register_array(TILE // 32, np.int32)
    gathered = register_array((TILE // 32, 1), product.b.data.dtype)
    product.read_tile(columns, factors, first, last)
    for turn in static_range(TILE // 32):
        product.gather(gathered[turn], columns[turn], 0)
    wait_for_prerequisites()
    top, high = tiles.first_rows[tile], tiles.first_rows[tile + 1]
    start, stop = a.span(min(top + lane, high))
    for turn in static_range(TILE // 32):
        terms[32 * turn + lane] = product.term(factors[turn], gathered[turn, 0])
    cuda.syncwarp()

    while top <= high:
        row = top + lane
        begin, end = max(start, first), min(stop, last) if row <= high else first
        total = _sums(product, terms, begin - first, end - first)
        if begin < end and start < first:
            tiles.leads.sums[tile] = total
        elif begin < end and stop > last:
            tiles.tails.sums[tile] = total
        elif begin < end:
            product.store(row, 0, make_array(total))
        if row == high:
            tiles.tail_rows[tile] = row if first <= start < last < stop else NO_ROW
        top += 32
        if top < high and not ptx.ballot(start < stop):  # there may be millions more that are empty
            top = lower_bound(a.starts, top + 1, high + 1, stop + 1) - 1
        start, stop = a.span(min(top + lane, high))


@device_function
def _sums(product: CsrProduct, terms: Any, start: Any, stop: Any) -> Any:
    """Each lane gets the sum of its own run of the terms."""
    ring, lane, total = product.config.ring, cuda.threadIdx.x % 32, product.identity
    waiting = ptx.ballot(stop - start > _LONG)
    for place in rolled_range(start, start if stop - start > _LONG else stop):
        total = ring.add(total, terms[place])
    while waiting:
        owner, part = ptx.lowest_set_bit(waiting), product.identity
        waiting &= waiting - 1
        for place in rolled_range(ptx.shuffle(start, owner) + lane, ptx.shuffle(stop, owner), 32):
            part = ring.add(part, terms[place])
        for level in static_range(5):
            part = ring.add(part, shuffle_xor(part, 1 << level, ring.dtype))
        total = part if lane == owner else total
    return total
