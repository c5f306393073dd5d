import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ARCHS,
    archs,
    by_route,
    kernels_of,
    layouts,
    multiprocessors,
    needs_hopper,
    replacing,
    rngs,
)

import numba_kernels as nk
from numba_kernels._spmm import routes
from numba_kernels._spmm.product import multiply
from numba_kernels.testing import assert_guards_intact, assert_product, laid_out, random_array, random_blocked


def check_random_product(data, rng, size, types, cols, precision="ieee", blocks=3, route=None):
    """`route` takes the place of the plan's choice."""
    ragged = st.sampled_from([0, 0, 1, size // 2, size - 1])
    shape = [max(data.draw(st.integers(1, most)) * size - data.draw(ragged), 1) for most in (blocks, 4)]
    slots, base = data.draw(st.sampled_from([3, 1, 2, 5, 0])), data.draw(st.integers(0, 1))
    trans_b, conj_a = data.draw(st.sampled_from("NTC")), data.draw(st.booleans())
    alpha, beta = data.draw(st.sampled_from([(1, 0), (-2, 3)]))
    a, by_slot = random_blocked(rng, shape, size, slots, types[0], base)
    if data.draw(st.integers(0, 3)) == 3:
        a = nk.BlockedEll(laid_out(a.values, data.draw(layouts)), a.columns, shape, size, base)
    b = random_array(rng, (shape[1], data.draw(cols)), types[1])
    given_b = laid_out({"N": b, "T": b.T, "C": b.T.conj()}[trans_b], data.draw(layouts))
    old = random_array(rng, (shape[0], b.shape[1]), types[2])
    out = laid_out(old if beta or old.dtype.kind == "i" else np.full_like(old, np.nan), data.draw(layouts))
    options = {"conj_a": conj_a, "trans_b": trans_b, "precision": precision}
    facts, route_of = a._pattern.facts, routes.route_of
    forced = route if facts.blocks and not (route == "dense" and facts.has_repeats) else None
    forced = None if route == "spread" and not facts.slices else forced
    with nk.trace() as trace, replacing(routes, "route_of", lambda *args: forced or route_of(*args)):
        assert nk.spmm(a, given_b, alpha=alpha, beta=beta, out=out, **options) is out
    side_by_side = (by_slot.conj() if conj_a else by_slot).reshape(shape[0], slots * shape[1])
    assert_product(out, side_by_side, np.tile(b, (slots, 1)), alpha, beta, old, tf32=precision == "tf32")
    assert_guards_intact(out)
    assert not forced or {"dense": "mend_columns"}.get(route, f"spmm_{route}") in kernels_of(trace)


TYPES = [
    ("float32", "float32", "float32"),
    ("float64", "float64", "float64"),
    ("complex64", "complex64", "complex64"),
    ("float64", "complex128", "complex128"),
    ("float16", "float16", "float16"),
    ("bfloat16", "float32", "float32"),
    ("int8", "int8", "int32"),
    ("int64", "int32", "int64"),
]


def tensor_core_types(kind):
    """The types of a, b and out, and the precision."""
    names = ["float32"] * 3 if kind == "tf32" else (kind.split() * 3)[:3]
    return names, "tf32" if kind == "tf32" else "ieee"


@pytest.mark.parametrize("types", TYPES, ids=" ".join)
@given(data=st.data(), rng=rngs, arch=archs, size=st.integers(1, 130))
def test_any_block_size(fast_backend, types, data, rng, arch, size):
    with nk.using(arch=arch):
        check_random_product(data, rng, size, types, st.sampled_from([1, 2, 7, 8, 40, 64, 130, 264]))


@pytest.mark.parametrize("route", ["subwarps", "general"])
@pytest.mark.parametrize("types", TYPES, ids=" ".join)
@given(data=st.data(), rng=rngs, arch=archs, size=st.sampled_from([3, 1, 2, 4, 5, 6, 8, 11, 16]))
def test_multiply_adds(kernel_backend, route, types, data, rng, arch, size):
    cols = st.sampled_from([8, 1, 2, 3, 20] + [70] * (size < 5 and route == "subwarps"))
    with nk.using(arch=arch):
        check_random_product(data, rng, size, types, cols, blocks=2 if size > 8 else 3, route=route)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float16", "bfloat16 bfloat16 float32", "tf32", "float64"])
@pytest.mark.parametrize("route", ["mma", "dense"])
@given(data=st.data(), rng=rngs, arch=archs)
def test_tensor_cores(kernel_backend, route, kind, data, rng, arch):
    small = kernel_backend == "sim"
    size = data.draw(st.sampled_from([8, 5, 16, 21] if small else [8, 5, 16, 24, 32, 48, 64, 100, 128, 130]))
    types, precision = tensor_core_types(kind)
    arch = arch if kind == "float16" or arch in ("sm_90", "sm_100") else "sm_80"
    cols = st.sampled_from([24, 17, 64] if small else [24, 17, 64, 256, 300])
    with nk.using(arch=arch):
        check_random_product(data, rng, size, types, cols, precision, 2 if small else 40, route)


@pytest.mark.slow
@needs_hopper
@pytest.mark.parametrize("kind", ["float16", "bfloat16", "float16 int8 float32"])
@given(data=st.data(), rng=rngs)
def test_hopper(kernel_backend, kind, data, rng):
    small = kernel_backend == "sim"
    size = data.draw(st.sampled_from([32, 16, 48, 64] if small else [32, 16, 48, 64, 80, 128, 144, 256]))
    cols = st.sampled_from([24, 17] if small else [24, 17, 128, 264, 1000])
    with nk.using(arch="sm_90"):
        check_random_product(
            data, rng, size, tensor_core_types(kind)[0], cols, blocks=3 if small else 20, route="wgmma"
        )


@pytest.mark.slow
@needs_hopper
@pytest.mark.parametrize("kind", ["float16", "bfloat16 bfloat16 float32"])
@given(data=st.data(), rng=rngs)
def test_streaming(kernel_backend, kind, data, rng):
    size, small = data.draw(st.sampled_from([8, 16])), kernel_backend == "sim"
    cols = st.sampled_from([24, 17] if small else [24, 17, 128, 264, 1000])
    with nk.using(arch="sm_90"):
        check_random_product(
            data, rng, size, tensor_core_types(kind)[0], cols, blocks=3 if small else 100, route="stream"
        )


@pytest.mark.slow
@needs_hopper
@pytest.mark.parametrize("kind", ["float16", "bfloat16 bfloat16 float32"])
@given(data=st.data(), rng=rngs)
def test_spreading(kernel_backend, kind, data, rng):
    size, small = data.draw(st.sampled_from([16, 32])), kernel_backend == "sim"
    cols = st.sampled_from([24, 17] if small else [24, 17, 264, 1000])
    with nk.using(arch="sm_90"):
        check_random_product(
            data, rng, size, tensor_core_types(kind)[0], cols, blocks=3 if small else 100, route="spread"
        )


def test_a_row_whose_columns_do_not_fit_into_shared_memory(kernel_backend, monkeypatch):
    monkeypatch.setattr("numba_kernels._spmm.config._MOST_COLUMNS", 128)
    a = nk.BlockedEll(np.ones((8, 8 * 129), np.float16), [np.arange(1, 258, 2)], (8, 8 * 258), 8)
    b = np.zeros((258, 8, 24), np.float16)
    b[1::2, 0], b[-1, 7] = 1, 100
    with by_route("mma"):
        assert (a @ b.reshape(-1, 24) == 129 + 100).all()


@pytest.mark.parametrize(("cols", "stride"), [(24, 24), (48, 48), (21, 24), (21, 32)])
@pytest.mark.parametrize("inner", [384, 378])
def test_long_rows_meet_the_edges_of_b(kernel_backend, inner, cols, stride):
    """The loop that expects no edge runs too. Memory ends with B's last element."""
    dense = np.random.default_rng(0).integers(1, 3, (16, inner)).astype(np.float16)
    memory = np.resize(np.float16([0, 1, 2, 1, 0]), (inner - 1) * stride + cols)
    b = np.lib.stride_tricks.as_strided(memory, (inner, cols), (2 * stride, 2))
    with nk.using(arch="sm_80"), by_route("mma"):
        np.testing.assert_array_equal(nk.BlockedEll.from_dense(dense, 16) @ b, dense @ b)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_repacked_b(kernel_backend, monkeypatch, dtype, order):
    monkeypatch.setattr(routes, "repacks", lambda *args: True)
    monkeypatch.setattr("numba_kernels._runtime.copies._LARGE", 0)
    a = nk.BlockedEll(np.eye(48, dtype=dtype)[::-1], np.arange(3) + np.zeros((3, 1), int), (48, 48), 16)
    b = np.arange(-1728, 1728).reshape(48, 72).astype(dtype, order)
    with nk.using(arch="sm_80"), nk.trace() as trace, by_route("mma"):
        np.testing.assert_array_equal(nk.spmm(a, b, precision="tf32"), b[::-1])
    assert kernels_of(trace)[0] == "copy_squares"


@pytest.mark.parametrize(
    ("size", "dtype", "cols"),
    [(1, "float32", 1), (2, "float64", 64), pytest.param(16, "float16", 24, marks=needs_hopper)],
)
def test_a_heavy_row_goes_first(kernel_backend, size, dtype, cols):
    rows, slots = (200, 600) if size == 1 else (8, 30) if size == 2 else (48, 40)
    columns = np.full((rows, slots), -1)
    columns[:, 0], columns[-2] = 0, np.arange(slots)
    a = nk.BlockedEll(np.ones((rows * size, slots * size), dtype), columns, (rows * size, slots * size), size)
    facts, index = a._pattern.beside(a.values).value
    assert (facts.heavy, facts.section(index, "order").numpy()[0]) == (1, rows - 2)
    with nk.trace() as trace, multiprocessors(1), by_route("wgmma" if size == 16 else "subwarps"):
        result = a @ np.ones((slots * size, cols), dtype)
    np.testing.assert_array_equal(result.T, [np.repeat((columns >= 0).sum(axis=1) * size, size)] * cols)
    assert len(trace.launches) == 1 + (size == 1)  # there it also gets a larger subwarp


@pytest.mark.parametrize(
    ("route", "dtype", "size"),
    [
        *(pytest.param("wgmma", "float16", size, marks=needs_hopper) for size in (16, 48)),
        pytest.param("wgmma", "bfloat16", 192, marks=[needs_hopper, pytest.mark.slow]),
        *(pytest.param("stream", "float16", size, marks=needs_hopper) for size in (8, 16)),
        ("mma", "float16", 8),
        ("mma", "float16", 24),
        ("mma", "float32", 12),
        ("mma", "float64", 16),
        ("subwarps", "float32", 8),
        ("subwarps", "complex64", 11),
    ],
)
def test_the_transpose_is_read_where_it_lies(kernel_backend, route, dtype, size):
    rng, shape = np.random.default_rng(size), (3 * size - 3, 2 * size - 1)
    a, by_slot = random_blocked(rng, shape, size, 3, dtype)
    x = random_array(rng, (shape[0], 24), dtype)
    options = {"transposed": True, "precision": "tf32" if route == "mma" else "ieee"}
    with nk.using(arch="sm_90" if "sm_90" in ARCHS else None), nk.trace() as trace, by_route(route):
        found = multiply(a._pattern, a.values, x, **options)
    assert set(kernels_of(trace)) - {"sum_parts"} == {f"spmm_{route}"}
    assert_product(
        found, by_slot.reshape(-1, shape[1]).T, x.repeat(3, 0), tf32=(route, dtype) == ("mma", "float32")
    )


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize(
    ("route", "size"),
    [
        pytest.param("wgmma", 16, marks=needs_hopper),
        pytest.param("stream", 8, marks=needs_hopper),
        pytest.param("spread", 16, marks=needs_hopper),
        *((route, 8) for route in ("mma", "subwarps", "general", "dense")),
    ],
)
def test_every_route_adds_the_bias(kernel_backend, monkeypatch, route, size, by_rows):
    monkeypatch.setattr(routes, "SCRATCH_BYTES", 1024)  # the dense route takes several panels
    dense = np.kron([[1, 0], [2, -1], [0, 0]], np.tri(size)).astype(np.float16)
    b, bias = (
        np.random.default_rng(0).integers(-2, 3, (2 * size, 8)).astype(np.float16),
        np.arange(3.0 * size),
    )
    with nk.using("cpu"):
        a = nk.BlockedEll.from_dense(dense, size)
    with by_route(route):
        found = multiply(a._pattern, a.values, b.T.copy() if by_rows else b, by_rows=by_rows, bias=bias)
    np.testing.assert_array_equal(found.T if by_rows else found, dense @ b + bias[:, None])


@pytest.mark.parametrize(
    ("route", "size", "dtype", "order", "transposed"),
    [
        pytest.param("wgmma", 32, "float16", "C", False, marks=needs_hopper),
        pytest.param("wgmma", 16, "bfloat16", "F", True, marks=needs_hopper),
        pytest.param("stream", 8, "float16", "F", False, marks=needs_hopper),
        pytest.param("stream", 16, "float16", "C", True, marks=needs_hopper),
        ("mma", 24, "float16", "F", True),
        ("mma", 16, "float64", "C", False),
    ],
)
def test_split_k(kernel_backend, monkeypatch, route, size, dtype, order, transposed):
    """One block row is full, and the other has too few blocks for all three splits."""
    monkeypatch.setattr(routes, "splits_of", lambda *args: 3)
    rng, inner = (
        np.random.default_rng(size),
        72 if dtype == "float64" else 400 if kernel_backend == "sim" else 4000,
    )
    dense = rng.choice([-1, 1], (2 * size - 1, inner)).astype(dtype)
    dense[size:, : inner - 8] = 0
    b, old, bias = (
        rng.integers(-1, 2, shape).astype(dtype) for shape in ((inner, 19), (len(dense), 19), len(dense))
    )
    with nk.using("cpu"):
        a, out = nk.BlockedEll.from_dense(dense.T if transposed else dense, size), old.copy(order)
    with nk.using(arch="sm_90" if "sm_90" in ARCHS else None), nk.trace() as trace, by_route(route):
        multiply(a._pattern, a.values, b, transposed=transposed, alpha=2, beta=-1, out=out, bias=bias)
    assert kernels_of(trace)[-2:] == [f"spmm_{route}", "sum_parts"]
    expected = 2 * dense.astype(float) @ b.astype(float) - old + bias[:, None]
    np.testing.assert_array_equal(out, expected.astype(dtype))


def test_padding_costs_no_arithmetic():
    def products(slots):
        columns = np.full((2, slots), -1)
        columns[:, -1] = 0
        a = nk.BlockedEll(np.ones((32, 16 * slots), np.float16), columns, (32, 16), 16)
        with nk.using("sim", "sm_90"), nk.trace() as trace, by_route("wgmma"):
            a @ np.ones((16, 24), np.float16)
        return trace.launches[-1].instructions["wgmma.mma_async"]

    assert products(1) == products(9) > 0


@pytest.mark.parametrize("beta", [0, 2])
def test_the_dense_route_keeps_a_nan_to_the_rows_that_meet_it(kernel_backend, monkeypatch, beta):
    monkeypatch.setattr(routes, "route_of", lambda *args: "dense")
    monkeypatch.setattr(routes, "SCRATCH_BYTES", 1024)
    a = nk.BlockedEll.from_dense(np.eye(12, dtype=np.float16), 2)
    b, out = np.ones((12, 24), np.float16), np.ones((12, 24), np.float16)
    b[9, 5] = np.nan
    with nk.trace() as trace:
        nk.spmm(a, b, beta=beta, out=out)
    assert kernels_of(trace).count("mend_columns") == 2
    assert np.argwhere(out != 1 + beta).tolist() == [[8, 5], [9, 5]]


def test_b_whose_rows_repeat(backend):
    a = nk.BlockedEll.from_dense(np.eye(16, dtype=np.float16), 16)
    b = np.broadcast_to(np.arange(24, dtype=np.float16), (16, 24))
    np.testing.assert_array_equal(a @ b, b)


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


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": np.eye(4)}, TypeError, "expected a BlockedEll, a Csr"),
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


@pytest.mark.parametrize("rows", [32, 128])
def test_sddmm_copies_a_factor_by_columns_only_if_small_blocks_reuse_it(kernel_backend, rows):
    rng, pattern = np.random.default_rng(0), nk.BlockedEll.from_dense(np.ones((rows, 16), np.float16), 16)
    x, y = (np.asfortranarray(rng.integers(-2, 3, (length, 16)), np.float16) for length in pattern.shape)
    with nk.trace() as trace:
        found = nk.sddmm(pattern, x, y)
    np.testing.assert_array_equal(found.values, x @ y.T)
    assert any("copy" in kernel or "transpose" in kernel for kernel in kernels_of(trace)) == (rows == 128)
