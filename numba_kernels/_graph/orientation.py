"""From any square matrix to a graph with each edge once, pointing to its end of higher degree; and back.

Each triangle then has one vertex that points to both others, and no vertex points to more than about the
square root of twice the number of edges.
"""

from typing import NamedTuple

import numpy as np

from .._compiler import ceil_div
from .._dtypes import int32, int64
from .._runtime import Call, Tensor, as_int32, prepared
from .._runtime.products import MAX_LENGTH
from .._sparse.assembly import assemble, assemble_pattern, empty_rows
from .._sparse.canonical import checked_entries
from .._sparse.kernels.entries import Entries
from .._sparse.sorting import sort
from .._sparse.sources import Source
from ..device._csr import CsrMatrix
from . import cpu
from .kernels.orientation import HUB_DEGREE, RUN, both_ways, count_ends, degree_keys, invert, oriented_keys

_SAMPLED = 2**20  # entries, from which degrees are estimated


class Oriented(NamedTuple):
    """Vertices are numbered by falling degree, and `labels` has the caller's number for each."""

    lower: CsrMatrix  # the strict lower triangle; its values mean nothing
    labels: Tensor


@prepared
def _list_edges(call: Call, entries: Entries, labels: Tensor, keys: Tensor) -> None:
    """Fill `labels` with the vertices by falling degree, and `keys` with the renumbered edges, sorted."""
    count = labels.size
    ranks, degrees, by_degree = (
        call.empty((count,), int32),
        call.zeros(count, int32),
        call.empty((count,), int64),
    )
    stride = 7 if entries.layout.compressed and keys.size > _SAMPLED else 1
    call.each(count_ends, ceil_div(keys.size, stride), degrees, entries, as_int32(stride))
    sort(
        call,
        lambda into: call.each(degree_keys, count, into, degrees, entries),
        by_degree,
        HUB_DEGREE + 1,
        1,
        labels,
    )
    call.each(invert, count, ranks, labels, as_int32(count))
    threads = 32 * ceil_div(keys.size, RUN)
    sort(call, lambda into: call.each(oriented_keys, threads, into, entries, ranks), keys, count, count)


def orient(call: Call, source: Source) -> Oriented:
    count = source.shape[0]
    if call.backend == "cpu":
        return Oriented(*cpu.orient(checked_entries(call, source), count))
    labels = call.empty((count,), int32, lasting=True)
    with call.scope():
        entries = checked_entries(call, source)
        keys = call.empty(entries.minor.shape, int64)
        _list_edges(call, entries, labels, keys)
        return Oriented(assemble_pattern(call, count, keys), labels)


def symmetric(call: Call, graph: Oriented, dtype: np.dtype) -> CsrMatrix:
    """Every edge in both directions, between the caller's vertices, with the triangle's values as `dtype`."""
    lower, edges, count = graph.lower, graph.lower.columns.size, int(graph.lower.count)
    if 2 * edges > MAX_LENGTH:
        raise ValueError(f"graph has {edges:,} edges; both ways, at most {MAX_LENGTH // 2:,} fit in a matrix")
    if call.backend == "cpu":
        return cpu.symmetric(lower, graph.labels.numpy(), dtype)
    _fill_both_ways(call, lower, graph.labels, rows := empty_rows(call, count, 2 * edges, dtype))
    return rows


@prepared
def _fill_both_ways(call: Call, lower: CsrMatrix, labels: Tensor, rows: CsrMatrix) -> None:
    edges, count = lower.columns.size, rows.count.item()
    doubled = call.empty(rows.values.shape, rows.values.dtype)

    def write(keys: Tensor) -> None:
        call.each(both_ways, edges, keys, doubled, lower, as_int32(edges), labels)

    assemble(call, (count, count), write, doubled, rows)
