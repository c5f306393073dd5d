"""The masked product for rows that many entries share, by a hash table in shared memory."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spgemm.config import SLOT_BITS, SLOTS, SPARE_BITS, TABLE_BYTES
from numba_kernels._spgemm.kernels.bins import TASKS, TICKETS, Bins
from numba_kernels._spgemm.kernels.product import MaskedProduct
from numba_kernels._spgemm.kernels.search import Search
from numba_kernels._spgemm.kernels.streaming import NOWHERE, form_entries
from numba_kernels.device import (
    CsrMatrix,
    RegisterArray,
    device_function,
    register_array,
    static_range,
    struct,
)

# Odd, so that no two columns give the same product; just above 2 ** 19, so that near ones never clash.
_MIXER = np.uint32(556_695)
_SPARE_MIXER = np.uint32(0x9E3779B1)
_CLASH = 1 << SLOT_BITS - 1


@struct
class _Table:
    """Finds a column with one read, and no loop for a warp's unluckiest lane to hold the others in.

    The upper bits of `column * _MIXER` choose a slot, whose own upper bits hold the other bits. Below those
    is 1 + the column's position in the row. Columns that want the same slot go to a small spare table,
    and if they clash there too, they are searched for.
    """

    slots: Any
    row: Search
    start: Any

    def of(self, lane: Any) -> "_Table":
        return self

    def _slot(self, key: Any) -> Any:
        return self.slots + (np.uint32(key) * _MIXER >> 32 - SLOT_BITS)

    def _tag(self, key: Any) -> Any:
        return np.int32(np.uint32(key) * _MIXER << SLOT_BITS)

    def insert(self, place: Any) -> None:
        key = self.row.columns[self.start + place]
        if ptx.fetch_or(self._slot(key), self._tag(key) + place + 1):
            ptx.fetch_or(self._slot(key), _CLASH)

    def _spare_slot(self, key: Any) -> Any:
        return self.slots + SLOTS + (np.uint32(key) * _SPARE_MIXER >> 32 - SPARE_BITS)

    def insert_if_clashing(self, place: Any) -> None:
        key = self.row.columns[self.start + place]
        if self._slot(key)[0] & _CLASH and ptx.fetch_or(self._spare_slot(key), place + 1):
            ptx.fetch_or(self._spare_slot(key), _CLASH)

    def _find_clashing(self, key: Any) -> Any:
        word = self._spare_slot(key)[0]
        if word & _CLASH:
            return self.row.place_of(key)
        return word - 1 if word and self.row.columns[self.start + word - 1] == key else NOWHERE

    def has(self, place: Any) -> Any:
        return np.uint32(place) < _CLASH - 1

    def find(self, places: RegisterArray, keys: RegisterArray) -> None:
        all_words = 0
        for i in static_range(len(keys)):
            word = self._slot(keys[i])[0]
            places[i] = word - self._tag(keys[i]) - 1  # small only if the tags cancel
            all_words |= word
        if all_words & _CLASH:
            for i in static_range(len(keys)):
                if places[i] + 1 & _CLASH:
                    places[i] = self._find_clashing(keys[i])


@cuda.jit
def masked_hash(product: MaskedProduct, bins: Bins) -> None:
    """Form the entries that `masked_search` has filed, by looking their columns up in their owner's row.

    Blocks draw tasks until none is left. A task is some of one owner's entries, so a hub is shared out. The
    whole block clears the table and fills it in two passes, with a barrier after each; then warps go alone.
    """
    shared = cuda.shared.array(0, np.int32, alignment=1024)
    slots, ticket = ptx.shared_pointer(shared, np.int32), ptx.shared_pointer(shared, np.int32, TABLE_BYTES)
    while True:
        if cuda.threadIdx.x == 0:
            ticket[0] = ptx.fetch_add(bins.counters + TICKETS, 1)
        cuda.syncthreads()  # which also ends all reading of the last table
        if ticket[0] >= bins.counters[TASKS]:
            return
        owner, first = bins.tasks[2 * ticket[0]], bins.tasks[2 * ticket[0] + 1]
        last = min(first + bins.sharing.task, bins.starts[owner + 1])
        if owner < product.a.count:
            _do_task(product, bins, slots, product.a, owner, False, first, last)
        else:
            _do_task(product, bins, slots, product.b, owner - product.a.count, True, first, last)


@device_function
def _do_task(
    product: MaskedProduct,
    bins: Bins,
    slots: Any,
    rows: CsrMatrix,
    row: Any,
    streams_a: bool,
    first: Any,
    last: Any,
) -> None:
    """Put one row into the table, and form the entries that are filed from `first` to `last`."""
    thread, threads = cuda.threadIdx.x, bins.sharing.threads
    mine = first + thread % 32 * (threads // 32) + thread // 32  # so that even a few jobs keep all warps busy
    entry = bins.filed[min(mine, last - 1)]
    start, stop = rows.span(row)
    table = _Table(slots, Search(rows.columns, start, stop - start), start)
    zeros = register_array(4, np.int32)
    for slot in range(4 * thread, TABLE_BYTES // 4, 4 * threads):
        ptx.store_vector(table.slots + slot, zeros)
    binned = bins.binned(entry)
    cuda.syncthreads()
    for place in range(thread, stop - start, threads):
        table.insert(place)
    cuda.syncthreads()
    for place in range(thread, stop - start, threads):
        table.insert_if_clashing(place)
    cuda.syncthreads()
    entry, end = (entry, binned.stop) if mine < last else (np.int32(NOWHERE), binned.start)
    form_entries(product, bins.sharing, table, streams_a, entry, binned.start, end)
