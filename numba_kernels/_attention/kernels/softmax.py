"""The online softmax: a row's weights are formed one block of keys at a time.

With m the row's highest score so far and l its sum of weights, a block of scores s gives

    m' = max(m, max(s));   p = exp(s - m');   l' = l * exp(m - m') + sum(p);   o' = o * exp(m - m') + p @ v

`update` does the first three, `rescale` the product with o, and `finish` divides o by l.
A sink is one more score, which adds to l alone.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.kernels.mask import Mask
from numba_kernels._attention.kernels.scores import LOG2_E, apply_dropout, prepare_scores, to_base_2
from numba_kernels.device import (
    ACCUMULATOR,
    Matrix,
    RegisterArray,
    convert,
    device_function,
    register_array,
    row_max,
    row_sum,
    static_range,
    struct,
)

_LN_2 = math.log(2)
_HUGE = 2.0**14  # an exponent past which one rounding of it would show in 16-bit weights


@device_function
def exp2(x: Any, dtype: np.dtype) -> Any:
    """2 ** x. For float32 that is one instruction."""
    if dtype.itemsize == 8:
        return math.exp2(x)
    return ptx.exp2(x)


@device_function
def log(x: Any) -> Any:
    """`math.log`, which in Python, unlike on a GPU, would raise an error at 0."""
    return -math.inf if x == 0 else math.log(x)


@device_function
def finite_or_zero(maximum: Any) -> Any:
    """What to subtract from a row's scores. With nothing seen yet, -inf - -inf would be NaN."""
    return 0.0 if maximum == -math.inf else maximum


@device_function
def inverse_or_zero(total: Any, dtype: np.dtype) -> Any:
    """For a sum of weights. A division may call a subroutine, around which the accumulators would spill."""
    if dtype.itemsize == 8:
        return 0.0 if total == 0 else 1 / total
    guess = ptx.reciprocal(total)
    return 0.0 if total == 0 else guess + guess * (1 - guess * total)  # one step of Newton's method


@device_function
def scale_row(tiles: RegisterArray, half: Any, factor: Any) -> None:
    """Multiply this lane's upper row (`half` 0) or lower row of some accumulator tiles."""
    for j in static_range(len(tiles)):
        tiles[j, 2 * half] *= factor
        tiles[j, 2 * half + 1] *= factor


@struct
class OnlineSoftmax:
    """The running values, at [i, half], of the rows `row` + 16 i + 8 half + lane // 4.

    Four lanes share a row. They agree on its maximum, but each keeps its own part of the sum until the end.
    """

    mask: Mask
    row: Any
    maximum: RegisterArray  # m
    total: RegisterArray  # l
    correction: RegisterArray  # exp(m - m') of the latest update

    def update(self, scores: RegisterArray, key: Any) -> None:
        """Turn q @ k.T for the keys from `key` on into weights. `rescale` must follow."""
        prepare_scores(scores, register_array(0, scores.dtype), self.mask, self.row, key)
        factor, offsets = to_base_2(self.mask), register_array(self.total.shape, scores.dtype)
        huge = self.mask.features.wide
        for i in static_range(scores.shape[0]):
            for half in static_range(2):
                highest = self.maximum[i, half]
                for j in static_range(scores.shape[1]):
                    highest = max(highest, max(scores[i, j, 2 * half], scores[i, j, 2 * half + 1]))
                highest = row_max(highest)
                self.correction[i, half] = self.relative(self.maximum[i, half], highest)
                self.maximum[i, half], offsets[i, half] = highest, finite_or_zero(highest) * factor
                huge |= abs(offsets[i, half]) > _HUGE
        if huge:  # subtract first: the fused form below would not cancel exactly
            offsets.fill(0)
            for i in static_range(scores.shape[0]):
                for j in static_range(scores.shape[1]):
                    for n in static_range(4):
                        scores[i, j, n] -= finite_or_zero(self.maximum[i, n // 2])
        for i in static_range(scores.shape[0]):
            for half in static_range(2):
                self.total[i, half] *= self.correction[i, half]
            for j in static_range(scores.shape[1]):
                for n in static_range(4):
                    scores[i, j, n] = exp2(scores[i, j, n] * factor - offsets[i, n // 2], scores.dtype)
                    self.total[i, n // 2] += scores[i, j, n]
        apply_dropout(scores, self.mask, self.row, key)

    def relative(self, maximum: Any, highest: Any) -> Any:
        """The weight of a score of `maximum` in a row whose highest is `highest`."""
        return exp2((maximum - finite_or_zero(highest)) * to_base_2(self.mask), self.total.dtype)

    def rescale(self, acc: RegisterArray) -> None:
        """Bring the weighted sum so far up to date with the maxima."""
        for i in static_range(acc.shape[0]):
            for half in static_range(2):
                scale_row(acc[i], half, self.correction[i, half])

    def conclude(self, row: Any, maximum: Any, total: Any, lse: Matrix, stores: Any) -> Any:
        """From a row's last m and l, the factor that normalises its o. If this thread `stores`, lse too."""
        highest, share = maximum * (to_base_2(self.mask) * _LN_2), convert(1, self.total.dtype)
        if self.mask.features.sinks:
            sink = self.mask.sink(row)
            gap = (sink - highest) * LOG2_E
            if gap > 0:
                share = exp2(-gap, self.total.dtype)
                highest, total = sink, total * share + 1
            elif sink != -math.inf:
                total += exp2(gap, self.total.dtype)
        if self.mask.features.stores_lse and stores and lse.contains(row, 0):
            lse.pointer(row, 0)[0] = highest + log(total)
        return share * inverse_or_zero(total, self.total.dtype)

    def finish(self, acc: RegisterArray, lse: Matrix, broken: Any) -> None:
        """Divide by the sums, and store their logs. The rows of a `broken` sequence become NaN."""
        lane = cuda.threadIdx.x % 32
        for i in static_range(acc.shape[0]):
            for half in static_range(2):
                total = row_sum(math.nan if broken else self.total[i, half])
                row = self.row + 16 * i + ACCUMULATOR.coord(lane, 2 * half)[0]
                scale_row(acc[i], half, self.conclude(row, self.maximum[i, half], total, lse, lane % 4 == 0))


@device_function
def start_softmax(state: RegisterArray, mask: Mask, row: Any) -> OnlineSoftmax:
    """The softmax of a warp's rows from `row` on. `state` is new registers, of shape (3, row tiles, 2)."""
    state[0].fill(-math.inf)
    return OnlineSoftmax(mask, row, state[0], state[1], state[2])
