"""A caller's graph and vertices, as a matrix and its row numbers."""

import sys
from typing import Any

import numpy as np
import scipy.sparse

from .. import _dtypes
from .._runtime import fetch_to_host, view
from .._sparse.csr import source_of
from .._sparse.sources import Source


def _is_networkx(graph: Any) -> bool:
    return bool((networkx := sys.modules.get("networkx")) and isinstance(graph, networkx.Graph))


def matrix_of_networkx(graph: Any, weight: Any = None, join: np.ufunc = np.add) -> scipy.sparse.csr_array:
    """In the order of `list(graph)`. Values are 1 or the attribute `weight`; parallel edges `join`."""
    numbers, rows = {node: number for number, node in enumerate(graph)}, dict(graph.adjacency())
    neighbours = [rows[node] for node in numbers]
    starts = np.cumsum([0, *map(len, neighbours)])
    columns = np.fromiter((numbers[node] for row in neighbours for node in row), np.int32, starts[-1])
    edges = (edge for row in neighbours for edge in row.values())
    try:
        if graph.is_multigraph():
            weights = (join.reduce([one.get(weight, 1) for one in edge.values()]) for edge in edges)
        else:
            weights = (edge.get(weight, 1) for edge in edges)
        is_plain = weight is None and not graph.is_multigraph()
        values = np.ones(len(columns)) if is_plain else np.fromiter(map(float, weights), float, len(columns))
    except (TypeError, ValueError) as error:
        raise TypeError(f"graph has an edge whose {weight!r} is no real number: {error}") from None
    return scipy.sparse.csr_array((values, columns, starts), shape=(len(numbers),) * 2)


def graph_source(graph: Any, join: np.ufunc | None = None) -> Source:
    """The values are read only with `join`, which says what a multigraph's parallel edges amount to."""
    if _is_networkx(graph):
        graph = matrix_of_networkx(graph) if join is None else matrix_of_networkx(graph, "weight", join)
    source = source_of("graph", graph, reads_values=join is not None)
    if source.shape[0] != source.shape[1]:
        raise ValueError(f"graph has shape {source.shape}; expected a square matrix")
    if join is not None and source.values.dtype.kind == "c":
        raise TypeError(f"graph is {source.values.dtype}; expected real values")
    return source


def row_of_source(graph: Any, source: Any, count: int) -> int:
    if not _is_networkx(graph):
        return _dtypes.integer("source", source, 0, count - 1)
    if source not in graph:
        raise ValueError(f"source is {source!r}; expected a node of the graph")
    return next(number for number, node in enumerate(graph) if node is source or node == source)


def rows_of_pairs(graph: Any, pairs: Any, count: int) -> np.ndarray:
    """As int32, of shape (count, 2). For a NetworkX graph, the pairs are of nodes."""
    if _is_networkx(graph):
        numbers = {node: number for number, node in enumerate(graph)}
        try:
            pairs = [
                (numbers[u], numbers[v]) for u, v in (pairs.tolist() if hasattr(pairs, "tolist") else pairs)
            ]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"pairs cannot be used ({error!r}); expected pairs of the graph's nodes"
            ) from None
    if isinstance(pairs, list | tuple) and not pairs:
        return np.empty((0, 2), np.int32)
    tensor = view("pairs", pairs)
    if tensor.ndim != 2 or tensor.shape[1] != 2:
        raise ValueError(f"pairs has shape {tensor.shape}; expected (count, 2)")
    if tensor.dtype.kind not in "iu":
        raise TypeError(f"pairs is {tensor.dtype}; expected integers")
    rows = fetch_to_host(tensor)
    if rows.size and not 0 <= rows.min() <= rows.max() < count:
        raise ValueError(f"pairs holds {rows.min()} to {rows.max()}; expected vertices from 0 to {count - 1}")
    return np.ascontiguousarray(rows, np.int32)
