"""The backward pass on Hopper in one pass of five products, for heads of up to 128 and no option but a band.

It is the pass for dk and dv of `backward_sm90.py`, which here also forms each block's share of dq.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config_sm90 import OnePassConfig
from numba_kernels._attention.kernels.backward_sm90 import (
    TmaOperands,
    load_own,
    load_statistics,
    load_streamed,
)
from numba_kernels._attention.kernels.dq_sm90 import DqSums
from numba_kernels._attention.kernels.gradients import Backward, SharedStatistics
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.scheduler import TURNS, AttentionParams, TileScheduler, WorkTile
from numba_kernels.device import (
    RegisterArray,
    ceil_div,
    device_function,
    narrow,
    register_array,
    rolled_range,
    static_range,
    wgmma_async,
    wgmma_async_from_registers,
    wgmma_wait_for,
)


@cuda.jit
def attention_one_pass_wgmma(
    config: OnePassConfig,
    params: AttentionParams,
    scheduler: TileScheduler,
    operands: TmaOperands,
    sums: DqSums,
) -> None:
    """dk = ds.T @ q and dv = p.T @ dout; and ds @ k is added to `sums`, from which `finish_dq` makes dq.

    A block is persistent. It holds 128 keys, 64 to each consumer warpgroup, and streams the queries by,
    the last ones first: under a causal mask all tiles of a head then start level, and stay in step.

    ds @ k is a sum over the keys of both warpgroups, so ds goes through a ring in shared memory. They take
    that product in turns, one step late, when the other's half has long been there. The result goes through
    another ring to one of two adder warps, which sends it on by TMA while the consumers go on.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    roles = config.roles
    config.own_ring.start()
    config.ring.start()
    config.ds_ring.start()
    config.dq_ring.start()
    scheduler.start()
    if not roles.is_producer():
        roles.become_consumer()
        warp, step = roles.warp(), 0  # a step is one block of queries
        for turn in rolled_range(TURNS):
            work = scheduler.receive(params, turn)
            if work.head < 0:
                break
            dk = register_array((1, config.dim // 8, 4), np.float32)
            dv = register_array((1, config.value_dim // 8, 4), np.float32)
            dk.fill(math.nan if work.broken else 0)
            dv.fill(math.nan if work.broken else 0)
            config.own_ring.wait(turn)
            step = _mainloop(dk, dv, config, shared, work, warp, step)
            config.own_ring.release(turn)
            work.of_results(operands.dx).store_tiles(dk, work.row + 16 * warp, 0)
            work.of_results(operands.dv).store_tiles(dv, work.row + 16 * warp, 0)
        return
    job = roles.become_producer_warp()
    if job == 0:
        _load(config, params, scheduler, shared, operands)
    elif job < 3:
        _add(config, params, scheduler, shared, sums, job - 1)
    else:
        scheduler.deal(params)


@device_function
def _load(
    config: OnePassConfig,
    params: AttentionParams,
    scheduler: TileScheduler,
    shared: Any,
    operands: TmaOperands,
) -> None:
    step = 0
    for turn in rolled_range(TURNS):
        work = scheduler.receive(params, turn)
        if work.head < 0:
            break
        load_own(config, shared, work, operands, turn)
        (first, col), peer = _first_and_last(config, work), 0
        while col >= first:
            load_streamed(config, shared, work, operands, peer, col, step)
            load_statistics(config, shared, work.of_queries(operands.stats, peer), col, step)
            (col, peer), step = _after(config, work, col, peer), step + 1
        scheduler.ask(turn)


@device_function
def _add(
    config: OnePassConfig,
    params: AttentionParams,
    scheduler: TileScheduler,
    shared: Any,
    sums: DqSums,
    group: Any,
) -> None:
    """An adder sends on the shares of dq that one warpgroup forms."""
    step = 0
    for turn in rolled_range(TURNS):
        work = scheduler.receive(params, turn)
        if work.head < 0:
            break
        (first, col), peer = _first_and_last(config, work), 0
        while col >= first:
            if step % 2 == group and cuda.threadIdx.x % 32 == 0:
                sums.add(config, shared, work, peer, col, step)
            cuda.syncwarp()
            (col, peer), step = _after(config, work, col, peer), step + 1
    ptx.tma_store_wait_written(0)


@device_function
def _first_and_last(config: OnePassConfig, work: WorkTile) -> tuple[Any, Any]:
    """Where the first and the last block of queries that see the tile's keys begin."""
    blocks = mask_of(work).block_range(work.row, config.rows, config.cols)
    return blocks.start, (ceil_div(blocks.stop, config.cols) - 1) * config.cols


@device_function
def _after(config: OnePassConfig, work: WorkTile, col: Any, peer: Any) -> tuple[Any, Any]:
    """The next step has the same queries of the next head, or else the block before."""
    return (col, peer + 1) if peer + 1 < work.group_size() else (col - config.cols, 0)


@device_function
def _mainloop(
    dk: RegisterArray,
    dv: RegisterArray,
    config: OnePassConfig,
    shared: Any,
    work: WorkTile,
    warp: Any,
    step: Any,
) -> Any:
    """A consumer goes through all the queries of all the tile's heads. Gives the next step."""
    k, v = config.own_x.over(shared).at(0), config.own_y.over(shared).at(0)
    scores = register_array((1, config.cols // 8, 4), np.float32)
    dp = register_array((1, config.cols // 8, 4), np.float32)
    weights = register_array((config.cols // 16, 8), config.dtype)
    gradients = register_array((config.cols // 16, 8), config.dtype)
    first, col = _first_and_last(config, work)
    mask, group, first_step, peer = mask_of(work), warp // 4, step, 0
    while col >= first:
        stage = config.ring.stage(step)
        q, dout = config.streamed_x.over(shared).at(stage), config.streamed_y.over(shared).at(stage)
        statistics = SharedStatistics(config.stats.over(shared).at(stage))
        backward = Backward(mask, statistics, register_array(0, np.float32), work.row + 16 * warp, col)
        config.ring.wait(step)
        wgmma_async(scores, k, 64 * group, q.transposed(), False, config.dim)
        wgmma_async(dp, v, 64 * group, dout.transposed(), False, config.value_dim)
        wgmma_wait_for(scores, 1)
        backward.weights(scores)
        wgmma_wait_for(dp)
        backward.score_gradients(dp, scores, 0, 0)
        narrow(gradients, dp)
        wgmma_async_from_registers(dk, gradients, q, True)
        narrow(weights, scores)
        wgmma_async_from_registers(dv, weights, dout, True)
        _share(config, shared, gradients, warp, step)
        wgmma_wait_for(dv)
        wgmma_wait_for(dk)
        config.ring.release(step)
        if step > first_step and step % 2 != group:
            _form_dq(config, shared, step - 1)
        (col, peer), step = _after(config, work, col, peer), step + 1
    if step > first_step and step % 2 != group:
        _form_dq(config, shared, step - 1)
    return step


@device_function
def _share(config: OnePassConfig, shared: Any, gradients: RegisterArray, warp: Any, step: Any) -> None:
    """A warp puts its 16 rows of ds.T into the ring."""
    ring, lane = config.ds_ring, cuda.threadIdx.x % 32
    tile = config.ds.over(shared).at(ring.stage(step))
    ring.reserve(step)
    for i in static_range(len(gradients)):
        ptx.stmatrix(tile.beyond(16 * warp + lane % 16, lane // 16 * 8, 0, 16 * i), gradients[i], False)
    ptx.fence_proxy_async()
    cuda.syncwarp()
    if lane == 0:
        ring.commit(step)


@device_function
def _form_dq(config: OnePassConfig, shared: Any, step: Any) -> None:
    """A warpgroup forms a step's ds @ k, and leaves it for an adder just as it lies in the registers."""
    ds, k = config.ds.over(shared).at(config.ds_ring.stage(step)), config.own_x.over(shared).at(0)
    dq = register_array((config.cols // 64, config.dim // 8, 4), np.float32)
    config.ds_ring.wait(step)
    for i in static_range(len(dq)):
        wgmma_async(dq[i], ds.transposed(), 64 * i, k, False)
    config.dq_ring.reserve(step)
    wgmma_wait_for(dq)
    config.ds_ring.release(step)
    mine = config.dq.over(shared).at(config.dq_ring.stage(step)).data + 4 * (cuda.threadIdx.x % 128)
    quads = dq.reshape(-1, 4)
    for i in static_range(len(quads)):
        ptx.store_vector(mine + 4 * 128 * i, quads[i])
    ptx.fence_proxy_async()
    cuda.syncwarp()
    if cuda.threadIdx.x % 32 == 0:
        config.dq_ring.commit(step)
