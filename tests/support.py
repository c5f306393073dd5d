"""References, error bounds and Hypothesis strategies."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import strategies as st

import numba_kernels as nk
from numba_kernels._compiler import toolchain_versions
from numba_kernels._runtime import ARCHITECTURES, driver

bfloat16 = ml_dtypes.bfloat16
HAS_GPU = driver.problem() is None
GUARD = 77


def _runnable(architecture):
    gpu = driver.device(driver.current_ordinal()) if HAS_GPU else None
    return not gpu or architecture.runs_on(gpu.number, gpu.shared_bytes)


ARCHS = [name for name, architecture in ARCHITECTURES.items() if _runnable(architecture)]
archs = st.sampled_from(ARCHS + ["sm_90"] * 3 * ("sm_90" in ARCHS))  # it has kernels of its own
needs_hopper = pytest.mark.skipif("sm_90" not in ARCHS, reason="this GPU cannot run Hopper's kernels")
rngs = st.integers(0, 2**32).map(np.random.default_rng)
layouts = st.sampled_from(["packed", "transposed", "sliced", "reversed", "offset"])


def require_compiler():
    try:
        toolchain_versions()
    except RuntimeError as error:
        pytest.skip(str(error))


def name_of(value):
    return np.dtype(value).name if isinstance(value, type) else None


def random_array(rng, shape, dtype):
    if np.dtype(dtype).kind in "iub":
        return rng.integers(-100 if np.dtype(dtype).kind == "i" else 0, 100, shape).astype(dtype)
    values = rng.standard_normal(shape)
    return np.asarray(
        values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values
    ).astype(dtype)


def laid_out(array, layout):
    """The same values with other strides, inside a buffer whose other cells hold GUARD."""
    if layout == "transposed" and array.ndim > 1:
        return laid_out(array.mT, "packed").mT
    length = array.size * (2 if layout == "sliced" else 1)
    buffer = np.full(length + 64, GUARD, array.dtype)
    start = 33 if layout == "offset" else 32
    view = buffer[start : start + length : 2 if layout == "sliced" else 1].reshape(array.shape)
    view = np.flip(view) if layout == "reversed" and array.ndim else view
    view[...] = array
    return view


def assert_guards_intact(view):
    """For an array from `laid_out`, whose values this overwrites."""
    view[...] = GUARD
    assert (view.base == np.asarray(GUARD).astype(view.dtype)).all()


def wide(array):
    return np.asarray(array).astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def roundoff(dtype):
    return 0 if np.dtype(dtype).kind in "iub" else float(ml_dtypes.finfo(dtype).eps) / 2


def round_to_tf32(array):
    mantissa, exponent = np.frexp(wide(array))
    return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)


def assert_within(result, expected, bound):
    """Every element; NaN fails."""
    assert result.shape == expected.shape
    with np.errstate(invalid="ignore"):
        fine = (np.abs(wide(result) - expected) <= bound) | (wide(result) == expected)
    assert fine.all(), f"{(~fine).sum()} of {fine.size} wrong; the first at {np.argwhere(~fine)[:1]}"


def assert_product(result, a, b, alpha=1, beta=0, old=None, tf32=False):
    """Against float64 `np.einsum`, within the worst case of summing in the accumulator and rounding once."""
    accumulator = np.result_type(*(np.float32 if x.dtype.itemsize <= 2 else x.dtype for x in (a, b)))
    exact = a.dtype.kind in "iub" and b.dtype.kind in "iub" and result.dtype.kind == "i"
    unit = 0 if exact else max(roundoff(np.result_type(accumulator, np.float32)), roundoff(np.float64))
    if a.dtype.kind in "iub" and b.dtype.kind in "iub" and not exact:
        unit = roundoff(np.float32)
    a, b = (round_to_tf32(x) if tf32 else wide(x) for x in (a, b))
    rule = f"...{'i' * (a.ndim > 1)}k,...k{'j' * (b.ndim > 1)}->...{'i' * (a.ndim > 1)}{'j' * (b.ndim > 1)}"
    added = beta * wide(old) if beta else 0
    expected = alpha * np.einsum(rule, a, b, optimize=True) + added
    size = abs(alpha) * np.einsum(rule, abs(a), abs(b), optimize=True) + abs(added)
    smallest = 2**-24 if result.dtype == np.float16 else 0
    bound = 2 * (np.sqrt(a.shape[-1]) + 2) * unit * size + roundoff(result.dtype) * abs(expected) + smallest
    assert_within(result, expected, bound)


def random_sparse(rng, shape, density, dtype=np.float64):
    """Small whole numbers, stored zeros among them, so that any order of summing is exact."""
    pattern = sp.csr_array(rng.random(shape) < density)
    values = rng.integers(0 if np.dtype(dtype).kind in "bu" else -3, 4, pattern.nnz)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-3, 4, pattern.nnz)
    return sp.csr_array((values.astype(dtype), pattern.indices, pattern.indptr), shape=shape)


def assert_same_sparse(result, expected):
    """Pattern and values apart, since SciPy's own comparison overlooks stored zeros."""
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    for part in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(result, part), getattr(expected, part), part)


def kernels_of(trace):
    return [launch.kernel for launch in trace.launches]


def random_blocked(rng, shape, size, slots, dtype, base=0):
    """A matrix with padding anywhere and NaN in all that is unused; and each slot as a dense matrix."""
    rows, cols = (-(-length // size) for length in shape)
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
    a = nk.BlockedEll(values.reshape(rows * size, slots * size), columns + base, shape, size, base)
    return a, dense.reshape(rows * size, slots, cols * size)[: shape[0], :, : shape[1]]
