"""The masked product for long lists, by binary search."""

from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import static_range, struct
from .bins import SETTLED, Bins
from .problem import Problem
from .streaming import NOWHERE, form_entries


@struct
class Search:
    """Finds columns among the `length` sorted ones from `start` on, of which there is at least one."""

    columns: Any
    start: Any
    length: Any

    def of(self, lane: Any) -> "Search":
        return Search(self.columns, ptx.shuffle(self.start, lane), ptx.shuffle(self.length, lane))

    def has(self, place: Any) -> Any:
        return place != NOWHERE

    def find(self, places: ptx.RegisterArray, keys: ptx.RegisterArray) -> None:
        """Every lane halves the same length, so all take the same number of steps and none diverges."""
        columns, length = self.columns + self.start, self.length
        places.fill(0)
        while length > 1:
            half = length // 2
            for i in static_range(len(keys)):
                if columns[places[i] + half] <= keys[i]:
                    places[i] += half
            length -= half
        for i in static_range(len(keys)):
            if columns[places[i]] != keys[i]:
                places[i] = NOWHERE

    def place_of(self, key: Any) -> Any:
        places = ptx.register_array(1, "int32")
        self.find(places, ptx.make_array(key))
        return places[0]


@cuda.jit
def masked_search(problem: Problem, bins: Bins) -> None:
    """A warp has 32 consecutive mask entries, whatever their rows, so a hub's row is spread over many warps.

    It leaves the long ones of a busy owner in their bin, for `masked_hash`, and forms the other long ones.
    Lanes meet only in shuffles and votes.
    """
    a, b, entry = problem.a, problem.b, bins.first + np.int32(ptx.thread_index())
    start = stop = first = last = np.int32(0)
    by_a = by_b = False  # which list is searched
    job = bins.job(min(entry, bins.last - 1))
    if entry < bins.last and job.owner != SETTLED:
        first, last = a.span(job.owner) if job.owner < a.count else b.span(job.owner - a.count)
        if bins.is_hashed(job.owner, last - first):
            bins.file(entry, job)
        else:
            start, stop, by_a, by_b = job.start, job.stop, job.owner < a.count, job.owner >= a.count
    if ptx.ballot(by_a):
        finder = Search(a.columns, first, last - first)
        form_entries(
            problem, bins.sharing, finder, False, entry if by_a else NOWHERE, start, stop if by_a else start
        )
    if ptx.ballot(by_b):
        finder = Search(b.columns, first, last - first)
        form_entries(
            problem, bins.sharing, finder, True, entry if by_b else NOWHERE, start, stop if by_b else start
        )
