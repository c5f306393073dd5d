"""Blocked-ELL times dense on Hopper, for 16-bit blocks of 8 that are not rare."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config_sm90 import StreamConfig
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels.device import (
    Divisor,
    Matrix,
    Output,
    RegisterArray,
    SharedTile,
    TmaTensor,
    device_function,
    mma,
    register_array,
    rolled_range,
    static_range,
)


@cuda.jit
def spmm_stream(
    config: StreamConfig,
    blocks: StoredBlocks,
    groups: Divisor,
    tiles: Any,
    slices: Any,
    values: Matrix,
    b: TmaTensor,
    out: Output,
) -> None:
    """out = alpha * a @ b + beta * out, formed transposed: `out` is the transpose of the result.

    Fetching B's rows for each small block would swamp the L2 cache. Here all `slices` of a strip of B stream
    past in shared memory, once for a whole group of block rows. Each consumer warp has one block row, whose
    blocks are in the order of their columns, and picks out the rows of B that it needs.

    The last warp loads by TMA, which signals a stage "full", and each consumer warp signals it "empty".
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    b_tiles = config.b_tiles.over(shared)
    ring, warp = config.ring, ptx.shuffle(cuda.threadIdx.x // 32, 0)
    ring.start()
    for turn in rolled_range((tiles - cuda.blockIdx.x - 1) // cuda.gridDim.x + 1):
        (strip, group), done = groups.divmod(turn * cuda.gridDim.x + cuda.blockIdx.x), turn * slices
        if warp < ring.consumer_warps:
            block_row, first, last = group * ring.consumer_warps + warp, 0, 0
            if block_row * 8 < out.matrix.cols:
                first, last = blocks.starts[block_row], blocks.starts[block_row + 1]
            acc = register_array((config.cols // 16, 1, 4), np.float32)
            mine = values if config.transposed else values.window(block_row * 8, 0)
            _mainloop(acc, config, shared, blocks, first, last, mine, done, slices)
            out.store_tiles(acc, strip * config.cols, block_row * 8)
        elif ptx.elect_sync():
            for step in rolled_range(slices):
                full = ring.acquire(done + step, b.boxes.nbytes)
                b.load(b_tiles.at(ring.stage(done + step)), step * config.depth, strip * config.cols, full)


@device_function
def _mainloop(
    acc: RegisterArray,
    config: StreamConfig,
    shared: Any,
    blocks: StoredBlocks,
    first: Any,
    last: Any,
    values: Matrix,
    done: Any,
    slices: Any,
) -> None:
    """A consumer warp multiplies one block row's entries, four at a time, while it fetches the next four."""
    ring, four = config.ring, register_array((4, 2), values.data.dtype)
    b_tiles = config.b_tiles.over(shared)
    staged = ptx.shared_pointer(shared, values.data.dtype, config.a_offset) + cuda.threadIdx.x * 8
    step, top = done, 0  # `top` is the slice's first row
    k_ahead = _fetch_four(config, staged, blocks, first, last, values) if first < last else 0
    ring.wait(step)
    entry = first
    while entry < last:
        ptx.cp_async_wait(0)
        cuda.syncwarp()
        ptx.ldmatrix(four, staged, config.transposed)
        cuda.syncwarp()
        k_mine = k_ahead
        if entry + 4 < last:
            k_ahead = _fetch_four(config, staged, blocks, entry + 4, last, values)
        for i in static_range(4):
            if entry + i < last:
                k = ptx.shuffle(k_mine, 8 * i)
                while k - top >= config.depth:
                    step, top = _pass_slice(config, step), top + config.depth
                _add_block(acc, b_tiles.at(ring.stage(step)).transposed(), k - top, four[i])
        entry += 4
    while step < done + slices - 1:
        step = _pass_slice(config, step)
    cuda.syncwarp()
    ring.release(step)


@device_function
def _fetch_four(
    config: StreamConfig, staged: Any, blocks: StoredBlocks, first: Any, last: Any, values: Matrix
) -> Any:
    """Each lane starts to copy one row of one block. Gives the first row of B that its block multiplies."""
    lane = cuda.threadIdx.x % 32
    entry = min(first + lane // 8, last - 1)
    row = blocks.columns[entry] * 8 + lane % 8 if config.transposed else lane % 8
    nbytes = 0 if config.transposed and row >= values.rows else 16
    ptx.cp_async(staged, values.data + (row * values.row_stride + blocks.slots[entry] * 8), nbytes)
    ptx.cp_async_commit()
    return blocks.columns[entry] * 8


@device_function
def _pass_slice(config: StreamConfig, step: Any) -> Any:
    """Let go of this slice of B, and wait for the next."""
    cuda.syncwarp()
    config.ring.release(step)
    config.ring.wait(step + 1)
    return step + 1


@device_function
def _add_block(acc: RegisterArray, b: SharedTile, k: Any, block: RegisterArray) -> None:
    """acc += b[:, k : k + 8] @ block.T by m16n8k8, where `b` is the transpose of a slice of B."""
    lane, two = cuda.threadIdx.x % 32, register_array((2, 4), block.dtype)
    down, along = (lane // 8 * 8, lane % 8) if b.layout.by_columns else (lane, 0)
    for i in static_range(0, len(acc), 2):
        ptx.ldmatrix(two, b.beyond(down, along, 16 * i, k), b.layout.by_columns)
        for half in static_range(2):
            mma(acc[i + half, 0], two[half], block)
