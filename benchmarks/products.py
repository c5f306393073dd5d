"""Dense products whose sizes come from a seed, and those with groups, scales or an activation."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

import numba_kernels as nk

from . import draws
from .draws import Experts, Matmul
from .gemm import TOLERANCES, normal, plain
from .timing import Case, Suite, require_close

_FAMILIES = "layer", "weight gradient", "any 16-bit", "any wide", "vector", "tall", "many small"
_MEMORY_BOUND = _FAMILIES[4:]


def _stored(kind: str, shape: tuple[int, ...], order: str) -> Any:
    return normal(kind, *shape) if order == "N" else normal(kind, *shape[::-1]).T


def _matmul(problem: Matmul) -> Case:
    kind, k = problem.dtype, problem.a[-1]
    a, b = _stored(kind, problem.a, problem.order[0]), _stored(kind, problem.b, problem.order[1])
    torch.backends.cuda.matmul.allow_tf32 = False
    exact = torch.complex128 if a.is_complex() else torch.float64
    expected = a.to(exact) @ b.to(exact)
    # A few results may all be small by chance, so errors are held to the size that a sum should have.
    limit = 2 * TOLERANCES[kind] * (expected.abs() + math.sqrt(k))

    def check(result: Any, slack: float = 1) -> None:
        assert result.shape == expected.shape and ((result - expected).abs() <= slack * limit).all()

    case = Case(partial(nk.matmul, a, b), {"cuBLAS": partial(torch.matmul, a, b)}, check)
    case.check_peer = partial(check, slack=4)  # it may add the parts of a split k in 16 bits
    if problem.family in _MEMORY_BOUND:
        return replace(case, work=(a.numel() + b.numel() + expected.numel()) * a.itemsize, unit="GB/s")
    return replace(case, work=(8 if a.is_complex() else 2) * expected.numel() * k)


def _experts(problem: Experts, is_gradient: bool) -> Case:
    (k, n, counts), starts = problem, [0, *accumulate(problem.counts)]
    x, offsets = normal("bfloat16", starts[-1], k), torch.tensor(starts, dtype=torch.int32, device="cuda")
    a, b = (
        (x.T, normal("bfloat16", len(x), n)) if is_gradient else (x, normal("bfloat16", len(counts), n, k).mT)
    )

    def check(result: Any) -> None:
        for group, (i, j) in enumerate(pairwise(starts)):
            if is_gradient:
                require_close(result[group], x[i:j].T.double() @ b[i:j].double(), 2**-7)
            elif j > i:
                require_close(result[i:j], x[i:j].double() @ b[group].double(), 2**-7)

    peers: dict[str, Any] = {"torch._grouped_mm": partial(torch._grouped_mm, a, b, offsets[1:].clone())}
    return Case(partial(nk.grouped_matmul, a, b, offsets), peers, check, 2 * len(x) * k * n)


def _scaled(m: int, n: int, k: int, in_blocks: bool) -> Case:
    a, b = normal("float32", m, k).to(torch.float8_e4m3fn), normal("float32", n, k).to(torch.float8_e4m3fn).T
    shapes = ((m, k // 128), (k // 128, n // 128)) if in_blocks else ((m, 1), (1, n))
    scale_a, scale_b = (0.5 + torch.rand(shape, device="cuda") for shape in shapes)
    for_a, for_b = scale_a, scale_b
    if in_blocks:
        for_a, for_b = (
            scale_a.repeat_interleave(128, 1),
            scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1),
        )
    check = partial(require_close, expected=(a.double() * for_a) @ (b.double() * for_b), tolerance=2**-7)
    peer = partial(torch._scaled_mm, a, b, scale_a, scale_b, out_dtype=torch.bfloat16)
    case = Case(
        partial(nk.matmul, a, b, scale_a=scale_a, scale_b=scale_b),
        {"torch._scaled_mm": peer},
        check,
        2 * m * n * k,
    )
    if in_blocks:
        check = partial(require_close, expected=a.double() @ b.double(), tolerance=2**-7)
        return replace(case, peers={"ours unscaled": partial(nk.matmul, a, b)}, check_peer=check)
    return case


def _python_silu(x: Any) -> Any:
    return x / (1 + math.exp(-x))


def _activation(epilogue: Any, spread: float) -> Case:
    """The sums are about `spread` in size."""
    m, n, k = 8192, 14336, 4096
    a, b = normal("bfloat16", m, k), normal("bfloat16", n, k).T * (spread / math.sqrt(k))
    sums, function = (
        a.double() @ b.double(),
        getattr(torch.nn.functional, "gelu" if epilogue == "gelu" else "silu"),
    )
    check = partial(require_close, expected=function(sums), tolerance=2**-7)
    case = Case(
        partial(nk.matmul, a, b, epilogue=epilogue), {"bare cuBLAS": partial(torch.matmul, a, b)}, check
    )
    return replace(
        case, work=2 * m * n * k, check_peer=partial(require_close, expected=sums, tolerance=2**-6)
    )


def _row(
    group: str, floors: tuple[float, ...], name: object, make: Callable[..., Case], *args: Any, **named: Any
) -> Any:
    return f"{group}: {name}", lambda: replace(make(*args, **named), group=group, floors=floors)


def products(seed: int, each: int) -> Suite:
    for family in _FAMILIES:
        for problem in draws.matmul(seed, each):
            if problem.family == family:
                yield _row(
                    family, (0.85, 0.6) if family == "any wide" else (0.95, 0.7), problem, _matmul, problem
                )
    for group, floors in ("experts forward", (1.1, 0.9)), ("experts gradient", (1.0, 0.8)):
        for experts in draws.experts(seed, each):
            yield _row(group, floors, experts, _experts, experts, "gradient" in group)
    for m, n, k in (
        (64, 14336, 4096),
        (256, 4096, 14336),
        (1024, 4096, 4096),
        (2048, 7168, 5120),
        (8192, 14336, 4096),
    ):
        yield _row("row scales", (0.95, 0.85), f"{m}x{n}x{k}", _scaled, m, n, k, False)
        yield _row("block scales", (0.85,), f"{m}x{n}x{k}", _scaled, m, n, k, True)
    for name, epilogue in ("silu", "silu"), ("gelu", "gelu"), ("silu in Python", _python_silu):
        for spread in 1, 60:
            yield _row(
                "activations", (0.88, 0.88), f"{name}, sums of about {spread}", _activation, epilogue, spread
            )
    for arch in "sm_80", "sm_89":
        yield _row(
            "mma.sync",
            (0.55, 0.55),
            f"bfloat16 4096³, {arch}",
            plain,
            "bfloat16",
            4096,
            4096,
            4096,
            arch=arch,
        )
