"""The warp-wide matrix instructions: `ldmatrix`, `stmatrix` and `mma.sync`."""

from functools import cache
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import Asm, RegisterArray, instruction
from ..layout import mma_fragment
from .memory import Pointer
from .threads import current_thread


def _load_text(into: Any, row: Any, transpose: Any) -> Asm:
    modifier = ".trans" if transpose.literal_value else ""
    return Asm(
        f"ldmatrix.sync.aligned.m8n8.x{into.nbytes // 4}{modifier}.shared.b16 {{$into}}, [$row];", "out p -"
    )


def _load_meaning(lanes: dict[int, Any]) -> None:
    _, into, pointer, transpose = lanes[0]
    count = into.nbytes // 4
    places = pointer.memory.record_rows([(lanes[i][0], lanes[i][2].address) for i in range(8 * count)], "ld")
    matrices = pointer.memory.data[places].view(np.uint16).reshape(count, 8, 8)
    if transpose:
        matrices = matrices.swapaxes(1, 2)
    by_lane = np.ascontiguousarray(matrices.reshape(count, 32, 2).swapaxes(0, 1)).reshape(32, -1)
    for lane, values in enumerate(by_lane.view(into.dtype).reshape(32, *into.shape)):
        lanes[lane][1].data[...] = values


@instruction(_load_text)
def ldmatrix(into: RegisterArray, row: Pointer, transpose: bool) -> None:
    """Load 1, 2 or 4 matrices of 8 rows of 16 bytes, one into each register of `into`.

    Lane 8i + r points at row r of matrix i. Lane 4r + c receives bytes 4c to 4c + 3 of row r, after the
    matrix, seen as 8 x 8 16-bit elements, has been transposed if that is asked for.
    """
    thread = current_thread()
    thread.together("ldmatrix", _load_meaning, (thread, into, row, transpose), whole_warp=True)


def _store_text(row: Any, values: Any, transpose: Any) -> Asm:
    modifier = ".trans" if transpose.literal_value else ""
    return Asm(f"stmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 [$row], {{$values}};", "p bits -")


def _store_meaning(lanes: dict[int, Any]) -> None:
    _, pointer, _, transpose = lanes[0]
    by_lane = np.array([lanes[lane][2].data.ravel().view(np.uint32) for lane in range(32)])
    matrices = np.ascontiguousarray(by_lane.T).view(np.uint16).reshape(4, 8, 8)
    places = pointer.memory.record_rows([(lanes[i][0], lanes[i][1].address) for i in range(32)], "st")
    pointer.memory.data[places] = (
        (matrices.mT.copy() if transpose else matrices).view(np.uint8).reshape(32, 16)
    )


@instruction(_store_text)
def stmatrix(row: Pointer, values: RegisterArray, transpose: bool) -> None:
    """The reverse of `ldmatrix`, for four matrices."""
    thread = current_thread()
    thread.together("stmatrix", _store_meaning, (thread, row, values, transpose), whole_warp=True, since=90)


# What the tensor cores call each input type; float32 means tf32.
TYPE_NAMES = {
    _dtypes.float16: "f16",
    _dtypes.bfloat16: "bf16",
    _dtypes.float32: "tf32",
    _dtypes.float64: "f64",
    _dtypes.int8: "s8",
    _dtypes.float8_e4m3: "e4m3",
    _dtypes.float8_e5m2: "e5m2",
    _dtypes.int32: "s32",
}
_SHAPES = {  # by A's type and elements per lane: the shape, and the first architecture that has it
    (_dtypes.float16, 4): ("m16n8k8", 75),
    (_dtypes.float16, 8): ("m16n8k16", 80),
    (_dtypes.bfloat16, 4): ("m16n8k8", 80),
    (_dtypes.bfloat16, 8): ("m16n8k16", 80),
    (_dtypes.float32, 2): ("m16n8k4", 80),
    (_dtypes.float32, 4): ("m16n8k8", 80),
    (_dtypes.float64, 1): ("m8n8k4", 80),
    (_dtypes.float64, 4): ("m16n8k8", 90),
    (_dtypes.int8, 16): ("m16n8k32", 80),
    (_dtypes.float8_e4m3, 16): ("m16n8k32", 89),
    (_dtypes.float8_e5m2, 16): ("m16n8k32", 89),
}


def types_match(a: np.dtype, b: np.dtype) -> bool:
    return a == b or (a in _dtypes.FLOAT8 and b in _dtypes.FLOAT8)


def as_factor(values: np.ndarray) -> np.ndarray:
    """What the tensor cores see of these inputs, exactly, as float64."""
    if values.dtype == _dtypes.float32:
        values = (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    return values.astype(np.float64)


def as_sum(values: np.ndarray, dtype: np.dtype, is_short: bool) -> np.ndarray:
    """A short sum keeps 13 bits of mantissa: that of float8 by `mma.sync` on sm_89, and by `wgmma`."""
    sums = (values.astype(np.int64) if dtype.kind == "i" else values).astype(dtype)
    return (sums.view(np.uint32) & np.uint32(0xFFFFFC00)).view(dtype) if is_short else sums


@cache
def positions(shape: str, operand: str, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """For each element of the matrix, its place in the lanes' registers laid end to end; and the reverse."""
    fragment = mma_fragment(shape, operand, "tf32" if dtype == _dtypes.float32 else dtype)
    flat = np.array([[row * fragment.cols + col for row, col in fragment.coords(lane)] for lane in range(32)])
    return np.argsort(flat, axis=None).reshape(fragment.rows, fragment.cols), flat


def _shape_of(acc: Any, a: Any, b: Any) -> tuple[str, int]:
    if (a.dtype, a.size) not in _SHAPES:
        expected = ", ".join(f"{size} of {dtype}" for dtype, size in _SHAPES)
        raise TypeError(f"a has {a.size} elements of {a.dtype}; expected one of: {expected}")
    shape, since = _SHAPES[a.dtype, a.size]
    b_size, acc_size = (positions(shape, operand, a.dtype)[0].size // 32 for operand in "bc")
    if b.size != b_size or not types_match(a.dtype, b.dtype):
        raise TypeError(f"b has {b.size} elements of {b.dtype}; expected {b_size} of {a.dtype}")
    if (acc.dtype, acc.size) != (dtype := _dtypes.accumulator(a.dtype), acc_size):
        raise TypeError(f"acc has {acc.size} elements of {acc.dtype}; expected {acc_size} of {dtype}")
    return shape, since


def _mma_text(acc: Any, a: Any, b: Any) -> Asm:
    total = "f32" if acc.dtype == _dtypes.float32 else TYPE_NAMES[acc.dtype]
    kinds = f"{total}.{TYPE_NAMES[a.dtype]}.{TYPE_NAMES[b.dtype]}.{total}"
    text = f"mma.sync.aligned.{_shape_of(acc, a, b)[0]}.row.col.{kinds} {{$acc}}, {{$a}}, {{$b}}, {{$acc}};"
    return Asm(text, "inout in in" if a.dtype == _dtypes.float64 else "inout bits bits")


def _mma_meaning(lanes: dict[int, Any]) -> None:
    shape, dtype = _shape_of(*lanes[0])[0], lanes[0][1].dtype
    c, a, b = (
        np.concatenate([lanes[lane][i].data for lane in range(32)], axis=None)[
            positions(shape, name, dtype)[0]
        ]
        for i, name in enumerate("cab")
    )
    is_short = dtype in _dtypes.FLOAT8 and current_thread().block.arch == 89
    sums = as_sum(as_factor(a) @ as_factor(b) + c, c.dtype, is_short)
    by_lane = sums.ravel()[positions(shape, "c", dtype)[1]]
    for lane, values in enumerate(by_lane.reshape(32, *lanes[0][0].shape)):
        lanes[lane][0].data[...] = values


@instruction(_mma_text)
def mma_sync(acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
    """acc += a @ b on the tensor cores. The sizes and types choose the shape; float32 inputs are tf32."""
    since = _shape_of(acc, a, b)[1]
    current_thread().together("mma.sync", _mma_meaning, (acc, a, b), whole_warp=True, since=since)
