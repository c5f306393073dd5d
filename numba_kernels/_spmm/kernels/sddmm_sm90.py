"""x @ y.T at the blocks of a pattern on Hopper, for blocks that are multiples of 16."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config_sm90 import SddmmConfig
from numba_kernels._spmm.kernels.blocks import StoredBlocks
from numba_kernels.device import (
    ACCUMULATOR,
    Divisor,
    Matrix,
    RegisterArray,
    SharedTile,
    TmaTensor,
    ceil_div,
    device_function,
    load_a,
    register_array,
    rolled_range,
    row_sum,
    static_range,
    struct,
    wgmma_issue,
    wgmma_wait,
    wgmma_wait_for,
)


@struct
class SampleTile:
    """The corner of a tile of the values, its number of steps, and its block row's line of `columns`."""

    row: Any
    col: Any
    steps: Any
    columns: Matrix


@struct
class SampleScheduler:
    """Deals the tiles of the values to persistent blocks, row by row, so that x is read from memory once."""

    config: SddmmConfig
    count: Any
    strips: Divisor
    steps: Any
    blocks: StoredBlocks
    columns: Matrix
    x_rows: Any
    y_rows: Any
    sums: Any  # a tuple with a pointer for the sums of x's rows, which are a bias's gradient; or an empty one

    def mine(self) -> Any:
        return rolled_range(cuda.blockIdx.x, self.count, cuda.gridDim.x)

    def at(self, index: Any) -> SampleTile:
        """A tile that lies past its row's last block has no steps."""
        config, blocks = self.config, self.blocks
        down, strip = self.strips.divmod(index)
        row, col = down * config.rows, strip * config.cols
        block_row = row // config.size
        first, last = blocks.starts[block_row], blocks.starts[block_row + 1]
        has_blocks = first < last and col // config.size <= blocks.slots[last - 1]
        has_steps = has_blocks or (len(self.sums) > 0 and col == 0)
        return SampleTile(row, col, self.steps if has_steps else 0, self.columns.window(block_row, 0))

    def sums_rows(self, tile: SampleTile) -> Any:
        """In a row's first tile, each consumer warp adds up 16 of x's rows."""
        return len(self.sums) > 0 and tile.col == 0 and cuda.threadIdx.x // 32 * 16 < self.config.rows

    def y_row(self, tile: SampleTile, offset: Any) -> Any:
        """The row of y that belongs to a column of the tile; for padding, an aligned one past y's end."""
        size, place = self.config.size, tile.col + offset
        block_col = tile.columns.data[place // size] if place // size < tile.columns.cols else -1
        return block_col * size + place % size if block_col >= 0 else ceil_div(self.y_rows, 16) * 16


@cuda.jit
def sddmm_wgmma(
    config: SddmmConfig, scheduler: SampleScheduler, x: TmaTensor, y: TmaTensor, out: Any
) -> None:
    """values = x @ y.T at the stored blocks and 0 elsewhere, formed transposed: `out` is their transpose.

    A tile is `config.rows` rows of one block row by `config.cols` columns of the values. The rows of y that
    those columns name arrive in pieces, which lie one after the other and so make `wgmma`'s 64 rows. The rows
    of x are its columns. Each consumer warpgroup has half of the pieces.

    The producer warps share each step's pieces, since one could not start small ones quickly enough. TMA
    signals a stage "full", and each consumer warp signals it "empty".
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    ring, roles = config.ring, config.roles
    if cuda.threadIdx.x == 32:
        x.prefetch()
        y.prefetch()
        out.prefetch()
    ring.start()
    done = 0
    if not roles.is_producer():
        roles.become_consumer()
        left = roles.warp() // 4 * (config.cols // 2)
        acc = register_array((config.parts, config.rows // 8, 4), np.float32)
        for index in scheduler.mine():
            tile = scheduler.at(index)
            stored = _stored_columns(scheduler, tile, left)  # before the steps, which hide these loads
            sums, sums_rows = register_array(2, np.float32), scheduler.sums_rows(tile)
            _mainloop(acc, sums, sums_rows, config, shared, left, done, done + tile.steps)
            if len(scheduler.sums) > 0 and sums_rows:
                _store_sums(sums, scheduler, tile.row)
            done += tile.steps
            _clear_padding(acc, stored, scheduler.x_rows - tile.row)
            _store(acc, config, out, tile.col + left, tile.row)
        out.finish()
    else:
        turn = roles.become_producer_warp()
        if turn < ring.producers and ptx.elect_sync():
            for index in scheduler.mine():
                tile = scheduler.at(index)
                _load(scheduler, shared, tile, x, y, turn, done)
                done += tile.steps


@device_function
def _load(
    scheduler: SampleScheduler,
    shared: Any,
    tile: SampleTile,
    x: TmaTensor,
    y: TmaTensor,
    turn: Any,
    done: Any,
) -> None:
    """One producer's share of a tile's steps. The first also loads x."""
    config = scheduler.config
    x_tiles, y_tiles, ring = config.x_tiles.over(shared), config.y_tiles.over(shared), config.ring
    rows = register_array(config.pieces // ring.producers, np.int32)
    for i in static_range(len(rows)):
        rows[i] = scheduler.y_row(tile, (turn * len(rows) + i) * config.piece_rows)
    for step in rolled_range(tile.steps):
        stage, k = ring.stage(done + step), step * config.depth
        # TMA is slow to give the zeros of padding, which is cleared later. So a stage gets them only once.
        limit = scheduler.y_rows if done + step >= ring.stages else 2**31 - 1
        count = 0
        for i in static_range(len(rows)):
            count += 1 if rows[i] < limit else 0
        full = ring.acquire(done + step, count * y.boxes.nbytes + (x.boxes.nbytes if turn == 0 else 0))
        if turn == 0:
            x.load(x_tiles.at(stage), tile.row, k, full)
        for i in static_range(len(rows)):
            if rows[i] < limit:
                y.load(y_tiles.at(stage * config.pieces + turn * len(rows) + i), rows[i], k, full)


@device_function
def _mainloop(
    acc: RegisterArray,
    sums: RegisterArray,
    sums_rows: Any,
    config: SddmmConfig,
    shared: Any,
    left: Any,
    first: Any,
    last: Any,
) -> None:
    """acc[part] = the transpose of the tile's 64 columns from `left + 64 * part`."""
    x_tiles, y_tiles = config.x_tiles.over(shared), config.y_tiles.over(shared)
    ring, registers = config.ring, acc.reshape(-1)
    registers.fill(0)
    for step in rolled_range(first, last):
        stage = ring.stage(step)
        ring.wait(step)
        ptx.fence_registers(registers)
        ptx.wgmma_fence()
        for part in static_range(config.parts):
            piece = y_tiles.at(stage * config.pieces + (left + 64 * part) // config.piece_rows)
            wgmma_issue(acc[part], piece, 0, x_tiles.at(stage).transposed(), True)
        ptx.wgmma_commit()
        if config.x_tiles.layout.dtype.itemsize == 2 and sums_rows:
            _add_rows(sums, x_tiles.at(stage))
        wgmma_wait(1)  # this step's products stay under way, so that the tensor cores never run dry
        if step > first:
            ring.release(step - 1)
    wgmma_wait_for(registers)
    if last > first:
        ring.release(last - 1)


@device_function
def _add_rows(sums: RegisterArray, x: SharedTile) -> None:
    """A lane has part of two rows, as in a fragment of A."""
    fragment = register_array((1, 8), x.layout.dtype)
    for k in static_range(0, x.layout.cols, 16):
        load_a(fragment, x, cuda.threadIdx.x // 32 * 16, k)
        for element in static_range(8):
            sums[element // 2 % 2] += fragment[0, element]
    cuda.syncwarp()  # one lane releases the stage for all


@device_function
def _store_sums(sums: RegisterArray, scheduler: SampleScheduler, top: Any) -> None:
    for half in static_range(2):
        row = top + cuda.threadIdx.x // 32 * 16 + cuda.threadIdx.x % 32 // 4 + 8 * half
        total = row_sum(sums[half])
        if cuda.threadIdx.x % 4 == 0 and row < scheduler.x_rows:
            scheduler.sums[0][row] = total


@device_function
def _stored_columns(scheduler: SampleScheduler, tile: SampleTile, left: Any) -> Any:
    """A bit for each of this lane's two columns of each part, which is set if it is in the matrix."""
    mine, bits = left + cuda.threadIdx.x // 32 % 4 * 16 + cuda.threadIdx.x % 32 // 4, np.int32(0)
    for i in static_range(2 * scheduler.config.parts):
        if scheduler.y_row(tile, mine + i // 2 * 64 + i % 2 * 8) < scheduler.y_rows:
            bits |= 1 << i
    return bits


@device_function
def _clear_padding(acc: RegisterArray, stored: Any, rows: Any) -> None:
    """The stages held zeros there, which times an infinity are NaN; or another tile's numbers."""
    if stored == (1 << 2 * len(acc)) - 1 and rows >= 8 * acc.shape[1]:
        return
    across = ACCUMULATOR.coord(cuda.threadIdx.x % 32, 0)[1]
    for part in static_range(len(acc)):
        for j in static_range(acc.shape[1]):
            for element in static_range(4):
                is_kept = (stored >> 2 * part + element // 2 & 1 == 1) & (across + 8 * j + element % 2 < rows)
                acc[part, j, element] = acc[part, j, element] if is_kept else 0


@device_function
def _store(acc: RegisterArray, config: SddmmConfig, out: Any, row: Any, col: Any) -> None:
    """16-bit values are turned in shared memory and leave by TMA. Wider ones fill sectors as they are."""
    if config.staging is None:
        for part in static_range(len(acc)):
            out.store_tiles(
                acc[part].reshape(1, -1, 4), row + 64 * part + cuda.threadIdx.x // 32 % 4 * 16, col
            )
        return
    held = register_array((len(acc), acc[0].size), config.staging.tiles.layout.dtype)
    for part in static_range(len(acc)):
        out.hold(held[part], acc[part], row + 64 * part, col)
    for number in static_range(len(acc) * config.rows // config.staging.tiles.layout.cols):
        out.send(held, number, row, col)
