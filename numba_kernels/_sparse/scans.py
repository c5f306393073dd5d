"""Sums and prefix sums by kernels."""

import numpy as np

from .._dtypes import int32, int64
from .._runtime import Call, Tensor, as_int64
from .kernels.scans import CHUNK, scan_chunks, sum_chunks


def _chunk_sums(call: Call, values: Tensor, dtype: np.dtype) -> Tensor:
    sums = call.empty((values.size // CHUNK + 1,), dtype)
    call.each(sum_chunks, 32 * sums.size, sums, values, as_int64(values.size))
    return sums


def total(call: Call, values: Tensor) -> int:
    """The sum of integers, which is waited for."""
    if call.backend == "cpu":
        return int(values.numpy().sum(dtype=np.int64))
    return last_of(call, sum_into(call, values, call.empty((1,), int64)))


def sum_into(call: Call, values: Tensor, target: Tensor) -> Tensor:
    while values.size >= CHUNK:
        values = _chunk_sums(call, values, int64)
    call.each(sum_chunks, 32, target, values, as_int64(values.size))
    return target


def last_of(call: Call, values: Tensor) -> int:
    """This waits."""
    return int(call.to_host(values.part(values.size - 1, values.size))[0])


def prefix_sums(call: Call, values: Tensor) -> Tensor:
    """For each position, the one past the end included, the sum of the values before it, as int32."""
    before = call.empty((values.size + 1,), int32)
    before_chunk = before if values.size < CHUNK else prefix_sums(call, _chunk_sums(call, values, int32))
    call.each(
        scan_chunks, 32 * (values.size // CHUNK + 1), before, values, as_int64(values.size), before_chunk
    )
    return before
