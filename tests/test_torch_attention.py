"""Attention in `numba_kernels.torch`: packed and paged calls, sinks, layouts and determinism."""

import itertools
from functools import partial

import pytest
from support import capturing

import numba_kernels as nk

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.autograd import gradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numba_kernels.torch as nkt  # noqa: E402
from numba_kernels._attention import calls  # noqa: E402


@pytest.fixture
def device(fast_backend):
    torch.manual_seed(0)
    torch.compiler.reset()
    return "cuda" if fast_backend == "cuda" else "cpu"


@pytest.fixture
def leaf(device):
    return lambda *shape: torch.randn(shape, dtype=torch.float64, device=device).requires_grad_()


def plain(q, k, v, sinks, bias=0):
    """Causal, on (..., heads, length, dim), with one key head or as many as q has."""
    scores, (queries, keys) = q @ k.mT * q.shape[-1] ** -0.5 + bias, (q.shape[-2], k.shape[-2])
    hidden = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(keys - queries + 1)
    logits = [scores.masked_fill(hidden, -torch.inf), sinks[:, None, None].expand(*scores.shape[:-1], 1)]
    return torch.cat(logits, -1).softmax(-1)[..., :-1] @ v


def plain_packed(q, k, v, sinks, q_offsets, kv_offsets):
    cuts = [list(itertools.starmap(slice, itertools.pairwise(ends))) for ends in (q_offsets, kv_offsets)]
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return torch.cat(
        [plain(q[:, i], k[:, j], v[:, j], sinks) for i, j in zip(*cuts, strict=True)], 1
    ).transpose(0, 1)


def packed(q, k, v, sinks, q_offsets, kv_offsets, **options):
    return nkt.attention_varlen(q, k, v, q_offsets, kv_offsets, causal=True, sinks=sinks, **options)


def with_gradients(function, *inputs):
    out = function(*inputs)
    weights = torch.arange(out.numel(), device=out.device).reshape(out.shape) % 3 - 1
    return out, *torch.autograd.grad(out, inputs, weights.to(out.dtype))


@pytest.mark.parametrize("learned", [("bias",), ("sinks",), ("bias", "sinks")], ids=" and ".join)
def test_the_gradients_of_sinks_and_bias(leaf, learned):
    q, k, v, others = (
        leaf(2, 2, 3, 4),
        leaf(2, 1, 5, 4),
        leaf(2, 1, 5, 2),
        {"bias": leaf(3, 5), "sinks": leaf(2)},
    )
    others = {name: x.requires_grad_(name in learned) for name, x in others.items()}
    found, expected = (
        with_gradients(lambda *_, f=f: f(q, k, v, **others), q, k, v, *map(others.get, learned))
        for f in (partial(nkt.attention, causal=True), plain)
    )
    assert_close(found, expected)


def test_packed_gradients(leaf):
    inputs = leaf(6, 2, 4), leaf(7, 1, 4), leaf(7, 1, 2), leaf(2)
    offsets = {"q_offsets": [0, 2, 2, 6], "kv_offsets": [0, 3, 4, 7]}
    assert_close(*(with_gradients(partial(f, **offsets), *inputs) for f in (packed, plain_packed)))
    options = {"window": (1, None), "softcap": 5.0, "dropout": 0.25, "seed": 7, "return_lse": True}
    assert gradcheck(partial(packed, **offsets, **options), inputs, nondet_tol=1e-12, fast_mode=True)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_packed_calls_compile_once_for_any_sequences(leaf, device, compiler):
    def layer(attend, x, sinks, offsets):
        by_tokens = (2 * x).transpose(0, 1)
        return attend(by_tokens, by_tokens[:, :1], by_tokens[:, 1:], sinks, offsets, offsets).flatten(1) + 1

    compiled = torch.compile(partial(layer, packed), fullgraph=True, dynamic=True, backend=compiler)
    for stance, ends in ("default", [0, 3, 3, 5, 9]), ("fail_on_recompile", [0, 1, 2, 3, 4, 11]):
        inputs = leaf(2, ends[-1], 4), leaf(2)
        with torch.compiler.set_stance(stance):
            found = with_gradients(partial(compiled, offsets=torch.tensor(ends, device=device)), *inputs)
        assert_close(found, with_gradients(partial(layer, plain_packed, offsets=ends), *inputs))


def packed_halves(device):
    """q, k and v as one projection leaves them, and sinks."""
    qkv = torch.randn(700, 4, 64, device=device).bfloat16()
    return [x.requires_grad_() for x in (*qkv.split([2, 1, 1], 1), torch.randn(2, device=device))]


def assert_within_twice_plain(found, inputs, ends):
    reference = partial(plain_packed, q_offsets=ends, kv_offsets=ends)
    rounded, exact = (
        with_gradients(reference, *(x.to(dtype) for x in inputs)) for dtype in (torch.bfloat16, torch.float64)
    )
    # dsinks is two numbers, too few for a comparison of errors.
    for ours, theirs, right in zip(found[:4], rounded[:4], exact[:4], strict=True):
        assert (ours - right).abs().max() <= 2 * (theirs - right).abs().max()


def test_packed_16_bit_training_compiles(device):
    inputs, ends = packed_halves(device), [0, 300, 300, 301, 700]
    offsets = dict.fromkeys(("q_offsets", "kv_offsets"), torch.tensor(ends, device=device))
    compiled = torch.compile(packed, fullgraph=True, backend="aot_eager")
    found, expected = (with_gradients(partial(f, **offsets), *inputs) for f in (compiled, packed))
    assert_close(found, expected, rtol=0, atol=0)
    assert_within_twice_plain(found, inputs, ends)


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_offsets_in_each_replay():
    """A capture also fails if the host waits."""
    torch.manual_seed(0)
    inputs, offsets = packed_halves("cuda"), torch.tensor([0, 300, 300, 301, 700], device="cuda")
    step = partial(with_gradients, partial(packed, q_offsets=offsets, kv_offsets=offsets), *inputs)
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with capturing(side) as graph:
        found = step()
    for ends in [0, 1, 130, 650, 700], [0, 0, 700, 700, 700]:
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert_within_twice_plain(found, inputs, ends)


def test_pages(leaf, device):
    q, k, v, sinks = leaf(4, 2, 4), leaf(4, 2, 1, 4), leaf(4, 2, 1, 3), leaf(2)
    table, lengths, offsets = (torch.tensor(x, device=device) for x in ([[3, 1], [0, 2]], [4, 3], [0, 3, 4]))

    def attend(q, **options):
        return nkt.attention_paged(q, k, v, table, lengths, causal=True, sinks=sinks, **options)

    with pytest.raises(ValueError, match=r"k_pages requires a gradient.*no backward pass"):
        attend(q.detach(), q_offsets=offsets)
    with torch.no_grad():
        keys, values = (x[table].flatten(0, 2) for x in (k, v))
        for function in attend, torch.compile(attend, fullgraph=True, backend="aot_eager"):
            out, lse = function(q, q_offsets=offsets, return_lse=True)
            assert_close(out, plain_packed(q, keys, values, sinks, [0, 3, 4], [0, 4, 7]))
            assert lse.shape == (2, 4)
            expected = plain_packed(q[:2], keys, values, sinks, [0, 1, 2], [0, 4, 7])
            assert_close(function(q[:2, :, None]), expected[:, :, None])


def stored_as(order, x):
    return x.permute(order).contiguous().permute(torch.tensor(order).argsort().tolist())


@pytest.mark.parametrize("order", [(*axes, 3) for axes in itertools.permutations(range(3))], ids=str)
def test_results_lie_as_their_inputs_do(leaf, order):
    q, k, v, sinks = (
        stored_as(order, leaf(2, 3, 5, 4)),
        leaf(2, 3, 6, 4),
        stored_as(order, leaf(2, 3, 6, 4)),
        leaf(3),
    )
    attend = partial(nkt.attention, causal=True, sinks=sinks)
    found = with_gradients(attend, q, k, v)
    assert_close(found, with_gradients(partial(plain, sinks=sinks), q, k, v))
    assert [x.stride() for x in found] == [x.stride() for x in (q, q, k, v)]
    with torch.no_grad():
        assert_close(attend(q, k, v), found[0], check_stride=True)
    with FakeTensorMode() as mode:
        *fakes, fake_sinks = map(mode.from_tensor, (q, k, v, sinks))
        promised = with_gradients(partial(nkt.attention, sinks=fake_sinks), *fakes)
    assert [x.stride() for x in promised] == [x.stride() for x in found]
    found[0].add_(1)  # which autograd would refuse for a view


def test_slices_and_broadcasts_give_results_without_gaps(leaf):
    q, k, v = leaf(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
    assert nkt.attention(q, k, v).transpose(1, 2).is_contiguous()
    assert nkt.scaled_dot_product_attention(q, k, v).transpose(1, 2).is_contiguous()
    assert nkt.attention(q[0], k[0], v[0]).transpose(0, 1).is_contiguous()
    assert nkt.attention(q[:1].expand(2, -1, -1, -1), k, v).is_contiguous()


@pytest.mark.parametrize("arch", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"])
def test_the_kernels_write_each_layout(kernel_backend, arch):
    torch.manual_seed(0)
    device = "cuda" if kernel_backend == "cuda" else "cpu"
    if device == "cuda" and arch == "sm_90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this GPU has no wgmma")
    stored = [torch.randn(1, 17, 2, 16, device=device).half().requires_grad_() for _ in "qkv"]
    with nk.using(arch=arch), torch.autograd.set_multithreading_enabled(False):
        found, expected = (
            with_gradients(nkt.attention, *(lay_out(x.transpose(1, 2)) for x in stored))
            for lay_out in (lambda x: x, torch.Tensor.contiguous)
        )
    assert_close(found, expected, rtol=0, atol=0)
    assert all(x.transpose(1, 2).is_contiguous() for x in found)


def test_the_short_way_of_gpu_tensors_gives_the_operators_results(monkeypatch):
    q, k, v = (torch.randn(2, 3, 2, 4, dtype=torch.float64).transpose(1, 2) for _ in "qkv")
    lengths, offsets, table = torch.tensor([3, 2]), torch.tensor([0, 1, 2]), torch.tensor([[0, 1], [1, 0]])
    options = {"sinks": torch.ones(2), "window": (1, None), "softcap": 2.0, "alibi_slopes": torch.ones(2)}

    def results():
        return [
            nkt.attention(q, k, v, causal=True, scale=0.25),
            *nkt.attention(q, k, v, kv_lengths=lengths, bias=torch.eye(3), return_lse=True, **options),
            nkt.attention_varlen(q[0], q[1], q[1], offsets, offsets, sinks=torch.ones(3)),
            nkt.attention_paged(
                q[:, :, 0], k.transpose(1, 2), v.transpose(1, 2), table, lengths, q_offsets=offsets
            ),
        ]

    with nk.using("cpu"):
        expected = results()
        monkeypatch.setattr("numba_kernels._torch.attention.needs_only_values", lambda *_: True)
        monkeypatch.delattr("numba_kernels._torch.attention.attend")
        for found, wanted in zip(results(), expected, strict=True):
            assert_close(found, wanted, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("deterministic", [None, False, True])
def test_deterministic_reaches_the_backward_pass(monkeypatch, deterministic, everywhere):
    seen, backward, x = [], calls.backward, torch.ones(3, 1, 4, requires_grad=True)

    def watched(form, arguments, orders):
        seen.append(arguments["deterministic"])
        return backward(form, arguments, orders)

    monkeypatch.setattr(calls, "backward", watched)
    torch.use_deterministic_algorithms(everywhere)
    try:
        with nk.using("cpu"):
            nkt.attention(x, x, x, deterministic=deterministic).sum().backward()
            nkt.attention_varlen(x, x, x, [0, 3], [0, 3], deterministic=deterministic).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == [everywhere or deterministic] * 2


def test_the_operator_that_older_exported_programs_name(leaf, device):
    q, k, v = inputs = [leaf(2, 5, 2, 4).transpose(1, 2) for _ in "qkv"]
    bias, lengths = leaf(5, 5), torch.tensor([5, 3], device=device)
    others = bias, None, None, None, lengths, None, [], [], 0, 0, "top_left", 0.5, 2, None, None, 0.0, "ieee"
    options = {"bias": bias, "kv_lengths": lengths, "causal": "top_left", "scale": 0.5, "window": (2, None)}
    found = with_gradients(lambda *_: torch.ops.numba_kernels.attention(q, k, v, *others)[0], *inputs)
    assert_close(found, with_gradients(partial(nkt.attention, **options), *inputs))
    assert found[0].is_contiguous()


def test_bad_packed_input(leaf):
    x = leaf(4, 2, 4)
    for error, words, call in [
        (TypeError, "kv_offsets", lambda: nkt.attention_varlen(x, x, x, [0, 4], None)),
        (ValueError, "q_offsets holds 5", lambda: nkt.attention_varlen(x, x, x, [0, 5], [0, 4])),
        (TypeError, "expected a function", lambda: nkt.attention_varlen(x, x, x, [0, 4], [0, 4], bias=x)),
        (ValueError, r"sinks has shape \(3,\)", lambda: packed(x, x, x, leaf(3), [0, 4], [0, 4])),
        (ValueError, r"sinks\[0\] requires", lambda: packed(x, x, x, [*leaf(2)], [0, 4], [0, 4])),
    ]:
        with pytest.raises(error, match=words):
            call()
