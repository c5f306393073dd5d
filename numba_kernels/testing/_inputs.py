"""Random inputs, and awkward ways to lay them out."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from .._compiler import ceil_div
from .._spmm import BlockedEll

LAYOUTS = ("packed", "transposed", "sliced", "reversed", "offset")
GUARD = 77


def random_array(rng: np.random.Generator, shape: Any, dtype: Any) -> np.ndarray:
    """Normal random numbers, or integers below 100."""
    if np.dtype(dtype).kind in "iub":
        return rng.integers(-100 if np.dtype(dtype).kind == "i" else 0, 100, shape).astype(dtype)
    values = rng.standard_normal(shape)
    return np.asarray(
        values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values
    ).astype(dtype)


def laid_out(array: np.ndarray, layout: str) -> np.ndarray:
    """The same values with other strides, inside a buffer whose other cells are guards.

    `layout` is "packed", "transposed", "sliced", "reversed" or "offset" (off the alignment by one element).
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; expected one of {', '.join(LAYOUTS)}")
    if layout == "transposed" and array.ndim > 1:
        return laid_out(array.mT, "packed").mT
    length = array.size * (2 if layout == "sliced" else 1)
    buffer = np.full(length + 64, GUARD, array.dtype)
    start = 33 if layout == "offset" else 32
    view = buffer[start : start + length : 2 if layout == "sliced" else 1].reshape(array.shape)
    view = np.flip(view) if layout == "reversed" and array.ndim else view
    view[...] = array
    return view


def assert_guards_intact(view: np.ndarray) -> None:
    """For an array from `laid_out`, whose values this overwrites."""
    view[...] = GUARD
    if not np.all(view.base == np.asarray(GUARD).astype(view.dtype)):
        raise AssertionError("something was written outside the array")


def random_sparse(
    rng: np.random.Generator, shape: Any, density: Any, dtype: Any = np.float64
) -> sp.csr_array:
    """Small whole numbers, stored zeros among them, so that any order of summing is exact."""
    pattern = sp.csr_array(rng.random(shape) < density)
    values: np.ndarray = rng.integers(0 if np.dtype(dtype).kind in "bu" else -3, 4, pattern.nnz)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-3, 4, pattern.nnz)
    return sp.csr_array((values.astype(dtype), pattern.indices, pattern.indptr), shape=shape)


def random_blocked(
    rng: np.random.Generator, shape: Any, block_size: int, slots: int, dtype: Any, index_base: int = 0
) -> tuple[BlockedEll, np.ndarray]:
    """A matrix with padding anywhere and NaN in all that is unused; and its dense form.

    That has the axes (row, slot, col): summed over the slots, it is the matrix.
    """
    size, base = block_size, index_base
    rows, cols = (ceil_div(length, size) for length in shape)
    columns = rng.integers(-1, cols, (rows, slots))
    if rng.random() < 0.5:  # trailing padding and no repeats, which kernels read with no copy
        columns = np.argsort(rng.random((rows, max(cols, slots))))[:, :slots]
        columns = -np.sort(-np.where((columns < cols) & (rng.random((rows, slots)) < 0.9), columns, -1))
    values = random_array(rng, (rows, size, slots, size), dtype)
    dense = np.zeros((rows, size, slots, cols, size), dtype)
    for row, slot in np.ndindex(rows, slots):
        used = 0 if columns[row, slot] < 0 else min(size, shape[1] - columns[row, slot] * size)
        if used:
            dense[row, :, slot, columns[row, slot], :used] = values[row, :, slot, :used]
        values[row, :, slot, used:] = 99 if values.dtype.kind == "i" else np.nan
    a = BlockedEll(values.reshape(rows * size, slots * size), columns + base, shape, size, base)
    return a, dense.reshape(rows * size, slots, cols * size)[: shape[0], :, : shape[1]]
