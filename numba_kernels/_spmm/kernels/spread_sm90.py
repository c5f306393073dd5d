"""Blocked-ELL times dense on Hopper, for 16-bit blocks so small and so many that it multiplies some zeros."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config_sm90 import SpreadConfig
from numba_kernels._spmm.kernels.scheduler import Splits, Unsplit
from numba_kernels.device import (
    Matrix,
    PipelineState,
    RegisterArray,
    Schedule,
    TmaTensor,
    device_function,
    launch_dependents,
    register_array,
    rolled_range,
    static_range,
    wgmma_async_picked,
    wgmma_wait,
    wgmma_wait_for,
)


@cuda.jit
def spmm_spread(
    config: SpreadConfig, schedule: Schedule, splits: Splits | Unsplit, places: Matrix, needed: Matrix,
    values: Matrix, b: TmaTensor, out: Any,
) -> None:  # fmt: skip
    """out = alpha * a @ b + beta * out, as a dense product whose A is spread out only in shared memory.

    A tile has 128 rows, and a step 64 of k. Each consumer warpgroup multiplies 64 of the rows, one slice of
    16 of k at a time, and leaves out the slices that are all zeros. `places.py` describes the two tables.

    The producer warpgroup copies A's fragments by `cp.async`, or zeros where there is no block, and loads B
    by TMA. Both signal a stage "full", and each consumer warp signals it "empty". The two blocks of a cluster
    take tiles one below the other, and each multicasts half of their B. The splits are `schedule`'s members.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    roles, steps = config.roles, (schedule.k - 1) // 64 + 1
    if cuda.threadIdx.x == 32:
        b.prefetch()
        out.prefetch()
    config.ring.start()
    launch_dependents()
    state = config.ring.first(config.ring.stages)
    if not roles.is_producer():
        roles.become_consumer()
        warp, acc = roles.warp(), register_array((1, config.cols // 8, 4), np.float32)
        for index in schedule.mine():
            work = schedule.work(index)
            mine, share = needed.window(work.row // 64 + warp // 4, 0), splits.share(work.inner, steps)
            state = _mainloop(acc, config, shared, warp // 4 * 64, mine, state, share)
            out.member(0, work.inner).store_tiles(acc, work.row + 16 * warp, work.col)
        out.finish()
    else:
        warp = roles.become_producer_warp()
        for index in schedule.mine():
            work = schedule.work(index)
            share = splits.share(work.inner, steps)
            state = _produce(config, shared, work, warp, places, values, b, state, share)
        state.drain()


@device_function
def _mainloop(
    acc: RegisterArray, config: SpreadConfig, shared: Any, row: Any, needed: Matrix, state: PipelineState,
    share: tuple[Any, Any],
) -> PipelineState:  # fmt: skip
    """acc = the product of a tile's 64 rows from `row`. A word of `needed` has the bits of eight steps."""
    a_tiles, b_tiles = config.a_tiles.over(shared), config.b_tiles.over(shared)
    (start, stop), before, words, bits = share, state, np.int32(0), np.int32(0)
    acc.fill(0)
    for step in rolled_range(start, stop):
        if step % 8 == 0 or step == start:
            if step % 256 == 0 or step == start:  # seldom, since the fence below waits for this load
                words = _entry(needed, step // 256 * 32 + cuda.threadIdx.x % 32, 0)
            bits = ptx.shuffle(words, step // 8 % 32) >> step % 8 * 4
        state.wait()
        ptx.fence_proxy_async()  # the producers cannot make it, since they do not wait for their copies
        wgmma_async_picked(acc, bits & 15, a_tiles.at(state.stage), row, b_tiles.at(state.stage))
        wgmma_wait(1)
        if step > start:
            before.release()
        before, state, bits = state, state.next(), bits >> 4
    wgmma_wait_for(acc)
    if stop > start:
        before.release()
    return state


@device_function
def _produce(
    config: SpreadConfig, shared: Any, work: Any, warp: Any, places: Matrix, values: Matrix, b: TmaTensor,
    state: PipelineState, share: tuple[Any, Any],
) -> PipelineState:  # fmt: skip
    """Each warp spreads 32 rows of A, eight lanes to a row. The warps take turns at loading B.

    The lanes hold the places of eight steps, for the upper 16 rows and for the lower.
    """
    a_tiles, b_tiles = config.a_tiles.over(shared), config.b_tiles.over(shared)
    (start, stop), lane, row = share, cuda.threadIdx.x % 32, work.row + 32 * warp
    down, across = lane // 8, lane % 8 * 8
    held, coming = register_array(2, np.int32), register_array(2, np.int32)
    origin, stride = values.pointer(row + down, across % 16), 4 * values.row_stride
    _read_places(coming, places, row, config.size, 4 * start + lane)
    for first in rolled_range(start, stop, 8):
        held.assign(coming)
        _read_places(coming, places, row, config.size, 4 * first + 32 + lane)
        for step in rolled_range(first, min(first + 8, stop)):
            tile = a_tiles.at(state.stage)
            state.reserve()
            if step % 4 == warp and ptx.elect_sync():
                ptx.mbarrier_arrive_expect_tx(state.full(), b.boxes.nbytes)
                b.load(b_tiles.at(state.stage), 64 * step, work.col, state.full())
            for half in static_range(2):
                place = ptx.shuffle(held[half if config.size == 16 else 0], 4 * (step - first) + across // 16)
                source = origin + 4 * half * stride + max(place, 0)
                for i in static_range(16 * half, 16 * half + 16, 4):
                    target = tile.beyond(32 * warp + down + i % 8, across, i - i % 8, 0)
                    ptx.cp_async(target, source, 16 if place >= 0 else 0)
                    source += stride
            ptx.cp_async_mbarrier_arrive(state.full())
            state = state.next()
    return state


@device_function
def _read_places(into: RegisterArray, places: Matrix, row: Any, size: Any, fragment: Any) -> None:
    for half in static_range(2):
        into[half] = _entry(places.window((row + 16 * half) // size, 0), fragment, -1)


@device_function
def _entry(table: Matrix, col: Any, past_the_edge: Any) -> Any:
    return table.data[col] if table.contains(0, col) else np.int32(past_the_edge)
