"""The graph functions that are built on CSR products, beside SciPy, CuPy and cuSPARSE."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import csgraph

import numba_kernels as nk

from . import csr_inputs, cusparse
from .csr import Build, held, in_cupy, uploaded
from .device_graphs import rmat_symmetric
from .timing import Case, Suite, require


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else torch.as_tensor(array, device="cuda").cpu().numpy()


def bfs(build: Build, against_products: bool) -> Case:
    """Right hops differ by at most 1 along an edge, and fall by 1 along some edge of each reached vertex."""
    matrix, graph = held(build)
    source = int(matrix.starts.diff().argmax()) if against_products else 0
    rows, cols = torch.repeat_interleave(matrix.starts.diff()).long(), matrix.columns

    def check(result: Any) -> None:
        hops = torch.as_tensor(result, device="cuda").long()
        hops = torch.where(hops < 0, 2**40, hops)
        nearest = torch.full_like(hops, 2**40).scatter_reduce(0, rows, hops[cols] + 1, "amin")
        nearest[source] = 0
        require(torch.equal(hops, nearest))

    ours, peers, slow = partial(nk.bfs, graph, source), dict[str, Callable[[], Any]](), {}
    if against_products:
        product = cusparse.csr_vector(list(matrix[:3]), matrix.values.new_ones(matrix.shape[1]), 1)
        peers["three cuSPARSE products"] = lambda: [product() for _ in range(3)]
    else:
        on_host = matrix.to_scipy().astype(np.float64)  # or SciPy converts it in each call
        slow["SciPy"] = lambda: csgraph.breadth_first_order(on_host, source)
    return Case(
        ours, peers, check, slow_peers=slow, check_peer=lambda _: None, group="bfs", floors=(1.0, 1.0)
    )


def shortest_paths(scale: int) -> Case:
    matrix = rmat_symmetric(scale)
    matrix.values.uniform_(0, 1)
    source, on_host = int(matrix.starts.diff().argmax()), matrix.to_scipy().astype(np.float64)
    ours = partial(nk.shortest_paths, nk.Csr(matrix.to_torch()), source)
    found = _on_host(ours())
    return Case(
        ours,
        {},
        lambda result: require(np.array_equal(_on_host(result), found)),
        slow_peers={"SciPy's Dijkstra": lambda: csgraph.dijkstra(on_host, indices=source)},
        group="shortest_paths",
        floors=(30,),
    )


def _pagerank_loop(xp: Any, a: Any, turned: Any, tol: float) -> Any:
    count, weights = a.shape[0], a @ xp.ones(a.shape[0])
    ranks, is_dangling, inverse = (
        xp.full(count, 1 / count),
        weights == 0,
        xp.where(weights == 0, 0, 1 / weights),
    )
    while True:
        last, ranks = (
            ranks,
            0.85 * (turned @ (ranks * inverse) + (ranks * is_dangling).sum() / count) + 0.15 / count,
        )
        if abs(ranks - last).sum() < count * tol:
            return ranks


def pagerank(scale: int) -> Case:
    """Both sides have transposed the graph before. At the default `tol`, a large graph takes one step."""
    matrix, tol = rmat_symmetric(scale), 1e-6 / 2**scale
    on_host, peers = matrix.to_scipy().astype(np.float64), dict[str, Callable[[], Any]]()
    with np.errstate(divide="ignore"):
        expected = _pagerank_loop(np, on_host, on_host.T, tol)
    if find_spec("cupy"):
        import cupy

        a = in_cupy(matrix).astype(np.float64)
        peers["the same loop in CuPy"] = partial(_pagerank_loop, cupy, a, a.T.tocsr(), tol)

    def check(result: Any) -> None:
        require(np.allclose(_on_host(result), expected, rtol=1e-10, atol=0))

    ours = partial(nk.pagerank, nk.Csr(matrix.to_torch()), tol=tol)
    return Case(ours, peers, check, group="pagerank", floors=(1.0,))


def truss_numbers(scale: int) -> Case:
    """The loop starts each truss from the last one, and must find as many edges in each."""
    graph = nk.Csr(rmat_symmetric(scale).to_torch())
    ours = partial(nk.truss_numbers, graph)

    def sizes_of(result: Any) -> list[int]:
        return np.bincount(_on_host(result.data))[::-1].cumsum()[::-1][3:].tolist()

    def loop() -> list[int]:
        kept, sizes = graph, list[int]()
        while (kept := nk.k_truss(kept, len(sizes) + 3)).nnz:
            sizes.append(kept.nnz)
        return sizes

    expected = loop()  # which also compiles its kernels
    return Case(
        ours,
        {},
        lambda result: require((result if isinstance(result, list) else sizes_of(result)) == expected),
        note=f"k up to {len(expected) + 2}",
        slow_peers={"a loop of k_truss": loop},
        group="truss_numbers",
        floors=(5,),
    )


def searches(data: Path | None) -> Suite:
    yield "bfs R-MAT 22", partial(bfs, partial(rmat_symmetric, 22), True)
    yield "bfs grid 2048^2", partial(bfs, partial(uploaded, partial(csr_inputs.grid, 2048, 2)), False)
    yield "shortest_paths R-MAT 20", partial(shortest_paths, 20)
    yield "pagerank R-MAT 20", partial(pagerank, 20)
    yield "truss_numbers R-MAT 20", partial(truss_numbers, 20)
