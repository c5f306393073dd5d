"""Sums, prefix sums and sorting by kernels, so that a matrix on the GPU never visits the host."""

from typing import Any

import numpy as np
from numba import cuda

from .._compiler import convert
from .._dtypes import int32, int64
from .._runtime import Call, Tensor
from ..device._reductions import lower_bound
from ..ptx import thread_index

_CHUNK = 32  # elements that one thread adds up


@cuda.jit
def sum_chunks(sums: Any, values: Any, count: Any) -> None:
    first = thread_index() * _CHUNK
    if first <= count:
        total = convert(0, sums.dtype)
        for i in range(first, min(first + _CHUNK, count)):
            total += values[i]
        sums[thread_index()] = total


@cuda.jit
def scan_chunks(before: Any, values: Any, count: Any, before_chunk: Any) -> None:
    first = thread_index() * _CHUNK
    if first <= count:
        total = before_chunk[thread_index()] if first else convert(0, before.dtype)
        for i in range(first, min(first + _CHUNK, count + 1)):
            before[i] = total
            if i < count:
                total += values[i]


def _chunk_sums(call: Call, values: Tensor, dtype: np.dtype) -> Tensor:
    sums = call.empty((values.size // _CHUNK + 1,), dtype)
    call.each(sum_chunks, sums.size, sums, values, np.int64(values.size))
    return sums


def total(call: Call, values: Tensor) -> int:
    """The sum of integers, which is waited for."""
    while values.size != 1:
        values = _chunk_sums(call, values, int64)
    return int(call.to_host(values)[0])


def prefix_sums(call: Call, values: Tensor) -> Tensor:
    """For each position, the one past the end included, the sum of the values before it, as int32."""
    before = call.empty((values.size + 1,), int32)
    before_chunk = before if values.size < _CHUNK else prefix_sums(call, _chunk_sums(call, values, int32))
    call.each(scan_chunks, values.size // _CHUNK + 1, before, values, np.int64(values.size), before_chunk)
    return before


@cuda.jit
def merge_runs(merged: Any, merged_origins: Any, keys: Any, origins: Any, count: Any, width: Any) -> None:
    """Merge sorted runs of `width` in pairs: a key moves on by its rank in the other run."""
    i = thread_index()
    if i < count:
        first = i & -(2 * width)
        middle, stop = min(first + width, count), min(first + 2 * width, count)
        if i < middle:
            place = i + lower_bound(keys, middle, stop, keys[i]) - middle
        else:  # after the equal keys of the left run, which keeps the sort stable
            place = i + lower_bound(keys, first, middle, keys[i] + 1) - middle
        merged[place], merged_origins[place] = keys[i], origins[i] if width > 1 else i


def sort(call: Call, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The int64 keys in rising order, and where each came from. The sort is stable, and uses `keys` up."""
    current = keys, call.empty(keys.shape, int32)
    spare = call.empty(keys.shape, int64), call.empty(keys.shape, int32)
    for level in range(max((keys.size - 1).bit_length(), 1)):
        call.each(merge_runs, keys.size, *spare, *current, np.int64(keys.size), np.int64(1 << level))
        current, spare = spare, current
    return current
