"""Building, transposing and filtering `CsrMatrix` where the backend computes.

An entry's key is `row << 32 | column`, so that sorting keys gives the order of compressed rows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._compiler import ceil_div
from .._dtypes import bool_, int32, int64
from .._runtime import Call, Tensor, as_int32, maximum, prepared
from ..device._csr import CsrMatrix
from .kernels.assembly import (
    compress_keys,
    gather,
    gather_kept,
    gather_pattern,
    gather_values,
    mark_first_keys,
    transposed_keys,
)
from .rows import rows_of_scipy, scipy_of_rows
from .scans import last_of, prefix_sums
from .sorting import sort


def empty_rows(call: Call, count: int, entries: int, dtype: np.dtype) -> CsrMatrix:
    arrays = call.empty((count + 1,), int32), call.empty((entries,), int32), call.empty((entries,), dtype)
    return CsrMatrix(np.int32(count), *arrays)


def _places(call: Call, keys: Tensor, before_first: int) -> Tensor:
    firsts = call.empty(keys.shape, bool_)
    threads = ceil_div(keys.size, 8)  # a thread for each key would take longer to start than to run
    call.each(mark_first_keys, threads, firsts, keys, as_int32(keys.size), np.int64(before_first))
    return prefix_sums(call, firsts)


def assemble(
    call: Call,
    shape: tuple[int, int],
    write: Callable[[Tensor], None],
    values: Tensor,
    rows: CsrMatrix | None = None,
) -> CsrMatrix:
    """Rows from the keys that `write` gives these values. Repeats add up, and their count is waited for.

    Keys that are known to be distinct go into `rows` instead, with no wait.
    With 1 for the shape's columns, each row's keys must be in order already.
    """
    keys, origins, count = (
        call.empty(values.shape, int64),
        call.empty(values.shape, int32),
        as_int32(values.size),
    )
    sort(call, write, keys, *shape, origins)
    places = _places(call, keys, -1)
    rows = rows or empty_rows(call, shape[0], last_of(call, places), values.dtype)
    call.each(gather_pattern, maximum(keys.size, shape[0] + 1), rows, keys, count, places)
    call.each(gather_values, keys.size, rows.values, keys, count, places, origins, values)
    return rows


def assemble_pattern(call: Call, count: int, keys: Tensor) -> CsrMatrix:
    """A square matrix with no values from sorted keys, without repeats and 0. It outlives any scope."""
    places = _places(call, keys, 0)
    starts = call.empty((count + 1,), int32, lasting=True)
    columns = call.empty((last_of(call, places),), int32, lasting=True)
    rows = CsrMatrix(np.int32(count), starts, columns, columns)
    call.each(gather_pattern, max(keys.size, count + 1), rows, keys, np.int32(keys.size), places)
    return rows


def transposition(call: Call, rows: CsrMatrix, cols: int) -> CsrMatrix:
    """The transpose's pattern. Its values say which of the given entries each one is."""
    if call.backend == "cpu":
        numbers = Tensor.of(np.arange(rows.columns.size, dtype=np.int32))
        return rows_of_scipy(scipy_of_rows(replace(rows, values=numbers), cols).T.tocsr())
    _fill_transposition(call, rows, turned := empty_rows(call, cols, rows.columns.size, int32))
    return turned


@prepared
def _fill_transposition(call: Call, rows: CsrMatrix, turned: CsrMatrix) -> None:
    keys, count, cols = (
        call.empty(rows.columns.shape, int64),
        as_int32(rows.columns.size),
        turned.count.item(),
    )
    sort(
        call,
        lambda into: call.each(transposed_keys, keys.size, into, rows, count),
        keys,
        cols,
        1,
        turned.values,
    )
    call.each(compress_keys, maximum(keys.size, cols + 1), turned, keys, count)


def with_values_of(call: Call, turned: CsrMatrix, values: Tensor) -> CsrMatrix:
    """The transpose, from a `transposition` and the values in their first order."""
    if call.backend == "cpu":
        return replace(turned, values=Tensor.of(values.numpy().take(turned.values.numpy())))
    return replace(
        turned, values=gather_from(call, call.empty(values.shape, values.dtype), values, turned.values)
    )


def gather_from(call: Call, target: Tensor, values: Tensor, origins: Tensor) -> Tensor:
    call.each(gather, target.size, target, values, origins, as_int32(target.size), as_int32(values.size - 1))
    return target


def transpose(call: Call, rows: CsrMatrix, cols: int) -> CsrMatrix:
    if call.backend == "cpu":
        return rows_of_scipy(scipy_of_rows(rows, cols).T.tocsr())
    return with_values_of(call, transposition(call, rows, cols), rows.values)


def keep_only(call: Call, rows: CsrMatrix, flags: Tensor) -> CsrMatrix:
    """The entries whose flag is set. This waits for their number."""
    if call.backend == "cpu":
        keep = flags.numpy()
        starts = np.concatenate([[0], np.cumsum(keep)]).astype(np.int32)[rows.starts.numpy()]
        return CsrMatrix(
            rows.count, *map(Tensor.of, (starts, rows.columns.numpy()[keep], rows.values.numpy()[keep]))
        )
    places = prefix_sums(call, flags)
    kept = empty_rows(call, int(rows.count), last_of(call, places), rows.values.dtype)
    call.each(gather_kept, max(flags.size, int(rows.count) + 1), kept, rows, np.int64(flags.size), places)
    return kept
