"""The masked product's reference."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp


def assert_same_sparse(result: Any, expected: Any) -> None:
    """Two CSR matrices are equal in pattern and in values. SciPy's own comparison overlooks stored zeros."""
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        found = f"{result.dtype} of shape {result.shape}"
        raise AssertionError(f"the result is {found}; expected {expected.dtype} of shape {expected.shape}")
    for part in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(result, part), getattr(expected, part), part)


def _rows(matrix: Any) -> list[dict[int, Any]]:
    rows = sp.csr_array(matrix, copy=True)
    rows.sum_duplicates()
    spans = zip(rows.indptr, rows.indptr[1:], strict=False)
    return [dict(zip(rows.indices[s:e].tolist(), rows.data[s:e].tolist(), strict=True)) for s, e in spans]


def masked_reference(
    a: Any,
    b: Any,
    mask: Any,
    add: Callable[[Any, Any], Any] = operator.add,
    multiply: Callable[[Any, Any], Any] = operator.mul,
    init: Any = 0,
    dtype: Any = None,
    select: Callable[[Any], Any] | None = None,
    drop: bool = False,
) -> sp.csr_array:
    """`a @ b` at `mask`'s entries, by the definition: a fold from the left, in Python's own numbers."""
    dtype = np.result_type(a.dtype, b.dtype) if dtype is None else np.dtype(dtype)
    rows, cols = _rows(a), _rows(b.T)
    starts, indices, values = [0], [], []
    for i, entries in enumerate(_rows(mask)):
        for j, value in entries.items():
            shared = sorted(rows[i].keys() & cols[j].keys()) if select is None or select(value) else []
            if shared or not drop:
                indices.append(j)
                values.append(functools.reduce(add, [multiply(rows[i][k], cols[j][k]) for k in shared], init))
        starts.append(len(indices))
    if dtype.kind in "iu":
        values = [{math.inf: np.iinfo(dtype).max, -math.inf: np.iinfo(dtype).min}.get(v, v) for v in values]
    return sp.csr_array((np.array(values, dtype), np.array(indices, int), starts), shape=mask.shape)
