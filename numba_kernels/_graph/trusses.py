"""Deleting edges until each of the rest is in enough triangles.

While many go at once, it is quickest to count afresh. After that only the edges beside a deleted one are
updated, in rounds, from a queue that stays on the GPU.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import struct
from .._dtypes import bool_, int32
from .._runtime import Call, Tensor, progress
from .._sparse.assembly import keep_only
from .._sparse.rows import Rows, tensors_of
from .._spgemm.search_kernel import Search
from .._spgemm.streaming import NOWHERE
from . import cpu
from .orientation import Oriented, symmetric
from .supports import with_supports

_MANY = 0.2  # of the edges
_ALIVE = 2**31 - 1  # as the round in which an edge goes
_FIRST, _LAST, _TAIL, _ROUND = range(
    4
)  # the state: this round's part of the queue, the queue's end, and its number
_ROUNDS_AT_ONCE = 16


@cuda.jit
def mark_strong(flags: Any, supports: Any, count: Any, least: Any) -> None:
    i = ptx.thread_index()
    if i < count:
        flags[i] = supports[i] >= least


def _strong_edges(call: Call, lower: Rows, least: int) -> Rows:
    flags = call.empty(lower.columns.shape, bool_)
    if call.backend == "cpu":
        flags.numpy()[...] = lower.values.numpy() >= least
    else:
        call.each(mark_strong, flags.size, flags, lower.values, np.int32(flags.size), np.int32(least))
    return keep_only(call, lower, flags)


def truss(call: Call, lower: Rows, least: int) -> Rows:
    """The most edges that are each in `least` triangles of them, with their supports."""
    while True:
        lower = with_supports(call, lower)
        strong = _strong_edges(call, lower, least)
        edges, weak = lower.columns.size, lower.columns.size - strong.columns.size
        if weak in (0, edges):
            return strong
        if weak < _MANY * edges:
            (cpu.peel if call.backend == "cpu" else _peel)(call, lower, _neighbours(call, lower), least)
            return _strong_edges(call, lower, least)
        lower = replace(strong, values=strong.columns)


@cuda.jit
def count_up(numbers: Any, count: Any) -> None:
    if ptx.thread_index() < count:
        numbers[ptx.thread_index()] = ptx.thread_index()


def _neighbours(call: Call, lower: Rows) -> Rows:
    """Every edge both ways, with its number as its value."""
    numbers = call.empty((max(lower.columns.size, int(lower.count)),), int32)
    if call.backend == "cpu":
        numbers.numpy()[...] = np.arange(numbers.size)
    else:
        call.each(count_up, numbers.size, numbers, np.int32(numbers.size))
    numbered = replace(lower, values=numbers.part(0, lower.columns.size))
    return symmetric(call, Oriented(numbered, numbers), int32)


@struct
class _Peeling:
    lower: Rows  # its values are the supports
    neighbours: Rows
    rounds: Any  # by edge: the one in which it goes
    queue: Any
    state: Any
    least: Any

    def doom(self, edge: Any, round: Any) -> None:
        self.rounds[edge] = round
        self.queue[ptx.fetch_add(self.state + _TAIL, 1)] = edge

    def weaken(self, edge: Any, round: Any) -> None:
        if self.rounds[edge] > round and ptx.fetch_add(self.lower.values + edge, -1) == self.least:
            self.doom(edge, round + 1)

    def leaves_to(self, other: Any, edge: Any, round: Any) -> Any:
        """Whether a triangle of both is `other`'s to undo: it went before, or goes now and is the lower."""
        return self.rounds[other] < round + (other < edge)


@cuda.jit
def queue_weak(peeling: _Peeling, count: Any) -> None:
    edge = np.int32(ptx.thread_index())
    if edge < count:
        peeling.rounds[edge] = _ALIVE
        if peeling.lower.values[edge] < peeling.least:
            peeling.doom(edge, 1)


@cuda.jit
def next_round(state: Any) -> None:
    state[_FIRST], state[_LAST], state[_ROUND] = state[_LAST], state[_TAIL], state[_ROUND] + 1


@cuda.jit
def delete_edges(peeling: _Peeling) -> None:
    """A warp takes an edge of this round, finds its triangles, and weakens their other edges.

    Those that it dooms get the next round's number, which to every warp of this round means alive.
    """
    neighbours, state, lane = peeling.neighbours, peeling.state, cuda.threadIdx.x % 32
    round, warps = state[_ROUND], cuda.gridDim.x * cuda.blockDim.x // 32
    for place in range(state[_FIRST] + np.int32(ptx.thread_index() // 32), state[_LAST], warps):
        edge = peeling.queue[place]
        short, long = (
            neighbours.span(peeling.lower.row_of(edge)),
            neighbours.span(peeling.lower.columns[edge]),
        )
        if short[1] - short[0] > long[1] - long[0]:
            short, long = long, short
        search = Search(neighbours.columns, long[0], long[1] - long[0])
        for i in range(short[0] + lane, short[1], 32):
            j = search.place_of(neighbours.columns[i])
            if j != NOWHERE:
                second, third = neighbours.values[i], neighbours.values[long[0] + j]
                if not (peeling.leaves_to(second, edge, round) or peeling.leaves_to(third, edge, round)):
                    peeling.weaken(second, round)
                    peeling.weaken(third, round)


def _peel(call: Call, lower: Rows, neighbours: Rows, least: int) -> None:
    """Afterwards the edges that stay have their true supports, and the others have less than `least`."""
    edges = lower.columns.size
    arrays = call.empty((edges,), int32), call.empty((edges,), int32), call.zeros(4, int32)
    call.each(queue_weak, edges, _Peeling(lower, neighbours, *arrays, np.int32(least)), np.int32(edges))

    def work(*tensors: Tensor) -> None:
        rows = Rows(lower.count, *tensors[:3]), Rows(lower.count, *tensors[3:6])
        peeling = _Peeling(*rows, tensors[6], tensors[7], tensors[8], np.int32(least))
        for _ in range(_ROUNDS_AT_ONCE):  # a round with nothing to do costs less than asking
            call.launch(next_round, (peeling.state,), 1, 1)
            call.launch(
                delete_edges,
                (peeling,),
                min(edges // 64 + 1, 16 * call.multiprocessors),
                128,
                blocks_per_sm=8,
            )

    deleted = 0
    with progress("deleting", edges) as report:
        while True:
            call.repeatable(("peel", least), work, *tensors_of(lower), *tensors_of(neighbours), *arrays)
            state = call.to_host(arrays[2])
            if state[_LAST] == state[_TAIL]:
                return
            report(int(state[_LAST]) - deleted)
            deleted = int(state[_LAST])
