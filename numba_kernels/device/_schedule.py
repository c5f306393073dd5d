"""Which tile of which matrix a block computes, and over which part of k."""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from .._compiler import rolled_range, static, struct
from ._matrix import Matrix
from ._numbers import Divisor
from ._output import Output


@static
@dataclass(frozen=True)
class TileShape:
    rows: int
    cols: int
    cluster: int  # its blocks take neighbouring tiles: so many `abreast`, and the others below those
    abreast: int = 1


@struct
class GemmTile:
    """One tile of one matrix of a batched product, and the range of k that a block sums for it."""

    outer: Any
    inner: Any
    row: Any
    col: Any
    first_k: Any
    last_k: Any
    cols: Any

    def of_a(self, a: Any) -> Any:
        return a.member(self.outer, self.inner)

    def of_b(self, b: Any) -> Any:
        return b.member(self.outer, self.inner)

    def of_out(self, out: Any) -> Any:
        return out.member(self.outer, self.inner)

    def has_rows_from(self, row: Any) -> Any:
        """False only if it is known that the tile's rows from there on are all past the edge."""
        return True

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

    They then find each other's rows of A and columns of B in the L2 cache. Under split-K, the splits are
    the output's outer batch axis.
    """

    shape: TileShape
    count: Any
    inners: Divisor
    per_member: Divisor
    per_band: Divisor
    height: Divisor  # of a band, in tiles
    last_height: Divisor
    whole_bands: Any
    k: Any
    k_per_split: Any  # 0 if k is not split
    cols: Any  # of a tile, which may be fewer than its shape has room for
    last: Any  # no tile's corner lies past this row and this column

    def total(self) -> Any:
        return self.count

    def mine(self) -> Any:
        """The indices that fall to this block, if the grid is smaller than the number of tiles."""
        cluster = self.shape.cluster
        return rolled_range(cuda.blockIdx.x // cluster, self.count, cuda.gridDim.x // cluster)

    def work(self, index: Any) -> GemmTile:
        shape = self.shape
        member, tile = self.per_member.divmod(index)
        outer, inner = self.inners.divmod(member)
        band, within = self.per_band.divmod(tile)
        across, down = (
            self.height.divmod(within) if band < self.whole_bands else self.last_height.divmod(within)
        )
        rank = cuda.blockIdx.x % shape.cluster
        row = ((band * self.height.value + down) * shape.cluster + rank) // shape.abreast * shape.rows
        col = (across * shape.abreast + rank % shape.abreast) * self.cols
        first_k = outer * self.k_per_split
        last_k = first_k + min(self.k_per_split, self.k - first_k) if self.k_per_split else self.k
        row, col = min(row, self.last[0]), min(col, self.last[1])
        return GemmTile(outer, inner, row, col, first_k, last_k, self.cols)
