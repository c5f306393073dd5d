"""The copies behind every change of type, strides or alignment."""

import math
from typing import Any

import numpy as np
from numba import cuda

from .._compiler import device_function, static_range
from ..ptx import shared_memory, thread_id, thread_index
from .tensor import Tensor, merge_axes

TILE = 32
_LINES = 4  # of a tile, that a block moves at a time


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
    if thread_index() < count:
        target[thread_index()] = 0


@cuda.jit
def strided_copy(
    target: Any, source: Any, count: Any, shape: Any, target_steps: Any, source_steps: Any
) -> None:
    index = thread_index()
    if index < count:
        target[strided_offset(index, shape, target_steps)] = source[
            strided_offset(index, shape, source_steps)
        ]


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
    staged = shared_memory(target.dtype, 0)
    for line in range(0, TILE, _LINES):
        inside, offset, place = _element(line, corner, lengths, source_steps)
        if inside:
            staged[place] = source[offset]
    cuda.syncthreads()
    for line in range(0, TILE, _LINES):
        inside, offset, place = _element(line, corner, lengths, target_steps)
        if inside:
            target[offset] = staged[place]


@device_function
def _element(line: Any, corner: Any, lengths: Any, steps: Any) -> tuple[Any, Any, Any]:
    """A warp goes along the axis with the shorter step."""
    slow, fast = line + thread_id() // TILE, thread_id() % TILE
    row, col = (slow, fast) if abs(steps[1]) <= abs(steps[0]) else (fast, slow)
    inside = corner[0] + row < lengths[0] and corner[1] + col < lengths[1]
    return inside, (corner[0] + row) * steps[0] + (corner[1] + col) * steps[1], row * (TILE + 1) + col


def tiled_copy_launch(target: Tensor, source: Tensor) -> tuple[Any, ...]:
    """The arguments of `Call.launch`."""
    *batch, rows, cols = target.shape
    matrix = [tuple(map(np.int64, pair)) for pair in ((rows, cols), target.steps[-2:], source.steps[-2:])]
    args = (target, source, *matrix, tuple(merge_axes(tuple(batch), target.steps[:-2], source.steps[:-2])))
    blocks = math.prod(batch) * -(-rows // TILE) * -(-cols // TILE)
    return tiled_copy, args, blocks, TILE * _LINES, TILE * (TILE + 1) * target.dtype.itemsize, 8
