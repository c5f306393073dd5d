"""The dense product on Hopper: persistent and warp-specialised, by TMA and `wgmma`."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._gemm.config_sm90 import GemmConfig
from numba_kernels.device import (
    RegisterArray,
    Schedule,
    TmaTensor,
    device_function,
    register_array,
    rolled_range,
    static_range,
    wgmma_async,
    wgmma_wait,
    wgmma_wait_for,
)


@cuda.jit
def gemm_wgmma(config: GemmConfig, a: TmaTensor, b: TmaTensor, out: Any, schedule: Schedule) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias).

    A block is persistent. It forms one tile of `out` after another, `config.depth` of k a step.
    One producer thread fills a ring of stages with slices of A and B by TMA, which signals a stage "full".
    Each consumer warpgroup multiplies 64 rows of the tile, and each of its warps signals "empty". The
    producer does not stop between tiles, so the next one's loads run behind this one's epilogue.

    The two blocks of a cluster take tiles one below the other, and each multicasts half of their B.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    a_tiles, b_tiles = config.a_tiles.over(shared), config.b_tiles.over(shared)
    ring, roles = config.ring, config.roles
    if cuda.threadIdx.x == 32:
        a.prefetch()
        b.prefetch()
    ring.start()
    step = 0
    if not roles.is_producer():
        roles.become_consumer()
        warp = roles.warp()
        acc = register_array((1, config.cols // 8, 4), config.sum_type)
        for index in schedule.mine():
            work = schedule.work(index)
            steps = (work.last_k - work.first_k - 1) // config.depth + 1  # `ceil_div` lengthens the main loop
            _mainloop(acc, config, shared, warp // 4 * 64, step, step + steps)
            step += steps
            out.member(work.outer, work.inner).store_tiles(acc, work.row + 16 * warp, work.col)
        out.finish()
    elif roles.become_producer():
        for index in schedule.mine():
            work = schedule.work(index)
            left, right = a.member(work.outer, work.inner), b.member(work.outer, work.inner)
            for k in rolled_range(work.first_k, work.last_k, config.depth):
                full = ring.acquire(step, a.boxes.nbytes + b.boxes.nbytes)
                left.load(a_tiles.at(ring.stage(step)), work.row, k, full)
                right.load(b_tiles.at(ring.stage(step)), k, work.col, full)
                step += 1
        ring.drain(step)


@device_function
def _mainloop(acc: RegisterArray, config: GemmConfig, shared: Any, row: Any, first: Any, last: Any) -> None:
    """acc = the sum of the products of the steps from `first` to `last`, for the 64 rows from `row`."""
    ring, a_tiles, b_tiles = config.ring, config.a_tiles.over(shared), config.b_tiles.over(shared)
    if config.is_float8:
        _mainloop_float8(acc.reshape(-1), config, shared, row, first, last)
        return
    for step in rolled_range(first, last):
        ring.wait(step)
        wgmma_async(acc, a_tiles.at(ring.stage(step)), row, b_tiles.at(ring.stage(step)), step > first)
        wgmma_wait(1)  # this step's product stays under way, so that the tensor cores never run dry
        if step > first:
            ring.release(step - 1)
    wgmma_wait_for(acc)
    ring.release(last - 1)


@device_function
def _mainloop_float8(
    acc: RegisterArray, config: GemmConfig, shared: Any, row: Any, first: Any, last: Any
) -> None:
    """The tensor cores keep only some 14 bits of a sum of float8 products, so each step's is added here."""
    ring, a_tiles, b_tiles = config.ring, config.a_tiles.over(shared), config.b_tiles.over(shared)
    part = register_array(acc.size, acc.dtype)
    acc.fill(0)
    for step in rolled_range(first, last):
        ring.wait(step)
        wgmma_async(part, a_tiles.at(ring.stage(step)), row, b_tiles.at(ring.stage(step)), False)
        wgmma_wait_for(part)
        ring.release(step)
        for i in static_range(len(acc)):
            acc[i] += part[i]
