"""The graph functions. Each takes a square sparse matrix, a `Csr` or a NetworkX graph."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._dtypes import float64, int64
from .._runtime import Call, copy_of
from .._sparse.csr import deliver_rows
from .._sparse.scans import total
from .._sparse.sources import Source
from . import supports
from .orientation import Oriented, graph_source, orient, symmetric
from .trusses import truss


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
    with _oriented(graph) as (call, oriented, _):
        return total(call, supports.closing(call, oriented.lower))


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


def jaccard(graph: Any) -> Any:
    """For each edge, the neighbours of both its ends over the neighbours of either, in float64.

    The result is a symmetric CSR matrix of the graph's kind, with a stored 0 for an edge in no triangle.
    """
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
