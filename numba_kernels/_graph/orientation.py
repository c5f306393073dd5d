"""From any square matrix to a graph with each edge once, pointing to its end of higher degree; and back.

Each triangle then has one vertex that points to both others, and no vertex points to more than about the
square root of twice the number of edges.
"""

import secrets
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
from .kernels.orientation import (
    CHECKSUMS,
    HUB_DEGREE,
    RUN,
    both_ways,
    count_ends,
    degree_keys,
    invert,
    oriented_keys,
)

_SAMPLED = 2**20  # entries, from which degrees are estimated


class Oriented(NamedTuple):
    """Vertices are numbered by falling degree, and `labels` has the caller's number for each."""

    lower: CsrMatrix  # the strict lower triangle; its values mean nothing
    labels: Tensor


@prepared
def _rank_vertices(call: Call, entries: Entries, labels: Tensor, ranks: Tensor) -> None:
    """Fill `labels` with the vertices by falling degree, and `ranks` with each one's place in that order."""
    count, size = labels.size, entries.minor.size
    degrees, by_degree = call.zeros(count, int32), call.empty((count,), int64)
    stride = 7 if entries.layout.compressed and size > _SAMPLED else 1
    call.each(count_ends, ceil_div(size, stride), degrees, entries, as_int32(stride))
    sort(
        call,
        lambda into: call.each(degree_keys, count, into, degrees, entries),
        by_degree,
        HUB_DEGREE + 1,
        1,
        labels,
    )
    call.each(invert, count, ranks, labels, as_int32(count))


def _edge_keys(call: Call, entries: Entries, ranks: Tensor) -> Tensor:
    """Every renumbered edge, at least once. Of a symmetric matrix, one triangle is enough to sort.

    It is taken as symmetric if its triangles have the same sum of 64-bit hashes, under a new seed each time.
    """
    keys, tallies = call.empty(entries.minor.shape, int64), call.zeros(CHECKSUMS + 1, int64)
    listed, seed = tallies.restrided((1,), None, 8 * CHECKSUMS, int32), np.int64(secrets.randbits(62))
    for upper in range(2):
        args = keys, listed, tallies, entries, ranks, np.int32(upper), seed
        call.each(oriented_keys, 32 * ceil_div(keys.size, RUN), *args)
        *checksums, count = call.to_host(tallies).tolist()
        if sum(checksums) % 2**64 == 0:
            break
    return keys.part(0, count)


@prepared
def _sort_keys(call: Call, keys: Tensor, count: int) -> None:
    def write(into: Tensor) -> None:
        if into is not keys:
            call.copy(into, keys)

    sort(call, write, keys, count, count)


def orient(call: Call, source: Source) -> Oriented:
    count = source.shape[0]
    if call.backend == "cpu":
        return Oriented(*cpu.orient(checked_entries(call, source), count))
    labels = call.empty((count,), int32, lasting=True)
    with call.scope():
        entries, ranks = checked_entries(call, source), call.empty((count,), int32)
        _rank_vertices(call, entries, labels, ranks)
        _sort_keys(call, keys := _edge_keys(call, entries, ranks), count)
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
