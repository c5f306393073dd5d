"""Sharing out the long entries.

An entry needs the columns that its two lists have in common. The shorter list is streamed, and looked up in
the other, whose row is the entry's owner. An owner with many entries is worth a hash table.
"""

from typing import Any

import numpy as np

from .. import ptx
from .._compiler import struct
from ..device._reductions import lower_bound
from .plan import Sharing
from .problem import Problem

SETTLED = -1  # as a rank: the merge has dealt with the entry
TASKS, TICKETS = range(2)


@struct
class Job:
    """`owner` counts A's rows and then B's. The other matrix is streamed from `start` to `stop`."""

    owner: Any
    start: Any
    stop: Any


@struct
class Bins:
    """For the mask's entries from `first` to `last`, by their owners."""

    sharing: Sharing
    first: Any
    last: Any
    ranks: Any  # by entry: its number among its owner's
    counts: Any  # by owner
    counters: Any
    starts: Any  # by owner: where its jobs are
    jobs: Any  # (entry, start, stop)
    tasks: Any  # (owner, first job): a block's work

    def job_of(self, problem: Problem, row: Any, col: Any) -> Job:
        """For two lists that are not empty. What lies past one's last column is cut from the other."""
        (a_start, a_stop), (b_start, b_stop) = problem.a.span(row), problem.b.span(col)
        a_last, b_last = problem.a.columns[a_stop - 1], problem.b.columns[b_stop - 1]
        if a_last > b_last:
            a_stop = lower_bound(problem.a.columns, a_start, a_stop, b_last + 1)
        else:
            b_stop = lower_bound(problem.b.columns, b_start, b_stop, a_last + 1)
        if b_stop - b_start <= a_stop - a_start:
            return Job(row, b_start, b_stop)
        return Job(problem.a.count + col, a_start, a_stop)

    def enter(self, entry: Any, owner: Any) -> None:
        self.ranks[entry - self.first] = ptx.fetch_add(self.counts + owner, 1)

    def is_hashed(self, owner: Any, length: Any) -> Any:
        """Whether an owner's list fits in a table, and is looked into often enough to pay for it."""
        return length <= self.sharing.longest and self.counts[owner] >= self.sharing.fewest + length // 64

    def file(self, entry: Any, job: Job) -> None:
        rank = self.ranks[entry - self.first]
        place = self.starts[job.owner] + rank
        record = self.jobs + 3 * np.int64(place)
        record[0], record[1], record[2] = entry, job.start, job.stop
        if rank % self.sharing.task == 0:
            task = self.tasks + 2 * ptx.fetch_add(self.counters + TASKS, 1)
            task[0], task[1] = job.owner, place
