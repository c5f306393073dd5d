"""Under each of PyTorch's transforms a call gives PyTorch's own result or an error, and never zeros."""

import pytest

import numba_kernels as nk

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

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
    graph = nk.Csr(w.to_sparse_csr())
    offsets = torch.tensor([0, 1, 4], device=w.device)
    distances = (torch.arange(4) - torch.arange(4)[:, None]).abs().to(w)
    matrices = []  # a trace, as `linearize` makes one, does not keep them alive

    def full(values):
        matrices.append(nk.BlockedEll(values, [[0, 1], [0, 1]], (4, 4), 2))
        return matrices[-1]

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
        "matmul's bias": (lambda x: nkt.matmul(w, x, alpha=2, bias=x[0]), lambda x: 2 * w @ x + x[0]),
        "an epilogue": (
            lambda x: nkt.matmul(x, x, bias=x[1], epilogue="silu"),
            lambda x: (x @ x + x[1]) * (x @ x + x[1]).sigmoid(),
        ),
        "slopes": (
            lambda x: nkt.attention(w, w, w, alibi_slopes=x[0, :1]),
            lambda x: attention(w, w, w, -x[0, 0] * distances),
        ),
        "grouped": (
            lambda x: nkt.grouped_matmul(x, torch.stack([w, x]), offsets, bias=x[:2]),
            lambda x: torch.cat([x[:1] @ w + x[0], x[1:] @ x + x[1]]),
        ),
        "spmm's values": (
            lambda x: nkt.spmm(full(x), x),
            lambda x: x @ x,
        ),
        "csr": (lambda x: nkt.spmm(graph, x), lambda x: w @ x),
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
    "jacrev": lambda f, x, t: torch.func.jacrev(f)(x),
    "vmap of grad": lambda f, x, t: torch.vmap(torch.func.grad(lambda y: f(y).square().sum()))(
        torch.stack([x, t])
    ),
    "grad of vmap": lambda f, x, t: torch.func.grad(lambda y: torch.vmap(f)(y).square().sum())(
        torch.stack([x, t])
    ),
    "backward of vmap": lambda f, x, t: backward(torch.vmap(f), x[None], t[None]),
    "compiled grad": lambda f, x, t: compiled(torch.func.grad(lambda y: f(y).square().sum()))(x),
    "hessian": lambda f, x, t: torch.func.hessian(lambda y: f(y).square().sum())(x),
    "linearize": lambda f, x, t: torch.func.linearize(f, x)[1](t),
    "jvp by two backward passes": lambda f, x, t: torch.autograd.functional.jvp(f, x, t)[1],
    "compiled jvp": lambda f, x, t: compiled(lambda y: jvp(f, y, t))(x),
}
PRODUCTS = "matmul", "matmul's bias", "spmm", "spmm's values", "layer", "grouped"  # these have every rule
REVERSE = "backward", "grad", "jacrev", "vmap of grad", "grad of vmap", "backward of vmap", "compiled grad"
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
        if "compiled" in transform and name not in ("drop-in", "bias", "matmul", "spmm"):
            continue  # PyTorch cannot compile some of the references
        assert_close(ours(x), theirs(x))  # so that the call is prepared
        expected = DERIVATIVES[transform](theirs, x, t)
        try:
            found = DERIVATIVES[transform](ours, x, t)
        except (RuntimeError, ValueError):
            assert name not in PRODUCTS, name
            assert name not in ("drop-in", "bias") or transform not in REVERSE, name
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


def test_an_epilogue_has_a_first_derivative_in_forward_mode(tensors):
    w, x, t = tensors
    ours, theirs = operations(w)["an epilogue"]
    assert_close(jvp(ours, x, t), jvp(theirs, x, t))


def drawn(like, *shapes):
    return [torch.randn(shape, dtype=like.dtype, device=like.device) for shape in shapes]


def check_vmap(function, inputs, is_mapped):
    """Results and gradients must be those of a loop. The mapped inputs have their members last."""
    axes = tuple(-1 if each else None for each in is_mapped)
    inputs = [
        torch.stack([x, 2 * x, x.cos()], -1) if each else x for x, each in zip(inputs, is_mapped, strict=True)
    ]

    def both(*member):
        out, pullback = torch.func.vjp(function, *member)
        return out, *pullback(out.sin())

    members = [
        [x[..., n] if each else x for x, each in zip(inputs, is_mapped, strict=True)] for n in range(3)
    ]
    expected = [torch.stack(each) for each in zip(*(both(*member) for member in members), strict=True)]
    assert_close(list(torch.vmap(both, axes)(*inputs)), expected)
    none = [x[..., :0] if each else x for x, each in zip(inputs, is_mapped, strict=True)]
    assert torch.vmap(function, axes)(*none).shape == (0, *expected[0].shape[1:])


@pytest.mark.parametrize("is_mapped", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)])
@pytest.mark.parametrize(
    "shapes",
    [((2, 4), (5, 4, 3), (3,)), ((4,), (5, 4, 3), (5, 1)), ((5, 2, 4), (4,), (2,)), ((4,), (4,), ())],
)
def test_vmap_of_matmul(tensors, shapes, is_mapped):
    check_vmap(lambda a, b, bias: nkt.matmul(a, b, bias=bias), drawn(tensors[0], *shapes), is_mapped)


def by_sequence(batch, head, i, j):
    return j <= i + batch


@pytest.mark.parametrize("is_mapped", [(1, 1, 1), (1, 0, 0), (0, 0, 1)])
@pytest.mark.parametrize("leading", [(), (2,), (2, 2)])
@pytest.mark.parametrize("option", ["causal", "mask", "function", "kv_lengths", "dropout", "alibi_slopes"])
def test_vmap_of_attention(tensors, option, leading, is_mapped):
    device, batch = tensors[0].device, leading[0] if len(leading) == 2 else 1
    options = {
        "causal": {"causal": True},
        "mask": {"mask": torch.rand(*leading, 3, 5, device=device) < 0.7},
        "function": {"mask": by_sequence},
        "kv_lengths": {"kv_lengths": torch.tensor([4, 2][:batch], device=device)},
        "dropout": {"dropout": 0.3, "seed": 1},
        "alibi_slopes": {"alibi_slopes": torch.rand(batch, 2 if leading else 1, device=device)},
    }[option]
    inputs = drawn(tensors[0], (*leading, 3, 4), (*leading, 5, 4), (*leading, 5, 4))
    check_vmap(lambda q, k, v: nkt.attention(q, k, v, **options), inputs, is_mapped)


@pytest.mark.parametrize("is_mapped", [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_vmap_gives_each_member_its_own_dbias_and_dsinks(tensors, is_mapped):
    inputs = drawn(tensors[0], (2, 2, 3, 4), (2, 1, 3, 3), (2,))
    check_vmap(lambda q, bias, sinks: nkt.attention(q, q, q, bias=bias, sinks=sinks), inputs, is_mapped)


def test_vmap_makes_one_call_where_it_can():
    x = torch.randn(3, 2, 4, 8)
    blocks = nk.BlockedEll.from_dense(x[0, 0].T @ x[0, 0], 2)
    functions = (
        lambda y: nkt.attention(y, y, y),
        lambda y: nkt.matmul(y, y.mT),
        lambda y: nkt.spmm(blocks, y[0].T),
    )
    for function in functions:
        with nk.using("sim"), nk.trace() as trace:
            torch.vmap(function)(x)
        names = [launch.kernel for launch in trace.launches if "copy" not in launch.kernel]
        assert names and len(names) == len(set(names))


def test_dropout_follows_the_randomness_of_vmap(tensors):
    x = tensors[0].expand(2, 4, 4)
    same, different = (
        torch.vmap(lambda y: nkt.attention(y, y, y, dropout=0.5), randomness=each)(x)
        for each in ("same", "different")
    )
    assert same[0].equal(same[1]) and not different[0].equal(different[1])


def flops_of(function, *inputs):
    with FlopCounterMode(display=False) as forward:
        out = function(*(x.requires_grad_() for x in inputs))
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


def test_flops_are_counted_as_pytorch_counts_its_own(tensors):
    a, b, q, k, v, tokens = drawn(
        tensors[0], (5, 2, 4), (4, 3), (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6), (7, 2, 8)
    )
    assert flops_of(nkt.matmul, a, b) == flops_of(torch.matmul, a, b) == (240, 480)
    scores = 2 * 4 * 3 * 5
    assert flops_of(nkt.attention, q, k, v) == (2 * scores * (8 + 6), 2 * scores * (3 * 8 + 2 * 6))
    offsets, scores = torch.tensor([0, 3, 7], device=a.device), 2 * (3 * 3 + 4 * 4)
    assert flops_of(lambda x: nkt.attention_varlen(x, x, x, offsets, offsets), tokens) == (
        32 * scores,
        80 * scores,
    )
    rows, experts = drawn(a, (7, 8), (2, 8, 5))
    assert flops_of(lambda x, y: nkt.grouped_matmul(x, y, offsets), rows, experts) == (560, 1120)
    layer = nkt.BlockSparseLinear(8, 4, 2, 0.5, bias=False).to(a)
    assert flops_of(layer, rows) == (2 * 7 * 16, 4 * 7 * 16)
