"""Blocked-ELL times dense on Hopper, for 16-bit blocks of 8 or 16 that are not rare."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config_sm90 import StreamConfig
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels._spmm.kernels.scheduler import Splits, Unsplit
from numba_kernels.device import (
    Divisor,
    Matrix,
    Output,
    RegisterArray,
    SharedTile,
    TmaTensor,
    device_function,
    launch_dependents,
    load_a,
    load_b,
    make_array,
    mma,
    mma_tiles,
    register_array,
    rolled_range,
    static_range,
    struct,
    warp_sum,
)


@struct
class _Slices:
    """A consumer warp's place among a tile's slices of B: `state` has the ring's step, and its row of B."""

    config: StreamConfig
    state: RegisterArray

    def _pass_one(self) -> None:
        cuda.syncwarp()
        self.config.ring.release(self.state[0])
        self.state[0] += 1
        self.state[1] += self.config.depth
        self.config.ring.wait(self.state[0])

    def reach(self, k: Any) -> tuple[Any, Any]:
        """Let go of the slices before B's row `k`. Gives the stage that has that row, and where."""
        while k - self.state[1] >= self.config.depth:
            self._pass_one()
        return self.config.ring.stage(self.state[0]), k - self.state[1]

    def finish(self, stop: Any) -> None:
        """Let go of all the slices before step `stop`."""
        while self.state[0] < stop - 1:
            self._pass_one()
        cuda.syncwarp()
        self.config.ring.release(self.state[0])


@cuda.jit
def spmm_stream(
    config: StreamConfig,
    blocks: StoredBlocks,
    groups: Divisor,
    splits: Splits | Unsplit,
    tiles: Any,
    block_rows: Any,
    each: Any,
    slices: Any,
    values: Matrix,
    b: TmaTensor,
    out: Output,
) -> None:
    """out = alpha * a @ b + beta * out.

    Fetching B's rows for each small block would swamp the L2 cache. Here all `slices` of a strip of B stream
    past in shared memory, once for a group of `each` block rows. A consumer warp has one block row, whose
    blocks are in the order of their columns, and picks out the rows of B that it needs.

    `mma.sync` takes 16 rows, but 8 columns. So for blocks of 8 it forms the transpose, which `out` then is.

    The last warp loads by TMA, which signals a stage "full", and each consumer warp signals it "empty".
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    b_tiles, size = config.b_tiles.over(shared), config.size
    ring, warp = config.ring, ptx.shuffle(cuda.threadIdx.x // 32, 0)
    if cuda.threadIdx.x == 32:
        b.prefetch()
    ring.start()
    launch_dependents()
    done = 0
    for index in rolled_range(cuda.blockIdx.x, tiles, cuda.gridDim.x):
        tile, split = splits.at(index)
        start, stop = splits.share(split, slices)
        strip, group = groups.divmod(tile)
        if warp < ring.consumer_warps:
            block_row, first, last = group * each + warp if warp < each else block_rows, 0, 0
            if block_row < block_rows:
                first, last = blocks.span(block_row)
            if stop - start < slices:
                first, last = _entries_between(blocks, first, last, start, stop, config.depth // size)
            mine = values if config.transposed else values.window(block_row * size, 0)
            place = _Slices(config, make_array(np.int32(done), start * config.depth))
            if size == 8:
                acc = register_array((config.cols // 16, 1, 4), np.float32)
                _mainloop_8(acc, config, shared, blocks, first, last, mine, place)
            else:
                acc = register_array((1, config.cols // 8, 4), np.float32)
                _mainloop_16(acc, config, shared, blocks, first, last, mine, place)
            place.finish(done + stop - start)
            row, col = block_row * size, strip * config.cols
            out.member(0, split).store_tiles(acc, col if size == 8 else row, row if size == 8 else col)
        elif ptx.elect_sync():
            for step in rolled_range(stop - start):
                full, k = ring.acquire(done + step, b.boxes.nbytes), (start + step) * config.depth
                b.load(b_tiles.at(ring.stage(done + step)), k, strip * config.cols, full)
        done += stop - start


@device_function
def _entries_between(blocks: StoredBlocks, first: Any, last: Any, start: Any, stop: Any, width: Any) -> Any:
    """A row's entries in these slices, of `width` blocks each. A search's loads would wait for each other."""
    before, until = np.int32(0), np.int32(0)
    for entry in range(first + cuda.threadIdx.x % 32, last, 32):
        before += 1 if blocks.columns[entry] < start * width else 0
        until += 1 if blocks.columns[entry] < stop * width else 0
    return first + warp_sum(before), first + warp_sum(until)


@device_function
def _mainloop_16(
    acc: RegisterArray,
    config: StreamConfig,
    shared: Any,
    blocks: StoredBlocks,
    first: Any,
    last: Any,
    values: Matrix,
    place: _Slices,
) -> None:
    """A consumer warp multiplies one block at a time, and fetches the next ones into a ring of its own."""
    a_tiles, b_tiles = config.a_tiles.over(shared), config.b_tiles.over(shared)
    a, b = register_array((1, 8), values.data.dtype), register_array((4, 4), values.data.dtype)
    stages, stage, quarters = config.a_stages, 0, acc.reshape(-1, 1, 4, 4)
    mine = cuda.threadIdx.x // 32 * stages
    for ahead in static_range(stages - 1):
        _fetch_block(config, a_tiles.at(mine + ahead), blocks, first + ahead, last, values)
    k_ahead = blocks.columns[first] * 16 if first < last else 0
    config.ring.wait(place.state[0])
    for entry in rolled_range(first, last):
        k, k_ahead = k_ahead, blocks.columns[min(entry + 1, last - 1)] * 16
        ptx.cp_async_wait(stages - 2)
        cuda.syncwarp()  # this block has arrived, and all lanes have read the one before
        block = a_tiles.at(mine + stage)
        if config.transposed:
            load_a(a, block.transposed(), 0, 0)
        else:
            load_a(a, block, 0, 0)
        free = a_tiles.at(mine + (stage - 1 if stage else stages - 1))
        _fetch_block(config, free, blocks, entry + stages - 1, last, values)
        slice_stage, row = place.reach(k)
        for j in static_range(len(quarters)):
            load_b(b, b_tiles.at(slice_stage), row, 32 * j)
            mma_tiles(quarters[j], a, b)
        stage = stage + 1 if stage + 1 < stages else 0


@device_function
def _fetch_block(
    config: StreamConfig, tile: SharedTile, blocks: StoredBlocks, entry: Any, last: Any, values: Matrix
) -> None:
    """Each lane starts to copy half a row. Empty groups near the end keep the waits counting the same."""
    down, across = cuda.threadIdx.x % 32 // 2, cuda.threadIdx.x % 2 * 8
    if entry < last:
        _fetch_chunk(config, tile.pointer(down, across), blocks, entry, values.window(0, across), down)
    ptx.cp_async_commit()


@device_function
def _fetch_chunk(
    config: StreamConfig, target: Any, blocks: StoredBlocks, entry: Any, values: Matrix, down: Any
) -> None:
    """From a block's row `down`. The rows of a transposed matrix's values are B's, and end where those do."""
    row = blocks.columns[entry] * config.size + down if config.transposed else down
    nbytes = 0 if config.transposed and row >= values.rows else 16
    ptx.cp_async(target, values.data + (row * values.row_stride + blocks.slots[entry] * config.size), nbytes)


@device_function
def _mainloop_8(
    acc: RegisterArray,
    config: StreamConfig,
    shared: Any,
    blocks: StoredBlocks,
    first: Any,
    last: Any,
    values: Matrix,
    place: _Slices,
) -> None:
    """A consumer warp multiplies one block row's entries, four at a time, while it fetches the next four."""
    b_tiles, four = config.b_tiles.over(shared), register_array((4, 2), values.data.dtype)
    staged = ptx.shared_pointer(shared, values.data.dtype, config.a_tiles.byte_offset) + cuda.threadIdx.x * 8
    k_ahead = _fetch_four(config, staged, blocks, first, last, values) if first < last else 0
    config.ring.wait(place.state[0])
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
                stage, row = place.reach(ptx.shuffle(k_mine, 8 * i))
                _add_block(acc, b_tiles.at(stage).transposed(), row, four[i])
        entry += 4


@device_function
def _fetch_four(
    config: StreamConfig, staged: Any, blocks: StoredBlocks, first: Any, last: Any, values: Matrix
) -> Any:
    """Each lane starts to copy one row of one block. Gives the first row of B that its block multiplies."""
    lane = cuda.threadIdx.x % 32
    entry = min(first + lane // 8, last - 1)
    _fetch_chunk(config, staged, blocks, entry, values, lane % 8)
    ptx.cp_async_commit()
    return blocks.columns[entry] * 8


@device_function
def _add_block(acc: RegisterArray, b: SharedTile, k: Any, block: RegisterArray) -> None:
    """acc += b[:, k : k + 8] @ block.T by m16n8k8, where `b` is the transpose of a slice of B."""
    lane, two = cuda.threadIdx.x % 32, register_array((2, 4), block.dtype)
    down, along = (lane // 8 * 8, lane % 8) if b.layout.by_columns else (lane, 0)
    for i in static_range(0, len(acc), 2):
        ptx.ldmatrix(two, b.beyond(down, along, 16 * i, k), b.layout.by_columns)
        for half in static_range(2):
            mma(acc[i + half, 0], two[half], block)
