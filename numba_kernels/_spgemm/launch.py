"""From a masked product to its launches."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _dtypes
from .._dtypes import int32
from .._runtime import Call, Tensor
from .._runtime.products import MAX_LENGTH
from .._sparse.rows import Rows, tensors_of
from .._sparse.scans import prefix_sums
from . import cpu, plan
from .bins import Bins
from .hash_kernel import masked_hash
from .merge_kernel import masked_merge, masked_merge_hubs
from .plan import Plan
from .problem import Problem
from .search_kernel import masked_search


def masked_values(
    call: Call,
    chosen: Plan,
    factors: tuple[Rows, Rows],
    mask: Rows,
    init: Any,
    identity: Any,
    out: Tensor,
    report: Callable[[int], None] | None = None,
) -> Tensor:
    """Fill `out` with a @ b.T at the mask's entries. If the plan drops any, gives which had a shared k.

    The entries go in bands, which bounds the scratch memory. `report` gets each one's size when it has run.
    """
    entries = mask.columns.size
    found = call.empty((entries if chosen.drops or call.backend == "cpu" else 0,), _dtypes.bool_)
    problem = Problem(chosen, *factors, mask, init, identity, out, found)
    band = plan.CPU_BAND if call.backend == "cpu" else plan.BAND
    for first in range(0, entries, band):
        last = min(first + band, entries)
        if call.backend == "cpu":
            cpu.masked_product(problem, first, last)
        else:
            _repeatable_band(call, problem, first, last)
        if report:
            call.wait()
            report(last - first)
    return found


def _repeatable_band(call: Call, problem: Problem, first: int, last: int) -> None:
    matrices = problem.a, problem.b, problem.mask

    def work(out: Tensor, found: Tensor, *tensors: Tensor) -> None:
        a, b, mask = (Rows(rows.count, *tensors[3 * i : 3 * i + 3]) for i, rows in enumerate(matrices))
        with call.scope():
            _launch_band(
                call,
                Problem(problem.plan, a, b, mask, problem.init, problem.identity, out, found),
                first,
                last,
            )

    key = "masked", problem.plan, problem.init.tobytes(), problem.identity.tobytes(), first
    call.repeatable(
        key, work, problem.out, problem.found, *(t for rows in matrices for t in tensors_of(rows))
    )


def _launch_band(call: Call, problem: Problem, first: int, last: int) -> None:
    entries, rows, owners = last - first, int(problem.mask.count), int(problem.a.count) + int(problem.b.count)
    is_worth_it = problem.a.columns.size + problem.b.columns.size > plan.LONG and owners <= MAX_LENGTH
    sharing = plan.sharing_of(problem.plan.reorder and is_worth_it)
    jobs, counts = (
        call.empty((4 * entries * sharing.bins,), int32),
        call.zeros((owners + 2) * sharing.bins, int32),
    )
    counters = counts.part(max(counts.size - 2, 0), counts.size)
    bins = Bins(sharing, np.int32(first), np.int32(last), jobs, counts, counters, counts, counts, counts)
    group = plan.group_size(rows, problem.mask.columns.size)
    call.each(masked_merge, rows * group, problem, bins, np.int32(group))
    if min(problem.mask.columns.size, int(problem.b.count)) > plan.HUB:
        call.each(masked_merge_hubs, 32 * -(-entries // plan.HUB), problem, bins)
    if not sharing.bins:
        return
    most_tasks = entries // sharing.task + min(entries // sharing.fewest, owners)
    bins.starts, bins.filed = prefix_sums(call, counts.part(0, owners)), call.empty((entries,), int32)
    bins.tasks = call.empty((2 * most_tasks,), int32)
    call.launch(
        masked_search,
        (problem, bins),
        -(-entries // 128),
        128,
        blocks_per_sm=8 if problem.plan.dtype.itemsize <= 4 else 4,
    )
    per_sm = plan.tables_per_sm(sharing, problem.plan.dtype, call.arch)
    blocks = min(most_tasks, per_sm * call.multiprocessors)
    call.launch(masked_hash, (problem, bins), blocks, sharing.threads, plan.TABLE_BYTES + 16, per_sm)
