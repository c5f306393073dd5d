"""The suites without a GPU: the CPU backend beside NumPy and SciPy, and GraphBLAS where it is installed."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse as sp
import scipy.sparse.linalg
import scipy.special
from scipy.sparse import csgraph

import numba_kernels as nk

from . import csr_inputs, graphs, suitesparse
from .timing import Case, Suite, require, require_close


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


def products(seed: int, each: int) -> Suite:
    """One row of input on a 16-bit weight, as in decoding. NumPy has no fast product of those to compare."""

    def make(kind: str) -> Case:
        import torch

        x, weight = (torch.from_numpy(_normal(rows, 4096)).to(getattr(torch, kind)) for rows in (1, 4096))
        check = partial(require_close, expected=x.double() @ weight.double().T, tolerance=2**-7)
        return Case(
            lambda: nk.matmul(x, weight.T), {"PyTorch": lambda: x @ weight.T}, check, weight.nbytes, "GB/s"
        )

    for kind in ("bfloat16", "float16") if find_spec("torch") else ():
        yield f"{kind} 1x4096x4096 NT", partial(make, kind)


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


def blocked(seed: int, each: int, data: Path | None) -> Suite:
    def solve(path: Path) -> Case:
        """With a Jacobi preconditioner. Both sides have converted their matrix beforehand."""
        matrix = sp.csr_array(scipy.io.mmread(path, spmatrix=False))
        a, b = nk.BlockedEll.from_scipy(matrix), matrix @ np.ones(matrix.shape[0])

        def by_cg(operand: Any) -> Any:
            return scipy.sparse.linalg.cg(operand, b, rtol=1e-10, M=sp.diags_array(1 / operand.diagonal()))[0]

        def check(x: np.ndarray) -> None:
            require(np.linalg.norm(matrix @ x - b) <= 2e-10 * np.linalg.norm(b))

        peers: dict[str, Any] = {"SciPy CSR": partial(by_cg, matrix)}
        return Case(partial(by_cg, a), peers, check, note=f"block {a.block_size}", group="cg", floors=(1.0,))

    for path in (data / "matrices").glob("bcsstk16.*") if data else ():
        yield "cg: bcsstk16", partial(solve, path)


def masked(data: Path | None) -> Suite:
    def make(build: Callable[[], sp.csr_array]) -> Case:
        low = build()
        peers = {"SciPy": lambda: (low @ low.T).multiply(low)}
        expected = peers["SciPy"]()

        def check(result: Any) -> None:
            require(not ((result if sp.issparse(result) else suitesparse.to_scipy(result)) != expected).nnz)

        peers |= suitesparse.peer(suitesparse.masked, lambda: low)
        return Case(lambda: nk.masked_spgemm(low, low, low, transpose_b=True), peers, check)

    def count(build: Callable[[], sp.csr_array]) -> Case:
        """Both sides start from the symmetric graph, shuffled."""
        low = build()
        order = np.random.default_rng(0).permutation(low.shape[0])
        graph = sp.csr_array(low + low.T)[order][:, order].sorted_indices()
        expected = int(nk.masked_spgemm(low, low, low, transpose_b=True).data.sum(dtype=np.int64))
        peers = suitesparse.peer(suitesparse.triangle_count, lambda: graph)
        return Case(
            lambda: nk.triangle_count(graph),
            peers,
            lambda result: require(result == expected),
            group="triangle_count",
        )

    yield "R-MAT 14", partial(make, partial(graphs.rmat, 14))
    for name, build in graphs.files(data):
        yield name, partial(make, build)
    for scale in (16, 18):
        yield f"triangle_count R-MAT {scale}", partial(count, partial(graphs.rmat, scale))
    for name, build in graphs.files(data):
        yield f"triangle_count {name}", partial(count, build)


def csr(data: Path | None) -> Suite:
    """Ours has a `Csr`, which like SciPy's own matrix is not checked in each call."""

    def times_dense(build: Callable[[], sp.csr_array], cols: int) -> Case:
        a = build()
        b = csr_inputs.whole_numbers(a.shape[1], *[cols] * (cols > 1))
        ours, expected = partial(nk.spmm, nk.Csr(a), b), a @ b
        check = lambda result: require(np.array_equal(result, expected))  # noqa: E731
        return Case(ours, {"SciPy": lambda: a @ b}, check, group="spmm", floors=(1.0, 0.5))

    def sampled(build: Callable[[], sp.csr_array], width: int) -> Case:
        a = build()
        (rows, cols), (x, y) = a.tocoo().coords, csr_inputs.whole_numbers(2, a.shape[0], width)
        peers = {"NumPy": lambda: np.einsum("ij,ij->i", x[rows], y[cols])}
        expected = peers["NumPy"]()

        def check(result: Any) -> None:
            require(np.array_equal(result.data if isinstance(result, nk.Csr) else result, expected))

        return Case(partial(nk.sddmm, nk.Csr(a), x, y), peers, check, group="sddmm", floors=(1.0, 0.5))

    def squared(build: Callable[[], sp.csr_array]) -> Case:
        held, expected = nk.Csr(a := build()), a @ a

        def check(result: Any) -> None:
            require(not ((result.to_scipy() if isinstance(result, nk.Csr) else result) != expected).nnz)

        peers = {"SciPy, unsorted": lambda: a @ a}
        return Case(lambda: held @ held, peers, check, group="spgemm", floors=(1.0, 0.5))

    for name, build in csr_inputs.mesh_and_files(32, data):
        for cols in (1, 16, 128):
            yield f"spmm {name}, {cols} columns", partial(times_dense, build, cols)
        yield f"sddmm {name}, width 32", partial(sampled, build, 32)
        yield f"spgemm {name}", partial(squared, build)


def searches(data: Path | None) -> Suite:
    def make(build: Callable[[], sp.csr_array], counts_hops: bool) -> Case:
        a = build().astype(np.float64)
        peers = {"SciPy's Dijkstra": lambda: csgraph.dijkstra(a, indices=0, unweighted=counts_hops)}
        ours, expected = (
            partial(nk.bfs if counts_hops else nk.shortest_paths, nk.Csr(a), 0),
            peers["SciPy's Dijkstra"](),
        )
        return Case(
            ours, peers, lambda result: require((np.where(result < 0, np.inf, result) == expected).all())
        )

    for name, build in csr_inputs.mesh_and_files(32, data):
        yield f"bfs {name}", partial(make, build, True)
        yield f"shortest_paths {name}", partial(make, build, False)


def calls(data: Path | None) -> Suite:
    """The host's cost of a launch means nothing without a GPU."""
    yield from ()


models = layers = jitted = calls


def drawn(seed: int, each: int) -> Suite:
    """The drawn problems are sized for a GPU."""
    yield from ()
