"""`numba_kernels.torch` on CSR matrices."""

import numpy as np
import pytest

import numba_kernels as nk
from numba_kernels.testing import random_sparse

torch = pytest.importorskip("torch")
from torch.autograd import gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numba_kernels.torch as nkt  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
MATRIX = random_sparse(np.random.default_rng(0), (5, 7), 0.4)


@pytest.fixture
def device(fast_backend):
    torch.manual_seed(0)
    return "cuda" if fast_backend == "cuda" else "cpu"


def leaf(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device).requires_grad_()


def sparse(values, starts=MATRIX.indptr, columns=MATRIX.indices, shape=MATRIX.shape):
    indices = (torch.tensor(array, device=values.device).long() for array in (starts, columns))
    return torch.sparse_csr_tensor(*indices, values.detach(), shape, check_invariants=False).requires_grad_()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float64, {}), (torch.complex128, {"alpha": 2j, "conj_a": True, "trans_b": "C"})],
)
@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_the_gradient_of_a_sparse_factor_stays_sparse(device, dtype, options, layout):
    a, b, grad = (
        sparse(leaf(device, MATRIX.nnz, dtype=dtype)),
        *(leaf(device, n, 3, dtype=dtype) for n in (7, 5)),
    )
    a = a if layout == "csr" else a.detach().to_sparse_coo().requires_grad_()
    dense = a.detach().to_dense().requires_grad_()
    out = nkt.spmm(a, b.mH if options else b, **options)
    expected = 2j * dense.conj() @ b if options else dense @ b
    (da, db), (ddense, wanted) = (
        torch.autograd.grad(x, (y, b), grad) for x, y in ((out, a), (expected, dense))
    )
    assert da.layout == a.layout and da._nnz() == MATRIX.nnz
    assert_close((out, da.to_dense(), db), (expected, ddense * (dense != 0), wanted))


@pytest.mark.parametrize("shape", [(7,), (7, 2)])
def test_a_constant_graph(device, shape):
    held, b = nk.Csr(MATRIX).to_device(), leaf(device, *shape)
    assert gradcheck(lambda b: nkt.spmm(MATRIX, b), b) and gradgradcheck(lambda b: nkt.spmm(held, b), b)


def test_unsorted_and_repeated_columns_keep_their_gradients(device):
    a, b = (
        sparse(torch.tensor([1.0, 2, 3], device=device), [0, 3], [2, 0, 2], (1, 3)),
        leaf(device, 3).float(),
    )
    nkt.spmm(a, b).sum().backward()
    assert_close(a.grad.values(), b[[2, 0, 2]])


@pytest.mark.parametrize("kind", ["tensor", "Csr"])
def test_a_graph_attention_layer(device, kind):
    pattern = sparse(leaf(device, MATRIX.nnz)).detach() if kind == "tensor" else nk.Csr(MATRIX).to_device()
    where = torch.zeros(5, 7, device=device)
    where[MATRIX.tocoo().coords] = 1
    inputs = x, y, v = leaf(device, 5, 4), leaf(device, 7, 4), leaf(device, 7, 2)
    out, expected = nkt.spmm(nkt.sddmm(pattern, x, y), v), (x @ y.T * where) @ v
    assert_close(*((each, torch.autograd.grad(each.square().sum(), inputs)) for each in (out, expected)))


@pytest.mark.parametrize("form", ["to_dense", "to_sparse_csr", "to_sparse_coo"])
def test_any_gradient_reaches_the_sampled_product(device, form):
    x, y, grad = leaf(device, 5, 4), leaf(device, 7, 4), torch.randn(5, 7, device=device).double().relu()
    where = torch.zeros(5, 7, device=device)
    where[MATRIX.tocoo().coords] = 1
    found = torch.autograd.grad(nkt.sddmm(MATRIX, x, y), (x, y), getattr(grad, form)())
    assert_close(found, torch.autograd.grad(x @ y.T * where, (x, y), grad))


def test_what_is_refused(device):
    a, b = sparse(leaf(device, MATRIX.nnz)), leaf(device, 7, 2)
    with pytest.raises(ValueError, match="requires a gradient"):
        nk.spmm(a, b.detach())
    with pytest.raises(ValueError, match="outside its shape"):
        nkt.spmm(sparse(leaf(device, 1), [0, 1], [7], (1, 7)), b)
    with pytest.raises(TypeError, match="a is a Tensor"):
        nkt.spmm(b, b)
