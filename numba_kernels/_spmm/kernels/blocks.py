"""A matrix's blocks as kernels see them."""

from typing import Any

from numba_kernels.device import struct


@struct
class StoredBlocks:
    """The slots that are not padding: block row r has the entries from `starts[r]` up to `starts[r + 1]`."""

    starts: Any
    slots: Any
    columns: Any
