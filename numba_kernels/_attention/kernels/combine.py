"""Joining results over disjoint sets of keys: the second half of split-KV."""

import math
from typing import Any

from numba import cuda

from numba_kernels._attention.config import MergeTiling
from numba_kernels._attention.kernels.gradients import read_run
from numba_kernels._attention.kernels.scores import LOG2_E
from numba_kernels._attention.kernels.softmax import exp2, finite_or_zero, inverse_or_zero, log
from numba_kernels.device import (
    Matrix,
    convert,
    register_array,
    rolled_range,
    static_range,
    wait_for_prerequisites,
)


@cuda.jit
def merge_parts(
    tiling: MergeTiling,
    outs: Any,
    lses: Any,
    num_splits: Any,
    rows: Any,
    heads: Any,
    out: Matrix,
    lse: Matrix,
) -> None:
    """out = the sum of exp(lses[i] - lse) * outs[i], where lse is the log of the sum of exp(lses[i]).

    A thread forms `tiling.run` neighbouring elements, by an online softmax over the splits. `outs` and `lses`
    are contiguous, of shapes (splits, rows, columns) and (splits, rows).
    """
    width, dtype, run, in_flight = max(out.cols, 1), lses.dtype, tiling.run, tiling.in_flight
    row, col = cuda.grid(1) * run // width, cuda.grid(1) * run % width
    wait_for_prerequisites()
    if row >= rows:
        return
    highest, total, sums = convert(-math.inf, dtype), convert(0, dtype), register_array(run, dtype)
    for first in rolled_range(0, num_splits, in_flight):
        logs, values = register_array(in_flight, dtype), register_array((in_flight, run), outs.dtype)
        for i in static_range(in_flight):  # no branch, so that all the loads go out at once
            place = min(first + i, num_splits - 1) * rows + row
            read_run(values[i], outs + (place * width + col))
            logs[i] = lses[place]
            logs[i] = logs[i] if first + i < num_splits else -math.inf
        before = highest
        for i in static_range(in_flight):
            highest = max(highest, logs[i])
        correction = exp2((before - finite_or_zero(highest)) * LOG2_E, dtype)
        total *= correction
        for j in static_range(run):
            sums[j] *= correction
        for i in static_range(in_flight):
            weight = exp2((logs[i] - finite_or_zero(highest)) * LOG2_E, dtype)
            total += weight
            for j in static_range(run):
                sums[j] += 0 if logs[i] == -math.inf else weight * convert(values[i, j], dtype)
    flat_head, query = row // out.rows, row % out.rows
    batch, head = flat_head // heads, flat_head % heads
    for j in static_range(run):
        if col + j < out.cols:
            out.member(batch, head).pointer(query, col + j)[0] = sums[j] * inverse_or_zero(total, dtype)
    if col == 0 and lse.cols:
        lse.member(batch, head).pointer(query, 0)[0] = highest + log(total)
