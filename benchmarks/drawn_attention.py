"""Attention on the problems of `draws`. Arrays are stored as (batch, length, heads, dim), as models do."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import numba_kernels as nk

from . import draws
from .attention_checks import Checks, Part, later_keys, plain, require_within_twice
from .gemm import normal
from .timing import Case

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FA2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_MOST_STORED_SCORES = 2**26  # beyond them the math backend has no chance
_GRADIENTS = "dq", "dk", "dv"
Call = Callable[..., Any]


def _arrays(problem: draws.Attention, backward: bool) -> tuple[list[Tensor], Tensor | None]:
    """q, k and v; and dout."""

    def array(length: int, heads: int, dim: int) -> Any:
        return normal(problem.dtype, problem.batch, length, heads, dim).transpose(1, 2)

    keys = [array(problem.keys, problem.kv_heads, dim) for dim in (problem.dim, problem.value_dim)]
    dout = array(problem.queries, problem.heads, problem.value_dim) if backward else None
    return [array(problem.queries, problem.heads, problem.dim), *keys], dout


def _ours(
    inputs: list[Tensor], dout: Tensor | None, deterministic: bool | None = None, **options: Any
) -> Call:
    if dout is None:
        return partial(nk.attention, *inputs, **options)
    saved = nk.attention(*inputs, return_lse=True, **options)
    return partial(nk.attention_backward, dout, *inputs, *saved, deterministic=deterministic, **options)


def _sdpa(backend: str, inputs: list[Tensor], dout: Tensor | None, causal: bool, repeats: bool) -> Call:
    """It raises a RuntimeError if the backend refuses the problem."""
    leaves = [x.detach().requires_grad_(dout is not None) for x in inputs]
    group = inputs[0].shape[1] // inputs[1].shape[1]

    def forward() -> Tensor:
        q, k, v = leaves
        if repeats:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        with sdpa_kernel(_BACKENDS[backend]):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=group > 1 and not repeats
            )

    call = (
        forward if dout is None else partial(torch.autograd.grad, forward(), leaves, dout, retain_graph=True)
    )
    call()
    return call


def _sdpa_peers(
    backends: Sequence[str], inputs: list[Tensor], dout: Tensor | None, causal: bool
) -> dict[str, Call]:
    """If none takes it as it is, the key heads are repeated, as a user would have to."""
    peers, refusal = {}, None
    for repeats in False, True:
        for backend in backends:
            try:
                with warnings.catch_warnings(action="ignore"):
                    peers[backend + ", heads repeated" * repeats] = _sdpa(
                        backend, inputs, dout, causal, repeats
                    )
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                refusal = str(error)
        if peers:
            return peers
    raise RuntimeError(f"{' and '.join(backends)} refused the problem: {refusal}")


def _case(ours: Call, peers: dict[str, Call], checks: Checks, work: float, unit: str = "TFLOP/s") -> Case:
    return Case(ours, peers, checks.ours, work, unit, check_peer=checks.peer, drops_slow_peers=True)


def _dense_case(
    problem: draws.Attention, inputs: list[Tensor], dout: Tensor | None, ours: Call, peers: dict[str, Call]
) -> Case:
    checks = Checks(
        ["out"] if dout is None else _GRADIENTS, inputs, dout, later_keys if problem.causal else None
    )
    if problem.queries == 1:
        return _case(ours, peers, checks, inputs[1].nbytes + inputs[2].nbytes, "GB/s")
    scores = problem.batch * problem.heads * problem.queries * problem.keys / (1 + problem.causal)
    widths = problem.dim + problem.value_dim if dout is None else 3 * problem.dim + 2 * problem.value_dim
    return _case(ours, peers, checks, 2 * scores * widths)


def against_sdpa(
    problem: draws.Attention,
    backward: bool,
    backends: Sequence[str] = (),
    arch: str | None = None,
    deterministic: bool | None = None,
) -> Case:
    inputs, dout = _arrays(problem, backward)
    with nk.using(arch=arch):
        call = _ours(inputs, dout, deterministic, causal=problem.causal)

    def ours() -> Any:
        with nk.using(arch=arch):
            return call()

    is_small = problem.batch * problem.heads * problem.queries * problem.keys <= _MOST_STORED_SCORES
    backends = backends or [name for name in _BACKENDS if name != "math" or is_small]
    return _dense_case(problem, inputs, dout, ours, _sdpa_peers(backends, inputs, dout, problem.causal))


def full_lengths(problem: draws.Attention, backward: bool) -> Case:
    inputs, dout = _arrays(problem, backward)
    lengths = torch.full((problem.batch,), problem.keys, dtype=torch.int32, device="cuda")
    ours = _ours(inputs, dout, causal=problem.causal, q_lengths=lengths, kv_lengths=lengths)
    return _dense_case(problem, inputs, dout, ours, {"plain": _ours(inputs, dout, causal=problem.causal)})


def on_pages(problem: draws.Attention, size: int) -> Case:
    """The pages are shuffled, and their unused slots hold NaN."""
    (inputs, _), each = _arrays(problem, False), -(-problem.keys // size)
    order = torch.randperm(problem.batch * each, device="cuda")

    def pages(x: Tensor) -> Tensor:
        padding = 0, 0, 0, 0, 0, each * size - problem.keys
        padded = torch.nn.functional.pad(x.transpose(1, 2), padding, value=torch.nan)
        return padded.reshape(-1, size, *padded.shape[2:])[order].contiguous()

    table = order.argsort().view(problem.batch, each).int()
    lengths = torch.full((problem.batch,), problem.keys, dtype=torch.int32, device="cuda")
    cache = pages(inputs[1]), pages(inputs[2]), table, lengths
    ours = partial(nk.attention_paged, inputs[0], *cache, causal=problem.causal)
    return _dense_case(problem, inputs, None, ours, {"plain": _ours(inputs, None, causal=problem.causal)})


def packed(problem: draws.Packed, backward: bool) -> Case:
    heads, kv_heads, dim, lengths = problem
    ends = [0, *itertools.accumulate(lengths)]
    q, k, v, dout = (normal("bfloat16", ends[-1], count, dim) for count in (heads, kv_heads, kv_heads, heads))
    offsets = (torch.tensor(ends, dtype=torch.int32, device="cuda"),) * 2
    settings = *offsets, max(lengths), max(lengths), 0.0, True
    flash = partial(torch.ops.aten._flash_attention_forward, q, k, v, *settings, False)
    ours, theirs = partial(nk.attention_varlen, q, k, v, *offsets, causal=True), lambda: flash()[0]
    if backward:
        (our_out, our_lse), (out, lse, state, unused, _) = ours(return_lse=True), flash()
        ours = partial(nk.attention_varlen_backward, dout, q, k, v, our_out, our_lse, *offsets, causal=True)
        theirs = partial(
            torch.ops.aten._flash_attention_backward, dout, q, k, v, out, lse, *settings, state, unused
        )
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
    chosen = {by_length[0], by_length[len(lengths) // 2], by_length[-1], len(lengths) - 1}
    parts = [Part(0, n % kv_heads, slice(ends[n], ends[n + 1])) for n in chosen]
    names, dout = (_GRADIENTS, dout) if backward else (("out",), None)
    checks = Checks(names, (q, k, v), dout, later_keys, parts, lambda x: x.transpose(0, 1)[None])
    return _case(
        ours, {"FA2": theirs}, checks, (5 if backward else 2) * heads * dim * sum(n * n for n in lengths)
    )


def _in_window(b: Any, h: Any, i: Any, j: Any, ids: Any) -> Any:
    return (j <= i) & (i - j <= 1024)


def _in_document(b: Any, h: Any, i: Any, j: Any, ids: Any) -> Any:
    return (j <= i) & (ids[i] == ids[j])


def mask_function(problem: draws.Attention, documents: list[int] | None) -> Case:
    """Forward and backward together. Without `documents` the mask is a window. Each side plans once."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    (inputs, dout), length = _arrays(problem, True), problem.keys
    keeps, sizes = (_in_document, documents) if documents else (_in_window, [length])
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to("cuda", torch.int32)
    planned = nk.plan_mask(keeps, (length, length), (ids,))
    blocks = create_block_mask(lambda b, h, i, j: keeps(b, h, i, j, ids), None, None, length, length, "cuda")
    flex, leaves = torch.compile(flex_attention, dynamic=False), [x.detach().requires_grad_() for x in inputs]

    def ours() -> Any:
        q, k, v = inputs
        out, lse = nk.attention(q, k, v, mask=planned, return_lse=True)
        return out, *nk.attention_backward(dout, q, k, v, out, lse, mask=planned)

    def theirs() -> Any:
        out = flex(leaves[0], leaves[1], leaves[2], block_mask=blocks)
        return out, *torch.autograd.grad(out, leaves, dout)

    checks = Checks(("out", *_GRADIENTS), inputs, dout, lambda i, j: ~keeps(0, 0, i, j, ids))
    visible = sum(min(i + 1, length if documents else 1025) for size in sizes for i in range(size))
    return _case(ours, {"FlexAttention": theirs}, checks, 14 * problem.heads * problem.dim * visible)


def broadcast_dbias(problem: draws.Attention, shape: tuple[int, ...]) -> Case:
    (inputs, dout), bias = _arrays(problem, True), normal(problem.dtype, *shape)
    assert dout is not None

    def reference(dtype: torch.dtype) -> Any:
        leaves = [x.detach().to(dtype).requires_grad_() for x in (*inputs, bias)]
        return torch.autograd.grad(plain(*leaves), leaves, dout.to(dtype))

    def check(results: Any) -> None:
        references = reference(bias.dtype), reference(torch.float64)
        for found in zip((*_GRADIENTS, "dbias"), results, *references, strict=True):
            require_within_twice(*found)

    ours, theirs = (
        partial(_ours(inputs, dout, each, bias=bias), return_dbias=True) for each in (True, False)
    )
    return Case(ours, {"unordered": theirs}, check)
