"""Sparse times dense, block by block."""

import numpy as np
import pytest
import scipy.sparse as sp
from support import bfloat16, name_of

import numba_kernels as nk
from numba_kernels.testing import (
    random_sparse,
)

from .cluster import assert_same, blocked, chunked, computed, whole_numbers


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float32, {}),
        (np.float32, {"alpha": -0.5, "trans_b": "T", "out_dtype": "float16", "precision": "tf32"}),
        (bfloat16, {"alpha": 3}),
        (np.complex64, {"alpha": 2j, "conj_a": True, "trans_b": "C"}),
        (np.int8, {"alpha": 0.5, "out_dtype": np.float64}),
    ],
    ids=name_of,
)
@pytest.mark.parametrize(("size", "index_base"), [(1, 0), (4, 1)])
def test_spmm(client, rng, dtype, options, size, index_base):
    a, b = blocked(rng, (19, 26), size, dtype, index_base), whole_numbers(rng, (26, 11), dtype)
    b = b.T if "trans_b" in options else b
    expected = nk.spmm(a, b, **options)
    assert_same(nk.dask.spmm(a, b, chunks=10, **options), expected)
    assert_same(computed(client, nk.dask.spmm(a, chunked(b, 9), **options)), expected)


@pytest.mark.parametrize("block_size", [None, 4])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_spmm_of_a_chunked_matrix_meets_the_same_nan(client, rng, block_size, is_sparse):
    a, b = random_sparse(rng, (19, 26), 0.06, np.float32), whole_numbers(rng, (26, 3), np.float32)
    b[9, 0] = np.nan
    a, convert = (a, nk.BlockedEll.from_scipy) if is_sparse else (a.toarray(), nk.BlockedEll.from_dense)
    expected = nk.spmm(convert(a, block_size or 1), b)
    assert 0 < np.isnan(expected[:, 0]).sum() < 19
    lazy = nk.dask.spmm(chunked(a, (10, 7)), chunked(b, (11, 2)), block_size=block_size)
    assert_same(computed(client, lazy), expected)


@pytest.mark.parametrize(
    ("dtype", "terms", "total"),
    [
        (np.float16, [6e4, 6e4, 1, -6e4, -6e4], 1),
        (bfloat16, [256, 1, 1, 1, 1], 260),
        (np.int32, [2**30] * 5, 2**30),
    ],
    ids=name_of,
)
def test_spmm_sums_in_the_accumulator(client, dtype, terms, total):
    a, b = nk.BlockedEll.from_dense(np.ones((1, 5), dtype), 1), np.array(terms, dtype)
    assert_same(nk.dask.spmm(a, b, chunks=1), np.array([total], dtype))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 3), (3, 0, 3), (3, 3, 0), (3, 3, 3)])
def test_spmm_defaults_and_sizes_of_zero(client, m, k, n):
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
    assert_same(nk.dask.spmm(nk.BlockedEll.from_dense(a, 2), b), a @ b)
    assert_same(computed(client, nk.dask.spmm(chunked(sp.csr_array(a), 2), chunked(b, 2))), a @ b)


def test_a_lazy_result_keeps_the_values_of_the_call(client):
    a, b = np.eye(4, dtype=np.float32), np.ones(4, np.float32)
    lazy = nk.dask.spmm(chunked(a, 2), b)
    b[:] = 0
    assert_same(computed(client, lazy), np.ones(4, np.float32))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 3, "trans_b": "T"},
        {"semiring": "min_plus", "complement": True},
        {"semiring": nk.Semiring(lambda total, x: (3 * total + x) % 101, lambda x, y: x - y, 5)},
    ],
    ids=["plain", "min_plus", "ordered"],
)
def test_csr(client, rng, options):
    a, b = random_sparse(rng, (19, 26), 0.1, np.float32), whole_numbers(rng, (26, 11), np.float32)
    b, mask = b.T if "trans_b" in options else b, rng.random((19, 11)) < 0.5
    expected = nk.spmm(a, b, mask=mask, **options)
    assert_same(nk.dask.spmm(nk.Csr(a), b, mask=mask, chunks=10, **options), expected)
    lazy = nk.dask.spmm(chunked(a, (10, 14)), b, mask=chunked(mask, 12), **options)
    assert_same(computed(client, lazy), expected)
