"""`numba_kernels.torch`: the operators. Small integers make the 16-bit cases exact."""

import copy
import gc
import io
from functools import partial

import numpy as np
import pytest
from support import capturing, needs_hopper

import numba_kernels as nk

torch = pytest.importorskip("torch")
from torch.autograd import gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import numba_kernels.torch as nkt  # noqa: E402

COLUMNS = np.array([[2, -1, 0], [-1, 1, 1]])  # with padding and a repeat


@pytest.fixture
def device(fast_backend):
    torch.manual_seed(0)
    torch.compiler.reset()
    return "cuda" if fast_backend == "cuda" else "cpu"


@pytest.fixture
def leaf(device):
    return lambda *shape, dtype=torch.float64: torch.randn(shape, dtype=dtype, device=device).requires_grad_()


def blocked(values):
    return nk.BlockedEll(values, COLUMNS, (5, 8), 3)


def dense_of(a):
    size, (rows, cols) = a.block_size, a.shape
    dense = a.values.new_zeros(len(a.columns) * size, cols + size)
    for (row, slot), col in np.ndenumerate(a.columns):
        if col >= 0:
            band = slice(row * size, (row + 1) * size)
            dense[band, col * size : (col + 1) * size] += a.values[band, slot * size : (slot + 1) * size]
    return dense[:rows, :cols]


def with_gradients(function, *inputs):
    out = function(*inputs)
    weights = torch.arange(out.numel(), device=out.device).reshape(out.shape) % 3 - 1
    return out, *torch.autograd.grad(out, inputs, weights.to(out.dtype))


def same_document(batch, head, i, j, ids, shift):
    return ids[i] == ids[j] + shift


def earlier_document(batch, head, i, j, ids, shift):
    return ids[i] >= ids[j] + shift


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 2)),
        ((2, 3, 4), (4, 2)),
        ((1, 3, 4), (2, 1, 4, 2)),
        ((4,), (2, 4, 2)),
        ((3, 4), (4,)),
        ((4,), (4,)),
    ],
    ids=str,
)
def test_matmul_gradients(leaf, shapes):
    inputs = [leaf(*shape) for shape in shapes]
    assert_close(with_gradients(nkt.matmul, *inputs), with_gradients(torch.matmul, *inputs))
    assert gradcheck(nkt.matmul, inputs) and gradgradcheck(nkt.matmul, inputs)


@pytest.mark.parametrize("epilogue", ["relu", "gelu", "silu"])
def test_matmul_gradients_through_an_epilogue(leaf, epilogue):
    def fused(a, b, bias):
        return nkt.matmul(a, b, alpha=-0.5, bias=bias, epilogue=epilogue)

    a, b, bias = inputs = leaf(2, 3, 4), leaf(4, 2), leaf(2)
    assert_close(fused(*inputs), getattr(torch.nn.functional, epilogue)(bias - 0.5 * a @ b))
    assert gradcheck(fused, inputs)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradgradcheck(fused, inputs)


def test_complex_gradients(leaf):
    z = partial(leaf, dtype=torch.complex128)
    assert gradcheck(partial(nkt.matmul, alpha=1 + 2j), (leaf(3, 4), z(4, 2)))
    options = {"alpha": 2j, "conj_a": True, "trans_b": "C"}
    values, b = inputs = z(6, 9), z(2, 8)
    assert_close(nkt.spmm(blocked(values), b, **options), 2j * dense_of(blocked(values)).conj() @ b.mH)
    assert gradcheck(lambda values, b: nkt.spmm(blocked(values), b, **options), inputs, fast_mode=True)


@pytest.mark.parametrize("shape", [(8, 2), (8,)], ids=str)
def test_spmm_gradients(leaf, shape):
    def product(values, b):
        return nkt.spmm(blocked(values), b, alpha=3)

    inputs = leaf(6, 9), leaf(*shape)
    expected = with_gradients(lambda values, b: 3 * dense_of(blocked(values)) @ b, *inputs)
    assert_close(with_gradients(product, *inputs), expected)
    assert gradcheck(product, inputs) and gradgradcheck(product, inputs, fast_mode=True)


def test_spmm_gradient_where_the_transpose_would_not_fit(leaf, monkeypatch):
    a, b = nk.BlockedEll(leaf(18, 27), COLUMNS, (17, 26), 9), leaf(26, 17)  # which would gain from a copy
    expected = with_gradients(partial(nkt.spmm, a), b)
    monkeypatch.setattr("numba_kernels._spmm.conversions.memory_of", lambda device: 1)
    with pytest.raises(MemoryError), torch.no_grad():
        _ = a.T
    assert_close(with_gradients(partial(nkt.spmm, a), b), expected)


def test_attention_gradients(leaf, device):
    options = {"causal": True, "window": (3, None), "softcap": 5.0, "dropout": 0.25, "seed": 7}
    options |= {"kv_lengths": [5, 4], "alibi_slopes": np.array([0.5, 0.25]), "return_lse": True}
    q, k, v, bias = inputs = leaf(2, 2, 3, 4), leaf(2, 1, 5, 4), leaf(2, 1, 5, 2), leaf(2, 1, 5)
    results = nkt.attention(q, k, v, bias=bias, **options)
    with torch.no_grad():
        assert_close(results, nk.attention(q, k, v, bias=bias, **options), rtol=0, atol=0)
    assert gradcheck(
        lambda q, k, v, bias: nkt.attention(q, k, v, bias=bias, **options), inputs, nondet_tol=1e-12
    )


@pytest.mark.parametrize("planned", [False, True])
def test_a_mask_function_outlives_its_name(leaf, device, planned):
    inputs, ids = [leaf(6, 4) for _ in "qkv"], torch.tensor([0, 0, 1, 1, 1, 2], device=device)

    def attend(*inputs):
        function = lambda b, h, i, j, ids, shift: ids[i] == ids[j] + shift  # noqa: E731
        mask = (
            {"mask": nk.plan_mask(function, (6, 6), (ids, 0))}
            if planned
            else {"mask": function, "mask_args": (ids, 0)}
        )
        out = nkt.attention(*inputs, **mask)
        del function, mask
        gc.collect()
        return out

    plain = partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=ids[:, None] == ids)
    assert_close(with_gradients(attend, *inputs), with_gradients(plain, *inputs))


class Calls(TorchDispatchMode):
    """The arguments with which each of our operators was last called."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "numba_kernels":
            self.found[operator] = args
        return operator(*args, **kwargs or {})


def everything(layer, a, x, bias):
    y = layer(nkt.matmul(x, x, bias=bias[0], epilogue="relu"))
    y = nkt.scaled_dot_product_attention(y, y, x, attn_mask=bias, is_causal=True)
    return nkt.spmm(a, y)


def test_opcheck(leaf, device):
    layer = nkt.BlockSparseLinear(8, 4, 2, 0.5, device=device, dtype=torch.float64)
    with Calls() as calls:
        everything(layer, blocked(leaf(6, 9)), leaf(8, 8), leaf(8, 8)).sum().backward()
    assert len(calls.found) == 6
    for operator, args in calls.found.items():
        differentiable = "backward" not in operator.name()
        args = [
            arg.detach().requires_grad_(differentiable and arg.is_floating_point())
            if torch.is_tensor(arg)
            else arg
            for arg in args
        ]
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_compiled_whole(leaf, device):
    layer = nkt.BlockSparseLinear(8, 4, 2, 0.5, device=device, dtype=torch.float64)
    compiled = torch.compile(everything, fullgraph=True)
    for columns in (COLUMNS, COLUMNS[::-1]):  # another pattern must not get the first one's code
        inputs = leaf(6, 9), leaf(8, 8), leaf(8, 8)
        a = nk.BlockedEll(inputs[0], columns, (5, 8), 3)
        found, expected = (
            with_gradients(lambda _, x, bias, *__, f=f, a=a: f(layer, a, x, bias), *inputs, layer.values)
            for f in (compiled, everything)
        )
        assert_close(found, expected)


def test_compiled_with_changing_lengths_and_masks(leaf, device):
    def attend(x, mask, ids):
        return nkt.scaled_dot_product_attention(x, x, nkt.attention(x, x, x, mask=mask, mask_args=(ids, 0)))

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, mask in ((6, same_document), (9, same_document), (9, earlier_document)):
        x, ids = leaf(length, 4), torch.arange(length, device=device) // 3
        found, expected = (with_gradients(partial(f, mask=mask, ids=ids), x) for f in (compiled, attend))
        assert_close(found, expected)


def test_autocast(device):
    x = torch.randint(-1, 2, (16, 16), device=device).float().requires_grad_()
    layer, a = nkt.BlockSparseLinear(16, 16, 16, device=device), nk.BlockedEll(x, [[0]], (16, 16), 16)
    with torch.autocast(device, torch.bfloat16):
        results = nkt.matmul(x, x), nkt.spmm(a, x), nkt.scaled_dot_product_attention(x, x, x), layer(x)
        assert nkt.matmul(x.double(), x.double()).dtype == torch.float64
    assert {result.dtype for result in results} == {torch.bfloat16}
    expected = torch.autograd.grad((x @ x).sum(), x)
    for result in results[:2]:
        assert_close(torch.autograd.grad(result.sum(), x), expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    layer = nkt.BlockSparseLinear(8, 4, 2, 0.5, device="cuda", dtype=torch.float64)
    values, x, bias = (
        torch.randn(shape, device="cuda").double().requires_grad_() for shape in [(6, 9), (8, 8), (8, 8)]
    )
    a, side = blocked(values), torch.cuda.Stream()

    def step():
        dropped = nkt.scaled_dot_product_attention(*[x.detach()] * 3, dropout_p=0.5)
        found = with_gradients(lambda *_: everything(layer, a, x, bias), values, x, bias, layer.values)
        return dropped, *(tensor.detach() for tensor in found)

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with capturing(side) as graph:
        dropped, *results = step()
    x.detach().normal_()
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert not torch.equal(dropped, first)
    assert_close(results, step()[1:])


@pytest.mark.parametrize(
    ("dtype", "bias"), [(torch.float64, True), (torch.complex128, True), (torch.float64, False)]
)
def test_a_layers_gradients(leaf, device, dtype, bias):
    layer, x = nkt.BlockSparseLinear(7, 5, 2, 0.5, bias, device, dtype), leaf(2, 3, 7, dtype=dtype)
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def apply(x, *given):
        return torch.func.functional_call(layer, dict(zip(names, given, strict=True)), x)

    expected = x @ dense_of(layer.to_blocked_ell()).T + (layer.bias if bias else 0)
    with torch.no_grad():
        assert_close((layer(x), layer(x[0]), layer(x[0, 0])), (expected, expected[0], expected[0, 0]))
    assert gradcheck(apply, (x, *parameters), fast_mode=True)
    assert gradgradcheck(apply, (x, *parameters), fast_mode=True)


def test_a_training_step_is_three_kernels(kernel_backend):
    torch.manual_seed(0)
    place = {"device": "cuda" if kernel_backend == "cuda" else "cpu", "dtype": torch.bfloat16}
    layer = nkt.BlockSparseLinear(64, 32, 16, 0.5, **place)
    x, dy = (torch.randint(-1, 2, (24, width), **place) for width in (64, 32))
    for parameter in layer.parameters():
        parameter.data.random_(-2, 3)
    leaves = x.requires_grad_(), layer.values, layer.bias
    with nk.using(arch="sm_80"), nk.trace() as trace:
        found = (y := layer(x)), *torch.autograd.grad(y, leaves, dy)
    y = x @ dense_of(layer.to_blocked_ell()).T + layer.bias
    assert_close(found, (y, *torch.autograd.grad(y, leaves, dy)), rtol=0, atol=0)
    if kernel_backend == "sim":  # on a GPU, the backward pass has a thread of its own, which is not traced
        assert [one.kernel for one in trace.launches] == ["spmm_mma", "spmm_mma", "sddmm_tiles"]


@needs_hopper
@pytest.mark.parametrize(
    ("size", "features", "tokens", "dtype"),
    [(16, (528, 40), 72, torch.bfloat16), (128, (128, 256), 16, torch.float16)],
)
def test_hopper_sums_dbias_beside_dvalues(kernel_backend, monkeypatch, size, features, tokens, dtype):
    """With two strips, an empty block row and a ragged edge."""
    for name in "are_plain", "needs_only_values":  # which hold only on a GPU
        monkeypatch.setattr(f"numba_kernels._torch.linear.{name}", lambda *tensors: True)
    torch.manual_seed(0)
    place = {"device": "cuda" if kernel_backend == "cuda" else "cpu", "dtype": dtype}
    layer = nkt.BlockSparseLinear(*features, size, 1, **place)
    layer.columns[1] = -1
    layer.values.data.zero_()
    x, dy = (torch.randint(-1, 2, (tokens, width), **place) for width in features)
    with nk.using("cpu"):
        y, expected = layer(x), (nk.sddmm(layer.to_blocked_ell(), dy.T, x.T).values, dy.sum(0))
    with nk.using(arch="sm_90"), monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "sum", None)
        for _ in range(2):  # the second call is prepared
            found = torch.autograd.grad(y, (layer.values, layer.bias), dy, retain_graph=True)
            assert_close(found, expected, rtol=0, atol=0)


def test_a_layer_trains(device):
    teacher = nkt.BlockSparseLinear(24, 10, 4, 0.5, device=device, dtype=torch.float64)
    student = copy.deepcopy(teacher)
    student.reset_parameters()
    x = torch.randn(4, 32, 24, device=device, dtype=torch.float64)
    wanted = teacher(x).detach()
    assert_close(wanted, x @ dense_of(teacher.to_blocked_ell()).T + teacher.bias)
    optimiser, losses = torch.optim.SGD(student.parameters(), 2), []
    for _ in range(60):
        optimiser.zero_grad()
        (loss := (student(x) - wanted).square().mean()).backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 1e-6 * losses[0]


@pytest.mark.parametrize("density", [0.2, 0.5])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_layers_state_round_trips(device, density, mode):
    make = partial(nkt.BlockSparseLinear, 24, 10, 4, device=device, dtype=torch.float64)
    with mode():
        saved, other, x = make(0.5), make(density), torch.randn(3, 24, device=device).double()
        torch.save(saved.state_dict(), file := io.BytesIO())
        assert not torch.equal(other(x), saved(x))
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert torch.equal(other(x), saved(x))
    assert list(saved.state_dict()) == ["values", "bias", "columns"]


def test_a_layer_follows_columns_written_in_place(device):
    layer, x = (
        nkt.BlockSparseLinear(4, 2, 2, 0.5, bias=False, device=device).double(),
        torch.eye(4, device=device).double(),
    )
    before = layer(x)
    layer.columns.copy_(1 - layer.columns)
    assert torch.equal(layer(x), before.roll(2, 0))


@pytest.mark.parametrize("sizes", [(48, 8, 4), (8, 16, 4), (16, 16, 8)], ids=str)
def test_a_state_that_does_not_fit_changes_nothing(sizes):
    layer = nkt.BlockSparseLinear(8, 8, 4)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=r"columns does not fit .* expected"):
        layer.load_state_dict(nkt.BlockSparseLinear(*sizes, density=1).state_dict())
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_layer_from_a_pruned_one(device):
    linear, x = torch.nn.Linear(10, 6, device=device).double(), torch.randn(3, 10, device=device).double()
    linear.weight.data[:, :4] = 0
    layer = nkt.BlockSparseLinear.from_linear(linear, 4)
    assert layer.columns.tolist() == [[1, 2], [1, 2]] and layer.values.requires_grad
    assert_close(layer(x), linear(x))


def test_writing_to_out_is_seen_by_autograd(leaf):
    x = leaf(2, 2)
    for _ in range(2):
        saved = torch.ones_like(x)
        loss = (x * saved).sum()
        nk.matmul(x.detach(), x.detach(), out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_bad_input():
    x, learned = torch.ones(4, 4), torch.ones(1, requires_grad=True)
    for error, words, call in [
        (TypeError, "b is a ndarray", lambda: nkt.matmul(x, np.ones((4, 4)))),
        (ValueError, "b on meta", lambda: nkt.matmul(x, x.to("meta"))),
        (ValueError, "expected b to have 4 rows", lambda: nkt.matmul(x, x[:3])),
        (ValueError, "epilogue", lambda: nkt.matmul(x, x, epilogue=abs)),
        (
            ValueError,
            "alibi_slopes requires a gradient",
            lambda: nkt.attention(x, x, x, alibi_slopes=learned),
        ),
        (
            ValueError,
            r"bias_args\[0\] requires",
            lambda: nkt.attention(x, x, x, bias=same_document, bias_args=(learned,)),
        ),
        (TypeError, "a.values is a ndarray", lambda: nkt.spmm(blocked(np.ones((6, 9))), x)),
        (ValueError, "numba_kernels.torch", lambda: blocked(learned.expand(6, 9)) @ torch.ones(8)),
        (ValueError, "last axis of 8", lambda: nkt.BlockSparseLinear(8, 8, 4)(x)),
        (ValueError, "density", lambda: nkt.BlockSparseLinear(8, 8, 4, 0)),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_compiled_code_tells_closures_and_plans_apart(leaf):
    def band(width):
        return lambda b, h, i, j: abs(i - j) < width

    def attend(x, mask):
        return nkt.attention(x, x, x, mask=mask, bias=lambda b, h, i, j: 0.5 * j)

    compiled, x = torch.compile(attend, fullgraph=True, backend="aot_eager"), leaf(6, 4)
    for mask in (band(1), band(3), *(nk.plan_mask(band(width), (6, 6)) for width in (1, 3))):
        assert_close(*(with_gradients(partial(f, mask=mask), x) for f in (compiled, attend)))


@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_of_whole_chunks_has_second_derivatives(device, bias):
    """On a GPU such a layer goes round the operators, until its backward pass is itself differentiated."""
    layer = nkt.BlockSparseLinear(16, 8, 8, 0.5, bias, device, torch.float64)
    x = torch.randn(2, 16, dtype=torch.float64, device=device, requires_grad=True)
    inputs = x, *layer.parameters()
    assert torch.autograd.gradcheck(lambda x, *_: layer(x), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x, *_: layer(x), inputs, fast_mode=True)
