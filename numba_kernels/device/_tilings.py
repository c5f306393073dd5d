"""How a block's threads share the product of two shared tiles: on tensor cores, or by multiply-adds."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numba import cuda

from .. import _dtypes, ptx
from .._compiler import RegisterArray, register_array, static, static_range
from ..layout import Padded, Swizzled
from ..ptx.memory import reinterpreted
from ._fragments import ACCUMULATOR, load_a, load_b, mma, mma_tiles, narrow
from ._numbers import multiply_add
from ._output import Output
from ._tiles import SharedTile, Tiles


@static
@dataclass(frozen=True)
class Tiling:
    """A block forms a `rows` x `cols` tile, `depth` of k a step, with a grid of warps.

    A subclass has `layout`, `slice`, `accumulators`, `fragments`, `read`, `multiply` and `stash`.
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
    lags: bool = False  # each slice is multiplied only once the next is being read
    blocks_per_sm: int = 1  # that must fit, which limits the registers

    @property
    def threads(self) -> int:
        return 32 * self.warp_rows * self.warp_cols

    @property
    def sum_type(self) -> np.dtype:
        return _dtypes.accumulator(self.a_type)

    @property
    def fragment_types(self) -> tuple[np.dtype, np.dtype]:
        return self.a_type, self.b_type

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

    @property
    def sums_layout(self) -> Padded:
        """For `stash`."""
        return Padded(self.rows, self.cols, self.sum_type, min(8, 64 // self.sum_type.itemsize))

    @property
    def scaled_layout(self) -> Padded:
        """The same for sums that have been scaled, and so are float32."""
        return replace(self.sums_layout, dtype=_dtypes.float32)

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

    @property
    def fragments(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of what a thread holds of a slice of A, and of B."""
        return (self.accumulators[0], self.slice // 2), (self.accumulators[1], self.slice // 4)

    def read(
        self, a: RegisterArray, b: RegisterArray, a_tile: SharedTile, b_tile: SharedTile, k: Any
    ) -> None:
        row, col = self.warp_origin()
        load_a(a, a_tile, row, k)
        load_b(b, b_tile, k, col)

    def multiply(self, acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
        mma_tiles(acc, a, b)

    def store(self, out: Output, acc: RegisterArray) -> None:
        row, col = self.warp_origin()
        out.store_tiles(acc, row, col)

    def stash(self, tile: SharedTile, acc: RegisterArray) -> None:
        (row, col), (down, across) = self.warp_origin(), ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
        pair = register_array(2, tile.layout.dtype)
        for j in static_range(acc.shape[1]):
            for i in static_range(2 * acc.shape[0]):
                narrow(pair, acc[i // 2, j].reshape(2, 2)[i % 2])
                ptx.store_vector(tile.beyond(row + down, col + across, 8 * i, 8 * j), pair)


@static
@dataclass(frozen=True)
class ComplexTiling(Tiling):
    """complex128 by `mma.sync`, as a real product with twice the columns and twice the k.

    A number of A or of the result is the row (re, im), and one of B is the matrix ((re, im), (-im, re)).
    """

    slice: ClassVar[int] = 4

    @property
    def fragment_types(self) -> tuple[np.dtype, np.dtype]:
        return _dtypes.float64, _dtypes.float64

    def layout(self, lines: int, dtype: np.dtype, k_major: bool) -> Any:
        return Padded(lines, self.depth, dtype, 2 if k_major else 4, by_columns=not k_major)

    @property
    def accumulators(self) -> tuple[int, int, int]:
        return self.rows // self.warp_rows // 16, self.cols // self.warp_cols // 4, 2

    @property
    def fragments(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.accumulators[0], 4), (self.accumulators[1], 2)

    def read(
        self, a: RegisterArray, b: RegisterArray, a_tile: SharedTile, b_tile: SharedTile, k: Any
    ) -> None:
        (row, col), line, along = self.warp_origin(), cuda.threadIdx.x % 32 // 4, cuda.threadIdx.x % 4
        sign = np.int64(along & ~line & 1) << 63
        for half in static_range(2):
            for i in static_range(2 * len(a)):
                number = a_tile.beyond(row + line, along // 2, 8 * i, k + 2 * half)
                a[i // 2, 2 * half + i % 2] = reinterpreted(number, np.float64)[along % 2]
            for j in static_range(len(b)):
                number = b_tile.beyond(along // 2, col + line // 2, k + 2 * half, 4 * j)
                bits = reinterpreted(number, np.int64)[(along ^ line) & 1]
                b[j, half] = np.int64(bits ^ sign).view(np.float64)

    def multiply(self, acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
        parts = register_array(4, np.float64)
        for j in static_range(len(b)):
            for i in static_range(len(a)):
                for half in static_range(2):
                    parts[2 * half], parts[2 * half + 1] = acc[i, j, half].real, acc[i, j, half].imag
                mma(parts, a[i], b[j])
                for half in static_range(2):
                    acc[i, j, half] = complex(parts[2 * half], parts[2 * half + 1])

    def stash(self, tile: SharedTile, acc: RegisterArray) -> None:
        (row, col), lane = self.warp_origin(), cuda.threadIdx.x % 32
        for j in static_range(acc.shape[1]):
            for i in static_range(2 * acc.shape[0]):
                tile.beyond(row + lane // 4, col + lane % 4, 8 * i, 4 * j)[0] = acc[i // 2, j, i % 2]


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

    @property
    def fragments(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.accumulators[0], self.slice), (self.accumulators[1], self.slice)

    def read(
        self, a: RegisterArray, b: RegisterArray, a_tile: SharedTile, b_tile: SharedTile, k: Any
    ) -> None:
        (row, col), lane = self.warp_origin(), cuda.threadIdx.x % 32
        self._read(a, a_tile, row, lane // 4, 8, k)
        self._read(b, b_tile.transposed(), col, lane % 4, 4, k)

    def multiply(self, acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
        for d in static_range(self.slice):
            for i in static_range(len(a)):
                for j in static_range(len(b)):
                    acc[i, j] = multiply_add(a[i, d], b[j, d], acc[i, j], acc.dtype)

    def stash(self, tile: SharedTile, acc: RegisterArray) -> None:
        (row, col), lane = self.warp_origin(), cuda.threadIdx.x % 32
        for i in static_range(acc.shape[0]):
            line = tile.pointer(row + self.place(i, lane // 4, 8, self.a_k_major), col)
            for j in static_range(acc.shape[1]):
                line[self.place(j, lane % 4, 4, self.b_k_major)] = acc[i, j]
