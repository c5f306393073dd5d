"""Distances from one vertex, by Bellman and Ford's rounds. With lengths of 1 that is breadth-first search."""

from typing import Any

import numpy as np

from .._compiler import ceil_div
from .._dtypes import bool_, int32
from .._runtime import Call, Result, Tensor, as_int32, copy_of, minimum, prepared, progress
from ..device._csr import CsrMatrix
from . import searches_cpu
from .config import SearchConfig
from .kernels.frontier import (
    DONE,
    NEGATIVE,
    PIECE,
    ROUND,
    TAIL,
    UNUSABLE,
    WARP_BYTES,
    Frontier,
    frontier_advance,
    frontier_alone,
    frontier_start,
    inspect_lengths,
    mark_unreached,
)

_LAUNCHES = 8, 64  # pairs between two looks at the state: at first, and later
_FIRST_CHECK = 32  # rounds before the first look for a negative cycle
_ALONE_THREADS, _BLOCKS_PER_SM = 512, 6
_SMALL = 4096  # vertices and entries, for which two warps will do


class NegativeCycleError(ValueError):
    """Some paths have no least length."""


def hops_from(call: Call, graph: CsrMatrix, source: int) -> Any:
    found = _search(call, SearchConfig(counts_hops=True), graph, source)
    result = Result(call, found.shape, int32)
    if call.backend == "cpu":
        result.tensor.numpy()[...] = np.where(found.numpy() == 2**31 - 1, -1, found.numpy())
    else:
        call.each(mark_unreached, found.size, result.tensor, found, np.int32(found.size))
    return result.deliver()


def distances_from(call: Call, graph: CsrMatrix, source: int) -> Any:
    found = _search(call, SearchConfig(False, _has_negatives(call, graph.values)), graph, source)
    return copy_of(call, found, found.dtype)


def _search(call: Call, config: SearchConfig, graph: CsrMatrix, source: int) -> Tensor:
    """A shortest path has fewer entries than there are vertices, so a search that goes on has met a cycle."""
    count, frontier = int(graph.count), _new_frontier(call, config, graph, source)
    last_round, launches, done = min(_FIRST_CHECK, count) if config.has_negatives else count, _LAUNCHES[0], 0
    with progress("searching", count, "vertices") as report:
        while True:
            (searches_cpu.advance if call.backend == "cpu" else _advance)(
                call, frontier, last_round, launches
            )
            state = call.to_host(frontier.state).tolist()
            if not state[TAIL]:
                return frontier.distances
            if state[ROUND] == last_round:
                if last_round == count or _has_negative_cycle(call, frontier):
                    raise NegativeCycleError(
                        "graph has a cycle of negative length that source reaches; expected none"
                    )
                last_round = min(4 * last_round, count)
            report(max(min(state[DONE], count - 1) - done, 0))  # a vertex may be queued many times
            done, launches = max(min(state[DONE], count - 1), done), _LAUNCHES[1]


def _new_frontier(call: Call, config: SearchConfig, graph: CsrMatrix, source: int) -> Frontier:
    count = int(graph.count)
    capacity = count + graph.columns.size // PIECE
    stamps, parents = (
        call.empty((count * has,), int32) for has in (not config.counts_hops, config.has_negatives)
    )
    distances, queues = call.empty((count,), config.dtype), call.empty((4 * capacity,), int32)
    frontier = Frontier(
        config, graph, distances, stamps, parents, queues, np.int64(capacity), call.empty((4,), int32)
    )
    if call.backend == "cpu":
        searches_cpu.start(frontier, source)
    else:
        call.each(frontier_start, count, frontier, np.int32(source))
    return frontier


@prepared
def _advance(call: Call, frontier: Frontier, last_round: int, launches: int) -> None:
    """A round with nothing to do costs less than asking."""
    size = frontier.graph.count.item() + frontier.graph.columns.size
    threads = 64 if size < _SMALL else _ALONE_THREADS
    blocks = minimum(ceil_div(size, 1024), _BLOCKS_PER_SM * call.multiprocessors)
    for _ in range(launches):
        args = frontier, as_int32(last_round)
        call.launch(frontier_alone, args, 1, threads, threads // 32 * WARP_BYTES, overlaps=True)
        call.launch(frontier_advance, (frontier,), blocks, 128, 4 * WARP_BYTES, _BLOCKS_PER_SM, overlaps=True)


def _has_negatives(call: Call, lengths: Tensor) -> bool:
    if call.backend == "cpu":
        least = lengths.numpy().min(initial=0)
        is_negative, is_unusable = least < 0, not least > -np.inf
    else:
        findings = call.zeros(2, bool_)
        call.each(inspect_lengths, ceil_div(lengths.size, 8), findings, lengths, np.int32(lengths.size))
        is_negative, is_unusable = call.to_host(findings)[[NEGATIVE, UNUSABLE]]
    if is_unusable:
        raise ValueError("graph has a value that is NaN or minus infinity; expected lengths")
    return bool(is_negative)


def _has_negative_cycle(call: Call, frontier: Frontier) -> bool:
    """Whether the entries that last lowered each vertex close one. That shows long before the last round."""
    entries, starts = call.to_host(frontier.parents), call.to_host(frontier.graph.starts)
    lowest = vertices = np.arange(len(entries))
    ancestors = np.where(entries < 0, vertices, np.searchsorted(starts, entries, "right") - 1)
    for _ in range(len(entries).bit_length()):  # so far back, every vertex's ancestor is on a cycle or a root
        lowest, ancestors = np.minimum(lowest, lowest[ancestors]), ancestors[ancestors]
    on_cycles = np.unique(ancestors[entries[ancestors] >= 0])
    if not len(on_cycles):
        return False
    lengths = call.to_host(frontier.graph.values)[entries[on_cycles]]
    return bool((np.bincount(lowest[on_cycles], lengths) < 0).any())
