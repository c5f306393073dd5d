"""`scaled_dot_product_attention` beside PyTorch's."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn.attention import SDPBackend, bias, sdpa_kernel  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numba_kernels.torch as nkt  # noqa: E402

SAME = [(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 4)]
CASES = {  # the shapes of q, k, v and an additive mask; options
    "plain": (SAME, {}),
    "causal": (SAME, {"is_causal": True, "scale": -0.3}),
    "two axes": ([(5, 8), (7, 8), (7, 4), (5, 7)], {}),
    "three axes": ([(3, 5, 8), (3, 7, 8), (3, 7, 4), (3, 1, 7)], {}),
    "five axes": ([(2, 3, 2, 5, 8), (2, 1, 2, 7, 8), (3, 2, 7, 4), (3, 1, 5, 7)], {}),
    "one head of queries": ([(1, 1, 5, 8), *SAME[1:]], {}),
    "one head of keys": ([SAME[0], (7, 8), SAME[2]], {}),
    "groups": ([(2, 6, 5, 8), *SAME[1:], (6, 5, 7)], {"enable_gqa": True}),
    "other groups for v": ([(2, 6, 5, 8), SAME[1], (2, 3, 7, 4)], {"enable_gqa": True}),
    "wide": ([(1, 4, 5, 300), (1, 2, 7, 300), (1, 2, 7, 512), (5, 7)], {"enable_gqa": True}),
    "no keys": ([SAME[0], (2, 2, 0, 8), (2, 2, 0, 4)], {}),
    "no batch": ([(0, *shape[1:]) for shape in SAME], {}),
}


@pytest.fixture
def device(fast_backend):
    torch.manual_seed(0)
    return "cuda" if fast_backend == "cuda" else "cpu"


def compare(shapes, device, *more, **options):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    ours = nkt.scaled_dot_product_attention(*inputs, *more, **options)
    with sdpa_kernel(SDPBackend.MATH):
        theirs = torch.nn.functional.scaled_dot_product_attention(*inputs, *more, **options)
    dout = torch.randn_like(theirs)
    found, expected = (
        (out, *torch.autograd.grad(out, inputs, dout, materialize_grads=True)) for out in (ours, theirs)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_pytorchs(device, name):
    compare(CASES[name][0], device, **CASES[name][1])


def test_masks_that_hide_a_whole_row(device):
    keeps = torch.rand(2, 1, 5, 7, device=device) < 0.6
    keeps[:, :, 2] = False
    compare(SAME, device, keeps)
    compare(SAME, device, keeps.double().log())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_by_the_lowest_float(device, dtype):
    """As many models mask. A query that is itself padding gets the mean of v, and must spread no NaN."""
    x = torch.randint(-2, 3, (1, 2, 4, 8), device=device).to(dtype).requires_grad_()
    mask = torch.full((4, 4), torch.finfo(dtype).min, dtype=dtype, device=device).fill_diagonal_(0)
    mask[0, 0] = mask[0, 1]
    out = nkt.scaled_dot_product_attention(x, x, x, mask)
    assert torch.equal(out, torch.cat([x.mean(2, keepdim=True), x[:, :, 1:]], 2))
    out[:, :, 1:].sum().backward()
    assert_close(x.grad, torch.tensor([[0], [1], [1], [1]]).to(x).expand_as(x))


@pytest.mark.parametrize(("make", "diagonal"), [(bias.causal_upper_left, 0), (bias.causal_lower_right, 2)])
def test_causal_bias_objects(device, make, diagonal):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device) for shape in SAME]
    keeps = torch.ones(5, 7, dtype=torch.bool, device=device).tril(diagonal)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, keeps)
    assert_close(nkt.scaled_dot_product_attention(*inputs, make(5, 7)), expected)


def test_dropout_follows_the_generator(device):
    zeros, eye = (x.double().to(device) for x in (torch.zeros(64, 8), torch.eye(64)))
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(nkt.scaled_dot_product_attention(zeros, zeros, eye, dropout_p=0.5))
    assert torch.equal(results[0], results[1]) and results[0].unique().tolist() == [0, 1 / 32]
    assert 0.45 < (results[0] == results[2]).double().mean() < 0.55


def test_heads_that_differ_need_enable_gqa():
    q, k = torch.ones(4, 2, 8), torch.ones(2, 2, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        nkt.scaled_dot_product_attention(q, k, k)
