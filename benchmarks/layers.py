"""Whole layers, forward and backward on the wall clock: a mixture of experts, and a graph convolution."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

import numba_kernels as nk
import numba_kernels.torch as nkt

from .device_graphs import Matrix, rmat_symmetric
from .gemm import normal
from .timing import Case, Suite, require_close

_ROUNDS, _STEPS = 11, 5
Layer = Callable[..., Tensor]


def _training(
    ours: Layer, peers: dict[str, Layer], exact: Layer, leaves: list[Tensor], tolerance: float
) -> Case:
    """Each layer is a function of the leaves, and gives a result of the first one's shape."""
    dy = torch.randn_like(leaves[0])

    def step(layer: Layer, inputs: list[Tensor]) -> list[Tensor]:
        y = layer(*(x.requires_grad_() for x in inputs))
        return [y.detach(), *torch.autograd.grad(y, inputs, dy.to(y.dtype))]

    def run(layer: Layer) -> tuple[list[Tensor], float]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_STEPS):
            results = step(layer, leaves)
        torch.cuda.synchronize()
        return results, (time.perf_counter() - start) / _STEPS

    expected = step(exact, [x.detach().double() for x in leaves])

    def check(results: list[Tensor]) -> None:
        for found, wanted in zip(results, expected, strict=True):
            require_close(found, wanted, tolerance)

    timed: dict[str, Any] = {name: partial(run, layer) for name, layer in peers.items()}
    return Case(partial(run, ours), timed, check, own_rounds=_ROUNDS)


def _one_by_one(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat(
        [part @ each for part, each in zip(rows.split(offsets.diff().tolist()), weights, strict=True)]
    )


def _grouped_mm(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(rows, weights, offsets[1:])


def experts(tokens: int, width: int, hidden: int, count: int, chosen: int) -> Case:
    """Each token goes to `chosen` gated experts. PyTorch sorts and sums them for both sides."""
    x = normal("bfloat16", tokens, width)
    up, down = normal("bfloat16", count, width, 2 * hidden), normal("bfloat16", count, hidden, width)
    logits = normal("float32", tokens, count) + 0.5 * normal("float32", count)  # some experts are favoured

    def layer(multiply: Layer, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        shares, picks = logits.topk(chosen)
        owners, order = picks.flatten().sort()
        offsets = pad(
            torch.searchsorted(owners, torch.arange(count, device=x.device), right=True), (1, 0)
        ).int()
        copies = x[:, None].expand(-1, chosen, -1).flatten(0, 1)  # so that the gradients add up in float32
        gate, value = multiply(copies[order], up, offsets).chunk(2, -1)
        rows = multiply(silu(gate) * value, down, offsets)[order.argsort()]
        return (rows.view(tokens, chosen, width) * shares.softmax(-1)[..., None].to(x.dtype)).sum(1)

    peers: dict[str, Layer] = {
        "torch._grouped_mm": partial(layer, _grouped_mm),
        "a loop": partial(layer, _one_by_one),
    }
    leaves = [x, up * width**-0.5, down * hidden**-0.5]
    return _training(partial(layer, nkt.grouped_matmul), peers, peers["a loop"], leaves, 2**-3)


def convolution(build: Callable[[], Matrix], width: int) -> Case:
    """tanh(A @ x @ weight), where A holds the graph's edges over the roots of their ends' degrees."""
    graph = build()
    degrees = graph.starts.diff()
    scales = degrees.clamp(min=1).float().rsqrt()
    sparse = graph._replace(values=scales.repeat_interleave(degrees) * scales[graph.columns]).to_torch()

    def layer(gather: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
        return (gather(x) @ weight).tanh()

    leaves = [normal("float32", graph.shape[0], width), normal("float32", width, width) * width**-0.5]
    ours, theirs, exact = partial(nkt.spmm, nk.Csr(sparse)), sparse.matmul, sparse.double().matmul
    return _training(
        partial(layer, ours), {"cuSPARSE": partial(layer, theirs)}, partial(layer, exact), leaves, 2**-10
    )


def layers(data: Path | None) -> Suite:
    yield "experts: 8 of 14336, 2 to each of 8192 tokens", partial(experts, 8192, 4096, 14336, 8, 2)
    yield "experts: 128 of 768, 8 to each of 8192 tokens", partial(experts, 8192, 2048, 768, 128, 8)
    yield "graph convolution, R-MAT 20, 128 features", partial(convolution, partial(rmat_symmetric, 20), 128)
