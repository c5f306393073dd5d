"""The full sparse product, and its masks."""

import math
import operator

import numpy as np
import pytest
import scipy.sparse as sp
from support import kernels_of

import numba_kernels as nk
from numba_kernels._spgemm import config, full_cpu, room
from numba_kernels.testing import assert_same_sparse, assert_within, masked_reference, random_sparse

FOLD = nk.Semiring(lambda total, x: (3 * total + x) % 1009, lambda x, y: x - 2 * y, 5)


def reference(a, b, ring, dtype, allowed=None):
    allowed = np.ones((a.shape[0], b.shape[1])) if allowed is None else allowed
    return masked_reference(
        a, b, sp.csr_array(allowed), ring.add, ring.multiply, ring.identity, dtype, drop=True
    )


def pattern_of(matrix):
    return sp.csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape)


def factors(dtype=np.int64, cols=90):
    """A's rows are empty, short and longer than a warp; the product's are sorted in either way."""
    rng = np.random.default_rng(0)
    a = random_sparse(rng, (5, 40), np.array([[0], [0.05], [1], [0.2], [0]]), dtype)
    return a, random_sparse(rng, (40, cols), rng.choice([0, 4, 15], (40, 1)) / cols, dtype)


def spread(matrix, gap):
    return sp.csr_array(
        (matrix.data, gap * matrix.indices, matrix.indptr), (matrix.shape[0], gap * matrix.shape[1])
    )


@pytest.mark.parametrize("gap", [1, 30], ids=["dense tables", "hash tables"])
@pytest.mark.parametrize("masking", ["none", "mask", "complement"])
def test_an_ordered_semiring_is_a_left_fold(backend, masking, gap):
    a, b = factors()
    mask = None if masking == "none" else random_sparse(np.random.default_rng(1), (5, 90), 0.2)
    allowed = None if mask is None else pattern_of(mask).toarray() != (masking == "complement")
    mask = None if mask is None else spread(mask, gap)
    found = nk.spgemm(a, spread(b, gap), semiring=FOLD, mask=mask, complement=masking == "complement")
    assert_same_sparse(found, spread(reference(a, b, FOLD, np.int64, allowed), gap))


@pytest.mark.parametrize("name", ["GUESSED_TASKS", "GUESSED_ENTRIES"])
def test_a_guess_that_is_too_low(kernel_backend, monkeypatch, name):
    monkeypatch.setattr(config, "TASK_SHARE", 400 if name == "GUESSED_ENTRIES" else 8)
    monkeypatch.setattr(config, name, 1)
    a, b = sp.csr_array(np.arange(1, 4)[:, None]), sp.csr_array(np.arange(1, 41)[None])
    with nk.trace() as trace:
        assert_same_sparse(nk.spgemm(a, b), (a @ b).sorted_indices())
    assert sum(kernel in ("spgemm_tables", "spgemm_merge") for kernel in kernels_of(trace)) > 2


@pytest.mark.parametrize("complement", [False, True])
def test_short_rows_are_merged(kernel_backend, monkeypatch, complement):
    monkeypatch.setattr(config, "FEW_ROWS", 0)
    rng = np.random.default_rng(0)
    lengths = np.r_[0, config.WAYS, rng.integers(config.WAYS, size=33)][:, None]
    a = sp.csr_array((rng.random((35, 20)).argsort() < lengths) * rng.integers(1, 9, (35, 20)))
    b = random_sparse(rng, (20, 30), rng.choice([0, 0.1, 0.4], (20, 1)), np.int64)
    mask = random_sparse(rng, (35, 30), 0.3) if complement else None
    with nk.trace() as trace:
        found = nk.spgemm(a, b, semiring=FOLD, mask=mask, complement=complement)
    assert kernels_of(trace).count("spgemm_merge") == 2
    allowed = ~pattern_of(mask).toarray() if complement else None
    assert_same_sparse(found, reference(a, b, FOLD, np.int64, allowed))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ring", "dtype", "result"),
    [
        ("plus_times", nk.Semiring(operator.add, operator.mul, 0), np.complex128, None),
        ("plus_pair", nk.Semiring(operator.add, lambda x, y: 1, 0), np.complex64, np.int32),
        ("min_plus", nk.Semiring(min, operator.add, math.inf), np.int32, np.float32),
        ("or_and", nk.Semiring(operator.or_, lambda x, y: bool(x and y), False), np.float32, np.int8),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_built_in_semirings(backend, name, ring, dtype, result):
    a, b = factors(dtype)
    found = nk.spgemm(a, b.T, semiring=name, transpose_b=True, out_dtype=result)
    assert_same_sparse(found, reference(a, b, ring, result or dtype))


@pytest.mark.parametrize("share", [40, 2**30], ids=["several tasks", "overfull tables"])
def test_wide_rows_go_in_ranges(backend, monkeypatch, share):
    for name, value in {"TASK_SHARE": share, "MOST_BITS": 7, "TASK_BAND": 4, "MOST_TASKS": 4}.items():
        monkeypatch.setattr(config, name, value)
    monkeypatch.setattr(full_cpu, "_BAND", 9)
    a, b = factors(cols=300)
    expected, places = reference(a, b, FOLD, np.int64), np.r_[:200, 2**30 : 2**30 + 100]
    b, expected = (
        sp.csr_array((x.data, places[x.indices], x.indptr), (x.shape[0], 2**30 + 200)) for x in (b, expected)
    )
    assert np.diff(expected.indptr).max() > 128
    assert_same_sparse(nk.spgemm(a, b, semiring=FOLD), expected)


def test_sums_that_cancel_stay_stored_and_a_csr_gives_a_csr(backend):
    held = nk.Csr(sp.csr_array([[1.0, 1], [1, -1]])).to_device()
    assert (held @ held).to_scipy().data.tolist() == [2, 0, 0, 2]


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 2), (3, 0, 2), (3, 3, 0), (3, 3, 2)])
def test_nothing_to_multiply(backend, m, k, n):
    assert_same_sparse(nk.spgemm(sp.csr_array(np.ones((m, k))), sp.csr_array((k, n))), sp.csr_array((m, n)))


@pytest.mark.parametrize(("count", "power"), [(3000, 40), pytest.param(70_000, 0, marks=pytest.mark.slow)])
def test_large_matrices_match_scipy_with_the_same_bits_each_time(fast_backend, count, power):
    rng = np.random.default_rng(0)
    lengths = (2 + 0.5 * count * rng.random(count) ** power * (power > 0)).astype(int)
    rows = np.repeat(np.arange(count), lengths)
    a = sp.csr_array(
        (rng.random(len(rows), np.float32) + 1, (rows, rng.integers(0, count, len(rows)))), (count,) * 2
    )
    first, second = (nk.spgemm(a, a) for _ in range(2))
    expected = (a.astype(float) @ a.astype(float)).sorted_indices()
    assert_same_sparse(first, second)
    assert_same_sparse(pattern_of(first), pattern_of(expected))
    assert_within(first.data, expected.data, 2 * (lengths.max() ** 0.5 + 2) * 2**-24 * expected.data)


def test_a_result_that_cannot_fit_is_refused_at_once(fast_backend):
    ones = sp.csr_array(np.ones((1_000_000, 1)))
    with pytest.raises(MemoryError, match="at least 1,000,000,000,000 entries, in 12,000,000,000,000 bytes"):
        nk.spgemm(ones, ones.T)


def test_a_result_is_counted_before_it_is_allocated(backend, monkeypatch):
    a, b = factors()
    entries = reference(a, b, FOLD, np.int64).nnz
    monkeypatch.setattr(room.Room, "holds", lambda self, count: count < entries)
    monkeypatch.setattr(config, "FEW_ENTRIES", 0)  # a small result's size is guessed
    with nk.trace() as trace, pytest.raises(MemoryError, match=f"has {entries} entries"):
        nk.spgemm(a, b)
    assert (
        sum(name in ("spgemm_tables", "spgemm_count_cpu", "spgemm_fill_cpu") for name in kernels_of(trace))
        == 1
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"b": np.eye(3)}, TypeError, "b is a ndarray"),
        ({"b": sp.eye_array(4)}, ValueError, "3 rows"),
        ({"mask": sp.eye_array(3, 4), "complement": True}, ValueError, "mask has shape"),
        ({"complement": True}, ValueError, "mask is None"),
        ({"out_dtype": np.float16}, TypeError, "out_dtype is float16"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(backend, arguments, error, message):
    with nk.trace() as trace, pytest.raises(error, match=message):
        nk.spgemm(**dict.fromkeys("ab", sp.eye_array(3)) | arguments)
    assert not trace.launches


@pytest.mark.parametrize("semiring", ["plus_times", "plus_pair", "or_and", FOLD])
@pytest.mark.parametrize("out_dtype", [None, np.float32])
def test_a_csr_gives_what_scipys_matrix_gives(semiring, out_dtype):
    a, b = factors()
    with nk.using("cpu"):
        found = nk.spgemm(nk.Csr(a), nk.Csr(b), semiring=semiring, out_dtype=out_dtype)
        assert_same_sparse(found.to_scipy(), nk.spgemm(a, b, semiring=semiring, out_dtype=out_dtype))
