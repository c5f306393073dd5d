"""Tensor-core operands: from shared tiles into registers, and their products."""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from .. import _dtypes, ptx
from .._compiler import (
    RegisterArray,
    checked,
    device_function,
    register_array,
    static,
    static_range,
)
from ..layout import Fragment, mma_fragment
from ..ptx.matrix import TYPE_NAMES, types_match
from ._checks import describe, require_place, require_registers
from ._numbers import nearest_tf32
from ._tiles import SharedTile, require_tile

static(Fragment)

ACCUMULATOR = mma_fragment("m16n8k16", "c", "float16")
# For inputs of 1, 2, 4 and 8 bytes. Up to 4, each takes 32 bytes along k: four registers of A, two of B.
_SHAPES = [("m16n8k32", "int8"), ("m16n8k16", "float16"), ("m16n8k8", "tf32"), ("m16n8k8", "float64")]
_A, _B = (tuple(mma_fragment(shape, side, kind) for shape, kind in _SHAPES) for side in "ab")


def _check_mma(acc: Any, a: Any, b: Any) -> None:
    """The instruction checks their sizes and types."""
    for name, value in (("acc", acc), ("a", a), ("b", b)):
        if not isinstance(value, RegisterArray):
            raise TypeError(f"{name} is {describe(value)}; expected a register array")


@checked(_check_mma)
def mma(acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
    """acc += a @ b for one 16 x 8 tile, by the whole warp, on the tensor cores.

    The arguments are register arrays laid out as `layout.mma_fragment` says. `acc` has 4 elements.

    ========  ==========================  =======  ======
    shape     a and b                     acc      needs
    ========  ==========================  =======  ======
    m16n8k16  8 and 4 of float16          float32  sm_75
    m16n8k16  8 and 4 of bfloat16         float32  sm_80
    m16n8k8   4 and 2 of float16          float32  sm_75
    m16n8k8   4 and 2 of bfloat16         float32  sm_80
    m16n8k8   4 and 2 of float32 (tf32)   float32  sm_80
    m16n8k4   2 and 1 of float32 (tf32)   float32  sm_80
    m16n8k8   4 and 2 of float64          float64  sm_80
    m16n8k32  16 and 8 of int8            int32    sm_80
    m16n8k32  16 and 8 of float8          float32  sm_89
    ========  ==========================  =======  ======

    tf32 uses the upper 19 bits of each float32, and ignores the rest. The tensor cores of sm_89 keep only 13
    bits of a sum of float8 products, so there each product starts from 0 and is added to `acc` in float32.
    """
    if a.dtype == _dtypes.float16 and a.size == 8 and b.size == 4 and ptx.capability() < 80:
        for half in static_range(2):  # m16n8k16 is two m16n8k8, side by side
            ptx.mma_sync(acc, a.reshape(2, 4)[half], b.reshape(2, 2)[half])
    elif a.dtype == _dtypes.float64 and a.size == 4 and b.size == 2 and ptx.capability() < 90:
        for part in static_range(4):  # m16n8k8 is four m8n8k4
            ptx.mma_sync(acc.reshape(2, 2)[part % 2], a.reshape(4, 1)[part], b.reshape(2, 1)[part // 2])
    elif a.dtype.itemsize == 1 and acc.dtype == _dtypes.float32 and ptx.capability() == 89:
        product = register_array(4, acc.dtype)
        ptx.mma_sync(product, a, b)
        for i in static_range(4):
            acc.reshape(4)[i] += product[i]
    else:
        ptx.mma_sync(acc, a, b)


def _check_product(acc: Any, a: Any, b: Any) -> None:
    require_registers("a", a, ("m", "size"))
    require_registers("b", b, ("n", a.shape[1] // 2))
    if not types_match(a.dtype, b.dtype):
        raise TypeError(f"a is {a.dtype} and b is {b.dtype}; expected one type (`assign` converts)")
    require_registers("acc", acc, (len(a), len(b), 4), _dtypes.accumulator(a.dtype))


@checked(_check_product)
def mma_tiles(acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
    """acc[i, j] += a[i] @ b[j] by a whole warp: `mma` for each of its 16 x 8 tiles."""
    for j in static_range(len(b)):
        for i in static_range(len(a)):
            mma(acc[i, j], a[i], b[j])


def _check_fragments(name: str, fragments: Any, tile: Any, line: Any, k: Any) -> None:
    """`tile` is m x k for A, and k x n for B."""
    require_tile(tile)
    size, depth, length = _fragment_shape(name, tile.layout)
    require_registers(name, fragments, ("m" if name == "a" else "n", size), tile.layout.dtype)
    lines = 16 if name == "a" else 8
    if name == "b" and len(fragments) % 2:
        raise TypeError(
            f"b has {len(fragments)} fragments; expected an even number, since they are read in pairs"
        )
    if length[0] < lines * len(fragments) or length[1] < depth:
        raise TypeError(
            f"{name} has {len(fragments)} fragments of {lines} by {depth}, which do not fit in {tile.layout}"
        )
    require_place("row" if name == "a" else "col", line, 16, length[0] - lines * len(fragments))
    require_place("k", k, depth, length[1] - depth)


@cache
def _fragment_shape(name: str, given: Any) -> tuple[int, int, tuple[int, int]]:
    """A fragment's elements and its depth along k; and the tile's lengths across k and along it."""
    layout, lines = (given, 16) if name == "a" else (given.transposed, 8)
    dtype = layout.dtype
    if dtype not in TYPE_NAMES or dtype == _dtypes.int32:
        raise TypeError(f"the tile is of {dtype}; expected a type that the tensor cores take (see mma)")
    if layout.is_swizzled and (dtype.itemsize >= 8 or (layout.by_columns and dtype.itemsize != 2)):
        other = "" if dtype.itemsize >= 8 else f", or by_columns={name == 'b'}"
        raise TypeError(f"ldmatrix cannot read {name} from {given}; expected a Padded tile{other}")
    depth = max(32 // dtype.itemsize, 8)
    return lines * depth // 32, depth, (layout.rows, layout.cols)


@checked(lambda a, tile, row, k: _check_fragments("a", a, tile, row, k))
def load_a(a: RegisterArray, tile: SharedTile, row: Any, k: Any) -> None:
    """A whole warp reads the fragments a[i], for the 16 rows from `row + 16 i` of an m x k tile.

    A fragment is 16 deep and has 8 elements for 16-bit floats, 8 and 4 for float32 (which is rounded to tf32)
    and float64, and 32 and 16 for 8-bit types. `row` is a multiple of 16, and `k` of that depth.
    A swizzled tile is read by `ldmatrix`, which can transpose 16-bit elements only. So is a padded tile of
    16-bit floats whose lines are aligned to 16 bytes.
    """
    top, first_k = np.int32(row), np.int32(k)
    fragment, lane = _A[min(a.dtype.itemsize // 2, 3)], cuda.threadIdx.x % 32
    # Each register is an 8 x 8 matrix to `ldmatrix`, whose corner is where lane 0's share of it starts.
    down, along = fragment.coord(0, lane // 8 * fragment.run)
    by_ldmatrix = tile.layout.is_swizzled or (tile.layout.has_chunks and a.dtype.itemsize == 2)
    for i in static_range(len(a)):
        if not by_ldmatrix:
            for element in static_range(fragment.size):
                m, depth = fragment.coord(lane, element)
                a[i, element] = tile.beyond(m, depth, top + 16 * i, first_k)[0]
        elif tile.layout.by_columns:
            ptx.ldmatrix(a[i], tile.beyond(down, along + lane % 8, top + 16 * i, first_k), True)
        else:
            ptx.ldmatrix(a[i], tile.beyond(down + lane % 8, along, top + 16 * i, first_k), False)
    _round_if_tf32(a.reshape(-1))


@checked(lambda b, tile, k, col: _check_fragments("b", b, tile, col, k))
def load_b(b: RegisterArray, tile: SharedTile, k: Any, col: Any) -> None:
    """As `load_a`: an even number of fragments b[j], of half the size, for the 8 columns from `col + 8 j`."""
    first_k, left = np.int32(k), np.int32(col)
    fragment, lane = _B[min(b.dtype.itemsize // 2, 3)], cuda.threadIdx.x % 32
    pairs = b.reshape(len(b) // 2, -1)  # one `ldmatrix` fills two fragments
    along, across = fragment.coord(0, lane // 8 % 2 * fragment.run)[0], lane // 16 * 8
    by_ldmatrix = tile.layout.is_swizzled or (tile.layout.has_chunks and b.dtype.itemsize == 2)
    for j in static_range(len(pairs)):
        if not by_ldmatrix:
            for element in static_range(2 * fragment.size):
                depth, n = fragment.coord(lane, element % fragment.size)
                pairs[j, element] = tile.beyond(
                    depth, n, first_k, left + 16 * j + element // fragment.size * 8
                )[0]
        elif tile.layout.by_columns:
            ptx.ldmatrix(pairs[j], tile.beyond(along, across + lane % 8, first_k, left + 16 * j), False)
        else:
            ptx.ldmatrix(pairs[j], tile.beyond(along + lane % 8, across, first_k, left + 16 * j), True)
    _round_if_tf32(b.reshape(-1))


@device_function
def _round_if_tf32(values: RegisterArray) -> None:
    if values.dtype == _dtypes.float32:
        for i in static_range(len(values)):
            values[i] = nearest_tf32(values[i])


@device_function
def narrow(into: RegisterArray, values: RegisterArray) -> None:
    """`into.assign(values)`, two elements an instruction where the hardware can."""
    if into.dtype in _dtypes.HALVES and values.dtype == _dtypes.float32 and ptx.capability() >= 80:
        pairs = values.reshape(-1, 2)
        for i in static_range(len(pairs)):
            ptx.pack(into.reshape(-1, 2)[i], pairs[i, 0], pairs[i, 1])
    else:
        into.assign(values)
