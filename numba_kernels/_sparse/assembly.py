"""Building, transposing and filtering `Rows` where the backend computes.

An entry's key is `row << 32 | column`, so that sorting keys gives the order of compressed rows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from .._compiler import convert, device_function
from .._dtypes import bool_, int32, int64
from .._runtime import Call, Tensor
from ..device._reductions import lower_bound
from ..ptx import thread_index
from .rows import Rows, rows_of_scipy, scipy_of_rows
from .scans import last_of, prefix_sums
from .sorting import sort


@device_function
def key_of(row: Any, col: Any) -> Any:
    return np.int64(row) << 32 | np.int64(col)


@cuda.jit
def mark_first_keys(firsts: Any, keys: Any, count: Any, before_first: Any) -> None:
    i = thread_index()
    if i < count:
        firsts[i] = keys[i] != (keys[i - 1] if i else before_first)


@cuda.jit
def gather_pattern(rows: Rows, keys: Any, count: Any, places: Any) -> None:
    """Thread i finds the start of row i, and stores key i's column unless it is a repeat."""
    i = thread_index()
    if i <= rows.count:
        rows.starts[i] = places[lower_bound(keys, np.int32(0), count, key_of(i, 0))]
    if i < count and places[i + 1] > places[i]:
        rows.columns[places[i]] = np.int32(keys[i] & 0x7FFFFFFF)


@cuda.jit
def gather_values(gathered: Any, keys: Any, count: Any, places: Any, origins: Any, values: Any) -> None:
    """Thread i adds up the run of equal keys that begins at i, if one does."""
    i = thread_index()
    if i < count and places[i + 1] > places[i]:
        total, repeat = values[origins[i]], i + 1
        while repeat < count and keys[repeat] == keys[i]:
            total, repeat = convert(total + values[origins[repeat]], values.dtype), repeat + 1
        gathered[places[i]] = total


def _empty_rows(call: Call, count: int, entries: int, dtype: np.dtype) -> Rows:
    arrays = call.empty((count + 1,), int32), call.empty((entries,), int32), call.empty((entries,), dtype)
    return Rows(np.int32(count), *arrays)


def _places(call: Call, keys: Tensor, before_first: int) -> Tensor:
    firsts = call.empty(keys.shape, bool_)
    call.each(mark_first_keys, keys.size, firsts, keys, np.int32(keys.size), np.int64(before_first))
    return prefix_sums(call, firsts)


def assemble(
    call: Call,
    shape: tuple[int, int],
    write: Callable[[Tensor], None],
    values: Tensor,
    distinct: bool = False,
) -> Rows:
    """Rows from the keys that `write` gives these values. Repeats add up; unless `distinct`, this waits.

    With 1 for the shape's columns, each row's keys must be in order already.
    """
    keys, origins, count = (
        call.empty(values.shape, int64),
        call.empty(values.shape, int32),
        np.int32(values.size),
    )
    sort(call, write, keys, *shape, origins)
    places = _places(call, keys, -1)
    rows = _empty_rows(call, shape[0], keys.size if distinct else last_of(call, places), values.dtype)
    call.each(gather_pattern, max(keys.size, shape[0] + 1), rows, keys, count, places)
    call.each(gather_values, keys.size, rows.values, keys, count, places, origins, values)
    return rows


def assemble_pattern(call: Call, count: int, keys: Tensor) -> Rows:
    """A square matrix with no values from sorted keys, without repeats and 0. It outlives any scope."""
    places = _places(call, keys, 0)
    starts, columns = (call.empty((n,), int32, lasting=True) for n in (count + 1, last_of(call, places)))
    rows = Rows(np.int32(count), starts, columns, columns)
    call.each(gather_pattern, max(keys.size, count + 1), rows, keys, np.int32(keys.size), places)
    return rows


@cuda.jit
def transposed_keys(keys: Any, rows: Rows, count: Any) -> None:
    i = np.int32(thread_index())
    if i < count:
        keys[i] = key_of(rows.columns[i], rows.row_of(i))


def transpose(call: Call, rows: Rows, cols: int) -> Rows:
    if call.backend == "cpu":
        return rows_of_scipy(scipy_of_rows(rows, cols).T.tocsr())

    def write(keys: Tensor) -> None:
        call.each(transposed_keys, keys.size, keys, rows, np.int32(keys.size))

    return assemble(call, (cols, 1), write, rows.values, distinct=True)


@cuda.jit
def gather_kept(kept: Rows, rows: Rows, count: Any, places: Any) -> None:
    i = thread_index()
    if i <= rows.count:
        kept.starts[i] = places[rows.starts[i]]
    if i < count and places[i + 1] > places[i]:
        kept.columns[places[i]], kept.values[places[i]] = rows.columns[i], rows.values[i]


def keep_only(call: Call, rows: Rows, flags: Tensor) -> Rows:
    """The entries whose flag is set. This waits for their number."""
    if call.backend == "cpu":
        keep = flags.numpy()
        starts = np.concatenate([[0], np.cumsum(keep)]).astype(np.int32)[rows.starts.numpy()]
        return Rows(
            rows.count, *map(Tensor.of, (starts, rows.columns.numpy()[keep], rows.values.numpy()[keep]))
        )
    places = prefix_sums(call, flags)
    kept = _empty_rows(call, int(rows.count), last_of(call, places), rows.values.dtype)
    call.each(gather_kept, max(flags.size, int(rows.count) + 1), kept, rows, np.int64(flags.size), places)
    return kept
