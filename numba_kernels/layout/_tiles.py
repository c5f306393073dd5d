"""Two ways to lay a matrix tile out in shared memory so that reading across its lines hits every bank."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from .. import _dtypes


@dataclass(frozen=True)
class _Tile:
    """A `rows` x `cols` tile, stored as lines: its rows, or with `by_columns` its columns."""

    rows: int
    cols: int
    dtype: np.dtype
    _: KW_ONLY
    by_columns: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _dtypes.parse(self.dtype))

    @property
    def transposed(self) -> Self:
        """The same memory, seen as the transposed matrix."""
        return replace(self, rows=self.cols, cols=self.rows, by_columns=not self.by_columns)

    @property
    def lines(self) -> int:
        return self.cols if self.by_columns else self.rows

    @property
    def line_length(self) -> int:
        return self.rows if self.by_columns else self.cols

    @property
    def size(self) -> int:
        return self.rows * self.cols

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def chunk(self) -> int:
        """Elements in 16 bytes."""
        return 16 // self.dtype.itemsize


@dataclass(frozen=True)
class Swizzled(_Tile):
    """Lines are cut into 16-byte chunks, and each line permutes its chunks by an XOR with its own number.

    A tile with lines over 128 bytes is stored as panels of that width, one after the other. These are the
    32-, 64- and 128-byte swizzles that Hopper's copy engine and `wgmma` use.
    """

    is_swizzled: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lines % 8 or self.lines < 1 or self.line_length < 1 or self.line_length % (2 * self.chunk):
            raise ValueError(
                f"the tile is {self}; expected a multiple of 8 lines, each a multiple of 32 bytes"
            )

    @property
    def width(self) -> int:
        """Of a panel, in elements."""
        return min(self.line_length & -self.line_length, 8 * self.chunk)

    def offset(self, row: Any, col: Any) -> Any:
        """Where element (row, col) is stored, counted in elements."""
        line, place = (col, row) if self.by_columns else (row, col)
        chunks = self.width // self.chunk
        # Narrow lines share the 32 banks with their neighbours, so the pattern moves on less often.
        twist = line // (8 // chunks) % chunks * self.chunk
        return (place // self.width * self.lines + line) * self.width + ((place % self.width) ^ twist)

    def offset_beyond(self, row: Any, col: Any, down: Any, across: Any) -> Any:
        """`offset(row + down, col + across)`, for a move by 8 n lines that carries no bit along the line.

        With a thread's own place first and constants second, this costs one XOR, which a loop can hoist.
        """
        lines, places = (across, down) if self.by_columns else (down, across)
        panels = places // self.width
        return (self.offset(row, col) ^ (places % self.width)) + (panels * self.lines + lines) * self.width


@dataclass(frozen=True)
class Padded(_Tile):
    """Line by line, with `padding` unused elements after each. For kernels that read without `ldmatrix`."""

    padding: int = 1
    is_swizzled: ClassVar[bool] = False

    @property
    def size(self) -> int:
        return self.lines * (self.line_length + self.padding)

    def offset(self, row: Any, col: Any) -> Any:
        """Where element (row, col) is stored, counted in elements."""
        line, place = (col, row) if self.by_columns else (row, col)
        return line * (self.line_length + self.padding) + place

    def offset_beyond(self, row: Any, col: Any, down: Any, across: Any) -> Any:
        return self.offset(row, col) + self.offset(down, across)
