"""Sums and prefix sums by kernels."""

from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import convert, device_function, static_range
from .._dtypes import int32, int64
from .._runtime import Call, Tensor
from ..device._reductions import warp_prefix_sum

_TURNS = 16
_CHUNK = 32 * _TURNS  # elements that one warp has


@device_function
def _read_chunk(held: ptx.RegisterArray, values: Any, first: Any, count: Any) -> None:
    for turn in static_range(_TURNS):
        if first + 32 * turn < count:
            held[turn] = values[first + 32 * turn]


@cuda.jit
def sum_chunks(sums: Any, values: Any, count: Any) -> None:
    chunk, lane = ptx.thread_index() // 32, cuda.threadIdx.x % 32
    if chunk * _CHUNK <= count:
        held, mine = ptx.register_array(_TURNS, sums.dtype), convert(0, sums.dtype)
        _read_chunk(held, values, chunk * _CHUNK + lane, count)
        for turn in static_range(_TURNS):
            mine += held[turn]
        mine = warp_prefix_sum(mine)
        if lane == 31:
            sums[chunk] = mine


@cuda.jit
def scan_chunks(before: Any, values: Any, count: Any, before_chunk: Any) -> None:
    chunk, lane = ptx.thread_index() // 32, cuda.threadIdx.x % 32
    if chunk * _CHUNK <= count:
        held, first = ptx.register_array(_TURNS, int32), chunk * _CHUNK
        _read_chunk(held, values, first + lane, count)
        carried = before_chunk[chunk] if chunk else 0
        for turn in static_range(_TURNS):
            if first + 32 * turn <= count:
                through = carried + warp_prefix_sum(held[turn])
                if first + 32 * turn + lane <= count:
                    before[first + 32 * turn + lane] = through - held[turn]
                carried = ptx.shuffle(through, 31)


def _chunk_sums(call: Call, values: Tensor, dtype: np.dtype) -> Tensor:
    sums = call.empty((values.size // _CHUNK + 1,), dtype)
    call.each(sum_chunks, 32 * sums.size, sums, values, np.int64(values.size))
    return sums


def total(call: Call, values: Tensor) -> int:
    """The sum of integers, which is waited for."""
    if call.backend == "cpu":
        return int(values.numpy().sum(dtype=np.int64))
    while values.size != 1:
        values = _chunk_sums(call, values, int64)
    return last_of(call, values)


def last_of(call: Call, values: Tensor) -> int:
    """This waits."""
    return int(call.to_host(values.part(values.size - 1, values.size))[0])


def prefix_sums(call: Call, values: Tensor) -> Tensor:
    """For each position, the one past the end included, the sum of the values before it, as int32."""
    before = call.empty((values.size + 1,), int32)
    before_chunk = before if values.size < _CHUNK else prefix_sums(call, _chunk_sums(call, values, int32))
    call.each(
        scan_chunks, 32 * (values.size // _CHUNK + 1), before, values, np.int64(values.size), before_chunk
    )
    return before
