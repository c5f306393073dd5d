"""From any square matrix to a graph with each edge once, pointing to its end of higher degree; and back.

Each triangle then has one vertex that points to both others, and no vertex points to more than about the
square root of twice the number of edges.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numba import cuda

from .. import ptx
from .._dtypes import int32, int64
from .._runtime import Call, Tensor
from .._runtime.products import MAX_LENGTH
from .._sparse.assembly import assemble, assemble_pattern, key_of
from .._sparse.canonical import Entries, checked_entries
from .._sparse.csr import source_of
from .._sparse.rows import Rows
from .._sparse.sorting import sort
from .._sparse.sources import Source
from . import cpu

_SAMPLED = 2**20  # entries, from which degrees are estimated
_HUB_DEGREE = 2**16 - 1  # past it there are too few vertices for their order to matter


class Oriented(NamedTuple):
    """Vertices are numbered by falling degree, and `labels` has the caller's number for each."""

    lower: Rows  # the strict lower triangle; its values mean nothing
    labels: Tensor


def graph_source(graph: Any) -> Source:
    if (networkx := sys.modules.get("networkx")) and isinstance(graph, networkx.Graph):
        numbers = {node: number for number, node in enumerate(graph)}
        ends = np.array([(numbers[u], numbers[v]) for u, v in graph.edges()], np.int64).reshape(-1, 2)
        graph = scipy.sparse.coo_array((np.ones(len(ends), bool), tuple(ends.T)), shape=(len(numbers),) * 2)
    source = source_of("graph", graph, reads_values=False)
    if source.shape[0] != source.shape[1]:
        raise ValueError(f"graph has shape {source.shape}; expected a square matrix")
    return source


@cuda.jit
def count_ends(degrees: Any, entries: Entries, stride: Any) -> None:
    """A sample will do, and repeats may count: any order of the vertices gives the right result."""
    i = ptx.thread_index() * stride
    if i < entries.count:
        ptx.atomic_add(degrees + entries.minor[i], stride)
        if not entries.layout.compressed:
            ptx.atomic_add(degrees + entries.major[i], stride)


@cuda.jit
def degree_keys(keys: Any, degrees: Any, entries: Entries) -> None:
    """A row's length is exact where the graph is symmetric, so the sample must be well above it to count."""
    i = ptx.thread_index()
    if i < entries.majors:
        degree = degrees[i]
        if entries.layout.compressed:
            degree = max(degree // 2, np.int32(entries.major[i + 1] - entries.major[i]))
        keys[i] = key_of(_HUB_DEGREE - degree if 0 <= degree < _HUB_DEGREE else 0, 0)


@cuda.jit
def invert(ranks: Any, labels: Any, count: Any) -> None:
    i = ptx.thread_index()
    if i < count:
        ranks[labels[i]] = i


@cuda.jit
def oriented_keys(keys: Any, entries: Entries, ranks: Any) -> None:
    """A self-loop gets the key 0."""
    i = np.int32(ptx.thread_index())
    if i < entries.count:
        u, v = ranks[entries.major_of(i)], ranks[entries.minor[i]]
        keys[i] = key_of(max(u, v), min(u, v)) if u != v else 0


def orient(call: Call, source: Source) -> Oriented:
    count = source.shape[0]
    if call.backend == "cpu":
        return Oriented(*cpu.orient(checked_entries(call, source), count))
    labels = call.empty((count,), int32, lasting=True)
    with call.scope():
        entries = checked_entries(call, source)
        ranks, keys = call.empty((count,), int32), call.empty(entries.minor.shape, int64)

        def work(major: Tensor, minor: Tensor, labels: Tensor, ranks: Tensor, keys: Tensor) -> None:
            stored = Entries(entries.layout, major, minor, entries.count, entries.majors)
            degrees, by_degree = call.zeros(count, int32), call.empty((count,), int64)
            stride = 7 if keys.size > _SAMPLED and entries.layout.compressed else 1
            call.each(count_ends, -(-keys.size // stride), degrees, stored, np.int32(stride))
            sort(
                call,
                lambda into: call.each(degree_keys, count, into, degrees, stored),
                by_degree,
                _HUB_DEGREE + 1,
                1,
                labels,
            )
            call.each(invert, count, ranks, labels, np.int32(count))
            sort(
                call,
                lambda into: call.each(oriented_keys, keys.size, into, stored, ranks),
                keys,
                count,
                count,
            )

        call.repeatable(("orient", entries.layout), work, entries.major, entries.minor, labels, ranks, keys)
        return Oriented(assemble_pattern(call, count, keys), labels)


@cuda.jit
def both_ways(keys: Any, doubled: Any, lower: Rows, count: Any, labels: Any) -> None:
    i = np.int32(ptx.thread_index())
    if i < count:
        u, v = labels[lower.row_of(i)], labels[lower.columns[i]]
        keys[i], keys[count + i] = key_of(u, v), key_of(v, u)
        doubled[i] = doubled[count + i] = lower.values[i]


def symmetric(call: Call, graph: Oriented, dtype: np.dtype) -> Rows:
    """Every edge in both directions, between the caller's vertices, with the triangle's values as `dtype`."""
    lower, edges, count = graph.lower, graph.lower.columns.size, int(graph.lower.count)
    if 2 * edges > MAX_LENGTH:
        raise ValueError(f"graph has {edges:,} edges; both ways, at most {MAX_LENGTH // 2:,} fit in a matrix")
    if call.backend == "cpu":
        return cpu.symmetric(lower, graph.labels.numpy(), dtype)
    doubled = call.empty((2 * edges,), dtype)

    def write(keys: Tensor) -> None:
        call.each(both_ways, edges, keys, doubled, lower, np.int32(edges), graph.labels)

    return assemble(call, (count, count), write, doubled, distinct=True)
