"""Blocked-ELL times dense on Hopper, for small 16-bit blocks that are not rare."""

from typing import Any

from numba import cuda

from .. import ptx
from .._compiler import device_function, rolled_range
from .._dtypes import float32
from ..device import SharedTile, TiledMatrix, mma, register_array, static_range
from ..device._fragments import load_a
from ..device._matrix import Matrix
from ..device._numbers import Divisor
from ..device._output import Output
from ..ptx import RegisterArray
from .hopper_plan import StreamPlan
from .pattern import StoredBlocks


@cuda.jit
def spmm_stream(
    plan: StreamPlan,
    blocks: StoredBlocks,
    groups: Divisor,
    tiles: Any,
    slices: Any,
    values: Matrix,
    b: TiledMatrix,
    out: Output,
) -> None:
    """out = alpha * a @ b + beta * out, formed transposed: `out` is the transpose of the result.

    Fetching B's rows for each small block would swamp the L2 cache. Here all `slices` of a strip of B stream
    past in shared memory, once for a whole group of block rows. Each consumer warp has one block row, whose
    blocks are in the order of their columns, and picks out the rows of B that it needs.

    The copy engine signals a stage "full", and each consumer warp signals it "empty" as it passes it.
    """
    ring, warp = plan.ring, ptx.shuffle(cuda.threadIdx.x // 32, 0)
    ring.start()
    done = 0
    for tile in rolled_range(cuda.blockIdx.x // ring.cluster, tiles, cuda.gridDim.x // ring.cluster):
        strip, group = groups.split(tile)
        if warp < ring.consumer_warps:
            block_row = (group * ring.cluster + cuda.blockIdx.x % ring.cluster) * ring.consumer_warps + warp
            acc = register_array((plan.cols // 16, plan.size // 8, 4), float32)
            first = last = 0
            if block_row * plan.size < values.rows:
                first, last = blocks.starts[block_row], blocks.starts[block_row + 1]
            _multiply(acc, plan, blocks, first, last, values.window(block_row * plan.size, 0), done, slices)
            out.store_tiles(acc, strip * plan.cols, block_row * plan.size)
        elif ptx.elect():
            for step in rolled_range(slices):
                full = ring.acquire(done + step, b.boxes.nbytes)
                b.load(plan.b_tiles.at(ring.stage(done + step)), step * plan.depth, strip * plan.cols, full)
        done += slices
    if warp == ring.consumer_warps and ptx.elect():
        ring.drain(done)


@device_function
def _multiply(
    acc: RegisterArray,
    plan: StreamPlan,
    blocks: StoredBlocks,
    first: Any,
    last: Any,
    values: Matrix,
    done: Any,
    slices: Any,
) -> None:
    """One block row's entries, four 8 x 8 parts to a turn: four blocks of 8, or one of 16."""
    ring = plan.ring
    batch = 256 // plan.size**2
    staged = ptx.shared_memory(values.data.dtype, plan.a_offset) + ptx.thread_id() * 8
    parts = register_array((batch, plan.size // 8, plan.size // 8, 2), values.data.dtype)
    step, top = done, 0  # `top` is the slice's first row
    k_ahead = _fetch_parts(staged, plan, blocks, first, last, values) if first < last else 0
    ring.wait(step)
    for entry in rolled_range(first, last, batch):
        ptx.wait_copies(0)
        ptx.warp_barrier()
        ptx.load_matrices(parts, staged, False)
        ptx.warp_barrier()
        k_mine = k_ahead
        if entry + batch < last:
            k_ahead = _fetch_parts(staged, plan, blocks, entry + batch, last, values)
        for i in static_range(batch):
            if entry + i < last:
                k = ptx.shuffle(k_mine, 8 * i) if batch > 1 else k_mine
                while k - top >= plan.depth:
                    step, top = _pass_slice(plan, step), top + plan.depth
                _add_block(acc, plan.b_tiles.at(ring.stage(step)).transposed(), k - top, parts[i])
    while step < done + slices - 1:
        step = _pass_slice(plan, step)
    ptx.warp_barrier()
    ring.release(step)


@device_function
def _fetch_parts(
    staged: Any, plan: StreamPlan, blocks: StoredBlocks, first: Any, last: Any, values: Matrix
) -> Any:
    """Each lane starts to copy one row of one part. Gives the first row of B that its block multiplies."""
    lane = ptx.thread_id() % 32
    side = plan.size // 8
    entry, part = min(first + lane // 8 // side**2, last - 1), lane // 8 % side**2
    col = blocks.slots[entry] * plan.size + part % side * 8
    ptx.copy_async(staged, values.data + ((part // side * 8 + lane % 8) * values.row_stride + col), 16)
    ptx.commit_copies()
    return blocks.columns[entry] * plan.size


@device_function
def _pass_slice(plan: StreamPlan, step: Any) -> Any:
    ptx.warp_barrier()
    plan.ring.release(step)
    plan.ring.wait(step + 1)
    return step + 1


@device_function
def _add_block(acc: RegisterArray, b: SharedTile, k: Any, block: RegisterArray) -> None:
    """acc += b[:, k : k + size] @ block.T, where `b` is the transpose of a slice of B."""
    lane, rows = ptx.thread_id() % 32, register_array((1, 8), block.dtype)
    if len(block) == 1:  # m16n8k8: one `ldmatrix` serves two tiles
        down, along = (lane // 8 * 8, lane % 8) if b.layout.by_columns else (lane, 0)
        for i in static_range(0, len(acc), 2):
            ptx.load_matrices(rows, b.beyond(down, along, 16 * i, k), b.layout.by_columns)
            for half in static_range(2):
                mma(acc[i + half, 0], rows.reshape(2, 4)[half], block[0, 0])
        return
    for step in static_range(len(block) // 2):
        for i in static_range(len(acc)):
            load_a(rows, b, 16 * i, k + 16 * step)
            for j in static_range(len(block)):
                mma(acc[i, j], rows[0], block[j].reshape(-1, 4)[step])
