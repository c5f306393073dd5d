"""The masked product for long lists, by binary search."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._compiler import static_range, struct
from numba_kernels._spgemm.kernels.bins import SETTLED, Bins
from numba_kernels._spgemm.kernels.product import MaskedProduct
from numba_kernels._spgemm.kernels.streaming import NOWHERE, form_entries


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

    def find(self, places: ptx.RegisterArray, keys: ptx.RegisterArray) -> None:
        """Every lane halves the same length, so all take the same number of steps and none diverges."""
        columns, length = self.columns + self.start, self.length
        places.fill(0)
        while length > 1:
            half = length // 2
            for i in static_range(len(keys)):
                if columns[places[i] + half] <= keys[i]:
                    places[i] += half
            length -= half
        for i in static_range(len(keys)):
            if columns[places[i]] != keys[i]:
                places[i] = NOWHERE

    def place_of(self, key: Any) -> Any:
        places = ptx.register_array(1, "int32")
        self.find(places, ptx.make_array(key))
        return places[0]


@cuda.jit
def masked_search(product: MaskedProduct, bins: Bins) -> None:
    """A warp has 32 consecutive mask entries, whatever their rows, so a hub's row is spread over many warps.

    It leaves the long ones of a busy owner in their bin, for `masked_hash`, and forms the other long ones.
    Lanes meet only in shuffles and votes.
    """
    a, b, entry = product.a, product.b, bins.first + np.int32(ptx.thread_index())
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
        finder = Search(a.columns, first, last - first)
        form_entries(
            product, bins.sharing, finder, False, entry if by_a else NOWHERE, start, stop if by_a else start
        )
    if ptx.ballot(by_b):
        finder = Search(b.columns, first, last - first)
        form_entries(
            product, bins.sharing, finder, True, entry if by_b else NOWHERE, start, stop if by_b else start
        )
