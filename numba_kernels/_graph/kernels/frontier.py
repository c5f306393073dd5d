"""The min-plus product of a sparse vector and a matrix: distances = min(distances, frontier @ graph).

The frontier is the vertices whose distance fell in the last round. They push along their rows, and whatever
they lower is the next frontier. That is a queue of pieces of rows, so a hub is shared out. The order of the
atomic minima can change the rounds, but never the distances in which they end.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._graph.config import SearchConfig
from numba_kernels.device import (
    CsrMatrix,
    ceil_div,
    convert,
    device_function,
    launch_dependents,
    make_array,
    register_array,
    rolled_range,
    static_range,
    struct,
    wait_for_prerequisites,
    warp_prefix_sum,
    warp_upper_bound,
)

_AHEAD = 4  # entries of a lane whose loads are under way at a time
PIECE = 32 * _AHEAD  # the most entries in an item of the queue
WARP_BYTES = 4 * (32 + PIECE)
# The state: the round, the items that the grid has in it, those of the next round, and those of all so far.
ROUND, COUNT, TAIL, DONE = range(4)
NEGATIVE, UNUSABLE = range(2)
_ROUNDS_ALONE = 1024  # in one launch, which must end for Ctrl-C to be seen


@struct
class Frontier:
    config: SearchConfig
    graph: CsrMatrix
    distances: Any
    stamps: Any  # by vertex: minus the last round in which it was queued
    parents: Any  # by vertex, with negative lengths: an entry that has lowered it
    queues: Any  # two, which take turns; an item is a vertex and the first entry of its piece
    capacity: Any
    state: Any

    def item(self, round: Any, place: Any) -> Any:
        return self.queues + 2 * (round % 2 * np.int64(self.capacity) + place)

    def enqueue(self, round: Any, vertices: Any, count: Any) -> None:
        """A warp queues some vertices for the round after this, with one atomic addition for each 32."""
        lane = cuda.threadIdx.x % 32
        cuda.syncwarp()
        for first in rolled_range(0, count, 32):
            vertex = start = stop = np.int32(0)
            if first + lane < count:
                vertex = vertices[first + lane]
                start, stop = self.graph.span(vertex)
            pieces = ceil_div(stop - start, PIECE)
            through = warp_prefix_sum(pieces)
            tail = ptx.fetch_add(self.state + TAIL, through) if lane == 31 else np.int32(0)
            place = ptx.shuffle(tail, 31) + through - pieces
            for piece in rolled_range(pieces):
                ptx.store_vector(
                    self.item(round + 1, place + piece), make_array(vertex, start + piece * PIECE)
                )
        cuda.syncwarp()

    def is_first_to_lower(self, round: Any, vertex: Any, entry: Any) -> Any:
        """For a lane that has lowered a vertex. All of a round's hops are equal, so there only one can."""
        if self.config.counts_hops:
            return True
        if self.config.has_negatives:
            ptx.store_relaxed(self.parents + vertex, entry)  # any of the round's will do
        return ptx.fetch_min(self.stamps + vertex, -round) != -round


@device_function
def _advance(frontier: Frontier, round: Any, count: Any, warp: Any, warps: Any) -> None:
    """One of so many warps does its share of a round. It takes up to 32 items, and lays them end to end."""
    config, graph, lane = frontier.config, frontier.graph, cuda.threadIdx.x % 32
    shared = cuda.shared.array(0, np.int32, alignment=16)
    lowered, held = ptx.shared_pointer(shared, np.int32, cuda.threadIdx.x // 32 * WARP_BYTES), np.int32(0)
    item, at_once = register_array(2, np.int32), min(ceil_div(count, warps), 32)
    entries, targets = register_array(_AHEAD, np.int32), register_array(_AHEAD, np.int32)
    offers, known = register_array(_AHEAD, config.dtype), register_array(_AHEAD, config.dtype)
    for first in rolled_range(warp * at_once, count, warps * at_once):
        start, stop, distance = np.int32(0), np.int32(0), convert(0, config.dtype)
        if lane < min(at_once, count - first):
            ptx.load_vector(item, frontier.item(round, first + lane))
            start, stop = item[1], min(item[1] + PIECE, graph.starts[item[0] + 1])
            if not config.counts_hops:
                distance = ptx.load_relaxed(frontier.distances + item[0])
        ends = warp_prefix_sum(stop - start)
        total = ptx.shuffle(ends, 31)
        for base in rolled_range(0, total, PIECE):
            for i in static_range(_AHEAD):
                place = min(base + 32 * i + lane, total - 1)
                owner = warp_upper_bound(ends, place)
                entries[i] = place + ptx.shuffle(stop - ends, owner)
                targets[i] = graph.columns[entries[i]]
                if config.counts_hops:
                    offers[i] = round
                else:
                    offers[i] = ptx.shuffle(distance, owner) + np.float64(graph.values[entries[i]])
            for i in static_range(_AHEAD):  # most offers fail here, which spares an atomic operation
                known[i] = ptx.load_relaxed(frontier.distances + targets[i])
            for i in static_range(_AHEAD):
                if base + 32 * i + lane >= total:
                    known[i] = offers[i]
                elif offers[i] < known[i]:
                    known[i] = ptx.fetch_min(frontier.distances + targets[i], offers[i])
            for i in static_range(_AHEAD):
                joins = offers[i] < known[i] and frontier.is_first_to_lower(round, targets[i], entries[i])
                joiners = ptx.ballot(joins)
                if joins:
                    lowered[held + ptx.count_bits(joiners & ~(np.int32(-1) << lane))] = targets[i]
                held += ptx.count_bits(joiners)
            if held >= 32:
                frontier.enqueue(round, lowered, held)
                held = np.int32(0)
    if held:
        frontier.enqueue(round, lowered, held)


@cuda.jit
def frontier_start(frontier: Frontier, source: Any) -> None:
    """Nothing is reached but the source, whose row is the first frontier."""
    config, i = frontier.config, np.int32(cuda.grid(1))
    if i < frontier.graph.count:
        frontier.distances[i] = 0 if i == source else config.unreached
        if not config.counts_hops:
            frontier.stamps[i] = 0
        if config.has_negatives:
            frontier.parents[i] = -1
    start, stop = frontier.graph.span(source)
    pieces = ceil_div(stop - start, PIECE)
    if i < pieces:
        ptx.store_vector(frontier.item(1, i), make_array(source, start + i * PIECE))
    if i < 4:
        frontier.state[i] = pieces if i == TAIL else 0


@cuda.jit
def frontier_alone(frontier: Frontier, last_round: Any) -> None:
    """One block begins the next round, and does it too if it has a thread for each item; and so on.

    So a long, thin graph costs a barrier a round, and not a launch.
    """
    wait_for_prerequisites()
    launch_dependents()
    state, thread, threads = frontier.state, cuda.threadIdx.x, cuda.blockDim.x
    for _ in rolled_range(_ROUNDS_ALONE):
        round, count = state[ROUND] + 1, state[TAIL]
        goes_on = count > 0 and round <= last_round
        cuda.syncthreads()
        if thread == 0:
            state[COUNT] = count if goes_on and count > threads else 0
            if goes_on:
                state[ROUND], state[TAIL], state[DONE] = round, 0, state[DONE] + count
        if not goes_on or count > threads:
            return
        cuda.syncthreads()
        _advance(frontier, round, count, thread // 32, threads // 32)
        cuda.syncthreads()


@cuda.jit
def frontier_advance(frontier: Frontier) -> None:
    """The whole grid does the round that `frontier_alone` has left, if there is one."""
    wait_for_prerequisites()
    launch_dependents()
    count = frontier.state[COUNT]
    if count:
        warp, warps = np.int32(cuda.grid(1) // 32), np.int32(cuda.gridsize(1) // 32)
        _advance(frontier, frontier.state[ROUND], count, warp, warps)


@cuda.jit
def mark_unreached(hops: Any, found: Any, count: Any) -> None:
    """Copy the hops, with -1 for the vertices that were not reached."""
    i = cuda.grid(1)
    if i < count:
        hops[i] = -1 if found[i] == 2**31 - 1 else found[i]


@cuda.jit
def inspect_lengths(findings: Any, lengths: Any, count: Any) -> None:
    """Note in `findings` whether any length is negative, and whether any is NaN or minus infinity."""
    is_negative = is_unusable = False
    for i in range(cuda.grid(1), count, cuda.gridsize(1)):
        length = convert(lengths[i], np.float64)
        is_negative, is_unusable = is_negative | (length < 0), is_unusable | (not length > -math.inf)
    if is_negative:
        findings[NEGATIVE] = True
    if is_unusable:
        findings[UNUSABLE] = True
