"""The backward pass on Hopper. `backward_sm80.py` explains how one loop serves twice, and x and y."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config_sm90 import BackwardConfig
from numba_kernels._attention.kernels.gradients import Backward, SharedStatistics, row_statistics
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.scheduler import TURNS, AttentionParams, TileScheduler, WorkTile
from numba_kernels.device import (
    Matrix,
    RaggedTensor,
    RegisterArray,
    device_function,
    narrow,
    register_array,
    rolled_range,
    static_range,
    struct,
    wgmma_async,
    wgmma_async_from_registers,
    wgmma_wait_for,
)


@struct
class TmaOperands:
    x: RaggedTensor
    y: RaggedTensor
    streamed_x: RaggedTensor
    streamed_y: RaggedTensor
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

    The producer feeds two rings: the tile's own x and y, and the streamed ones with their statistics.
    TMA signals a stage "full", and the consumers signal it "empty". Weights and gradients go on to the next
    product from registers, and one warpgroup's arithmetic hides behind the other's products.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    roles = config.roles
    config.own_ring.start()
    config.ring.start()
    scheduler.start()
    if not roles.is_producer():
        roles.become_consumer()
        step = 0  # how often the ring of streamed blocks has been filled
        warp = roles.warp()
        for turn in rolled_range(TURNS):
            work = scheduler.receive(params, turn)
            if work.head < 0:
                break
            dx = register_array((1, config.dim // 8 * config.forms_dx, 4), np.float32)
            dv = register_array((1, config.value_dim // 8 * config.forms_dv, 4), np.float32)
            dx.fill(math.nan if work.broken else 0)
            dv.fill(math.nan if work.broken else 0)
            config.own_ring.wait(turn)
            for peer in rolled_range(work.group_size()):
                step = _mainloop(dx, dv, config, shared, work, peer, operands, warp, turn, step)
            config.own_ring.release(turn)
            if config.forms_dx:
                work.of_results(operands.dx).store_tiles(dx, work.row + 16 * warp, 0)
            if config.forms_dv:
                work.of_results(operands.dv).store_tiles(dv, work.row + 16 * warp, 0)
        operands.dx.finish()
        operands.dv.finish()
        return
    job = roles.become_producer_warp()
    if job == 0:
        _load(config, params, scheduler, shared, operands, True)
    elif job == 1:
        _load(config, params, scheduler, shared, operands, False)
    elif job == 2:
        scheduler.deal(params)


@device_function
def _load(
    config: BackwardConfig,
    params: AttentionParams,
    scheduler: TileScheduler,
    shared: Any,
    operands: TmaOperands,
    tiles: bool,
) -> None:
    """One producer warp loads the `tiles`, and another the statistics."""
    step = 0
    for turn in rolled_range(TURNS):
        work = scheduler.receive(params, turn)
        if work.head < 0:
            break
        if tiles:
            load_own(config, shared, work, operands, turn)
        for peer in rolled_range(work.group_size()):
            blocks = mask_of(work, peer).block_range(work.row, config.rows, config.cols)
            col = blocks.first()
            while col < blocks.stop and (tiles or params.features.by_keys):
                if tiles:
                    load_streamed(config, shared, work, operands, peer, col, step)
                else:
                    load_statistics(config, shared, work.of_queries(operands.stats, peer), col, step)
                col, step = blocks.after(col), step + 1
        if tiles:
            scheduler.ask(turn)


@device_function
def load_own(config: BackwardConfig, shared: Any, work: WorkTile, operands: TmaOperands, turn: Any) -> None:
    """The loader warp brings in a tile's own x and y. dv alone has no use for y."""
    if ptx.elect_sync():
        stage, by_keys = config.own_ring.stage(turn), work.params.features.by_keys
        full = config.own_ring.acquire(
            turn, operands.x.boxes.nbytes + operands.y.boxes.nbytes * config.forms_dx
        )
        x = work.of_keys(operands.x) if by_keys else work.of_queries(operands.x)
        x.load(config.own_x.over(shared).at(stage), work.row, 0, full)
        if config.forms_dx:
            y = work.of_keys(operands.y) if by_keys else work.of_queries(operands.y)
            y.load(config.own_y.over(shared).at(stage), work.row, 0, full)


@device_function
def load_streamed(
    config: BackwardConfig, shared: Any, work: WorkTile, operands: TmaOperands, peer: Any, col: Any, step: Any
) -> None:
    """The loader warp brings in a block of x and y."""
    if ptx.elect_sync():
        x, y, by_keys = operands.streamed_x, operands.streamed_y, work.params.features.by_keys
        full, stage = config.ring.acquire(step, x.boxes.nbytes + y.boxes.nbytes), config.ring.stage(step)
        x = work.of_queries(x, peer) if by_keys else work.of_keys(x)
        y = work.of_queries(y, peer) if by_keys else work.of_keys(y)
        x.load(config.streamed_x.over(shared).at(stage), col, 0, full)
        y.load(config.streamed_y.over(shared).at(stage), col, 0, full)


@device_function
def load_statistics(config: BackwardConfig, shared: Any, stats: Matrix, col: Any, step: Any) -> None:
    """A warp copies a block's lse and delta. TMA could not, since a sequence may start at any query."""
    lane, values = cuda.threadIdx.x % 32, register_array(((config.cols + 31) // 32, 2), np.float32)
    mine, tile = stats.window(col + lane, 0), config.stats.over(shared).at(config.ring.stage(step))
    for i in static_range(len(values)):
        values[i, 0], values[i, 1] = math.inf, 0
        if 32 * i < mine.rows:
            values[i, 0], values[i, 1] = mine.data[32 * i], mine.data[32 * i + mine.col_stride]
    config.ring.reserve(step)
    for i in static_range(len(values)):
        if 32 * i + lane < config.cols:
            tile[0, 32 * i + lane], tile[1, 32 * i + lane] = values[i, 0], values[i, 1]
    config.ring.commit(step)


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
    turn: Any,
    step: Any,
) -> Any:
    """A consumer adds one query head's share to the results. Gives the next step."""
    mask, row, by_keys = mask_of(work, peer), work.row + 16 * warp, work.params.features.by_keys
    own, own_row = config.own_ring.stage(turn), warp // 4 * 64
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
        x, y = config.streamed_x.over(shared).at(stage), config.streamed_y.over(shared).at(stage)
        if by_keys:
            statistics = SharedStatistics(config.stats.over(shared).at(stage))
        backward = Backward(mask, statistics, register_array(scores.shape, np.float32), row, col)
        config.ring.wait(step)
        wgmma_async(scores, config.own_x.over(shared).at(own), own_row, x.transposed(), False, config.dim)
        if config.forms_dx:
            wgmma_async(
                dp, config.own_y.over(shared).at(own), own_row, y.transposed(), False, config.value_dim
            )
        wgmma_wait_for(scores, 1 if config.forms_dx else 0)
        backward.weights(scores)
        if config.forms_dx:
            wgmma_wait_for(dp)
            backward.score_gradients(dp, scores, operands.dbias, 0)
            narrow(gradients, dp)
            wgmma_async_from_registers(dx, gradients, x, True)
        if config.forms_dv:
            backward.kept(dp, scores)
            narrow(weights, dp)
            wgmma_async_from_registers(dv, weights, y, True)
            wgmma_wait_for(dv)
        if config.forms_dx:
            wgmma_wait_for(dx)
        config.ring.release(step)
        col, step = blocks.after(col), step + 1
    return step
