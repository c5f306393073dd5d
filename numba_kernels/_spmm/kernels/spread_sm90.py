"""Blocked-ELL times dense on Hopper, for 16-bit blocks so small and so many that it multiplies zeros."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config_sm90 import SpreadConfig
from numba_kernels.device import (
    Matrix,
    PipelineState,
    RegisterArray,
    Schedule,
    SharedTile,
    TmaTensor,
    device_function,
    load_a,
    register_array,
    rolled_range,
    static_range,
    wgmma_async_from_registers,
    wgmma_wait_for,
)


@cuda.jit
def spmm_spread(
    config: SpreadConfig, schedule: Schedule, places: Matrix, values: Matrix, b: TmaTensor, out: Any
) -> None:
    """out = alpha * a @ b + beta * out, as a dense product whose A is spread out only on the chip.

    A warp's fragment of A is 16 x 16, and so lies within one block or is all zeros. `places` has a line for
    each block row, and says for each 16 of k where that fragment starts in the values, or -1.

    One producer thread loads B by TMA, which signals a stage "full", and each consumer warp signals it
    "empty". The two blocks of a cluster take tiles one below the other, and each multicasts half of their B.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    roles, b_tiles, steps = config.roles, config.b_tiles.over(shared), places.cols // 4
    if cuda.threadIdx.x == 32:
        b.prefetch()
        out.prefetch()
    config.ring.start()
    state = config.ring.first(config.ring.stages)
    if not roles.is_producer():
        roles.become_consumer()
        acc = register_array((1, config.cols // 8, 4), np.float32)
        for index in schedule.mine():
            work = schedule.work(index)
            row = work.row + 16 * roles.warp()
            top = min(row, values.rows - 16)  # what lies past the edge is never stored
            mine = places.window(top // config.size, 0), values.window(top, 0)
            state = _mainloop(acc, config, shared, mine[0], mine[1], state, steps)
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
def _mainloop(
    acc: RegisterArray,
    config: SpreadConfig,
    shared: Any,
    places: Matrix,
    values: Matrix,
    state: PipelineState,
    steps: Any,
) -> PipelineState:
    """Each warp fetches its 16 rows of A into a ring of its own. Its lanes hold the places of eight steps."""
    a_tiles, b_tiles = config.a_tiles.over(shared), config.b_tiles.over(shared)
    stages, lane, stage = config.a_stages, cuda.threadIdx.x % 32, 0
    mine, a = cuda.threadIdx.x // 32 * stages, register_array((2, 4, 8), values.data.dtype)
    held, coming = _place(places, lane), _place(places, 32 + lane)
    for ahead in static_range(stages):
        _fetch(a_tiles.at(mine + ahead), values, ptx.shuffle(held, 4 * ahead + lane % 8 // 2))
    _load_fragments(a[0], a_tiles.at(mine), stages)
    for pair in rolled_range(0, max(steps, 1), 2):  # the two sets of fragments take turns
        for half in static_range(2):
            state.wait()
            wgmma_async_from_registers(acc, a[half], b_tiles.at(state.stage), pair + half > 0)
            ahead = pair + half + stages
            if ahead % 8 == 0:
                held, coming = coming, _place(places, 4 * ahead + 32 + lane)
            cuda.syncwarp()
            _fetch(a_tiles.at(mine + stage), values, ptx.shuffle(held, ahead % 8 * 4 + lane % 8 // 2))
            stage = stage + 1 if stage + 1 < stages else 0
            _load_fragments(a[1 - half], a_tiles.at(mine + stage), stages)
            wgmma_wait_for(acc)  # meanwhile the other warpgroup keeps the tensor cores busy
            state.release()
            state = state.next()
    ptx.cp_async_wait(0)
    cuda.syncwarp()
    return state


@device_function
def _load_fragments(a: RegisterArray, tile: SharedTile, stages: Any) -> None:
    ptx.cp_async_wait(stages - 1)
    cuda.syncwarp()
    for i in static_range(4):
        load_a(a[i].reshape(1, 8), tile, 0, 16 * i)


@device_function
def _place(places: Matrix, fragment: Any) -> Any:
    return places.data[fragment] if fragment < places.cols else np.int32(-1)


@device_function
def _fetch(tile: SharedTile, values: Matrix, place: Any) -> None:
    """Start to copy four fragments, two lanes to a row of each. `place` is that of this lane's fragment."""
    down, across = cuda.threadIdx.x % 32 // 8, cuda.threadIdx.x % 8 * 8
    source = values.data + (down * values.row_stride + (max(place, 0) + across % 16))
    for i in static_range(0, 16, 4):
        ptx.cp_async(tile.pointer(down + i, across), source + i * values.row_stride, 16 if place >= 0 else 0)
    ptx.cp_async_commit()
