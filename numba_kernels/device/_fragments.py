"""Tensor-core operands: from shared tiles into registers, and their products."""

from typing import Any

from .. import _dtypes, ptx
from .._compiler import checked, device_function, static, static_range
from ..layout import Fragment, mma_fragment
from ..ptx import RegisterArray
from ._checks import describe
from ._numbers import nearest_tf32
from ._tiles import SharedTile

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
        product = ptx.register_array(4, acc.dtype)
        ptx.mma_sync(product, a, b)
        for i in static_range(4):
            acc.reshape(4)[i] += product[i]
    else:
        ptx.mma_sync(acc, a, b)


@device_function
def mma_tiles(acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
    """acc[i, j] += a[i] @ b[j] for a warp's whole patch of tiles."""
    for j in static_range(len(b)):
        for i in static_range(len(a)):
            if acc.dtype == _dtypes.complex128:
                _complex_mma(acc[i, j], a[i], b[j])
            else:
                mma(acc[i, j], a[i], b[j])


@device_function
def _complex_mma(acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
    """Four real products. Taking the numbers apart only gives their registers other names."""
    sums, left = ptx.register_array((2, 4), _dtypes.float64), ptx.register_array((2, 4), _dtypes.float64)
    right = ptx.register_array((3, 2), _dtypes.float64)
    for i in static_range(4):
        sums[0, i], sums[1, i], left[0, i], left[1, i] = acc[i].real, acc[i].imag, a[i].real, a[i].imag
    for i in static_range(2):
        right[0, i], right[1, i], right[2, i] = b[i].real, b[i].imag, -b[i].imag
    mma(sums[0], left[0], right[0])
    mma(sums[1], left[0], right[1])
    mma(sums[0], left[1], right[2])
    mma(sums[1], left[1], right[0])
    for i in static_range(4):
        acc[i] = complex(sums[0, i], sums[1, i])


@device_function
def load_a(a: RegisterArray, tile: SharedTile, row: Any, k: Any) -> None:
    """Fragments a[i] for the 16 rows from `row + 16 i` of an m x k tile.

    A swizzled tile is read by `ldmatrix`, which can transpose 16-bit elements only.
    """
    fragment, lane = _A[min(a.dtype.itemsize // 2, 3)], ptx.thread_id() % 32
    # Each register is an 8 x 8 matrix to `ldmatrix`, whose corner is where lane 0's share of it starts.
    down, along = fragment.coord(0, lane // 8 * fragment.run)
    for i in static_range(len(a)):
        if not tile.layout.is_swizzled:
            for element in static_range(fragment.size):
                m, depth = fragment.coord(lane, element)
                a[i, element] = tile.beyond(m, depth, row + 16 * i, k)[0]
        elif tile.layout.by_columns:
            ptx.load_matrices(a[i], tile.beyond(down, along + lane % 8, row + 16 * i, k), True)
        else:
            ptx.load_matrices(a[i], tile.beyond(down + lane % 8, along, row + 16 * i, k), False)
    _round_if_tf32(a.reshape(-1))


@device_function
def load_b(b: RegisterArray, tile: SharedTile, k: Any, col: Any) -> None:
    """Fragments b[j] for the 8 columns from `col + 8 j` of a k x n tile."""
    fragment, lane = _B[min(b.dtype.itemsize // 2, 3)], ptx.thread_id() % 32
    pairs = b.reshape(len(b) // 2, -1)  # one `ldmatrix` fills two fragments
    along, across = fragment.coord(0, lane // 8 % 2 * fragment.run)[0], lane // 16 * 8
    for j in static_range(len(pairs)):
        if not tile.layout.is_swizzled:
            for element in static_range(2 * fragment.size):
                depth, n = fragment.coord(lane, element % fragment.size)
                pairs[j, element] = tile.beyond(depth, n, k, col + 16 * j + element // fragment.size * 8)[0]
        elif tile.layout.by_columns:
            ptx.load_matrices(pairs[j], tile.beyond(along, across + lane % 8, k, col + 16 * j), False)
        else:
            ptx.load_matrices(pairs[j], tile.beyond(along + lane % 8, across, k, col + 16 * j), True)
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
