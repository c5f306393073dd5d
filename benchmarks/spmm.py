"""`nk.spmm` and `nk.sddmm` beside cuSPARSE, PyTorch's BSR, and dense cuBLAS on the same matrix."""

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


def random_matrix(kind: str, size: int, share: float, shape: tuple[int, int]) -> tuple[Any, Any]:
    """`values` and `columns`, with as many random blocks in each block row."""
    block_rows, block_cols = shape[0] // size, shape[1] // size
    slots = max(round(share * block_cols), 1)
    columns = torch.rand(block_rows, block_cols, device="cuda").argsort()[:, :slots].sort().values.int()
    return normal(kind, shape[0], slots * size), columns


def _places(columns: Any) -> tuple[Any, Any]:
    return torch.arange(len(columns), device=columns.device)[:, None], columns.long()


def _as_blocks(matrix: Any, size: int) -> Any:
    return matrix.unflatten(1, (-1, size)).unflatten(0, (-1, size)).swapaxes(1, 2)


def spread(values: Any, columns: Any, cols: int) -> Any:
    """The dense form of a matrix that has no padding."""
    dense, size = values.new_zeros(len(values), cols), len(values) // len(columns)
    _as_blocks(dense, size)[_places(columns)] = _as_blocks(values, size)
    return dense


def picked(dense: Any, columns: Any) -> Any:
    """The reverse of `spread`."""
    return (
        _as_blocks(dense, len(dense) // len(columns))[_places(columns)].swapaxes(1, 2).reshape(len(dense), -1)
    )


def random_blocks(
    kind: str, size: int, share: float, cols: int, group: str = "", shape: Any = None, with_bsr: bool = True
) -> Case:
    shape = shape or (_SIDE // size * size,) * 2
    (values, columns), b = random_matrix(kind, size, share, shape), normal(kind, shape[1], cols)
    (blocks, slots), dense = columns.shape, spread(values, columns, shape[1])
    torch.cuda.synchronize()
    start = time.perf_counter()
    a = nk.BlockedEll(values, columns, shape, size)
    note = f"built in {(time.perf_counter() - start) * 1e3:.1f} ms"

    def bsr() -> Any:
        starts = torch.arange(blocks + 1, device="cuda", dtype=torch.int32) * slots
        matrix = torch.sparse_bsr_tensor(
            starts, columns.ravel(), _as_blocks(values, size).reshape(-1, size, size), shape
        )
        return lambda: matrix @ b

    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    makers = _in_both_orders("cuSPARSE", partial(cusparse.blocked_ell, values, columns, size, b))
    makers |= {"PyTorch BSR": bsr} if with_bsr else {}
    peers, refusals = _willing(makers | {"dense cuBLAS": lambda: lambda: dense @ b})
    check = partial(require_close, expected=dense.double() @ b.double(), tolerance=2 * TOLERANCES[kind])
    product = partial(nk.spmm, a, b, precision="tf32" if kind == "tf32" else "ieee")
    return Case(product, peers, check, 2 * values.numel() * cols, note=note + refusals, group=group)


def sampled(kind: str, size: int, share: float, depth: int, by_columns: bool) -> Case:
    """`sddmm` beside the whole dense product, whose blocks are picked out only for the check."""
    values, columns = random_matrix(kind, size, share, (_SIDE, _SIDE))
    pattern = nk.BlockedEll(values, columns, (_SIDE, _SIDE), size)
    x, y = (normal(kind, depth, _SIDE).T if by_columns else normal(kind, _SIDE, depth) for _ in "xy")
    torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
    check = partial(
        require_close, expected=picked(x.double() @ y.double().T, columns), tolerance=2 * TOLERANCES[kind]
    )
    return Case(
        lambda: nk.sddmm(pattern, x, y).values,
        {"dense cuBLAS": lambda: x @ y.T},
        check,
        2 * values.numel() * depth,
        group="sddmm",
        check_peer=lambda whole: check(picked(whole, columns)),
    )


def real_matrix(path: Path, cols: int) -> Case:
    """In blocks of the size that "auto" takes. Of a complex matrix, the real part."""
    matrix = sp.csr_array(scipy.io.mmread(path, spmatrix=False).real, dtype=np.float64)
    a = nk.BlockedEll.from_scipy(matrix)
    size, (rows, inner) = a.block_size, matrix.shape
    values, columns = (torch.tensor(array, device="cuda") for array in (a.values, a.columns))
    padded = normal("float64", -(-inner // size) * size, cols)  # cuSPARSE takes only whole blocks
    a, b = nk.BlockedEll(values, columns, a.shape, size), padded[:inner]

    def blocked_ell(row_major: bool) -> Any:
        product = cusparse.blocked_ell(values, columns, size, padded, row_major)
        return lambda: product()[:rows]

    makers = _in_both_orders("Blocked-ELL", blocked_ell)
    arrays = [torch.tensor(array, device="cuda") for array in (matrix.indptr, matrix.indices, matrix.data)]
    for algorithm in cusparse.CSR_ALGORITHMS:
        makers |= _in_both_orders(f"CSR {algorithm}", partial(cusparse.csr, arrays, b, algorithm))
    for algorithm in cusparse.VECTOR_ALGORITHMS if cols == 1 else ():
        makers[f"CSR SpMV {algorithm}"] = partial(cusparse.csr_times_vector, arrays, b, algorithm)
    peers, refusals = _willing(makers)
    host = b.cpu().numpy()
    expected, bound = (
        torch.tensor(array, device="cuda") for array in (matrix @ host, abs(matrix) @ abs(host))
    )

    def check(result: Any) -> None:
        require((abs(result.reshape(rows, cols) - expected) <= 2**-46 * bound).all())

    given = b[:, 0] if cols == 1 else b
    return Case(lambda: a @ given, peers, check, 2 * matrix.nnz * cols, note=f"block {size}{refusals}")


def spmm(data: Path | None) -> Suite:
    rows = [("float16", size, 0.1, 4096, "") for size in _SIZES]
    rows += [("float16", size, 0.5, 4096, "") for size in (32, 64)]
    rows += [("float16", size, 0.01, 4096, "1% kept") for size in _SIZES]
    rows += [("float16", size, 0.1, cols, f"{cols} columns") for cols in (8, 128) for size in _SIZES]
    rows += [("tf32", size, 0.1, 4096, "tf32") for size in _SIZES[2:]]
    for kind, size, share, cols, group in rows:
        name = f"{kind} block {size}, {share:.0%} kept, {cols} columns"
        yield name, partial(random_blocks, kind, size, share, cols, group)
    for size in _SIZES[2:]:
        for depth, by_columns in (128, False), (4096, False), (4096, True):
            name = f"sddmm float16 block {size}, 10% kept, depth {depth}{' by columns' * by_columns}"
            yield name, partial(sampled, "float16", size, 0.1, depth, by_columns)
