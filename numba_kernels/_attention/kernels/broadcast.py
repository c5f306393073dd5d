"""The gradients of what many scores share: a bias that was broadcast, and the sinks."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.scheduler import AttentionParams
from numba_kernels._attention.kernels.scores import LOG2_E
from numba_kernels._attention.kernels.softmax import exp2
from numba_kernels.device import Matrix, convert, rolled_range, warp_sum

SINK_QUERIES = 256


@cuda.jit
def sink_gradients(params: AttentionParams, lse: Matrix, stats: Matrix, sums: Any) -> None:
    """A block of one warp adds up what `SINK_QUERIES` queries give to their sink's gradient.

    A sink is a key with no value, so its ds is -p * delta. `sums` has a place for each block.
    """
    work, dtype = params.work_tile(cuda.blockIdx.x, SINK_QUERIES), params.features.dtype
    total = convert(math.nan if work.broken else 0, dtype)
    for query in rolled_range(work.row + cuda.threadIdx.x, min(work.row + SINK_QUERIES, work.queries), 32):
        sink = mask_of(work).sink(query)
        if sink != -math.inf:
            exponent = (sink - convert(work.of_queries(lse).pointer(query, 0)[0], dtype)) * LOG2_E
            total -= exp2(exponent, dtype) * work.of_queries(stats).pointer(query, 1)[0]
    total = warp_sum(total)
    if cuda.threadIdx.x == 0:
        sums[cuda.blockIdx.x] = total


@cuda.jit
def fold(out: Any, values: Any, count: Any, width: Any, length: Any) -> None:
    """out[i, j] = the sum of values[i, j::width], in a fixed order. Rows of `values` are `length` long."""
    index = np.int64(cuda.grid(1))
    if index < count:
        row, total = values + index // width * length, convert(0, values.dtype)
        for place in range(index % width, length, width):
            total += row[place]
        out[index] = total
