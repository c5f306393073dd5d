"""`nk.attention` beside PyTorch's FlashAttention-2 and cuDNN backends."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import numba_kernels as nk

from .gemm import normal
from .timing import Case, Suite

_PEERS = {"FA2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def _plain(q: Any, k: Any, v: Any, causal: bool) -> Any:
    """Attention in the inputs' type, with the scores stored, one head at a time."""
    out, group = torch.empty_like(q), q.shape[1] // k.shape[1]
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device="cuda").triu(1)
    for head in range(q.shape[1]):
        scores = q[:, head] @ k[:, head // group].mT * q.shape[3] ** -0.5
        out[:, head] = (scores.masked_fill_(hidden, -torch.inf) if causal else scores).softmax(-1) @ v[
            :, head // group
        ]
    return out


def _case(q: Any, k: Any, v: Any, causal: bool, **facts: Any) -> Case:
    expected = _plain(q.double(), k.double(), v.double(), causal)
    allowed = 2 * (_plain(q, k, v, causal) - expected).abs().max()

    def check(result: Any) -> None:
        if not (error := (result - expected).abs().max()) <= allowed:
            raise AssertionError(f"the largest error is {error}; twice that of plain PyTorch is {allowed}")

    def peer(backend: SDPBackend) -> Any:
        with sdpa_kernel(backend):
            grouped = q.shape[1] != k.shape[1]
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=grouped
            )

    peers = {name: partial(peer, backend) for name, backend in _PEERS.items()}
    return Case(lambda: nk.attention(q, k, v, causal=causal), dict(peers), check, **facts)


def _forward(dim: int, length: int, causal: bool) -> Case:
    q, k, v = (normal("bfloat16", 16384 // length, 2048 // dim, length, dim) for _ in range(3))
    return _case(q, k, v, causal, work=4 * q.numel() * length / (1 + causal), group="forward")


def _decode(batch: int, keys: int) -> Case:
    k, v = (normal("bfloat16", batch, 8, keys, 128) for _ in range(2))
    return _case(normal("bfloat16", batch, 32, 1, 128), k, v, False, work=k.nbytes + v.nbytes, unit="GB/s")


def attention(data: Path | None) -> Suite:
    for dim, length, causal in itertools.product((64, 128, 256), (1024, 4096, 16384), (False, True)):
        yield f"forward D{dim} L{length}{' causal' * causal}", partial(_forward, dim, length, causal)
    for batch, keys in ((1, 32768), (32, 4096)):
        yield f"decode batch {batch}, {keys} keys", partial(_decode, batch, keys)
