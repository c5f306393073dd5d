"""The warp-wide matrix instructions: `ldmatrix` and `mma.sync`."""

from functools import cache
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import Asm, instruction
from ..layout import mma_fragment
from .memory import Pointer
from .registers import RegisterArray
from .threads import current_thread


def _load_text(into: Any, row: Any, transpose: Any) -> Asm:
    modifier = ".trans" if transpose.literal_value else ""
    return Asm(
        f"ldmatrix.sync.aligned.m8n8.x{into.nbytes // 4}{modifier}.shared.b16 {{$into}}, [$row];", "out p -"
    )


def _load_meaning(lanes: dict[int, Any]) -> None:
    _, into, pointer, transpose = lanes[0]
    count = into.nbytes // 4
    rows = pointer.memory.read_rows([(lanes[i][0], lanes[i][2].address) for i in range(8 * count)])
    matrices = rows.view(np.uint16).reshape(count, 8, 8)
    if transpose:
        matrices = matrices.swapaxes(1, 2)
    by_lane = np.ascontiguousarray(matrices.reshape(count, 32, 2).swapaxes(0, 1)).reshape(32, -1)
    for lane, values in enumerate(by_lane.view(into.dtype).reshape(32, *into.shape)):
        lanes[lane][1].data[...] = values


@instruction(_load_text)
def load_matrices(into: RegisterArray, row: Pointer, transpose: bool) -> None:
    """Load 1, 2 or 4 matrices of 8 rows of 16 bytes, one into each register of `into`.

    Lane 8i + r points at row r of matrix i. Lane 4r + c receives bytes 4c to 4c + 3 of row r, after the
    matrix, seen as 8 x 8 16-bit elements, has been transposed if that is asked for.
    """
    thread = current_thread()
    thread.together("ldmatrix", _load_meaning, (thread, into, row, transpose), whole_warp=True)


_SHAPES = {  # by A's type and elements per lane: the shape, the inputs' type, the first architecture
    (_dtypes.float16, 4): ("m16n8k8", "float16", 75),
    (_dtypes.float16, 8): ("m16n8k16", "float16", 80),
    (_dtypes.bfloat16, 8): ("m16n8k16", "bfloat16", 80),
    (_dtypes.float32, 2): ("m16n8k4", "tf32", 80),
    (_dtypes.float32, 4): ("m16n8k8", "tf32", 80),
}


def _shape_of(acc: Any, a: Any, b: Any) -> tuple[str, str, int]:
    found = _SHAPES.get((a.dtype, a.size))
    if found is None:
        expected = ", ".join(f"{size} of {dtype}" for dtype, size in _SHAPES)
        raise TypeError(f"a has {a.size} elements of {a.dtype}; expected one of: {expected}")
    if (b.dtype, b.size) != (a.dtype, a.size // 2):
        raise TypeError(f"b has {b.size} elements of {b.dtype}; expected {a.size // 2} of {a.dtype}")
    if (acc.dtype, acc.size) != (_dtypes.float32, 4):
        raise TypeError(f"acc has {acc.size} elements of {acc.dtype}; expected 4 of float32")
    return found


def _mma_text(acc: Any, a: Any, b: Any) -> Asm:
    shape, inputs, _ = _shape_of(acc, a, b)
    kind = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}[inputs]
    text = f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 {{$acc}}, {{$a}}, {{$b}}, {{$acc}};"
    return Asm(text, "inout bits bits")


@cache
def _positions(shape: str, operand: str, inputs: str) -> tuple[np.ndarray, np.ndarray]:
    """For each element of the matrix, its place in the lanes' registers laid end to end; and the reverse."""
    fragment = mma_fragment(shape, operand, inputs)
    flat = np.array([[row * fragment.cols + col for row, col in fragment.coords(lane)] for lane in range(32)])
    return np.argsort(flat, axis=None).reshape(fragment.rows, fragment.cols), flat


def _mma_meaning(lanes: dict[int, Any]) -> None:
    shape, inputs, _ = _shape_of(*lanes[0])
    matrices = []
    for i, operand in enumerate("cab"):
        values = np.concatenate([lanes[lane][i].data for lane in range(32)], axis=None)
        if inputs == "tf32" and operand != "c":
            values = (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
        matrices.append(values[_positions(shape, operand, inputs)[0]].astype(np.float64))
    c, a, b = matrices
    by_lane = (a @ b + c).astype(np.float32).ravel()[_positions(shape, "c", inputs)[1]]
    for lane, values in enumerate(by_lane.reshape(32, *lanes[0][0].shape)):
        lanes[lane][0].data[...] = values


@instruction(_mma_text)
def mma_sync(acc: RegisterArray, a: RegisterArray, b: RegisterArray) -> None:
    """acc += a @ b on the tensor cores. The sizes and types choose the shape; float32 inputs are tf32."""
    since = _shape_of(acc, a, b)[2]
    current_thread().together("mma.sync", _mma_meaning, (acc, a, b), whole_warp=True, since=since)
