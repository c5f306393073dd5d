"""`nk.spmm` beside cuSPARSE's Blocked-ELL, and dense cuBLAS on the same matrix."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

import numba_kernels as nk

from . import cusparse
from .gemm import TOLERANCES, normal
from .timing import Case, Suite, require_close

_SIDE = 8192


def _case(kind: str, size: int, share: float, cols: int) -> Case:
    blocks = _SIDE // size
    slots, side = max(round(share * blocks), 1), blocks * size
    columns = torch.rand(blocks, blocks, device="cuda").argsort()[:, :slots].sort().values.int()
    values, b = normal(kind, side, slots * size), normal(kind, side, cols)
    dense = values.new_zeros(blocks, blocks, size, size)
    dense[torch.arange(blocks, device="cuda")[:, None], columns] = values.view(
        blocks, size, slots, size
    ).swapaxes(1, 2)
    dense = dense.swapaxes(1, 2).reshape(side, side)
    a = nk.BlockedEll(values, columns, (side, side), size)
    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    peers: dict[str, Any] = {
        "cuSPARSE by rows": cusparse.blocked_ell(values, columns, size, b, row_major=True),
        "cuSPARSE by columns": cusparse.blocked_ell(values, columns, size, b, row_major=False),
        "dense cuBLAS": lambda: dense @ b,
    }
    check = partial(require_close, expected=dense.double() @ b.double(), tolerance=2 * TOLERANCES[kind])
    precision = "tf32" if kind == "tf32" else "ieee"
    return Case(lambda: nk.spmm(a, b, precision=precision), peers, check, 2 * values.numel() * cols)


def spmm(data: Path | None) -> Suite:
    rows = [("float16", size, 0.1, 4096) for size in (3, 8, 16, 32, 64, 128)]
    rows += [("float16", size, 0.5, 4096) for size in (32, 64)]
    rows += [("tf32", size, 0.1, 4096) for size in (32, 64)]
    for kind, size, share, cols in rows:
        yield (
            f"{kind} block {size}, {share:.0%} kept, {cols} columns",
            partial(_case, kind, size, share, cols),
        )
