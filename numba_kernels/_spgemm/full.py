"""From a full product to its launches: survey the rows, count each task's entries, and fill them in."""

from typing import Any

import numpy as np

from .._compiler import ceil_div
from .._dtypes import int32, int64
from .._runtime import Call, Tensor, as_int32, prepared
from .._sparse.assembly import gather_from
from .._sparse.scans import last_of, prefix_sums, sum_into
from ..device._csr import CsrMatrix
from . import config
from .config import SpgemmConfig
from .kernels.gustavson import FullProduct, spgemm_tables
from .kernels.tasks import AT_LEAST, TASKS, Survey, spgemm_list_tasks, spgemm_survey
from .room import Room


def full_product(call: Call, product: FullProduct, room: Room) -> CsrMatrix:
    """This waits twice: for the number of tasks, and for that of entries."""
    rows, dtype = int(product.a.count), product.config.ring.dtype
    survey, count, bound_bits = _surveyed(call, product, room)
    tasks, counts = call.empty((count, 4), int32), call.empty((count,), int32)
    first_tasks = call.empty((rows + 1,), int32)
    _list_tasks(call, survey, first_tasks, tasks)
    bits, entries = min(max(bound_bits + 1, config.FEWEST_BITS), config.MOST_BITS), 0
    for first in range(0, count, config.TASK_BAND):  # so that a hopeless count ends early
        band = [each.part(first, min(first + config.TASK_BAND, count)) for each in (tasks, counts)]
        _count(call, product, band[0], bits, band[1], found := survey.totals.part(0, 1))
        room.check(entries := entries + last_of(call, found), is_exact=first + config.TASK_BAND >= count)
    shapes = ((rows + 1, int32), (entries, int32), (entries, dtype))
    out = CsrMatrix(np.int32(rows), *(call.empty((size,), kind, lasting=True) for size, kind in shapes))
    filling = SpgemmConfig(product.config.ring, product.config.excludes, fills=True)
    factors: Any = product.a, product.b, product.excluded, product.identity
    _fill(call, FullProduct(filling, *factors), tasks, bits, counts, first_tasks, out)
    return out


def _surveyed(call: Call, product: FullProduct, room: Room) -> tuple[Survey, int, int]:
    """The survey, the number of tasks, and the bits in a bound on any row's entries."""
    rows, share = int(product.a.count), config.TASK_SHARE
    pieces, lows, highs = (call.empty((rows,), int32) for _ in range(3))
    totals = call.empty((3,), int64)
    survey = Survey(pieces, lows, highs, totals, totals.restrided((1,), None, 16, int32))
    while True:
        _survey(call, survey, product, share)
        found = call.to_host(totals).tolist()
        room.check(found[AT_LEAST], is_exact=False)
        if found[TASKS] <= rows + config.MOST_TASKS:
            return survey, found[TASKS], found[2].bit_length()
        share = min(share * ceil_div(found[TASKS] - rows, config.MOST_TASKS), 2**31 - 1)


@prepared
def _survey(call: Call, survey: Survey, product: FullProduct, share: int) -> None:
    rows, entries = product.a.count.item(), product.a.columns.size
    group, blocks = config.survey_shape(rows, entries, call.multiprocessors)
    call.clear(survey.totals)
    args = survey, product.a, product.b, product.excluded, as_int32(group), as_int32(share)
    call.launch(spgemm_survey, args, blocks, 128)


@prepared
def _list_tasks(call: Call, survey: Survey, first_tasks: Tensor, tasks: Tensor) -> None:
    count, rows = tasks.shape[0], as_int32(survey.pieces.size)
    call.copy(first_tasks, prefix_sums(call, survey.pieces))
    call.each(spgemm_list_tasks, count, tasks, as_int32(count), survey, first_tasks, rows)


def _launch_tables(call: Call, product: FullProduct, tasks: Tensor, bits: int, *results: Any) -> None:
    count, warps = tasks.shape[0], config.TABLE_WARPS
    args, nbytes = (
        (product, tasks, as_int32(count), as_int32(bits), *results),
        product.config.table_bytes(1 << bits),
    )
    # Before sm_90 the kernel needs more than 64 registers.
    per_sm = 8 if product.config.ring.dtype.itemsize > 8 else 16 if call.arch.number >= 90 else 10
    call.launch(spgemm_tables, args, ceil_div(count, warps), 32 * warps, warps * nbytes, per_sm)


@prepared
def _count(call: Call, product: FullProduct, tasks: Tensor, bits: int, counts: Tensor, total: Tensor) -> None:
    _launch_tables(call, product, tasks, bits, counts, product.a)
    sum_into(call, counts, total)


@prepared
def _fill(
    call: Call,
    product: FullProduct,
    tasks: Tensor,
    bits: int,
    counts: Tensor,
    first_tasks: Tensor,
    out: CsrMatrix,
) -> None:
    places = prefix_sums(call, counts)
    _launch_tables(call, product, tasks, bits, places, out)
    gather_from(call, out.starts, places, first_tasks)
