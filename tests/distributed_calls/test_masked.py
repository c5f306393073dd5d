"""The masked product, block by block."""

import numpy as np
import pytest
import scipy.sparse as sp

import numba_kernels as nk
from numba_kernels._sparse.semiring import BUILT_IN
from numba_kernels.testing import (
    assert_same_sparse,
    masked_reference,
    random_sparse,
)

from .cluster import assert_same, chunked, computed

LIMIT = 0  # a global that a test changes, in this process only


def masked_operands(rng, dtype=np.float64, inner=31):
    """Some blocks of 6 have no entries."""
    shapes = (11, inner), (inner, 9), (11, 9)
    a, b, mask = (random_sparse(rng, shape, 0.3, dtype) for shape in shapes)
    a, mask = a.tocoo(), mask.tocoo()
    a, mask = (
        sp.csr_array((x.data[kept], (x.row[kept], x.col[kept])), x.shape)
        for x, kept in ((a, (a.row < 6) | (a.col >= 12)), (mask, (mask.row < 6) | (mask.col < 6)))
    )
    return a, b, mask


def assert_masked(client, a, b, mask, **options):
    expected = nk.masked_spgemm(a, b, mask, **options)
    assert_same(nk.dask.masked_spgemm(a, b, mask, chunks=6, **options), expected)
    lazy = nk.dask.masked_spgemm(chunked(a, (7, 16)), chunked(b, (13, 20)), mask, **options)
    assert_same(computed(client, lazy), expected)
    return expected


@pytest.mark.parametrize("semiring", BUILT_IN)
def test_built_in_semirings(client, rng, semiring):
    a, b, mask = masked_operands(rng)
    a.data[::7] = np.nan
    expected = nk.masked_spgemm(a, b, mask, semiring=semiring)
    assert_same(nk.dask.masked_spgemm(a, b, mask, semiring=semiring, chunks=6), expected)


@pytest.mark.parametrize("empty", ["init", "drop"])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_init_select_and_empty(client, rng, empty, transpose_b):
    a, b, mask = masked_operands(rng)
    b = sp.csr_array(b.T) if transpose_b else b
    options = {"init": 100, "select": "positive", "empty": empty, "transpose_b": transpose_b}
    assert (assert_masked(client, a, b, mask, **options).nnz == mask.nnz) == (empty == "init")


@pytest.mark.parametrize("empty", ["init", "drop"])
def test_a_sum_that_cancels_across_blocks_stays_stored(client, empty):
    a, b = sp.csr_array([[2.0, -2.0]]), sp.csr_array([[1.0], [1.0]])
    mask = sp.csr_array(([0.0], [0], [0, 1]))
    assert nk.dask.masked_spgemm(a, b, mask, empty=empty, chunks=1).data.tolist() == [0]
    lazy = nk.dask.masked_spgemm(chunked(a, 1), b, chunked(mask, 1), empty=empty)
    assert computed(client, lazy).data.tolist() == [0]


def test_integers_wrap_across_blocks(client):
    a = sp.csr_array(np.full((1, 5), 2**30, np.int32))
    b, mask = sp.csr_array(np.ones((5, 1), np.int32)), sp.eye_array(1, dtype=np.int32)
    assert_same(result := nk.dask.masked_spgemm(a, b, mask, chunks=1), nk.masked_spgemm(a, b, mask))
    assert result.data.tolist() == [2**30]


def over_the_limit(value):
    return value > LIMIT


def test_functions_travel_with_what_they_read(client, rng, monkeypatch):
    monkeypatch.setitem(globals(), "LIMIT", -2)
    factor = 3
    semiring = nk.Semiring(lambda x, y: x ^ y, lambda x, y: factor * x + y, 0, reorder=True)
    options = {"semiring": semiring, "select": over_the_limit, "init": 64, "empty": "drop"}
    assert assert_masked(client, *masked_operands(rng, np.int64), **options).nnz


def test_an_ordered_semiring_gives_the_left_fold(client, rng):
    operands, add, multiply = masked_operands(rng), lambda x, y: 3 * x - y, lambda x, y: x - 2 * y
    result = assert_masked(client, *operands, semiring=nk.Semiring(add, multiply, 0), init=1)
    assert_same_sparse(result, masked_reference(*operands, add, multiply, 1))


def test_masked_formats_and_defaults(client, rng):
    a, b, mask = masked_operands(rng)
    expected, twice = nk.masked_spgemm(a, b, mask), b.tocoo()
    halves = sp.coo_matrix((np.tile(twice.data / 2, 2), np.tile(twice.coords, 2)), b.shape)
    assert_same(nk.dask.masked_spgemm(sp.csc_matrix(a), halves, nk.Csr(mask)), expected)
    assert_same(nk.dask.masked_spgemm(nk.Csr(a), b, mask, chunks=8).to_scipy(), expected)
    lazy = nk.dask.masked_spgemm(a, chunked(sp.csc_matrix(b), 4), chunked(mask, ((4, 0, 7), 9)), chunks=10)
    assert lazy.chunks == ((10, 1), (9,))
    assert_same(computed(client, lazy), expected)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 3), (3, 0, 3), (3, 3, 0)])
def test_masked_sizes_of_zero(client, m, k, n):
    assert_masked(client, *(sp.csr_array(np.ones(shape)) for shape in ((m, k), (k, n), (m, n))), init=2)
