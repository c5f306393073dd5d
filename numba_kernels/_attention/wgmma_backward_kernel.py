"""The backward pass on Hopper. `backward_kernel` explains the two roles, and x and y."""

from typing import Any

from numba import cuda

from .. import ptx
from .._compiler import device_function, rolled_range, struct
from .._dtypes import float32
from ..device import (
    TiledMatrix,
    finish_products,
    register_array,
    start_product,
    start_product_of_registers,
)
from ..device._fragments import narrow
from ..device._matrix import Matrix
from ..ptx import RegisterArray
from .gradients import Backward, SharedStatistics, row_statistics
from .hopper_plan import BackwardPlan
from .problem import Pairs, Problem, Task


@struct
class TiledOperands:
    x: TiledMatrix
    y: TiledMatrix
    streamed_x: TiledMatrix
    streamed_y: TiledMatrix
    stats: Matrix
    dx: Any  # its alpha is the scale
    dv: Any
    dbias: Any


@cuda.jit
def attention_backward_wgmma(
    plan: BackwardPlan, problem: Problem, pairs: Pairs, operands: TiledOperands
) -> None:
    """dq, or dk and dv, tile of rows after tile. Each consumer warpgroup has 64 of the rows.

    One thread feeds two rings: the tile's own x and y, and the streamed ones with their statistics. The copy
    engine signals "full" and the consumers "empty". Weights and gradients go on to the next product from
    registers, and one warpgroup's arithmetic hides behind the other's products.
    """
    roles, by_keys = plan.roles, problem.options.by_keys
    plan.own_ring.start()
    plan.ring.start()
    tile = step = 0
    if not roles.is_producer():
        roles.become_consumer()
        warp = roles.warp()
        for pair in range(cuda.blockIdx.x, pairs.count, cuda.gridDim.x):
            for side in rolled_range(pairs.sides(problem, pair)):
                task = pairs.task(problem, pair, side, plan.rows)
                dx = register_array((1, plan.width // 8, 4), float32)
                dv = register_array((1, plan.width // 8 * by_keys, 4), float32)
                plan.own_ring.wait(tile)
                for member in rolled_range(task.members()):
                    step = _stream(dx, dv, plan, task, member, operands, warp, tile, step)
                plan.own_ring.release(tile)
                tile += 1
                task.of_results(operands.dx).store_tiles(dx, task.row + 16 * warp, task.part * plan.width)
                if by_keys:
                    task.of_results(operands.dv).store_tiles(dv, task.row + 16 * warp, task.part * plan.width)
        operands.dx.finish()
        operands.dv.finish()
    elif roles.become_producer():
        for pair in rolled_range(cuda.blockIdx.x, pairs.count, cuda.gridDim.x):
            for side in rolled_range(pairs.sides(problem, pair)):
                step = _load(plan, pairs.task(problem, pair, side, plan.rows), operands, tile, step)
                tile += 1


@device_function
def _load(plan: BackwardPlan, task: Task, operands: TiledOperands, tile: Any, step: Any) -> Any:
    by_keys, stage = task.problem.options.by_keys, plan.own_ring.stage(tile)
    full = plan.own_ring.acquire(tile, 2 * operands.x.boxes.nbytes)
    operands.x.member(task.batch, task.head).load(plan.own_tiles.at(2 * stage), task.row, 0, full)
    operands.y.member(task.batch, task.head).load(plan.own_tiles.at(2 * stage + 1), task.row, 0, full)
    for member in rolled_range(task.members()):
        head = task.query_head(member) if by_keys else task.key_head()
        walk = task.visibility(member).walk(task.row, plan.rows, plan.cols)
        col = walk.first()
        while col < walk.stop:
            stage, stats_bytes = plan.ring.stage(step), plan.stats_tiles.layout.nbytes * by_keys
            full = plan.ring.acquire(step, 2 * operands.streamed_x.boxes.nbytes + stats_bytes)
            operands.streamed_x.member(task.batch, head).load(plan.tiles.at(2 * stage), col, 0, full)
            operands.streamed_y.member(task.batch, head).load(plan.tiles.at(2 * stage + 1), col, 0, full)
            for which in rolled_range(2 * by_keys):
                source = operands.stats.member(task.batch, head).pointer(col, which)
                ptx.load_bytes(plan.stats_tiles.at(stage).pointer(which, 0), full, source, stats_bytes // 2)
            col, step = walk.after(col), step + 1
    return step


@device_function
def _stream(
    dx: RegisterArray,
    dv: RegisterArray,
    plan: BackwardPlan,
    task: Task,
    member: Any,
    operands: Any,
    warp: Any,
    tile: Any,
    step: Any,
) -> Any:
    """Add one query head's share to the results. Gives the next step."""
    seen, row, by_keys = task.visibility(member), task.row + 16 * warp, task.problem.options.by_keys
    own, first = 2 * plan.own_ring.stage(tile), task.part * plan.width
    scores, dp = (
        register_array((1, plan.cols // 8, 4), float32),
        register_array((1, plan.cols // 8, 4), float32),
    )
    weights, gradients = (
        register_array((plan.cols // 16, 8), plan.dtype),
        register_array((plan.cols // 16, 8), plan.dtype),
    )
    if not by_keys:
        stats = task.of_queries(operands.stats, 0).transposed()
        statistics: Any = row_statistics(register_array((2, 2), float32), stats, row)

    walk = seen.walk(task.row, plan.rows, plan.cols)
    col = walk.first()
    while col < walk.stop:
        stage = plan.ring.stage(step)
        other_x, other_y = plan.tiles.at(2 * stage), plan.tiles.at(2 * stage + 1)
        if by_keys:
            statistics = SharedStatistics(plan.stats_tiles.at(stage))
        backward = Backward(seen, statistics, register_array(scores.shape, float32), row, col)
        plan.ring.wait(step)
        start_product(scores, plan.own_tiles.at(own), warp // 4 * 64, other_x.transposed(), False)
        start_product(dp, plan.own_tiles.at(own + 1), warp // 4 * 64, other_y.transposed(), False)
        finish_products(scores, 1)
        backward.weights(scores)
        finish_products(dp)
        backward.score_gradients(dp, scores, operands.dbias, task.part)
        narrow(gradients, dp)
        start_product_of_registers(dx, gradients, other_x.columns(first, plan.slice), True)
        if by_keys:
            backward.kept(dp, scores)
            narrow(weights, dp)
            start_product_of_registers(dv, weights, other_y.columns(first, plan.slice), True)
        finish_products(dx)
        if by_keys:
            finish_products(dv)
        plan.ring.release(step)
        col, step = walk.after(col), step + 1
    return step
