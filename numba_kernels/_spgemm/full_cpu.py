"""The full product on the CPU, by Gustavson's method. A bit for each column keeps the rows sorted."""

from itertools import pairwise
from typing import Any

import numpy as np

from .._compiler import native
from .._dtypes import int32
from .._runtime import Tensor, core_count, in_parallel
from ..device._csr import CsrMatrix
from .kernels.gustavson import FullProduct
from .room import Room

_BAND = 2**19  # entries of A, between two chances to interrupt
_FEWEST = 2**12  # entries of A that pay for a thread
_ROWS = 16  # that a worker takes at a time
_WIDEST = 2**20  # columns, past which those that B lacks are left out of the accumulators
_WORD = np.dtype(np.uint64)
# A de Bruijn number times a power of two has different top bits for each power.
_DE_BRUIJN = np.uint64(0x03F79D71B4CB0A89)
_POSITIONS = np.argsort([(int(_DE_BRUIJN) << bit) % 2**64 >> 58 for bit in range(64)])


def _count_loop(excludes: bool) -> Any:
    def loop(
        first: int, last: int, workers: int, a_starts: Any, a_columns: Any,
        b_starts: Any, b_columns: Any, mask_starts: Any, mask_columns: Any, counts: Any, stamps: Any,
    ) -> None:  # fmt: skip
        for top in range(first, last, workers * _ROWS):
            for row in range(top, min(top + _ROWS, last)):
                count = 0
                if excludes:
                    for i in range(mask_starts[row], mask_starts[row + 1]):
                        stamps[mask_columns[i]] = row + 1
                for i in range(a_starts[row], a_starts[row + 1]):
                    for j in range(b_starts[a_columns[i]], b_starts[a_columns[i] + 1]):
                        col = b_columns[j]
                        count += stamps[col] != row + 1
                        stamps[col] = row + 1
                counts[row] = count

    return loop


def _fill_loop(dtype: np.dtype, add: Any, multiply: Any, excludes: bool) -> Any:
    cast, one, shift = dtype.type, np.uint64(1), np.uint64(58)

    def loop(
        first: int, last: int, workers: int, a_starts: Any, a_columns: Any,
        b_starts: Any, b_columns: Any, mask_starts: Any, mask_columns: Any, a_values: Any, b_values: Any,
        starts: Any, columns: Any, values: Any, identity: Any, positions: Any,
        sums: Any, words: Any, groups: Any,
    ) -> None:  # fmt: skip
        """`words` has a bit for each column of the row. In a thin row, `groups` has one for each word."""

        def lowest_set_bit(bits: Any) -> Any:
            return positions[(bits & ~(bits - one)) * _DE_BRUIJN >> shift]

        def store_word(word: Any, place: Any) -> Any:
            bits, words[word] = words[word], 0
            while bits:
                col = 64 * word + lowest_set_bit(bits)
                columns[place], values[place], sums[col] = col, sums[col], identity[0]
                place, bits = place + 1, bits & bits - one
            return place

        for top in range(first, last, workers * _ROWS):
            for row in range(top, min(top + _ROWS, last)):
                low, high, place = 2**31, -1, np.int64(starts[row])
                for i in range(a_starts[row], a_starts[row + 1]):
                    start, stop = b_starts[a_columns[i]], b_starts[a_columns[i] + 1]
                    if start < stop:
                        low, high = min(low, b_columns[start]), max(high, b_columns[stop - 1])
                is_thin = high - low > 128 * (starts[row + 1] - place)
                for i in range(a_starts[row], a_starts[row + 1]):
                    factor = cast(a_values[i])
                    for j in range(b_starts[a_columns[i]], b_starts[a_columns[i] + 1]):
                        col = b_columns[j]
                        sums[col] = cast(add(cast(sums[col]), cast(multiply(factor, cast(b_values[j])))))
                        words[col >> 6] |= one << np.uint64(col & 63)
                        if is_thin:
                            groups[col >> 12] |= one << np.uint64(col >> 6 & 63)
                if excludes:
                    for i in range(mask_starts[row], mask_starts[row + 1]):
                        col = mask_columns[i]
                        words[col >> 6] &= ~(one << np.uint64(col & 63))
                        sums[col] = identity[0]
                if not is_thin:
                    for word in range(low >> 6, (high >> 6) + 1):
                        place = store_word(word, place)
                    continue
                for group in range(low >> 12, (high >> 12) + 1):
                    bits, groups[group] = groups[group], 0
                    while bits:
                        place, bits = store_word(64 * group + lowest_set_bit(bits), place), bits & bits - one

    return loop


def _in_bands(name: str, a: CsrMatrix, loop: Any, scratch: list[Any], after: Any = None) -> None:
    """Each worker has its own arrays of `scratch`, and every so many rows of a band."""
    entries, workers = a.columns.size, len(scratch)
    cuts = np.searchsorted(a.starts.numpy(), range(_BAND, entries, _BAND)).tolist() if entries > _BAND else []

    def work(worker: int, _: int, first: int, last: int) -> None:
        loop(first + worker * _ROWS, last, *scratch[worker])

    for first, last in pairwise([0, *cuts, int(a.count)]):
        in_parallel(name, workers, work, 1, first, last)
        if after:
            after(last)


def _at_least(product: FullProduct) -> int:
    """A row has no fewer entries than any row of B that it meets, less those that are excluded."""
    starts, columns = product.a.starts.numpy(), product.a.columns.numpy()
    filled = np.flatnonzero(np.diff(starts))
    longest = np.maximum.reduceat(np.diff(product.b.starts.numpy())[columns], starts[filled])
    if product.config.excludes:
        longest = np.maximum(longest - np.diff(product.excluded.starts.numpy())[filled], 0)
    return int(longest.sum(dtype=np.int64))


def full_product(product: FullProduct, room: Room, cols: int) -> CsrMatrix:
    ring, excludes, rows = product.config.ring, product.config.excludes, int(product.a.count)
    a, b, mask = product.a, product.b, product.excluded
    if a.columns.size and not room.holds(rows * cols):
        room.check(_at_least(product), is_exact=False)
    used, indices = None, [b.columns, mask.columns]
    if cols > max(_WIDEST, b.columns.size):
        used = np.union1d(b.columns.numpy(), (mask if excludes else b).columns.numpy())
        cols, indices = len(used), [np.searchsorted(used, each.numpy()).astype(np.int32) for each in indices]
    workers = min(core_count(), a.columns.size // _FEWEST + 1)
    shared = workers, a.starts, a.columns, b.starts, indices[0], mask.starts, indices[1]

    starts = np.zeros(rows + 1, np.int32)
    _in_bands(
        "spgemm_count_cpu",
        a,
        native(_count_loop, (excludes,), *shared, starts[1:], later=(int32,)),
        [(np.zeros(cols, int32),) for _ in range(workers)],
        lambda last: room.check(int(starts.sum(dtype=np.int64)), is_exact=last == rows),
    )
    starts.cumsum(out=starts)

    columns, values = np.empty(starts[-1], np.int32), np.empty(starts[-1], ring.dtype)
    factors = [
        x.values.numpy().astype(ring.dtype, copy=False) if ring.reads_values else x.columns for x in (a, b)
    ]
    identity, constants = np.array([product.identity]), (ring.dtype, ring.add, ring.multiply, excludes)
    args = *shared, *factors, starts, columns, values, identity, _POSITIONS
    _in_bands(
        "spgemm_fill_cpu",
        a,
        native(_fill_loop, constants, *args, later=(identity.dtype, _WORD, _WORD)),
        [
            (identity.repeat(cols), np.zeros(cols // 64 + 1, _WORD), np.zeros(cols // 4096 + 1, _WORD))
            for _ in range(workers)
        ],
    )
    columns = columns if used is None else used[columns]
    return CsrMatrix(np.int32(rows), *map(Tensor.of, (starts, columns, values)))
