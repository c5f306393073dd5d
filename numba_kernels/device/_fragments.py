"""Tensor-core operands: from shared tiles into registers, and their products."""

from typing import Any

from .. import _dtypes, ptx
from .._compiler import device_function, static, static_range
from ..layout import Fragment, mma_fragment
from ..ptx import RegisterArray
from ._tiles import SharedTile

static(Fragment)

# Both shapes take 32 bytes along k, in four registers of A and two of B.
_A16, _B16, ACCUMULATOR = (mma_fragment("m16n8k16", operand, "float16") for operand in "abc")
_A32, _B32 = (mma_fragment("m16n8k8", operand, "tf32") for operand in "ab")


@device_function
def mma(acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
    """acc += a @ b for one 16 x 8 tile, by the whole warp, on the tensor cores.

    The arguments are register arrays laid out as `layout.mma_fragment` says. `acc` is 4 of float32.

    ========  ==========================  ===========
    shape     a and b                     needs
    ========  ==========================  ===========
    m16n8k16  8 and 4 of float16          sm_75
    m16n8k16  8 and 4 of bfloat16         sm_80
    m16n8k8   4 and 2 of float16          sm_75
    m16n8k8   4 and 2 of float32 (tf32)   sm_80
    m16n8k4   2 and 1 of float32 (tf32)   sm_80
    ========  ==========================  ===========

    tf32 uses the upper 19 bits of each float32, and ignores the rest.
    """
    if a.dtype == _dtypes.float16 and a.size == 8 and b.size == 4 and ptx.capability() < 80:
        for half in static_range(2):  # m16n8k16 is two m16n8k8, side by side
            ptx.mma_sync(acc, a.reshape(2, 4)[half], b.reshape(2, 2)[half])
    else:
        ptx.mma_sync(acc, a, b)


@device_function
def mma_tiles(acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
    """acc[i, j] += a[i] @ b[j] for a warp's whole patch of tiles."""
    for j in static_range(len(b)):
        for i in static_range(len(a)):
            mma(acc[i, j], a[i], b[j])


@device_function
def load_a(a: RegisterArray, tile: SharedTile, row: Any, k: Any, k_major: bool) -> None:
    """Fragments a[i] for the 16 rows from `row + 16 i`. The tile is (m, k) if `k_major`, else (k, m)."""
    fragment = _A32 if a.dtype == _dtypes.float32 else _A16
    lane = ptx.thread_id() % 32
    # Each register is an 8 x 8 matrix to `ldmatrix`, whose corner is where lane 0's share of it starts.
    down, along = fragment.coord(0, lane // 8 * fragment.run)
    for i in static_range(len(a)):
        first = row + 16 * i
        if k_major:
            ptx.load_matrices(a[i], tile.beyond(down + lane % 8, along, first, k), False)
        elif a.dtype != _dtypes.float32:
            ptx.load_matrices(a[i], tile.beyond(along + lane % 8, down, k, first), True)
        else:  # `ldmatrix` can transpose 16-bit elements only
            for element in static_range(fragment.size):
                m, depth = fragment.coord(lane, element)
                a[i, element] = tile.get(k + depth, first + m)
    _round_if_tf32(a.reshape(-1))


@device_function
def load_b(b: RegisterArray, tile: SharedTile, col: Any, k: Any, k_major: bool) -> None:
    """Fragments b[j] for the 8 columns from `col + 8 j`. The tile is (n, k) if `k_major`, else (k, n)."""
    fragment = _B32 if b.dtype == _dtypes.float32 else _B16
    lane = ptx.thread_id() % 32
    pairs = b.reshape(len(b) // 2, -1)  # one `ldmatrix` fills two fragments
    along, across = fragment.coord(0, lane // 8 % 2 * fragment.run)[0], lane // 16 * 8
    for j in static_range(len(pairs)):
        first = col + 16 * j
        if k_major:
            ptx.load_matrices(pairs[j], tile.beyond(across + lane % 8, along, first, k), False)
        elif b.dtype != _dtypes.float32:
            ptx.load_matrices(pairs[j], tile.beyond(along + lane % 8, across, k, first), True)
        else:
            for element in static_range(2 * fragment.size):
                depth, n = fragment.coord(lane, element % fragment.size)
                pairs[j, element] = tile.get(k + depth, first + element // fragment.size * 8 + n)
    _round_if_tf32(b.reshape(-1))


@device_function
def _round_if_tf32(values: RegisterArray) -> None:
    if values.dtype == _dtypes.float32:
        for i in static_range(len(values)):
            values[i] = ptx.round_tf32(values[i])


@device_function
def narrow(into: RegisterArray, values: RegisterArray) -> None:
    """`into.assign(values)`, two elements an instruction where the hardware can."""
    if into.dtype in _dtypes.HALVES and values.dtype == _dtypes.float32 and ptx.capability() >= 80:
        pairs = values.reshape(-1, 2)
        for i in static_range(len(pairs)):
            ptx.pack(into.reshape(-1, 2)[i], pairs[i, 0], pairs[i, 1])
    else:
        into.assign(values)
