"""dq in the backward pass by `mma.sync`: the sum over the blocks of keys, and the order of its terms."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.kernels.scheduler import AttentionParams, WorkTile
from numba_kernels.device import (
    Matrix,
    Output,
    RegisterArray,
    device_function,
    register_array,
    rolled_range,
    static_range,
    struct,
)

FINISHED = 2**31 - 1  # the progress of a block that has added all it has
DQ_ROWS = 64  # to a block of `attention_dq`


@struct
class QuerySums:
    """One head's dq before it is scaled and rounded, for a sequence that starts at token `first`.

    Each 8 tokens are stored in the order of the accumulators, so that a warp's access is contiguous.
    """

    data: Any
    dim: Any
    first: Any
    queries: Any

    def add(self, acc: RegisterArray, row: Any, col: Any) -> None:
        """Add a warp's accumulators, whose corner is at (row, col), atomically."""
        query, run = row + cuda.threadIdx.x % 32 // 4, register_array(4, acc.dtype)
        mine = self._pointer(query, col)
        for down in static_range(0, 16 * acc.shape[0], 8):
            if query + down < self.queries:
                for j in static_range(0, acc.shape[1], 2):
                    target = mine + (down * self.dim + 64 * j)
                    for n in static_range(4):
                        run[n] = acc[down // 16, j + n // 2, down // 8 % 2 * 2 + n % 2]
                    if acc.dtype.itemsize == 4 and ptx.capability() >= 90:
                        ptx.atomic_add_vector(target, run)
                    else:
                        for n in static_range(4):
                            ptx.atomic_add(target + n * self._apart(), run[n])

    def read(self, acc: RegisterArray, row: Any, col: Any) -> None:
        """Fill the accumulators acc[0, j] of the rows that the sequence has."""
        query = row + cuda.threadIdx.x % 32 // 4
        mine = self._pointer(query, col)
        for half in static_range(2):
            if query + 8 * half < self.queries:
                for j in static_range(0, acc.shape[1], 2):
                    source = mine + (8 * half * self.dim + 64 * j)
                    for n in static_range(4):
                        acc[0, j + n // 2, 2 * half + n % 2] = source[n * self._apart()]

    def _apart(self) -> Any:
        """A lane has four of a query's 16 columns. They lie side by side if one instruction can add them."""
        return 1 if self.data.dtype.itemsize == 4 and ptx.capability() >= 90 else 32

    def _pointer(self, query: Any, col: Any) -> Any:
        """At the first of those four."""
        token = self.first + query
        lane = (token & 7) * 4 + cuda.threadIdx.x % 4
        return (
            self.data
            + np.int64(token & -8) * self.dim
            + (8 * col + (4 * lane if self._apart() == 1 else lane))
        )


@device_function
def query_sums(sums: Matrix, dim: Any, work: WorkTile, peer: Any) -> QuerySums:
    return QuerySums(sums.member(work.batch, work.query_head(peer)).data, dim, work.first_query, work.queries)


@device_function
def draw_ticket(counter: Any, shared: Any) -> Any:
    """How many blocks have come here before this one. `shared` is an int32 that the block may use."""
    if cuda.threadIdx.x == 0:
        shared[0] = ptx.fetch_add(counter, 1)
    cuda.syncthreads()
    return ptx.shuffle(shared[0], 0)  # which tells the assembler that all lanes have the same


@struct
class Turns:
    """Makes the blocks of one head add to each query's sum in the order of their tickets.

    All go through the queries in the same direction, and each publishes how far it has come. A block adds at
    a position once the `earlier` blocks of its head are past it. Those have drawn their tickets, so they are
    running or done, and no order of starting can deadlock. What a mask hides from one of them, it is past.
    """

    progress: Any  # points at this block's int32; those of the earlier ones lie before it
    earlier: Any
    cleared: RegisterArray  # the least progress that this thread saw when it last looked

    def publish(self, position: Any) -> None:
        """The block has added all it has before `position`. A barrier must follow those additions."""
        if cuda.threadIdx.x == 0:
            ptx.store_release(self.progress, position)

    def wait(self, position: Any) -> None:
        """Each thread watches its share of the earlier blocks, so a barrier must follow."""
        if self.cleared[0] <= position:
            self.cleared[0] = FINISHED
            for back in rolled_range(cuda.blockDim.x - cuda.threadIdx.x, self.earlier + 1, cuda.blockDim.x):
                self.cleared[0] = min(self.cleared[0], ptx.wait_until_above(self.progress + -back, position))


@cuda.jit
def attention_dq(slices: Any, params: AttentionParams, sums: Matrix, dq: Output) -> None:
    """dq = scale * sums. A block has `DQ_ROWS` queries, 16 to a warp; a step has `slices.length` columns."""
    work = params.work_tile(cuda.blockIdx.x, DQ_ROWS)
    row = work.row + cuda.threadIdx.x // 32 * 16
    for col in rolled_range(0, sums.cols, slices.length):
        acc = register_array((1, slices.length // 8, 4), slices.dtype)
        query_sums(sums, sums.cols, work, 0).read(acc, row, col)
        if work.broken:
            acc.fill(math.nan)
        work.of_results(dq).store_tiles(acc, row, col)
