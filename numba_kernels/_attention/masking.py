"""Which keys a query sees: the loop bounds and the mask of every kernel."""

import math
from typing import Any

from .. import ptx
from .._compiler import static_range, struct
from ..device._fragments import ACCUMULATOR
from ..ptx import RegisterArray


@struct
class Visibility:
    """Query i sees the keys j < `keys` with j <= i + `shift`. With no causal mask, `shift` is `keys`."""

    keys: Any
    shift: Any

    def from_query(self, first: Any) -> "Visibility":
        """With queries counted from `first`."""
        return Visibility(self.keys, min(self.shift, self.keys - first) + first)

    def end(self, query: Any) -> Any:
        """One past the last key that the query sees; 0 or less if it sees none."""
        return min(query + self.shift + 1, self.keys)

    def hide(self, scores: RegisterArray, query: Any, key: Any) -> None:
        """Set to -inf the hidden ones among a warp's scores, whose corner is at (query, key)."""
        if key + 8 * scores.shape[1] <= self.end(query):
            return  # the first query sees them all, and so do the later ones
        down, across = ACCUMULATOR.coord(ptx.thread_id() % 32, 0)
        for i in static_range(scores.shape[0]):
            for half in static_range(2):
                seen = self.end(query + 16 * i + 8 * half + down) - key - across
                for j in static_range(scores.shape[1]):
                    for side in static_range(2):
                        if 8 * j + side >= seen:
                            scores[i, j, 2 * half + side] = -math.inf
