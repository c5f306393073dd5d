"""Two ways to lay a matrix tile out in shared memory so that reading down a column hits every bank."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Swizzled:
    """Rows are cut into 16-byte chunks, and each row permutes its chunks by an XOR with its own number.

    A tile wider than 128 bytes is stored as panels of that width, one after the other. These are the
    32-, 64- and 128-byte swizzles that Hopper's copy engine and `wgmma` use.
    """

    rows: int
    cols: int
    dtype: np.dtype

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

    def offset(self, row: Any, col: Any) -> Any:
        """Where element (row, col) is stored, counted in elements."""
        width = min(self.cols, 8 * self.chunk)
        chunks = width // self.chunk
        # Narrow rows share the 32 banks with their neighbours, so the pattern moves on less often.
        twist = row // (8 // chunks) % chunks * self.chunk
        return col // width * (self.rows * width) + row * width + ((col % width) ^ twist)

    def offset_beyond(self, row: Any, col: Any, down: Any, across: Any) -> Any:
        """`offset(row + down, col + across)`, if `down` is a multiple of 8 and `across` shares no bit with `col`.

        With a thread's own place first and constants second, this costs one XOR, which a loop can hoist.
        """
        width = min(self.cols, 8 * self.chunk)
        return (self.offset(row, col) ^ (across % width)) + (across // width * self.rows + down) * width


@dataclass(frozen=True)
class Padded:
    """Row by row, with one unused element after each. For kernels that read single elements."""

    rows: int
    cols: int
    dtype: np.dtype

    @property
    def size(self) -> int:
        return self.rows * (self.cols + 1)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def offset(self, row: Any, col: Any) -> Any:
        """Where element (row, col) is stored, counted in elements."""
        return row * (self.cols + 1) + col
