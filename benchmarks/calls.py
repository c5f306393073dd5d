"""What a call costs the host when its length is new, beside the peer at lengths that it has met."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

import numba_kernels as nk
import numba_kernels.torch as nkt

from .gemm import TOLERANCES, normal
from .timing import Case, Suite, require_close

_CALLS = 50  # in a round: too few to fill the GPU's queue, so the host never waits
_ROUNDS = 42  # so many that fewer than half of them meet a new kernel
_LONGEST = _CALLS * _ROUNDS
_sdpa = torch.nn.functional.scaled_dot_product_attention

Inputs = Callable[[int], tuple[Any, ...]]


def _rounds(function: Callable[..., Any], inputs: Inputs, batches: Any) -> Iterator[tuple[Any, float]]:
    for lengths in batches:
        calls = list(map(inputs, lengths.tolist()))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for args in calls:
            result = function(*args)
        yield (result, lengths[-1]), (time.perf_counter() - start) / len(calls)


def _without_cudnn(rounds: Iterator[Any]) -> Any:
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return next(rounds)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def _case(
    ours: Callable[..., Any],
    theirs: Callable[..., Any],
    make: Callable[[], tuple[Inputs, Callable[[int], Any]]],
    group: str,
    peer: str = "PyTorch",
) -> Case:
    """We never meet a length twice. The peer gets the same ten again and again."""
    inputs, reference = make()
    batches = np.random.default_rng().permutation(np.arange(1, _LONGEST + 1)).reshape(-1, _CALLS)
    known = [np.resize(np.linspace(100, _LONGEST, 10, dtype=int), _CALLS)] * len(batches)
    peers: dict[str, Any] = {peer: _rounds(theirs, inputs, known).__next__}
    if theirs is _sdpa:
        peers["without cuDNN"] = partial(_without_cudnn, _rounds(theirs, inputs, known))

    def check(found: Any) -> None:
        result, length = found
        require_close(torch.as_tensor(result, device="cuda"), reference(length), 4 * TOLERANCES["float16"])

    return Case(_rounds(ours, inputs, batches).__next__, peers, check, group=group, own_rounds=_ROUNDS)


def _product(k: int, n: int, convert: Any = lambda x: x) -> tuple[Inputs, Callable[[int], Any]]:
    x, weight = normal("float16", _LONGEST, k), normal("float16", k, n)
    a, b = convert(x), convert(weight)
    return lambda length: (a[:length], b), lambda length: x[:length].double() @ weight.double()


def _attention(queries: int | None) -> tuple[Inputs, Callable[[int], Any]]:
    q, k, v = normal("float16", 3, 1, 8, _LONGEST, 64)

    def inputs(length: int) -> tuple[Any, ...]:
        return q[:, :, : queries or length], k[:, :, :length], v[:, :, :length]

    return inputs, lambda length: _sdpa(*(x.double() for x in inputs(length)))


def _sparse_case(ours: Callable[..., Any], group: str) -> Case:
    """The peer is the dense product, which costs the host less than any of PyTorch's sparse ones."""
    kept = torch.rand(32, 32, device="cuda") < 0.2
    dense = normal("float16", 1024, 1024) * kept.repeat_interleave(32, 0).repeat_interleave(32, 1)
    blocked, rows = nk.BlockedEll.from_dense(dense, 32), normal("float16", _LONGEST, 1024)

    def make() -> tuple[Inputs, Callable[[int], Any]]:
        return lambda length: (rows[:length].T,), lambda length: dense.double() @ rows[:length].double().T

    return _case(partial(ours, blocked), partial(torch.matmul, dense), make, group, "PyTorch, dense")


def calls(data: Path | None) -> Suite:
    for prefix, module in ("nk", nk), ("nkt", nkt):
        for k, n in (256, 256), (1024, 4096):
            case = partial(_case, module.matmul, torch.matmul, partial(_product, k, n), prefix)
            yield f"{prefix}.matmul, m x {n} x {k}", case
        for name, queries in ("n queries", None), ("1 query", 1):
            case = partial(_case, module.attention, _sdpa, partial(_attention, queries), prefix)
            yield f"{prefix}.attention, {name}, n keys", case
        yield f"{prefix}.spmm, n columns", partial(_sparse_case, module.spmm, prefix)
    for name, queries in ("n queries", None), ("1 query", 1):
        case = partial(_case, nkt.scaled_dot_product_attention, _sdpa, partial(_attention, queries), "nkt")
        yield f"the drop-in, {name}, n keys", case
    if find_spec("cupy"):
        import cupy

        make = partial(_product, 256, 256, cupy.asarray)
        yield "nk.matmul on CuPy, m x 256 x 256", partial(_case, nk.matmul, cupy.matmul, make, "", "CuPy")
