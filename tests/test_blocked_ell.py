"""The container: conversions, the transpose, and `sddmm`."""

import pickle
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from support import archs, bfloat16, kernels_of, layouts, needs_hopper, rngs

import numba_kernels as nk
from numba_kernels.testing import (
    assert_product,
    assert_same_sparse,
    blocked_matrices,
    laid_out,
    random_array,
    random_blocked,
    random_sparse,
)
from numba_kernels.testing._bounds import wide


def draw_blocked(data, backend, dtype):
    sizes = (
        st.sampled_from([3, 1, 8, 16, 5])
        if backend == "sim"
        else st.integers(1, 130) | st.sampled_from([16, 64, 128])
    )
    return data.draw(blocked_matrices(dtype, sizes))


@pytest.mark.parametrize("dtype", ["float16", "complex128"])
@given(data=st.data(), rng=rngs)
def test_transpose_and_rmatvec(backend, dtype, data, rng):
    a, by_slot = draw_blocked(data, backend, dtype)
    x = random_array(rng, (a.shape[0], *data.draw(st.sampled_from([(), (3,), (8,)]))), dtype)
    side_by_side = by_slot.transpose(2, 1, 0).reshape(a.shape[1], by_slot.shape[1] * a.shape[0])
    repeated = np.concatenate([x[:0], *[x] * by_slot.shape[1]])
    transposed = a.T
    assert (transposed.shape, transposed.index_base) == (a.shape[::-1], a.index_base)
    assert np.isfinite(transposed.values).all()
    assert_product(transposed @ x, side_by_side, repeated)
    assert_product(a.rmatvec(x), side_by_side.conj(), repeated)


def test_the_transpose_is_a_copy_of_the_values_as_they_are(backend):
    a = nk.BlockedEll.from_dense(np.triu(np.ones((4, 4))), 2)
    before = a.T
    a.values *= 3
    assert (before @ np.ones(4)).tolist() == [1, 2, 3, 4]
    assert (a.T @ np.ones(4)).tolist() == a.rmatvec(np.ones(4)).tolist() == [3, 6, 9, 12]
    with pytest.raises(AttributeError, match="in place"):
        a.values = a.values * 2


def test_one_full_column_refuses_the_transpose_but_not_rmatvec():
    n = 2_000_000
    a = nk.BlockedEll(np.ones((n, 1)), np.zeros((n, 1), int), (n, n), 1)
    with pytest.raises(MemoryError, match=r"2,000,000 blocks.*rmatvec"):
        _ = a.T
    assert a.rmatvec(np.ones(n))[:2].tolist() == [n, 0]


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int8"]
)
@given(data=st.data(), rng=rngs, arch=archs)
def test_sddmm(backend, dtype, data, rng, arch):
    pattern, _ = draw_blocked(data, backend, "float32")
    on_simulator = (
        [9, 0, 40] if dtype in ("float16", "bfloat16") else [9, 0, 3]
    )  # multiply-adds are slow there
    depth = data.draw(st.sampled_from(on_simulator if backend == "sim" else [9, 0, 64, 200]))
    x, y = (random_array(rng, (length, depth), dtype) for length in pattern.shape)
    with nk.using(arch=arch):
        result = nk.sddmm(pattern, *(laid_out(factor, data.draw(layouts)) for factor in (x, y)))
    assert result.columns is pattern.columns and result.dtype == ("int32" if dtype == "int8" else dtype)
    assert_sampled(result, x, y)


def assert_sampled(result, x, y, tf32=False):
    size = result.block_size
    x, y = (np.concatenate([factor, np.zeros((2 * size, x.shape[1]), x.dtype)]) for factor in (x, y))
    for (row, slot), col in np.ndenumerate(result.columns - result.index_base):
        block = result.values[row * size :][:size, slot * size :][:, :size]
        assert_product(
            block, x[row * size :][:size], y[col * size if col >= 0 else -size :][:size].T, tf32=tf32
        )


@needs_hopper
@pytest.mark.parametrize(
    ("size", "parts", "orders", "dtype", "out_dtype"),
    [
        (16, 1, "FF", "float16", None),
        (32, 3, "FF", "bfloat16", None),
        (48, 1, "CF", "float16", "float32"),
        (32, 1, "CC", "float32", None),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (16, 4, "FC", "bfloat16", None),
                (96, 2, "FF", "float16", None),
                (128, 2, "FF", "float16", None),
            ]
        ),
        *(
            pytest.param(size, parts, orders, "float16", None, marks=pytest.mark.gpu)
            for size, parts in [(16, 2), (32, 4), (64, 3), (80, 3), (128, 1), (192, 2), (256, 2)]
            for orders in ("CC", "FF")
        ),
    ],
)
def test_sddmm_on_hopper(kernel_backend, monkeypatch, size, parts, orders, dtype, out_dtype):
    monkeypatch.setattr("numba_kernels._spmm.config_sm90.cheapest", lambda costs: parts - 1)
    monkeypatch.setattr("numba_kernels._spmm.launch_sddmm._gains_from_transposing", lambda *args: False)
    rng, (rows, slots, depth) = (
        np.random.default_rng(size),
        (2, 3, 72) if kernel_backend == "sim" else (70, 21, 1096),
    )
    pattern, _ = random_blocked(rng, (rows * size - 8, (slots + 1) * size - 8), size, slots, "float32", 1)
    x, y = (
        np.asarray(random_array(rng, (n, depth), dtype), order=o)
        for n, o in zip(pattern.shape, orders, strict=True)
    )
    with nk.using(arch="sm_90"), nk.trace() as trace:
        result = nk.sddmm(pattern, x, y, out_dtype=out_dtype, precision="tf32")
    assert kernels_of(trace) == ["sddmm_wgmma"]
    assert_sampled(result, x, y, dtype == "float32")


@pytest.mark.parametrize(("orders", "arch"), [("CF", "sm_80"), ("FC", "sm_80"), ("CF", "sm_75")])
def test_sddmm_in_tf32(backend, orders, arch):
    pattern = nk.BlockedEll(np.ones((12, 12)), [[0]], (12, 12), 12)
    x, y = (
        np.full((12, 20), value, np.float32, order)
        for value, order in zip((1 + 2**-13, 1), orders, strict=True)
    )
    with nk.using(arch=arch):
        assert (nk.sddmm(pattern, x, y, precision="tf32").values == 20).all()
        assert (nk.sddmm(pattern, x, y).values == 20 + 20 * 2**-13).all()


@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_90", marks=needs_hopper)])
def test_an_infinity_stays_out_of_sddmms_padding(kernel_backend, arch):
    pattern = nk.BlockedEll(np.ones((16, 48)), [[1, -1, 0]], (13, 19), 16)
    with nk.using(arch=arch):
        values = nk.sddmm(pattern, *(np.full((rows, 16), np.inf, np.float16) for rows in (13, 19))).values
    expected = np.zeros((16, 48))
    expected[:13, :3] = expected[:13, 32:] = np.inf
    np.testing.assert_array_equal(values, expected)


def test_sddmm_is_the_gradient_and_leaves_padding_zero(backend):
    a = nk.BlockedEll(np.ones((4, 4)), [[-1, 1], [0, 0]], (3, 3), 2)
    dc, b = np.array([np.inf, 2, 3]), np.array([1.0, 10, 100])
    expected = [[0, 0, np.inf, 0], [0, 0, 200, 0], [3, 30, 3, 30], [0, 0, 0, 0]]
    assert nk.sddmm(a, dc, b).values.tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"pattern": np.eye(4)}, TypeError, "pattern is a ndarray"),
        ({"x": np.ones((3, 2))}, ValueError, r"expected \(4, n\) and \(4, n\)"),
        ({"precision": "fast"}, ValueError, "precision is 'fast'"),
        ({"y": np.ones((4, 3))}, ValueError, "x has shape"),
        ({"x": np.ones((4, 2), bool), "y": np.ones((4, 2), bool)}, TypeError, "x is bool and y is bool"),
    ],
)
def test_sddmm_refuses_bad_arguments(backend, arguments, error, message):
    good = {
        "pattern": nk.BlockedEll.from_scipy(sp.eye_array(4), 2),
        "x": np.ones((4, 2)),
        "y": np.ones((4, 2)),
    }
    with nk.trace() as trace, pytest.raises(error, match=message):
        nk.sddmm(**good | arguments)
    assert not trace.launches


@pytest.mark.parametrize("blocksize", [(3, 3), (2, 3), (6, 6)])
def test_from_bsr(blocksize):
    matrix = random_sparse(np.random.default_rng(0), (12, 18), 0.1)
    made = nk.BlockedEll.from_scipy(matrix.tobsr(blocksize), 3)
    np.testing.assert_array_equal(made.to_scipy().toarray(), matrix.toarray())


def test_damaged_bsr_is_refused():
    matrix = sp.eye_array(6).tobsr((3, 3))
    matrix.indices[0] = -1
    with pytest.raises(ValueError, match="outside its shape"):
        nk.BlockedEll.from_scipy(matrix, 3)


def test_conversions_make_no_dense_copy():
    dense = np.eye(8001)
    tracemalloc.start()
    made = nk.BlockedEll.from_dense(dense, 4), nk.BlockedEll.from_scipy(sp.eye_array(8001), 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < dense.nbytes / 16
    np.testing.assert_array_equal(made[0].values, made[1].values)


@pytest.mark.parametrize(("length", "cells"), [(0, 0), (6, 3), (100_000, 128)])
def test_the_picture_has_a_cell_for_each_block_up_to_a_limit(length, cells):
    a = nk.BlockedEll.from_scipy(sp.eye_array(length), 2)
    picture = ElementTree.fromstring(a._repr_html_())
    assert sum(path.get("d").count("M") for path in picture.iter("path")) == cells
    assert f"{length} x {length} of float64, {length // 2} blocks of 2" in picture.findtext("figcaption")


def test_pickles_name_a_class_that_must_stay_there():
    assert b"numba_kernels._spmm.container\nBlockedEll" in pickle.dumps(
        nk.BlockedEll.from_dense([[1.0]], 1), 0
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


def test_astype_to_device_and_pickle(backend):
    a = nk.BlockedEll.from_dense(np.eye(20), 16).to_device().astype(bfloat16)
    assert a.dtype == bfloat16
    np.testing.assert_array_equal(wide(a.to_scipy().toarray()), np.eye(20))
    b = pickle.loads(pickle.dumps(nk.BlockedEll.from_dense(np.eye(3), 2)))
    assert (b.shape, b.columns.tolist()) == ((3, 3), [[0], [1]])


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


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_repeated_blocks_on_one_row_whose_stride_is_arbitrary(kernel_backend, arch):
    pattern = nk.BlockedEll(np.ones((3, 6)), [[0, 0]], (3, 1), 3)
    x, y = np.ones((3, 9), complex), (1j + np.arange(57).reshape(3, 19))[1:2, 1::2]
    with nk.using(arch=arch):
        np.testing.assert_array_equal(nk.sddmm(pattern, x, y).values[:, ::3], (x @ y.T).repeat(2, 1))
        np.testing.assert_array_equal(nk.spmm(pattern, y), 2 * y.repeat(3, 0))
