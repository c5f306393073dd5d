"""Cutting the full product into tasks. A task is a range of one row's columns, and a warp's work."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spgemm.config import MERGED_TERMS, WAYS
from numba_kernels.device import (
    CsrMatrix,
    lower_bound,
    make_array,
    register_array,
    rolled_range,
    struct,
    warp_sum,
)

TASKS, AT_LEAST, BOUNDS, ENTRIES = range(4)  # the totals
LONG_ROW = 1 << 30  # a bit among the bounds: some row is too long for `spgemm_merge`
_NO_COLUMN = 2**31 - 1


@struct
class Survey:
    """What the lengths and the ends of B's rows tell of each row of the product."""

    pieces: Any  # by row: its tasks
    lows: Any  # its first column
    highs: Any  # and the one past its last
    totals: Any  # int64: the tasks, and a number of entries that the product has at least
    bound_bits: Any  # the OR of the rows' bounds, which has as many bits as the largest, and of `LONG_ROW`


@cuda.jit
def spgemm_survey(
    survey: Survey, a: CsrMatrix, b: CsrMatrix, excluded: CsrMatrix, group: Any, share: Any, most_terms: Any
) -> None:
    """Give each row a task for each `share` of the entries that it can have. `group` lanes take a row.

    A dense table holds 5 / 2 as many columns as that.
    A row with many terms to each entry gets one for each `most_terms`, so that it does not hold up the end.
    A row has no more entries than terms, nor than columns between its ends; and no fewer than any row of B
    that it meets, less those that are `excluded`. With no mask, `excluded` has no rows.
    """
    lane, tasks, at_least, bound_bits = cuda.threadIdx.x % 32, np.int64(0), np.int64(0), np.int32(0)
    for first in range(cuda.grid(1) // 32 * (32 // group), a.count, cuda.gridsize(1) // group):
        row, terms = np.int32(first) + lane // group, np.int32(0)
        longest, low, high = np.int32(0), np.int32(_NO_COLUMN), np.int32(0)
        if row < a.count:
            for entry in range(a.starts[row] + lane % group, a.starts[row + 1], group):
                start, stop = b.span(a.columns[entry])
                if start < stop:
                    terms, longest = terms + (stop - start), max(longest, stop - start)
                    low, high = min(low, b.columns[start]), max(high, b.columns[stop - 1] + 1)
        for level in rolled_range(ptx.lowest_set_bit(group)):
            terms += ptx.shuffle_xor(terms, 1 << level)
            longest = max(longest, ptx.shuffle_xor(longest, 1 << level))
            low, high = (
                min(low, ptx.shuffle_xor(low, 1 << level)),
                max(high, ptx.shuffle_xor(high, 1 << level)),
            )
        if row < a.count and lane % group == 0:
            low = min(low, high)
            bound = min(terms, high - low)
            by_terms = min(terms // most_terms, bound // 32)
            pieces = max(min(terms - 1, (high - low - 1) // 5 * 2), np.int32(0)) // share + 1
            pieces = max(pieces, by_terms)
            survey.pieces[row], survey.lows[row], survey.highs[row] = pieces, low, high
            if row < excluded.count:
                longest = longest - min(excluded.starts[row + 1] - excluded.starts[row], longest)
            tasks, at_least, bound_bits = (
                tasks + pieces,
                at_least + longest,
                bound_bits | (bound if bound < LONG_ROW else 1 << 29),
            )
            if terms > MERGED_TERMS or a.starts[row + 1] - a.starts[row] > WAYS:
                bound_bits |= LONG_ROW
    tasks, at_least = warp_sum(tasks), warp_sum(at_least)
    if lane == 0:
        ptx.atomic_add(survey.totals + TASKS, tasks)
        ptx.atomic_add(survey.totals + AT_LEAST, at_least)
    for level in rolled_range(5):
        bound_bits |= ptx.shuffle_xor(bound_bits, 1 << level)
    if lane == 0:
        ptx.fetch_or(survey.bound_bits, bound_bits)


@cuda.jit
def spgemm_list_tasks(tasks: Any, count: Any, survey: Survey, first_tasks: Any, rows: Any) -> None:
    """Write each task's row, its columns' range, and whether that is only a part of the row's.

    `count` may be a guess. The tasks that are over have no columns; and if there are too few, none has.
    """
    task, needed = np.int32(cuda.grid(1)), survey.totals[TASKS]
    if task < count and not task < needed <= count:
        ptx.store_vector(tasks + 4 * np.int64(task), register_array(4, np.int32))
    elif task < count:
        # Every row has a task, which leaves few rows to search where few have several.
        row = (
            lower_bound(
                first_tasks, max(task - (np.int32(needed) - rows), 0) + 1, min(task + 1, rows), task + 1
            )
            - 1
        )
        piece, pieces, low = task - first_tasks[row], survey.pieces[row], survey.lows[row]
        width = np.int64(survey.highs[row] - low)
        start, stop = low + np.int32(width * piece // pieces), low + np.int32(width * (piece + 1) // pieces)
        ptx.store_vector(
            tasks + 4 * np.int64(task), make_array(np.int32(row), start, stop, np.int32(pieces > 1))
        )
