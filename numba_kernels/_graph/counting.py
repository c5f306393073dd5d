"""The number of triangles alone, for which no edge's own count is stored."""

from dataclasses import replace

import numpy as np

from .._compiler import ceil_div
from .._dtypes import bool_, int32, int64
from .._runtime import Call, Tensor, as_int32, maximum, minimum, prepared
from .._sparse.canonical import inspect, refuse_findings, unchecked_entries
from .._sparse.kernels.entries import Entries
from .._sparse.sources import Source
from ..device._csr import CsrMatrix
from . import config, supports
from .kernels.hubs import count_at_hubs, fill_hub_matrix
from .kernels.wedges import (
    LANES,
    EdgeSet,
    wedges_close,
    wedges_count_ends,
    wedges_list_edges,
    wedges_make_room,
)
from .orientation import orient
from .trusses import at_least


def count_triangles(call: Call, source: Source) -> int:
    if call.backend == "cpu":
        return supports.closed(call, orient(call, source).lower)
    if max(source.minor.size, source.shape[0]) <= config.SMALL:
        return _by_wedges(call, source)
    lower, total = orient(call, source).lower, call.zeros(1, int64)
    with call.scope():
        _count_at_hubs(call, config.HUBS, lower, total)
    rest = at_least(call, lower, config.HUBS.hubs)  # a triangle with no hub has only such edges
    return supports.closed(call, replace(rest, values=rest.columns)) + int(call.to_host(total)[0])


def _count_at_hubs(call: Call, hubs: config.HubConfig, lower: CsrMatrix, total: Tensor) -> None:
    count, nbytes = int(lower.count), 4 * 4 * hubs.words
    matrix = call.empty((min(count, hubs.rows), hubs.words), int32)
    call.launch(fill_hub_matrix, (hubs, matrix, lower), ceil_div(matrix.shape[0], 4), 128, nbytes)
    blocks = min(ceil_div(count, 4), 64 * call.multiprocessors)
    call.launch(count_at_hubs, (hubs, total, matrix, lower), blocks, 128, nbytes, blocks_per_sm=6)


def _by_wedges(call: Call, source: Source) -> int:
    """One wait, for the count and the check together."""
    results = call.empty((2,), int64)
    _launch_wedges(call, unchecked_entries(call, source), results)
    found = call.to_host(results)
    refuse_findings(source, found[1:].view(np.bool_))
    return int(found[0])


@prepared
def _launch_wedges(call: Call, entries: Entries, results: Tensor) -> None:
    count, vertices = entries.minor.size, entries.majors.item()
    bits = maximum(2 * count - 1, 1).bit_length()
    zeros = call.zeros((1 << bits) + vertices + 1, int64)
    counters = zeros.restrided((2 * vertices + 1,), None, 8 << bits, int32)
    degrees, lengths = counters.part(0, vertices), counters.part(vertices, 2 * vertices)
    listed = counters.part(2 * vertices, counters.size)
    others = (call.empty((size,), int32) for size in (vertices, 2 * count, count, count))
    total, faults = call.clear(results).part(0, 1), results.part(1, 2)
    edges = EdgeSet(entries, faults, total, listed, as_int32(bits), zeros, degrees, lengths, *others)
    inspect(call, faults.restrided((3,), None, 0, bool_), entries, vertices, minds_order=False)
    call.each(wedges_count_ends, count, edges)
    call.each(wedges_make_room, vertices, edges)
    call.each(wedges_list_edges, count, edges)
    call.each(wedges_close, minimum(LANES * count, 8192 * call.multiprocessors), edges)
