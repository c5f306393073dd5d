"""Under each of PyTorch's transforms a call gives PyTorch's own result or an error, and never zeros."""

import pytest

import numba_kernels as nk

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numba_kernels.torch as nkt  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


@pytest.fixture
def tensors(fast_backend):
    torch.manual_seed(0)
    return torch.rand(
        3, 4, 4, dtype=torch.float64, device="cuda" if fast_backend == "cuda" else "cpu"
    ).unbind()


def attention(q, k, v, bias=0, scale=0.5):
    return (scale * q @ k.T + bias).softmax(-1) @ v


def table(batch, head, i, j, values):
    return values[i, j]


def operations(w):
    """Each as a function of one tensor: ours, and PyTorch's."""
    blocks, linear = nk.BlockedEll.from_dense(w, 2), torch.nn.Linear(4, 4).to(w)
    distances = (torch.arange(4) - torch.arange(4)[:, None]).abs().to(w)
    return {
        "drop-in": (lambda x: nkt.scaled_dot_product_attention(w, w, x), lambda x: attention(w, w, x)),
        "bias": (lambda x: nkt.attention(w, w, w, bias=x), lambda x: attention(w, w, w, x)),
        "bias_args": (
            lambda x: nkt.attention(w, w, w, bias=table, bias_args=(x,)),
            lambda x: attention(w, w, w, x),
        ),
        "scale": (lambda x: nkt.attention(w, w, w, scale=x[0, 0]), lambda x: attention(w, w, w, 0, x[0, 0])),
        "a list of slopes": (
            lambda x: nkt.attention(w[None], w[None], w[None], alibi_slopes=[x[0, 0]])[0],
            lambda x: attention(w, w, w, -x[0, 0] * distances),
        ),
        "matmul": (lambda x: nkt.matmul(x, w), lambda x: x @ w),
        "spmm": (lambda x: nkt.spmm(blocks, x), lambda x: w @ x),
        "layer": (nkt.BlockSparseLinear.from_linear(linear, 2), linear),
        "plain matmul": (lambda x: nk.matmul(x, w), lambda x: x @ w),
        "from_dense": (lambda x: nkt.spmm(nk.BlockedEll.from_dense(x, 2), w), lambda x: x @ w),
    }


def or_zeros(derivative, like):
    return torch.zeros_like(like) if derivative is None else derivative


def dual(function, x, t):
    with forward_ad.dual_level():
        return or_zeros(forward_ad.unpack_dual(function(forward_ad.make_dual(x, t))).tangent, x)


def backward(function, x, t):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x) + 0 * x, x, t)[0]


def jvp(function, x, t):
    return torch.func.jvp(function, (x,), (t,))[1]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


DERIVATIVES = {
    "backward": backward,
    "jvp": jvp,
    "dual": dual,
    "a tangent in the backward pass": lambda f, x, t: dual(lambda dout: backward(f, x, dout), t, t),
    "jvp of vmap": lambda f, x, t: jvp(torch.vmap(f), x[None], t[None]),
    "jacfwd": lambda f, x, t: torch.func.jacfwd(f)(x),
    "grad": lambda f, x, t: torch.func.grad(lambda y: f(y).square().sum())(x),
    "hessian": lambda f, x, t: torch.func.hessian(lambda y: f(y).square().sum())(x),
    "linearize": lambda f, x, t: torch.func.linearize(f, x)[1](t),
    "jvp by two backward passes": lambda f, x, t: torch.autograd.functional.jvp(f, x, t)[1],
    "compiled jvp": lambda f, x, t: compiled(lambda y: jvp(f, y, t))(x),
}
TRACERS = {
    "jit.trace": lambda f, x, t: torch.jit.trace(f, x, check_trace=False)(t),
    "make_fx": lambda f, x, t: make_fx(f)(x)(t),
    "functionalize": lambda f, x, t: torch.func.functionalize(f)(t),
    "vmap": lambda f, x, t: torch.vmap(f)(t[None]),
}


@pytest.mark.parametrize("transform", DERIVATIVES)
def test_a_derivative_is_right_or_refused(tensors, transform):
    w, x, t = tensors
    for name, (ours, theirs) in operations(w).items():
        if transform == "compiled jvp" and name not in ("drop-in", "bias", "matmul", "spmm"):
            continue  # PyTorch cannot compile some of the references
        assert_close(ours(x), theirs(x))  # so that the call is prepared
        expected = DERIVATIVES[transform](theirs, x, t)
        try:
            found = DERIVATIVES[transform](ours, x, t)
        except (RuntimeError, ValueError):
            assert transform != "backward" or name not in ("drop-in", "bias", "matmul", "spmm", "layer")
        else:
            assert_close(found, expected, msg=name)


@pytest.mark.parametrize("transform", TRACERS)
def test_operators_can_be_traced_and_plain_calls_say_that_they_cannot(tensors, transform):
    w, x, t = tensors
    (ours, theirs), plain = operations(w)["matmul"], operations(w)["plain matmul"][0]
    assert_close(TRACERS[transform](ours, x, t), TRACERS[transform](theirs, x, t))
    plain(x)
    with pytest.raises(ValueError, match=r"being traced|inside a transform"):
        TRACERS[transform](plain, x, t)


def test_a_missing_rule_is_named_and_only_where_it_is_needed(tensors):
    w, x, t = tensors
    with pytest.raises(NotImplementedError, match=r"value has a tangent.*forward-mode"):
        jvp(operations(w)["drop-in"][0], x, t)
    assert_close(jvp(lambda y: y * nkt.matmul(w, w), x, t), t * (w @ w))
