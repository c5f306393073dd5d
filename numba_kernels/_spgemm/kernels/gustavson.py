"""The full sparse product by Gustavson's method: row i is the sum of the rows b[k], each times a[i, k].

A warp has a task, and a hash table in shared memory. It takes the task's terms 32 at a time, by rising k and
whatever rows of B they come from. So every sum is formed from left to right: any semiring works, and the same
call gives the same bits. A range of columns that overfills the table is halved, so no memory grows with the
number of terms. Lanes meet only in `syncwarp`, shuffles and votes.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spgemm.config import SpgemmConfig
from numba_kernels.device import (
    CsrMatrix,
    convert,
    device_function,
    lower_bound,
    register_array,
    rolled_range,
    shuffle,
    struct,
    warp_prefix_sum,
    warp_upper_bound,
)

_EMPTY, _LAST = -1, 2**31 - 1
_MIXER = np.uint32(0x9E3779B1)
_FEW = 64  # columns, which are sorted by counting the lesser ones


@struct
class FullProduct:
    """a @ b, without the entries of `excluded` if the configuration says so."""

    config: SpgemmConfig
    a: CsrMatrix
    b: CsrMatrix
    excluded: CsrMatrix
    identity: Any

    def keeps(self, row: Any, col: Any) -> Any:
        if not self.config.excludes:
            return True
        start, stop = self.excluded.span(row)
        place = lower_bound(self.excluded.columns, start, stop, col)
        return place == stop or self.excluded.columns[place] != col


@struct
class _Table:
    """Open addressing with linear probing, in `1 << bits` slots. `listed` has the columns that are kept.

    Where there is a slot for every column from `low` on, it `is_dense`: it has no clashes, is never
    overfull, and is in order without a list.
    """

    bits: Any
    low: Any
    is_dense: Any
    keys: Any
    sums: Any
    listed: Any

    def clear(self) -> None:
        empty = register_array(4, np.int32)
        empty.fill(_EMPTY)
        cuda.syncwarp()
        for slot in rolled_range(4 * (cuda.threadIdx.x % 32), 1 << self.bits, 128):
            ptx.store_vector(self.keys + slot, empty)
        cuda.syncwarp()

    def is_overfull(self, held: Any) -> Any:
        return held > 1 << self.bits - 1 and not self.is_dense

    def _home(self, col: Any) -> Any:
        mixed = np.int32(np.uint32(col) * _MIXER >> np.uint32(32 - self.bits))
        return col - self.low if self.is_dense else mixed

    def _after(self, slot: Any) -> Any:
        return slot + 1 & (1 << self.bits) - 1

    def insert(self, col: Any) -> tuple[Any, Any]:
        """The column's slot, and whether it is new."""
        slot = self._home(col)
        old = ptx.compare_and_swap(self.keys + slot, _EMPTY, col)
        while old != _EMPTY and old != col:
            slot = self._after(slot)
            old = ptx.compare_and_swap(self.keys + slot, _EMPTY, col)
        return slot, old == _EMPTY

    def sum_of(self, col: Any) -> Any:
        slot = self._home(col)
        while self.keys[slot] != col:
            slot = self._after(slot)
        return self.sums[slot]


@cuda.jit
def spgemm_tables(
    product: FullProduct, tasks: Any, count: Any, bits: Any, places: Any, out: CsrMatrix, room: Any
) -> None:
    """Count each task's entries into `places`; or, given their prefix sums there, fill `out` with them.

    If `out` has no `room` for them all, it is left alone.
    """
    config, task, lane = product.config, np.int32(cuda.grid(1) // 32), cuda.threadIdx.x % 32
    if task >= count or (config.fills and places[count] > room):
        return
    shared, slots = cuda.shared.array(0, np.uint8, alignment=16), 1 << bits
    offset = cuda.threadIdx.x // 32 * config.table_bytes(slots)
    keys = ptx.shared_pointer(shared, np.int32, offset)
    sums = ptx.shared_pointer(shared, config.ring.dtype, offset + 4 * slots)
    listed = ptx.shared_pointer(shared, np.int32, offset + (4 + config.ring.dtype.itemsize) * slots)
    fields = register_array(4, np.int32)
    ptx.load_vector(fields, tasks + 4 * np.int64(task))
    row, low, stop, is_part = fields[0], fields[1], fields[2], fields[3] != 0
    place, width = places[task] if config.fills else np.int32(0), stop - low
    while low < stop:
        high = low + min(width, stop - low)
        table = _Table(bits, low, high - low <= slots, keys, sums, listed)
        held, kept = _accumulate(product, table, row, low, high, is_part)
        if table.is_overfull(held):
            width, is_part = max((high - low) // 2, slots), True
            continue
        if config.fills and table.is_dense:
            _store_dense(product, table, row, high - low, out.columns + place, out.values + place)
        elif config.fills:
            _store_sorted(table, kept, out.columns + place, out.values + place)
        place, low = place + kept, high
        if 6 * held <= slots:
            width = 2 * min(width, (stop - low) // 2 + 1)
    if not config.fills and lane == 0:
        places[task] = place


@device_function
def _accumulate(product: FullProduct, table: _Table, row: Any, low: Any, high: Any, is_part: Any) -> Any:
    """Put a row's columns from `low` to `high` in the table. Gives how many it holds, and how many are kept.

    It stops as soon as the table is overfull.
    """
    a, b, lane, held, kept = product.a, product.b, cuda.threadIdx.x % 32, np.int32(0), np.int32(0)
    a_start, a_stop = a.span(row)
    table.clear()
    for first in rolled_range(a_start, a_stop, 32):
        start = stop = np.int32(0)
        if first + lane < a_stop:
            start, stop = b.span(a.columns[first + lane])
        if is_part:
            start, stop = _between(b.columns, start, stop, low, high)
        ends = warp_prefix_sum(stop - start)
        terms = ptx.shuffle(ends, 31)
        coming = _load_term(product, first, ends, stop, lane, terms)
        for place in rolled_range(0, terms, 32):
            col, left, right = coming
            if terms - place > 32:  # the next loads are under way while these are entered
                coming = _load_term(product, first, ends, stop, place + 32 + lane, terms)
            is_new = _enter(product, table, col, left, right)
            news = keeps = ptx.ballot(is_new)
            if product.config.excludes:
                keeps = ptx.ballot(is_new and product.keeps(row, col))
            if product.config.fills and keeps >> lane & 1 and not table.is_dense:
                table.listed[kept + ptx.count_bits(keeps & ~(np.int32(-1) << lane))] = col
            held, kept = held + ptx.count_bits(news), kept + ptx.count_bits(keeps)
            if table.is_overfull(held):
                return held, kept
    return held, kept


@device_function
def _between(columns: Any, start: Any, stop: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """The part of a row from column `low` to `high`. The two searches go in step, so their loads overlap."""
    length, first, last = stop - start, start, start
    if length == 0:
        return start, stop
    while length > 1:
        half = length // 2
        at_first, at_last = columns[first + half], columns[last + half]
        first, last = first + (half if at_first < low else 0), last + (half if at_last < high else 0)
        length -= half
    return first + (columns[first] < low), last + (columns[last] < high)


@device_function
def _load_term(product: FullProduct, first: Any, ends: Any, stop: Any, place: Any, terms: Any) -> Any:
    """The column and the factors of a term. The lanes' rows of B lie end to end, and `ends` says where."""
    config, owner = product.config, warp_upper_bound(ends, place)
    entry = place + ptx.shuffle(stop - ends, owner)
    col, left, right = np.int32(_EMPTY), product.identity, product.identity
    if place < terms:
        col = product.b.columns[entry]
        if config.fills and config.ring.reads_values:
            left = convert(product.a.values[first + owner], config.ring.dtype)
            right = convert(product.b.values[entry], config.ring.dtype)
    return col, left, right


@device_function
def _enter(product: FullProduct, table: _Table, col: Any, left: Any, right: Any) -> Any:
    """Add each lane's term to its column's sum. Gives whether this lane has made the column's entry."""
    if not product.config.fills:
        return col != _EMPTY and table.insert(col)[1]
    ring, lane, peers = product.config.ring, cuda.threadIdx.x % 32, ptx.match_any(col)
    leads = col != _EMPTY and ptx.lowest_set_bit(peers) == lane
    slot, is_new, term, total, followers = np.int32(0), False, product.identity, product.identity, np.int32(0)
    if col != _EMPTY:
        term = ring.multiply(left, right)
    if leads:
        slot, is_new = table.insert(col)
        total, followers = ring.add(total if is_new else table.sums[slot], term), peers & peers - 1
    while ptx.ballot(followers != 0):  # the first lane with a column adds the others' terms, in their order
        theirs = shuffle(term, ptx.lowest_set_bit(followers), ring.dtype)
        if followers:
            total, followers = ring.add(total, theirs), followers & followers - 1
    if leads:
        table.sums[slot] = total
    cuda.syncwarp()
    return is_new


@device_function
def _store_dense(
    product: FullProduct, table: _Table, row: Any, width: Any, columns: Any, values: Any
) -> None:
    lane, place = cuda.threadIdx.x % 32, np.int32(0)
    for first in rolled_range(0, width, 32):
        col = table.keys[first + lane]
        keeps = ptx.ballot(col != _EMPTY and product.keeps(row, col))
        if keeps >> lane & 1:
            mine = place + ptx.count_bits(keeps & ~(np.int32(-1) << lane))
            columns[mine], values[mine] = col, table.sums[first + lane]
        place += ptx.count_bits(keeps)


@device_function
def _store_sorted(table: _Table, count: Any, columns: Any, values: Any) -> None:
    listed, lane = table.listed, cuda.threadIdx.x % 32
    cuda.syncwarp()
    if count > _FEW:
        _bitonic_sort(listed, count)
    for i in rolled_range(lane, count, 32):
        col, place = listed[i], convert(i, np.int32)
        if count <= _FEW:
            place = np.int32(0)
            for other in range(count):
                place += listed[other] < col
        columns[place], values[place] = col, table.sum_of(col)


@device_function
def _bitonic_sort(keys: Any, count: Any) -> None:
    """A warp sorts keys in shared memory, where there is room up to the next power of two."""
    lane, size, run = cuda.threadIdx.x % 32, convert(2 * _FEW, np.int32), convert(2, np.int32)
    while size < count:
        size *= 2
    for i in rolled_range(count + lane, size, 32):
        keys[i] = _LAST
    while run <= size:
        gap = run // 2
        while gap:
            cuda.syncwarp()
            for pair in rolled_range(lane, size // 2, 32):
                i = 2 * pair - (pair & gap - 1)
                x, y = keys[i], keys[i + gap]
                if (x > y) == (i & run == 0):
                    keys[i], keys[i + gap] = y, x
            gap >>= 1
        run *= 2
    cuda.syncwarp()
