"""Blocked-ELL times dense on Hopper, for 16-bit blocks so small and so many that it multiplies zeros."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config_sm90 import SpreadConfig
from numba_kernels.device import (
    ACCUMULATOR,
    Matrix,
    RegisterArray,
    Schedule,
    TmaTensor,
    device_function,
    register_array,
    rolled_range,
    static_range,
    wgmma_async_from_registers,
    wgmma_wait_for,
)

_AHEAD = 192  # columns of the values, that are called into the cache before they are loaded


@cuda.jit
def spmm_spread(
    config: SpreadConfig, schedule: Schedule, places: Matrix, values: Matrix, b: TmaTensor, out: Any
) -> None:
    """out = alpha * a @ b + beta * out, as a dense product whose A exists only in registers.

    A warp's fragment of A is 16 x 16, and so lies within one block or is all zeros. `places` has a line for
    each block row, and says for each 16 of k where that fragment starts in the values, or -1.

    One producer thread loads B by TMA, which signals a stage "full", and each consumer warp signals it
    "empty". The two blocks of a cluster take tiles one below the other, and each multicasts half of their B.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    roles, b_tiles, steps = config.roles, config.b_tiles.over(shared), places.cols // 4
    config.ring.start()
    state = config.ring.at(0)
    if not roles.is_producer():
        roles.become_consumer()
        down, across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)
        acc = register_array((1, config.cols // 8, 4), np.float32)
        slots, is_stored = register_array(4, np.int32), register_array(4, np.int32)
        a, coming = register_array((4, 8), values.data.dtype), register_array((4, 8), values.data.dtype)
        for index in schedule.mine():
            work = schedule.work(index)
            row = work.row + 16 * roles.warp()
            top = min(row, values.rows - 16)  # what lies past the edge is never stored
            line, mine = places.pointer(top // config.size, 0), values.window(top + down, across)
            ptx.load_vector(slots, line)
            _load_fragments(coming, is_stored, mine, slots)
            ptx.load_vector(slots, line + 4 * min(1, steps - 1))
            for step in rolled_range(max(steps, 1)):
                for i in static_range(4):
                    if is_stored[i]:
                        a[i].assign(coming[i])
                    else:
                        a[i].fill(0)
                state.wait()
                wgmma_async_from_registers(acc, a, b_tiles.at(state.stage), step > 0)
                _load_fragments(coming, is_stored, mine, slots)
                ptx.load_vector(slots, line + 4 * min(step + 2, steps - 1))
                wgmma_wait_for(acc)  # meanwhile the other warpgroup keeps the tensor cores busy
                state.release()
                state = state.next()
            out.store_tiles(acc, row, work.col)
        out.finish()
    elif roles.become_producer():
        for index in schedule.mine():
            work = schedule.work(index)
            for step in rolled_range(steps):
                b.load(b_tiles.at(state.stage), 64 * step, work.col, state.acquire(b.boxes.nbytes))
                state = state.next()
        state.drain()


@device_function
def _load_fragments(
    into: RegisterArray, is_stored: RegisterArray, values: Matrix, slots: RegisterArray
) -> None:
    """Start to load this lane's part of four fragments. `values` starts at its first element."""
    pairs, lower = into.reshape(4, 4, 2), values.data + 8 * values.row_stride
    for i in static_range(4):
        is_stored[i] = slots[i] >= 0
        if is_stored[i]:
            for j in static_range(4):
                ptx.load_vector(pairs[i, j], (lower if j % 2 else values.data) + slots[i] + j // 2 * 8)
    ahead = max(max(slots[0], slots[1]), max(slots[2], slots[3])) + _AHEAD
    if _AHEAD <= ahead < values.cols:
        ptx.prefetch((lower if cuda.threadIdx.x % 2 else values.data) + ahead)
