"""From any square matrix to a graph with each edge once, pointing to its end of higher degree.

Each triangle then has one vertex that points to both others, and no vertex points to more than about the
square root of twice the number of edges.
"""

import sys
from typing import Any

import numpy as np
import scipy.sparse
from numba import cuda

from .. import ptx
from .._dtypes import bool_, int64
from .._runtime import Call
from .._sparse.assembly import NO_ENTRY, assemble, key_of
from .._sparse.csr import source_of
from .._sparse.rows import Rows, rows_of_scipy
from .._sparse.sources import Source


def graph_source(graph: Any) -> Source:
    if (networkx := sys.modules.get("networkx")) and isinstance(graph, networkx.Graph):
        numbers = {node: number for number, node in enumerate(graph)}
        ends = np.array([(numbers[u], numbers[v]) for u, v in graph.edges()], np.int64).reshape(-1, 2)
        graph = scipy.sparse.coo_array((np.ones(len(ends), bool), tuple(ends.T)), shape=(len(numbers),) * 2)
    source = source_of("graph", graph)
    if source.shape[0] != source.shape[1]:
        raise ValueError(f"graph has shape {source.shape}; expected a square matrix")
    return source


@cuda.jit
def undirected_keys(keys: Any, graph: Rows, count: Any) -> None:
    i = ptx.thread_index()
    if i < count:
        u, v = graph.row_of(i), graph.columns[i]
        keys[i] = key_of(min(u, v), max(u, v)) if u != v else NO_ENTRY


@cuda.jit
def count_degrees(degrees: Any, edges: Rows, count: Any) -> None:
    i = ptx.thread_index()
    if i < count:
        ptx.atomic_add(degrees + edges.row_of(i), 1)
        ptx.atomic_add(degrees + edges.columns[i], 1)


@cuda.jit
def oriented_keys(keys: Any, edges: Rows, count: Any, degrees: Any) -> None:
    i = ptx.thread_index()
    if i < count:
        u, v = edges.row_of(i), edges.columns[i]  # u < v, which settles a tie
        keys[i] = key_of(u, v) if degrees[u] <= degrees[v] else key_of(v, u)


def orient(call: Call, graph: Rows) -> Rows:
    """The values of the result mean nothing."""
    if call.backend == "cpu":
        return _orient_by_scipy(graph)
    vertices, keys = int(graph.count), call.empty(graph.columns.shape, int64)
    call.each(undirected_keys, keys.size, keys, graph, np.int64(keys.size))
    edges = assemble(call, vertices, keys, call.zeros(keys.size, bool_))
    degrees, keys = call.zeros(vertices, int64), keys.part(0, edges.columns.size)
    call.each(count_degrees, keys.size, degrees, edges, np.int64(keys.size))
    call.each(oriented_keys, keys.size, keys, edges, np.int64(keys.size), degrees)
    return assemble(call, vertices, keys, edges.values, distinct=True)


def _orient_by_scipy(graph: Rows) -> Rows:
    shape = (int(graph.count),) * 2
    stored = scipy.sparse.csr_array(
        (np.ones(graph.columns.size, bool), graph.columns.numpy(), graph.starts.numpy()), shape
    )
    u, v = scipy.sparse.triu(stored + stored.T, 1, format="coo").coords
    degrees = np.bincount(u, minlength=shape[0]) + np.bincount(v, minlength=shape[0])
    forward = degrees[u] <= degrees[v]
    ends = np.where(forward, u, v), np.where(forward, v, u)
    return rows_of_scipy(scipy.sparse.csr_array((np.ones(len(u), bool), ends), shape))
