"""A NetworkX graph as the backend holds it. NetworkX keeps that until the graph is changed."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._graph.inputs import matrix_of_networkx
from .._runtime import fetch_to_host, view
from .._sparse import Csr


class Weighted(NamedTuple):
    matrix: Csr
    is_whole: bool  # so that NetworkX's sums would be integers
    has_negatives: bool


class HeldGraph:
    """Each matrix is made when it is first needed, and then stays on the GPU."""

    __networkx_backend__ = "numba_kernels"

    def __init__(self, graph: Any) -> None:
        self.graph, self.nodes = graph, list(graph)
        self.is_directed, self.is_multigraph = graph.is_directed, graph.is_multigraph
        self._weighted: dict[tuple[Any, str], Weighted] = {}

    @cached_property
    def numbers(self) -> dict[Any, int]:
        return {node: number for number, node in enumerate(self.nodes)}

    @cached_property
    def pattern(self) -> Csr:
        return Csr(matrix_of_networkx(self.graph)).to_device()

    def weighted(self, weight: Any, join: np.ufunc) -> Weighted:
        """Declines weights whose sums in float64 would differ from their sums in Python."""
        if (key := (weight, join.__name__)) not in self._weighted:
            values = [edge.get(weight, 1) for _, _, edge in self.graph.edges(data=True)]
            kinds = set(map(type, values))
            if not all(issubclass(kind, int | float | np.integer) for kind in kinds):
                raise NotImplementedError(f"an edge's {weight!r} is neither an integer nor a float")
            is_whole = not any(issubclass(kind, float) for kind in kinds)
            whole_sum = sum(abs(int(value)) for value in values if not isinstance(value, float))
            if whole_sum >= 2**53 or not all(map(math.isfinite, values)):
                raise NotImplementedError(f"an edge's {weight!r} is not finite, or too large for float64")
            matrix = Csr(matrix_of_networkx(self.graph, weight, join)).to_device()
            self._weighted[key] = Weighted(matrix, is_whole, min(values, default=0) < 0)
        return self._weighted[key]

    def by_node(self, values: Any, nodes: Any = None) -> Any:
        """As NetworkX answers for its argument `nodes`: one node's number, or a dictionary."""
        numbers = on_host(values).tolist()
        if nodes is None:
            return dict(zip(self.nodes, numbers, strict=True))
        if nodes in self.graph:
            return numbers[self.numbers[nodes]]
        return {node: numbers[self.numbers[node]] for node in self.graph.nbunch_iter(nodes)}


def on_host(array: Any) -> np.ndarray:
    return fetch_to_host(view("a result", array))


def convert_from_nx(graph: Any, *args: Any, **wanted: Any) -> HeldGraph:
    """Whatever attributes are wanted, the graph itself has them."""
    return HeldGraph(graph)


def convert_to_nx(result: Any, *, name: str | None = None) -> Any:
    return result.graph if isinstance(result, HeldGraph) else result
