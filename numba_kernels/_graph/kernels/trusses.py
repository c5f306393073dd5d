"""Deleting the edges that are in too few triangles, in rounds, from a queue."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels.device import CsrMatrix, binary_search, make_array, register_array, struct

_ALIVE = 2**31 - 1  # as the round in which an edge goes
# The state: this round's part of the queue, the queue's end, and the round's number.
FIRST, LAST, TAIL, ROUND = range(4)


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
    """A warp takes an edge of this round, finds its triangles, and weakens their other edges.

    Those that it dooms get the next round's number, which to every warp of this round means alive.
    """
    neighbours, state, lane = peeling.neighbours, peeling.state, cuda.threadIdx.x % 32
    round, warps = state[ROUND], cuda.gridDim.x * cuda.blockDim.x // 32
    for place in range(state[FIRST] + np.int32(cuda.grid(1) // 32), state[LAST], warps):
        edge = peeling.queue[place]
        short = neighbours.span(peeling.lower.row_of(edge))
        long = neighbours.span(peeling.lower.columns[edge])
        if short[1] - short[0] > long[1] - long[0]:
            short, long = long, short
        found = register_array(1, np.int32)
        for i in range(short[0] + lane, short[1], 32):
            vertex = make_array(neighbours.columns[i])
            binary_search(found, neighbours.columns + long[0], long[1] - long[0], vertex)
            j = found[0]
            if j != -1:
                second, third = neighbours.values[i], neighbours.values[long[0] + j]
                if not (peeling.leaves_to(second, edge, round) or peeling.leaves_to(third, edge, round)):
                    peeling.weaken(second, round)
                    peeling.weaken(third, round)
