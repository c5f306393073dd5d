"""The softmax's part of the backward pass.

With weights p = exp(s - lse), and dp = dout @ v.T, a score's gradient is ds = p * (dp - delta), where a
query's delta is dout . out - dlse. Then dq = ds @ k, dk = ds.T @ q and dv = p.T @ dout.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.kernels.mask import Mask
from numba_kernels._attention.kernels.scores import LOG2_E, apply_dropout, prepare_scores, to_base_2
from numba_kernels._attention.kernels.softmax import exp2
from numba_kernels.device import (
    ACCUMULATOR,
    Divisor,
    Matrix,
    RegisterArray,
    convert,
    device_function,
    register_array,
    static_range,
    struct,
)

LANES_PER_QUERY = 8


@cuda.jit
def attention_statistics(
    stats: Matrix,
    dout: Matrix,
    out: Matrix,
    lse: Matrix,
    dlse: Matrix,
    count: Any,
    places: Divisor,
    heads: Divisor,
    run: Any,
) -> None:
    """For each head, `stats` gets a row of lse in base 2 and a row of delta, both padded at the end.

    A query that sees nothing gets an lse of +inf, so that its weights are 0. `run.length` elements are
    read at a time.
    """
    index, lane = np.int32(cuda.grid(1) // LANES_PER_QUERY), cuda.threadIdx.x % LANES_PER_QUERY
    flat_head, query = places.divmod(index)
    batch, head = heads.divmod(flat_head)
    dtype, used = stats.data.dtype, index < count and query < out.rows
    left, right = register_array(run.length, dout.data.dtype), register_array(run.length, out.data.dtype)
    delta = convert(0, dtype)
    for col in range(lane * run.length, out.cols if used else 0, LANES_PER_QUERY * run.length):
        read_run(left, dout.member(batch, head).pointer(query, col))
        read_run(right, out.member(batch, head).pointer(query, col))
        for i in static_range(run.length):
            delta += convert(left[i], dtype) * convert(right[i], dtype)
    for level in static_range(3):
        delta += ptx.shuffle_xor(delta, 1 << level)
    if index < count and lane == 0:
        exponent = convert(-math.inf, dtype)
        if used:
            exponent = convert(lse.member(batch, head).pointer(query, 0)[0], dtype) * LOG2_E
        if used and dlse.cols:
            delta -= convert(dlse.member(batch, head).pointer(query, 0)[0], dtype)
        sees = exponent != -math.inf
        stats.member(batch, head).pointer(0, query)[0] = exponent if sees else math.inf
        stats.member(batch, head).pointer(1, query)[0] = delta if sees else 0


@device_function
def read_run(into: RegisterArray, source: Any) -> None:
    if len(into) == 1:
        into[0] = source[0]
    else:
        ptx.load_vector(into, source)


@device_function
def write_run(target: Any, values: RegisterArray) -> None:
    if len(values) == 1:
        target[0] = values[0]
    else:
        ptx.store_vector(target, values)


@struct
class RowStatistics:
    """The lse and delta of the warp's own queries, in registers: [lse or delta, half]."""

    values: RegisterArray

    def read(self, into: RegisterArray, which: Any, col: Any) -> None:
        """into[half, side] gets the value for each of this lane's scores in the 8 columns from `col` on."""
        for half in static_range(2):
            into[half].fill(self.values[which, half])


@device_function
def row_statistics(values: RegisterArray, stats: Matrix, row: Any) -> RowStatistics:
    for half in static_range(2):
        query = row + ACCUMULATOR.coord(cuda.threadIdx.x % 32, 2 * half)[0]
        values[0, half], values[1, half] = math.inf, 0
        if query < stats.cols:
            values[0, half], values[1, half] = stats.pointer(0, query)[0], stats.pointer(1, query)[0]
    return RowStatistics(values)


@struct
class ColumnStatistics:
    """The lse and delta of a streamed block of queries, in global memory."""

    stats: Matrix

    def read(self, into: RegisterArray, which: Any, col: Any) -> None:
        across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)[1]
        for side in static_range(2):
            into[0, side] = into[1, side] = self.stats.nearest(which, col + across + side)


@struct
class SharedStatistics:
    """The lse and delta of a streamed block of queries, as the two rows of a shared tile."""

    tile: Any

    def read(self, into: RegisterArray, which: Any, col: Any) -> None:
        across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)[1]
        ptx.load_vector(into[0], self.tile.pointer(which, across) + col)
        into[1].assign(into[0])


@struct
class Backward:
    """The work on each score, for a warp's 16 rows of the block whose corner is at (row, col)."""

    mask: Mask
    statistics: Any
    slopes: RegisterArray  # of the softcap
    row: Any
    col: Any

    def weights(self, scores: RegisterArray) -> None:
        """Turn q @ k.T into p, before any dropout."""
        prepare_scores(scores, self.slopes, self.mask, self.row, self.col)
        factor, lse = to_base_2(self.mask), register_array((2, 2), scores.dtype)
        for j in static_range(scores.shape[1]):
            self.statistics.read(lse, 0, 8 * j)
            for n in static_range(4):
                exponent = scores[0, j, n] * factor - lse[n // 2, n % 2]
                # With huge scores, the rounding of lse alone could otherwise overflow a weight.
                scores[0, j, n] = exp2(min(exponent, 0), scores.dtype)

    def kept(self, into: RegisterArray, weights: RegisterArray) -> None:
        """Put into `into` the weights that the forward pass applied, after dropout."""
        into.assign(weights)
        apply_dropout(into, self.mask, self.row, self.col)

    def score_gradients(self, dp: RegisterArray, weights: RegisterArray, dbias: Any, split: Any) -> None:
        """Turn dp into the gradient of the scaled q @ k.T. Only the first split adds to dbias."""
        mask, (down, across) = self.mask, ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
        apply_dropout(dp, mask, self.row, self.col)
        delta = register_array((2, 2), dp.dtype)
        for j in static_range(dp.shape[1]):
            self.statistics.read(delta, 1, 8 * j)
            for n in static_range(4):
                row, col = down + n // 2 * 8, across + 8 * j + n % 2
                gradient = weights[0, j, n] * (dp[0, j, n] - delta[n // 2, n % 2])
                place = self.row + row, self.col + col
                query, key = (place[1], place[0]) if mask.features.by_keys else place
                if mask.features.stores_dbias and query < mask.queries and key < mask.keys and split == 0:
                    ptx.atomic_add(dbias.member(mask.batch, mask.head).pointer(query, key), gradient)
                dp[0, j, n] = gradient * self.slopes[0, j, n] if mask.features.softcap else gradient
