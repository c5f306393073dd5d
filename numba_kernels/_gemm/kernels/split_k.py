"""The second half of a product whose k was split."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._compiler import rolled_range
from numba_kernels.device import register_array, static_range
from numba_kernels.device._numbers import Divisor
from numba_kernels.device._output import Output
from numba_kernels.device._overlap import wait_for_last_kernel

_IN_FLIGHT = 8  # loads, since the kernel does little but wait for them


@cuda.jit
def sum_parts(parts: Any, count: Any, runs: Any, runs_per_row: Divisor, rows: Divisor, out: Output) -> None:
    """A thread adds up the `count` parts of 16 bytes, always in the same order, and ends the product."""
    index, run = np.int32(ptx.thread_index()), 16 // parts.dtype.itemsize
    wait_for_last_kernel()
    if index >= runs:
        return
    total = register_array(run, parts.dtype)
    for first in rolled_range(0, count, _IN_FLIGHT):
        values = register_array((_IN_FLIGHT, run), parts.dtype)
        for part in static_range(_IN_FLIGHT):
            if first + part < count:
                ptx.load_vector(values[part], parts + ((first + part) * runs + index) * run)
        for part in static_range(_IN_FLIGHT):
            for i in static_range(run):
                total[i] += values[part, i]
    line, place = runs_per_row.split(index)
    member, row = rows.split(line)
    mine = out.member(0, member).window(row, place * run)
    if run == 1:
        mine.store(0, 0, total[0])
    else:
        for i in static_range(0, run, 2):
            mine.store_pair(0, i, total[i], total[i + 1])
