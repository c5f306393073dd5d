"""The dense product on Hopper."""

from typing import Any

from numba import cuda

from .._compiler import device_function, rolled_range
from ..device import (
    Schedule,
    TiledMatrix,
    finish_products,
    register_array,
    start_product,
    static_range,
    wait_products,
)
from ..ptx import RegisterArray
from .hopper_plan import HopperPlan


@cuda.jit
def gemm_wgmma(plan: HopperPlan, a: TiledMatrix, b: TiledMatrix, out: Any, schedule: Schedule) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias). Each block forms tile after tile.

    One thread has the copy engine fill a ring of stages with slices of A and B; the engine signals "full".
    Each consumer warpgroup multiplies 64 rows of the tile, and each of its warps signals "empty". The
    producer does not stop between tiles, so the next one's loads run behind this one's epilogue.
    """
    ring, roles = plan.ring, plan.roles
    if cuda.threadIdx.x == 32:
        a.prefetch()
        b.prefetch()
    ring.start()
    step = 0
    if not roles.is_producer():
        roles.become_consumer()
        warp = roles.warp()
        acc = register_array((1, plan.cols // 8, 4), plan.sum_type)
        for index in schedule.mine():
            work = schedule.work(index)
            steps = (work.last_k - work.first_k - 1) // plan.depth + 1
            _multiply(acc, plan, warp // 4 * 64, step, step + steps)
            step += steps
            out.member(work.outer, work.inner).store_tiles(acc, work.row + 16 * warp, work.col)
        out.finish()
    elif roles.become_producer():
        for index in schedule.mine():
            work = schedule.work(index)
            left, right = a.member(work.outer, work.inner), b.member(work.outer, work.inner)
            for k in rolled_range(work.first_k, work.last_k, plan.depth):
                full = ring.acquire(step, a.boxes.nbytes + b.boxes.nbytes)
                left.load(plan.a_tiles.at(ring.stage(step)), work.row, k, full)
                right.load(plan.b_tiles.at(ring.stage(step)), k, work.col, full)
                step += 1
        ring.drain(step)


@device_function
def _multiply(acc: RegisterArray, plan: HopperPlan, row: Any, first: Any, last: Any) -> None:
    """acc = the sum of the products of these steps."""
    ring = plan.ring
    if plan.is_float8:
        _multiply_float8(acc.reshape(-1), plan, row, first, last)
        return
    for step in rolled_range(first, last):
        ring.wait(step)
        start_product(
            acc, plan.a_tiles.at(ring.stage(step)), row, plan.b_tiles.at(ring.stage(step)), step > first
        )
        wait_products(1)  # this step's product stays under way, so that the tensor cores never run dry
        if step > first:
            ring.release(step - 1)
    finish_products(acc)
    ring.release(last - 1)


@device_function
def _multiply_float8(acc: RegisterArray, plan: HopperPlan, row: Any, first: Any, last: Any) -> None:
    """The tensor cores keep only some 14 bits of a sum of float8 products, so each step's is added here."""
    ring, part = plan.ring, register_array(acc.size, acc.dtype)
    acc.fill(0)
    for step in rolled_range(first, last):
        ring.wait(step)
        start_product(part, plan.a_tiles.at(ring.stage(step)), row, plan.b_tiles.at(ring.stage(step)), False)
        finish_products(part)
        ring.release(step)
        for i in static_range(len(acc)):
            acc[i] += part[i]
