"""The checks in `numba_kernels.testing` can fail, and its strategies give what they say."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from numba_kernels import testing


@pytest.mark.parametrize("spoil", [lambda x: x * 1.001, lambda x: np.nan, lambda x: np.inf])
def test_one_bad_element_fails(spoil):
    q, k = testing.random_array(np.random.default_rng(0), (2, 9, 16), np.float32)
    product, out = q @ k.T, testing.attention_reference(q, k, k)["out"][0, 0].astype(np.float32)
    checks = (
        (lambda: testing.assert_product(product, q, k.T)),
        (lambda: testing.assert_attention(out, q, k, k)),
    )
    for result, check in zip((product, out), checks, strict=True):
        check()
        place = np.unravel_index(abs(result).argmax(), result.shape)
        result[place] = spoil(result[place])
        with pytest.raises(AssertionError, match="1 of"):
            check()


def test_a_missing_stored_zero_and_a_touched_guard_fail():
    with pytest.raises(AssertionError, match="indptr"):
        testing.assert_same_sparse(sp.csr_array((1, 1)), sp.csr_array(([0.0], [0], [0, 1])))
    view = testing.laid_out(np.zeros(3), "sliced")
    view.base[33] = 0
    with pytest.raises(AssertionError, match="outside"):
        testing.assert_guards_intact(view)


@given(a=testing.sparse_matrices((st.integers(0, 9), 7)), b=testing.sparse_matrices((7, 5)))
def test_the_masked_reference_is_scipys_product(a, b):
    full = sp.csr_array(np.ones((a.shape[0], 5)))
    np.testing.assert_array_equal(testing.masked_reference(a, b, full).toarray(), (a @ b).toarray())


@given(testing.blocked_matrices())
def test_a_blocked_matrix_comes_with_its_dense_form(drawn):
    a, by_slot = drawn
    testing.assert_within(a.to_scipy().toarray(), by_slot.sum(axis=1), 1e-14)
