"""Grouped products: a small kernel turns the offsets into a plan, which takes the place of a `Schedule`.

The plan is a table of int32, four to a line. Line 0 holds the number of tiles: 0 if the offsets are bad.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._gemm.config import Grouping
from numba_kernels.device import (
    Divisor,
    Matrix,
    Output,
    ceil_div,
    convert,
    device_function,
    launch_dependents,
    make_array,
    register_array,
    rolled_range,
    struct,
    wait_for_prerequisites,
    warp_prefix_sum,
)


@struct
class GroupTile:
    """A `GemmTile` whose operands end where its group does."""

    grouping: Grouping
    outer: Any
    inner: Any  # the group
    row: Any
    col: Any
    first_k: Any
    last_k: Any  # at least one more, so that an empty group sums a step of zeros
    cols: Any
    end: Any  # of the rows, or of k

    def of_a(self, a: Any) -> Any:
        """Rows past a group's end are never stored, and TMA is quicker to load them than to give zeros."""
        if self.grouping.widest:
            return a.member(0, self.inner)
        return a.run(0, self.end) if self.grouping.along_k else a

    def of_b(self, b: Any) -> Any:
        if self.grouping.widest:
            return b
        return b.run(0, self.end) if self.grouping.along_k else b.member(0, self.inner)

    def of_out(self, out: Any) -> Any:
        return (
            out.member(0, self.inner) if self.grouping.along_k else out.member(0, self.inner).run(0, self.end)
        )

    def has_rows_from(self, row: Any) -> Any:
        return self.grouping.along_k or self.grouping.widest > 0 or self.row + row < self.end

    def operands(self, a: Matrix, b: Matrix, out: Output) -> tuple[Matrix, Matrix, Output]:
        a = a.cut(a.rows, self.end) if self.grouping.along_k else a.run(0, self.end)
        return (
            a.window(self.row, self.first_k),
            self.of_b(b).window(self.first_k, self.col),
            self.of_out(out).window(self.row, self.col),
        )


@struct
class GroupSchedule:
    """Numbers the tiles of each group in bands, down first, so that neighbours share a panel of B.

    Where the groups are runs of rows, the plan has a line for each row of tiles: its group, and the first
    row, the end and the first line of its band. Where they lie along k, it has a line for each group: its
    start and end.
    """

    grouping: Grouping
    plan: Any
    across: Divisor  # tiles
    down: Divisor  # tiles of a group that lies along k
    cols: Any  # of a tile
    k: Any

    def total(self) -> Any:
        wait_for_prerequisites()  # the product starts while the plan is being written
        return self.plan[0]

    def mine(self) -> Any:
        cluster = self.grouping.cluster
        return rolled_range(cuda.blockIdx.x // cluster, self.total(), cuda.gridDim.x // cluster)

    def work(self, index: Any) -> GroupTile:
        grouping, line, zero = self.grouping, register_array(4, np.int32), np.int32(0)
        mine, number = cuda.blockIdx.x % grouping.cluster * grouping.rows, self.across.divmod(index)[0]
        if grouping.along_k:
            group, down = self.down.divmod(number)
            ptx.load_vector(line, self.plan + 4 * (group + 1))
            row, col = down * grouping.height + mine, (index - number * self.across.value) * self.cols
            return GroupTile(
                grouping, zero, group, row, col, line[0], max(line[1], line[0] + 1), self.cols, line[1]
            )
        ptx.load_vector(line, self.plan + 4 * (number + 1))
        within, height = (
            np.uint32(index - line[3] * self.across.value),
            ceil_div(line[2] - line[1], grouping.height),
        )
        across = np.int32(within // np.uint32(height))
        down = np.int32(within) - across * height
        row, col, cols = line[1] + down * grouping.height + mine, across * self.cols, self.cols
        if grouping.widest:  # the band's tiles get equal shares of its rows
            share = ceil_div(line[2] - line[1], 16 * height) * 16
            row, col = across * grouping.rows * grouping.cluster + mine, line[1] + down * share
            cols = min(share, ceil_div(line[2] - col, 16) * 16)
        return GroupTile(grouping, zero, line[0], row, col, zero, self.k, cols, line[2])


@cuda.jit
def plan_groups(schedule: GroupSchedule, offsets: Matrix, length: Any, out: Matrix, spoiled: Any) -> None:
    """Write the plan. Rows of no group get 0; and if the offsets are bad, all of `out` gets `spoiled`.

    `offsets` is a column, and should rise from 0 or more to at most `length`. Each warp checks that.
    """
    launch_dependents()
    lane, groups, is_bad = cuda.threadIdx.x % 32, offsets.rows - 1, False
    for group in range(lane, max(groups, 1), 32):
        start, stop = offsets.pointer(group, 0)[0], offsets.nearest(group + 1, 0)
        is_bad |= (start < 0) | (stop < start) | (stop > length)
    if ptx.ballot(is_bad):
        if cuda.grid(1) == 0:
            schedule.plan[0] = 0
        for group in range(groups if schedule.grouping.along_k else 1):
            _fill(out.member(0, group), spoiled)
        return
    if cuda.grid(1) < 32:
        _write_plan(schedule, offsets)
    if not schedule.grouping.along_k:
        _fill(out.cut(np.int32(offsets.pointer(0, 0)[0]), out.cols), 0 * length)
        _fill(out.window(np.int32(offsets.pointer(groups, 0)[0]), 0), 0 * length)


@device_function
def _write_plan(schedule: GroupSchedule, offsets: Matrix) -> None:
    """By one warp, with a lane for each group."""
    grouping, lines = schedule.grouping, convert(0, np.int32)
    for first in range(0, offsets.rows - 1, 32):
        group = first + cuda.threadIdx.x
        start = convert(offsets.nearest(group, 0), np.int32)
        stop = convert(offsets.nearest(group + 1, 0), np.int32)
        if grouping.along_k:
            if group < offsets.rows - 1:
                ptx.store_vector(schedule.plan + 4 * (group + 1), make_array(start, stop, start, stop))
        else:
            count = ceil_div(stop - start, grouping.height)
            ends = lines + warp_prefix_sum(count)
            for down in range(count):
                above = down // grouping.band * grouping.band  # rows of tiles in the group's earlier bands
                top = start + above * grouping.height
                end = top + min(grouping.band * grouping.height, stop - top)
                line = make_array(group, top, end, ends - count + above)
                ptx.store_vector(schedule.plan + 4 * (ends - count + down + 1), line)
            lines = ptx.shuffle(ends, 31)
    if cuda.threadIdx.x == 0:
        down = (offsets.rows - 1) * schedule.down.value if grouping.along_k else lines
        schedule.plan[0] = down * schedule.across.value


@device_function
def _fill(out: Matrix, value: Any) -> None:
    """By the whole grid, a warp to a row."""
    for row in range(np.int32(cuda.grid(1)) // 32, out.rows, np.int32(cuda.gridsize(1)) // 32):
        for col in range(cuda.threadIdx.x % 32, out.cols, 32):
            out.pointer(row, col)[0] = value
