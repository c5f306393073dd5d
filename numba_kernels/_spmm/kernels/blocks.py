"""A matrix's blocks as kernels see them."""

from typing import Any

from numba_kernels.device import struct


@struct
class StoredBlocks:
    """The slots that are not padding: block row r has the entries from `starts[r]` up to `starts[r + 1]`."""

    starts: Any
    slots: Any
    columns: Any
    each: Any  # the entries of a row if all have as many, and else 0

    def span(self, block_row: Any) -> tuple[Any, Any]:
        """Most matrices have no padding, which spares a wait for memory."""
        if self.each:
            return block_row * self.each, (block_row + 1) * self.each
        return self.starts[block_row], self.starts[block_row + 1]
