"""`nk.masked_spgemm` and the graph functions beside spla's scalar merge and GraphBLAS."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from cuda.bindings import driver as cu
from numba import cuda

import numba_kernels as nk
from numba_kernels import originals
from numba_kernels._runtime import driver

from . import graphs, suitesparse
from .device_graphs import Matrix, from_edges, lower_triangle, of_scipy, rmat_edges, rmat_symmetric
from .timing import Case, Suite, require


def _scalar_merge(a: Matrix, b: Matrix, mask: Matrix) -> Callable[[], Any]:
    """The fixed baseline: spla's method with a warp for each row. Do not tune it."""
    out, rows = torch.empty_like(mask.values), mask.shape[0]
    # Ours reads only the mask's pattern, so the merge must not pay for reading its values either.
    selected = mask.values.new_ones(1).expand(len(out))
    arrays = [cuda.as_cuda_array(array, sync=False) for array in (*a[:3], *b[:3], *mask[:2], selected, out)]

    def run() -> Any:
        originals.mxmT_masked[min(rows, 65536), (1, 32)](*arrays, np.float32(0), rows)
        return out

    return run


def product(a: Matrix, b: Matrix, mask: Matrix, with_graphblas: bool = False) -> Case:
    """SciPy checks a sample of entries; beyond it, every contestant must agree with the merge everywhere."""
    baseline, held = (
        _scalar_merge(a, b, mask),
        [nk.Csr(matrix.to_torch()) for matrix in (a, b, mask)[: 1 if a is b else 3]],
    )
    left, right, pattern = (
        (matrix.to_scipy() for matrix in (a, b, mask)) if a is not b else [a.to_scipy()] * 3
    )
    sample, everywhere = np.random.default_rng(1).integers(pattern.nnz, size=2000), baseline().cpu().numpy()
    rows = np.searchsorted(pattern.indptr, sample, side="right") - 1
    expected = left[rows].multiply(right[pattern.indices[sample]]).sum(axis=1)

    def check(result: Any) -> None:
        if isinstance(result, nk.Csr | torch.Tensor):
            values = result.to_scipy().data if isinstance(result, nk.Csr) else result.cpu().numpy()
            require(np.array_equal(values[sample], expected) and np.array_equal(values, everywhere))
        else:  # GraphBLAS leaves out the entries with no shared column
            require(np.array_equal(suitesparse.to_scipy(result).data, everywhere[everywhere != 0]))

    ours = partial(nk.masked_spgemm, *(held * 3)[:3], transpose_b=True)
    slow = suitesparse.peer(suitesparse.masked, lambda: pattern) if with_graphblas else {}
    return Case(ours, {"scalar merge": baseline}, check, note=f"{pattern.nnz:,} entries", slow_peers=slow)


def at_itself(build: Callable[[], Matrix], with_graphblas: bool = False) -> Case:
    low = build()
    return product(low, low, low, with_graphblas)


def _rmat(scale: int, by_degree: bool = True) -> Matrix:
    return lower_triangle(rmat_symmetric(scale), by_degree)


def _in_python(scale: int) -> Case:
    case = at_itself(partial(_rmat, scale))
    ring = nk.Semiring(lambda x, y: x + y, lambda x, y: x * y, 0, reorder=True)
    built_in: Any = case.ours
    case.ours, case.peers = partial(built_in, semiring=ring), {"the built-in": built_in}
    return case


def all_different(scale: int) -> Case:
    """Three directed graphs, cut to rectangles."""
    m, n, k = 1 << scale, 3 << scale - 2, 7 << scale - 3
    matrices = []
    for seed, shape in enumerate([(m, k), (n, k), (m, n)]):
        u, v = rmat_edges(scale, seed)
        inside = (u < shape[0]) & (v < shape[1])
        matrices.append(from_edges(u[inside], v[inside], shape))
    return product(matrices[0], matrices[1], matrices[2])


def _peak_bytes(function: Callable[[], Any]) -> int:
    """The most that our pool holds, counting what it cannot reuse; and that it takes from PyTorch."""
    torch.cuda.synchronize()
    pool, mark = driver.device(0)._pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    driver.check(cu.cuMemPoolTrimTo(pool, 0))
    driver.check(cu.cuMemPoolSetAttribute(pool, mark, cu.cuuint64_t(0)))
    torch.cuda.reset_peak_memory_stats()
    function()
    from_torch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return int(driver.check(cu.cuMemPoolGetAttribute(pool, mark))) + from_torch


def triangle_count(scale: int) -> Case:
    """Ours starts from PyTorch's symmetric CSR, and checks it. The merge is given the sorted triangle."""
    graph = rmat_symmetric(scale)
    low = lower_triangle(graph)
    low.values.fill_(1)
    baseline, ours = _scalar_merge(low, low, low), partial(nk.triangle_count, graph.to_torch())
    expected, size = int(baseline().sum(dtype=torch.int64)), sum(array.nbytes for array in graph[:3])
    note = f"{len(low.columns):,} edges"
    if scale >= 24:  # below that, what earlier rows have left in the pool would show
        note += f", peak memory {1 + _peak_bytes(ours) / size:.2f}x the CSR's, itself included"

    def check(result: Any) -> None:
        require((result if isinstance(result, int) else int(result.sum(dtype=torch.int64))) == expected)

    floors = {20: (4.5,), 22: (6.5,)}.get(scale, ())
    group = f"triangle_count R-MAT {scale}" if floors else ""
    return Case(ours, {"scalar merge": baseline}, check, note=note, group=group, floors=floors)


def small_triangle_count(build: Callable[[], sp.csr_array]) -> Case:
    """On the host's clock, which holds all of a call."""
    low = build()
    graph, expected = of_scipy(low + low.T).to_torch(), (low @ low.T).multiply(low).sum(dtype=np.int64)

    def ours() -> tuple[int, float]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        return nk.triangle_count(graph), time.perf_counter() - start

    return Case(ours, {}, lambda count: require(count == expected), note="wall clock", own_rounds=51)


def _real_graph(build: Callable[[], sp.csr_array]) -> Case:
    return replace(at_itself(lambda: of_scipy(build())), group="real graphs", floors=(1.0, 0.7))


def k_truss(scale: int, k: int, with_graphblas: bool = True) -> Case:
    """Every edge that we keep must have its true support, and enough; GraphBLAS must keep the very same."""
    graph = rmat_symmetric(scale)
    ours = partial(nk.k_truss, graph.to_torch(), k)

    def as_matrix(result: Any) -> Matrix:
        return Matrix(result.crow_indices(), result.col_indices(), result.values(), graph.shape)

    def check(result: Any) -> None:
        if isinstance(result, torch.Tensor):
            kept = as_matrix(result)
            ones = kept._replace(values=torch.ones_like(kept.values, dtype=torch.float32))
            require(kept.values.min() >= k - 2 and (_scalar_merge(ones, ones, ones)() == kept.values).all())
        else:
            require(not (suitesparse.to_scipy(result) != as_matrix(ours()).to_scipy()).nnz)

    slow = suitesparse.peer(suitesparse.k_truss, graph.to_scipy, k) if with_graphblas else {}
    return Case(ours, {}, check, note=f"{len(ours().values()) // 2:,} edges stay", slow_peers=slow)


def masked(data: Path | None) -> Suite:
    for scale in (18, 20, 22):
        yield f"R-MAT {scale}", partial(at_itself, partial(_rmat, scale), True)
    yield "R-MAT 20, a semiring in Python", partial(_in_python, 20)
    yield "R-MAT 20, unsorted", partial(at_itself, partial(_rmat, 20, False))
    yield "R-MAT 18, three different matrices", partial(all_different, 18)
    yield "mesh 2048x2048", partial(at_itself, lambda: of_scipy(graphs.mesh(2048)))
    for name, build in graphs.files(data):
        yield name, partial(_real_graph, build)
        yield f"triangle_count {name}", partial(small_triangle_count, build)
    for scale in (20, 22, 24):
        yield f"triangle_count R-MAT {scale}", partial(triangle_count, scale)
    for k in (5, 50):
        yield f"k_truss R-MAT 18, k = {k}", partial(k_truss, 18, k)
