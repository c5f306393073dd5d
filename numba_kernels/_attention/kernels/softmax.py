"""The online softmax: a row's weights are formed one tile of keys at a time."""

import math
from typing import Any

from numba_kernels import ptx
from numba_kernels._attention.kernels.mask import Mask
from numba_kernels._attention.kernels.scores import apply_dropout, prepare_scores, to_base_2
from numba_kernels._compiler import device_function, static_range, struct
from numba_kernels.device._fragments import ACCUMULATOR
from numba_kernels.device._matrix import Matrix
from numba_kernels.device._numbers import exp2, log
from numba_kernels.device._reductions import row_max, row_sum
from numba_kernels.ptx import RegisterArray

_LN_2 = math.log(2)
_HUGE = 2.0**14  # an exponent past which one rounding of it would show in 16-bit weights


@device_function
def finite_or_zero(maximum: Any) -> Any:
    """What to subtract from a row's scores. With nothing seen yet, -inf - -inf would be NaN."""
    return 0.0 if maximum == -math.inf else maximum


@device_function
def inverse_or_zero(total: Any) -> Any:
    return 0.0 if total == 0 else 1 / total


@device_function
def scale_row(tiles: RegisterArray, half: Any, factor: Any) -> None:
    for j in static_range(len(tiles)):
        tiles[j, 2 * half] *= factor
        tiles[j, 2 * half + 1] *= factor


@struct
class OnlineSoftmax:
    """Running values, [i, half], for the rows `row` + 16 i + 8 half + lane // 4 of a warp's accumulators.

    Four lanes share a row. They agree on its maximum, but each keeps its own part of the sum until the end.
    """

    seen: Mask
    row: Any
    maximum: RegisterArray
    total: RegisterArray
    fade: RegisterArray  # what the latest tile made of the weights before it

    def update(self, scores: RegisterArray, key: Any) -> None:
        """Turn q @ k.T for the keys from `key` on into weights. `rescale` must follow."""
        prepare_scores(scores, ptx.register_array(0, scores.dtype), self.seen, self.row, key)
        factor, offsets = to_base_2(self.seen), ptx.register_array(self.total.shape, scores.dtype)
        huge = self.seen.features.wide
        for i in static_range(scores.shape[0]):
            for half in static_range(2):
                highest = self.maximum[i, half]
                for j in static_range(scores.shape[1]):
                    highest = max(highest, max(scores[i, j, 2 * half], scores[i, j, 2 * half + 1]))
                highest = row_max(highest)
                self.fade[i, half] = self.relative(self.maximum[i, half], highest)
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
                self.total[i, half] *= self.fade[i, half]
            for j in static_range(scores.shape[1]):
                for n in static_range(4):
                    scores[i, j, n] = exp2(scores[i, j, n] * factor - offsets[i, n // 2], scores.dtype)
                    self.total[i, n // 2] += scores[i, j, n]
        apply_dropout(scores, self.seen, self.row, key)

    def relative(self, maximum: Any, highest: Any) -> Any:
        """The weight of a score of `maximum` in a row whose highest is `highest`."""
        return exp2((maximum - finite_or_zero(highest)) * to_base_2(self.seen), self.total.dtype)

    def rescale(self, acc: RegisterArray) -> None:
        """Bring the weighted sum so far up to date with the maxima."""
        for i in static_range(acc.shape[0]):
            for half in static_range(2):
                scale_row(acc[i], half, self.fade[i, half])

    def store_lse(self, lse: Matrix, row: Any, maximum: Any, total: Any) -> None:
        if self.seen.features.stores_lse and lse.contains(row, 0):
            lse.pointer(row, 0)[0] = maximum * (to_base_2(self.seen) * _LN_2) + log(total)

    def finish(self, acc: RegisterArray, lse: Matrix, broken: Any) -> None:
        """Divide by the sums, and store their logs. The rows of a `broken` sequence become NaN."""
        lane = ptx.thread_id() % 32
        for i in static_range(acc.shape[0]):
            for half in static_range(2):
                total = row_sum(math.nan if broken else self.total[i, half])
                scale_row(acc[i], half, inverse_or_zero(total))
                if lane % 4 == 0:
                    row = self.row + 16 * i + ACCUMULATOR.coord(lane, 2 * half)[0]
                    self.store_lse(lse, row, self.maximum[i, half], total)


@device_function
def start_softmax(state: RegisterArray, seen: Mask, row: Any) -> OnlineSoftmax:
    """`state` is fresh registers of shape (3, row tiles, 2)."""
    state[0].fill(-math.inf)
    return OnlineSoftmax(seen, row, state[0], state[1], state[2])
