"""Blocked-ELL on drawn problems and in whole jobs, in groups, each with its floors."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import numba_kernels.torch as nkt

from . import draws, spmm
from .gemm import TOLERANCES, normal
from .timing import Case, Suite, require_close

_ROUNDS = 11
_CALLS = {True: 20, False: 200}  # in a round, with and without the backward pass


def layer(size: int, tokens: int, trains: bool, features: tuple[int, int] = (3072, 12288)) -> Case:
    """A layer with a tenth of its blocks, beside `nn.Linear` with the same weight, on the wall clock."""
    x, dy = (normal("bfloat16", tokens, width) for width in features)
    sparse = nkt.BlockSparseLinear(*features, size, 0.1, device=x.device, dtype=x.dtype)
    dense = nn.Linear(*features, device=x.device, dtype=x.dtype)
    weight = spmm.spread(sparse.values.detach(), sparse.columns, features[0])
    dense.load_state_dict({"weight": weight, "bias": sparse.bias})
    expected = [x.double() @ weight.double().T + dense.bias.detach().double()]
    if trains:
        dvalues = spmm.picked(dy.double().T @ x.double(), sparse.columns)
        expected += [dy.double() @ weight.double(), dvalues, dy.double().sum(0)]

    def run(module: nn.Module) -> tuple[list[Tensor], float]:
        leaves = [x.requires_grad_(trains), *module.parameters()]
        with torch.set_grad_enabled(trains):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS[trains]):
                y = module(x)
                gradients = torch.autograd.grad(y, leaves, dy) if trains else ()
            torch.cuda.synchronize()
            return [y.detach(), *gradients], (time.perf_counter() - start) / _CALLS[trains]

    def check(results: list[Tensor]) -> None:
        for found, wanted in zip(results, expected, strict=True):
            require_close(found, wanted, 2 * TOLERANCES["bfloat16"])

    def check_peer(results: list[Tensor]) -> None:
        check([spmm.picked(each, sparse.columns) if n == 2 else each for n, each in enumerate(results)])

    peers: dict[str, Any] = {"nn.Linear": partial(run, dense)}
    return Case(partial(run, sparse), peers, check, check_peer=check_peer, own_rounds=_ROUNDS)


def _rows(seed: int, each: int, data: Path | None) -> Iterator[tuple[str, tuple[float, ...], object, Any]]:
    for draw in draws.blocked(seed, (each + 1) // 2):
        sizes = draw.size, draw.share, draw.cols
        case = partial(spmm.random_blocks, "float16", *sizes, shape=(draw.rows, draw.inner), with_bsr=False)
        yield "draws", (1.4, 0.95), draw, case
    for size, floor in (128, 3.5), (32, 2.3):
        yield f"training {size}", (floor,), "3072 to 12288, 6144 tokens", partial(layer, size, 6144, True)
    for size in 128, 32:
        yield "16 tokens", (1.0, 1.0), f"3072 to 12288, block {size}", partial(layer, size, 16, False)
    for group, cols in ("real vector", 1), ("real 128 columns", 128):
        for path in sorted((data / "matrices").iterdir()) if data else ():
            yield group, (1.2, 0.85), path.name.partition(".")[0], partial(spmm.real_matrix, path, cols)


def _in_group(make: Callable[[], Case], group: str, floors: tuple[float, ...]) -> Case:
    return replace(make(), group=group, floors=floors)


def blocked(seed: int, each: int, data: Path | None) -> Suite:
    for group, floors, problem, make in _rows(seed, each, data):
        yield f"{group}: {problem}", partial(_in_group, make, group, floors)
