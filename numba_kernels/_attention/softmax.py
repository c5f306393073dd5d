"""The online softmax: a row's weights are formed one tile of keys at a time."""

import math
from typing import Any

from .. import ptx
from .._compiler import device_function, static_range, struct
from ..device._fragments import ACCUMULATOR
from ..device._numbers import exp2, log
from ..device._reductions import row_max, row_sum
from ..ptx import RegisterArray
from .problem import Task

_LN_2 = math.log(2)


@device_function
def finite_or_zero(maximum: Any) -> Any:
    """What to subtract from a row's scores. With nothing seen yet, -inf - -inf would be NaN."""
    return 0.0 if maximum == -math.inf else maximum


@device_function
def log_sum(maximum: Any, total: Any) -> Any:
    """The natural log of a row's sum, from its maximum in base 2 and its sum relative to that."""
    return maximum * _LN_2 + log(total)


@struct
class OnlineSoftmax:
    """Running values, [i, half], for the rows 16 i + 8 half + lane // 4 of a warp's accumulators.

    Four lanes share a row. They agree on its maximum, but each keeps its own part of the sum until the end.
    """

    maximum: RegisterArray
    total: RegisterArray

    def absorb(self, scores: RegisterArray, acc: RegisterArray, task: Task, query: Any, key: Any) -> None:
        """Turn the raw scores at (query, key) into weights, and rescale `acc` to the new maxima."""
        flat = scores.reshape(-1)
        for n in static_range(len(flat)):
            # Were this fused into the subtraction below, a huge score minus itself would not be 0.
            flat[n] = ptx.multiply(flat[n], task.scale)
        task.visible.hide(scores, query, key)
        for i in static_range(scores.shape[0]):
            for half in static_range(2):
                left, right = 2 * half, 2 * half + 1
                highest = self.maximum[i, half]
                for j in static_range(scores.shape[1]):
                    highest = max(highest, max(scores[i, j, left], scores[i, j, right]))
                highest = row_max(highest)
                reference = finite_or_zero(highest)
                fade = exp2(self.maximum[i, half] - reference, scores.dtype)
                total = self.total[i, half] * fade
                for j in static_range(scores.shape[1]):
                    scores[i, j, left] = exp2(scores[i, j, left] - reference, scores.dtype)
                    scores[i, j, right] = exp2(scores[i, j, right] - reference, scores.dtype)
                    total += scores[i, j, left] + scores[i, j, right]
                self.maximum[i, half], self.total[i, half] = highest, total
                scale_row(acc[i], half, fade)

    def finish(self, acc: RegisterArray, task: Task, query: Any) -> None:
        """Divide by the sums, and store the warp's rows, which start at `query`."""
        lane = ptx.thread_id() % 32
        for i in static_range(acc.shape[0]):
            for half in static_range(2):
                total = row_sum(self.total[i, half])
                scale_row(acc[i], half, inverse_or_zero(total))
                if lane % 4 == 0:
                    row = query + 16 * i + ACCUMULATOR.coord(lane, 2 * half)[0]
                    task.store_lse(row, log_sum(self.maximum[i, half], total))
        task.out.store_tiles(acc, query, 0)


@device_function
def inverse_or_zero(total: Any) -> Any:
    return 0.0 if total == 0 else 1 / total


@device_function
def scale_row(tiles: RegisterArray, half: Any, factor: Any) -> None:
    for j in static_range(len(tiles)):
        tiles[j, 2 * half] *= factor
        tiles[j, 2 * half + 1] *= factor


@device_function
def start_softmax(state: RegisterArray) -> OnlineSoftmax:
    """`state` is fresh registers of shape (2, row tiles, 2)."""
    state[0].fill(-math.inf)
    return OnlineSoftmax(state[0], state[1])
