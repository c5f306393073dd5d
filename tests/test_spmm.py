import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from hypothesis import given
from hypothesis import strategies as st
from support import (
    archs,
    assert_guards_intact,
    assert_product,
    assert_same_sparse,
    bfloat16,
    kernels_of,
    laid_out,
    layouts,
    random_array,
    random_sparse,
    rngs,
    wide,
)

import numba_kernels as nk


def random_blocked(rng, shape, size, slots, dtype, base):
    """A matrix with padding anywhere and NaN in all that is unused; and each slot as a dense matrix."""
    rows, cols = (-(-length // size) for length in shape)
    columns = rng.integers(-1, cols, (rows, slots))
    values = random_array(rng, (rows, size, slots, size), dtype)
    dense = np.zeros((rows, size, slots, cols, size), dtype)
    for row, slot in np.ndindex(rows, slots):
        used = 0 if columns[row, slot] < 0 else min(size, shape[1] - columns[row, slot] * size)
        dense[row, :, slot, columns[row, slot], :used] = values[row, :, slot, :used]
        values[row, :, slot, used:] = 99 if values.dtype.kind == "i" else np.nan
    a = nk.BlockedEll(values.reshape(rows * size, slots * size), columns + base, shape, size, base)
    return a, dense.reshape(rows * size, slots, cols * size)[: shape[0], :, : shape[1]]


def check_random_product(data, rng, size, types, limit, precision="ieee"):
    shape = data.draw(st.integers(1, 2 * size + 3)), data.draw(st.integers(1, 3 * size))
    slots, cols, base = (
        data.draw(st.integers(0, 4)),
        data.draw(st.integers(1, limit)),
        data.draw(st.integers(0, 1)),
    )
    trans_b, conj_a = data.draw(st.sampled_from("NTC")), data.draw(st.booleans())
    alpha, beta = data.draw(st.sampled_from([(1, 0), (-2, 3)]))
    a, by_slot = random_blocked(rng, shape, size, slots, types[0], base)
    b = random_array(rng, (shape[1], cols), types[1])
    given_b = laid_out({"N": b, "T": b.T, "C": b.T.conj()}[trans_b], data.draw(layouts))
    old = random_array(rng, (shape[0], cols), types[2])
    out = laid_out(old if beta or old.dtype.kind == "i" else np.full_like(old, np.nan), data.draw(layouts))
    options = {"conj_a": conj_a, "trans_b": trans_b, "precision": precision}
    with nk.trace() as trace:
        assert nk.spmm(a, given_b, alpha=alpha, beta=beta, out=out, **options) is out
    side_by_side = (by_slot.conj() if conj_a else by_slot).reshape(shape[0], slots * shape[1])
    assert_product(out, side_by_side, np.tile(b, (slots, 1)), alpha, beta, old, tf32=precision == "tf32")
    assert_guards_intact(out)
    return kernels_of(trace)


@pytest.mark.parametrize(
    "types",
    [
        ("float32", "float32", "float32"),
        ("float64", "float64", "float64"),
        ("complex64", "complex64", "complex64"),
        ("float64", "complex128", "complex128"),
        ("float16", "float16", "float32"),
        ("int8", "int8", "int32"),
    ],
    ids=" ".join,
)
@given(data=st.data(), rng=rngs, arch=archs)
def test_any_block_size(backend, types, data, rng, arch):
    size = data.draw(st.integers(1, 9) if backend == "sim" else st.sampled_from([1, 3, 7, 33, 130]))
    with nk.using(arch=arch):
        check_random_product(data, rng, size, types, 9 if backend == "sim" else 70)


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "tf32"])
@given(data=st.data(), rng=rngs, arch=archs)
def test_tensor_core_blocks(kernel_backend, kind, data, rng, arch):
    small = kernel_backend == "sim"
    size = data.draw(st.sampled_from([16, 32, 48] if small else [16, 32, 48, 64, 128]))
    arch = "sm_80" if arch == "sm_75" and kind != "float16" else arch
    dtype, precision = ("float32", "tf32") if kind == "tf32" else (kind, "ieee")
    with nk.using(arch=arch):
        assert "spmm_mma" in check_random_product(
            data, rng, size, [dtype] * 3, 20 if small else 300, precision
        )


@given(rng=rngs, size=st.integers(1, 9), shape=st.tuples(st.integers(0, 20), st.integers(0, 20)))
def test_conversions_and_product_match_scipy(backend, rng, size, shape):
    matrix = random_sparse(rng, shape, 0.1)
    b = rng.integers(-9, 9, (shape[1], 3)).astype(float)
    made = nk.BlockedEll.from_scipy(matrix, size), nk.BlockedEll.from_dense(matrix.toarray(), size)
    matrix.eliminate_zeros()
    for a in made:
        assert_same_sparse(a.to_scipy(), matrix)
        np.testing.assert_array_equal(a @ b, matrix @ b)


def test_padding_before_a_block(backend):
    a = nk.BlockedEll(np.array([[np.nan, 2], [3, 4]]), [[-1, 2], [0, 1]], (2, 4), 1)
    assert (a @ np.array([1.0, 10, 100, 1000])).tolist() == [200, 43]


def test_values_are_stored_as_cusparse_stores_them(backend):
    a = nk.BlockedEll(np.arange(1.0, 17).reshape(4, 4), [[0, 2], [1, 0]], (4, 6), 2)
    assert (a @ np.arange(1.0, 7)).tolist() == [44, 100, 102, 142]


def test_ragged_identity(backend):
    a, b = nk.BlockedEll.from_scipy(sp.eye_array(5), 2), np.arange(15.0).reshape(5, 3)
    np.testing.assert_array_equal(a.to_scipy().toarray(), np.eye(5))
    np.testing.assert_array_equal(a @ b, b)
    assert a.fill == 5 / 12


@pytest.mark.parametrize(("size", "dtype"), [(2, np.float64), (16, np.float16)])
@pytest.mark.parametrize(("old", "beta", "expected"), [(np.nan, 0, 1), (1, 3, 4)])
def test_column_major_out_and_beta(backend, size, dtype, old, beta, expected):
    a, out = nk.BlockedEll.from_dense(np.eye(16, dtype=dtype), size), np.full((16, 8), old, dtype, order="F")
    nk.spmm(a, np.ones((16, 8), dtype), beta=beta, out=out)
    assert (out == expected).all()


def test_values_written_in_place_are_seen(backend):
    a = nk.BlockedEll.from_dense(np.eye(4), 2).to_device()
    a.values[0, 0] = 5
    result = a @ np.ones(4)
    assert list(result.copy_to_host() if backend == "cuda" else result) == [5, 1, 1, 1]


def test_astype_to_device_and_pickle(backend):
    a = nk.BlockedEll.from_dense(np.eye(20), 16).to_device().astype(bfloat16)
    assert a.dtype == bfloat16
    np.testing.assert_array_equal(wide(a.to_scipy().toarray()), np.eye(20))
    b = pickle.loads(pickle.dumps(nk.BlockedEll.from_dense(np.eye(3), 2)))
    assert (b.shape, b.columns.tolist()) == ((3, 3), [[0], [1]])


def test_scipy_solvers_take_it(fast_backend):
    matrix = sp.diags_array([-1.0, 4.0, -1.0], offsets=[-1, 0, 1], shape=(30, 30))
    x, status = scipy.sparse.linalg.cg(nk.BlockedEll.from_scipy(matrix, 4), np.ones(30), rtol=1e-10)
    assert status == 0
    np.testing.assert_allclose(matrix @ x, 1, rtol=1e-8)


def test_one_full_row_is_refused_with_its_size():
    n = 2_000_000
    matrix = sp.coo_array((np.ones(n), (np.zeros(n, int), np.arange(n))), shape=(n, n))
    with pytest.raises(MemoryError, match="2,000,000 blocks"):
        nk.BlockedEll.from_scipy(matrix, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"block_size": 2.0}, TypeError, "block_size"),
        ({"columns": [[2]]}, ValueError, "columns holds 2; expected at most 1"),
        ({"columns": [[2**32]]}, ValueError, "columns holds"),
        ({"columns": [[0.0]]}, TypeError, "expected integers"),
        ({"columns": [[0], [1]]}, ValueError, "columns has shape"),
        ({"values": np.ones((2, 3))}, ValueError, "values has shape"),
        ({"index_base": 2}, ValueError, "index_base"),
        ({"shape": (2,)}, ValueError, "shape"),
    ],
)
def test_bad_containers_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        nk.BlockedEll(
            **{"values": np.ones((2, 2)), "columns": [[0]], "shape": (2, 4), "block_size": 2, **arguments}
        )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": sp.eye_array(4)}, TypeError, "from_scipy"),
        ({"b": np.ones((3, 4))}, ValueError, "4 rows"),
        ({"b": np.ones((4, 4, 4))}, ValueError, "a vector or a matrix"),
        ({"b": sp.eye_array(4)}, TypeError, "dense"),
        ({"trans_b": "H"}, ValueError, "trans_b"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, arguments, error, message):
    a = nk.BlockedEll.from_scipy(sp.eye_array(4), 2)
    with nk.trace() as trace, pytest.raises(error, match=message):
        nk.spmm(**{"a": a, "b": np.ones((4, 4)), **arguments})
    assert not trace.launches
