"""From a full product to its launches: survey the rows, count each task's entries, and fill them in."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._compiler import ceil_div
from .._dtypes import int32, int64
from .._runtime import Call, Tensor, as_int32, minimum, prepared
from .._sparse.assembly import gather_from
from .._sparse.scans import prefix_sums, sum_into
from ..device._csr import CsrMatrix
from . import config
from .kernels.gustavson import FullProduct, spgemm_tables
from .kernels.tasks import Survey, spgemm_list_tasks, spgemm_survey
from .room import Room

_TOTALS = 8  # int32 at the start of the array by rows


def full_product(call: Call, product: FullProduct, room: Room) -> CsrMatrix:
    """This waits twice: for the number of tasks, and for that of entries.

    A small product's time is mostly the host's, so each step is one prepared call on few arrays.
    """
    rows, dtype = int(product.a.count), product.config.ring.dtype
    by_rows, share = call.empty((_TOTALS + 4 * rows + 1,), int32), config.TASK_SHARE
    totals = by_rows.restrided((3,), None, 0, int64)
    while True:
        _survey(call, product, by_rows, share)
        count, at_least, bound = call.to_host(totals).tolist()
        room.check(at_least, is_exact=False)
        if count <= rows + config.MOST_TASKS:
            break
        share = min(share * ceil_div(count - rows, config.MOST_TASKS), 2**31 - 1)
    bits, entries = min(max(bound.bit_length() + 1, config.FEWEST_BITS), config.MOST_BITS), 0
    by_tasks = call.empty((5 * count,), int32)
    for first in range(0, max(count, 1), config.TASK_BAND):  # so that a hopeless count ends early
        _count(call, product, by_rows, by_tasks, bits, first, min(first + config.TASK_BAND, count))
        entries += int(call.to_host(totals)[0])
        room.check(entries, is_exact=first + config.TASK_BAND >= count)
    shapes = ((rows + 1, int32), (entries, int32), (entries, dtype))
    arrays = [call.empty((size,), kind, lasting=True) for size, kind in shapes]
    _fill(call, product, by_rows, by_tasks, bits, *arrays)
    return CsrMatrix(np.int32(rows), *arrays)


def _by_rows(array: Tensor) -> tuple[Survey, Tensor]:
    """The survey, and each row's first task."""
    rows = (array.size - _TOTALS) // 4
    pieces, lows, highs = (array.part(_TOTALS + n * rows, _TOTALS + (n + 1) * rows) for n in range(3))
    survey = Survey(pieces, lows, highs, array.restrided((3,), None, 0, int64), array.part(4, 5))
    return survey, array.part(_TOTALS + 3 * rows, array.size)


def _by_tasks(array: Tensor) -> tuple[Tensor, Tensor]:
    """The tasks, and their counts of entries."""
    count = array.size // 5
    return array.restrided((count, 4), None), array.part(4 * count, array.size)


@prepared
def _survey(call: Call, product: FullProduct, by_rows: Tensor, share: int) -> None:
    survey, _ = _by_rows(by_rows)
    group, blocks = config.survey_shape(survey.pieces.size, product.a.columns.size, call.multiprocessors)
    call.clear(survey.totals)
    terms = minimum(share * config.term_share(product.a.columns.size), 2**31 - 1)
    args = survey, product.a, product.b, product.excluded, *map(as_int32, (group, share, terms))
    call.launch(spgemm_survey, args, blocks, 128)


@prepared
def _count(
    call: Call, product: FullProduct, by_rows: Tensor, by_tasks: Tensor, bits: int, first: int, last: int
) -> None:
    """Leave the entries of these tasks in the first of the totals. The tasks are listed at first."""
    (survey, first_tasks), (tasks, counts) = _by_rows(by_rows), _by_tasks(by_tasks)
    if first == 0:
        call.copy(first_tasks, prefix_sums(call, survey.pieces))
        listing = tasks, as_int32(counts.size), survey, first_tasks, as_int32(survey.pieces.size)
        call.each(spgemm_list_tasks, counts.size, *listing)
    _launch_tables(call, product, tasks.part(first, last), bits, counts.part(first, last), product.a)
    sum_into(call, counts.part(first, last), survey.totals)


def _launch_tables(call: Call, product: FullProduct, tasks: Tensor, bits: int, *results: Any) -> None:
    count, warps = tasks.shape[0], config.TABLE_WARPS
    args, nbytes = (
        (product, tasks, as_int32(count), as_int32(bits), *results),
        product.config.table_bytes(1 << bits),
    )
    threads = config.table_threads(product.config, call.arch)
    call.launch(
        spgemm_tables, args, ceil_div(count, warps), 32 * warps, warps * nbytes, threads // 32 // warps
    )


@prepared
def _fill(
    call: Call, product: FullProduct, by_rows: Tensor, by_tasks: Tensor, bits: int, *arrays: Tensor
) -> None:
    tasks, counts = _by_tasks(by_tasks)
    filling = replace(product, config=replace(product.config, fills=True))
    places, out = prefix_sums(call, counts), CsrMatrix(product.a.count, *arrays)
    _launch_tables(call, filling, tasks, bits, places, out)
    gather_from(call, out.starts, places, _by_rows(by_rows)[1])
