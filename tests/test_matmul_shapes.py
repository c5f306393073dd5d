"""The shapes that have ways of their own: shared factors, vectors, tall matrices and many small ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ARCHS, bfloat16, kernels_of, multiprocessors, name_of, replacing, rngs

import numba_kernels as nk
from numba_kernels._gemm import config_thin, cpu_narrow, folding
from numba_kernels.testing import assert_guards_intact, assert_product, laid_out, random_array

slow = pytest.mark.slow
TYPES = [np.float16, bfloat16, np.float32, np.float64, np.complex64, np.int32]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def whole(rng, shape, dtype, order="C"):
    """Small whole numbers, so that every result is exact. "F" stores each matrix by columns."""
    values = rng.integers(-2, 3, shape).astype(dtype)
    return values if order == "C" else np.ascontiguousarray(values.mT).mT


def checked(a, b, **options):
    """The launches of an exact product."""
    with nk.trace() as trace:
        found = nk.matmul(a, b, **options)
    expected = a.astype(complex) @ b.astype(complex) + options.get("bias", 0)
    np.testing.assert_array_equal(found.astype(complex), expected)
    return [launch for launch in trace.launches if "copy" not in launch.kernel]


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "bias_shape", "last"),
    [
        ((6, 3, 16), (16, 16), (16,), "gemm_mma"),
        ((2, 3, 1, 16), (16, 16), (2, 3, 1, 16), "gemm_mma"),
        ((16, 16), (6, 16, 1), (), "gemm_mma"),
        ((6, 3, 16), (16, 16), (3, 1), "sum_parts"),
        ((16, 16), (6, 16, 3), (), "sum_parts"),
    ],
)
def test_a_shared_factor_makes_one_product(
    kernel_backend, monkeypatch, rng, a_shape, b_shape, bias_shape, last
):
    monkeypatch.setattr(folding, "_WORTH_COPIES", 0)
    a, b, bias = (whole(rng, shape, np.float16) for shape in (a_shape, b_shape, bias_shape))
    with nk.using(arch="sm_80"):
        launches = checked(a, b, bias=bias)
    assert launches[0].grid[0] <= 2 and launches[-1].kernel == last


def test_rows_with_gaps_are_copied_to_be_folded(monkeypatch, rng):
    monkeypatch.setattr(folding, "_WORTH_COPIES", 0)
    with nk.using("sim", "sm_80"):
        (launch,) = checked(whole(rng, (5, 4, 16), np.float16)[:, :3], whole(rng, (16, 16), np.float16))
    assert launch.grid[0] == 1


@pytest.mark.parametrize(
    ("dtype", "a_shape", "b_shape", "order", "kernels"),
    [
        (np.float32, (6, 301), (301,), "CC", ["gemv_along"]),
        (np.float16, (5, 264), (264,), "CC", ["gemv_along"]),
        (np.float64, (2, 2, 258), (2, 258, 5), "CF", ["gemv_along"]),
        (np.float32, (9001,), (9001,), "CC", ["gemv_along", "sum_parts"]),
        (bfloat16, (11,), (11, 131), "CC", ["gemv_across"]),
        (np.float32, (5, 9), (9, 132), "CC", ["gemv_across"]),
        pytest.param(np.complex128, (65, 270), (270,), "FC", ["gemv_across", "sum_parts"], marks=slow),
    ],
    ids=name_of,
)
def test_vectors(kernel_backend, rng, dtype, a_shape, b_shape, order, kernels):
    a, b = (whole(rng, shape, dtype, side) for shape, side in zip((a_shape, b_shape), order, strict=True))
    assert [launch.kernel for launch in checked(a, b, bias=np.float32(1))] == kernels


def test_an_infinity_in_a_vector_is_counted_once(kernel_backend):
    """Past the end of k, a thread reads the last element again."""
    x = np.ones(300, np.float32)
    x[-1] = np.inf
    assert (nk.matmul(np.ones((2, 300), np.float32), x) == np.inf).all()
    assert (nk.matmul(x[-9:], np.ones((9, 64), np.float32)) == np.inf).all()


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(config_thin, "MANY", 4)
    with multiprocessors(1):
        yield


@pytest.mark.parametrize(
    ("dtype", "a_shape", "b_shape", "order"),
    [
        (np.float16, (9, 5, 3), (9, 3, 7), "CC"),
        (np.float32, (9, 4, 4), (9, 4, 4), "CF"),
        (np.float64, (5, 6, 16), (5, 16, 2), "FC"),
        (np.float32, (5, 2, 3), (5, 3, 1), "CC"),
        (np.float32, (150, 32), (32, 3), "CF"),
        (np.float64, (70, 3), (3, 65), "CC"),
        (np.float32, (5, 301), (301, 6), "FC"),
    ],
    ids=name_of,
)
def test_small_and_tall_products(kernel_backend, small, rng, dtype, a_shape, b_shape, order):
    a, b = (whole(rng, shape, dtype, side) for shape, side in zip((a_shape, b_shape), order, strict=True))
    bias = whole(rng, (*a_shape[:-1], b_shape[-1]), dtype)
    assert checked(a, b, bias=bias)[0].kernel == "gemm_small"


@pytest.mark.parametrize(
    ("dtype", "a_shape", "b_shape", "order"),
    [
        (bfloat16, (5, 27, 35), (5, 35, 25), "CC"),
        (np.float16, (4, 31, 41), (4, 41, 57), "FF"),
        pytest.param(np.float16, (7, 15, 47), (7, 47, 31), "CF", marks=slow),
    ],
    ids=name_of,
)
def test_small_16_bit_products_take_the_tensor_cores(
    kernel_backend, small, rng, dtype, a_shape, b_shape, order
):
    """An infinity that lies just past another line's k stays out of that line's sums."""
    a, b = (whole(rng, shape, dtype, side) for shape, side in zip((a_shape, b_shape), order, strict=True))
    with nk.using(arch="sm_80"):
        (launch,) = checked(a, b, bias=whole(rng, b_shape[-1], dtype))
        a[1, 1, 0], b[1] = np.inf, 1
        found = nk.matmul(a, b).astype(float)
    assert launch.kernel == "gemm_small" and (kernel_backend != "sim" or launch.instructions["mma.sync"])
    assert (found[1, 1] == np.inf).all() and np.isfinite(found).sum() == found.size - b_shape[-1]


def test_a_long_sum_of_a_small_result_goes_through_shared_memory_in_turns(
    kernel_backend, small, monkeypatch, rng
):
    monkeypatch.setattr(config_thin, "_PIECE_BYTES", 1024)
    launches = checked(whole(rng, (3, 301), np.float32, "F"), whole(rng, (301, 2), np.float32))
    assert [launch.kernel for launch in launches] == ["gemm_small", "sum_parts"]


def test_many_parts_are_added_by_a_warp(kernel_backend, monkeypatch, rng):
    monkeypatch.setattr(
        config_thin,
        "vector_tiling",
        lambda *args: (config_thin.VectorTiling(np.dtype(np.float32), False, 1, 1, 32, 1, 1), 32),
    )
    launches = checked(whole(rng, 1408, np.float32), whole(rng, 1408, np.float32))
    assert launches[0].grid[0] > 32


@slow
@given(data=st.data(), rng=rngs, arch=st.sampled_from([ARCHS[0], ARCHS[-1]]), dtype=st.sampled_from(TYPES))
def test_thin_products_match_einsum(kernel_backend, data, rng, arch, dtype):
    large = kernel_backend == "cuda"
    m, n, k = (data.draw(st.sampled_from([1, 2, 3, 8, 17, *[32, 61] * large])) for _ in "mnk")
    long = data.draw(st.integers(5000, 40_000) if large else st.integers(64, 90))
    shapes = data.draw(
        st.sampled_from(
            [
                ((long // 16, m, k), (long // 16, k, n)),
                ((long, k), (k, n)),
                ((m, long), (long, n)),
                ((m, k), (k, long)),
            ]
        )
    )
    orders = data.draw(st.tuples(*[st.sampled_from(["packed", "packed", "transposed", "offset"])] * 2))
    a, b = (
        laid_out(random_array(rng, shape, dtype), order) for shape, order in zip(shapes, orders, strict=True)
    )
    old = random_array(rng, (*a.shape[:-1], b.shape[-1]), dtype)
    out = laid_out(old, "packed")
    with nk.using(arch=arch), replacing(config_thin, "MANY", config_thin.MANY if large else 4):
        nk.matmul(a, b, alpha=2, beta=-1, out=out)
    assert_product(out, a, b, 2, -1, old)
    assert_guards_intact(out)


def test_thin_kernels_round_to_tf32(kernel_backend, small):
    a = np.full((4, 2, 2), 1 + 3 * 2**-12, np.float32)
    assert (nk.matmul(a, np.ones_like(a), precision="tf32") == 2 + 2**-9).all()
    a = np.full(256, 1 + 3 * 2**-12, np.float32)
    assert nk.matmul(a, np.ones_like(a), precision="tf32") == 256.25


@pytest.mark.parametrize(("dtype", "arch"), [(np.float32, ARCHS[0]), (np.float64, "sm_80")], ids=name_of)
def test_wide_types_are_read_where_they_lie(kernel_backend, rng, dtype, arch):
    a, b = whole(rng, (9, 19), dtype), whole(rng, (19, 11), dtype, "F")
    with nk.using(arch=arch), nk.trace() as trace:
        checked(a, b)
    assert len(kernels_of(trace)) == 1


@pytest.mark.parametrize("dtype", [np.float16, bfloat16], ids=name_of)
@pytest.mark.parametrize("order", "CF")
def test_the_cpu_widens_a_weight_as_it_goes(rng, dtype, order):
    weight = np.arange(2**18).astype(np.uint16).view(dtype).reshape(1, -1)  # every pattern of bits
    with nk.using("cpu"), nk.trace() as trace:
        column = np.asarray(weight.T, order=order)
        found = nk.matmul(column, np.ones(1, dtype), out_dtype=np.float32)
        x, weight = (
            random_array(rng, (2, 3, 515), dtype),
            np.asarray(random_array(rng, (515, 520), dtype), order=order),
        )
        assert_product(nk.matmul(x, weight), x, weight)
        assert_product(nk.matmul(weight.T, x.mT), weight.T, x.mT)
    np.testing.assert_array_equal(found, column[:, 0].astype(np.float32))
    assert kernels_of(trace).count("gemv_cpu") == 3


def test_float16_is_widened_on_a_cpu_with_no_instruction_for_it(monkeypatch):
    monkeypatch.setattr(cpu_narrow, "half_widener", lambda: None)
    widen, bits = cpu_narrow._widening(False), np.arange(2**16, dtype=np.uint16)
    np.testing.assert_array_equal([widen(each) for each in bits], bits.view(np.float16).astype(float))
