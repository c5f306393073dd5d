"""Building, transposing and filtering `Rows` where the backend computes.

An entry's key is `row << 32 | column`, so that sorting keys gives the order of compressed rows.
"""

from typing import Any

import numpy as np
from numba import cuda

from .._compiler import convert, device_function
from .._dtypes import bool_, int32, int64
from .._runtime import Call, Tensor
from ..device._reductions import lower_bound
from ..ptx import thread_index
from .rows import Rows, rows_of_scipy, scipy_of_rows
from .sorting import prefix_sums, sort

NO_ENTRY = np.int64(-1)  # a key that `assemble` leaves out


@device_function
def key_of(row: Any, col: Any) -> Any:
    return np.int64(row) << 32 | np.int64(col)


@device_function
def position_of(key: Any) -> tuple[Any, Any]:
    return np.int32(key >> 32), np.int32(key & 0x7FFFFFFF)


@cuda.jit
def mark_first_keys(firsts: Any, keys: Any, count: Any) -> None:
    i = thread_index()
    if i < count:
        firsts[i] = keys[i] != (keys[i - 1] if i else NO_ENTRY)


@cuda.jit
def gather_entries(rows: Rows, keys: Any, count: Any, places: Any, origins: Any, values: Any) -> None:
    """Thread i finds the start of row i, and adds up the run of equal keys that begins at i, if one does."""
    i = thread_index()
    if i <= rows.count:
        rows.starts[i] = places[lower_bound(keys, np.int64(0), count, key_of(i, 0))]
    if i < count and places[i + 1] > places[i]:
        total, repeat = values[origins[i]], i + 1
        while repeat < count and keys[repeat] == keys[i]:
            total, repeat = convert(total + values[origins[repeat]], values.dtype), repeat + 1
        rows.columns[places[i]], rows.values[places[i]] = position_of(keys[i])[1], total


def _last(call: Call, tensor: Tensor) -> int:
    return int(call.to_host(tensor.part(tensor.size - 1, tensor.size))[0])


def _empty_rows(call: Call, count: int, entries: int, dtype: np.dtype) -> Rows:
    arrays = call.empty((count + 1,), int32), call.empty((entries,), int32), call.empty((entries,), dtype)
    return Rows(np.int32(count), *arrays)


def assemble(call: Call, count: int, keys: Tensor, values: Tensor, distinct: bool = False) -> Rows:
    """`count` rows from keys in any order; repeats add up. Unless the keys are `distinct`, this waits."""
    keys, origins = sort(call, keys)
    firsts = call.empty(keys.shape, bool_)
    call.each(mark_first_keys, keys.size, firsts, keys, np.int64(keys.size))
    places = prefix_sums(call, firsts)
    rows = _empty_rows(call, count, keys.size if distinct else _last(call, places), values.dtype)
    call.each(
        gather_entries, max(keys.size, count + 1), rows, keys, np.int64(keys.size), places, origins, values
    )
    return rows


@cuda.jit
def transposed_keys(keys: Any, rows: Rows, count: Any) -> None:
    i = thread_index()
    if i < count:
        keys[i] = key_of(rows.columns[i], rows.row_of(i))


def transpose(call: Call, rows: Rows, cols: int) -> Rows:
    if call.backend == "cpu":
        return rows_of_scipy(scipy_of_rows(rows, cols).T.tocsr())
    keys = call.empty(rows.columns.shape, int64)
    call.each(transposed_keys, keys.size, keys, rows, np.int64(keys.size))
    return assemble(call, cols, keys, rows.values, distinct=True)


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
    kept = _empty_rows(call, int(rows.count), _last(call, places), rows.values.dtype)
    call.each(gather_kept, max(flags.size, int(rows.count) + 1), kept, rows, np.int64(flags.size), places)
    return kept
