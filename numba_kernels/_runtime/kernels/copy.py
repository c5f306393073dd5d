"""The copies behind every change of type, strides or alignment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._compiler import device_function, register_array, static, static_range

ROW_THREADS, _IN_FLIGHT = 64, 8  # the compiler will not move a load above a store by itself
RUN = ROW_THREADS * _IN_FLIGHT
TILE = 32
LINES = 4  # of a tile, that a block moves at a time


@device_function
def strided_offset(index: Any, shape: Any, steps: Any) -> Any:
    """Where the `index`-th element, counted in C order, lies."""
    offset = np.int64(0)
    for axis in static_range(len(shape) - 1, 0, -1):
        offset += index % shape[axis] * steps[axis]
        index //= shape[axis]
    return offset + index * steps[0]


@cuda.jit
def fill_zeros(target: Any, count: Any) -> None:
    if cuda.grid(1) < count:
        target[cuda.grid(1)] = 0


@cuda.jit
def strided_copy(
    target: Any, source: Any, count: Any, shape: Any, target_steps: Any, source_steps: Any
) -> None:
    index = cuda.grid(1)
    if index < count:
        target[strided_offset(index, shape, target_steps)] = source[
            strided_offset(index, shape, source_steps)
        ]


@cuda.jit
def copy_rows(
    target: Any, source: Any, length: Any, shape: Any, target_steps: Any, source_steps: Any
) -> None:
    """A block copies `RUN` elements of a row that is contiguous on both sides. The other axes are `shape`."""
    runs = (length - 1) // RUN + 1
    row, first = np.int64(cuda.blockIdx.x // runs), cuda.blockIdx.x % runs * RUN + cuda.threadIdx.x
    origin = source + (strided_offset(row, shape, source_steps) + first)
    place = target + (strided_offset(row, shape, target_steps) + first)
    held = register_array(_IN_FLIGHT, source.dtype)
    for i in static_range(_IN_FLIGHT):
        if first + i * ROW_THREADS < length:
            held[i] = origin[i * ROW_THREADS]
    for i in static_range(_IN_FLIGHT):
        if first + i * ROW_THREADS < length:
            place[i * ROW_THREADS] = held[i]


@static
@dataclass(frozen=True)
class Squares:
    """A thread moves `side` chunks of 16 bytes, each of `side` elements, and transposes them if `turns`."""

    side: int
    turns: bool


@cuda.jit
def copy_squares(squares: Squares, target: Any, source: Any, counts: Any, steps: Any) -> None:
    """A warp has 4 x 8 of the source's `counts` squares, down and across. The pointers are to words."""
    side, warp, lane = squares.side, np.int32(cuda.grid(1) // 32), cuda.threadIdx.x % 32
    warps = (counts[1] - 1) // 8 + 1
    down, across = warp // warps * 4 + lane // 8, warp % warps * 8 + lane % 8
    if down >= counts[0] or across >= counts[1]:
        return
    held, line = register_array((side, 4), np.uint32), register_array(4, np.uint32)
    for i in static_range(side):
        ptx.load_vector(held[i], source + ((down * side + i) * steps[1] + 4 * across))
    if squares.turns:
        down, across = across, down
    for i in static_range(side):
        for j in static_range(4):
            if not squares.turns:
                line[j] = held[i, j]
            elif side == 4:
                line[j] = held[j, i]
            else:
                shift, half = np.uint32(i % 2 * 16), np.uint32(16)
                low, high = held[2 * j, i // 2] >> shift, held[2 * j + 1, i // 2] >> shift
                line[j] = low << half >> half | high << half
        ptx.store_vector(target + ((down * side + i) * steps[0] + 4 * across), line)


@cuda.jit
def tiled_copy(
    target: Any, source: Any, lengths: Any, target_steps: Any, source_steps: Any, batch: Any
) -> None:
    """Copy one tile of one matrix through shared memory, so that both sides can go in their own order."""
    down, across = (lengths[0] - 1) // TILE + 1, (lengths[1] - 1) // TILE + 1
    member, tile = cuda.blockIdx.x // (down * across), cuda.blockIdx.x % (down * across)
    corner = tile // across * TILE, tile % across * TILE
    source += strided_offset(np.int64(member), batch[0], batch[2])
    target += strided_offset(np.int64(member), batch[0], batch[1])
    staged = ptx.shared_pointer(cuda.shared.array(0, np.uint8, alignment=16), target.dtype)
    for line in range(0, TILE, LINES):
        inside, offset, place = _element(line, corner, lengths, source_steps)
        if inside:
            staged[place] = source[offset]
    cuda.syncthreads()
    for line in range(0, TILE, LINES):
        inside, offset, place = _element(line, corner, lengths, target_steps)
        if inside:
            target[offset] = staged[place]


@device_function
def _element(line: Any, corner: Any, lengths: Any, steps: Any) -> tuple[Any, Any, Any]:
    """A warp goes along the axis with the shorter step."""
    slow, fast = line + cuda.threadIdx.x // TILE, cuda.threadIdx.x % TILE
    row, col = (slow, fast) if abs(steps[1]) <= abs(steps[0]) else (fast, slow)
    inside = corner[0] + row < lengths[0] and corner[1] + col < lengths[1]
    return inside, (corner[0] + row) * steps[0] + (corner[1] + col) * steps[1], row * (TILE + 1) + col
