"""Blocked-ELL times dense on Hopper, for 16-bit blocks that are multiples of 16."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._spmm.config_sm90 import SpmmConfig
from numba_kernels._spmm.kernels.epilogue import DeferredEpilogue
from numba_kernels._spmm.kernels.scheduler import GroupScheduler, GroupTile
from numba_kernels._spmm.steps import LEFTS, PRESENT, K
from numba_kernels.device import (
    Matrix,
    PipelineState,
    RegisterArray,
    TmaTensor,
    convert,
    device_function,
    launch_dependents,
    register_array,
    rolled_range,
    static_range,
    wgmma_descriptor,
    wgmma_wait,
    wgmma_wait_for,
)


@cuda.jit
def spmm_wgmma(
    config: SpmmConfig, scheduler: GroupScheduler, values: TmaTensor, b: TmaTensor, bias: Matrix, out: Any
) -> None:
    """out = alpha * a @ b + beta * out, formed transposed: `out` is the transpose of the result.

    `wgmma` takes exactly 64 rows, but any multiple of 8 columns. So B's columns become its rows and a
    block's rows its columns, and no zeros are multiplied. A tile is a group of block rows (see `steps.py`) by
    `config.cols` columns, half of those to each consumer warpgroup.

    The producer warps take the steps in turn, since one could not start small ones quickly enough. TMA
    signals a stage "full", and each consumer warp signals it "empty".
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    ring, roles = config.ring, config.roles
    if cuda.threadIdx.x == 32:
        values.prefetch()
        b.prefetch()
        out.prefetch()
    if cuda.grid(1) * 32 < scheduler.length:  # the first loads hang on two reads from here
        ptx.prefetch(scheduler.steps + cuda.grid(1) * 32)
    ring.start()
    launch_dependents()
    if not roles.is_producer():
        roles.become_consumer()
        left = roles.warp() // 4 * (config.cols // 2)
        members, height = config.grouping.members, config.grouping.height
        acc = register_array((config.cols // 128, members, height // 2), np.float32)
        held = register_array((len(acc), acc[0].size if config.panels else 0), config.held_type)
        epilogue = DeferredEpilogue(config, out, held, register_array(3, np.int32))
        state = ring.at(0)
        for index in scheduler.mine():
            tile = scheduler.at(index)
            if left >= tile.cols:
                state = state.skip(tile.count)
                continue
            state = _mainloop(acc, config, shared, tile, left, state, epilogue)
            if config.adds_bias:
                _add_bias(acc, bias, tile.row)
            epilogue.take(acc, tile.col + left, tile.row, tile.split)
        epilogue.finish()
    else:
        roles.become_producer()
        turn, done = roles.warp() % 4, 0
        if turn < config.producers and ptx.elect_sync():
            state = ring.at(turn)
            for index in scheduler.mine():
                tile = scheduler.at(index)
                for step in rolled_range((turn - done) % config.producers, tile.count, config.producers):
                    fields = tile.steps + step * config.grouping.fields
                    _load(config, shared, tile, fields, values, b, state)
                    state = state.next(config.producers)
                done += tile.count
            if turn == 0:
                ring.drain(done)


@device_function
def _load(
    config: SpmmConfig,
    shared: Any,
    tile: GroupTile,
    fields: Any,
    values: TmaTensor,
    b: TmaTensor,
    state: PipelineState,
) -> None:
    """Start to fill a stage with a slice of B and the blocks that multiply it."""
    a_tiles, b_tiles = config.a_tiles.over(shared), config.b_tiles.over(shared)
    grouping, stage = config.grouping, state.stage
    k, present, lefts = fields[K], fields[PRESENT], register_array(grouping.members, np.int32)
    for member in static_range(grouping.members):  # before the wait, which hides these loads
        lefts[member] = fields[LEFTS + member]
    full = state.acquire(
        b.boxes.nbytes // config.cols * tile.cols + ptx.count_bits(present) * values.boxes.nbytes
    )
    b.load(b_tiles.at(stage), k, tile.col, full, tile.cols)
    for member in static_range(grouping.members):
        if present >> member & 1:
            piece = a_tiles.at(stage * grouping.members + member)
            if piece.layout.by_columns:  # `values` is the transpose of the stored ones, whose rows are B's
                values.load(piece, lefts[member], k, full)
            else:
                values.load(piece, tile.row + member * grouping.height, lefts[member], full)


@device_function
def _add_bias(acc: RegisterArray, bias: Matrix, row: Any) -> None:
    """Each element of the column `bias` is used up at once. In the epilogue, they would spill registers."""
    sums, mine = acc.reshape(len(acc), -1, 2, 2), row + cuda.threadIdx.x % 4 * 2
    for j in static_range(sums.shape[1]):
        for side in static_range(2):
            value = convert(bias.nearest(mine + 8 * j + side, 0), np.float32)
            for part in static_range(len(acc)):
                for half in static_range(2):
                    sums[part, j, half, side] += value


@device_function
def _mainloop(
    acc: RegisterArray,
    config: SpmmConfig,
    shared: Any,
    tile: GroupTile,
    left: Any,
    state: PipelineState,
    epilogue: DeferredEpilogue,
) -> PipelineState:
    """acc[part, member] = the transpose of that member's rows, in the 64 columns from `left + 64 * part`."""
    a_tiles, b_tiles = config.a_tiles.over(shared), config.b_tiles.over(shared)
    grouping, registers = config.grouping, acc.reshape(-1)
    registers.fill(0)
    present, before = register_array(grouping.members, np.bool_), state
    held, coming = _members(config, tile, 0), _members(config, tile, 32)
    _unpack(present, held, 0)
    for step in rolled_range(tile.count):
        b_first = wgmma_descriptor(b_tiles.at(state.stage).transposed(), left, 0)
        a_first = wgmma_descriptor(a_tiles.at(state.stage * grouping.members), 0, 0)
        state.wait()
        for member in static_range(grouping.members):
            if present[member]:
                _multiply(acc, config, member, b_first, a_first)
        if grouping.members > 1 and step % 32 == 31:
            held, coming = coming, _members(config, tile, step + 33)
        _unpack(present, held, (step + 1) % 32)  # steps are short, so do this while the tensor cores work
        if config.lags:
            wgmma_wait(1)
            if step > 0:
                before.release()
            epilogue.advance(step, tile.count)
        else:  # the other warpgroup keeps the tensor cores busy, and the stage is the sooner refilled
            epilogue.advance(step, tile.count)
            wgmma_wait_for(registers)
            state.release()
        before, state = state, state.next()
    if config.lags:
        wgmma_wait_for(registers)
        if tile.count > 0:
            before.release()
    return state


@device_function
def _members(config: SpmmConfig, tile: GroupTile, first: Any) -> Any:
    """Each lane reads which members one step has, from step `first` on."""
    step, grouping = first + cuda.threadIdx.x % 32, config.grouping
    return tile.steps[step * grouping.fields + PRESENT] if grouping.members > 1 and step < tile.count else 0


@device_function
def _unpack(present: RegisterArray, held: Any, lane: Any) -> None:
    """The vote also keeps the assembler from moving each test to just before its branch."""
    mine = held if cuda.threadIdx.x % 32 == lane else 0
    for member in static_range(len(present)):
        present[member] = len(present) == 1 or ptx.ballot(mine >> member & 1) != 0


@device_function
def _multiply(acc: RegisterArray, config: SpmmConfig, member: Any, b_first: Any, a_first: Any) -> None:
    """Start one member's products. Steps are short, so the stage's descriptors were made before its wait."""
    a, b = config.a_tiles.layout, config.b_tiles.layout
    ptx.fence_registers(acc.reshape(-1))
    ptx.wgmma_fence()
    for part in static_range(len(acc)):
        for k in static_range(0, a.cols, 16):
            left = b_first + b.offset(k, 64 * part) // b.chunk
            right = a_first + (member * a.size + a.offset(0, k)) // a.chunk
            ptx.wgmma(acc[part, member], b.dtype, left, not b.by_columns, a.dtype, right, a.by_columns, True)
    ptx.wgmma_commit()
