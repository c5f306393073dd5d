"""Attention on Hopper, in the manner of FlashAttention-3."""

from typing import Any

from numba import cuda

from numba_kernels._attention.config_sm90 import ForwardConfig
from numba_kernels._attention.kernels.mask import BlockRange
from numba_kernels._attention.kernels.scheduler import AttentionParams, TileScheduler, WorkTile
from numba_kernels._attention.kernels.softmax import OnlineSoftmax, start_softmax
from numba_kernels._compiler import device_function, rolled_range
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


@cuda.jit
def attention_wgmma(
    config: ForwardConfig,
    params: AttentionParams,
    scheduler: TileScheduler,
    q: TmaTensor,
    k: TmaTensor,
    v: TmaTensor,
    out: Any,
    lse: Matrix,
) -> None:
    """softmax(q @ k.T) @ v, tile of queries after tile. Each consumer warpgroup has 64 of the queries.

    One thread feeds three rings, for Q, K and V; the copy engine signals "full" and the consumers "empty".
    """
    roles = config.roles
    config.q_ring.start()
    config.k_ring.start()
    config.v_ring.start()
    tile = step = 0  # how often the ring of Q, and those of K and V, have been filled
    if not roles.is_producer():
        roles.become_consumer()
        warp = roles.warp()
        if warp // 4 == roles.consumers - 1:
            roles.pass_turn()
        for pair in range(cuda.blockIdx.x, scheduler.count, cuda.gridDim.x):
            for side in rolled_range(scheduler.sides(params, pair)):
                work = scheduler.work(params, pair, side, config.queries)
                seen, row = work.visibility(0), work.row + 16 * warp
                acc = register_array((1, config.value_dim // 8, 4), float32)
                softmax = start_softmax(register_array((3, 1, 2), float32), seen, row)
                walk = seen.walk(work.row, config.queries, config.keys)
                if walk.first() < walk.stop:
                    tile, step = tile + 1, _attend(acc, softmax, config, walk, warp // 4 * 64, tile, step)
                softmax.finish(acc, work.of_results(lse), False)
                work.of_results(out).store_tiles(acc, row, 0)
        out.finish()
    elif roles.become_producer():
        for pair in rolled_range(cuda.blockIdx.x, scheduler.count, cuda.gridDim.x):
            for side in rolled_range(scheduler.sides(params, pair)):
                tile, step = _load(
                    config, scheduler.work(params, pair, side, config.queries), q, k, v, tile, step
                )


@device_function
def _load(
    config: ForwardConfig, work: WorkTile, q: Any, k: Any, v: Any, tile: Any, step: Any
) -> tuple[Any, Any]:
    walk = work.visibility(0).walk(work.row, config.queries, config.keys)
    key = walk.first()
    if key < walk.stop:
        full = config.q_ring.acquire(tile, q.boxes.nbytes)
        q.member(work.batch, work.head).load(config.q_tiles.at(config.q_ring.stage(tile)), work.row, 0, full)
        tile += 1
    keys, values = k.member(work.batch, work.key_head()), v.member(work.batch, work.key_head())
    while key < walk.stop:
        keys.load(
            config.k_tiles.at(config.k_ring.stage(step)), key, 0, config.k_ring.acquire(step, k.boxes.nbytes)
        )
        values.load(
            config.v_tiles.at(config.v_ring.stage(step)), key, 0, config.v_ring.acquire(step, v.boxes.nbytes)
        )
        key, step = walk.after(key), step + 1
    return tile, step


@device_function
def _attend(
    acc: RegisterArray,
    softmax: OnlineSoftmax,
    config: ForwardConfig,
    walk: BlockRange,
    row: Any,
    tile: Any,
    step: Any,
) -> Any:
    """The loop over keys. Gives the next step.

    Each round starts this tile's q @ k.T and the last one's weights @ v, and then works on the softmax while
    the second runs. Warpgroups take turns to start theirs, so one's softmax hides behind another's products.
    """
    q_ring, k_ring, v_ring = config.q_ring, config.k_ring, config.v_ring
    q_shared = config.q_tiles.at(q_ring.stage(tile))
    scores = register_array((1, config.keys // 8, 4), float32)
    weights = register_array((config.keys // 16, 8), config.dtype)

    key = walk.first()
    q_ring.wait(tile)
    k_ring.wait(step)
    wgmma_async(scores, q_shared, row, config.k_tiles.at(k_ring.stage(step)).transposed(), False)
    wgmma_wait_for(scores)
    k_ring.release(step)
    softmax.update(scores, key)
    narrow(weights, scores)

    key = walk.after(key)
    while key < walk.stop:
        k_ring.wait(step + 1)
        config.roles.take_turn()
        wgmma_async(scores, q_shared, row, config.k_tiles.at(k_ring.stage(step + 1)).transposed(), False)
        softmax.rescale(acc)
        v_ring.wait(step)
        wgmma_async_from_registers(acc, weights, config.v_tiles.at(v_ring.stage(step)), True)
        config.roles.pass_turn()
        wgmma_wait_for(scores, 1)
        k_ring.release(step + 1)
        softmax.update(scores, key)
        wgmma_wait_for(acc)
        v_ring.release(step)
        narrow(weights, scores)
        key, step = walk.after(key), step + 1

    q_ring.release(tile)
    softmax.rescale(acc)
    v_ring.wait(step)
    wgmma_async_from_registers(acc, weights, config.v_tiles.at(v_ring.stage(step)), True)
    wgmma_wait_for(acc)
    v_ring.release(step)
    return step + 1
