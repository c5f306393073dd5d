"""Sparse matrices in global memory."""

from typing import Any

import numpy as np

from .._compiler import device_function, struct
from ._reductions import lower_bound


@device_function
def csr_key(row: Any, col: Any) -> Any:
    """An int64 by which entries sort into the order of compressed rows."""
    return np.int64(row) << 32 | np.int64(col)


@struct
class CsrMatrix:
    """Compressed sparse rows: row r has the entries from `starts[r]` up to `starts[r + 1]`, by column.

    Indices and `count`, the number of rows, are int32; all three arrays are contiguous.
    """

    count: Any
    starts: Any
    columns: Any
    values: Any

    def span(self, row: Any) -> tuple[Any, Any]:
        return self.starts[row], self.starts[row + 1]

    def row_of(self, entry: Any) -> Any:
        return lower_bound(self.starts, np.int32(1), self.count, entry + 1) - 1
