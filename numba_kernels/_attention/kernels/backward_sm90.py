"""The backward pass on Hopper. `backward_sm80.py` explains how one loop serves twice, and x and y."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config_sm90 import BackwardConfig
from numba_kernels._attention.kernels.gradients import Backward, SharedStatistics, row_statistics
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.scheduler import AttentionParams, TileScheduler, WorkTile
from numba_kernels.device import (
    Matrix,
    RegisterArray,
    TmaTensor,
    device_function,
    narrow,
    register_array,
    rolled_range,
    struct,
    wgmma_async,
    wgmma_async_from_registers,
    wgmma_wait_for,
)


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
    """dq = ds @ k; or with keys as rows, dk = ds.T @ q and dv = p.T @ dout. `gradients.py` derives ds.

    A block is persistent. It takes one tile of `config.rows` rows after another, 64 to each consumer
    warpgroup, and streams `config.cols` columns a step past them.

    One producer thread feeds two rings: the tile's own x and y, and the streamed ones with their statistics.
    TMA signals a stage "full", and the consumers signal it "empty". Weights and gradients go on to the next
    product from registers, and one warpgroup's arithmetic hides behind the other's products.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    roles, by_keys = config.roles, params.features.by_keys
    config.own_ring.start()
    config.ring.start()
    tile = step = 0  # how often each of the two rings has been filled
    if not roles.is_producer():
        roles.become_consumer()
        warp = roles.warp()
        for pair in range(cuda.blockIdx.x, scheduler.count, cuda.gridDim.x):
            for side in rolled_range(scheduler.tiles_in(params, pair)):
                work = scheduler.work_tile(params, pair, side, config.rows)
                dx = register_array((1, config.width // 8, 4), np.float32)
                dv = register_array((1, config.width // 8 * by_keys, 4), np.float32)
                config.own_ring.wait(tile)
                for peer in rolled_range(work.group_size()):
                    step = _mainloop(dx, dv, config, shared, work, peer, operands, warp, tile, step)
                config.own_ring.release(tile)
                tile += 1
                row, col = work.row + 16 * warp, work.split * config.width
                work.of_results(operands.dx).store_tiles(dx, row, col)
                if by_keys:
                    work.of_results(operands.dv).store_tiles(dv, row, col)
        operands.dx.finish()
        operands.dv.finish()
    elif roles.become_producer():
        for pair in rolled_range(cuda.blockIdx.x, scheduler.count, cuda.gridDim.x):
            for side in rolled_range(scheduler.tiles_in(params, pair)):
                work = scheduler.work_tile(params, pair, side, config.rows)
                step = _load(config, shared, work, operands, tile, step)
                tile += 1


@device_function
def _load(
    config: BackwardConfig, shared: Any, work: WorkTile, operands: TmaOperands, tile: Any, step: Any
) -> Any:
    """The producer loads a tile's own x and y, and each streamed block. Gives the next step."""
    own_tiles, tiles = config.own_tiles.over(shared), config.tiles.over(shared)
    stats_tiles = config.stats_tiles.over(shared)
    by_keys, stage = work.params.features.by_keys, config.own_ring.stage(tile)
    full = config.own_ring.acquire(tile, 2 * operands.x.boxes.nbytes)
    operands.x.member(work.batch, work.head).load(own_tiles.at(2 * stage), work.row, 0, full)
    operands.y.member(work.batch, work.head).load(own_tiles.at(2 * stage + 1), work.row, 0, full)
    for peer in rolled_range(work.group_size()):
        head = work.query_head(peer) if by_keys else work.key_head()
        blocks = mask_of(work, peer).block_range(work.row, config.rows, config.cols)
        col = blocks.first()
        while col < blocks.stop:
            stage, stats_bytes = config.ring.stage(step), config.stats_tiles.layout.nbytes * by_keys
            full = config.ring.acquire(step, 2 * operands.streamed_x.boxes.nbytes + stats_bytes)
            operands.streamed_x.member(work.batch, head).load(tiles.at(2 * stage), col, 0, full)
            operands.streamed_y.member(work.batch, head).load(tiles.at(2 * stage + 1), col, 0, full)
            for which in rolled_range(2 * by_keys):
                source = operands.stats.member(work.batch, head).pointer(col, which)
                ptx.cp_async_bulk(stats_tiles.at(stage).pointer(which, 0), full, source, stats_bytes // 2)
            col, step = blocks.after(col), step + 1
    return step


@device_function
def _mainloop(
    dx: RegisterArray,
    dv: RegisterArray,
    config: BackwardConfig,
    shared: Any,
    work: WorkTile,
    peer: Any,
    operands: Any,
    warp: Any,
    tile: Any,
    step: Any,
) -> Any:
    """A consumer adds one query head's share to the results. Gives the next step."""
    mask, row, by_keys = mask_of(work, peer), work.row + 16 * warp, work.params.features.by_keys
    own_tiles, tiles = config.own_tiles.over(shared), config.tiles.over(shared)
    stats_tiles = config.stats_tiles.over(shared)
    own, first = 2 * config.own_ring.stage(tile), work.split * config.width
    scores = register_array((1, config.cols // 8, 4), np.float32)
    dp = register_array((1, config.cols // 8, 4), np.float32)
    weights = register_array((config.cols // 16, 8), config.dtype)
    gradients = register_array((config.cols // 16, 8), config.dtype)
    if not by_keys:
        stats = work.of_queries(operands.stats).transposed()
        statistics: Any = row_statistics(register_array((2, 2), np.float32), stats, row)

    blocks = mask.block_range(work.row, config.rows, config.cols)
    col = blocks.first()
    while col < blocks.stop:
        stage = config.ring.stage(step)
        other_x, other_y = tiles.at(2 * stage), tiles.at(2 * stage + 1)
        if by_keys:
            statistics = SharedStatistics(stats_tiles.at(stage))
        backward = Backward(mask, statistics, register_array(scores.shape, np.float32), row, col)
        config.ring.wait(step)
        wgmma_async(scores, own_tiles.at(own), warp // 4 * 64, other_x.transposed(), False)
        wgmma_async(dp, own_tiles.at(own + 1), warp // 4 * 64, other_y.transposed(), False)
        wgmma_wait_for(scores, 1)
        backward.weights(scores)
        wgmma_wait_for(dp)
        backward.score_gradients(dp, scores, operands.dbias, work.split)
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
        col, step = blocks.after(col), step + 1
    return step
