"""The reduction that ends a split-K product."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._gemm.config import SumTiling
from numba_kernels.device import (
    Divisor,
    Output,
    register_array,
    rolled_range,
    shuffle_xor,
    static_range,
    wait_for_prerequisites,
)

_IN_FLIGHT = 8  # loads, since the kernel does little but wait for them


@cuda.jit
def sum_parts(
    tiling: SumTiling, parts: Any, count: Any, runs: Any, runs_per_row: Divisor, rows: Divisor, out: Output
) -> None:
    """out = epilogue(alpha * the sum of the `count` splits in `parts` + beta * out + bias).

    A thread has a run of 16 bytes; or a warp, where there are many splits and few runs. The order of the
    additions is fixed, so the bits are the same in every call.
    """
    lanes, run = tiling.lanes, 16 // parts.dtype.itemsize
    index, lane = np.int32(cuda.grid(1)) // lanes, cuda.threadIdx.x % lanes
    wait_for_prerequisites()
    if index >= runs:
        return
    total = register_array(run, parts.dtype)
    for first in rolled_range(lane, count, _IN_FLIGHT * lanes):
        values = register_array((_IN_FLIGHT, run), parts.dtype)
        for part in static_range(_IN_FLIGHT):
            if first + part * lanes < count:
                ptx.load_vector(values[part], parts + ((first + part * lanes) * runs + index) * run)
        for part in static_range(_IN_FLIGHT):
            for i in static_range(run):
                total[i] += values[part, i]
    if lanes > 1:
        for level in static_range(5):
            for i in static_range(run):
                total[i] += shuffle_xor(total[i], 1 << level, parts.dtype)
    if lane > 0:
        return
    line, place = runs_per_row.divmod(index)
    member, row = rows.divmod(line)
    mine = out.member(0, member).window(row, place * run)
    if run == 1:
        mine.store(0, 0, total[0])
    else:
        for i in static_range(0, run, 2):
            mine.store_pair(0, i, total[i], total[i + 1])
