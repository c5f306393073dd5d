"""A `BlockedEll` where a SciPy matrix is expected."""

import warnings

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse import linalg

import numba_kernels as nk
from numba_kernels.testing import assert_product, random_array, random_blocked


def stiffness(nodes=20, size=3):
    """Symmetric and positive definite, with full blocks and an uneven diagonal."""
    chain = sp.diags_array([-1.0, 4.0, -1.0], offsets=[-1, 0, 1], shape=(nodes, nodes))
    return sp.csr_array(sp.kron(chain, np.eye(size) + 1) + sp.diags_array(np.arange(nodes * size) / 10))


@pytest.fixture(params=["host", "device"])
def blocked(request, fast_backend):
    def convert(matrix, size="auto"):
        a = nk.BlockedEll.from_scipy(matrix, size)
        return a.to_device() if request.param == "device" else a

    return convert


def test_linear_systems(blocked):
    matrix = sp.diags_array([-1.0, 4.0, -2.0], offsets=[-1, 0, 1], shape=(30, 30))
    a, b = blocked(matrix, 4), np.ones(30)
    for x in (
        linalg.bicg(a, b, rtol=1e-10),
        linalg.gmres(a, b, rtol=1e-10),
        linalg.lsqr(a, b, 0, 1e-12, 1e-12),
    ):
        np.testing.assert_allclose(matrix @ x[0], 1, rtol=1e-8)


def test_cg_with_a_jacobi_preconditioner(fast_backend):
    a = nk.BlockedEll.from_scipy(matrix := stiffness())
    x, info = linalg.cg(a, np.ones(60), M=sp.diags_array(1 / a.diagonal()), rtol=1e-12)
    assert info == 0
    np.testing.assert_allclose(matrix @ x, 1, rtol=1e-10)


def test_eigenvalues(blocked):
    a, start = blocked(matrix := stiffness()), np.random.default_rng(0).standard_normal((60, 3))
    expected = np.linalg.eigvalsh(matrix.toarray())[-3:]
    np.testing.assert_allclose(
        np.sort(linalg.lobpcg(a, start, tol=1e-6, maxiter=200)[0]), expected, rtol=1e-9
    )
    np.testing.assert_allclose(np.sort(linalg.eigsh(a, 3)[0]), expected, rtol=1e-9)


@pytest.mark.parametrize("factor", [-0.1, 0.1j])
def test_the_exponential(blocked, factor):
    matrix, b = sp.triu(stiffness(), -1), np.ones((60, 2))
    found = linalg.expm_multiply(factor * blocked(matrix, 3), b, traceA=factor * matrix.trace())
    np.testing.assert_allclose(found, scipy.linalg.expm(factor * matrix.toarray()) @ b, rtol=1e-11)


@pytest.mark.gpu
def test_cupys_solvers():
    cupy, theirs = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.sparse.linalg")
    a = nk.BlockedEll.from_scipy(matrix := stiffness()).to_device()
    diagonal = cupy.asarray(a.diagonal())
    jacobi = theirs.LinearOperator(a.shape, lambda x: x / diagonal, dtype=a.dtype)
    for solve in theirs.cg, theirs.gmres:
        x, info = solve(a, cupy.ones(60), M=jacobi)
        assert info == 0 and np.linalg.norm(matrix @ x.get() - 1) <= 2e-5 * 60**0.5
    np.testing.assert_allclose((cupy.ones((2, 60)) @ a).get(), np.ones((2, 60)) @ matrix, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["float16", "complex128"])
def test_products_from_both_sides(backend, dtype):
    rng = np.random.default_rng(0)
    a, by_slot = random_blocked(rng, (7, 11), 3, 3, dtype)
    wide, tall = by_slot.reshape(7, 33), by_slot.reshape(21, 11)
    b, x = random_array(rng, (11, 4), dtype), random_array(rng, (4, 7), dtype)
    assert_product(a.matmat(b), wide, np.tile(b, (3, 1)))
    assert_product(a.rmatmat(x.T), tall.conj().T, x.T.repeat(3, 0))
    assert_product(x @ a, x.repeat(3, 1), tall)
    assert_product(x[0] @ a, x[0].repeat(3), tall)
    with pytest.raises(ValueError, match=r"x has shape \(11, 4\).*last axis of 7"):
        b @ a


@pytest.mark.parametrize("size", [1, 3, 9])
def test_plain_numpy_operands_on_the_cpu(size):
    rng = np.random.default_rng(size)
    a, by_slot = random_blocked(rng, (20, 31), size, 3, "float64")
    b, x = rng.standard_normal((31, 2)), rng.standard_normal(20)
    with nk.using("cpu"):
        for given in b, b[:, 0], b[:, 0].copy(), b[:, :1].copy(), b[:, 0].astype(">f8"):
            assert_product(a @ given, by_slot.reshape(20, -1), np.concatenate([given] * 3))
        assert_product(a.rmatvec(x), by_slot.reshape(60, 31).T, x.repeat(3))
        with pytest.raises(ValueError, match="31 rows"):
            a @ x


@pytest.mark.parametrize("dtype", ["float16", "complex128", "int64"])
def test_diagonals_add_repeats_and_skip_padding(backend, dtype):
    values = np.arange(81).reshape(9, 9).astype(dtype)
    a = nk.BlockedEll(values, [[2, 1, 1], [0, 2, 3], [3, 1, 0]], (7, 8), 3, index_base=1)
    dense = a.to_scipy().toarray()
    for k in 0, 1, -1, 4, -6, 7, 8, -(2**40):
        found = a.diagonal(k)
        assert found.dtype == dtype
        np.testing.assert_array_equal(found, np.diagonal(dense, max(k, -7)))
    assert a.nnz == 3 * 9 + (9 + 6) + (2 + 3)


@pytest.mark.parametrize(
    ("dtype", "factor", "result"),
    [
        ("float16", 2, "float16"),
        ("float32", np.float64(0.5), "float32"),
        ("float32", 2j, "complex64"),
        ("float64", 2j, "complex128"),
        ("int8", 100, "int32"),
        ("int64", 0.5, "float64"),
    ],
)
def test_scalar_multiples(backend, dtype, factor, result):
    dense = np.triu(np.arange(15.0).reshape(3, 5))
    a = nk.BlockedEll.from_dense(dense.astype(dtype), 2)
    for multiple in factor * a, a * factor:
        assert multiple.dtype == result and multiple.columns is a.columns
        np.testing.assert_array_equal(multiple.to_scipy().toarray(), factor * dense)
    np.testing.assert_array_equal((-a / 4).to_scipy().toarray(), -dense / 4)
    np.testing.assert_array_equal(a.to_scipy().toarray(), dense)


def test_sums_and_products_of_two_are_operators(backend):
    dense, x = np.triu(np.arange(16.0).reshape(4, 4)), np.arange(4.0)
    a = nk.BlockedEll.from_dense(dense, 2)
    np.testing.assert_array_equal((a @ a - 2 * a.H) @ x, (dense @ dense - 2 * dense.T) @ x)
    for wrong in (
        lambda: a * x,
        lambda: x * a,
        lambda: a / x,
        lambda: nk.matmul(a, dense),
        lambda: nk.spmm(a, a),
    ):
        with pytest.raises(TypeError):
            wrong()


@pytest.mark.parametrize(("size", "rows"), [(1, 3000), (3, 50), (5, 4000), (16, 40), (64, 30)])
def test_auto_finds_the_blocks(size, rows):
    pattern = sp.random_array((rows, rows), density=4 / rows, rng=0)
    matrix = sp.csr_array(sp.kron(pattern, np.ones((size, size))))
    a = nk.BlockedEll.from_scipy(matrix)
    assert (a.block_size, a.nnz) == (size, matrix.nnz)
    assert not (a.to_scipy() != matrix).nnz


def test_auto_on_odd_input():
    assert nk.BlockedEll.from_scipy(sp.csr_array((0, 5))).shape == (0, 5)
    assert nk.BlockedEll.from_scipy(sp.csr_array((9, 5)), "auto").nnz == 0
    with pytest.raises(ValueError, match="an integer or 'auto'"):
        nk.BlockedEll.from_scipy(sp.eye_array(2), "best")


def test_auto_finds_the_nodes_of_a_real_mesh(data):
    matrix = scipy.io.mmread(data / "matrices" / "bcsstk16.mtx.gz", spmatrix=False)
    assert nk.BlockedEll.from_scipy(matrix).block_size == 3


@pytest.mark.parametrize("form", ["csr", "bsr"])
def test_much_padding_warns_with_the_sizes(form):
    def one_row(rows):
        return sp.coo_array((np.ones(2000), (np.zeros(2000, int), np.arange(2000))), (rows, 2000)).tobsr(
            (1, 1)
        )

    with pytest.warns(
        RuntimeWarning, match="2,000 entries become 22,000.*16,000 bytes become 0.2 MB"
    ) as caught:
        nk.BlockedEll.from_scipy(one_row(11).asformat(form), 1)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        nk.BlockedEll.from_scipy(one_row(10).asformat(form), 1)
