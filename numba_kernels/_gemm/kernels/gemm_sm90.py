"""The dense product on Hopper: persistent and warp-specialised, by TMA and `wgmma`."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._gemm.config_sm90 import GemmConfig
from numba_kernels._gemm.kernels.block_scales import BlockScales, add_scaled
from numba_kernels.device import (
    PipelineState,
    RegisterArray,
    device_function,
    launch_dependents,
    register_array,
    rolled_range,
    static_range,
    wgmma_async,
    wgmma_wait,
    wgmma_wait_for,
)


@cuda.jit
def gemm_wgmma(config: GemmConfig, a: Any, b: Any, out: Any, schedule: Any, scales: BlockScales) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias).

    A block is persistent. It forms one tile of `out` after another, `config.depth` of k a step.
    One producer thread fills a ring of stages with slices of A and B by TMA, which signals a stage "full".
    Each consumer warpgroup multiplies 64 rows of the tile, and each of its warps signals "empty". The
    producer does not stop between tiles, so the next one's loads run behind this one's epilogue.

    The two blocks of a cluster take tiles one below the other, and each multicasts half of their B.

    `a` and `b` are `TmaTensor`s; or, where a `GroupSchedule` has to cut them short, `RaggedTensor`s.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    a_tiles, b_tiles = config.a_tiles.over(shared), config.b_tiles.over(shared)
    ring, roles = config.ring, config.roles
    if cuda.threadIdx.x == 32:
        a.prefetch()
        b.prefetch()
    ring.start()
    state = ring.at(0)
    if config.early:
        launch_dependents()
    if not roles.is_producer():
        roles.become_consumer()
        warp = roles.warp()
        acc = register_array((1, config.cols // 8, 4), config.sum_type)
        for index in schedule.mine():
            work = schedule.work(index)
            steps = (work.last_k - work.first_k - 1) // config.depth + 1  # `ceil_div` lengthens the main loop
            if not work.has_rows_from(warp // 4 * 64):  # which leaves the tensor cores to the others
                for _ in rolled_range(steps):
                    state.wait()
                    state.release()
                    state = state.next()
            else:
                if config.promotes:
                    state = _promoting_mainloop(acc, config, shared, scales, work, warp, state, steps)
                else:
                    state = _mainloop(acc, config, shared, warp // 4 * 64, state, steps)
                work.of_out(out).store_tiles(acc, work.row + 16 * warp, work.col)
        out.finish()
    elif roles.become_producer():
        for index in schedule.mine():
            work = schedule.work(index)
            left, right = work.of_a(a), work.of_b(b)
            for k in rolled_range(work.first_k, work.last_k, config.depth):
                full = state.acquire(a.boxes.nbytes + b.boxes.nbytes)
                left.load(a_tiles.at(state.stage), work.row, k, full)
                right.load(b_tiles.at(state.stage), k, work.col, full)
                state = state.next()
        state.drain()


@device_function
def _mainloop(
    acc: RegisterArray, config: GemmConfig, shared: Any, row: Any, state: PipelineState, steps: Any
) -> PipelineState:
    """acc = the sum of the products of the next `steps`, for the 64 rows from `row`."""
    a_tiles, b_tiles, before = config.a_tiles.over(shared), config.b_tiles.over(shared), state
    for step in rolled_range(steps):
        state.wait()
        wgmma_async(acc, a_tiles.at(state.stage), row, b_tiles.at(state.stage), step > 0)
        wgmma_wait(1)  # this step's product stays under way, so that the tensor cores never run dry
        if step > 0:
            before.release()
        before, state = state, state.next()
    wgmma_wait_for(acc)
    before.release()
    return state


@device_function
def _promoting_mainloop(
    acc: RegisterArray,
    config: GemmConfig,
    shared: Any,
    scales: BlockScales,
    work: Any,
    warp: Any,
    state: PipelineState,
    steps: Any,
) -> PipelineState:
    """The tensor cores keep only some 14 bits of a sum of float8 products, so each step's is added here.

    That is also the place for scales that change along k. Loading them takes longer than a step does, so
    the four lanes that share a row read those of four steps between them, four steps ahead.
    """
    a_tiles, b_tiles = config.a_tiles.over(shared), config.b_tiles.over(shared)
    part = register_array(acc.shape, config.part_type)
    now, held, ahead = (
        register_array(3, np.float32),
        register_array(3, np.float32),
        register_array(3, np.float32),
    )
    lane, stride = cuda.threadIdx.x % 32, 4 if scales.exist() else steps
    my_k = work.first_k + lane % 4 * config.depth
    acc.fill(0)
    now.fill(1)
    scales.read(ahead, work, 16 * warp, my_k)
    for start in rolled_range(0, steps, stride):
        held.assign(ahead)
        scales.read(ahead, work, 16 * warp, my_k + (start + 4) * config.depth)
        for turn in rolled_range(min(stride, steps - start)):
            for i in static_range(3 if scales.exist() else 0):
                now[i] = ptx.shuffle(held[i], lane - lane % 4 + turn)
            state.wait()
            wgmma_async(part, a_tiles.at(state.stage), warp // 4 * 64, b_tiles.at(state.stage), False)
            wgmma_wait_for(part)
            state.release()
            add_scaled(acc, part, now)
            state = state.next()
    return state
