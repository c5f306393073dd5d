"""How a block's threads share the product of two shared tiles: on tensor cores, or by multiply-adds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import _dtypes, ptx
from .._compiler import RegisterArray, register_array, static, static_range
from ..layout import Padded, Swizzled
from ._fragments import load_a, load_b, mma_tiles
from ._numbers import multiply_add
from ._output import Output
from ._tiles import SharedTile, Tiles


@static
@dataclass(frozen=True)
class Tiling:
    """A block forms a `rows` x `cols` tile, `depth` of k a step, with a grid of warps.

    A subclass says how: it has `layout`, `accumulators`, `slice`, `multiply` and `store`.
    """

    a_type: np.dtype
    b_type: np.dtype
    rows: int
    cols: int
    depth: int
    warp_rows: int
    warp_cols: int
    stages: int
    a_k_major: bool = True  # whether k runs along the operand's contiguous axis
    b_k_major: bool = False
    by_elements: bool = False  # the operands' lines are not aligned to 16 bytes

    @property
    def threads(self) -> int:
        return 32 * self.warp_rows * self.warp_cols

    @property
    def sum_type(self) -> np.dtype:
        return _dtypes.accumulator(self.a_type)

    def layout(self, lines: int, dtype: np.dtype, k_major: bool) -> Any:
        """The layout of a tile of A, or of the transpose of a tile of B."""
        raise NotImplementedError

    @property
    def a_tiles(self) -> Tiles:
        return Tiles(self.layout(self.rows, self.a_type, self.a_k_major), self.stages, 0)

    @property
    def b_tiles(self) -> Tiles:
        layout = self.layout(self.cols, self.b_type, self.b_k_major).transposed
        return Tiles(layout, self.stages, self.stages * self.a_tiles.layout.nbytes)

    @property
    def shared_bytes(self) -> int:
        return int(self.stages * (self.a_tiles.layout.nbytes + self.b_tiles.layout.nbytes))

    def fetch(self, tile: SharedTile, source: Any, whole: bool) -> None:
        if self.by_elements:
            tile.fetch_elements(source, self.threads, whole)
        else:
            tile.fetch(source, self.threads, whole)

    def warp_origin(self) -> tuple[Any, Any]:
        warp = cuda.threadIdx.x // 32
        row, col = warp % self.warp_rows, warp // self.warp_rows
        return row * (self.rows // self.warp_rows), col * (self.cols // self.warp_cols)


@static
@dataclass(frozen=True)
class MmaTiling(Tiling):
    """Warps use `mma.sync`; float32 means tf32. Types of one byte must have k along their lines."""

    def layout(self, lines: int, dtype: np.dtype, k_major: bool) -> Any:
        if dtype.itemsize <= 2 or (dtype.itemsize == 4 and k_major):
            return Swizzled(lines, self.depth, dtype, by_columns=not k_major)
        return Padded(
            lines, self.depth, dtype, 4 if k_major else 32 // dtype.itemsize, by_columns=not k_major
        )

    @property
    def accumulators(self) -> tuple[int, int, int]:
        """The shape of a thread's accumulators: its warp's 16 x 8 tiles, down and across."""
        return self.rows // self.warp_rows // 16, self.cols // self.warp_cols // 8, 4

    @property
    def slice(self) -> int:
        """How much of k one `multiply` takes."""
        return max(32 // self.a_type.itemsize, 8)

    def multiply(self, acc: RegisterArray, a_tile: SharedTile, b_tile: SharedTile, k: Any) -> None:
        a = register_array((acc.shape[0], self.slice // 2), self.a_type)
        b = register_array((acc.shape[1], self.slice // 4), self.b_type)
        row, col = self.warp_origin()
        load_a(a, a_tile, row, k)
        load_b(b, b_tile, k, col)
        mma_tiles(acc, a, b)

    def store(self, out: Output, acc: RegisterArray) -> None:
        row, col = self.warp_origin()
        out.store_tiles(acc, row, col)


@static
@dataclass(frozen=True)
class FmaTiling(Tiling):
    """Threads use multiply-adds. A warp's lanes stand 8 down and 4 across, and read 16 bytes at once."""

    def layout(self, lines: int, dtype: np.dtype, k_major: bool) -> Any:
        return Padded(lines, self.depth, dtype, self.slice * k_major, by_columns=not k_major)

    @property
    def accumulators(self) -> tuple[int, int]:
        return self.rows // self.warp_rows // 8, self.cols // self.warp_cols // 4

    @property
    def slice(self) -> int:
        return 16 // self.a_type.itemsize

    def place(self, index: Any, lane: Any, lanes: Any, k_major: bool) -> Any:
        """The `index`-th of the rows or columns of one of `lanes` lanes, such that no reads conflict."""
        run = 1 if k_major else self.slice
        return (index // run * lanes + lane) * run + index % run

    def _read(self, part: RegisterArray, tile: SharedTile, first: Any, lane: Any, lanes: Any, k: Any) -> None:
        """part[i, d] = tile[this lane's i-th row, k + d]"""
        k_major, vector = not tile.layout.by_columns, register_array(self.slice, part.dtype)
        for i in static_range(len(part)):
            if k_major:
                ptx.load_vector(part[i], tile.pointer(first + self.place(i, lane, lanes, True), k))
            else:
                top, d = i - i % self.slice, i % self.slice
                ptx.load_vector(vector, tile.pointer(first + self.place(top, lane, lanes, False), k + d))
                for down in static_range(self.slice):
                    part[top + down, d] = vector[down]

    def multiply(self, acc: RegisterArray, a_tile: SharedTile, b_tile: SharedTile, k: Any) -> None:
        a = register_array((acc.shape[0], self.slice), self.a_type)
        b = register_array((acc.shape[1], self.slice), self.b_type)
        (row, col), lane = self.warp_origin(), cuda.threadIdx.x % 32
        self._read(a, a_tile, row, lane // 4, 8, k)
        self._read(b, b_tile.transposed(), col, lane % 4, 4, k)
        for d in static_range(self.slice):
            for i in static_range(len(a)):
                for j in static_range(len(b)):
                    acc[i, j] = multiply_add(a[i, d], b[j, d], acc[i, j], acc.dtype)

    def store(self, out: Output, acc: RegisterArray) -> None:
        (row, col), lane = self.warp_origin(), cuda.threadIdx.x % 32
        for i in static_range(acc.shape[0]):
            line = out.window(row + self.place(i, lane // 4, 8, self.a_k_major), col)
            for j in static_range(acc.shape[1]):
                line.store(0, self.place(j, lane % 4, 4, self.b_k_major), acc[i, j])
