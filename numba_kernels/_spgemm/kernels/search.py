"""The masked product for long lists, by binary search."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spgemm.kernels.bins import SETTLED, Bins
from numba_kernels._spgemm.kernels.product import MaskedProduct
from numba_kernels._spgemm.kernels.streaming import NOWHERE, form_entries
from numba_kernels.device import RegisterArray, binary_search, make_array, register_array, struct


@struct
class Search:
    """Finds columns among the `length` sorted ones from `start` on, of which there is at least one."""

    columns: Any
    start: Any
    length: Any

    def of(self, lane: Any) -> "Search":
        return Search(self.columns, ptx.shuffle(self.start, lane), ptx.shuffle(self.length, lane))

    def has(self, place: Any) -> Any:
        return place != NOWHERE

    def find(self, places: RegisterArray, keys: RegisterArray) -> None:
        """Every lane halves the same length, so all take the same number of steps and none diverges."""
        binary_search(places, self.columns + self.start, self.length, keys)

    def place_of(self, key: Any) -> Any:
        places = register_array(1, np.int32)
        self.find(places, make_array(key))
        return places[0]


@cuda.jit
def masked_search(product: MaskedProduct, bins: Bins) -> None:
    """Form the long entries whose owner gets no hash table, and file the others for `masked_hash`.

    A warp has 32 consecutive mask entries, whatever their rows, so a hub's row is spread over many warps.
    Lanes meet only in shuffles and votes.
    """
    a, b, entry = product.a, product.b, bins.first + np.int32(cuda.grid(1))
    start = stop = first = last = np.int32(0)
    by_a = by_b = False  # which list is searched
    binned = bins.binned(min(entry, bins.last - 1))
    if entry < bins.last and binned.owner != SETTLED:
        first, last = a.span(binned.owner) if binned.owner < a.count else b.span(binned.owner - a.count)
        if bins.is_hashed(binned.owner, last - first):
            bins.file(entry, binned)
        else:
            start, stop, by_a, by_b = (
                binned.start,
                binned.stop,
                binned.owner < a.count,
                binned.owner >= a.count,
            )
    if ptx.ballot(by_a):
        mine, end = (entry, stop) if by_a else (np.int32(NOWHERE), start)
        form_entries(product, bins.sharing, Search(a.columns, first, last - first), False, mine, start, end)
    if ptx.ballot(by_b):
        mine, end = (entry, stop) if by_b else (np.int32(NOWHERE), start)
        form_entries(product, bins.sharing, Search(b.columns, first, last - first), True, mine, start, end)
