"""From sorted keys to compressed rows."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels.device import CsrMatrix, convert, csr_key, lower_bound


@cuda.jit
def mark_first_keys(firsts: Any, keys: Any, count: Any, before_first: Any) -> None:
    """Flag each of the sorted keys that differs from the one before it."""
    for i in range(cuda.grid(1), count, cuda.gridsize(1)):
        firsts[i] = keys[i] != (keys[i - 1] if i else before_first)


@cuda.jit
def gather_pattern(rows: CsrMatrix, keys: Any, count: Any, places: Any) -> None:
    """Thread i finds the start of row i, and stores key i's column unless it is a repeat."""
    i = cuda.grid(1)
    if i <= rows.count:
        rows.starts[i] = places[lower_bound(keys, np.int32(0), count, csr_key(i, 0))]
    if i < count and places[i + 1] > places[i]:
        rows.columns[places[i]] = np.int32(keys[i] & 0x7FFFFFFF)


@cuda.jit
def gather_values(gathered: Any, keys: Any, count: Any, places: Any, origins: Any, values: Any) -> None:
    """Thread i adds up the run of equal keys that begins at i, if one does."""
    i = cuda.grid(1)
    if i < count and places[i + 1] > places[i]:
        total, repeat = values[origins[i]], i + 1
        while repeat < count and keys[repeat] == keys[i]:
            total, repeat = convert(total + values[origins[repeat]], values.dtype), repeat + 1
        gathered[places[i]] = total


@cuda.jit
def transposed_keys(keys: Any, rows: CsrMatrix, count: Any) -> None:
    """Give each entry the key of its place in the transpose."""
    i = np.int32(cuda.grid(1))
    if i < count:
        keys[i] = csr_key(rows.columns[i], rows.row_of(i))


@cuda.jit
def compress_keys(rows: CsrMatrix, keys: Any, count: Any) -> None:
    """Thread i finds the start of row i, and stores key i's column. The keys are sorted by their rows."""
    i = cuda.grid(1)
    if i <= rows.count:
        rows.starts[i] = lower_bound(keys, np.int32(0), count, csr_key(i, 0))
    if i < count:
        rows.columns[i] = np.int32(keys[i] & 0x7FFFFFFF)


@cuda.jit
def gather(gathered: Any, values: Any, origins: Any, count: Any, last: Any) -> None:
    """gathered = values[minimum(origins, last)]"""
    i = cuda.grid(1)
    if i < count:
        gathered[i] = values[min(origins[i], last)]


@cuda.jit
def gather_kept(kept: CsrMatrix, rows: CsrMatrix, count: Any, places: Any) -> None:
    """Copy the entries that are kept. `places` has the prefix sums of their flags."""
    i = cuda.grid(1)
    if i <= rows.count:
        kept.starts[i] = places[rows.starts[i]]
    if i < count and places[i + 1] > places[i]:
        kept.columns[places[i]], kept.values[places[i]] = rows.columns[i], rows.values[i]
