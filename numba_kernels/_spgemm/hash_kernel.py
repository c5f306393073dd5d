"""The masked product for rows that many entries share, by a hash table in shared memory."""

from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import device_function, struct
from .._dtypes import int32
from .._sparse.rows import Rows
from .bins import TASKS, TICKETS, Bins
from .plan import SLOT_BITS, SLOTS
from .problem import Problem
from .search_kernel import Search
from .streaming import NOWHERE, form_entries

_PLACE_BITS = 12
_TAKEN, _CLASH = 1 << 30, -(1 << 31)


@struct
class _Table:
    """Finds a column with one read, and no loop for a warp's unluckiest lane to hold the others in.

    A slot has the column's position in the row, and its upper bits, which with the slot's number tell the
    column exactly. The few slots that two columns want are marked, and send the reader to a search.
    """

    slots: Any
    row: Search

    def of(self, lane: Any) -> "_Table":
        return self

    def slot(self, key: Any) -> Any:
        return self.slots + (key + (key >> SLOT_BITS) * 0x13C7 & SLOTS - 1)

    def word(self, key: Any) -> Any:
        return key >> SLOT_BITS << _PLACE_BITS | _TAKEN

    def insert(self, place: Any) -> None:
        key = self.row.columns[self.row.start + place]
        if ptx.fetch_or(self.slot(key), self.word(key) | place):
            ptx.fetch_or(self.slot(key), _CLASH)

    def find(self, key: Any) -> Any:
        word = self.slot(key)[0]
        if word < 0:
            return self.row.find(key)
        place = word ^ self.word(key)
        return self.row.start + place if place >> _PLACE_BITS == 0 else NOWHERE


@cuda.jit
def masked_hash(problem: Problem, bins: Bins) -> None:
    """Blocks draw tasks until none is left. A task is some of one owner's jobs, so hubs are split."""
    ticket = ptx.shared_memory(int32, 4 * SLOTS)
    while True:
        if cuda.threadIdx.x == 0:
            ticket[0] = ptx.fetch_add(bins.counters + TICKETS, 1)
        cuda.syncthreads()  # which also ends all reading of the last table
        if ticket[0] >= bins.counters[TASKS]:
            return
        owner, first = bins.tasks[2 * ticket[0]], bins.tasks[2 * ticket[0] + 1]
        last = min(first + bins.sharing.task, bins.starts[owner + 1])
        if owner < problem.a.count:
            _do_task(problem, bins, problem.a, owner, False, first, last)
        else:
            _do_task(problem, bins, problem.b, owner - problem.a.count, True, first, last)


@device_function
def _do_task(
    problem: Problem, bins: Bins, rows: Rows, row: Any, streams_a: bool, first: Any, last: Any
) -> None:
    thread, threads = ptx.thread_id(), bins.sharing.threads
    start, stop = rows.span(row)
    table, zeros = (
        _Table(ptx.shared_memory(int32, 0), Search(rows.columns, start, stop - start)),
        ptx.register_array(4, int32),
    )
    for slot in range(4 * thread, SLOTS, 4 * threads):
        ptx.store_vector(table.slots + slot, zeros)
    ptx.barrier()
    for place in range(thread, stop - start, threads):
        table.insert(place)
    ptx.barrier()
    for batch in range(first, last, threads):
        job = batch + thread % 32 * (threads // 32) + thread // 32  # so that even a few keep all warps busy
        entry, begin, end = np.int32(NOWHERE), np.int32(0), np.int32(0)
        if job < last:
            record = bins.jobs + 3 * np.int64(job)
            entry, begin, end = record[0], record[1], record[2]
        form_entries(problem, bins.sharing, table, streams_a, entry, begin, end)
