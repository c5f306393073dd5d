"""The grouped product as a PyTorch operator."""

from functools import partial
from itertools import pairwise

import pytest
from support import capturing

torch = pytest.importorskip("torch")

import numba_kernels.torch as nkt  # noqa: E402


@pytest.fixture
def device(fast_backend):
    return "cuda" if fast_backend == "cuda" else "cpu"


@pytest.mark.parametrize("shapes", [((7, 3), (3, 3, 2)), ((3, 7), (7, 2))], ids=["rows", "k"])
@pytest.mark.parametrize(("dtype", "epilogue"), [(torch.float64, "gelu"), (torch.complex128, None)])
def test_gradients(device, shapes, dtype, epilogue):
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in (*shapes, (3, 2))
    ]
    offsets = torch.tensor([1, 3, 3, 6], device=device)
    assert torch.autograd.gradcheck(
        lambda a, b, bias: nkt.grouped_matmul(a, b, offsets, bias=bias, epilogue=epilogue), inputs
    )


def test_it_compiles_to_one_graph(device):
    torch.manual_seed(0)
    x, weights = (torch.randn(shape, device=device, requires_grad=True) for shape in ((9, 8), (2, 8, 16)))
    offsets = torch.tensor([0, 4, 9], dtype=torch.int32, device=device)
    found = torch.compile(nkt.grouped_matmul, fullgraph=True, backend="aot_eager")(x, weights, offsets)
    expected = torch.cat([x[i:j] @ weights[g] for g, (i, j) in enumerate(pairwise(offsets.tolist()))])
    gradients = partial(torch.autograd.grad, inputs=(x, weights), grad_outputs=torch.randn_like(found))
    torch.testing.assert_close((found, *gradients(found)), (expected, *gradients(expected)))


def test_a_scaled_product_refuses_gradients(device):
    a, b = (torch.ones(shape, dtype=torch.int8, device=device) for shape in ((2, 4), (1, 4, 3)))
    offsets, scale = torch.tensor([0, 2], device=device), torch.tensor(0.5, device=device)
    assert nkt.grouped_matmul(a, b, offsets, scale_a=scale).tolist() == [[2] * 3] * 2
    with pytest.raises(ValueError, match="scale_a requires a gradient"):
        nkt.grouped_matmul(a, b, offsets, scale_a=scale.requires_grad_())


@pytest.mark.gpu
def test_a_graph_reads_new_offsets():
    x, weights = (torch.randint(-2, 3, shape, device="cuda").half() for shape in ((300, 64), (2, 64, 64)))
    offsets = torch.tensor([0, 100, 300], device="cuda")
    nkt.grouped_matmul(x, weights, offsets)
    with capturing() as graph:
        out = nkt.grouped_matmul(x, weights, offsets)
    offsets[1] = 7
    graph.replay()
    assert torch.equal(out, torch.cat([x[:7] @ weights[0], x[7:] @ weights[1]]))
    offsets[1] = 301
    graph.replay()
    assert out.isnan().all()
