"""`nk.matmul` beside cuBLAS, through PyTorch."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

import numba_kernels as nk

from .timing import Case, Suite, require_close

TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-9, "tf32": 2**-8, "float32": 2**-15, "float64": 2**-44}
_SHAPES = [(n, n, n) for n in (1024, 2048, 4096, 8192)]
_SHAPES += [(8192, 14336, 4096), (8192, 4096, 14336), (16, 4096, 4096), (128, 14336, 4096), (256, 256, 65536)]
_SHAPES += [(4100, 4104, 4088)]


def normal(kind: str, *shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=getattr(torch, "float32" if kind == "tf32" else kind))


def _case(
    kind: str, m: int, n: int, k: int, order: str = "NN", batch: int = 1, arch: str | None = None
) -> Case:
    a = normal(kind, batch, m, k) if order[0] == "N" else normal(kind, batch, k, m).mT
    b = normal(kind, batch, k, n) if order[1] == "N" else normal(kind, batch, n, k).mT
    a, b = a.squeeze(0), b.squeeze(0)
    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    expected = a.double() @ b.double()

    def ours() -> Any:
        with nk.using(arch=arch):
            return nk.matmul(a, b, precision="tf32" if kind == "tf32" else "ieee")

    # cuBLAS may add the parts of a split k in 16 bits, which costs it a little more than one rounding.
    check = partial(require_close, expected=expected, tolerance=2 * TOLERANCES[kind])
    group = "16-bit floats" if a.itemsize == 2 and not arch else ""
    return Case(ours, {"cuBLAS": lambda: a @ b}, check, 2 * batch * m * n * k, group=group)


def gemm(data: Path | None) -> Suite:
    yield "bfloat16 4096x4096x4096 mma.sync", partial(_case, "bfloat16", 4096, 4096, 4096, arch="sm_80")
    for kind in ("bfloat16", "float16"):
        for m, n, k in _SHAPES:
            yield f"{kind} {m}x{n}x{k}", partial(_case, kind, m, n, k)
        yield f"{kind} 64 of 1024x1024x1024", partial(_case, kind, 1024, 1024, 1024, batch=64)
        for order in ("NT", "TN", "TT"):
            yield f"{kind} 4096x4096x4096 {order}", partial(_case, kind, 4096, 4096, 4096, order)
    for kind, order in (("tf32", "NT"), ("float32", "NN"), ("float64", "NN")):
        yield f"{kind} 4096x4096x4096 {order}", partial(_case, kind, 4096, 4096, 4096, order)
