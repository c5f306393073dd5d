"""The forward pass on Hopper, in the manner of FlashAttention-3.

`scheduler.py` says which queries a block has, `mask.py` which keys they visit, and `softmax.py` turns their
scores into weights.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config_sm90 import ForwardConfig
from numba_kernels._attention.kernels.mask import BlockRange, mask_of
from numba_kernels._attention.kernels.scheduler import TURNS, AttentionParams, TileScheduler, WorkTile
from numba_kernels._attention.kernels.softmax import OnlineSoftmax, start_softmax
from numba_kernels.device import (
    Matrix,
    RaggedTensor,
    RegisterArray,
    Ring,
    SharedTiles,
    device_function,
    narrow,
    register_array,
    rolled_range,
    wgmma_async,
    wgmma_async_from_registers,
    wgmma_wait_for,
)


@cuda.jit
def attention_wgmma(
    config: ForwardConfig,
    params: AttentionParams,
    scheduler: TileScheduler,
    q: RaggedTensor,
    k: Any,
    v: Any,
    out: Any,
    lse: Matrix,
) -> None:
    """out = softmax(scale * q @ k.T) @ v, and lse = the log of each row's sum.

    A block is persistent. It takes one tile of `config.queries` queries after another, and goes through their
    keys in blocks of `config.keys`.

    The last warpgroup is the producer. One of its warps loads Q and K by TMA and another V, each into a ring
    of stages of its own; rows past a sequence's end arrive as zeros. A third warp deals the tiles. The other
    warpgroups are consumers, with 64 of the queries each, and multiply by `wgmma`.

    A stage has two mbarriers. TMA signals "full" when the tile has landed, and each consumer warp signals
    "empty" when its last product with the tile has finished. Consumers pass a turn round by named barriers.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    roles = config.roles
    config.q_ring.start()
    config.k_ring.start()
    config.v_ring.start()
    scheduler.start()
    if not roles.is_producer():
        roles.become_consumer()
        q_step = step = 0  # how often the ring of Q, and those of K and V, have been filled
        warp = roles.warp()
        if warp // 4 == roles.consumers - 1:
            roles.pass_turn()  # so that the first warpgroup can begin
        for turn in rolled_range(TURNS):
            work = scheduler.receive(params, turn)
            if work.head < 0:
                break
            mask, row = mask_of(work), work.row + 16 * warp
            acc = register_array((1, config.value_dim // 8, 4), np.float32)
            softmax = start_softmax(register_array((3, 1, 2), np.float32), mask, row)
            blocks = _blocks(config, work)
            if blocks.first() < blocks.stop:
                step = _mainloop(acc, softmax, config, shared, blocks, warp // 4 * 64, q_step, step)
                q_step += 1
            softmax.finish(acc, work.of_results(lse), work.broken)
            work.of_results(out).store_tiles(acc, row, 0)
        out.finish()
        return
    job = roles.become_producer_warp()
    if job == 0:
        _load_q_and_k(config, params, scheduler, shared, q, k)
    elif job == 1:
        _load_v(config, params, scheduler, shared, v)
    elif job == 2:
        scheduler.deal(params)


@device_function
def _load_q_and_k(
    config: ForwardConfig, params: AttentionParams, scheduler: TileScheduler, shared: Any, q: Any, k: Any
) -> None:
    q_step = step = 0
    for turn in rolled_range(TURNS):
        work = scheduler.receive(params, turn)
        if work.head < 0:
            break
        blocks = _blocks(config, work)
        if blocks.first() < blocks.stop:
            if ptx.elect_sync():
                tile = config.q_tiles.over(shared).at(config.q_ring.stage(q_step))
                work.of_queries(q).load(tile, work.row, 0, config.q_ring.acquire(q_step, q.boxes.nbytes))
            q_step += 1
        step = _stream(config.k_ring, config.k_tiles.over(shared), work.of_keys(k), blocks, step)
        scheduler.ask(turn)


@device_function
def _load_v(
    config: ForwardConfig, params: AttentionParams, scheduler: TileScheduler, shared: Any, v: Any
) -> None:
    step = 0
    for turn in rolled_range(TURNS):
        work = scheduler.receive(params, turn)
        if work.head < 0:
            break
        step = _stream(
            config.v_ring, config.v_tiles.over(shared), work.of_keys(v), _blocks(config, work), step
        )


@device_function
def _blocks(config: ForwardConfig, work: WorkTile) -> BlockRange:
    blocks = mask_of(work).block_range(work.row, config.queries, config.keys)
    return blocks.split(work.split, work.params.num_splits.value) if work.params.features.packed else blocks


@device_function
def _stream(ring: Ring, tiles: SharedTiles, source: Any, blocks: BlockRange, step: Any) -> Any:
    """A producer warp loads each block of K, or of V, that a tile visits. Gives the next step."""
    key = blocks.first()
    if cuda.threadIdx.x % 32 < ring.producers if blocks.mask.features.paged else ptx.elect_sync():
        for _ in rolled_range(key, blocks.stop, blocks.width):
            rest = source.run(key, source.rows - key)
            rest.load(tiles.at(ring.stage(step)), 0, 0, ring.acquire(step, source.boxes.nbytes))
            key, step = blocks.after(key), step + 1
            if key >= blocks.stop:  # early, if a planned mask has hidden some
                break
    cuda.syncwarp()
    return step


@device_function
def _mainloop(
    acc: RegisterArray,
    softmax: OnlineSoftmax,
    config: ForwardConfig,
    shared: Any,
    blocks: BlockRange,
    row: Any,
    q_step: Any,
    step: Any,
) -> Any:
    """A consumer adds up weights @ v over all `blocks`, for its 64 rows of Q from `row`. Gives the next step.

    Each round starts this block's q @ k.T and the last one's weights @ v, and then works on the softmax while
    the second runs. Warpgroups take turns to start theirs, so one's softmax hides behind another's products.
    """
    q_ring, q_tile = config.q_ring, config.q_tiles.over(shared).at(config.q_ring.stage(q_step))
    k_ring, k_tiles = config.k_ring, config.k_tiles.over(shared)
    v_ring, v_tiles = config.v_ring, config.v_tiles.over(shared)
    scores = register_array((1, config.keys // 8, 4), np.float32)
    weights = register_array((config.keys // 16, 8), config.dtype)

    # The first block has no weights before it to multiply.
    key = blocks.first()
    q_ring.wait(q_step)
    k_ring.wait(step)
    wgmma_async(scores, q_tile, row, k_tiles.at(k_ring.stage(step)).transposed(), False, config.dim)
    wgmma_wait_for(scores)
    k_ring.release(step)
    softmax.update(scores, key)
    narrow(weights, scores)

    key = blocks.after(key)
    while key < blocks.stop:
        k_ring.wait(step + 1)
        config.roles.take_turn()
        wgmma_async(scores, q_tile, row, k_tiles.at(k_ring.stage(step + 1)).transposed(), False, config.dim)
        softmax.rescale(acc)
        v_ring.wait(step)
        wgmma_async_from_registers(acc, weights, v_tiles.at(v_ring.stage(step)), True)
        config.roles.pass_turn()
        wgmma_wait_for(scores, 1)  # weights @ v stays under way
        k_ring.release(step + 1)
        softmax.update(scores, key)
        wgmma_wait_for(acc)
        v_ring.release(step)
        narrow(weights, scores)
        key, step = blocks.after(key), step + 1

    # The last block's weights are left.
    q_ring.release(q_step)
    softmax.rescale(acc)
    v_ring.wait(step)
    wgmma_async_from_registers(acc, weights, v_tiles.at(v_ring.stage(step)), True)
    wgmma_wait_for(acc)
    v_ring.release(step)
    return step + 1
