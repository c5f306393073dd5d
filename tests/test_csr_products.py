"""CSR times dense, and the sampled product."""

import functools
import math
import operator

import numpy as np
import pytest
import scipy.sparse as sp
from support import bfloat16, kernels_of, multiprocessors, name_of, replacing

import numba_kernels as nk
from numba_kernels._csrmm import config
from numba_kernels._runtime.prepared import programs
from numba_kernels.testing import (
    assert_guards_intact,
    assert_product,
    assert_same_sparse,
    assert_within,
    laid_out,
    product_reference,
    random_array,
)

# Empty rows at both ends, rows that end with a tile and with a share, and one that spans three tiles.
LENGTHS = [0, 0, 3, 5, 1, 0, 247, 2, 600, 0, 1, 1, 40, 7, 0]
SHORT = [0, 3, 5, 1, 0, 70, 2, 0]


@pytest.fixture(autouse=True)
def in_tiles(monkeypatch):
    """Or the small matrices here would all go row by row."""
    monkeypatch.setattr(config, "FEW", 0)


def with_lengths(lengths, dtype=np.float32, cols=None, seed=0):
    rng, cols = np.random.default_rng(seed), cols or max(lengths) + 3
    columns = np.concatenate([np.sort(rng.choice(cols, length, replace=False)) for length in lengths])
    return sp.csr_array(
        (small(len(columns), dtype, seed), columns, np.cumsum([0, *lengths])), (len(lengths), cols)
    )


def small(shape, dtype, seed=1):
    """Whole numbers, so that any order of summing is exact."""
    rng, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    values = rng.integers(0 if kind in "bu" else -3, 4, shape)
    return (values + 1j * rng.integers(-3, 4, shape) if kind == "c" else values).astype(dtype)


def by_definition(a, b, add, multiply, identity):
    rows = [
        zip(a.indices[s:e], a.data[s:e].tolist(), strict=True)
        for s, e in zip(a.indptr, a.indptr[1:], strict=False)
    ]
    terms = [[[multiply(x, y) for y in b[k].tolist()] for k, x in row] for row in rows]
    return [
        [functools.reduce(add, (t[j] for t in row), identity) for j in range(b.shape[1])] for row in terms
    ]


@pytest.mark.parametrize(
    ("lengths", "cols"),
    [(LENGTHS, 1), (LENGTHS, 2), (SHORT, 3), (SHORT, 8), (SHORT, 35), (SHORT, 68)],
    ids=str,
)
def test_every_width(backend, lengths, cols):
    a = with_lengths(lengths)
    b, out = (
        small((a.shape[1], cols), np.float32),
        laid_out(np.full((a.shape[0], cols), np.nan, "f"), "packed"),
    )
    assert nk.spmm(a, b, out=out) is out
    np.testing.assert_array_equal(out, a @ b)
    assert_guards_intact(out)


def test_a_tile_with_more_rows_than_a_warp_has_lanes(backend):
    a = with_lengths([1, 0, 0] * 300)
    b = 1 + np.arange(a.shape[1], dtype=np.float32)
    np.testing.assert_array_equal(nk.spmm(a, b, out=np.full(900, np.nan, np.float32)), a @ b)


def test_full_tiles_and_panels_of_columns(kernel_backend, monkeypatch):
    a, b = with_lengths([9, 0, 290, 30]), small((293, 72), np.float32)
    monkeypatch.setattr(config, "CARRY_BYTES", 1)
    with multiprocessors(1), replacing(config, "_WARPS_PER_SM", 1), nk.trace() as trace:
        np.testing.assert_array_equal(nk.spmm(a, b), a @ b)
    assert kernels_of(trace).count("csr_spmm_tiles") == 2


@pytest.mark.slow
@pytest.mark.parametrize("cols", [1, 2])
def test_a_hub_and_a_desert(backend, cols):
    """The hub's leads are loaded by a whole warp; the desert is crossed by a search."""
    a = with_lengths([2, 9000, 1, *[0] * 2100, 2, 0, 3])
    b = small((a.shape[1], cols), np.float32)
    np.testing.assert_array_equal(nk.spmm(a, b), a @ b)


@pytest.mark.slow
@pytest.mark.parametrize("cols", [1, 4])
@pytest.mark.parametrize(
    ("name", "add", "multiply", "identity", "dtype", "result"),
    [
        ("plus_times", operator.add, operator.mul, 0, np.complex64, np.complex64),
        ("plus_times", operator.add, operator.mul, 0, np.bool_, np.int64),
        ("plus_pair", operator.add, lambda x, y: 1, 0, np.complex64, np.int64),
        ("min_plus", min, operator.add, math.inf, np.float64, np.float64),
        ("max_min", max, min, -(2**31), np.int32, np.int32),
        ("or_and", operator.or_, lambda x, y: bool(x and y), False, np.float32, np.bool_),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_built_in_semirings(backend, name, add, multiply, identity, dtype, result, cols):
    a = with_lengths(SHORT, dtype)
    b = small((a.shape[1], cols), dtype)
    found = nk.spmm(a, b, semiring=name)
    assert found.dtype == result and found.tolist() == by_definition(a, b, add, multiply, identity)


@pytest.mark.parametrize("cols", [1, 6, 33])
def test_an_ordered_semiring_is_a_left_fold(backend, cols):
    a, ring = (
        with_lengths(SHORT, np.int64),
        nk.Semiring(lambda s, x: (3 * s + x) % 1009, lambda x, y: x - 2 * y, 5),
    )
    b = small((a.shape[1], cols), np.int64)
    assert nk.spmm(a, b, semiring=ring).tolist() == by_definition(a, b, ring.add, ring.multiply, 5)


@pytest.mark.parametrize(("complement", "has_out", "reorder"), [(0, 1, 1), (1, 0, 1), (1, 1, 0)])
def test_masks(backend, complement, has_out, reorder):
    a = with_lengths(SHORT * 2)
    b, mask = small((a.shape[1], 8), np.float32), np.random.default_rng(0).random((a.shape[0], 8)) < 0.5
    mask[5], mask[13, :4] = complement, complement
    ring, old = nk.Semiring(min, operator.add, math.inf, reorder=reorder), small(mask.shape, np.float32)
    options = {
        "mask": laid_out(mask, "transposed"),
        "complement": complement,
        "out": old.copy() if has_out else None,
    }
    full = by_definition(a, b, min, operator.add, math.inf)
    expected = np.where(mask != complement, full, old if has_out else math.inf)
    np.testing.assert_array_equal(nk.spmm(a, b, semiring=ring, **options), expected)


@pytest.mark.parametrize("reorder", [False, True])
def test_no_work_is_done_outside_the_mask(reorder):
    a, mask = with_lengths([4, 60, 3]), np.array([True, False, True])
    a.data[:] = np.repeat([1, 9, 1], [4, 60, 3])
    table = (0, 1)  # the masked row would read past its end
    ring = nk.Semiring(operator.add, lambda x, y: table[int(x)], 0, reorder=reorder)
    with nk.using("sim"):
        assert nk.spmm(a, np.ones(63, "f"), semiring=ring, mask=mask).tolist() == [4, 0, 3]


@pytest.mark.parametrize(
    ("layout", "trans_b"), [("transposed", "N"), ("sliced", "C"), ("reversed", "N"), ("offset", "T")]
)
def test_options_and_strides(backend, layout, trans_b):
    dtype = np.complex64 if trans_b == "C" else np.float32
    a = with_lengths(SHORT, dtype)
    b, old = small((a.shape[1], 4), dtype), small((a.shape[0], 4), dtype)
    given, out = {"N": b, "T": b.T, "C": b.T.conj()}[trans_b], laid_out(old, layout)
    nk.spmm(a, laid_out(given, layout), alpha=2, beta=-3, out=out, conj_a=True, trans_b=trans_b)
    np.testing.assert_array_equal(out, 2 * (a.conj() @ b) - 3 * old)
    assert_guards_intact(out)


@pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float16, "ieee"), (bfloat16, "ieee"), (np.float32, "tf32")]
)
def test_narrow_types(backend, dtype, precision):
    rng, a = np.random.default_rng(0), with_lengths(SHORT)
    a.data = random_array(rng, a.nnz, np.float32)
    b, x = random_array(rng, (a.shape[1], 8), dtype), random_array(rng, (a.shape[0], 8), dtype)
    found = nk.spmm(a, b, out_dtype=dtype, precision=precision)
    assert found.dtype == dtype
    assert_product(found, a.toarray(), b, tf32=precision == "tf32")
    expected, bound = product_reference(x, b.T, out_dtype=np.float32)
    assert_within(nk.sddmm(a, x, b).data, expected[a.tocoo().coords], bound[a.tocoo().coords])


def test_a_csr_is_prepared_once_for_any_scalars(backend):
    a = with_lengths([2, 0, 3, 1])
    held, b = nk.Csr(a).to_device(), small(6, np.float32)
    for alpha in (2.0, 3.0):
        np.testing.assert_array_equal(on_host(nk.spmm(held, b, alpha=alpha)), alpha * (a @ b))
    assert backend == "cpu" or [len(program.endings) for program, _ in programs.values()][-1:] == [1]
    for identity in (math.inf, -2.0):
        found = nk.spmm(held, b, semiring=nk.Semiring(min, operator.add, identity))
        assert on_host(found)[:, None].tolist() == by_definition(a, b[:, None], min, operator.add, identity)


def test_a_result_may_overwrite_its_vector(backend):
    a, b = with_lengths([2, 0, 3, 1], cols=4), small(4, np.float32)
    expected = a @ b
    np.testing.assert_array_equal(nk.spmm(a, b, out=b), expected)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 2), (3, 0, 2), (3, 3, 0), (3, 3, 2)])
def test_nothing_to_multiply(backend, m, k, n):
    a = sp.csr_array((m, k))
    np.testing.assert_array_equal(nk.spmm(a, np.ones((k, n)), semiring="min_plus"), np.full((m, n), np.inf))
    assert nk.sddmm(a, np.ones((m, n)), np.ones((k, n))).nnz == 0


def test_fractions_that_would_be_lost_are_warned_of(backend, recwarn):
    a, b, ring = sp.csr_array([[3]]), np.array([2]), nk.Semiring(operator.add, lambda x, y: x / y, 0)
    assert nk.spmm(a, b, semiring=ring, out_dtype=np.float32).tolist() == [1.5]
    assert nk.masked_spgemm(a, a - a / 3, a, semiring=ring, out_dtype=np.float32).data.tolist() == [1.5]
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="multiply gives fractions.*out_dtype"):
        assert nk.spmm(a, b, semiring=ring).tolist() == [1]


@pytest.mark.parametrize(
    ("depth", "dtype"),
    [
        ((), np.float32),
        ((0,), np.float32),
        ((3,), np.complex64),
        ((8,), np.int8),
        ((44,), np.float32),
        ((4,), float),
    ],
    ids=name_of,
)
@pytest.mark.parametrize("few", [0, 1000], ids=["tiles", "few"])
def test_sddmm(backend, monkeypatch, depth, dtype, few):
    monkeypatch.setattr(config, "FEW_SAMPLED", few)
    pattern = with_lengths(SHORT)
    x, y = (small((length, *depth), dtype, length) for length in pattern.shape)
    left, right = (each.reshape(len(each), *depth or (1,)) for each in (x, y))
    expected = pattern.astype(np.int32 if dtype == np.int8 else dtype)
    expected.data[:] = (left @ right.T)[pattern.tocoo().coords]
    assert_same_sparse(nk.sddmm(pattern.tocoo(), x, laid_out(y, "transposed")), expected)


@pytest.mark.parametrize("width", [1, 37])
def test_few_sampled_entries_find_their_rows_among_many(kernel_backend, width):
    """Some warps' entries lie close together, and some far apart."""
    lengths = np.zeros(1500, int)
    lengths[[0, 46, 47, 700, 1499]], lengths[900:940] = (1, 35, 2, 3, 1), 1
    pattern = with_lengths(lengths.tolist())
    x, y = (small((length, width), np.float32, length) for length in pattern.shape)
    with nk.trace() as trace:
        np.testing.assert_array_equal(nk.sddmm(pattern, x, y).data, (x @ y.T)[pattern.tocoo().coords])
    assert "csr_sddmm_few" in kernels_of(trace)


def test_sddmm_in_long_tiles(kernel_backend):
    pattern = with_lengths([9, 0, 290, 30])
    x, y = (small((length, 8), np.float32, length) for length in pattern.shape)
    with multiprocessors(1), replacing(config, "_WARPS_PER_SM", 1), replacing(config, "FEW_SAMPLED", 0):
        found = nk.sddmm(nk.Csr(pattern).to_device(), x, y).to_scipy()
    np.testing.assert_array_equal(found.data, (x @ y.T)[pattern.tocoo().coords])


@pytest.mark.slow
@pytest.mark.parametrize("cols", [1, 4, 47, 128])
def test_large_skewed_matrices_give_the_same_bits_each_time(fast_backend, cols):
    rng = np.random.default_rng(0)
    a = with_lengths((20_000 * rng.random(400) ** 12).astype(int).tolist())
    a.data, b = random_array(rng, a.nnz, np.float32), random_array(rng, (a.shape[1], cols), np.float32)
    x, held, where = random_array(rng, (400, cols), np.float32), nk.Csr(a).to_device(), a.tocoo().coords
    products = [np.asarray(nk.spmm(a, b)) for _ in range(3)]
    sampled = [nk.sddmm(held, x, b).to_scipy().data for _ in range(3)]
    assert len({each.tobytes() for each in products}) == len({each.tobytes() for each in sampled}) == 1
    assert_product(products[0], a.toarray(), b)
    assert_within(sampled[0], *(each[where] for each in product_reference(x, b.T)))


def on_host(array):
    return array.copy_to_host() if hasattr(array, "copy_to_host") else array


def test_a_csr_has_arrays_a_transpose_and_operators(backend):
    matrix = with_lengths([0, 3, 5, 1])
    held, b = nk.Csr(matrix).to_device(), small((8, 2), np.float32)
    for name in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(on_host(getattr(held, name)), getattr(matrix, name))
    assert_same_sparse(held.T.to_scipy(), matrix.T.tocsr())
    copies = nk.Csr(held), held.to_device()
    held.data[0] = 9
    for copy in copies:
        assert_same_sparse(copy.to_scipy(), matrix)
    matrix.data[0] = 9
    with nk.trace() as trace:
        assert_same_sparse(held.T.to_scipy(), matrix.T.tocsr())
    assert "transposed_keys" not in kernels_of(trace)
    np.testing.assert_array_equal(on_host(held @ b), matrix @ b)
    np.testing.assert_array_equal(on_host(b[:4].T @ held), b[:4].T @ matrix)
    with pytest.raises(ValueError, match="read-only"):
        nk.Csr(matrix).indices[0] = 99


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": np.eye(3)}, TypeError, "a is a ndarray"),
        ({"b": np.ones(4)}, ValueError, "3 rows"),
        ({"b": sp.eye_array(3)}, TypeError, "dense"),
        ({"mask": np.ones(3)}, TypeError, "expected bool"),
        ({"mask": np.ones((3, 1), bool)}, ValueError, "mask has shape"),
        ({"complement": True}, ValueError, "mask is None"),
        ({"semiring": "min_plus", "alpha": 2}, ValueError, "plus_times"),
        ({"beta": 1}, ValueError, "out is None"),
        ({"out_dtype": np.int32}, TypeError, "out_dtype is int32"),
        ({"out": np.ones(2)}, ValueError, "out has shape"),
        ({"precision": "low"}, ValueError, "precision"),
        ({"a": nk.BlockedEll.from_dense(np.eye(3), 1), "semiring": "min_plus"}, ValueError, "expected CSR"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, arguments, error, message):
    with nk.trace() as trace, pytest.raises(error, match=message):
        nk.spmm(**{"a": sp.eye_array(3), "b": np.ones(3)} | arguments)
    assert not trace.launches


def test_sddmm_refuses_what_a_csr_cannot_hold():
    with pytest.raises(TypeError, match="out_dtype is float16"):
        nk.sddmm(sp.eye_array(3), np.ones(3), np.ones(3), out_dtype=np.float16)
    with pytest.raises(ValueError, match="x has shape"):
        nk.sddmm(sp.eye_array(3), np.ones((3, 2)), np.ones((3, 4)))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128, np.int64, np.float16], ids=name_of)
def test_a_csr_on_the_cpu_follows_its_operands_from_call_to_call(dtype):
    a = with_lengths([2, 0, 3, 1], np.float32 if dtype == np.float16 else dtype)
    held = nk.Csr(a)
    with nk.using("cpu"):
        for seed, tail in enumerate([(), (), (1,), (3,), (3,), (0,), (3,)]):
            x, b = small((4, *tail), dtype, seed), small((6, *tail), dtype, seed + 9)
            b.flags.writeable = seed != 4
            np.testing.assert_array_equal(nk.spmm(held, b), a @ b.astype(a.dtype), strict=True)
            if dtype != np.int64:
                whole = x.reshape(4, -1 if x.size else 0) @ b.reshape(6, -1 if b.size else 0).T
                np.testing.assert_array_equal(nk.sddmm(held, x, b).data, whole[a.tocoo().coords])
            held.data[:] = a.data = a.data + 1
        np.testing.assert_array_equal(nk.spmm(held, b, semiring="plus_pair")[:, 0], [2, 0, 3, 1])
        np.testing.assert_array_equal(nk.spmm(held, np.asfortranarray(b)), a @ b.astype(a.dtype))
        with pytest.raises(ValueError, match="6 rows"):
            nk.spmm(held, b[:5])
        with pytest.raises(ValueError, match="semiring is 'plus'"):
            nk.spmm(held, b, semiring="plus")
        with pytest.raises(ValueError, match="x has shape"):
            nk.sddmm(held, x, b[:5])
        nk.spmm(held, b)
    with nk.using("sim"), nk.trace() as trace:
        nk.spmm(held, b)
    assert {launch.backend for launch in trace.launches} == {"sim"}
