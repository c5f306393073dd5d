"""`nk.attention` beside PyTorch's FlashAttention-2 and cuDNN backends, and FlexAttention."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import numba_kernels as nk

from .gemm import normal
from .timing import Case, Suite, on_gpu

_PEERS = {"FA2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def _plain(q: Any, k: Any, v: Any, hidden: Any) -> Any:
    """Attention in the inputs' type, with each head's scores stored. True for `hidden` is causal."""
    if isinstance(hidden, bool):
        hidden = torch.full((q.shape[2], k.shape[2]), hidden, device="cuda").triu(1)
    group, heads = q.shape[1] // k.shape[1], []
    for head in range(q.shape[1]):
        scores = q[:, head] @ k[:, head // group].mT * q.shape[3] ** -0.5
        heads.append(scores.masked_fill_(hidden, -torch.inf).softmax(-1) @ v[:, head // group])
    return torch.stack(heads, 1)


def _within_twice(plain: Any, expected: Any) -> Callable[[Any], None]:
    allowed = 2 * (plain - expected).abs().max()

    def check(result: Any) -> None:
        if not (error := (result - expected).abs().max()) <= allowed:
            raise AssertionError(f"the largest error is {error}; twice that of plain PyTorch is {allowed}")

    return check


def _sdpa(backend: SDPBackend, *inputs: Any, causal: bool) -> Any:
    with sdpa_kernel(backend):
        grouped = inputs[0].shape[1] != inputs[1].shape[1]
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=grouped)


def _case(q: Any, k: Any, v: Any, causal: bool, **facts: Any) -> Case:
    check = _within_twice(_plain(q, k, v, causal), _plain(q.double(), k.double(), v.double(), causal))
    peers = {name: partial(_sdpa, backend, q, k, v, causal=causal) for name, backend in _PEERS.items()}
    return Case(lambda: nk.attention(q, k, v, causal=causal), dict(peers), check, **facts)


def _forward(dim: int, length: int, causal: bool) -> Case:
    q, k, v = (normal("bfloat16", 16384 // length, 2048 // dim, length, dim) for _ in range(3))
    return _case(q, k, v, causal, work=4 * q.numel() * length / (1 + causal), group="forward")


def _decode(batch: int, keys: int, paged: bool) -> Case:
    """The peers always have a contiguous cache."""
    q, k, v = (
        normal("bfloat16", batch, heads, length, 128) for heads, length in ((32, 1), (8, keys), (8, keys))
    )
    case = _case(q, k, v, False, work=k.nbytes + v.nbytes, unit="GB/s")
    if paged:
        order = torch.randperm(batch * keys // 16, device="cuda")
        pages = [x.swapaxes(1, 2).reshape(-1, 16, 8, 128)[order].contiguous() for x in (k, v)]
        table, lengths = order.argsort().view(batch, -1).int(), torch.full((batch,), keys, device="cuda")
        case.ours = partial(nk.attention_paged, q, pages[0], pages[1], table, lengths)
    return case


def _backward(dim: int, length: int, causal: bool) -> Case:
    dout, *inputs = (normal("bfloat16", 16384 // length, 2048 // dim, length, dim) for _ in range(4))

    def plain(dtype: Any) -> list[Any]:
        by_head = []
        for head in range(dout.shape[1]):
            q, k, v = parts = [x[:, head : head + 1].to(dtype).requires_grad_() for x in inputs]
            by_head.append(
                torch.autograd.grad(_plain(q, k, v, causal), parts, dout[:, head : head + 1].to(dtype))
            )
        return [torch.cat(gradients, 1) for gradients in zip(*by_head, strict=True)]

    checks = list(map(_within_twice, plain(torch.bfloat16), plain(torch.float64)))

    def peer(backend: SDPBackend) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = _sdpa(backend, *leaves, causal=causal)
        return lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)

    def check(results: Any) -> None:
        for one, result in zip(checks, results, strict=True):
            one(result)

    saved = nk.attention(*inputs, causal=causal, return_lse=True)
    ours = partial(nk.attention_backward, dout, *inputs, *saved, causal=causal)
    peers = {name: peer(backend) for name, backend in _PEERS.items()}
    return Case(ours, peers, check, 10 * dout.numel() * length / (1 + causal), group="backward")


def _flex(pattern: str) -> Case:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = 16384
    q, k, v = (normal("bfloat16", 1, 16, length, 128) for _ in range(3))
    sizes = torch.randint(256, 4097, (64,), generator=torch.Generator().manual_seed(0))
    documents = torch.arange(64).repeat_interleave(sizes)[:length].int().cuda()
    masks: dict[str, Any] = {
        "window": lambda b, h, i, j, ids: (j <= i) & (i - j <= 1024),
        "documents": lambda b, h, i, j, ids: (j <= i) & (ids[i] == ids[j]),
    }
    keeps, positions = masks[pattern], torch.arange(length, device="cuda")
    hidden = ~keeps(0, 0, positions[:, None], positions, documents)
    planners: list[Any] = [
        lambda: nk.plan_mask(keeps, (length, length), (documents,)),
        lambda: create_block_mask(
            lambda b, h, i, j: keeps(b, h, i, j, documents), None, None, length, length
        ),
    ]
    (planned, block_mask), compiled = (plan() for plan in planners), torch.compile(flex_attention)
    note = "planning: {:.2f} ms here, {:.2f} ms there".format(*(1e3 * on_gpu(plan) for plan in planners))
    check = _within_twice(_plain(q, k, v, hidden), _plain(q.double(), k.double(), v.double(), hidden))
    peers = {"FlexAttention": lambda: compiled(q, k, v, block_mask=block_mask)}
    work = 4 * 16 * 128 * int((~hidden).sum())
    return Case(lambda: nk.attention(q, k, v, mask=planned), dict(peers), check, work, note=note)


def attention(data: Path | None) -> Suite:
    for name, make in (("forward", _forward), ("backward", _backward)):
        for dim, length, causal in itertools.product((64, 128, 256), (1024, 4096, 16384), (False, True)):
            yield f"{name} D{dim} L{length}{' causal' * causal}", partial(make, dim, length, causal)
    for (batch, keys), paged in itertools.product(((1, 32768), (32, 4096)), (False, True)):
        yield (
            f"decode batch {batch}, {keys} keys{', pages of 16' * paged}",
            partial(_decode, batch, keys, paged),
        )
    for pattern in ("window", "documents"):
        yield f"mask function, {pattern}", partial(_flex, pattern)
