"""`nk.matmul` beside cuBLAS, through PyTorch."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

import numba_kernels as nk
from numba_kernels._runtime import ARCHITECTURES

from .timing import Case, Suite, require_close

TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-9, "tf32": 2**-8, "float32": 2**-15, "float64": 2**-44}
TOLERANCES |= {"complex64": TOLERANCES["float32"], "complex128": TOLERANCES["float64"]}
_SHAPES = [(n, n, n) for n in (1024, 2048, 4096, 8192)]
_SHAPES += [(8192, 14336, 4096), (8192, 4096, 14336), (16, 4096, 4096), (128, 14336, 4096), (256, 256, 65536)]
_SHAPES += [(4100, 4104, 4088)]
# The cost model was not fitted to these.
_NEIGHBOURS = [
    (1200, 1104, 896),
    (2304, 1792, 2560),
    (5000, 6000, 3000),
    (24, 5120, 3584),
    (200, 11008, 4096),
]
_NEIGHBOURS += [(320, 192, 50000), (4096, 4095, 4097)]


def normal(kind: str, *shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=getattr(torch, "float32" if kind == "tf32" else kind))


def plain(
    kind: str,
    m: int,
    n: int,
    k: int,
    order: str = "NN",
    batch: int = 1,
    arch: str | None = None,
    group: str = "",
) -> Case:
    a = normal(kind, batch, m, k) if order[0] == "N" else normal(kind, batch, k, m).mT
    b = normal(kind, batch, k, n) if order[1] == "N" else normal(kind, batch, n, k).mT
    a, b = a.squeeze(0), b.squeeze(0)
    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    exact = torch.complex128 if a.is_complex() else torch.float64
    expected = a.to(exact) @ b.to(exact)

    def ours() -> Any:
        with nk.using(arch=arch):
            return nk.matmul(a, b, precision="tf32" if kind == "tf32" else "ieee")

    # cuBLAS may add the parts of a split k in 16 bits, which costs it a little more than one rounding.
    check = partial(require_close, expected=expected, tolerance=2 * TOLERANCES[kind])
    group = group or ("16-bit floats" if a.itemsize == 2 and not arch else "")
    return Case(
        ours, {"cuBLAS": lambda: a @ b}, check, (8 if a.is_complex() else 2) * batch * m * n * k, group=group
    )


def _bytes(kind: str, n: int) -> Case:
    """int8 and float8, with k along the rows of both."""
    a, b = (
        (normal("float32", n, n) * (24 if kind == "int8" else 1)).to(getattr(torch, kind)) for _ in range(2)
    )
    one = torch.ones((), device="cuda")
    peer = (
        partial(torch._int_mm, a, b.T)
        if kind == "int8"
        else partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    )
    check = partial(
        require_close, expected=a.double() @ b.double().T, tolerance=0 if kind == "int8" else 2**-7
    )
    return Case(lambda: nk.matmul(a, b.T), {"cuBLAS": peer}, check, 2 * n**3)


def _fused(m: int, n: int, k: int) -> Case:
    a, b, bias = normal("bfloat16", m, k), normal("bfloat16", k, n), normal("bfloat16", n)
    expected = torch.addmm(bias.double(), a.double(), b.double()).relu().square()
    ours = partial(nk.matmul, a, b, bias=bias, epilogue=lambda x: max(x, 0) ** 2)
    peers = {"eager PyTorch": lambda: torch.addmm(bias, a, b).relu().square()}
    return Case(ours, dict(peers), partial(require_close, expected=expected, tolerance=2**-6), 2 * m * n * k)


def gemm(data: Path | None) -> Suite:
    for arch in ("sm_100", "sm_80"):  # the first has an H100's shared memory
        if (
            ARCHITECTURES[arch].shared_bytes
            <= torch.cuda.get_device_properties().shared_memory_per_block_optin
        ):
            yield (
                f"bfloat16 4096x4096x4096 mma.sync, {arch} plan",
                partial(plain, "bfloat16", 4096, 4096, 4096, arch=arch),
            )
    for kind in ("bfloat16", "float16"):
        for m, n, k in _SHAPES:
            yield f"{kind} {m}x{n}x{k}", partial(plain, kind, m, n, k)
        yield f"{kind} 64 of 1024x1024x1024", partial(plain, kind, 1024, 1024, 1024, batch=64)
        for order in ("NT", "TN", "TT"):
            yield f"{kind} 4096x4096x4096 {order}", partial(plain, kind, 4096, 4096, 4096, order)
    for kind, order in (
        ("tf32", "NT"),
        ("tf32", "NN"),
        ("float32", "NN"),
        ("float64", "NN"),
        ("complex64", "NN"),
        ("complex128", "NN"),
    ):
        yield f"{kind} 4096x4096x4096 {order}", partial(plain, kind, 4096, 4096, 4096, order)
    for kind in ("int8", "float8_e4m3fn"):
        yield f"{kind} 4096x4096x4096 NT", partial(_bytes, kind, 4096)
    yield "bfloat16 8192x14336x4096, bias and relu squared", partial(_fused, 8192, 14336, 4096)
    for m, n, k in _NEIGHBOURS:
        yield f"neighbour {m}x{n}x{k}", partial(plain, "bfloat16", m, n, k, group="neighbouring shapes")
