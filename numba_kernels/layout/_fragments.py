"""Which lane of a warp holds which element of an `mma.sync` operand.

The index maths follows MLIR's NVGPU dialect and the PTX manual. The 32 lanes form 8 groups of 4: the
group picks a row (for B, a column), and the place within the group picks the position along it.
"""

import operator
from dataclasses import dataclass
from typing import Any

from .. import _dtypes
from ._pictures import Cell, labelled_grid

_INPUT_TYPES = {
    "m16n8k4": ("tf32",),
    "m16n8k8": ("tf32", "float16", "bfloat16", "float64"),
    "m16n8k16": ("float16", "bfloat16"),
    "m16n8k32": ("int8", "float8_e4m3fn", "float8_e5m2"),
    "m8n8k4": ("float64",),
}


@dataclass(frozen=True)
class Fragment:
    """The share of a `rows` x `cols` operand that each lane holds. Made by `mma_fragment`."""

    operand: str
    rows: int
    cols: int
    run: int  # how many neighbours a lane holds side by side

    @property
    def size(self) -> int:
        """Elements per lane."""
        return self.rows * self.cols // 32

    def coord(self, lane: Any, element: Any) -> tuple[Any, Any]:
        """The (row, col) of one element of a lane. Works inside a kernel too."""
        group, member = lane // 4, lane % 4
        register, along = element // self.run, member * self.run + element % self.run
        if self.operand == "b":
            return along + register * 4 * self.run, group
        # A and C: registers alternate between rows `group` and `group + 8`, then move on along the row.
        return group + register % 2 * 8, along + register // 2 * 4 * self.run

    def coords(self, lane: int) -> list[tuple[int, int]]:
        """The (row, col) of each of a lane's elements, in register order."""
        if not 0 <= operator.index(lane) < 32:
            raise ValueError(f"lane is {lane}; expected 0 to 31")
        return [self.coord(int(lane), element) for element in range(self.size)]

    def owner(self, row: int, col: int) -> tuple[int, int]:
        """The (lane, element) that holds position (row, col)."""
        for lane in range(32):
            if (row, col) in (held := self.coords(lane)):
                return lane, held.index((row, col))
        raise ValueError(f"(row, col) is ({row}, {col}); expected a position in {self.rows} x {self.cols}")

    def _repr_html_(self) -> str:
        cells = [[Cell("", None)] * self.cols for _ in range(self.rows)]
        for lane in range(32):
            for element, (row, col) in enumerate(self.coords(lane)):
                cells[row][col] = Cell(
                    str(lane), lane % 4, str(element), f"({row}, {col}): lane {lane}, element {element}"
                )
        what = f"Operand {self.operand}, {self.rows} x {self.cols}. Each cell names the lane that holds it"
        return labelled_grid(cells, f"{what} and, in small, which of its {self.size} elements it is.")


def mma_fragment(shape: str, operand: str, dtype: Any) -> Fragment:
    """The layout of one operand of `mma.sync`.

    Parameters
    ----------
    shape : "m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32" or "m8n8k4"
    operand : "a" (m x k), "b" (k x n) or "c" (m x n)
    dtype : the type of the inputs, also for operand "c": "tf32", or an element type
    """
    if shape not in _INPUT_TYPES:
        raise ValueError(f"shape is {shape!r}; expected one of {', '.join(_INPUT_TYPES)}")
    if operand not in ("a", "b", "c"):
        raise ValueError(f"operand is {operand!r}; expected 'a', 'b' or 'c'")
    name = "tf32" if str(dtype) == "tf32" else _dtypes.parse(dtype).name
    if name not in _INPUT_TYPES[shape]:
        raise ValueError(f"dtype is {name}; {shape} takes {' or '.join(_INPUT_TYPES[shape])}")
    rows, depth = (int(length) for length in shape[1:].split("n8k"))
    run = 1 if name == "tf32" else max(4 // _dtypes.parse(name).itemsize, 1)  # as many as fill a register
    if operand == "c":
        return Fragment("c", rows, 8, 2)
    return Fragment("a", rows, depth, run) if operand == "a" else Fragment("b", depth, 8, run)
