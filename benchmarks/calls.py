"""What a warm, small call costs the host, beside PyTorch's own."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import numba_kernels as nk

from .gemm import TOLERANCES, normal
from .timing import Case, Suite, require_close

_CALLS = 200  # too few to fill the GPU's queue, so the host never waits


def _on_host(function: Callable[[], Any]) -> tuple[Any, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        result = function()
    return result, (time.perf_counter() - start) / _CALLS


def _case(ours: Callable[..., Any], theirs: Callable[..., Any], *shapes: tuple[int, ...]) -> Case:
    inputs = [normal("float16", *shape) for shape in shapes]
    expected = theirs(*(x.double() for x in inputs))
    check = partial(require_close, expected=expected, tolerance=4 * TOLERANCES["float16"])
    first, second = (partial(_on_host, partial(function, *inputs)) for function in (ours, theirs))
    return Case(first, {"PyTorch": second}, check, own_rounds=51)


def calls(data: Path | None) -> Suite:
    sdpa = torch.nn.functional.scaled_dot_product_attention
    yield "matmul 128 x 128 x 128", partial(_case, nk.matmul, torch.matmul, (128, 128), (128, 128))
    yield "matmul 16 x 4096 x 1024", partial(_case, nk.matmul, torch.matmul, (16, 1024), (1024, 4096))
    yield "attention 8 heads, 128 tokens", partial(_case, nk.attention, sdpa, *[(1, 8, 128, 64)] * 3)
    yield (
        "attention 1 query, 1024 keys",
        partial(_case, nk.attention, sdpa, (1, 8, 1, 64), *[(1, 8, 1024, 64)] * 2),
    )
