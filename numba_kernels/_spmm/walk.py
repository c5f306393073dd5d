"""The order in which tiles are formed, which balances rows of uneven fill."""

from typing import Any

import numpy as np

from .._compiler import struct
from .._runtime import Tensor
from ..device._numbers import Divisor, divisor_of

_HEAVY = 3  # times the mean


def heavy_first(costs: np.ndarray) -> tuple[np.ndarray, int]:
    """An order of the rows, and how many of them are heavy.

    The others keep their order, since neighbours tend to read the same rows of B.
    """
    is_heavy = costs * len(costs) > _HEAVY * costs.sum()
    heavy = np.flatnonzero(is_heavy)
    return np.r_[heavy[np.argsort(-costs[heavy], kind="stable")], np.flatnonzero(~is_heavy)], len(heavy)


@struct
class Walk:
    """Numbers the pairs of a row and a strip of B's columns.

    The heavy rows come first, in all strips, so that none is left for the end. The others go down one strip
    after another, so that the strip stays in the L2 cache.
    """

    count: Any
    order: Any
    is_plain: Any  # the order is 0, 1, 2..., which spares a wait for memory
    heavy: Any
    strips: Divisor
    light: Divisor

    def at(self, index: Any) -> tuple[Any, Any]:
        """(row, strip)"""
        place, strip = self.strips.split(index)
        if place >= self.heavy:
            strip, place = self.light.split(index - self.heavy * self.strips.value)
            place += self.heavy
        return place if self.is_plain else self.order[place], strip


def walk_of(order: Tensor, heavy: int, strips: int, parts: int = 1, is_whole: bool = True) -> Walk:
    """On the host. The kernel cuts each pair into `parts`, and counts those in an int32."""
    if (count := order.size * strips) * parts >= 2**31 - 2**16:
        raise ValueError(f"the result has {count * parts:,} tiles; expected fewer than 2 ** 31")
    return Walk(
        np.int32(count),
        order,
        np.bool_(is_whole and not heavy),
        np.int32(heavy),
        divisor_of(strips),
        divisor_of(order.size - heavy or 1),
    )
