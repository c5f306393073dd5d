import math
import operator

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from support import archs, kernels_of, name_of, rngs

import numba_kernels as nk
from numba_kernels._spgemm import config
from numba_kernels.testing import assert_same_sparse, assert_within, masked_reference, random_sparse, roundoff
from numba_kernels.testing._bounds import wide

SEMIRINGS = {  # add, multiply, identity, types to try
    "plus_times": (operator.add, operator.mul, 0, [np.float32, np.complex128, np.int32]),
    "plus_pair": (operator.add, lambda x, y: 1, 0, [np.complex64]),
    "min_plus": (min, operator.add, math.inf, [np.float64, np.int32]),
    "max_plus": (max, operator.add, -math.inf, [np.int64]),
    "max_times": (max, operator.mul, -math.inf, [np.float32]),
    "max_min": (max, min, -math.inf, [np.uint32]),
    "min_max": (min, max, math.inf, [np.float64]),
    "or_and": (operator.or_, lambda x, y: bool(x and y), False, [np.bool_, np.float32]),
}
SELECTS = {None: lambda x: True, "nonzero": lambda x: x != 0, "positive": lambda x: x > 0}


@st.composite
def operands(draw, dtype, limit):
    """Three different rectangular matrices, whose rows are short enough to merge or long enough to search."""
    rng, m, n = draw(rngs), draw(st.integers(1, limit)), draw(st.integers(1, limit))
    inner, density = draw(st.sampled_from([(150, 0.5), (12, 0.3), (120, 0.4), (0, 1)]))
    a = random_sparse(rng, (m, inner), density * rng.uniform(0, 2, (m, 1)), dtype)
    return a, random_sparse(rng, (inner, n), density, dtype), random_sparse(rng, (m, n), 0.6, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name, ring in SEMIRINGS.items() for dtype in ring[3]], ids=name_of
)
@given(
    data=st.data(),
    transpose_b=st.booleans(),
    options=st.sampled_from([(None, "init"), ("positive", "drop"), ("nonzero", "init")]),
)
def test_built_in_semirings(backend, name, dtype, data, transpose_b, options):
    a, b, mask = data.draw(operands(dtype, 5 if backend == "sim" else 40))
    (add, multiply, identity, _), (select, empty) = SEMIRINGS[name], options
    given_b = b.T if transpose_b else b
    result = nk.masked_spgemm(
        a, given_b, mask, semiring=name, transpose_b=transpose_b, select=select, empty=empty
    )
    result_type = {"plus_pair": np.int64, "or_and": np.bool_}.get(name, dtype)
    assert isinstance(result, sp.csr_array)
    assert_same_sparse(
        result,
        masked_reference(a, b, mask, add, multiply, identity, result_type, SELECTS[select], empty == "drop"),
    )


@given(data=st.data(), arch=archs, format=st.sampled_from(["csr", "csc", "coo", "lil", "dok"]))
def test_matches_scipy(backend, data, arch, format):
    a, b, mask = data.draw(operands(np.float64, 6 if backend == "sim" else 60))
    with nk.using(arch=arch):
        result = nk.masked_spgemm(sp.csr_matrix(a).asformat(format), b.asformat(format), mask, init=10)
    expected = mask.astype(np.float64)
    expected.data = (a @ b).toarray()[mask.tocoo().coords] + 10
    assert_same_sparse(result, expected)


@given(data=st.data())
def test_an_ordered_semiring_is_a_left_fold(backend, data):
    a, b, mask = data.draw(operands(np.int64, 5 if backend == "sim" else 40))
    add, multiply, select = lambda total, x: (3 * total + x) % 1009, lambda x, y: x - 2 * y, lambda x: x > -2
    with nk.trace() as trace:
        result = nk.masked_spgemm(a, b, mask, semiring=nk.Semiring(add, multiply, 0), select=select, init=7)
    assert "masked_search" not in kernels_of(trace)
    assert_same_sparse(result, masked_reference(a, b, mask, add, multiply, 7, np.int64, select))


def spread(rng, lengths, width, dtype=np.float64):
    """Rows of these lengths, out of 900 columns that lie anywhere in `width`."""
    used = np.sort(rng.choice(width, 900, replace=False))
    narrow = random_sparse(rng, (len(lengths), 900), np.array(lengths)[:, None] / 900, dtype)
    return sp.csr_array((narrow.data, used[narrow.indices], narrow.indptr), (len(lengths), width))


@pytest.mark.parametrize("width", [900, 2**30])  # in the second, columns clash in the table
@pytest.mark.parametrize("owner", ["a", "b", "neither"])
def test_each_path_keeps_the_factors_apart(kernel_backend, monkeypatch, owner, width):
    """The owner of a table has many entries, and the longer list in each."""
    monkeypatch.setattr(config, "SMALL", 0)
    rng, few, many = np.random.default_rng(0), [500, 3], [4, 90, 0, 40] * (2 if owner == "neither" else 12)
    a_lengths, b_lengths = (many, few) if owner == "b" else (few, many)
    both = spread(rng, a_lengths + b_lengths, width)
    a, b, mask = (
        both[: len(a_lengths)],
        both[len(a_lengths) :],
        sp.csr_array(np.ones((len(a_lengths), len(b_lengths)))),
    )
    ring = nk.Semiring(operator.add, lambda x, y: x - 2 * y, 0, reorder=True)
    with nk.trace() as trace:
        result = nk.masked_spgemm(a, b, mask, semiring=ring, transpose_b=True, init=7, empty="drop")
    if kernel_backend == "sim":
        tables = sum(one.instructions["atom.shared"] for one in trace.launches if one.kernel == "masked_hash")
        assert (tables > 0) == (owner != "neither")
        one_each = -(-both[[len(many) * (owner == "b")]].nnz // 32)  # keys that clash take more
        assert (tables > one_each) == (owner != "neither" and width > 900)
    narrow = sp.csr_array((both.data, np.unique(both.indices, return_inverse=True)[1], both.indptr))
    a, b = narrow[: len(a_lengths)], narrow[len(a_lengths) :]
    assert_same_sparse(
        result, masked_reference(a, b.T, mask, ring.add, ring.multiply, 7, np.float64, drop=True)
    )


def test_a_small_product_takes_one_launch(kernel_backend):
    """Either list may be the shorter, short or long; and the mask's rows lie far apart."""
    rng = np.random.default_rng(0)
    both, rows = spread(rng, [300, 0, 20, 3, 200, 400, 7, 30], 900), [0, 1, 700, 1099]
    a = sp.csr_array((np.ones(4), (rows, range(4))), (1100, 4)) @ both[:4]
    mask = sp.csr_array(
        (np.r_[-1, np.ones(14)], (np.repeat(rows, 4)[:15], np.tile(range(4), 4)[:15])), (1100, 4)
    )
    ring, b = nk.Semiring(operator.add, lambda x, y: x - 2 * y, 0, reorder=True), both[4:]
    with nk.trace() as trace:
        result = nk.masked_spgemm(a, b, mask, semiring=ring, transpose_b=True, init=7, select="positive")
    assert [name for name in kernels_of(trace) if "masked" in name] == ["masked_subwarps"]
    expected = masked_reference(a, b.T, mask, ring.add, ring.multiply, 7, np.float64, SELECTS["positive"])
    assert_same_sparse(result, expected)


def test_an_ordered_semiring_searches_a_hub_s_list(backend):
    count = 3000 if backend == "sim" else 1_000_000
    hub, few = row(np.arange(count)), row([1, 2, 3], [5, count // 2, count - 1], count)
    ring = nk.Semiring(lambda total, x: 2 * total + x, operator.mul, 0)
    with nk.trace() as trace:
        assert (
            dot(hub, few, semiring=ring) == dot(few, hub, semiring=ring) == [20 + 2 * count + 3 * (count - 1)]
        )
    if backend == "sim":
        loads = [one.instructions["ld.global"] for one in trace.launches if one.kernel == "masked_merge"]
        assert 0 < max(loads) < 200


@pytest.mark.parametrize("reorder", [False, True])
def test_hubs_are_split_and_entries_go_in_bands(backend, monkeypatch, reorder):
    monkeypatch.setattr(config, "SMALL", 0)
    monkeypatch.setattr(config, "BAND", 500)
    monkeypatch.setattr(config, "CPU_BAND", 500)
    rng = np.random.default_rng(0)
    a, b = random_sparse(rng, (3, 99), np.array([[0.02], [0.9], [0.1]])), random_sparse(rng, (99, 700), 0.02)
    mask = random_sparse(rng, (3, 700), np.array([[0.1], [1], [0.4]]))
    ring = nk.Semiring(operator.add, operator.mul, 0, reorder=reorder)
    result = nk.masked_spgemm(a, b.T.tocsr(), mask, semiring=ring, transpose_b=True)
    assert_same_sparse(result, masked_reference(a, b, mask, ring.add, ring.multiply, 0, np.float64))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128], ids=name_of)
def test_large_skewed_matrices_give_the_same_bits_each_time(fast_backend, dtype):
    rng = np.random.default_rng(0)
    a, b, mask = (
        random_sparse(rng, shape, rng.random((shape[0], 1)) ** power, dtype)
        for shape, power in [((300, 5000), 9), ((700, 5000), 9), ((300, 700), 1)]
    )
    a.data, b.data = (rng.standard_normal(matrix.nnz).astype(dtype) for matrix in (a, b))
    first, *others = (nk.masked_spgemm(a, b.T.tocsr(), mask).data for _ in range(3))
    assert all(first.tobytes() == other.tobytes() for other in others)
    left, right, where = wide(a.toarray()), wide(b.toarray()).T, mask.tocoo().coords
    assert_within(first, (left @ right)[where], 8 * roundoff(dtype) * (abs(left) @ abs(right))[where])


def row(values, columns=None, width=None):
    columns = range(len(values)) if columns is None else columns
    return sp.csr_array(
        (np.array(values), np.array(columns), [0, len(values)]), shape=(1, width or len(values))
    )


def dot(a, b, **options):
    return nk.masked_spgemm(a, b, row([1]), transpose_b=True, **options).data.tolist()


def test_unsorted_and_repeated_columns(backend):
    a = row([1, 2, 3], [2, 0, 2])
    assert dot(a, row([10, 0, 100])) == [420]
    assert (a.indices.tolist(), a.data.tolist()) == ([2, 0, 2], [1, 2, 3])


def test_the_full_product_is_never_formed(fast_backend):
    ones = sp.csr_array(np.ones((100_000, 1)))
    result = nk.masked_spgemm(ones, ones, sp.eye_array(100_000), transpose_b=True)
    assert result.nnz == 100_000 and (result.data == 1).all()


def test_integers_are_exact_and_wrap(backend):
    assert dot(row([2**53 + 1]), row([1])) == [2**53 + 1]
    assert dot(row(np.array([2**30, 2**30], np.int32)), row(np.array([1, 1], np.int32))) == [-(2**31)]


def test_bool_counts(backend):
    assert dot(row([True, True]), row([True, True])) == [2]


@pytest.mark.parametrize("empty", ["init", "drop"])
def test_a_sum_that_cancels_stays_stored(backend, empty):
    assert dot(row([1, 1]), row([2, -2]), empty=empty) == [0]


def test_min_plus(backend):
    assert dot(row([3.0, 5.0]), row([4.0, 0.0]), semiring="min_plus") == [5]
    apart = row([1.0], [0], 2), row([1.0], [1], 2)
    assert dot(*apart, semiring="min_plus") == [math.inf]
    assert dot(*apart, semiring="min_plus", empty="drop") == []


@pytest.mark.parametrize("length", [3, 200])
def test_nan_wins_a_minimum_wherever_it_stands(backend, length):
    values = np.ones(length)
    values[1] = np.nan
    assert math.isnan(*dot(row(values), row(np.ones(length)), semiring="min_plus"))


WEIGHT = 2


def weighted(x, y):
    return WEIGHT * x * y


def test_a_changed_global_is_seen(backend, monkeypatch):
    ring = nk.Semiring(operator.add, weighted, 0)
    assert dot(row([3]), row([5]), semiring=ring) == [30]
    monkeypatch.setitem(globals(), "WEIGHT", 10)
    assert dot(row([3]), row([5]), semiring=ring) == [150]


def test_a_function_that_cannot_compile_is_named(backend):
    def broken(x, y):
        return x.no_such_thing

    with pytest.raises(TypeError, match=rf"'broken'.*line {broken.__code__.co_firstlineno + 1}\b"):
        dot(row([3]), row([5]), semiring=nk.Semiring(operator.add, broken, 0))
    assert dot(row([3]), row([5])) == [15]


def test_csr_in_gives_csr_out(backend):
    matrix = random_sparse(np.random.default_rng(0), (7, 7), 0.5)
    held = nk.Csr.from_scipy(matrix).to_device()
    result = nk.masked_spgemm(nk.masked_spgemm(held, held, held), held, held, empty="drop")
    first = nk.masked_spgemm(matrix, matrix, matrix)
    assert_same_sparse(result.to_scipy(), nk.masked_spgemm(first, matrix, matrix, empty="drop"))


def damaged(part, position, value):
    matrix = sp.csr_array(np.eye(3))
    getattr(matrix, part)[position] = value
    return matrix


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": np.eye(3)}, TypeError, "a is a ndarray"),
        ({"b": sp.eye_array(4)}, ValueError, "3 rows"),
        ({"mask": sp.eye_array(3, 4)}, ValueError, "mask has shape"),
        ({"b": damaged("indices", 1, 3)}, ValueError, "b has an index outside"),
        ({"mask": damaged("indices", 1, -1)}, ValueError, "mask has an index outside"),
        ({"a": damaged("indptr", 1, 3)}, ValueError, "a has a damaged index pointer"),
        ({"semiring": "plus_minus"}, ValueError, "plus_times"),
        ({"a": sp.eye_array(3) * 1j, "semiring": "min_plus"}, TypeError, "order"),
        ({"semiring": nk.Semiring(lambda x: x, max, 0)}, TypeError, "add is"),
        ({"select": "odd"}, ValueError, "select"),
        ({"empty": "keep"}, ValueError, "empty"),
        ({"init": 0.5, "semiring": "plus_pair"}, ValueError, "init is 0.5"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, arguments, error, message):
    with nk.trace() as trace, pytest.raises(error, match=message):
        nk.masked_spgemm(**dict.fromkeys(("a", "b", "mask"), sp.eye_array(3)) | arguments)
    assert not trace.launches
