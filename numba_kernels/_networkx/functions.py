"""NetworkX's functions, with its arguments, results and errors. What would differ is declined."""

import inspect
import itertools
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import networkx as nx
import numpy as np

from .. import _graph
from .._graph.ranks import ConvergenceError
from .._graph.searches import NegativeCycleError
from .graphs import HeldGraph, convert_to_nx, on_host

_FEWEST_NODES = 1000  # below which NetworkX is done before we have begun
_PAIRS_AT_ONCE = 2**20
_COUNTS_TRIANGLES = "triangles", "clustering", "average_clustering", "transitivity"


def _arguments(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(globals()[name]).bind(*args, **kwargs)
    return bound.arguments | {"G": convert_to_nx(bound.arguments["G"])}


def can_run(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | str:
    """True, or the reason why not. The weights are judged later, when they are read."""
    try:
        given = _arguments(name, args, kwargs)
    except TypeError as error:
        return str(error)
    graph = given["G"]
    if name in _COUNTS_TRIANGLES and (graph.is_directed() or graph.is_multigraph()):
        return "the graph is directed, or a multigraph"
    if name in _COUNTS_TRIANGLES and given.get("weight") is not None:
        return "triangles are not weighted"
    if name in ("k_truss", "jaccard_coefficient") and nx.number_of_selfloops(graph):
        return "the graph has self-loops"
    for option in ("personalization", "nstart", "dangling"):
        if given.get(option) is not None:
            return f"{option} is given"
    if callable(given.get("weight")) or isinstance(given.get("ebunch"), Iterator):
        return "weight is a function, or ebunch an iterator"
    if not all(isinstance(given.get(option, 0), Integral) for option in ("k", "max_iter")):
        return "k or max_iter is not an integer"
    alpha, tol = given.get("alpha", 0), given.get("tol", 0)
    if not (isinstance(alpha, Real) and isinstance(tol, Real) and 0 <= float(alpha) <= 1 and float(tol) >= 0):
        return "alpha or tol is out of range"
    return True


def should_run(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | str:
    """Asked only where the backend is chosen by priority."""
    given = _arguments(name, args, kwargs)
    if any(given.get(option) is not None for option in ("nodes", "cutoff")):
        return "NetworkX need look at only a part of the graph"
    return len(given["G"]) >= _FEWEST_NODES or "the graph is small"


def triangles(G: HeldGraph, nodes: Any = None) -> Any:
    return G.by_node(_graph.triangles(G.pattern), nodes)


def clustering(G: HeldGraph, nodes: Any = None, weight: None = None) -> Any:
    return G.by_node(_graph.clustering(G.pattern), nodes)


def average_clustering(
    G: HeldGraph, nodes: Any = None, weight: None = None, count_zeros: bool = True
) -> float:
    counted = [value for value in clustering(G, nodes).values() if value or count_zeros]
    return sum(counted) / len(counted)


def transitivity(G: HeldGraph) -> float:
    degrees = (len(others) - (node in others) for node, others in G.graph.adjacency())
    count = _graph.triangle_count(G.pattern)
    return count and 6 * count / sum(degree * (degree - 1) for degree in degrees)


def k_truss(G: HeldGraph, k: int) -> Any:
    """A copy of the graph, without the other edges and the nodes that those leave alone."""
    rows, cols = _graph.k_truss(G.pattern, k).to_scipy().tocoo().coords
    kept, numbers, truss = set(zip(rows.tolist(), cols.tolist(), strict=True)), G.numbers, G.graph.copy()
    truss.remove_edges_from((u, v) for u, v in G.graph.edges if (numbers[u], numbers[v]) not in kept)
    truss.remove_nodes_from([node for node, others in truss.adjacency() if not others])
    return truss


def jaccard_coefficient(G: HeldGraph, ebunch: Any = None) -> Iterator[tuple[Any, Any, float]]:
    for node in () if ebunch is None else itertools.chain.from_iterable(ebunch):
        _number_of(G, node)
    return _scored(G, iter(nx.non_edges(G.graph) if ebunch is None else ebunch))


def _scored(G: HeldGraph, pairs: Iterator[Any]) -> Iterator[tuple[Any, Any, float]]:
    while some := list(itertools.islice(pairs, _PAIRS_AT_ONCE)):
        scores = on_host(_graph.jaccard(G.pattern, [(G.numbers[u], G.numbers[v]) for u, v in some]))
        yield from ((u, v, score) for (u, v), score in zip(some, scores.tolist(), strict=True))


def pagerank(
    G: HeldGraph,
    alpha: float = 0.85,
    personalization: None = None,
    max_iter: int = 100,
    tol: float = 1e-6,
    nstart: None = None,
    weight: Any = "weight",
    dangling: None = None,
) -> dict[Any, float]:
    matrix = G.weighted(weight, np.add).matrix
    try:
        return G.by_node(_graph.pagerank(matrix, alpha, tol=tol, max_iter=max(max_iter, 0)))
    except ConvergenceError:
        raise nx.PowerIterationFailedConvergence(max_iter) from None


def _number_of(G: HeldGraph, node: Any) -> int:
    if node not in G.graph:
        raise nx.NodeNotFound(f"Node {node} not in G.")
    return G.numbers[node]


def _nearest_first(G: HeldGraph, source: int, distances: np.ndarray, is_kept: Any, is_whole: bool) -> Any:
    """The source comes first, whatever the cutoff."""
    is_kept[source] = False
    others = np.flatnonzero(is_kept)
    order = np.r_[source, others[np.argsort(distances[others], kind="stable")]]
    values = distances[order].astype(np.int64 if is_whole else np.float64)
    return dict(zip(map(G.nodes.__getitem__, order.tolist()), values.tolist(), strict=True))


def single_source_shortest_path_length(G: HeldGraph, source: Any, cutoff: Any = None) -> dict[Any, int]:
    hops = on_host(_graph.bfs(G.pattern, number := _number_of(G, source)))
    return _nearest_first(G, number, hops, (hops >= 0) & (cutoff is None or hops - 1 < cutoff), True)


def single_source_dijkstra_path_length(
    G: HeldGraph, source: Any, cutoff: Any = None, weight: Any = "weight"
) -> dict[Any, float]:
    if G.weighted(weight, np.minimum).has_negatives:
        raise NotImplementedError("a weight is negative")
    return _path_lengths(G, source, cutoff, weight)


def single_source_bellman_ford_path_length(
    G: HeldGraph, source: Any, weight: Any = "weight"
) -> dict[Any, float]:
    try:
        return _path_lengths(G, source, None, weight)
    except NegativeCycleError:
        raise nx.NetworkXUnbounded("Negative cycle detected.") from None


def _path_lengths(G: HeldGraph, source: Any, cutoff: Any, weight: Any) -> dict[Any, float]:
    number, (matrix, is_whole, _) = _number_of(G, source), G.weighted(weight, np.minimum)
    distances = on_host(_graph.shortest_paths(matrix, number))
    is_kept = (distances < np.inf) & (cutoff is None or distances <= cutoff)
    return _nearest_first(G, number, distances, is_kept, is_whole)
