"""Sums and prefix sums, a warp for each chunk."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels.device import (
    RegisterArray,
    convert,
    device_function,
    register_array,
    static_range,
    warp_prefix_sum,
)

_TURNS = 16
CHUNK = 32 * _TURNS  # elements that one warp has


@device_function
def _read_chunk(held: RegisterArray, values: Any, first: Any, count: Any) -> None:
    for turn in static_range(_TURNS):
        if first + 32 * turn < count:
            held[turn] = values[first + 32 * turn]


@cuda.jit
def sum_chunks(sums: Any, values: Any, count: Any) -> None:
    """A warp adds up one chunk of the values."""
    chunk, lane = cuda.grid(1) // 32, cuda.threadIdx.x % 32
    if chunk * CHUNK <= count:
        held, mine = register_array(_TURNS, sums.dtype), convert(0, sums.dtype)
        _read_chunk(held, values, chunk * CHUNK + lane, count)
        for turn in static_range(_TURNS):
            mine += held[turn]
        mine = warp_prefix_sum(mine)
        if lane == 31:
            sums[chunk] = mine


@cuda.jit
def scan_chunks(before: Any, values: Any, count: Any, before_chunk: Any) -> None:
    """A warp writes the exclusive prefix sums of one chunk, given the sum of all the chunks before it."""
    chunk, lane = cuda.grid(1) // 32, cuda.threadIdx.x % 32
    if chunk * CHUNK <= count:
        held, first = register_array(_TURNS, np.int32), chunk * CHUNK
        _read_chunk(held, values, first + lane, count)
        carried = before_chunk[chunk] if chunk else 0
        for turn in static_range(_TURNS):
            if first + 32 * turn <= count:
                through = carried + warp_prefix_sum(held[turn])
                if first + 32 * turn + lane <= count:
                    before[first + 32 * turn + lane] = through - held[turn]
                carried = ptx.shuffle(through, 31)
