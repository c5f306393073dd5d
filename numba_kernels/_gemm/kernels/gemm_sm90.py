"""The dense product on Hopper: persistent and warp-specialised, by TMA and `wgmma`."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._gemm.config_sm90 import GemmConfig
from numba_kernels._gemm.kernels.block_scales import BlockScales, add_scaled
from numba_kernels._gemm.kernels.stages import Stages
from numba_kernels.device import (
    PipelineState,
    RegisterArray,
    device_function,
    launch_dependents,
    register_array,
    rolled_range,
    static_range,
    wgmma_async,
    wgmma_async_narrowed,
    wgmma_wait,
    wgmma_wait_for,
)


@cuda.jit
def gemm_wgmma(
    config: GemmConfig, stages: Stages, a: Any, b: Any, out: Any, schedule: Any, scales: BlockScales
) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias).

    A block is persistent. It forms one tile of `out` after another, `config.depth` of k a step.
    One producer thread fills a ring of stages with slices of A and B by TMA, which signals a stage "full".
    Each consumer warpgroup multiplies 64 rows of the tile, and each of its warps signals "empty". The
    producer does not stop between tiles, so the next one's loads run behind this one's epilogue.

    The blocks of a cluster take neighbouring tiles, and multicast the slices that they have in common.

    A tile's width is picked at run time, so that the tiles fill the GPU with little padding. Programs vary a
    product's rows more than its columns, so for a 16-bit result the host mostly asks for the transpose.

    `a` and `b` are `TmaTensor`s; or, where a `GroupSchedule` has to cut them short, `RaggedTensor`s.
    """
    shared, roles = cuda.shared.array(0, np.uint8, alignment=1024), config.roles
    if cuda.threadIdx.x == 32:
        a.prefetch()
        b.prefetch()
        out.prefetch()
    config.ring.start()
    launch_dependents()
    start, state = stages.over(shared), config.ring.first(stages.count)
    if not roles.is_producer():
        roles.become_consumer()
        warp = roles.warp()
        acc = register_array((1, config.cols // 8, 4), config.sum_type)
        for index in schedule.mine():
            work = schedule.work(index)
            steps = (work.last_k - work.first_k - 1) // config.depth + 1  # `ceil_div` lengthens the main loop
            if not work.has_rows_from(warp // 4 * 64):  # which leaves the tensor cores to the others
                state = state.skip(steps)
            else:
                if config.promotes:
                    state = _promoting_mainloop(acc, stages, start, scales, work, warp, state, steps)
                else:
                    state = _mainloop(acc, stages, start, warp // 4 * 64, work.cols, state, steps)
                work.of_out(out).store_tiles(acc, work.row + 16 * warp, work.col, work.cols)
        out.finish()
    elif roles.become_producer():
        for index in schedule.mine():
            work = schedule.work(index)
            left, right = work.of_a(a), work.of_b(b)
            for k in rolled_range(work.first_k, work.last_k, config.depth):
                stages.load(start, state, left, right, work, k)
                state = state.next()
        state.drain()


@device_function
def _mainloop(
    acc: RegisterArray, stages: Stages, start: Any, row: Any, cols: Any, state: PipelineState, steps: Any
) -> PipelineState:
    """acc = the sum of the products of the next `steps`, for the 64 rows from `row` and `cols` columns."""
    before = state
    for step in rolled_range(steps):
        a_tile, b_tile = stages.tiles(start, state.stage)
        state.wait()
        wgmma_async_narrowed(acc, cols, a_tile, row, b_tile, step > 0)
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
    stages: Stages,
    start: Any,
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
    config, row = stages.config, warp // 4 * 64
    parts = register_array((config.parts, 1, config.cols // 8, 4), config.part_type)
    held, ahead = register_array(3, np.float32), register_array(3, np.float32)
    stride, my_k = 4 if scales.exist() else steps, work.first_k + cuda.threadIdx.x % 4 * config.depth
    acc.fill(0)
    scales.read(ahead, work, 16 * warp, my_k)
    for done in rolled_range(0, steps, stride):
        held.assign(ahead)
        scales.read(ahead, work, 16 * warp, my_k + (done + 4) * config.depth)
        count = min(stride, steps - done)
        for turn in rolled_range(0, count - config.parts + 1, config.parts):
            state = _add_steps(acc, parts, stages, start, row, state, scales.exist(), held, turn)
        if count % config.parts:
            last = parts[0].reshape(1, 1, -1, 4)
            state = _add_steps(acc, last, stages, start, row, state, scales.exist(), held, count - 1)
    return state


@device_function
def _add_steps(
    acc: RegisterArray,
    parts: RegisterArray,
    stages: Stages,
    start: Any,
    row: Any,
    state: PipelineState,
    is_scaled: bool,
    scales: RegisterArray,
    turn: Any,
) -> PipelineState:
    """A step for each of `parts`, so that one is added while the next is multiplied."""
    now, first_lane = register_array(3, np.float32), cuda.threadIdx.x % 32 // 4 * 4
    for i in static_range(len(parts)):
        a_tile, b_tile = stages.tiles(start, state.next(i).stage)
        state.next(i).wait()
        wgmma_async(parts[i], a_tile, row, b_tile, False)
    for i in static_range(len(parts)):
        for j in static_range(3):
            now[j] = ptx.shuffle(scales[j], first_lane + turn + i) if is_scaled else 1
        wgmma_wait_for(parts[i], len(parts) - 1 - i)
        state.release()
        add_scaled(acc, parts[i], now)
        state = state.next()
    return state
