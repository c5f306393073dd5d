"""A warp streams lists past a finder, which says where the other list has each column."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spgemm.config import Sharing
from numba_kernels._spgemm.kernels.product import MaskedProduct
from numba_kernels.device import device_function, register_array, shuffle_xor, static_range

NOWHERE = -1


@device_function
def form_entries(
    product: MaskedProduct, sharing: Sharing, finder: Any, streams_a: bool, entry: Any, start: Any, stop: Any
) -> None:
    """Each lane brings an entry, or `NOWHERE`. It walks a very short list alone; the others go in turn.

    `finder.find(places, keys)` gives positions from `finder.start` on, or numbers that `finder.has` denies.
    `finder.of(lane)` is that lane's finder.
    """
    lane, is_short = cuda.threadIdx.x % 32, stop - start <= sharing.few
    total, found = _walk(product, sharing, finder, streams_a, start, stop if is_short else start, 1)
    waiting = ptx.ballot(not is_short)
    while waiting:
        turn = ptx.lowest_set_bit(waiting)
        waiting &= waiting - 1
        first, last = ptx.shuffle(np.int32(start), turn), ptx.shuffle(np.int32(stop), turn)
        share, hit = _walk(product, sharing, finder.of(turn), streams_a, first + lane, last, 32)
        if ptx.ballot(hit):
            for level in static_range(5):  # a fixed tree, so the same call gives the same bits
                share = product.config.add(share, shuffle_xor(share, 1 << level, product.config.dtype))
            if lane == turn:
                total, found = share, True
    if entry != NOWHERE:
        product.store(entry, product.config.add(product.init, total) if found else product.init, found)


@device_function
def _walk(
    product: MaskedProduct, sharing: Sharing, finder: Any, streams_a: bool, start: Any, stop: Any, step: Any
) -> tuple[Any, Any]:
    """The sum over every `step`-th streamed entry. Several go together, so that their loads overlap."""
    total, found = product.identity, False
    keys, places = register_array(sharing.together, np.int32), register_array(sharing.together, np.int32)
    while start < stop:
        columns = (product.a.columns if streams_a else product.b.columns) + start
        for i in static_range(len(keys)):
            keys[i] = columns[i * step] if i * step < stop - start else NOWHERE
        finder.find(places, keys)
        terms = product.terms(start, 0) if streams_a else product.terms(0, start)
        for i in static_range(len(keys)):
            if finder.has(places[i]):
                theirs = finder.start + places[i]
                term = terms.at(i * step, theirs) if streams_a else terms.at(theirs, i * step)
                total, found = product.config.add(total, term), True
        start += len(keys) * step
    return total, found
