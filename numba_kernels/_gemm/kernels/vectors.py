"""A few vectors times a matrix, and dot products. Memory is the limit, so nothing is staged."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._gemm.config_thin import VectorTiling
from numba_kernels.device import (
    Matrix,
    Output,
    RegisterArray,
    Schedule,
    convert,
    device_function,
    launch_dependents,
    multiply_add,
    nearest_tf32,
    register_array,
    rolled_range,
    shuffle_xor,
    static_range,
)


@cuda.jit
def gemv_along(tiling: VectorTiling, x: Matrix, b: Matrix, out: Output, schedule: Schedule) -> None:
    """out = x @ b, where x's rows and b's columns are contiguous: all the threads go along k.

    Each has sums of its own for the whole tile, which are added up by shuffles and then in shared memory.
    """
    x, b, out = schedule.work(cuda.blockIdx.x).operands(x, b, out)
    launch_dependents()
    dtype, run, stride = tiling.sum_type, tiling.run, tiling.threads * tiling.run
    acc = register_array((tiling.rows, tiling.cols), dtype)
    for first in rolled_range(cuda.threadIdx.x * run, x.cols, stride * tiling.in_flight):
        left = register_array((tiling.in_flight, tiling.rows, run), dtype)
        right = register_array((tiling.in_flight, tiling.cols, run), dtype)
        for step in static_range(tiling.in_flight):
            k = min(first + step * stride, x.cols - run)  # no branch, so that all the loads go out at once
            for i in static_range(tiling.rows):
                _read(left[step, i], x.pointer(min(i, x.rows - 1), 0) + k, tiling)
            for j in static_range(tiling.cols):
                _read(right[step, j], b.pointer(0, min(j, b.cols - 1)) + k, tiling)
        for step in static_range(tiling.in_flight):
            for i in static_range(tiling.rows):
                for j in static_range(tiling.cols):
                    total = acc[i, j]
                    for e in static_range(run):
                        total = multiply_add(left[step, i, e], right[step, j, e], total, dtype)
                    acc[i, j] = total if first + step * stride < x.cols else acc[i, j]
    sums = ptx.shared_pointer(cuda.shared.array(0, np.uint8, alignment=16), dtype)  # [warp, row, col]
    for i in static_range(tiling.rows):
        for j in static_range(tiling.cols):
            for level in static_range(5):
                acc[i, j] += shuffle_xor(acc[i, j], 1 << level, dtype)
            if cuda.threadIdx.x % 32 == 0:
                sums[(cuda.threadIdx.x // 32 * tiling.rows + i) * tiling.cols + j] = acc[i, j]
    _add_warps(tiling, sums, out)


@cuda.jit
def gemv_across(tiling: VectorTiling, x: Matrix, b: Matrix, out: Output, schedule: Schedule) -> None:
    """out = x @ b, where b's rows are contiguous: a warp's lanes share a row, and warps take turns at k."""
    x, b, out = schedule.work(cuda.blockIdx.x).operands(x, b, out)
    launch_dependents()
    dtype, run, runs = tiling.sum_type, tiling.run, tiling.cols // (32 * tiling.run)
    warps, lane = tiling.threads // 32, cuda.threadIdx.x % 32
    acc = register_array((tiling.rows, runs, run), dtype)
    for first in rolled_range(cuda.threadIdx.x // 32, x.cols, warps * tiling.in_flight):
        left = register_array((tiling.in_flight, tiling.rows, 1), dtype)
        right = register_array((tiling.in_flight, runs, run), dtype)
        for step in static_range(tiling.in_flight):
            k = min(first + step * warps, x.cols - 1)
            for i in static_range(tiling.rows):
                _read(left[step, i], x.pointer(min(i, x.rows - 1), k), tiling)
            for j in static_range(runs):
                _read(right[step, j], b.pointer(k, 0) + min((32 * j + lane) * run, b.cols - run), tiling)
        for step in static_range(tiling.in_flight):
            for i in static_range(tiling.rows):
                for j in static_range(runs):
                    for e in static_range(run):
                        total = multiply_add(left[step, i, 0], right[step, j, e], acc[i, j, e], dtype)
                        acc[i, j, e] = total if first + step * warps < x.cols else acc[i, j, e]
    sums = ptx.shared_pointer(cuda.shared.array(0, np.uint8, alignment=16), dtype)  # [warp, row, col]
    for i in static_range(tiling.rows):
        line = sums + (cuda.threadIdx.x // 32 * tiling.rows + i) * tiling.cols
        for j in static_range(runs):
            for e in static_range(run):
                line[(32 * j + lane) * run + e] = acc[i, j, e]
    _add_warps(tiling, sums, out)


@device_function
def _read(into: RegisterArray, source: Any, tiling: VectorTiling) -> None:
    """One element, or 16 bytes of them in one access."""
    if into.size == 1:
        into[0] = convert(source[0], into.dtype)
    else:
        stored = register_array(into.size, source.dtype)
        ptx.load_vector(stored, source)
        into.assign(stored)
    if tiling.tf32:
        for e in static_range(into.size):
            into[e] = nearest_tf32(into[e])


@device_function
def _add_warps(tiling: VectorTiling, sums: Any, out: Output) -> None:
    """Add the warps' tiles in order, so that the bits are the same in every call, and store the result."""
    size = tiling.rows * tiling.cols
    cuda.syncthreads()
    for place in rolled_range(cuda.threadIdx.x, size, tiling.threads):
        total = sums[place]
        for warp in static_range(1, tiling.threads // 32):
            total += sums[warp * size + place]
        out.store(place // tiling.cols, place % tiling.cols, total)
