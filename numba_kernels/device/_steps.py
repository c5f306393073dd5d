"""The steps of a tensor-core kernel, on Numba arrays and with checks: fetch, load, multiply and store.

The library's own kernels use the same blocks without this layer.
"""

from typing import Any

import numpy as np

from .. import _dtypes, ptx
from .._compiler import checked, convert, declared, device_function, static_range
from .._runtime import Tensor, as_kernel_sees
from ..ptx import RegisterArray
from . import _fragments
from ._arguments import matrix_of
from ._checks import describe, require_matrix, require_place, require_registers
from ._fragments import ACCUMULATOR
from ._matrix import Matrix
from ._tiles import SharedTile, fetch_chunk


@declared("matrix_parts")
def _parts(array: np.ndarray) -> tuple[Any, ...]:
    matrix = as_kernel_sees(matrix_of(Tensor.of(array)))
    return matrix.data, matrix.rows, matrix.cols, matrix.row_stride, matrix.col_stride


@device_function
def _window(array: Any, row: Any, col: Any) -> Matrix:
    data, rows, cols, row_stride, col_stride = _parts(array)
    return Matrix(data, rows, cols, row_stride, col_stride, (0, 0)).window(np.int32(row), np.int32(col))


def _require_tile(tile: Any) -> None:
    if not isinstance(tile, SharedTile):
        raise TypeError(f"tile is {describe(tile)}; expected a SharedTile, such as shared_tile gives")


def _check_fetch(tile: Any, array: Any, row: Any, col: Any, fill: Any = 0) -> None:
    _require_tile(tile)
    require_matrix("array", array)
    require_place("row", row)
    require_place("col", col)


@checked(_check_fetch)
def fetch_tile(tile: SharedTile, array: Any, row: Any, col: Any, fill: Any = 0) -> None:
    """Start to copy the part of a 2-D array from (row, col) on into a tile, with `fill` past its edges.

    The whole block calls this. The tile is ready after `commit_fetches`, `wait_fetches` and a barrier.
    The copy is asynchronous, 16 bytes at a time, if the array has the tile's type and order and its lines
    are aligned to that. Otherwise, or at an edge with a `fill` other than 0, it goes element by element.
    """
    if tile.layout.by_columns:
        _fetch_lines(
            tile.transposed(), _window(array, row, col).transposed(), convert(fill, tile.layout.dtype)
        )
    else:
        _fetch_lines(tile, _window(array, row, col), convert(fill, tile.layout.dtype))


@device_function
def _fetch_lines(tile: SharedTile, source: Matrix, fill: Any) -> None:
    layout = tile.layout
    if source.data.dtype == layout.dtype and layout.has_chunks:  # known at compile time
        zeros_will_do = fill == 0 or source.contains(layout.rows - 1, layout.cols - 1)
        is_aligned = (ptx.low_address(source.data) | source.row_stride * layout.dtype.itemsize) % 16 == 0
        is_able = layout.dtype.itemsize > 1 or ptx.capability() >= 80
        if is_able and is_aligned and source.col_stride == 1 and zeros_will_do:
            per_row = layout.cols // layout.chunk
            for index in range(ptx.thread_id(), layout.rows * per_row, ptx.block_size()):
                row, col = index // per_row, index % per_row * layout.chunk
                inside = min(max(source.cols - col, 0), layout.chunk) if row < source.rows else 0
                fetch_chunk(tile.pointer(row, col), source.data + (row * source.row_stride + col), inside)
            return
    for index in range(ptx.thread_id(), layout.rows * layout.cols, ptx.block_size()):
        row, col = index // layout.cols, index % layout.cols
        value = fill
        if source.contains(row, col):
            value = convert(source.pointer(row, col)[0], layout.dtype)
        tile.pointer(row, col)[0] = value


def _check_fragments(name: str, fragments: Any, tile: Any, line: Any, k: Any) -> None:
    """`tile` is m x k for A, and k x n for B."""
    _require_tile(tile)
    layout, lines = (tile.layout, 16) if name == "a" else (tile.layout.transposed, 8)
    if (dtype := layout.dtype) not in ptx.matrix.TYPE_NAMES or dtype == _dtypes.int32:
        raise TypeError(f"the tile is of {dtype}; expected a type that the tensor cores take (see mma)")
    depth = max(32 // dtype.itemsize, 8)
    require_registers(name, fragments, ("m" if name == "a" else "n", lines * depth // 32), dtype)
    if name == "b" and len(fragments) % 2:
        raise TypeError(
            f"b has {len(fragments)} fragments; expected an even number, since they are read in pairs"
        )
    if layout.is_swizzled and (dtype.itemsize == 8 or (layout.by_columns and dtype.itemsize != 2)):
        other = "" if dtype.itemsize == 8 else f", or by_columns={name == 'b'}"
        raise TypeError(f"ldmatrix cannot read {name} from {tile.layout}; expected a Padded tile{other}")
    if layout.rows < lines * len(fragments) or layout.cols < depth:
        raise TypeError(
            f"{name} has {len(fragments)} fragments of {lines} by {depth}, which do not fit in {tile.layout}"
        )
    require_place("row" if name == "a" else "col", line, 16, layout.rows - lines * len(fragments))
    require_place("k", k, depth, layout.cols - depth)


@checked(lambda a, tile, row, k: _check_fragments("a", a, tile, row, k))
def load_a(a: RegisterArray, tile: SharedTile, row: Any, k: Any) -> None:
    """A whole warp reads the fragments a[i], for the 16 rows from `row + 16 i` of an m x k tile.

    A fragment is 16 deep and has 8 elements for 16-bit floats, 8 and 4 for float32 (which is rounded to tf32)
    and float64, and 32 and 16 for 8-bit types. `row` is a multiple of 16, and `k` of that depth.
    """
    _fragments.load_a(a, tile, np.int32(row), np.int32(k))


@checked(lambda b, tile, k, col: _check_fragments("b", b, tile, col, k))
def load_b(b: RegisterArray, tile: SharedTile, k: Any, col: Any) -> None:
    """As `load_a`: an even number of fragments b[j], of half the size, for the 8 columns from `col + 8 j`."""
    _fragments.load_b(b, tile, np.int32(k), np.int32(col))


def _check_product(acc: Any, a: Any, b: Any) -> None:
    require_registers("a", a, ("m", "size"))
    require_registers("b", b, ("n", a.shape[1] // 2))
    if not ptx.matrix.types_match(a.dtype, b.dtype):
        raise TypeError(f"a is {a.dtype} and b is {b.dtype}; expected one type (`assign` converts)")
    require_registers("acc", acc, (len(a), len(b), 4), _dtypes.accumulator(a.dtype))


@checked(_check_product)
def mma_tiles(acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
    """acc[i, j] += a[i] @ b[j], by a whole warp: `mma` for each of its 16 x 8 tiles."""
    _fragments.mma_tiles(acc, a, b)


def _check_load(acc: Any, tile: Any, row: Any, col: Any) -> None:
    _require_tile(tile)
    require_registers("acc", acc, ("m", "n", 4))
    rows, cols = 16 * acc.shape[0], 8 * acc.shape[1]
    if tile.layout.rows < rows or tile.layout.cols < cols:
        raise TypeError(f"acc stands for {rows} x {cols}, which does not fit in {tile.layout}")
    require_place("row", row, 1, tile.layout.rows - rows)
    require_place("col", col, 2, tile.layout.cols - cols)


@checked(_check_load)
def load_tiles(acc: RegisterArray, tile: SharedTile, row: Any, col: Any) -> None:
    """A whole warp reads acc[i, j], the 16 x 8 part of a tile at (row + 16 i, an even col + 8 j)."""
    down, across = ACCUMULATOR.coord(ptx.thread_id() % 32, 0)
    pair = ptx.register_array(2, tile.layout.dtype)
    for i in static_range(acc.shape[0]):
        for j in static_range(acc.shape[1]):
            for half in static_range(2):
                m, n = np.int32(row) + down + 16 * i + 8 * half, np.int32(col) + across + 8 * j
                if (
                    tile.layout.has_chunks
                    and not tile.layout.by_columns
                    and 2 <= tile.layout.dtype.itemsize <= 8
                ):
                    ptx.load_vector(pair, tile.pointer(m, n))
                else:
                    pair[0], pair[1] = tile.get(m, n), tile.get(m, n + 1)
                acc[i, j, 2 * half], acc[i, j, 2 * half + 1] = pair[0], pair[1]


def _check_scale(acc: Any, factors: Any) -> None:
    require_registers("acc", acc, ("m", "n", 4))
    require_registers("factors", factors, (len(acc), 2))


@checked(_check_scale)
def scale_rows(acc: RegisterArray, factors: RegisterArray) -> None:
    """Multiply this lane's upper row of each acc[i, j] by factors[i, 0], and its lower by factors[i, 1]."""
    for i in static_range(acc.shape[0]):
        for j in static_range(acc.shape[1]):
            for element in static_range(4):
                acc[i, j, element] *= factors[i, element // 2]


def _check_store(array: Any, acc: Any, row: Any, col: Any) -> None:
    require_matrix("array", array)
    require_registers("acc", acc, ("m", "n", 4))
    require_place("row", row)
    require_place("col", col)


@checked(_check_store)
def store_tiles(array: Any, acc: RegisterArray, row: Any, col: Any) -> None:
    """A whole warp stores acc[i, j], the 16 x 8 tile at (row + 16 i, col + 8 j), up to the edges."""
    down, across = ACCUMULATOR.coord(ptx.thread_id() % 32, 0)
    mine = _window(array, row + down, col + across)
    for i in static_range(acc.shape[0]):
        for j in static_range(acc.shape[1]):
            for element in static_range(4):
                m, n = 16 * i + element // 2 * 8, 8 * j + element % 2
                if mine.contains(m, n):
                    mine.pointer(m, n)[0] = acc[i, j, element]
