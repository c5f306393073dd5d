"""What all of attention's kernels know at compile time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._compiler import static
from ..device import Ring
from ..device._tiles import Tiles

PLAN_TILE = 128  # a mask is planned in squares of this side


@static
@dataclass(frozen=True)
class Features:
    dtype: np.dtype  # of the arithmetic
    wide: bool  # the inputs are float32 or float64
    has_lengths: bool  # each batch entry has an extent of its own
    varlen: bool  # the queries are packed, one sequence after the other
    paged: bool
    has_left: bool
    has_right: bool
    top_left: bool
    scale_is_positive: bool
    softcap: bool
    alibi: bool
    sinks: bool
    dropout: bool
    mask: Any  # a function, or None. An array is a function that reads it.
    bias: Any
    planned: bool = False  # there is a table of the mask's hidden tiles
    probes: bool = False  # there is none, and the block tries the mask on each tile before it loads that
    packed: bool = False  # the rows of a tile are the queries of all the heads that share a key head
    by_keys: bool = False  # the rows of a tile are keys, and its columns queries
    one_pass: bool = False  # the rows are keys, and yet they add to dq
    stores_lse: bool = False
    stores_dbias: bool = False

    @property
    def packs_keys(self) -> bool:
        return self.varlen and not self.paged

    @property
    def hides_extra_rows(self) -> bool:
        """Otherwise nothing of a row past the end is ever stored, so it may see what it likes."""
        return self.has_lengths or self.one_pass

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


@static
@dataclass(frozen=True)
class TileQueue:
    """The ring in shared memory by which a persistent block's warps learn its next tile of `rows` rows."""

    rows: int
    slots: Tiles
    ring: Ring
    requests: Ring


@static
@dataclass(frozen=True)
class Run:
    """So many neighbouring elements move in one access, and are added up as `dtype`."""

    length: int
    dtype: np.dtype


@static
@dataclass(frozen=True)
class MaskFunction:
    keeps: Any
