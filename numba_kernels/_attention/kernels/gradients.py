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
from numba_kernels._compiler import convert, device_function, static_range, struct
from numba_kernels.device._fragments import ACCUMULATOR
from numba_kernels.device._matrix import Matrix
from numba_kernels.device._numbers import Divisor, exp2
from numba_kernels.ptx import RegisterArray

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
    index, member = np.int32(ptx.thread_index() // LANES_PER_QUERY), cuda.threadIdx.x % LANES_PER_QUERY
    flat_head, query = places.split(index)
    batch, head = heads.split(flat_head)
    dtype, used = stats.data.dtype, index < count and query < out.rows
    left, right = (
        ptx.register_array(run.length, dout.data.dtype),
        ptx.register_array(run.length, out.data.dtype),
    )
    delta = convert(0, dtype)
    for col in range(member * run.length, out.cols if used else 0, LANES_PER_QUERY * run.length):
        _read(left, dout.member(batch, head).pointer(query, col))
        _read(right, out.member(batch, head).pointer(query, col))
        for i in static_range(run.length):
            delta += convert(left[i], dtype) * convert(right[i], dtype)
    for level in static_range(3):
        delta += ptx.shuffle_xor(delta, 1 << level)
    if index < count and member == 0:
        exponent = convert(-math.inf, dtype)
        if used:
            exponent = convert(lse.member(batch, head).pointer(query, 0)[0], dtype) * LOG2_E
        if used and dlse.cols:
            delta -= convert(dlse.member(batch, head).pointer(query, 0)[0], dtype)
        sees = exponent != -math.inf
        stats.member(batch, head).pointer(0, query)[0] = exponent if sees else math.inf
        stats.member(batch, head).pointer(1, query)[0] = delta if sees else 0


@device_function
def _read(into: RegisterArray, source: Any) -> None:
    if len(into) == 1:
        into[0] = source[0]
    else:
        ptx.load_vector(into, source)


@struct
class RowStatistics:
    """Of the warp's own queries, in registers: [lse or delta, half]."""

    values: RegisterArray

    def at(self, which: Any, half: Any, col: Any) -> Any:
        return self.values[which, half]


@device_function
def row_statistics(values: RegisterArray, stats: Matrix, row: Any) -> RowStatistics:
    for half in static_range(2):
        query = row + ACCUMULATOR.coord(ptx.thread_id() % 32, 2 * half)[0]
        values[0, half], values[1, half] = math.inf, 0
        if query < stats.cols:
            values[0, half], values[1, half] = stats.pointer(0, query)[0], stats.pointer(1, query)[0]
    return RowStatistics(values)


@struct
class ColumnStatistics:
    """Of a tile's queries, in global memory."""

    stats: Matrix

    def at(self, which: Any, half: Any, col: Any) -> Any:
        return self.stats.nearest(which, col)


@struct
class SharedStatistics:
    """Of a tile's queries, in a shared tile of two rows."""

    tile: Any

    def at(self, which: Any, half: Any, col: Any) -> Any:
        return self.tile.get(which, col)


@struct
class Backward:
    """For a warp's 16 rows of a tile, whose corner is at (row, col)."""

    seen: Mask
    statistics: Any
    slopes: RegisterArray  # of the softcap
    row: Any
    col: Any

    def weights(self, scores: RegisterArray) -> None:
        """From q @ k.T to p, before any dropout."""
        prepare_scores(scores, self.slopes, self.seen, self.row, self.col)
        factor, across = to_base_2(self.seen), ACCUMULATOR.coord(ptx.thread_id() % 32, 0)[1]
        for j in static_range(scores.shape[1]):
            for n in static_range(4):
                exponent = scores[0, j, n] * factor - self.statistics.at(0, n // 2, across + 8 * j + n % 2)
                # With huge scores, the rounding of lse alone could otherwise overflow a weight.
                scores[0, j, n] = exp2(min(exponent, 0), scores.dtype)

    def kept(self, into: RegisterArray, weights: RegisterArray) -> None:
        """The weights that the forward pass applied."""
        into.assign(weights)
        apply_dropout(into, self.seen, self.row, self.col)

    def score_gradients(self, dp: RegisterArray, weights: RegisterArray, dbias: Any, part: Any) -> None:
        """From dp to the gradient of the scaled q @ k.T. Only the first slice's block adds to dbias."""
        seen, (down, across) = self.seen, ACCUMULATOR.coord(ptx.thread_id() % 32, 0)
        apply_dropout(dp, seen, self.row, self.col)
        for j in static_range(dp.shape[1]):
            for n in static_range(4):
                row, col = down + n // 2 * 8, across + 8 * j + n % 2
                gradient = weights[0, j, n] * (dp[0, j, n] - self.statistics.at(1, n // 2, col))
                inside = self.row + row < seen.queries and self.col + col < seen.keys
                if seen.features.stores_dbias and inside and part == 0:
                    ptx.atomic_add(
                        dbias.member(seen.batch, seen.head).pointer(self.row + row, self.col + col), gradient
                    )
                dp[0, j, n] = gradient * self.slopes[0, j, n] if seen.features.softcap else gradient
