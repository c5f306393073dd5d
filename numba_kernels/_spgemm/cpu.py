"""The masked product on the CPU. Every sum is formed from left to right."""

from typing import Any

import numpy as np

from .._compiler import native
from .._runtime import core_count, in_parallel
from .._sparse.rows import tensors_of
from .config import SKEW
from .kernels.product import MaskedProduct

_WIDEST_MARKED = 2**24  # columns
_FEWEST = 2**12  # entries that pay for a thread


def _masked_loop(
    dtype: np.dtype, mask_dtype: np.dtype, add: Any, multiply: Any, select: Any, counts: bool
) -> Any:
    cast, as_mask, selects_all = dtype.type, mask_dtype.type, select is None

    def loop(
        worker: int, workers: int, marks: Any, width: int, first: int, last: int, rows: int,
        a_starts: Any, a_columns: Any, a_values: Any,
        b_starts: Any, b_columns: Any, b_values: Any,
        mask_starts: Any, mask_columns: Any, mask_values: Any,
        out: Any, found: Any,
    ) -> None:  # fmt: skip
        """A worker's pieces of the entries. Where it pays, `marks` has 1 + each column's place in A."""

        def skip_to(columns: Any, low: Any, high: Any, key: Any) -> Any:
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if columns[middle] < key else (low, middle)
            return low

        piece = (last - first) // (32 * workers) + 1
        start, stop, row = first + worker * piece, 0, 0
        while start < last:
            if start >= stop:
                stop, row = min(start + piece, last), skip_to(mask_starts, row, rows, start + 1) - 1
            end, a_start, a_end = min(mask_starts[row + 1], stop), a_starts[row], a_starts[row + 1]
            is_marked = end - start > 1 and a_start < a_end and a_columns[a_end - 1] < width
            for i in range(a_start, a_end if is_marked else a_start):
                marks[a_columns[i]] = 1 if counts else i + 1
            for entry in range(start, end):
                if not selects_all and not select(as_mask(mask_values[entry])):
                    continue
                i, j, b_end = a_start, b_starts[mask_columns[entry]], b_starts[mask_columns[entry] + 1]
                search_a, search_b = a_end - i > SKEW * (b_end - j), b_end - j > SKEW * (a_end - i)
                result, hits = cast(out[entry]), 0
                if is_marked and not search_b and j < b_end and b_columns[b_end - 1] < width:
                    for k in range(j, b_end):
                        mark = marks[np.uint32(b_columns[k])]
                        hits += int(mark) if counts else int(mark != 0)
                        if not counts and mark:
                            result = cast(
                                add(result, cast(multiply(cast(a_values[mark - 1]), cast(b_values[k]))))
                            )
                    j = b_end
                while i < a_end and j < b_end:
                    a_col, b_col = a_columns[i], b_columns[j]
                    hits += a_col == b_col
                    if not counts and a_col == b_col:
                        result = cast(add(result, cast(multiply(cast(a_values[i]), cast(b_values[j])))))
                    i, j = i + (a_col <= b_col), j + (b_col <= a_col)
                    if search_a and a_col < b_col:
                        i = skip_to(a_columns, i, a_end, b_col)
                    if search_b and b_col < a_col:
                        j = skip_to(b_columns, j, b_end, a_col)
                out[entry], found[entry] = cast(add(result, cast(hits))) if counts else result, hits > 0
            for i in range(a_start, a_end if is_marked else a_start):
                marks[a_columns[i]] = 0
            start, row = (end, row + 1) if end < stop else (end + (workers - 1) * piece, row)

    return loop


def masked_product(product: MaskedProduct, first: int, last: int) -> None:
    config, out, found = product.config, product.out.numpy(), product.found.numpy()
    out[first:last], found[first:last] = product.init, False
    arrays = [tensor.numpy() for rows in (product.a, product.b, product.mask) for tensor in tensors_of(rows)]
    if not config.reads_values:  # any numbers will do, and complex ones could not be cast
        arrays[2], arrays[5] = arrays[1], arrays[4]
    constants = (
        config.dtype,
        arrays[8].dtype,
        config.add,
        config.multiply,
        config.select,
        not config.reads_values,
    )
    width = min(_width(*arrays[:2], *arrays[3:5]), _WIDEST_MARKED)

    workers = min(core_count(), (last - first) // _FEWEST + 1)
    marks = np.zeros(
        (workers, width), np.int32 if config.reads_values else np.uint8
    )  # untouched pages are free
    others = width, first, last, int(product.mask.count), *arrays, out, found
    loops = [native(_masked_loop, constants, own, *others) for own in marks]
    in_parallel("masked_cpu", workers, lambda worker, _: loops[worker](worker, workers))


def _width(a_starts: np.ndarray, a_columns: np.ndarray, b_starts: np.ndarray, b_columns: np.ndarray) -> int:
    """One more than the highest column, which is the last of some row."""
    pairs = (a_starts, a_columns), (b_starts, b_columns)
    return 1 + max(
        (int(columns[starts[1:] - 1].max()) for starts, columns in pairs if len(columns)), default=0
    )
