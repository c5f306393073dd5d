"""The graph functions. Each takes a square sparse matrix, a `Csr` or a NetworkX graph."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._dtypes import float64, int32, int64, integer, number
from .._runtime import Call, copy_of
from .._sparse.csr import deliver_rows, rows_here, transposed_rows
from .._sparse.sources import Source
from . import supports
from .counting import count_triangles
from .inputs import graph_source, row_of_source, rows_of_pairs
from .orientation import Oriented, orient, symmetric
from .ranks import ranks_of
from .searches import distances_from, hops_from
from .trusses import truss, with_truss_numbers


@contextmanager
def _oriented(graph: Any) -> Iterator[tuple[Call, Oriented, Source]]:
    source = graph_source(graph)
    with Call(None, *source.tensors) as call:
        yield call, orient(call, source), source


def _with_supports(call: Call, graph: Oriented) -> Oriented:
    return graph._replace(lower=supports.with_supports(call, graph.lower))


def triangle_count(graph: Any) -> int:
    """The number of triangles in a square sparse matrix, a `Csr` or a NetworkX graph.

    Every stored entry is an undirected edge: direction, values, repeats and self-loops do not count.
    """
    source = graph_source(graph)
    with Call(None, *source.tensors) as call:
        return count_triangles(call, source)


def triangles(graph: Any) -> Any:
    """For each vertex, the triangles that it is in, as int64. `graph` is as for `triangle_count`.

    A NetworkX graph's vertices are in the order of `list(graph)`. A graph on the GPU gives an array there.
    """
    with _oriented(graph) as (call, oriented, _):
        return copy_of(
            call, supports.triangles_and_clustering(call, _with_supports(call, oriented))[0], int64
        )


def clustering(graph: Any) -> Any:
    """For each vertex, the share of its pairs of neighbours that are joined; 0 if it has no such pair.

    Otherwise as `triangles`, in float64.
    """
    with _oriented(graph) as (call, oriented, _):
        return copy_of(
            call, supports.triangles_and_clustering(call, _with_supports(call, oriented))[1], float64
        )


def jaccard(graph: Any, pairs: Any = None) -> Any:
    """For each edge, the neighbours of both its ends over the neighbours of either, in float64.

    The result is a symmetric CSR matrix of the graph's kind, with a stored 0 for an edge in no triangle.
    With `pairs`, of shape (count, 2), it is an array with that number for each pair, edge or not; 0 where
    neither has a neighbour. A pair has two row numbers, or two nodes of a NetworkX graph.
    """
    if pairs is not None:
        source = graph_source(graph)
        ends = rows_of_pairs(graph, pairs, source.shape[0])
        with Call(None, *source.tensors) as call:
            neighbours = symmetric(call, orient(call, source), int32)
            return copy_of(call, supports.jaccard_of_pairs(call, neighbours, ends), float64)
    with _oriented(graph) as (call, oriented, source):
        similar = oriented._replace(lower=supports.with_jaccard(call, _with_supports(call, oriented)))
        return deliver_rows(call, symmetric(call, similar, float64), source.shape, source)


def k_truss(graph: Any, k: int) -> Any:
    """The largest subgraph in which every edge is in at least `k - 2` triangles, as in NetworkX.

    The result is a symmetric CSR matrix of the graph's kind and shape. Its int64 values are those counts.
    """
    try:
        least = operator.index(k) - 2
    except TypeError:
        raise TypeError(f"k is {k!r}; expected an integer") from None
    with _oriented(graph) as (call, oriented, source):
        kept = oriented._replace(lower=truss(call, oriented.lower, min(max(least, 0), source.shape[0])))
        return deliver_rows(call, symmetric(call, kept, int64), source.shape, source)


def truss_numbers(graph: Any) -> Any:
    """For each edge, the largest k whose `k_truss` holds it: 2 for an edge in no triangle.

    The result is a symmetric CSR matrix of the graph's kind, of int64.
    """
    with _oriented(graph) as (call, oriented, source):
        numbered = oriented._replace(lower=with_truss_numbers(call, oriented.lower))
        return deliver_rows(call, symmetric(call, numbered, int64), source.shape, source)


def bfs(graph: Any, source: Any) -> Any:
    """For each vertex, the fewest hops from `source`, as int32; -1 where it is not reached.

    Each stored entry leads from its row to its column. `source` is a row number, or a NetworkX graph's node.
    """
    matrix = graph_source(graph)
    row = row_of_source(graph, source, matrix.shape[0])
    with Call(None, *matrix.tensors) as call:
        return hops_from(call, rows_here(call, matrix)[0], row)


def shortest_paths(graph: Any, source: Any) -> Any:
    """For each vertex, the length of the shortest path from `source`, as float64; inf where there is none.

    The lengths are the values, stored zeros too, or a NetworkX graph's "weight". They may be negative, but a
    negative cycle that `source` reaches is a `ValueError`. Otherwise as `bfs`.
    """
    matrix = graph_source(graph, np.minimum)
    row = row_of_source(graph, source, matrix.shape[0])
    with Call(None, *matrix.tensors) as call:
        return distances_from(call, rows_here(call, matrix)[0], row)


def pagerank(graph: Any, damping: float = 0.85, *, tol: float = 1e-6, max_iter: int = 100) -> Any:
    """Each vertex's PageRank as NetworkX defines it, in float64.

    Each stored entry leads from its row to its column, with its value or "weight" as its weight. The steps
    end when the ranks change by less than `tol` on average; `max_iter` steps without that are a RuntimeError.
    """
    for name, value, most in (("damping", damping, 1), ("tol", tol, np.inf)):
        if isinstance(number(name, value), complex) or not 0 <= value <= most:
            raise ValueError(f"{name} is {value!r}; expected 0 to {most}")
    steps, matrix = integer("max_iter", max_iter, 0), graph_source(graph, np.add)
    with Call(None, *matrix.tensors) as call:
        (rows,) = rows_here(call, matrix)
        ranks = ranks_of(call, rows, transposed_rows(call, matrix, rows), float(damping), float(tol), steps)
        return copy_of(call, ranks, float64)
