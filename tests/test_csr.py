"""The container, and the kernels that check and sort a matrix which is already on the GPU."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from support import rngs

import numba_kernels as nk
from numba_kernels._runtime import Call, Tensor
from numba_kernels._sparse.canonical import by_kernels
from numba_kernels._sparse.csr import deliver_rows, source_of
from numba_kernels._sparse.scans import prefix_sums, total
from numba_kernels._sparse.sorting import sort
from numba_kernels.testing import assert_same_sparse


def through_kernels(matrix):
    source = source_of("a", matrix)
    with Call(None, *source.tensors) as call:
        return deliver_rows(call, by_kernels(call, source), source.shape, source)


@given(rng=rngs, count=st.integers(0, 80), format=st.sampled_from(["coo", "csr", "csc"]), tidy=st.booleans())
def test_kernels_put_any_matrix_in_order(kernel_backend, rng, count, format, tidy):
    rows, cols, values = (
        np.sort(rng.integers(0, 9, count)),
        rng.integers(0, 6, count),
        rng.integers(-2, 3, count),
    )
    matrix = sp.csr_array((values, cols, np.searchsorted(rows, np.arange(10))), shape=(9, 6))
    matrix = {"csr": matrix, "csc": matrix.T, "coo": matrix.T.tocoo()}[format]
    expected = matrix.copy().tocsr()
    expected.sum_duplicates()
    assert_same_sparse(through_kernels(expected if tidy else matrix), expected)


@pytest.mark.parametrize(
    ("part", "position", "value", "message"),
    [
        ("indices", 2, 3, "outside"),
        ("indices", 0, -1, "outside"),
        ("indptr", 0, 1, "pointer"),
        ("indptr", 1, 10**9, "pointer"),
        ("indptr", 2, 0, "pointer"),
        ("indptr", 3, 4, "pointer"),
    ],
)
def test_kernels_find_damage(kernel_backend, part, position, value, message):
    matrix = sp.csr_array(np.eye(3))
    getattr(matrix, part)[position] = value
    with pytest.raises(ValueError, match=message):
        through_kernels(matrix)


@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 511, 512, 1100])
def test_sums(kernel_backend, count):
    count *= 1000 if kernel_backend == "cuda" and count > 1000 else 1
    values = np.random.default_rng(count).integers(0, 50, count)
    with Call(None) as call:
        here = call.input(Tensor.of(values))
        assert total(call, here) == values.sum()
        np.testing.assert_array_equal(call.to_host(prefix_sums(call, here)), np.r_[0, values.cumsum()])


@pytest.mark.parametrize(
    ("count", "highs", "lows"),
    [(0, 1, 1), (100, 2**31, 2**31), (200, 5, 1), (300, 2**9, 2**14), (3200, 70, 1)],
)
def test_sorting(kernel_backend, count, highs, lows):
    rng, count = np.random.default_rng(0), count * (1 if kernel_backend == "sim" or count < 300 else 1001)
    keys = rng.integers(0, highs, count) << 32 | rng.integers(0, lows if lows > 1 else 99, count)
    expected = np.argsort(keys if lows > 1 else keys >> 32, kind="stable")
    with Call(None) as call:
        here, origins = call.empty((count,), keys.dtype), call.empty((count,), np.dtype(np.int32))
        sort(call, lambda into: call.copy(into, call.input(Tensor.of(keys))), here, highs, lows, origins)
        np.testing.assert_array_equal(call.to_host(origins), expected)
        np.testing.assert_array_equal(call.to_host(here), keys[expected])


def test_a_csr_shares_no_memory_with_its_callers(backend):
    matrix = sp.csr_array(np.eye(3))
    held = nk.Csr.from_scipy(matrix)
    matrix.data[:] = held.to_scipy().data[:] = 9
    for copy in (held, held.to_device(), pickle.loads(pickle.dumps(held))):
        assert (copy.shape, copy.nnz, copy.dtype) == ((3, 3), 3, np.float64)
        assert_same_sparse(copy.to_scipy(), sp.csr_array(np.eye(3)))


def test_a_shape_past_32_bits_is_refused():
    with pytest.raises(ValueError, match="at most"):
        nk.Csr.from_scipy(sp.coo_array((2, 2**31)))
