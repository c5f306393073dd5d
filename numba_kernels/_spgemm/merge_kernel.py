"""The masked product by merging, after spla's `mxmT_masked`."""

from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import device_function
from .bins import Bins
from .plan import HUB
from .problem import Problem


@cuda.jit
def masked_merge(problem: Problem, bins: Bins, group: Any) -> None:
    """`group` threads to a mask row and one thread to an entry, which walks its two sorted lists together.

    The sum is formed from left to right, so any semiring works. Threads never wait for each other.
    """
    row, member = np.int32(ptx.thread_index() // group), cuda.threadIdx.x % group
    if row < problem.mask.count:
        start, stop = problem.mask.span(row)
        for entry in range(max(start, bins.first) + member, min(stop, start + HUB, bins.last), group):
            _merge(problem, bins, row, entry)


@cuda.jit
def masked_merge_hubs(problem: Problem, bins: Bins) -> None:
    """The rest of the mask's longest rows. Of a warp's `HUB` entries, only the first row's can be that."""
    first = bins.first + np.int32(ptx.thread_index() // 32) * HUB
    if first < bins.last:
        row = problem.mask.row_of(first)
        start, stop = problem.mask.span(row)
        for entry in range(
            max(first, start + HUB) + cuda.threadIdx.x % 32, min(stop, first + HUB, bins.last), 32
        ):
            _merge(problem, bins, row, entry)


@device_function
def _merge(problem: Problem, bins: Bins, row: Any, entry: Any) -> None:
    """Where the semiring may be reordered, a long entry is only counted into its bin."""
    a, b, col = problem.a, problem.b, problem.mask.columns[entry]
    result, found = problem.init, False
    if problem.selects(entry):
        (a_it, a_end), (b_it, b_end) = a.span(row), b.span(col)
        if (
            bins.sharing.bins
            and min(a_end - a_it, b_end - b_it) > 0
            and a_end - a_it > bins.sharing.long - (b_end - b_it)
        ):
            bins.enter(problem, entry, row, col)
            return
        while a_it < a_end and b_it < b_end:
            a_col, b_col = a.columns[a_it], b.columns[b_it]
            if a_col == b_col:
                result, found = problem.plan.add(result, problem.terms(0, 0).at(a_it, b_it)), True
            a_it += a_col <= b_col
            b_it += b_col <= a_col
    problem.store(entry, result, found)
    if bins.sharing.bins:
        bins.settle(entry)
