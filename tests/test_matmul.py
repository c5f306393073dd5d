import dataclasses

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from support import ARCHS, archs, bfloat16, kernels_of, layouts, name_of, needs_hopper, rngs

import numba_kernels as nk
from numba_kernels._gemm import config, costs_sm80, costs_sm90
from numba_kernels._runtime import ARCHITECTURES, Call
from numba_kernels.testing import (
    assert_guards_intact,
    assert_product,
    assert_within,
    laid_out,
    random_array,
    roundoff,
)

BATCHES = [((), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (1,))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["float16", "bfloat16", "tf32", "float32", "float64", "complex64", "complex128", "int8"]
)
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
@pytest.mark.parametrize("dtype", [np.float16, np.float32], ids=name_of)
@pytest.mark.gpu
def test_large_tiles_are_exact_on_whole_numbers(arch, order, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(dtype) for shape in ((1544, 328), (328, 1608)))
    if order == "TT":
        a, b = np.asfortranarray(a), np.asfortranarray(b)
    with nk.using("cuda", arch):
        np.testing.assert_array_equal(nk.matmul(a, b), a.astype(np.float32) @ b.astype(np.float32))


WIDE = {("fma", 4): "float32", ("fma", 8): "complex64", ("mma", 8): "float64", ("mma", 16): "complex128"}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["CC", "FF"])
@pytest.mark.parametrize(
    ("dtype", "number"),
    [(dtype, n) for key, dtype in WIDE.items() for n in range(len(costs_sm80._TILES[key]))],
)
def test_every_tile_of_the_wide_types(kernel_backend, monkeypatch, dtype, number, order):
    tile = costs_sm80._TILES[next(key for key in WIDE if WIDE[key] == dtype)][number]
    monkeypatch.setattr(costs_sm80, "_tiles", lambda *args: [tile])
    m, n, k = (tile[0] - 3, tile[1] - 1, tile[2] - 1) if kernel_backend == "sim" else (301, 270, 333)
    rng, unit = np.random.default_rng(0), 1j if "complex" in dtype else 1
    a, b = (
        np.asarray(rng.integers(-2, 3, shape) + unit * rng.integers(-2, 3, shape), dtype, side)
        for shape, side in zip(((m, k), (k, n)), order, strict=True)
    )
    with nk.trace() as trace:
        np.testing.assert_array_equal(nk.matmul(a, b), a @ b)
    assert {"gemm_fma", "gemm_mma"} & set(kernels_of(trace))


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


@pytest.mark.parametrize(
    ("dtype", "arch", "kernel"),
    [
        (bfloat16, "sm_75", "gemm_tiled"),
        (bfloat16, "sm_80", "gemm_mma"),
        (bfloat16, "sm_90", "gemm_wgmma"),
        (np.int8, "sm_75", "gemm_tiled"),
        (np.int8, "sm_86", "gemm_mma"),
        (np.int8, "sm_90", "gemm_wgmma"),
        (ml_dtypes.float8_e5m2, "sm_89", "gemm_mma"),
        (ml_dtypes.float8_e5m2, "sm_90", "gemm_wgmma"),
        (np.float64, "sm_86", "gemm_fma"),
        (np.float64, "sm_90", "gemm_mma"),
    ],
    ids=name_of,
)
def test_unaligned_operands_use_tensor_cores_where_there_are_any(dtype, arch, kernel):
    a = laid_out(np.ones((3, 3), dtype), "offset")
    with nk.using("sim", arch), nk.trace() as trace:
        assert (nk.matmul(a, a) == 3).all()
    assert kernels_of(trace)[-1] == kernel


@pytest.mark.slow
@given(
    rng=rngs,
    arch=archs,
    types=st.tuples(*[st.sampled_from([ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])] * 2),
)
def test_float8(backend, rng, arch, types):
    """Quarters, so that the short sums inside the tensor cores are exact."""
    m, n, k = rng.integers(1, 20 if backend == "sim" else 300, 3) * (1, 1, 8)
    a, b = (
        (rng.integers(-4, 5, shape) / 4).astype(dtype)
        for shape, dtype in zip(((m, k), (k, n)), types, strict=True)
    )
    with nk.using(arch=arch):
        result = nk.matmul(a, b, out_dtype=np.float32)
    np.testing.assert_array_equal(result, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("arch", ["sm_89", None])
def test_a_long_float8_sum_keeps_its_small_terms(backend, monkeypatch, arch):
    """The first term is so large that 13 bits have no room for the sum of 32 others."""
    for name in ("sm_89", "sm_90"):  # with one multiprocessor, k is not split
        monkeypatch.setitem(ARCHITECTURES, name, dataclasses.replace(ARCHITECTURES[name], multiprocessors=1))
    rows, k = (16, 512) if backend == "sim" else (2048, 2**14)
    a = np.full((rows, k), 0.125, ml_dtypes.float8_e4m3fn)
    a[:, :128], a[:, 0] = 0, 128
    with nk.using(arch=arch):
        assert (nk.matmul(a, a.T, out_dtype=np.float32) == 128**2 + (k - 128) / 64).all()


EPILOGUES = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "silu": lambda x: x * scipy.special.expit(x),
    lambda x: max(x, 0) ** 2: lambda x: np.maximum(x, 0) ** 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("epilogue", EPILOGUES, ids=lambda name: getattr(name, "__name__", None))
@given(
    data=st.data(),
    rng=rngs,
    arch=archs,
    dtype=st.sampled_from([np.float16, np.float32]),
    order=st.sampled_from("CF"),
)
def test_bias_and_epilogue(backend, epilogue, data, rng, arch, dtype, order):
    m, n, k = (data.draw(st.sampled_from([8, 19] if backend == "sim" else [8, 19, 200])) for _ in range(3))
    bias_shape = data.draw(st.sampled_from([(n,), (m, 1), (2, m, n), ()]))
    # Eighths: all is exact up to the epilogue.
    a, b, old, bias = (rng.integers(-4, 5, shape) / 8 for shape in ((2, m, k), (k, n), (2, m, n), bias_shape))
    out = laid_out(old.astype(dtype), "packed" if order == "C" else "transposed")
    with nk.using(arch=arch):
        nk.matmul(a.astype(dtype), b.astype(dtype), alpha=2, beta=-1, out=out, bias=bias, epilogue=epilogue)
    x = 2 * a @ b - old + bias
    expected = EPILOGUES[epilogue](x)
    # float32 rounds gelu's argument, which erfc magnifies by x * x.
    assert_within(out, expected, (roundoff(dtype) + (8 + x * x) * 2**-23) * abs(expected) + 2**-25)


def test_an_epilogue_is_fused_and_keeps_nan(kernel_backend):
    a = np.eye(8, dtype=np.float16)
    with nk.trace() as trace:
        result = nk.matmul(a, -a, bias=np.array([np.nan, *range(7)]), epilogue="relu")
    assert len(trace.launches) == 1
    np.testing.assert_array_equal(result[7], [np.nan, 0, 1, 2, 3, 4, 5, 5])


def test_bias_with_vectors(backend):
    a, x = np.arange(6.0).reshape(2, 3), np.ones(3)
    assert nk.matmul(a, x, bias=[10, 20]).tolist() == nk.matmul(x, a.T, bias=[10, 20]).tolist() == [13, 32]
    assert nk.matmul(x, x, bias=1, epilogue=lambda y: -y) == -4


def test_many_batch_axes(backend):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((2, 1, 2, 3, 8), (1, 2, 1, 8, 8)))
    np.testing.assert_array_equal(nk.matmul(a, b), a @ b)


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("sm_80", np.float16),
        ("sm_86", np.float32),
        ("sm_80", np.int8),
        ("sm_80", np.complex128),
        pytest.param("sm_90", np.float16, marks=needs_hopper),
    ],
    ids=name_of,
)
def test_a_split_k_gives_the_same_bits_each_time(kernel_backend, monkeypatch, arch, dtype):
    rng, k = np.random.default_rng(0), 300 // np.dtype(dtype).itemsize if kernel_backend == "sim" else 50_000
    if kernel_backend == "sim":  # a k that short is not worth splitting
        choose, tiling_of = costs_sm90.choose, costs_sm80.tiling_of
        monkeypatch.setattr(costs_sm90, "choose", lambda *args: choose(*args)._replace(num_splits=3))
        monkeypatch.setattr(costs_sm80, "tiling_of", lambda *args: (tiling_of(*args)[0], 3))
    a, b = random_array(rng, (2, 5, k), dtype), random_array(rng, (k, 7), dtype)
    with nk.using(arch=arch), nk.trace() as trace:
        first, second = nk.matmul(a, b, alpha=2), nk.matmul(a, b, alpha=2)
    assert kernels_of(trace)[-1] == "sum_parts"
    assert first.tobytes() == second.tobytes()
    assert_product(first, a, b, alpha=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes", [((2, 10, 9), (9, 13)), ((1, 104), (104, 1))], ids=["halved", "one long row"]
)
def test_scratch_memory_is_bounded(kernel_backend, monkeypatch, shapes):
    rng, sizes, empty = np.random.default_rng(0), [0], Call.empty
    a, b = (laid_out(rng.integers(-3, 4, shape).astype(np.float16), "offset") for shape in shapes)
    if kernel_backend == "cuda":
        a, b = (pytest.importorskip("cupy").asarray(np.repeat(x, 2, -1))[..., ::2] for x in (a, b))
    out = a @ b * 0
    monkeypatch.setattr(config, "SCRATCH_BYTES", 200)
    monkeypatch.setattr(
        Call, "empty", lambda call, *args: (sizes.append(int(np.prod(args[0])) * 2), empty(call, *args))[1]
    )
    assert (nk.matmul(a, b, out=out, bias=out[..., :1, :] + 1) == a @ b + 1).all()
    assert max(sizes) <= 2 * 200  # rows are padded to 16 bytes


@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
def test_pipeline_is_free_of_bank_conflicts(order):
    a, b = np.ones((64, 64), np.float16, order[0]), np.ones((64, 128), np.float16, order[1])
    with nk.using("sim", "sm_80"), nk.trace() as trace:
        nk.matmul(a, b)
    (launch,) = trace.launches
    assert launch.bank_conflicts == 0
    assert launch.instructions["mma.sync"] == 4 * 16 * (4 + 1)  # a tiling that lags starts on zeros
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
        ({"bias": np.ones(3)}, ValueError, "bias has shape"),
        ({"bias": np.ones((2, 2, 2))}, ValueError, "bias has shape"),
        ({"bias": 1j}, TypeError, "bias is complex128"),
        ({"epilogue": "tanh"}, ValueError, "epilogue"),
        ({"epilogue": lambda x, y: x}, TypeError, "epilogue"),
        ({"a": ONES + 1j, "epilogue": "relu"}, TypeError, "real"),
        ({"stream": "fast"}, TypeError, "stream"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, arguments, error, message):
    with nk.trace() as trace, pytest.raises(error, match=message):
        nk.matmul(**{"a": ONES, "b": ONES, **arguments})
    assert not trace.launches
