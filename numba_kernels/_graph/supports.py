"""Triangles by edge, and what follows from them for each vertex and edge."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from .._dtypes import float64, int32, int64
from .._runtime import Call, Tensor, progress
from .._sparse.assembly import transpose
from .._sparse.scans import total
from .._sparse.semiring import compiled
from .._spgemm import config_of, masked_values
from .._spgemm.config import TOTALS
from ..device._csr import CsrMatrix
from . import cpu
from .kernels.supports import (
    add_to_ends,
    clustering_of,
    finish_edges,
    finish_vertices,
    jaccard_of,
    jaccard_pairs,
)
from .orientation import Oriented

_ZERO = np.int32(0)
_PAIRS_AT_ONCE = 2**20


@cache
def _counting(tallies: bool, totals: bool) -> Any:
    """An edge is in fewer triangles than there are vertices, so int32 will do."""
    plain = config_of(compiled("plus_pair", int32, int32)[0], None, int32, drops=False)
    return replace(plain, tallies=tallies, totals=totals)


def _count(call: Call, rows: CsrMatrix, mask: CsrMatrix, tallies: bool, totals: bool = False) -> Tensor:
    edges = mask.columns.size
    if totals:
        counts = call.zeros(TOTALS, int64)
    else:
        counts = call.zeros(edges, int32) if tallies else call.empty((edges,), int32)
    with progress("triangles", edges) as report:
        masked_values(call, _counting(tallies, totals), (rows, rows), mask, _ZERO, _ZERO, counts, report)
    return counts


def closed(call: Call, lower: CsrMatrix) -> int:
    """The triangles. Each is counted at the edge whose ends both come after its third vertex."""
    return total(call, _count(call, lower, lower, False, totals=call.backend != "cpu"))


def with_supports(call: Call, lower: CsrMatrix) -> CsrMatrix:
    """The same edges, with the number of triangles that each is in."""
    if call.backend != "cpu":
        return replace(lower, values=_count(call, lower, lower, True))
    # With no atomic additions: all the neighbours of each edge's lesser end, against those of the greater.
    count = int(lower.count)
    upper = transpose(call, lower, count)
    counts = _count(call, cpu.symmetric(lower, np.arange(count, dtype=np.int32), int32), upper, False)
    return transpose(call, replace(upper, values=counts), count)


def _by_vertex(call: Call, graph: Oriented) -> tuple[Tensor, Tensor]:
    """By vertex: its degree, and the sum of its edges' supports, which is twice its triangles."""
    lower = graph.lower
    degrees, sums = call.zeros(int(lower.count), int64), call.zeros(int(lower.count), int64)
    if call.backend == "cpu":
        for ends in cpu.ends_of(lower, graph.labels.numpy()):
            degrees.numpy()[...] += np.bincount(ends, minlength=degrees.size)
            np.add.at(sums.numpy(), ends, lower.values.numpy().astype(np.int64))
    else:
        call.each(
            add_to_ends, lower.columns.size, degrees, sums, lower, np.int32(lower.columns.size), graph.labels
        )
    return degrees, sums


def triangles_and_clustering(call: Call, graph: Oriented) -> tuple[Tensor, Tensor]:
    """Of a graph with supports."""
    degrees, sums = _by_vertex(call, graph)
    if call.backend == "cpu":
        return Tensor.of(sums.numpy() // 2), Tensor.of(clustering_of(degrees.numpy(), sums.numpy()))
    results = call.empty(sums.shape, int64), call.empty(sums.shape, float64)
    call.each(finish_vertices, sums.size, *results, degrees, sums, np.int32(sums.size))
    return results


def with_jaccard(call: Call, graph: Oriented) -> CsrMatrix:
    """Of a graph with supports."""
    lower, (degrees, _) = graph.lower, _by_vertex(call, graph)
    if call.backend == "cpu":
        return replace(
            lower,
            values=Tensor.of(
                jaccard_of(lower.values.numpy(), degrees.numpy(), *cpu.ends_of(lower, graph.labels.numpy()))
            ),
        )
    similarities = call.empty(lower.columns.shape, float64)
    call.each(
        finish_edges,
        similarities.size,
        similarities,
        lower,
        np.int32(similarities.size),
        graph.labels,
        degrees,
    )
    return replace(lower, values=similarities)


def jaccard_of_pairs(call: Call, neighbours: CsrMatrix, pairs: np.ndarray) -> Tensor:
    """`neighbours` has every edge both ways."""
    similarities, ends = call.empty((len(pairs),), float64), call.input(Tensor.of(pairs))
    with progress("pairs", len(pairs), "pairs") as report:
        for first in range(0, len(pairs), _PAIRS_AT_ONCE):
            into, some = (
                each.part(first, min(first + _PAIRS_AT_ONCE, len(pairs))) for each in (similarities, ends)
            )
            if call.backend == "cpu":
                cpu.jaccard_pairs(into.numpy(), neighbours, some.numpy())
            else:
                call.each(jaccard_pairs, 32 * into.size, into, neighbours, some, np.int32(into.size))
                call.wait()
            report(into.size)
    return similarities
