"""The masked product by merging, after spla's `mxmT_masked`."""

from typing import Any

import numpy as np
from numba import cuda

from ..ptx import thread_index
from .problem import Problem


@cuda.jit
def masked_merge(problem: Problem, group: Any) -> None:
    """`group` threads to a mask row and one thread to an entry, which walks its two sorted lists together.

    The sum is formed from left to right, so any semiring works. Threads never wait for each other.
    """
    a, b, mask = problem.a, problem.b, problem.mask
    row, member = np.int32(thread_index() // group), cuda.threadIdx.x % group
    if row >= mask.count:
        return
    mask_start, mask_end = mask.span(row)
    a_start, a_end = a.span(row)
    for entry in range(mask_start + member, mask_end, group):
        result, found = problem.init, False
        if problem.selects(entry):
            a_it = a_start
            b_it, b_end = b.span(mask.columns[entry])
            if problem.is_long(a_end - a_it, b_end - b_it):
                continue
            while a_it < a_end and b_it < b_end:
                a_col, b_col = a.columns[a_it], b.columns[b_it]
                if a_col == b_col:
                    result, found = problem.plan.add(result, problem.term(a_it, b_it)), True
                a_it += a_col <= b_col
                b_it += b_col <= a_col
        problem.store(entry, result, found)
