"""Tiles in shared memory, and the copies that fill them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import (
    checked,
    convert,
    device_function,
    register_array,
    rolled_range,
    static,
    static_range,
    struct,
)
from ..layout import Padded, Swizzled
from ..ptx.memory import shared_memory
from ..ptx.threads import SimulationError, expect_below
from ._checks import describe, require_layout
from ._matrix import Matrix

static(Padded)
static(Swizzled)


@struct
class SharedTile:
    """A tile that knows its type, shape and layout, so that kernels show no bank arithmetic.

    `tile[row, col]` reads or writes one element.
    """

    layout: Any
    data: Any

    def pointer(self, row: Any, col: Any) -> Any:
        return self.data + self.layout.offset(row, col)

    def beyond(self, row: Any, col: Any, down: Any, across: Any) -> Any:
        """`pointer(row + down, col + across)` in a swizzled tile; see `Swizzled.offset_beyond`."""
        return self.data + self.layout.offset_beyond(row, col, down, across)

    def get(self, row: Any, col: Any) -> Any:
        """`tile[row, col]` for int32 indices, which the simulator does not hold to the tile's edges."""
        return self.pointer(row, col)[0]

    def __getitem__(self, place: Any) -> Any:
        return self._checked(place[0], place[1])[0]

    def __setitem__(self, place: Any, value: Any) -> None:
        self._checked(place[0], place[1])[0] = value

    def _checked(self, row: Any, col: Any) -> Any:
        expect_below("the tile's row", row, self.layout.rows)
        expect_below("the tile's column", col, self.layout.cols)
        return self.pointer(np.int32(row), np.int32(col))

    def transposed(self) -> "SharedTile":
        return SharedTile(self.layout.transposed, self.data)

    def columns(self, first: Any, like: Any) -> "SharedTile":
        """Whole panels of a swizzled tile, from column `first` on, as a tile of layout `like`."""
        return SharedTile(like, self.data + first * self.layout.rows)

    def gather(self, source: Any, threads: Any) -> None:
        """As `fetch`, from a matrix whose rows may lie anywhere."""
        layout = self.layout
        per_row = layout.cols // layout.chunk
        row, col = cuda.threadIdx.x // per_row, cuda.threadIdx.x % per_row * layout.chunk
        inside = min(max(source.cols - col, 0), layout.chunk)
        for down in static_range(0, layout.rows, threads // per_row):
            if threads // per_row <= layout.rows or row < layout.rows:
                origin = source.pointer(min(row + down, source.rows - 1), col)
                target = self.beyond(row + down % 8, col, down - down % 8, 0)
                fetch_chunk(target, origin, inside if row + down < source.rows else 0)

    def fetch(self, source: Matrix, threads: Any, whole: bool = False) -> None:
        """Start to copy the top left corner of `source` here, with zeros past its edges.

        The source's lines must be the tile's, contiguous and aligned to 16 bytes. All `threads` take part.
        `whole` promises that no edge is in the way. The tile is ready after `commit_fetches`,
        `wait_fetches` and a barrier.
        """
        layout = self.layout
        if layout.by_columns:
            self.transposed().fetch(source.transposed(), threads, whole)
            return
        per_row = layout.cols // layout.chunk
        row, col = cuda.threadIdx.x // per_row, cuda.threadIdx.x % per_row * layout.chunk
        step = threads // per_row
        if step > layout.rows and row >= layout.rows:
            return  # a small tile has fewer chunks than the block has threads
        origin, stride = source.data + (row * source.row_stride + col), step * source.row_stride
        if whole or (source.rows >= layout.rows and source.cols >= layout.cols):
            for down in static_range(0, layout.rows, step):
                fetch_chunk(self.beyond(row + down % 8, col, down - down % 8, 0), origin, layout.chunk)
                origin += stride
            return
        inside = min(max(source.cols - col, 0), layout.chunk)
        for line in rolled_range(row, layout.rows, step):
            fetch_chunk(self.pointer(line, col), origin, inside if line < source.rows else 0)
            origin += stride

    def fetch_elements(self, source: Matrix, threads: Any, whole: bool = False) -> None:
        """As `fetch`, from any strides, for types of 4 bytes or more. `threads` is a multiple of a line."""
        layout = self.layout
        if layout.by_columns:
            self.transposed().fetch_elements(source.transposed(), threads, whole)
            return
        row, col, step = (
            cuda.threadIdx.x // layout.cols,
            cuda.threadIdx.x % layout.cols,
            threads // layout.cols,
        )
        origin, stride = source.pointer(row, col), step * source.row_stride
        rows_left = source.rows - row if col < source.cols else 0
        for down in static_range(0, layout.rows, step):
            fetch_element(self.pointer(row + down, col), origin, whole or down < rows_left)
            origin += stride

    def load(self, source: Matrix, threads: Any) -> None:
        """As `fetch`, but element by element, from any strides and type. It is ready after a barrier."""
        layout = self.layout
        by_rows = abs(source.col_stride) <= abs(source.row_stride)  # neighbours read neighbouring addresses
        for first in rolled_range(0, layout.rows * layout.cols, threads):
            index = first + cuda.threadIdx.x
            row = index // layout.cols if by_rows else index % layout.rows
            col = index % layout.cols if by_rows else index // layout.rows
            value = convert(0, layout.dtype)
            if source.contains(row, col):
                value = convert(source.pointer(row, col)[0], layout.dtype)
            self.pointer(row, col)[0] = value


def require_tile(tile: Any) -> None:
    if not isinstance(tile, SharedTile):
        raise TypeError(f"tile is {describe(tile)}; expected a SharedTile, such as shared_tile gives")


@static
@dataclass(frozen=True)
class Tiles:
    """The place of `count` tiles in a row in shared memory. `SharedPlan.tiles` makes one."""

    layout: Any
    count: int
    byte_offset: int

    def over(self, array: Any) -> "SharedTiles":
        """These tiles, laid over a `cuda.shared.array`."""
        return SharedTiles(self, tile_over(array, self.layout, self.byte_offset).data)

    def at(self, index: Any) -> SharedTile:
        """Short for `over(array).at(index)`, where the array is the block's dynamic shared memory."""
        offset = self.byte_offset + index * self.layout.nbytes
        return SharedTile(self.layout, shared_memory(self.layout.dtype, offset))


@struct
class SharedTiles:
    """Tiles of one layout that lie one after the other, such as the stages of a pipeline."""

    tiles: Tiles
    data: Any

    def at(self, index: Any) -> SharedTile:
        expect_below("the tile's index", index, self.tiles.count)
        return SharedTile(self.tiles.layout, self.data + index * self.tiles.layout.size)


def _check_over(array: Any, layout: Any, byte_offset: Any = 0) -> None:
    require_layout(layout)
    if not hasattr(array, "alignment"):  # only the simulator knows that, and the size
        return
    if layout.has_chunks and array.alignment < 16:
        raise SimulationError(f"the array's alignment is {array.alignment}; expected alignment=16 or more")
    if not 0 <= byte_offset <= (nbytes := array.size * array.dtype.itemsize) - layout.nbytes:
        found = f"a tile of {layout.nbytes} bytes at offset {byte_offset} of an array of {nbytes}"
        raise SimulationError(f"access out of bounds: {found}")


@checked(_check_over)
def tile_over(array: Any, layout: Any, byte_offset: Any = 0) -> SharedTile:
    """A tile laid over a `cuda.shared.array` of any type, static or dynamic, so many bytes into it."""
    return SharedTile(layout, ptx.shared_pointer(array, layout.dtype, byte_offset))


@device_function
def fetch_chunk(target: Any, source: Any, count: Any) -> None:
    """Fill 16 bytes with `count` elements and then zeros. sm_75 has to go through registers."""
    if source.dtype.itemsize == 1 or ptx.capability() >= 80:  # no tiling for sm_75 has types of one byte
        ptx.cp_async(target, source, count * source.dtype.itemsize)
        return
    chunk = register_array(16 // source.dtype.itemsize, source.dtype)
    if count == len(chunk):
        ptx.load_vector(chunk, source)
    else:
        for i in static_range(len(chunk)):
            if i < count:
                chunk[i] = source[i]
    ptx.store_vector(target, chunk)


@device_function
def fetch_element(target: Any, source: Any, is_inside: Any) -> None:
    """Start to copy one element of 4 bytes or more; or to write 0, if the source is past an edge."""
    if ptx.capability() >= 80 and source.dtype.itemsize == 16:
        ptx.cp_async(target, source, 16 if is_inside else 0)
    elif ptx.capability() >= 80:
        ptx.cp_async_element(target, source, source.dtype.itemsize if is_inside else 0)
    else:
        target[0] = source[0] if is_inside else convert(0, source.dtype)


@device_function
def commit_fetches() -> None:
    """Close a group of fetches."""
    if ptx.capability() >= 80:
        ptx.cp_async_commit()


@device_function
def wait_fetches(pending: Any) -> None:
    """Wait for this thread's share of all but the latest `pending` groups, which is a constant."""
    if ptx.capability() >= 80:
        ptx.cp_async_wait(pending)
