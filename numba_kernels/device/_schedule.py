"""Which tile of which matrix a block computes, and over which part of k."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import ptx
from .._compiler import static, struct
from ._matrix import Matrix
from ._numbers import Divisor, divisor_of
from ._output import Output

_BAND = 2048  # rows of the output that are walked together


@static
@dataclass(frozen=True)
class _TileShape:
    rows: int
    cols: int
    cluster: int  # its blocks take tiles one below the other


@struct
class Work:
    outer: Any
    inner: Any
    row: Any
    col: Any
    first_k: Any
    last_k: Any

    def operands(self, a: Matrix, b: Matrix, out: Output) -> tuple[Matrix, Matrix, Output]:
        """A, B and the output, each starting at this tile."""
        return (
            a.member(self.outer, self.inner).cut(a.rows, self.last_k).window(self.row, self.first_k),
            b.member(self.outer, self.inner).cut(self.last_k, b.cols).window(self.first_k, self.col),
            out.member(self.outer, self.inner).window(self.row, self.col),
        )


@struct
class Schedule:
    """Numbers the tiles so that those which run at the same time cover a squarish patch of the output.

    They then find each other's rows of A and columns of B in the L2 cache. If k is split, the parts are
    the output's outer batch axis.
    """

    shape: _TileShape
    count: Any
    inners: Divisor
    per_member: Divisor
    per_band: Divisor
    height: Divisor  # of a band, in tiles
    last_height: Divisor
    whole_bands: Any
    k: Any
    part: Any  # of k; 0 if it is not split

    def mine(self) -> Any:
        """The indices that fall to this block, if the grid is smaller than the number of tiles."""
        cluster = self.shape.cluster
        return range(ptx.block_id() // cluster, self.count, ptx.block_count() // cluster)

    def work(self, index: Any) -> Work:
        shape = self.shape
        member, tile = self.per_member.split(index)
        outer, inner = self.inners.split(member)
        band, within = self.per_band.split(tile)
        across, down = (
            self.height.split(within) if band < self.whole_bands else self.last_height.split(within)
        )
        row = (
            (band * self.height.value + down) * shape.cluster + ptx.block_id() % shape.cluster
        ) * shape.rows
        first_k = outer * self.part
        last_k = first_k + min(self.part, self.k - first_k) if self.part else self.k
        return Work(outer, inner, row, across * shape.cols, first_k, last_k)


def schedule_of(
    out_shape: tuple[int, ...], k: int, rows: int, cols: int, cluster: int = 1, part: int = 0
) -> Schedule:
    """On the host, for an output of four axes and tiles of `rows` x `cols`."""
    down, across = -(-out_shape[2] // (rows * cluster)), -(-out_shape[3] // cols)
    if (count := out_shape[0] * out_shape[1] * down * across) >= 2**31 - 2**16:
        raise ValueError(f"the result has {count:,} tiles; expected fewer than 2 ** 31")
    height = min(max(_BAND // (rows * cluster), 1), down)
    divisors = (out_shape[1], down * across, height * across, height, down % height or 1)
    numbers = np.int32(down // height), np.int32(k), np.int32(part)
    fields: Any = (*map(divisor_of, divisors), *numbers)
    return Schedule(_TileShape(rows, cols, cluster), np.int32(count), *fields)
