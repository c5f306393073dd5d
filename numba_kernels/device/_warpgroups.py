"""Warp specialisation on sm_90: the roles of warpgroups, and their asynchronous products by `wgmma`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import RegisterArray, device_function, static, static_range
from ..ptx.warpgroups import descriptor_low, join_halves
from ._tiles import SharedTile


@static
@dataclass(frozen=True)
class Roles:
    """A block of `consumers` warpgroups that compute, and after them one whose only job is to load."""

    consumers: int
    producer_registers: int = 40  # if there are two consumers, which share the rest

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    def warp(self) -> Any:
        """This warp's number. The shuffle tells the assembler that all its lanes agree."""
        return ptx.shuffle(cuda.threadIdx.x // 32, 0)

    def is_producer(self) -> Any:
        return self.warp() >= 4 * self.consumers

    def become_producer(self) -> Any:
        """Give up the registers that only consumers need. True in the one thread that issues the loads."""
        return self.become_producer_warp() == 0 and ptx.elect_sync() != 0

    def become_producer_warp(self) -> Any:
        """As `become_producer`, where the warpgroup has several jobs. Gives the warp's number in it."""
        if self.consumers > 1:
            ptx.setmaxnreg_dec(self.producer_registers if self.consumers == 2 else 32)
        return self.warp() - 4 * self.consumers

    def become_consumer(self) -> None:
        """Take the registers that the producer gives up, by `setmaxnreg`."""
        if self.consumers > 1:
            ptx.setmaxnreg_inc((504 - self.producer_registers) // 16 * 8 if self.consumers == 2 else 160)

    def take_turn(self) -> None:
        """Ping-pong: wait until the warpgroup before passes the turn. The last passes it once at first."""
        ptx.bar_sync(1 + self.warp() // 4, 256)

    def pass_turn(self) -> None:
        """Let the next consumer warpgroup through its `take_turn`."""
        group = self.warp() // 4
        ptx.bar_arrive(group + 2 if group + 1 < self.consumers else 1, 256)


@device_function
def wgmma_descriptor(tile: SharedTile, row: Any, k: Any) -> Any:
    """The matrix descriptor of an m x k tile from (row, k) on. `ptx.warpgroups` gives the format."""
    layout = tile.layout
    line_bytes = layout.width * layout.dtype.itemsize
    panels = layout.lines * line_bytes // 16 if layout.by_columns else 1
    swizzle = 1 << 30 if line_bytes == 128 else -(2 << 30) if line_bytes == 64 else -(1 << 30)
    low = descriptor_low(tile.pointer(0, 0), panels << 16)
    return join_halves(low + layout.offset(row, k) // layout.chunk, np.int32(swizzle + line_bytes // 2))


@device_function
def wgmma_async(
    acc: RegisterArray, a: SharedTile, row: Any, b: SharedTile, accumulate: Any, depth: Any = 0
) -> None:
    """Start acc = a[row : row + 64] @ b, plus acc if `accumulate`, as one group, by a whole warpgroup.

    Each warp gets 16 of the rows as acc[j], 16 x 8 tiles in `mma.sync`'s layout. Only 16-bit tiles may have
    k across their lines. Leave acc and the tiles alone until `wgmma_wait` or `wgmma_wait_for`.
    If the constant `depth` is given, only so much of k is used.
    """
    ptx.fence_registers(acc)
    ptx.wgmma_fence()
    wgmma_issue(acc, a, row, b, accumulate, depth)
    ptx.wgmma_commit()


@device_function
def wgmma_async_narrowed(
    acc: RegisterArray, cols: Any, a: SharedTile, row: Any, b: SharedTile, accumulate: Any
) -> None:
    """`wgmma_async` on the first `cols` columns, a multiple of 16, for tiles with 128 bytes of k."""
    left, right, chunk = wgmma_descriptor(a, row, 0), wgmma_descriptor(b.transposed(), 0, 0), a.layout.chunk
    a_step, b_step = a.layout.offset(0, 2 * chunk) // chunk, b.layout.offset(2 * chunk, 0) // chunk
    a_type, b_type, a_turned, b_turned = (
        a.layout.dtype,
        b.layout.dtype,
        a.layout.by_columns,
        not b.layout.by_columns,
    )
    ptx.wgmma_group(acc, cols, a_type, left, a_step, a_turned, b_type, right, b_step, b_turned, accumulate)


@device_function
def wgmma_async_picked(acc: RegisterArray, picked: Any, a: SharedTile, row: Any, b: SharedTile) -> None:
    """`wgmma_async` that adds the quarters of k with a bit in `picked`, for tiles with 128 bytes of k."""
    left, right = wgmma_descriptor(a, row, 0), wgmma_descriptor(b.transposed(), 0, 0)
    x, y, chunk = a.layout, b.layout, a.layout.chunk
    a_step, b_step = x.offset(0, 2 * chunk) // chunk, y.offset(2 * chunk, 0) // chunk
    ptx.wgmma_picked(
        acc, picked, x.dtype, left, a_step, x.by_columns, y.dtype, right, b_step, not y.by_columns
    )


@device_function
def wgmma_issue(
    acc: RegisterArray, a: SharedTile, row: Any, b: SharedTile, accumulate: Any, depth: Any = 0
) -> None:
    """`wgmma_async` without the fence and the commit, so that several can make one group."""
    for k in static_range(0, depth if depth else a.layout.cols, 2 * a.layout.chunk):
        left, right = wgmma_descriptor(a, row, k), wgmma_descriptor(b.transposed(), 0, k)
        a_type, b_type, add = a.layout.dtype, b.layout.dtype, k > 0 or accumulate
        ptx.wgmma(acc, a_type, left, a.layout.by_columns, b_type, right, not b.layout.by_columns, add)


@device_function
def wgmma_async_from_registers(acc: RegisterArray, a: RegisterArray, b: SharedTile, accumulate: Any) -> None:
    """As `wgmma_async`, with each warp's rows of A as fragments a[i], one after the other along k."""
    ptx.fence_registers(acc)
    ptx.fence_registers(a)
    ptx.wgmma_fence()
    for i in static_range(len(a)):
        right = wgmma_descriptor(b.transposed(), 0, i * 2 * b.layout.chunk)
        ptx.wgmma_from_registers(
            acc, a[i], b.layout.dtype, right, not b.layout.by_columns, i > 0 or accumulate
        )
    ptx.wgmma_commit()


@device_function
def wgmma_wait(pending: Any) -> None:
    """Wait for all but the latest `pending` groups, whose tiles are then free."""
    ptx.wgmma_wait(pending)


@device_function
def wgmma_wait_for(acc: RegisterArray, pending: Any = 0) -> None:
    """`wgmma_wait`, after which `acc` may be read."""
    ptx.wgmma_wait(pending)
    ptx.fence_registers(acc)
