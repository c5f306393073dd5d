"""The CPU's short way for a `Csr` on the host and NumPy arrays that need no conversion.

The checks of the general way take longer than a small product. So a matrix remembers the loop for the last
shape and type that passed them. Each function gives None for anything else, right or wrong.
"""

from typing import Any

import numpy as np

from .._dtypes import WIDE_FLOATS
from .._runtime import Tensor
from .._runtime.settings import current_backend
from .._sparse.csr import Csr
from .._sparse.semiring import compiled
from ..device._csr import CsrMatrix
from . import cpu


def _is_plain(array: Any) -> bool:
    return type(array) is np.ndarray and (flags := array.flags).c_contiguous and flags.aligned


def _fits(a: Csr, shape: tuple[int, ...], rows: int) -> bool:
    is_modest = len(shape) in (1, 2) and 0 < min(shape) <= max(shape) < 2**30
    return is_modest and shape[0] == rows and a._rows.values.device is None and a.nnz > 0


def spmm(a: Csr, b: Any, semiring: Any) -> np.ndarray | None:
    if type(semiring) is not str or not _is_plain(b) or current_backend() != "cpu":
        return None
    kind = semiring, (dtype := b.dtype), (shape := b.shape)
    known, multiply, result_shape = a._memo.get("spmm", (None, None, None))
    if kind != known:
        if dtype != a.dtype or not _fits(a, shape, a.shape[1]):
            return None
        ring, identity, result = compiled(semiring, dtype)
        if not result == ring.dtype == dtype:
            return None
        multiply = cpu.multiplier(ring, identity, a._rows, a._rows.values, b.size // len(b))
        a._memo["spmm"] = kind, multiply, (result_shape := (a.shape[0], *shape[1:]))
    multiply(b, sums := np.empty(result_shape, dtype))
    return sums


def sddmm(pattern: Csr, x: Any, y: Any) -> Csr | None:
    if not (_is_plain(x) and _is_plain(y)) or current_backend() != "cpu":
        return None
    rows, kind = pattern._rows, ((dtype := x.dtype), y.dtype, x.shape, y.shape)
    known, sample = pattern._memo.get("sddmm", (None, None))
    if kind != known:
        is_alike = dtype == y.dtype and y.shape == (pattern.shape[1], *x.shape[1:])
        if not (is_alike and dtype in WIDE_FLOATS and _fits(pattern, x.shape, pattern.shape[0])):
            return None
        pattern._memo["sddmm"] = kind, (sample := cpu.sampler(rows, x.size // len(x), dtype, dtype))
    sample(x, y, values := np.empty(rows.columns.shape, dtype))
    return Csr._of(CsrMatrix(rows.count, rows.starts, rows.columns, Tensor.of(values)), pattern._shape)
