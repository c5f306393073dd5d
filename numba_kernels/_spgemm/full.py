"""From a full product to its launches: survey the rows, count each task's entries, and fill them in."""

from dataclasses import replace

import numpy as np

from .._compiler import ceil_div
from .._dtypes import int32, int64
from .._runtime import Call, Tensor, as_int32, minimum, prepared
from .._sparse.assembly import gather_from
from .._sparse.scans import prefix_sums, sum_into
from ..device._csr import CsrMatrix
from . import config
from .kernels.gustavson import FullProduct, spgemm_tables
from .kernels.short_rows import spgemm_merge
from .kernels.tasks import BOUNDS, ENTRIES, LONG_ROW, Survey, spgemm_list_tasks, spgemm_survey
from .room import Room

_TOTALS = 8  # int32 at the start of the array by rows


def full_product(call: Call, product: FullProduct, room: Room) -> CsrMatrix:
    """This waits twice: for the number of tasks, and for that of entries.

    A small product's time is mostly the host's. So each step is one prepared call on few arrays, and both
    numbers are guessed, which mostly leaves one wait at the end.
    """
    rows = int(product.a.count)
    guess = config.guessed_tasks(rows, product.a.columns.size)
    by_rows, by_tasks = (call.empty((size,), int32) for size in (_TOTALS + 4 * rows + 1, 5 * guess))
    likely = config.GUESSED_ENTRIES * (product.a.columns.size + product.b.columns.size)
    arrays = _result(call, product, likely) if guess and 0 < likely <= config.FEW_ENTRIES else []
    totals, share = by_rows.restrided((4,), None, 0, int64), config.TASK_SHARE
    while True:
        _survey(call, product, by_rows, by_tasks, share, *arrays)
        count, at_least, bounds, entries = call.to_host(totals).tolist()
        room.check(at_least, is_exact=False)
        if count <= rows + config.MOST_TASKS:
            break
        share = min(share * ceil_div(count - rows, config.MOST_TASKS), 2**31 - 1)
    bits = min(max((bounds % LONG_ROW).bit_length() + 1, config.FEWEST_BITS), config.MOST_BITS)
    if 0 < count <= guess:
        room.check(entries, is_exact=True)
        if arrays and entries <= likely:
            return CsrMatrix(np.int32(rows), arrays[0], *(each.part(0, entries) for each in arrays[1:]))
    elif not bounds & LONG_ROW:
        _count_merged(call, product, by_rows)
        room.check(entries := int(call.to_host(totals)[ENTRIES]), is_exact=True)
        _fill_merged(call, product, by_rows, *(arrays := _result(call, product, entries)))
        return CsrMatrix(np.int32(rows), *arrays)
    else:
        by_tasks, entries = call.empty((5 * count,), int32), 0
        for first in range(0, count, config.TASK_BAND):  # so that a hopeless count ends early
            _count(call, product, by_rows, by_tasks, bits, first, min(first + config.TASK_BAND, count))
            entries += int(call.to_host(totals)[ENTRIES])
            room.check(entries, is_exact=first + config.TASK_BAND >= count)
    _fill(call, product, by_rows, by_tasks, bits, *(arrays := _result(call, product, entries)))
    return CsrMatrix(np.int32(rows), *arrays)


def _result(call: Call, product: FullProduct, entries: int) -> list[Tensor]:
    shapes = (int(product.a.count) + 1, int32), (entries, int32), (entries, product.config.ring.dtype)
    return [call.empty((size,), dtype, lasting=True) for size, dtype in shapes]


def _filling(product: FullProduct) -> FullProduct:
    return replace(product, config=replace(product.config, fills=True))


def _by_rows(array: Tensor) -> tuple[Survey, Tensor]:
    """The survey, and each row's first task."""
    rows = (array.size - _TOTALS) // 4
    pieces, lows, highs = (array.part(_TOTALS + n * rows, _TOTALS + (n + 1) * rows) for n in range(3))
    survey = Survey(
        pieces, lows, highs, array.restrided((4,), None, 0, int64), array.part(2 * BOUNDS, 2 * BOUNDS + 1)
    )
    return survey, array.part(_TOTALS + 3 * rows, array.size)


def _by_tasks(array: Tensor) -> tuple[Tensor, Tensor]:
    """The tasks, and their counts of entries."""
    count = array.size // 5
    return array.restrided((count, 4), None), array.part(4 * count, array.size)


@prepared
def _survey(
    call: Call, product: FullProduct, by_rows: Tensor, by_tasks: Tensor, share: int, *arrays: Tensor
) -> None:
    """If there is room for some tasks, their entries are counted too; and with `arrays`, filled in."""
    survey, _ = _by_rows(by_rows)
    group, blocks = config.survey_shape(survey.pieces.size, product.a.columns.size, call.multiprocessors)
    call.clear(survey.totals)
    terms = minimum(share * config.term_share(product.a.columns.size), 2**31 - 1)
    args = survey, product.a, product.b, product.excluded, *map(as_int32, (group, share, terms))
    call.launch(spgemm_survey, args, blocks, 128)
    if by_tasks.size:
        _count(call, product, by_rows, by_tasks, config.MOST_BITS, 0, by_tasks.size // 5)
    if arrays:
        _fill(call, product, by_rows, by_tasks, config.MOST_BITS, *arrays)


@prepared
def _count(
    call: Call, product: FullProduct, by_rows: Tensor, by_tasks: Tensor, bits: int, first: int, last: int
) -> None:
    """Leave the entries of these tasks in the totals. The tasks are listed at first."""
    (survey, first_tasks), (tasks, counts) = _by_rows(by_rows), _by_tasks(by_tasks)
    if first == 0:
        call.copy(first_tasks, prefix_sums(call, survey.pieces))
        listing = tasks, as_int32(counts.size), survey, first_tasks, as_int32(survey.pieces.size)
        call.each(spgemm_list_tasks, counts.size, *listing)
    _launch_tables(call, product, tasks.part(first, last), bits, counts.part(first, last), product.a)
    sum_into(call, counts.part(first, last), survey.totals.part(ENTRIES, ENTRIES + 1))


def _launch_tables(
    call: Call, product: FullProduct, tasks: Tensor, bits: int, places: Tensor, out: CsrMatrix, room: int = 0
) -> None:
    count, warps = tasks.shape[0], config.TABLE_WARPS
    args, nbytes = (
        (product, tasks, as_int32(count), as_int32(bits), places, out, as_int32(room)),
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
    places, out = prefix_sums(call, counts), CsrMatrix(product.a.count, *arrays)
    _launch_tables(call, _filling(product), tasks, bits, places, out, out.columns.size)
    gather_from(
        call, out.starts, places, _by_rows(by_rows)[1]
    )  # which clamps, if the tasks were guessed too few


@prepared
def _count_merged(call: Call, product: FullProduct, by_rows: Tensor) -> None:
    """The rows' counts take the place of their numbers of tasks."""
    survey, _ = _by_rows(by_rows)
    call.each(spgemm_merge, survey.pieces.size, product, survey.pieces, product.a)
    sum_into(call, survey.pieces, survey.totals.part(ENTRIES, ENTRIES + 1))


@prepared
def _fill_merged(call: Call, product: FullProduct, by_rows: Tensor, *arrays: Tensor) -> None:
    counts, out = _by_rows(by_rows)[0].pieces, CsrMatrix(product.a.count, *arrays)
    call.copy(out.starts, prefix_sums(call, counts))
    call.each(spgemm_merge, counts.size, _filling(product), out.starts, out)
