"""A `CsrMatrix` of tensors, on the host."""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from .._runtime import Tensor
from ..device._csr import CsrMatrix


def tensors_of(rows: CsrMatrix) -> tuple[Tensor, Tensor, Tensor]:
    return rows.starts, rows.columns, rows.values


def map_rows(change: Callable[[Tensor], Tensor], rows: CsrMatrix) -> CsrMatrix:
    return CsrMatrix(rows.count, *map(change, tensors_of(rows)))


def rows_of_scipy(matrix: scipy.sparse.csr_array) -> CsrMatrix:
    """`matrix` must be canonical."""
    indices = (np.ascontiguousarray(array, np.int32) for array in (matrix.indptr, matrix.indices))
    return CsrMatrix(
        np.int32(matrix.shape[0]), *map(Tensor.of, (*indices, np.ascontiguousarray(matrix.data)))
    )


def scipy_of_rows(rows: CsrMatrix, cols: int) -> scipy.sparse.csr_array:
    """A view of rows on the host."""
    starts, columns, values = (tensor.numpy() for tensor in tensors_of(rows))
    return scipy.sparse.csr_array((values, columns, starts), shape=(int(rows.count), cols))
