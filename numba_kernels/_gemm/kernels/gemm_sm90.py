"""The dense product on Hopper."""

from typing import Any

from numba import cuda

from numba_kernels._compiler import device_function, rolled_range
from numba_kernels._gemm.config_sm90 import GemmConfig
from numba_kernels.device import (
    Schedule,
    TmaTensor,
    register_array,
    static_range,
    wgmma_async,
    wgmma_wait,
    wgmma_wait_for,
)
from numba_kernels.ptx import RegisterArray


@cuda.jit
def gemm_wgmma(config: GemmConfig, a: TmaTensor, b: TmaTensor, out: Any, schedule: Schedule) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias). Each block forms tile after tile.

    One thread has the copy engine fill a ring of stages with slices of A and B; the engine signals "full".
    Each consumer warpgroup multiplies 64 rows of the tile, and each of its warps signals "empty". The
    producer does not stop between tiles, so the next one's loads run behind this one's epilogue.
    """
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
            steps = (work.last_k - work.first_k - 1) // config.depth + 1
            _multiply(acc, config, warp // 4 * 64, step, step + steps)
            step += steps
            out.member(work.outer, work.inner).store_tiles(acc, work.row + 16 * warp, work.col)
        out.finish()
    elif roles.become_producer():
        for index in schedule.mine():
            work = schedule.work(index)
            left, right = a.member(work.outer, work.inner), b.member(work.outer, work.inner)
            for k in rolled_range(work.first_k, work.last_k, config.depth):
                full = ring.acquire(step, a.boxes.nbytes + b.boxes.nbytes)
                left.load(config.a_tiles.at(ring.stage(step)), work.row, k, full)
                right.load(config.b_tiles.at(ring.stage(step)), k, work.col, full)
                step += 1
        ring.drain(step)


@device_function
def _multiply(acc: RegisterArray, config: GemmConfig, row: Any, first: Any, last: Any) -> None:
    """acc = the sum of the products of these steps."""
    ring = config.ring
    if config.is_float8:
        _multiply_float8(acc.reshape(-1), config, row, first, last)
        return
    for step in rolled_range(first, last):
        ring.wait(step)
        wgmma_async(
            acc, config.a_tiles.at(ring.stage(step)), row, config.b_tiles.at(ring.stage(step)), step > first
        )
        wgmma_wait(1)  # this step's product stays under way, so that the tensor cores never run dry
        if step > first:
            ring.release(step - 1)
    wgmma_wait_for(acc)
    ring.release(last - 1)


@device_function
def _multiply_float8(acc: RegisterArray, config: GemmConfig, row: Any, first: Any, last: Any) -> None:
    """The tensor cores keep only some 14 bits of a sum of float8 products, so each step's is added here."""
    ring, part = config.ring, register_array(acc.size, acc.dtype)
    acc.fill(0)
    for step in rolled_range(first, last):
        ring.wait(step)
        wgmma_async(
            part, config.a_tiles.at(ring.stage(step)), row, config.b_tiles.at(ring.stage(step)), False
        )
        wgmma_wait_for(part)
        ring.release(step)
        for i in static_range(len(acc)):
            acc[i] += part[i]
