"""Compressed sparse rows as kernels see them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from .._compiler import struct
from .._runtime import Tensor
from ..device._reductions import lower_bound


@struct
class Rows:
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


def tensors_of(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    return rows.starts, rows.columns, rows.values


def map_rows(change: Callable[[Tensor], Tensor], rows: Rows) -> Rows:
    return Rows(rows.count, *map(change, tensors_of(rows)))


def rows_of_scipy(matrix: scipy.sparse.csr_array) -> Rows:
    """`matrix` must be canonical."""
    indices = (np.ascontiguousarray(array, np.int32) for array in (matrix.indptr, matrix.indices))
    return Rows(np.int32(matrix.shape[0]), *map(Tensor.of, (*indices, np.ascontiguousarray(matrix.data))))


def scipy_of_rows(rows: Rows, cols: int) -> scipy.sparse.csr_array:
    """A view of rows on the host."""
    starts, columns, values = (tensor.numpy() for tensor in tensors_of(rows))
    return scipy.sparse.csr_array((values, columns, starts), shape=(int(rows.count), cols))
