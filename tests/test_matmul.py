import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    ARCHS,
    archs,
    assert_guards_intact,
    assert_product,
    bfloat16,
    kernels_of,
    laid_out,
    layouts,
    name_of,
    random_array,
    rngs,
)

import numba_kernels as nk

BATCHES = [((), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (1,))]


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "tf32", "float32", "float64", "complex64", "int8"])
@given(data=st.data(), rng=rngs, arch=archs, orders=st.tuples(layouts, layouts, layouts))
def test_matches_einsum(backend, kind, data, rng, arch, orders):
    dtype = np.dtype("float32" if kind == "tf32" else kind)
    small = backend == "sim"
    m, n = (data.draw(st.integers(1, 70 if small else 300)) for _ in range(2))
    k = data.draw(st.integers(0, 300 if not small else 70 if dtype.itemsize == 2 and arch != "sm_75" else 18))
    batches = data.draw(st.sampled_from(BATCHES if not small or m * n < 1000 else BATCHES[:1]))
    alpha, beta = data.draw(st.sampled_from([(1, 0), (-2, 0), (2, 3)]))
    a = laid_out(random_array(rng, (*batches[0], m, k), dtype), orders[0])
    b = laid_out(random_array(rng, (*batches[1], k, n), dtype), orders[1])
    old = random_array(rng, (*np.broadcast_shapes(*batches), m, n), np.int32 if kind == "int8" else dtype)
    out = laid_out(old if beta or kind == "int8" else np.full_like(old, np.nan), orders[2])
    with nk.using(arch=arch):
        result = nk.matmul(
            a, b, alpha=alpha, beta=beta, out=out, precision="tf32" if kind == "tf32" else "ieee"
        )
    assert result is out
    assert_product(out, a, b, alpha, beta, old, tf32=kind == "tf32")
    assert_guards_intact(out)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("order", ["NN", "TT"])
@pytest.mark.gpu
def test_large_tiles_are_exact_on_whole_numbers(arch, order):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((1544, 328), (328, 1608)))
    if order == "TT":
        a, b = np.asfortranarray(a), np.asfortranarray(b)
    with nk.using("cuda", arch):
        np.testing.assert_array_equal(nk.matmul(a, b), a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize(
    ("a_type", "b_type", "out_dtype", "expected"),
    [
        (np.float16, np.float32, None, np.float32),
        (np.float16, bfloat16, None, np.float32),
        (np.float16, np.float16, np.float32, np.float32),
        (np.float64, np.complex64, None, np.complex128),
        (np.int8, np.int8, None, np.int32),
        (np.int64, np.int32, None, np.int64),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, None, bfloat16),
    ],
    ids=name_of,
)
def test_result_type(backend, a_type, b_type, out_dtype, expected):
    rng = np.random.default_rng(1)
    a, b = random_array(rng, (5, 7), a_type), random_array(rng, (7, 3), b_type)
    result = nk.matmul(a, b, out_dtype=out_dtype)
    assert result.dtype == expected
    assert_product(result, a, b)


@pytest.mark.parametrize("shapes", [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,))])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_vectors(backend, shapes, dtype):
    a, b = (np.arange(np.prod(shape), dtype=dtype).reshape(shape) for shape in shapes)
    np.testing.assert_array_equal(nk.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("layout", ["packed", "offset"])
def test_small_float16(backend, layout):
    a, b = np.arange(6, dtype=np.float16).reshape(2, 3), np.arange(12, dtype=np.float16).reshape(3, 4)
    assert nk.matmul(laid_out(a, layout), laid_out(b, layout)).tolist() == [
        [20, 23, 26, 29],
        [56, 68, 80, 92],
    ]


@pytest.mark.parametrize("arch", [ARCHS[0], ARCHS[-1]])
def test_float32_is_ieee_unless_tf32_is_asked_for(backend, arch):
    ones = np.ones((16, 16), np.float32)
    with nk.using(arch=arch):
        assert (nk.matmul(ones + 2**-12, ones) == 16.00390625).all()
        assert (nk.matmul(ones + 3 * 2**-12, ones, precision="tf32") == 16.015625).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_sizes_of_zero(backend, dtype):
    assert nk.matmul(np.ones((0, 4), dtype), np.ones((4, 3), dtype)).shape == (0, 3)
    assert nk.matmul(np.ones((2, 0), dtype), np.ones((0, 3), dtype)).tolist() == [[0, 0, 0]] * 2


def test_broadcast_and_read_only_operands(backend):
    a = np.broadcast_to(np.arange(8, dtype=np.float16), (3, 8))
    np.testing.assert_array_equal(nk.matmul(a, a.T), np.full((3, 3), 140))


def test_operand_at_an_odd_address(backend):
    a = np.zeros(37, np.uint8)[1:].view(np.float32).reshape(3, 3)
    a[...] = np.arange(9).reshape(3, 3)
    np.testing.assert_array_equal(nk.matmul(a, a), a @ a)


def test_out_may_be_an_input(backend):
    a = np.arange(16, dtype=np.float32).reshape(4, 4)
    expected = a @ a + a
    np.testing.assert_array_equal(nk.matmul(a, a, beta=1, out=a), expected)


def test_more_than_65535_batches(fast_backend):
    a = np.arange(70_000, dtype=np.float32).reshape(-1, 1, 1)
    np.testing.assert_array_equal(nk.matmul(a, np.full((1, 1), 2, np.float32)), 2 * a)


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    torch = pytest.importorskip("torch")
    a, b = (torch.ones(shape, dtype=torch.float16, device="cuda") for shape in ((65537, 16), (16, 32768)))
    result = nk.matmul(a, b)
    assert result.min() == result.max() == result[-1, -1] == 16


@pytest.mark.parametrize(("arch", "kernel"), [("sm_75", "gemm_tiled"), ("sm_80", "gemm_mma")])
def test_bfloat16_uses_tensor_cores_where_there_are_any(arch, kernel):
    a = np.ones((8, 8), bfloat16)
    with nk.using("sim", arch), nk.trace() as trace:
        nk.matmul(a, a)
    assert kernels_of(trace) == [kernel]


@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
def test_pipeline_is_free_of_bank_conflicts(order):
    a, b = (np.ones((64, 64), np.float16, side) for side in order)
    with nk.using("sim", "sm_80"), nk.trace() as trace:
        nk.matmul(a, b)
    (launch,) = trace.launches
    assert launch.bank_conflicts == 0
    assert launch.instructions["mma.sync"] == 4 * 8 * 4
    assert launch.instructions["ldmatrix"] and launch.instructions["cp.async"]


ONES = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": np.ones((3, 2))}, ValueError, "expected b to have 2 rows"),
        ({"a": np.ones((3, 2, 2)), "b": np.ones((2, 2, 2))}, ValueError, "batch axes"),
        ({"a": np.float32(1)}, ValueError, "at least one axis"),
        ({"a": np.array([["x"]])}, TypeError, "a .* cannot be used"),
        ({"beta": 1}, ValueError, "out is None"),
        ({"alpha": "2"}, TypeError, "alpha"),
        ({"alpha": 1j}, TypeError, "real"),
        ({"precision": "fast"}, ValueError, "precision"),
        ({"out": np.ones((2, 3), np.float32)}, ValueError, r"expected \(2, 2\)"),
        ({"out": np.ones((2, 2), np.int32)}, TypeError, "out is int32"),
        ({"out": np.broadcast_to(ONES, (2, 2))}, ValueError, "read-only"),
        ({"out": [[0.0, 0.0], [0.0, 0.0]]}, ValueError, "immutable"),
        ({"out_dtype": "text"}, TypeError, "out_dtype"),
        ({"stream": "fast"}, TypeError, "stream"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, arguments, error, message):
    with nk.trace() as trace, pytest.raises(error, match=message):
        nk.matmul(**{"a": ONES, "b": ONES, **arguments})
    assert not trace.launches
