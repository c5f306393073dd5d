"""Deleting edges until each of the rest is in enough triangles.

While many go at once, it is quickest to count afresh. After that only the edges beside a deleted one are
updated, in rounds, from a queue that stays on the GPU.
"""

from dataclasses import replace

import numpy as np

from .._dtypes import bool_, int32
from .._runtime import Call, Tensor, as_int32, prepared, progress
from .._sparse.assembly import keep_only
from ..device._csr import CsrMatrix
from . import cpu
from .kernels.trusses import (
    LAST,
    TAIL,
    Peeling,
    count_up,
    delete_edges,
    mark_remaining,
    mark_strong,
    next_round,
    next_round_or_level,
    peel_level,
    queue_weak,
)
from .orientation import Oriented, symmetric
from .supports import with_supports

_MANY = 0.2  # of the edges
_ROUNDS_AT_ONCE = 16
_STALE = 0.6  # once no more of the listed neighbours remain, the lists are made anew


def at_least(call: Call, lower: CsrMatrix, least: int) -> CsrMatrix:
    """The edges whose value is `least` or more."""
    flags = call.empty(lower.columns.shape, bool_)
    if call.backend == "cpu":
        flags.numpy()[...] = lower.values.numpy() >= least
    else:
        call.each(mark_strong, flags.size, flags, lower.values, np.int32(flags.size), np.int32(least))
    return keep_only(call, lower, flags)


def truss(call: Call, lower: CsrMatrix, least: int) -> CsrMatrix:
    """The most edges that are each in `least` triangles of them, with their supports."""
    while True:
        lower = with_supports(call, lower)
        strong = at_least(call, lower, least)
        edges, weak = lower.columns.size, lower.columns.size - strong.columns.size
        if weak in (0, edges):
            return strong
        if weak < _MANY * edges:
            (cpu.peel if call.backend == "cpu" else _peel)(call, lower, _neighbours(call, lower), least)
            return at_least(call, lower, least)
        lower = replace(strong, values=strong.columns)


def _neighbours(call: Call, lower: CsrMatrix) -> CsrMatrix:
    """Every edge both ways, with its number as its value."""
    numbers = call.empty((max(lower.columns.size, int(lower.count)),), int32)
    if call.backend == "cpu":
        numbers.numpy()[...] = np.arange(numbers.size)
    else:
        call.each(count_up, numbers.size, numbers, np.int32(numbers.size))
    numbered = replace(lower, values=numbers.part(0, lower.columns.size))
    return symmetric(call, Oriented(numbered, numbers), int32)


@prepared
def _delete_in_rounds(call: Call, peeling: Peeling, blocks: int) -> None:
    for _ in range(_ROUNDS_AT_ONCE):  # a round with nothing to do costs less than asking
        call.launch(next_round, (peeling.state,), 1, 1)
        call.launch(delete_edges, (peeling,), blocks, 128, blocks_per_sm=8)


def _peel(call: Call, lower: CsrMatrix, neighbours: CsrMatrix, least: int) -> None:
    """Afterwards the edges that stay have their true supports, and the others have less than `least`."""
    edges = lower.columns.size
    arrays = call.empty((edges,), int32), call.empty((edges,), int32), call.zeros(4, int32)
    peeling = Peeling(lower, neighbours, *arrays, np.int32(least))
    call.each(queue_weak, edges, peeling, np.int32(edges))
    deleted = 0
    with progress("deleting", edges) as report:
        while True:
            _delete_in_rounds(call, peeling, min(edges // 64 + 1, 16 * call.multiprocessors))
            state = call.to_host(arrays[2])
            if state[LAST] == state[TAIL]:
                return
            report(int(state[LAST]) - deleted)
            deleted = int(state[LAST])


def with_truss_numbers(call: Call, lower: CsrMatrix) -> CsrMatrix:
    """The same edges, each with the largest k whose truss holds it. The trusses are peeled in turn."""
    lower = with_supports(call, lower)
    numbers = cpu.truss_numbers if call.backend == "cpu" else _truss_numbers
    return replace(lower, values=numbers(call, lower, _neighbours(call, lower)))


@prepared
def _peel_levels(call: Call, peeling: Peeling, numbers: Tensor, blocks: int) -> None:
    for _ in range(_ROUNDS_AT_ONCE):
        call.launch(next_round_or_level, (peeling.state,), 1, 1)
        call.launch(peel_level, (peeling, numbers, as_int32(numbers.size)), blocks, 128, blocks_per_sm=8)


def _truss_numbers(call: Call, lower: CsrMatrix, neighbours: CsrMatrix) -> Tensor:
    edges, deleted = lower.columns.size, 0
    numbers, rounds, queue = (call.empty((edges,), int32) for _ in range(3))
    peeling = Peeling(lower, neighbours, rounds, queue, call.zeros(5, int32), np.int32(0))
    call.each(queue_weak, edges, peeling, np.int32(edges))
    with progress("deleting", edges) as report:
        while deleted < edges:
            if 2 * (edges - deleted) < _STALE * (listed := peeling.neighbours.columns.size):
                flags = call.empty((listed,), bool_)
                call.each(mark_remaining, listed, flags, peeling, np.int32(listed))
                peeling = replace(peeling, neighbours=keep_only(call, peeling.neighbours, flags))
            _peel_levels(call, peeling, numbers, min(edges // 64 + 1, 16 * call.multiprocessors))
            done = int(call.to_host(peeling.state)[LAST])
            report(done - deleted)
            deleted = done
    return numbers
