"""The same jobs by SuiteSparse:GraphBLAS, on as many threads as this process has cores."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import scipy.sparse as sp

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def peer(
    job: Callable[..., Any], build: Callable[[], sp.csr_array], *args: Any
) -> dict[str, Callable[[], Any]]:
    """`job(graphblas, matrix, *args)` by its name; nothing where python-graphblas is not installed."""
    if not find_spec("graphblas"):
        return {}
    import graphblas

    graphblas.ss.config["nthreads"] = THREADS
    matrix = graphblas.io.from_scipy_sparse(build())
    return {f"GraphBLAS on {THREADS} threads": lambda: job(graphblas, matrix, *args)}


def masked(graphblas: Any, low: Any) -> Any:
    product = (low @ low.T).new(mask=low.S)
    product.wait()
    return product


def triangle_count(graphblas: Any, graph: Any) -> int:
    """LAGraph's steps for a symmetric graph with no self-loops: sort by degree, cut, multiply, add up."""
    degrees = graph.reduce_rowwise(graphblas.agg.count).new().to_dense(0)
    order = np.argsort(-degrees, kind="stable")
    return prepared_count(graphblas, graphblas.select.tril(graph[order, order], -1).new())


def prepared_count(graphblas: Any, low: Any) -> int:
    counts = graphblas.semiring.plus_pair["INT64"](low @ low.T).new(mask=low.S)
    return int(counts.reduce_scalar(allow_empty=False).new().value)


def k_truss(graphblas: Any, graph: Any, k: int) -> Any:
    """LAGraph's loop."""
    while True:
        supports = graphblas.semiring.plus_pair["INT32"](graph @ graph.T).new(mask=graph.S)
        edges, graph = graph.nvals, graphblas.select.valuege(supports, k - 2).new()
        if graph.nvals == edges:
            return graph


def to_scipy(matrix: Any) -> sp.csr_array:
    starts, columns, values = matrix.to_csr()
    return sp.csr_array((values, columns.astype(np.int32), starts.astype(np.int32)), matrix.shape)
