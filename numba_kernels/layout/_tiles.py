"""Two ways to lay a matrix tile out in shared memory so that reading across its lines hits every bank."""

import operator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from .. import _dtypes
from ._banks import extra_passes
from ._pictures import Cell, labelled_grid

_SHOWN = 16  # lines, and cells of each, in a picture


@dataclass(frozen=True)
class _Tile:
    """A `rows` x `cols` tile, stored as lines: its rows, or with `by_columns` its columns."""

    rows: int
    cols: int
    dtype: Any  # a name or a type, which becomes an np.dtype
    _: KW_ONLY
    by_columns: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _dtypes.parse(self.dtype))
        for name in ("rows", "cols"):
            object.__setattr__(self, name, operator.index(getattr(self, name)))
        if min(self.rows, self.cols) < 1:
            raise ValueError(f"the tile is {self.rows} x {self.cols}; expected at least 1 x 1")

    @cached_property
    def transposed(self) -> Self:
        """The same memory, seen as the transposed matrix."""
        return replace(self, rows=self.cols, cols=self.rows, by_columns=not self.by_columns)

    @cached_property
    def lines(self) -> int:
        return self.cols if self.by_columns else self.rows

    @cached_property
    def line_length(self) -> int:
        return self.rows if self.by_columns else self.cols

    @property
    def size(self) -> int:
        return self.rows * self.cols

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @cached_property
    def chunk(self) -> int:
        """Elements in 16 bytes."""
        return 16 // self.dtype.itemsize

    @property
    def has_chunks(self) -> bool:
        """Whether every line is made of aligned 16 bytes."""
        return self.line_length % self.chunk == 0 and self.size // self.lines % self.chunk == 0

    def offset(self, row: Any, col: Any) -> Any:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        """The bank in which each chunk starts; or each element, if there are no chunks."""
        lines, step = self.transposed if self.by_columns else self, self.chunk if self.has_chunks else 1
        width = step * self.dtype.itemsize

        def cell(line: int, place: int) -> Cell:
            byte = lines.offset(line, place) * self.dtype.itemsize
            return Cell(str(byte // 4 % 32), byte // max(width, 4), hint=f"byte {byte}")

        cells = [
            [cell(i, j) for j in range(0, lines.cols, step)[:_SHOWN]] for i in range(lines.rows)[:_SHOWN]
        ]
        together = min(128 // max(width, 4), lines.rows)
        extra = extra_passes({i: lines.offset(i, 0) * self.dtype.itemsize for i in range(together)}, width)
        name, is_cut = "column" if self.by_columns else "row", max(lines.rows, lines.cols // step) > _SHOWN
        caption = (
            f"{type(self).__name__} {self.rows} x {self.cols} of {self.dtype}{', its corner' * is_cut}. "
            f"A line is a {name}, and a cell {width} bytes of it, with the bank in which they start. "
            f"Reading {together} cells, one below the other, takes {extra + 1} pass{'es' * bool(extra)}."
        )
        return labelled_grid(cells, caption, step)


@dataclass(frozen=True)
class Swizzled(_Tile):
    """Lines are cut into 16-byte chunks, and each line permutes its chunks by an XOR with its own number.

    `Swizzled(rows, cols, dtype, by_columns=False)`: the lines are the rows, or the columns. Their number is a
    multiple of 8, and their length of 32 bytes.

    A tile with lines over 128 bytes is stored as panels of that width, one after the other. These are the
    32-, 64- and 128-byte swizzles that Hopper's TMA and `wgmma` use.
    """

    is_swizzled: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lines % 8 or self.line_length % (2 * self.chunk):
            raise ValueError(
                f"the tile is {self}; expected a multiple of 8 lines, each a multiple of 32 bytes"
            )

    @cached_property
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
    """Line by line, with `padding` unused elements after each. For kernels that read without `ldmatrix`.

    `Padded(rows, cols, dtype, padding=1, by_columns=False)`: the lines are the rows, or the columns.
    """

    padding: int = 1
    is_swizzled: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if operator.index(self.padding) < 0:
            raise ValueError(f"padding is {self.padding}; expected 0 or more")

    @property
    def size(self) -> int:
        return self.lines * (self.line_length + self.padding)

    def offset(self, row: Any, col: Any) -> Any:
        """Where element (row, col) is stored, counted in elements."""
        line, place = (col, row) if self.by_columns else (row, col)
        return line * (self.line_length + self.padding) + place

    def offset_beyond(self, row: Any, col: Any, down: Any, across: Any) -> Any:
        return self.offset(row, col) + self.offset(down, across)
