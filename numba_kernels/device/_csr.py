"""Sparse matrices in global memory."""

from typing import Any

import numpy as np

from .._compiler import device_function, struct
from ._reductions import lower_bound


@device_function
def csr_key(row: Any, col: Any) -> Any:
    return np.int64(row) << 32 | np.int64(col)


@struct
class CsrMatrix:
    """Row r has the entries from `starts[r]` up to `starts[r + 1]`, in rising order of column.

    Indices and `count`, the number of rows, are int32; all three arrays are contiguous.
    """

    count: Any
    starts: Any
    columns: Any
    values: Any

    def span(self, row: Any) -> tuple[Any, Any]:
        return self.starts[row], self.starts[row + 1]

    def row_of(self, entry: Any) -> Any:
        return lower_bound(self.starts, 1, self.count, entry + 1) - 1
