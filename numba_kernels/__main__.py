"""Run the four operations, check each against NumPy or SciPy, and print backend, kernel, error and time."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

import numba_kernels as nk
from numba_kernels._sparse.files import read_matrix

# A name, the call, its largest error given its result, and the error allowed.
Check = tuple[str, Callable[[], Any], Callable[[Any], float], float]
_rng = np.random.default_rng(0)


def _error(result: Any, expected: Any) -> float:
    """The largest difference, relative to the largest expected value."""
    return float(np.abs(result - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1))


def _dense_checks(n: int) -> Iterator[Check]:
    a, b = _rng.standard_normal((2, n, n)).astype(np.float16)
    yield (
        f"matmul, float16 {n} x {n}",
        lambda: nk.matmul(a, b),
        lambda c: _error(c, a.astype(float) @ b),
        2**-10,
    )

    q, k, v = _rng.standard_normal((3, 2, n, 64)).astype(np.float16)
    weights = np.exp(q.astype(float) @ k.mT / 8) * np.tri(n)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    yield (
        f"attention, float16, {n} tokens",
        lambda: nk.attention(q, k, v, causal=True),
        lambda o: _error(o, expected),
        2**-9,
    )


def _row_products(a: sp.csr_array, mask: sp.csr_array) -> np.ndarray:
    """a @ a.T at the mask's entries, a slice at a time: the whole product may not fit in memory."""
    rows, cols = mask.tocoo().coords
    pieces = [slice(start, start + 20_000) for start in range(0, mask.nnz, 20_000)]
    return np.concatenate(
        [np.zeros(0), *(a[rows[piece]].multiply(a[cols[piece]]).sum(axis=1) for piece in pieces)]
    )


def _sparse_checks(matrix: sp.csr_array, block: int, dtype: Any) -> Iterator[Check]:
    a, b = (
        nk.BlockedEll.from_scipy(matrix, block).astype(dtype),
        _rng.standard_normal((matrix.shape[1], 32)).astype(dtype),
    )
    allowed = 2**-10 if dtype == np.float16 else 1e-12
    yield (
        f"spmm, {a.dtype}, block {block}",
        lambda: a @ b,
        lambda c: _error(c, matrix @ b.astype(matrix.dtype)),
        allowed,
    )

    square = matrix.shape[0] == matrix.shape[1]
    mask = matrix if square else sp.eye_array(matrix.shape[0], format="csr")
    yield (
        f"masked_spgemm, {mask.nnz:,} entries",
        lambda: nk.masked_spgemm(matrix, matrix, mask, transpose_b=True),
        lambda c: _error(c.data, _row_products(matrix, mask)),
        1e-12,
    )
    if square:
        edges = sp.csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape)
        low = sp.tril(edges + edges.T, -1, format="csr").astype(float)
        count = int(_row_products(low, low).sum())
        yield (
            f"triangle_count = {count:,}",
            lambda: nk.triangle_count(matrix),
            lambda found: abs(found - count),
            0,
        )


def _example_checks(n: int) -> Iterator[Check]:
    yield from _dense_checks(n)
    blocks = sp.random_array((n // 16,) * 2, density=0.1, rng=0) + sp.eye_array(n // 16)
    yield from _sparse_checks(
        sp.csr_array(sp.kron(blocks != 0, _rng.integers(1, 9, (16, 16)) / 8)), 16, np.float16
    )


def _file_checks(path: str) -> Iterator[Check]:
    matrix = read_matrix(path)
    print(f"{path}: {matrix.shape[0]:,} x {matrix.shape[1]:,}, {matrix.nnz:,} entries\n")
    matrix = matrix.astype(np.result_type(matrix.dtype, float))
    # Blocks pay only where they are mostly full; a graph's are not.
    entries = matrix.tocoo()
    blocks = sp.csr_array((np.ones(matrix.nnz), (entries.row // 4, entries.col // 4)), matrix.shape).nnz
    yield from _sparse_checks(matrix, 4 if matrix.nnz > 6 * blocks else 1, matrix.dtype)


def _run(name: str, call: Callable[[], Any], error_of: Callable[[Any], float], allowed: float) -> bool:
    with nk.trace() as trace:
        error = error_of(call())
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    main = [
        launch
        for launch in trace.launches
        if launch.kernel.startswith(("gemm", "attention", "spmm", "masked", "wedges_close"))
    ]
    kernels, backend = (
        ", ".join(dict.fromkeys(launch.kernel for launch in main)),
        main[0].backend if main else "-",
    )
    verdict = "ok" if error <= allowed else "WRONG"
    print(f"{name:36} {backend:8} {kernels:28} {error:8.1e} {seconds * 1e3:8.2f} ms  {verdict}", flush=True)
    return error <= allowed


def main() -> int:
    parser = argparse.ArgumentParser("python -m numba_kernels", description=__doc__)
    parser.add_argument(
        "file", nargs="?", help="an edge list or a Matrix Market file, for the sparse operations"
    )
    path = parser.parse_args().file
    try:
        print(info := nk.info(), end="\n\n")
        checks = list(
            _file_checks(path) if path else _example_checks(32 if info["backend"] == "sim" else 512)
        )
        print(f"{'operation':36} {'backend':8} {'kernel':28} {'error':>8} {'time':>11}")
        passed = [_run(*check) for check in checks]
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print("\nThe time is that of a second call on host arrays, with any copies to and from the GPU.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
