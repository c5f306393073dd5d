"""The options as kernels get them: which are in use at compile time, and their values at run time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._compiler import static, static_range, struct

PLAN_TILE = 128  # a mask is planned in squares of this side


@static
@dataclass(frozen=True)
class Options:
    dtype: np.dtype  # of the arithmetic
    wide: bool  # the inputs are float32 or float64
    has_lengths: bool  # each batch entry has an extent of its own
    varlen: bool
    paged: bool
    has_left: bool
    has_right: bool
    top_left: bool
    scale_is_positive: bool
    softcap: bool
    alibi: bool
    dropout: bool
    mask: Any  # a function, or None. An array is a function that reads it.
    bias: Any
    planned: bool = False  # there is a table of the mask's hidden tiles
    probes: bool = False  # there is none, and the block tries the mask on each tile before it loads that
    packed: bool = False  # the rows of a tile are the queries of all the heads that share a key head
    by_keys: bool = False  # the rows of a tile are keys, and its columns queries
    stores_lse: bool = False
    stores_dbias: bool = False

    @property
    def modifies(self) -> bool:
        """Whether a score needs more than a positive factor, which the exponential can take along."""
        return self.softcap or self.alibi or self.bias is not None or not self.scale_is_positive

    @property
    def has_low(self) -> bool:
        """Whether a row's visible columns can start past 0."""
        return self.has_right if self.by_keys else self.has_left

    @property
    def has_high(self) -> bool:
        return self.has_left if self.by_keys else self.has_right


@struct
class Rules:
    """A field whose option is not in use holds a number."""

    scale: Any
    left: Any
    right: Any
    softcap: Any
    slopes: Any  # a Matrix, (batch, heads)
    mask_args: Any
    bias_args: Any
    table: Any  # a Matrix; see `mask_plan`
    seed: Any  # two uint32, or a pointer to them
    threshold: Any  # a weight whose hash is below it is dropped
    kept_scale: Any


@struct
class Array:
    """An array among `mask_args` or `bias_args`. An index out of bounds reads the nearest element."""

    data: Any
    shape: Any
    steps: Any

    def _offset(self, axis: Any, index: Any) -> Any:
        length = self.shape[axis]
        return max(min(index + length if index < 0 else index, length - 1), 0) * self.steps[axis]

    def __getitem__(self, index: Any) -> Any:
        if len(self.shape) == 1:
            return self.data[self._offset(0, index)]
        offset = np.int64(0)
        for axis in static_range(len(self.shape)):
            offset += self._offset(axis, index[axis])
        return self.data[offset]


def argument_of(value: Any) -> Any:
    """On the host: a tensor or a NumPy scalar, as a user's function gets it."""
    if isinstance(value, np.generic):
        return value
    return Array(value, tuple(map(np.int32, value.shape)), tuple(map(np.int64, value.steps)))
