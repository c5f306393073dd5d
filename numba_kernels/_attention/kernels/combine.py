"""Joining results over disjoint sets of keys: the second half of split-KV."""

import math
from typing import Any

from numba import cuda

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

_IN_FLIGHT_BYTES = 128  # of each of the two arrays, since the kernel does little but wait for its loads


@cuda.jit
def merge_parts(
    outs: Any, lses: Any, num_splits: Any, rows: Any, heads: Any, out: Matrix, lse: Matrix
) -> None:
    """out = the sum of exp(lses[i] - lse) * outs[i], where lse is the log of the sum of exp(lses[i]).

    A thread forms one element, by an online softmax over the splits. `outs` and `lses` are contiguous, of
    shapes (splits, rows, columns) and (splits, rows).
    """
    width, dtype, in_flight = max(out.cols, 1), lses.dtype, _IN_FLIGHT_BYTES // lses.dtype.itemsize
    row, col = cuda.grid(1) // width, cuda.grid(1) % width
    wait_for_prerequisites()
    if row >= rows:
        return
    highest, total, value = convert(-math.inf, dtype), convert(0, dtype), convert(0, dtype)
    for first in rolled_range(0, num_splits, in_flight):
        logs, values = register_array(in_flight, dtype), register_array(in_flight, dtype)
        for i in static_range(in_flight):
            place = (
                min(first + i, num_splits - 1) * rows + row
            )  # no branch, so that all the loads go out at once
            logs[i], values[i] = lses[place], outs[place * width + col]
            logs[i] = logs[i] if first + i < num_splits else -math.inf
        before = highest
        for i in static_range(in_flight):
            highest = max(highest, logs[i])
        correction = exp2((before - finite_or_zero(highest)) * LOG2_E, dtype)
        total, value = total * correction, value * correction
        for i in static_range(in_flight):
            weight = exp2((logs[i] - finite_or_zero(highest)) * LOG2_E, dtype)
            total, value = total + weight, value + (0 if logs[i] == -math.inf else weight * values[i])
    flat_head, query = row // out.rows, row % out.rows
    batch, head = flat_head // heads, flat_head % heads
    if col < out.cols:
        out.member(batch, head).pointer(query, col)[0] = value * inverse_or_zero(total)
    if col == 0 and lse.cols:
        lse.member(batch, head).pointer(query, 0)[0] = highest + log(total)
