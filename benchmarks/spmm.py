"""`nk.spmm` beside cuSPARSE, PyTorch's BSR, and dense cuBLAS on the same matrix."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp
import torch

import numba_kernels as nk

from . import cusparse
from .gemm import TOLERANCES, normal
from .timing import Case, Suite, require, require_close

_SIDE = 8192
_SIZES = (3, 8, 16, 32, 64, 128)


def _willing(peers: dict[str, Callable[[], Any]]) -> tuple[dict[str, Any], str]:
    """The peers that take this case, each made by its function; and a note of those that refuse."""
    made = {}
    for name, make in peers.items():
        try:
            (product := make())()
            made[name] = product
        except (RuntimeError, ValueError):
            continue
    return made, "".join(f"; {name} refused" for name in peers if name not in made)


def _in_both_orders(name: str, make: Callable[..., Any]) -> dict[str, Any]:
    return {f"{name} by {order}": partial(make, row_major=order == "rows") for order in ("rows", "columns")}


def random_blocks(kind: str, size: int, share: float, cols: int, group: str = "") -> Case:
    blocks = _SIDE // size
    slots, side = max(round(share * blocks), 1), blocks * size
    columns = torch.rand(blocks, blocks, device="cuda").argsort()[:, :slots].sort().values.int()
    values, b = normal(kind, side, slots * size), normal(kind, side, cols)
    stored = values.view(blocks, size, slots, size).swapaxes(1, 2)
    dense = values.new_zeros(blocks, blocks, size, size)
    dense[torch.arange(blocks, device="cuda")[:, None], columns] = stored
    dense = dense.swapaxes(1, 2).reshape(side, side)
    torch.cuda.synchronize()
    start = time.perf_counter()
    a = nk.BlockedEll(values, columns, (side, side), size)
    note = f"built in {(time.perf_counter() - start) * 1e3:.1f} ms"

    def bsr() -> Any:
        starts = torch.arange(blocks + 1, device="cuda", dtype=torch.int32) * slots
        matrix = torch.sparse_bsr_tensor(
            starts, columns.ravel(), stored.reshape(-1, size, size), (side, side)
        )
        return lambda: matrix @ b

    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    makers = _in_both_orders("cuSPARSE", partial(cusparse.blocked_ell, values, columns, size, b))
    peers, refusals = _willing(makers | {"PyTorch BSR": bsr, "dense cuBLAS": lambda: lambda: dense @ b})
    check = partial(require_close, expected=dense.double() @ b.double(), tolerance=2 * TOLERANCES[kind])
    product = partial(nk.spmm, a, b, precision="tf32" if kind == "tf32" else "ieee")
    return Case(product, peers, check, 2 * values.numel() * cols, note=note + refusals, group=group)


def real_matrix(path: Path) -> Case:
    """In the largest blocks, up to 8, that are at least half full. Of a complex matrix, the real part."""
    matrix = sp.csr_array(scipy.io.mmread(path, spmatrix=False).real, dtype=np.float64)
    choices = [nk.BlockedEll.from_scipy(matrix, size) for size in range(1, 9)]
    a = [a for a in choices if (a.columns >= 0).sum() * a.block_size**2 <= 2 * matrix.nnz][-1]
    size, (rows, inner) = a.block_size, matrix.shape
    values, columns = (torch.tensor(array, device="cuda") for array in (a.values, a.columns))
    padded = normal("float64", -(-inner // size) * size, 128)  # cuSPARSE takes only whole blocks
    a, b = nk.BlockedEll(values, columns, a.shape, size), padded[:inner]

    def blocked_ell(row_major: bool) -> Any:
        product = cusparse.blocked_ell(values, columns, size, padded, row_major)
        return lambda: product()[:rows]

    makers = _in_both_orders("Blocked-ELL", blocked_ell)
    arrays = [torch.tensor(array, device="cuda") for array in (matrix.indptr, matrix.indices, matrix.data)]
    for algorithm in cusparse.CSR_ALGORITHMS:
        makers |= _in_both_orders(f"CSR {algorithm}", partial(cusparse.csr, arrays, b, algorithm))
    peers, refusals = _willing(makers)
    host = b.cpu().numpy()
    expected, bound = (
        torch.tensor(array, device="cuda") for array in (matrix @ host, abs(matrix) @ abs(host))
    )

    def check(result: Any) -> None:
        require((abs(result - expected) <= 2**-46 * bound).all())

    note = f"block {size}{refusals}"
    return Case(lambda: a @ b, peers, check, 2 * matrix.nnz * 128, note=note, group="real matrices")


def spmm(data: Path | None) -> Suite:
    rows = [("float16", size, 0.1, 4096, "") for size in _SIZES]
    rows += [("float16", size, 0.5, 4096, "") for size in (32, 64)]
    rows += [("float16", size, 0.01, 4096, "1% kept") for size in _SIZES]
    rows += [("float16", size, 0.1, cols, f"{cols} columns") for cols in (8, 128) for size in _SIZES]
    rows += [("tf32", size, 0.1, 4096, "tf32") for size in _SIZES[2:]]
    for kind, size, share, cols, group in rows:
        name = f"{kind} block {size}, {share:.0%} kept, {cols} columns"
        yield name, partial(random_blocks, kind, size, share, cols, group)
    for path in sorted((data / "matrices").iterdir()) if data else ():
        yield f"float64 {path.name.partition('.')[0]}, 128 columns", partial(real_matrix, path)
