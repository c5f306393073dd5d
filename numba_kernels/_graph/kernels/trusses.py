"""Deleting the edges that are in too few triangles, in rounds, from a queue."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels.device import CsrMatrix, binary_search, device_function, make_array, register_array, struct

_ALIVE = 2**31 - 1  # as the round in which an edge goes
# The state: this round's part of the queue, the queue's end, the round's number and, where all the
# trusses are peeled in turn, the triangles that an edge needs now.
FIRST, LAST, TAIL, ROUND, LEAST = range(5)


@cuda.jit
def mark_strong(flags: Any, supports: Any, count: Any, least: Any) -> None:
    """Flag the edges that are in at least `least` triangles."""
    i = cuda.grid(1)
    if i < count:
        flags[i] = supports[i] >= least


@cuda.jit
def count_up(numbers: Any, count: Any) -> None:
    """Fill `numbers` with 0, 1, 2 and so on."""
    if cuda.grid(1) < count:
        numbers[cuda.grid(1)] = cuda.grid(1)


@struct
class Peeling:
    """A graph from which edges are being deleted, and the queue of those."""

    lower: CsrMatrix  # its values are the supports
    neighbours: CsrMatrix
    rounds: Any  # by edge: the one in which it goes
    queue: Any
    state: Any
    least: Any

    def doom(self, edge: Any, round: Any) -> None:
        ptx.store_relaxed(self.rounds + edge, round)
        self.queue[ptx.fetch_add(self.state + TAIL, 1)] = edge

    def weaken(self, edge: Any, round: Any) -> None:
        is_alive = ptx.load_relaxed(self.rounds + edge) > round
        if is_alive and ptx.fetch_add(self.lower.values + edge, -1) == self.least:
            self.doom(edge, round + 1)

    def leaves_to(self, other: Any, edge: Any, round: Any) -> Any:
        """Whether a triangle of both is `other`'s to undo: it went before, or goes now and is the lower."""
        return ptx.load_relaxed(self.rounds + other) < round + (other < edge)


@cuda.jit
def queue_weak(peeling: Peeling, count: Any) -> None:
    """Queue for the first round the edges that are in too few triangles already."""
    edge = np.int32(cuda.grid(1))
    if edge < count:
        peeling.rounds[edge] = _ALIVE
        if peeling.lower.values[edge] < peeling.least:
            peeling.doom(edge, 1)


@cuda.jit
def next_round(state: Any) -> None:
    """One thread makes what the last round has queued the work of the next."""
    state[FIRST], state[LAST], state[ROUND] = state[LAST], state[TAIL], state[ROUND] + 1


@cuda.jit
def delete_edges(peeling: Peeling) -> None:
    """Delete this round's edges."""
    _delete(peeling)


@device_function
def _delete(peeling: Peeling) -> None:
    """A warp takes an edge of this round, finds its triangles, and weakens their other edges.

    Those that it dooms get the next round's number, which to every warp of this round means alive. Where
    there are warps to spare, several share an edge.
    """
    neighbours, state, lane = peeling.neighbours, peeling.state, cuda.threadIdx.x % 32
    round, warp, warps = state[ROUND], np.int32(cuda.grid(1) // 32), cuda.gridDim.x * cuda.blockDim.x // 32
    sharers = min(max(warps // max(state[LAST] - state[FIRST], 1), 1), 64)
    if warp >= warps // sharers * sharers:
        return
    for place in range(state[FIRST] + warp // sharers, state[LAST], warps // sharers):
        edge = peeling.queue[place]
        short = neighbours.span(peeling.lower.row_of(edge))
        long = neighbours.span(peeling.lower.columns[edge])
        if short[1] - short[0] > long[1] - long[0]:
            short, long = long, short
        found = register_array(1, np.int32)
        for i in range(short[0] + warp % sharers * 32 + lane, short[1], 32 * sharers):
            vertex = make_array(neighbours.columns[i])
            binary_search(found, neighbours.columns + long[0], long[1] - long[0], vertex)
            j = found[0]
            if j != -1:
                second, third = neighbours.values[i], neighbours.values[long[0] + j]
                if not (peeling.leaves_to(second, edge, round) or peeling.leaves_to(third, edge, round)):
                    peeling.weaken(second, round)
                    peeling.weaken(third, round)


@cuda.jit
def next_round_or_level(state: Any) -> None:
    """As `next_round`. A round with no edges asks for one more triangle."""
    state[FIRST], state[LAST], state[ROUND] = state[LAST], state[TAIL], state[ROUND] + 1
    state[LEAST] += state[FIRST] == state[LAST]


@cuda.jit
def peel_level(peeling: Peeling, numbers: Any, count: Any) -> None:
    """Number and delete this round's edges; or, if there are none, queue those that have now become weak."""
    state, thread, threads = peeling.state, np.int32(cuda.grid(1)), np.int32(cuda.gridsize(1))
    level = Peeling(peeling.lower, peeling.neighbours, peeling.rounds, peeling.queue, state, state[LEAST])
    for place in range(np.int64(state[FIRST]) + thread, state[LAST], threads):
        numbers[level.queue[place]] = level.least + 1
    if state[LAST] == count:  # no edge is left to weaken
        return
    if state[FIRST] < state[LAST]:
        _delete(level)
        return
    for edge in range(np.int64(thread), count, threads):
        if level.lower.values[edge] < level.least and level.rounds[edge] == _ALIVE:
            level.doom(edge, state[ROUND] + 1)


@cuda.jit
def mark_remaining(flags: Any, peeling: Peeling, count: Any) -> None:
    """Flag the neighbours whose edge has not been deleted yet."""
    i = cuda.grid(1)
    if i < count:
        flags[i] = peeling.rounds[peeling.neighbours.values[i]] > peeling.state[ROUND]
