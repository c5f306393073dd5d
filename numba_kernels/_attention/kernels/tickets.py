"""What `TileScheduler` needs in global memory before its kernel starts."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.config import Features
from numba_kernels.device import (
    ceil_div,
    device_function,
    launch_dependents,
    rolled_range,
    wait_for_prerequisites,
)

SORTED_TOGETHER = 256


@cuda.jit
def clear_counters(counters: Any, count: Any) -> None:
    wait_for_prerequisites()
    launch_dependents()
    if cuda.grid(1) < count:
        counters[cuda.grid(1)] = 0


@cuda.jit
def order_sequences(
    features: Features, table: Any, extents: Any, sequences: Any, rows: Any, most: Any
) -> None:
    """Clear the counter, and list the packed sequences, those whose tiles have the most columns first.

    One block sorts `SORTED_TOGETHER` at a time: a thread counts the sequences and tiles that go before
    its own. Offsets that go back could make for more tiles than the `most` that sound ones have.
    """
    lengths = cuda.shared.array(SORTED_TOGETHER, np.int32)
    tiles = cuda.shared.array(SORTED_TOGETHER, np.int32)
    wait_for_prerequisites()
    launch_dependents()
    me, order, total, reached = cuda.threadIdx.x, table + 1, np.int64(0), np.int32(0)
    for first in rolled_range(0, sequences, SORTED_TOGETHER):
        count, length = min(sequences - first, SORTED_TOGETHER), 0
        if features.one_pass:
            reached = _break_those_that_go_back(extents + 4 * first, count, lengths, reached)
        if me < count:
            queries, keys = extents[4 * (first + me) + 1], max(extents[4 * (first + me) + 3], 0)
            length = queries if features.by_keys else keys
            lengths[me], tiles[me] = length, ceil_div(keys if features.by_keys else queries, rows)
        cuda.syncthreads()
        rank, before = first, total
        for other in range(count if me < count else 0):
            if lengths[other] > length or (lengths[other] == length and other < me):
                rank, before = rank + 1, before + tiles[other]
            total += tiles[other]
        if me < count:
            order[2 * rank], order[2 * rank + 1] = min(before, most), first + me
        cuda.syncthreads()
    if me == 0:
        table[0], order[2 * sequences] = 0, min(total, most)


@device_function
def _break_those_that_go_back(extents: Any, count: Any, ends: Any, reached: Any) -> Any:
    """A sequence whose queries start before an earlier one's end would share its counters, and wait for ever.

    Gives the furthest end so far, which was `reached` before these `count` sequences.
    """
    me = cuda.threadIdx.x
    if me < count:
        ends[me] = extents[4 * me] + extents[4 * me + 1]
    cuda.syncthreads()
    for other in range(count if me < count else 0):
        if other == me and extents[4 * me] < reached:
            extents[4 * me + 1], extents[4 * me + 3] = 0, -1
        reached = max(reached, ends[other])
    cuda.syncthreads()
    return reached
