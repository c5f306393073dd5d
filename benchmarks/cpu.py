"""The suites without a GPU: the CPU backend beside NumPy and SciPy, and GraphBLAS where it is installed."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import scipy.special

import numba_kernels as nk

from . import graphs
from .timing import Case, Suite, require_close


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng().standard_normal(shape, np.float32)


def _case(ours: Any, peers: dict[str, Any], expected: np.ndarray, work: float) -> Case:
    return Case(ours, peers, partial(require_close, expected=expected, tolerance=2**-15), work, "GFLOP/s")


def gemm(data: Path | None) -> Suite:
    def make(n: int) -> Case:
        a, b = _normal(n, n), _normal(n, n)
        return _case(lambda: nk.matmul(a, b), {"NumPy": lambda: a @ b}, a.astype(float) @ b, 2 * n**3)

    for n in (256, 1024):
        yield f"float32 {n}x{n}x{n}", partial(make, n)


def attention(data: Path | None) -> Suite:
    def plain(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> Any:
        return scipy.special.softmax(q @ k.mT * q.shape[-1] ** -0.5, axis=-1) @ v

    def make(length: int) -> Case:
        q, k, v = (_normal(4, length, 64) for _ in range(3))
        peers = {"NumPy": lambda: plain(q, k, v)}
        return _case(lambda: nk.attention(q, k, v), peers, plain(q.astype(float), k, v), 4 * q.size * length)

    for length in (512, 2048):
        yield f"forward float32 D64 L{length}", partial(make, length)


def spmm(data: Path | None) -> Suite:
    def make(size: int) -> Case:
        pattern = sp.random_array((2048 // size,) * 2, density=0.1, format="csr", rng=0)
        bsr = sp.bsr_array(
            (_normal(pattern.nnz, size, size), pattern.indices, pattern.indptr), (2048 // size * size,) * 2
        )
        a, b = nk.BlockedEll.from_scipy(bsr, size), _normal(bsr.shape[1], 128)
        return _case(lambda: a @ b, {"SciPy BSR": lambda: bsr @ b}, bsr @ b.astype(float), 2 * bsr.nnz * 128)

    for size in (3, 16, 64):
        yield f"float32 block {size}, 10% kept, 128 columns", partial(make, size)


def _graphblas(low: sp.csr_array) -> Callable[[], Any]:
    import graphblas

    matrix = graphblas.io.from_scipy_sparse(low)
    return lambda: (matrix @ matrix.T).new(mask=matrix.S)


def masked(data: Path | None) -> Suite:
    def make(build: Callable[[], sp.csr_array]) -> Case:
        low = build()
        peers = {"SciPy": lambda: (low @ low.T).multiply(low)}
        expected = peers["SciPy"]()
        if find_spec("graphblas"):
            peers["GraphBLAS"] = _graphblas(low)

        def check(result: Any) -> None:
            if not sp.issparse(result):
                result = sp.csr_array(result.to_csr()[::-1], low.shape)
            if (result != expected).nnz:
                raise AssertionError("wrong result")

        return Case(lambda: nk.masked_spgemm(low, low, low, transpose_b=True), peers, check)

    yield "R-MAT 14", partial(make, partial(graphs.rmat, 14))
    for name, build in graphs.files(data):
        yield name, partial(make, build)
