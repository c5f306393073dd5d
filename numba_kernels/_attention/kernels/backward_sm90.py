"""The backward pass on Hopper. `backward_kernel` explains the two roles, and x and y."""

from typing import Any

from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config_sm90 import BackwardConfig
from numba_kernels._attention.kernels.gradients import Backward, SharedStatistics, row_statistics
from numba_kernels._attention.kernels.scheduler import AttentionParams, TileScheduler, WorkTile
from numba_kernels._compiler import device_function, rolled_range, struct
from numba_kernels._dtypes import float32
from numba_kernels.device import (
    TmaTensor,
    register_array,
    wgmma_async,
    wgmma_async_from_registers,
    wgmma_wait_for,
)
from numba_kernels.device._fragments import narrow
from numba_kernels.device._matrix import Matrix
from numba_kernels.ptx import RegisterArray


@struct
class TmaOperands:
    x: TmaTensor
    y: TmaTensor
    streamed_x: TmaTensor
    streamed_y: TmaTensor
    stats: Matrix
    dx: Any  # its alpha is the scale
    dv: Any
    dbias: Any


@cuda.jit
def attention_backward_wgmma(
    config: BackwardConfig, params: AttentionParams, scheduler: TileScheduler, operands: TmaOperands
) -> None:
    """dq, or dk and dv, tile of rows after tile. Each consumer warpgroup has 64 of the rows.

    One thread feeds two rings: the tile's own x and y, and the streamed ones with their statistics. The copy
    engine signals "full" and the consumers "empty". Weights and gradients go on to the next product from
    registers, and one warpgroup's arithmetic hides behind the other's products.
    """
    roles, by_keys = config.roles, params.features.by_keys
    config.own_ring.start()
    config.ring.start()
    tile = step = 0
    if not roles.is_producer():
        roles.become_consumer()
        warp = roles.warp()
        for pair in range(cuda.blockIdx.x, scheduler.count, cuda.gridDim.x):
            for side in rolled_range(scheduler.sides(params, pair)):
                work = scheduler.work(params, pair, side, config.rows)
                dx = register_array((1, config.width // 8, 4), float32)
                dv = register_array((1, config.width // 8 * by_keys, 4), float32)
                config.own_ring.wait(tile)
                for member in rolled_range(work.members()):
                    step = _stream(dx, dv, config, work, member, operands, warp, tile, step)
                config.own_ring.release(tile)
                tile += 1
                work.of_results(operands.dx).store_tiles(dx, work.row + 16 * warp, work.part * config.width)
                if by_keys:
                    work.of_results(operands.dv).store_tiles(
                        dv, work.row + 16 * warp, work.part * config.width
                    )
        operands.dx.finish()
        operands.dv.finish()
    elif roles.become_producer():
        for pair in rolled_range(cuda.blockIdx.x, scheduler.count, cuda.gridDim.x):
            for side in rolled_range(scheduler.sides(params, pair)):
                step = _load(config, scheduler.work(params, pair, side, config.rows), operands, tile, step)
                tile += 1


@device_function
def _load(config: BackwardConfig, work: WorkTile, operands: TmaOperands, tile: Any, step: Any) -> Any:
    by_keys, stage = work.params.features.by_keys, config.own_ring.stage(tile)
    full = config.own_ring.acquire(tile, 2 * operands.x.boxes.nbytes)
    operands.x.member(work.batch, work.head).load(config.own_tiles.at(2 * stage), work.row, 0, full)
    operands.y.member(work.batch, work.head).load(config.own_tiles.at(2 * stage + 1), work.row, 0, full)
    for member in rolled_range(work.members()):
        head = work.query_head(member) if by_keys else work.key_head()
        walk = work.visibility(member).walk(work.row, config.rows, config.cols)
        col = walk.first()
        while col < walk.stop:
            stage, stats_bytes = config.ring.stage(step), config.stats_tiles.layout.nbytes * by_keys
            full = config.ring.acquire(step, 2 * operands.streamed_x.boxes.nbytes + stats_bytes)
            operands.streamed_x.member(work.batch, head).load(config.tiles.at(2 * stage), col, 0, full)
            operands.streamed_y.member(work.batch, head).load(config.tiles.at(2 * stage + 1), col, 0, full)
            for which in rolled_range(2 * by_keys):
                source = operands.stats.member(work.batch, head).pointer(col, which)
                ptx.load_bytes(config.stats_tiles.at(stage).pointer(which, 0), full, source, stats_bytes // 2)
            col, step = walk.after(col), step + 1
    return step


@device_function
def _stream(
    dx: RegisterArray,
    dv: RegisterArray,
    config: BackwardConfig,
    work: WorkTile,
    member: Any,
    operands: Any,
    warp: Any,
    tile: Any,
    step: Any,
) -> Any:
    """Add one query head's share to the results. Gives the next step."""
    seen, row, by_keys = work.visibility(member), work.row + 16 * warp, work.params.features.by_keys
    own, first = 2 * config.own_ring.stage(tile), work.part * config.width
    scores, dp = (
        register_array((1, config.cols // 8, 4), float32),
        register_array((1, config.cols // 8, 4), float32),
    )
    weights, gradients = (
        register_array((config.cols // 16, 8), config.dtype),
        register_array((config.cols // 16, 8), config.dtype),
    )
    if not by_keys:
        stats = work.of_queries(operands.stats, 0).transposed()
        statistics: Any = row_statistics(register_array((2, 2), float32), stats, row)

    walk = seen.walk(work.row, config.rows, config.cols)
    col = walk.first()
    while col < walk.stop:
        stage = config.ring.stage(step)
        other_x, other_y = config.tiles.at(2 * stage), config.tiles.at(2 * stage + 1)
        if by_keys:
            statistics = SharedStatistics(config.stats_tiles.at(stage))
        backward = Backward(seen, statistics, register_array(scores.shape, float32), row, col)
        config.ring.wait(step)
        wgmma_async(scores, config.own_tiles.at(own), warp // 4 * 64, other_x.transposed(), False)
        wgmma_async(dp, config.own_tiles.at(own + 1), warp // 4 * 64, other_y.transposed(), False)
        wgmma_wait_for(scores, 1)
        backward.weights(scores)
        wgmma_wait_for(dp)
        backward.score_gradients(dp, scores, operands.dbias, work.part)
        narrow(gradients, dp)
        wgmma_async_from_registers(dx, gradients, other_x.columns(first, config.slice), True)
        if by_keys:
            backward.kept(dp, scores)
            narrow(weights, dp)
            wgmma_async_from_registers(dv, weights, other_y.columns(first, config.slice), True)
        wgmma_wait_for(dx)
        if by_keys:
            wgmma_wait_for(dv)
        config.ring.release(step)
        col, step = walk.after(col), step + 1
    return step
