"""A paged cache of keys or values."""

from typing import Any

from numba import cuda

from numba_kernels.device import Divisor, Matrix, RaggedTensor, SharedTile, struct


@struct
class Pages:
    """A paged cache, seen as the matrix of one sequence's keys or values. It stands in for a `Matrix`."""

    cache: Matrix  # (page, head, slot, dim)
    table: Matrix
    size: Divisor
    first: Any
    rows: Any
    cols: Any
    row_stride: Any
    col_stride: Any

    def sequence(self, batch: Any, head: Any, keys: Any) -> "Pages":
        cache, table = self.cache.member(0, head), self.table.window(batch, 0)
        return Pages(cache, table, self.size, self.first, keys, self.cols, self.row_stride, self.col_stride)

    def window(self, row: Any, col: Any) -> "Pages":
        cache, first, rows, cols = (
            self.cache.window(0, col),
            self.first + row,
            self.rows - row,
            self.cols - col,
        )
        return Pages(cache, self.table, self.size, first, rows, cols, self.row_stride, self.col_stride)

    def contains(self, row: Any, col: Any) -> Any:
        return (row < self.rows) & (col < self.cols)

    def pointer(self, row: Any, col: Any) -> Any:
        page, slot = self.size.divmod(self.first + row)
        return self.cache.member(self.table.pointer(0, page)[0], 0).pointer(slot, col)


@struct
class TmaPages:
    """The same for TMA, in place of a `RaggedTensor`. A tile comes as boxes that each lie within one page.

    The first lanes of a warp each load one box, and `boxes.nbytes` is what one lane's load delivers.
    """

    boxes: Any
    cache: RaggedTensor
    table: Matrix
    size: Divisor
    rows: Any

    def sequence(self, batch: Any, head: Any, keys: Any) -> "TmaPages":
        return TmaPages(self.boxes, self.cache.member(0, head), self.table.window(batch, 0), self.size, keys)

    def run(self, first: Any, count: Any) -> "PageBox":
        """This lane's part of a tile of the `count` rows from `first` on."""
        line = cuda.threadIdx.x % 32 * self.boxes.lines
        index, slot = self.size.divmod(first + line)
        count = min(max(count - line, 0), self.boxes.lines)
        page = self.table.pointer(0, index)[0] if count else 0  # past the length, the table means nothing
        return PageBox(self.cache.member(page, 0).run(slot, count), line)


@struct
class PageBox:
    rows: RaggedTensor
    line: Any  # where they go in the tile

    def load(self, tile: SharedTile, row: Any, col: Any, barrier: Any) -> None:
        self.rows.load(SharedTile(tile.layout, tile.data + self.line * tile.layout.width), row, col, barrier)
