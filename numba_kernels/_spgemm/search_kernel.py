"""The masked product for long lists: a whole warp works on one entry."""

from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import device_function, static_range
from ..device._reductions import swap
from .problem import Problem


@cuda.jit
def masked_search(problem: Problem, entries: Any) -> None:
    """A warp owns 32 consecutive mask entries, whatever their rows, so a hub's row is spread over many warps.

    Each lane looks at one of them. The warp then takes the long ones in turn, and leaves the others to the
    merge kernel. Lanes meet only in shuffles and votes.
    """
    lane, entry = cuda.threadIdx.x % 32, np.int32(ptx.thread_index())
    a_start = a_end = b_start = b_end = 0
    if entry < entries and problem.selects(entry):
        a_start, a_end = problem.a.span(problem.mask.row_of(entry))
        b_start, b_end = problem.b.span(problem.mask.columns[entry])
    is_long = problem.is_long(a_end - a_start, b_end - b_start)

    result, found = problem.init, False
    waiting = ptx.ballot(is_long)
    while waiting:
        owner = ptx.lowest_set_bit(waiting)
        waiting &= waiting - 1
        a_span = ptx.shuffle(np.int32(a_start), owner), ptx.shuffle(np.int32(a_end), owner)
        b_span = ptx.shuffle(np.int32(b_start), owner), ptx.shuffle(np.int32(b_end), owner)
        if a_span[1] - a_span[0] < b_span[1] - b_span[0]:
            total, hit = _probe(problem, a_span, b_span, True)
        else:
            total, hit = _probe(problem, b_span, a_span, False)
        if ptx.ballot(hit):
            for level in static_range(5):  # a fixed tree, so the same call gives the same bits
                total = problem.plan.add(total, swap(total, 1 << level, problem.plan.dtype))
            if lane == owner:
                result, found = problem.plan.add(result, total), True
    if is_long:
        problem.store(entry, result, found)


@device_function
def _probe(problem: Problem, short: Any, long: Any, a_is_short: bool) -> tuple[Any, Any]:
    """This lane's share of the sum: it looks for every 32nd column of the short list in the long one."""
    keys = problem.a.columns if a_is_short else problem.b.columns
    columns = problem.b.columns if a_is_short else problem.a.columns
    total, hit = problem.identity, False
    for i in range(short[0] + ptx.thread_id() % 32, short[1], 32):
        # Every lane halves the same length, so all take the same number of steps and none diverges.
        key, place, length = keys[i], long[0], long[1] - long[0]
        while length > 1:
            half = length // 2
            place = place + half if columns[place + half] <= key else place
            length -= half
        if columns[place] == key:
            term = problem.term(i, place) if a_is_short else problem.term(place, i)
            total, hit = problem.plan.add(total, term), True
    return total, hit
