"""The triangles whose first vertex is a hub, by a bit matrix.

Vertices are numbered by falling degree, and the hubs are the first of them. With a bit for each hub that a
vertex points to, an edge's triangles are the bits that its ends have in common.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._graph.config import HubConfig
from numba_kernels.device import (
    CsrMatrix,
    device_function,
    register_array,
    rolled_range,
    static_range,
    warp_sum,
)

_AHEAD = 4  # edges of a subwarp whose loads are under way at a time


@device_function
def _hub_bits(config: HubConfig, lower: CsrMatrix, row: Any) -> Any:
    """A warp sets a row's bits in its shared memory."""
    shared, lane = cuda.shared.array(0, np.int32, alignment=16), cuda.threadIdx.x % 32
    bits = ptx.shared_pointer(shared, np.int32) + cuda.threadIdx.x // 32 * config.words
    start, stop = lower.span(row)
    cuda.syncwarp()
    for part in static_range(config.parts):
        bits[32 * part + lane] = 0
    cuda.syncwarp()
    for entry in rolled_range(start + lane, stop, 32):
        col = lower.columns[entry]
        if col >= config.hubs:
            break
        ptx.fetch_or(bits + (col >> 5), np.int32(1) << (col & 31))
    cuda.syncwarp()
    return bits


@cuda.jit
def fill_hub_matrix(config: HubConfig, matrix: Any, lower: CsrMatrix) -> None:
    """A warp writes a row. Only the vertices of highest degree have one."""
    row, lane = np.int32(cuda.grid(1) // 32), cuda.threadIdx.x % 32
    if row < min(lower.count, config.rows):
        bits = _hub_bits(config, lower, row)
        for part in static_range(config.parts):
            matrix[row * config.words + 32 * part + lane] = bits[32 * part + lane]


@cuda.jit
def count_at_hubs(config: HubConfig, total: Any, matrix: Any, lower: CsrMatrix) -> None:
    """A warp keeps a vertex's bits in registers, and each subwarp of 8 takes one of its edges at a time.

    The other end's bits come a cache line at a time. An end that has no row in the matrix has few hubs,
    which are tested one by one.
    """
    lane, count = cuda.threadIdx.x % 32, np.int64(0)
    own, theirs = (
        register_array((config.parts, 4), np.int32),
        register_array((_AHEAD, config.parts, 4), np.int32),
    )
    ends = register_array(_AHEAD, np.int32)
    for row in range(cuda.grid(1) // 32, lower.count, cuda.gridsize(1) // 32):
        start, stop = lower.span(row)
        if stop - start < 2 or lower.columns[start] >= config.hubs:
            continue
        bits = _hub_bits(config, lower, row)
        for part in static_range(config.parts):
            ptx.load_vector(own[part], bits + 32 * part + lane % 8 * 4)
        for first in rolled_range(start + 1 + lane // 8, stop, 4 * _AHEAD):
            shared_bits = np.int32(0)
            theirs.fill(0)
            for i in static_range(_AHEAD):
                ends[i] = lower.columns[first + 4 * i] if first + 4 * i < stop else 0
            for i in static_range(_AHEAD):
                for part in static_range(config.parts):
                    if 1024 * part < ends[i] < config.rows:  # a vertex points only to those before it
                        ptx.load_vector(
                            theirs[i, part], matrix + ends[i] * config.words + 32 * part + lane % 8 * 4
                        )
            for i in static_range(_AHEAD):
                for part in static_range(config.parts):
                    for j in static_range(4):
                        shared_bits += ptx.count_bits(own[part, j] & theirs[i, part, j])
                if ends[i] >= config.rows:
                    shared_bits += _test_each(config, bits, lower, ends[i])
            count += shared_bits
    count = warp_sum(count)
    if lane == 0:
        ptx.atomic_add(total, count)


@device_function
def _test_each(config: HubConfig, bits: Any, lower: CsrMatrix, row: Any) -> Any:
    (start, stop), count = lower.span(row), np.int32(0)
    for entry in rolled_range(start + cuda.threadIdx.x % 8, stop, 8):
        col = lower.columns[entry]
        if col >= config.hubs:
            break
        count += bits[col >> 5] >> (col & 31) & 1
    return count
