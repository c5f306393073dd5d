"""The shared tile through which warps sum their partial outputs, after FlashAttention's `Smem_tile_o`."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from ._pictures import Cell, labelled_grid


@dataclass(frozen=True)
class OutputTileLayout:
    """16 rows of float32; each holds the `width` partial sums of warp 0, then those of warp 1, and so on.

    A warp writes its accumulators 8 bytes at a time, in `mma.sync`'s layout. The block reads them back
    16 bytes at a time, row by row, ready for coalesced stores. An XOR of the column with the row keeps
    both free of bank conflicts from width 32 up. Offsets count elements.
    """

    width: int
    warps: int

    def __post_init__(self) -> None:
        if self.width not in (16, 32, 64, 128):
            raise ValueError(f"width is {self.width}; expected 16, 32, 64 or 128")
        if self.warps not in (4, 8):
            raise ValueError(f"warps is {self.warps}; expected 4 or 8")

    @property
    def row_size(self) -> int:
        return self.width * self.warps

    @property
    def nbytes(self) -> int:
        return 16 * self.row_size * 4

    @property
    def threads_per_row(self) -> int:
        return self.width // 4

    @property
    def rows_per_read(self) -> int:
        return 32 * self.warps // self.threads_per_row

    @property
    def reads(self) -> int:
        return math.ceil(16 / self.rows_per_read)

    def write_offset(self, thread: Any, tile: Any, half: Any) -> Any:
        """Where a thread puts its pair from 16 x 8 accumulator `tile`; `half` 1 is the lower eight rows."""
        lane, warp = thread % 32, thread // 32
        pairs_per_warp = self.width // 2
        write_row = (thread & 0x1C) // 4 + 8 * half
        write_col = warp * pairs_per_warp + lane % pairs_per_warp
        return write_row * self.row_size + (write_col ^ (4 * tile)) * 2

    def read_coord(self, thread: Any, read: Any) -> tuple[Any, Any]:
        """The row and first column of the four sums that a thread forms on its `read`-th read."""
        return thread // self.threads_per_row + read * self.rows_per_read, thread % self.threads_per_row * 4

    def read_offset(self, thread: Any, read: Any, warp: Any) -> Any:
        """Where `warp`'s share of those four sums lies."""
        read_row, col = self.read_coord(thread, read)
        read_col = (col // 4) ^ (2 * (read_row % min(self.width // 8, 8)))
        return read_row * self.row_size + warp * self.width + read_col * 4

    def is_active(self, thread: Any, read: Any) -> Any:
        """A narrow tile has fewer sums than the block has threads, so its last read is partial."""
        return self.read_coord(thread, read)[0] < 16

    def _repr_html_(self) -> str:
        """Who writes, and who reads, each place of warp 0's share."""
        shown = min(self.width, 32)
        writes, reads = ([[Cell("", None)] * (self.width // run) for _ in range(16)] for run in (2, 4))
        for lane, tile, half in itertools.product(range(32), range(self.width // 8), range(2)):
            row, place = divmod(self.write_offset(lane, tile, half), self.row_size)
            writes[row][place // 2] = Cell(str(lane), tile, hint=f"lane {lane}, accumulator {tile}")
        for thread, read in itertools.product(range(32 * self.warps), range(self.reads)):
            if self.is_active(thread, read):
                row, place = divmod(self.read_offset(thread, read, 0), self.row_size)
                col = self.read_coord(thread, read)[1]
                reads[row][place // 4] = Cell(
                    str(thread), col // 8, str(read) * (self.reads > 1), f"columns from {col}"
                )
        part = f"the first {shown} of " * (shown < self.width)
        what = f"Warp 0's share of the output tile, as stored: {part}{self.width} floats a row."
        return labelled_grid(
            [row[: shown // 2] for row in writes],
            f"{what} Writes: the lane that stores each pair, with a colour for each 16 x 8 accumulator.",
            2,
        ) + labelled_grid(
            [row[: shown // 4] for row in reads],
            f"Reads: the thread that loads each four{' (in small, on which read)' * (self.reads > 1)}, "
            f"and adds the same four of the other {self.warps - 1} warps.",
            4,
        )
