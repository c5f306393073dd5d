"""Sharing out the long entries.

An entry needs the columns that its two lists have in common. The shorter list is streamed, and looked up in
the other, whose row is the entry's owner. An owner with many entries is worth a hash table.
"""

from typing import Any

import numpy as np

from numba_kernels import ptx
from numba_kernels._spgemm.config import Sharing
from numba_kernels._spgemm.kernels.product import MaskedProduct
from numba_kernels.device import lower_bound, make_array, register_array, struct

SETTLED = -1  # as an owner: the merge has dealt with the entry
TASKS, TICKETS = range(2)


@struct
class BinnedEntry:
    """A long entry. `owner` counts A's rows, then B's; the other list goes from `start` to `stop`."""

    owner: Any
    start: Any
    stop: Any
    rank: Any  # among its owner's


@struct
class Bins:
    """The long ones among the mask's entries from `first` to `last`, grouped by their owners."""

    sharing: Sharing
    first: Any
    last: Any
    records: Any  # by entry
    counts: Any  # by owner
    counters: Any
    starts: Any  # by owner: where its entries are filed
    filed: Any
    tasks: Any  # (owner, first place): a block's work

    def enter(self, product: MaskedProduct, entry: Any, row: Any, col: Any) -> None:
        """Count an entry, whose lists are not empty, into its owner's bin.

        What lies past one list's last column is cut from the other.
        """
        (a_start, a_stop), (b_start, b_stop) = product.a.span(row), product.b.span(col)
        a_last, b_last = product.a.columns[a_stop - 1], product.b.columns[b_stop - 1]
        if a_last > b_last:
            a_stop = lower_bound(product.a.columns, a_start, a_stop, b_last + 1)
        else:
            b_stop = lower_bound(product.b.columns, b_start, b_stop, a_last + 1)
        owner, start, stop = row, b_start, b_stop
        if a_stop - a_start < b_stop - b_start:
            owner, start, stop = product.a.count + col, a_start, a_stop
        rank = ptx.fetch_add(self.counts + owner, 1)
        ptx.store_vector(self._place_of(entry), make_array(owner, start, stop, rank))

    def settle(self, entry: Any) -> None:
        ptx.store_vector(self._place_of(entry), make_array(np.int32(SETTLED), 0, 0, 0))

    def _place_of(self, entry: Any) -> Any:
        return self.records + 4 * (entry - self.first)

    def binned(self, entry: Any) -> BinnedEntry:
        fields = register_array(4, np.int32)
        ptx.load_vector(fields, self._place_of(entry))
        return BinnedEntry(fields[0], fields[1], fields[2], fields[3])

    def is_hashed(self, owner: Any, length: Any) -> Any:
        """Whether an owner's list fits in a table, and is looked into often enough to pay for it."""
        return length <= self.sharing.longest and self.counts[owner] >= self.sharing.fewest + length // 64

    def file(self, entry: Any, binned: BinnedEntry) -> None:
        place = self.starts[binned.owner] + binned.rank
        self.filed[place] = entry
        if binned.rank % self.sharing.task == 0:
            task = self.tasks + 2 * ptx.fetch_add(self.counters + TASKS, 1)
            task[0], task[1] = binned.owner, place
