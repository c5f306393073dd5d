"""Products of float32 and float64 tiles by `mma.sync` m16n8k8, 16 along k at a time.

The tensor cores keep 10 bits of a float32's mantissa. So each factor is split into big + small, where big is
the nearest tf32 and small the exact rest, and a product is small * big + big * small + big * big: "3xTF32".
The tensor cores also truncate their sums, an error that would grow with k and never cancel. So they sum only
16 terms, the small ones first, and an ordinary addition takes that into the accumulator.

A product's k may come in any order, if both factors have the same. Lane 4 g + t holds four of the 16:

    both factors have k along their lines    t, t + 4, t + 8, t + 12 (`ldmatrix`); for float64, 4 t to 4 t + 3
    otherwise                                2 t, 2 t + 1, 2 t + 8, 2 t + 9, as in two accumulator tiles

Both orders are free of bank conflicts in rows that are padded by 16 bytes.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels.device import (
    RegisterArray,
    SharedTile,
    device_function,
    mma,
    mma_tiles,
    nearest_tf32,
    register_array,
    rolled_range,
    static_range,
)

_LARGEST_TF32 = (2 - 2.0**-10) * 2.0**127


@device_function
def add_wide_product(acc: RegisterArray, a: SharedTile, b: SharedTile, tf32: bool) -> None:
    """acc += as many of the first rows of a @ b, and of its first columns, as `acc` has."""
    along_lines = b.layout.by_columns and not a.layout.by_columns
    a_parts, line = register_array((2, acc.shape[0], 4), acc.dtype), register_array(4, acc.dtype)
    for k in rolled_range(0, a.layout.cols, 16):  # unrolled, the assembler would run out of registers
        for i in static_range(acc.shape[0]):
            for half in static_range(2):
                _load_line(line, a, 16 * i + 8 * half, k, along_lines)
                for n in static_range(4):
                    a_parts[n // 2, i, n % 2 * 2 + half] = line[n]
        _add_step(acc, a_parts, b, k, along_lines, tf32)


@device_function
def add_wide_weighted(acc: RegisterArray, weights: RegisterArray, b: SharedTile, tf32: bool) -> None:
    """acc += weights @ b, where the weights are accumulators. No data moves between lanes."""
    a_parts = register_array((2, acc.shape[0], 4), acc.dtype)
    for step in static_range(weights.shape[1] // 2):
        for i in static_range(acc.shape[0]):
            for n in static_range(8):
                a_parts[n // 4, i, n % 2 * 2 + n // 2 % 2] = weights[i, 2 * step + n // 4, n % 4]
        _add_step(acc, a_parts, b, 16 * step, False, tf32)


@device_function
def _load_line(into: RegisterArray, tile: SharedTile, row: Any, k: Any, along_lines: bool) -> None:
    """Lane 4 g + t reads its four of tile[row + g, k : k + 16]."""
    lane = cuda.threadIdx.x % 32
    if along_lines and into.dtype.itemsize == 4:
        ptx.ldmatrix(into, tile.beyond(lane % 8, lane // 8 * 4, row, k), False)
    else:
        first, apart = (lane % 4 * 4, 2) if along_lines else (lane % 4 * 2, 8)
        for n in static_range(2):
            pair = into.reshape(2, 2)[n]
            if tile.layout.by_columns:
                for side in static_range(2):
                    pair[side] = tile.beyond(lane // 4, first, row, k + n * apart + side)[0]
            else:
                ptx.load_vector(pair, tile.beyond(lane // 4, first, row, k + n * apart))


@device_function
def _add_step(
    acc: RegisterArray, a: RegisterArray, b: SharedTile, k: Any, along_lines: bool, tf32: bool
) -> None:
    """acc += a @ b[k : k + 16], where a[0] and a[1] are the fragments for 8 of the k each."""
    splits = acc.dtype.itemsize == 4 and not tf32
    b_parts, line = register_array((2, 2, 2), acc.dtype), register_array(4, acc.dtype)
    a_small, b_small = register_array(a.shape, acc.dtype), register_array((2, 2, 2), acc.dtype)
    _split(a.reshape(-1), a_small.reshape(-1), tf32)
    for first in static_range(0, acc.shape[1], 2):  # two columns of tiles, whose products overlap in time
        for j in static_range(2):
            _load_line(line, b.transposed(), 8 * (first + j), k, along_lines)
            for n in static_range(4):
                b_parts[n // 2, j, n % 2] = line[n]
        _split(b_parts.reshape(-1), b_small.reshape(-1), tf32)
        sums = register_array((acc.shape[0], 2, 4), acc.dtype)
        for half in static_range(2 * splits):
            mma_tiles(sums, a_small[half], b_parts[half])
            mma_tiles(sums, a[half], b_small[half])
        for half in static_range(2):
            for i in static_range(acc.shape[0]):
                for j in static_range(2):
                    if splits:
                        mma(sums[i, j], a[half, i], b_parts[half, j])
                    else:
                        mma(acc[i, first + j], a[half, i], b_parts[half, j])
        for i in static_range(acc.shape[0] * splits):
            for n in static_range(8):
                acc[i, first + n // 4, n % 4] += sums[i, n // 4, n % 4]


@device_function
def _split(values: RegisterArray, small: RegisterArray, tf32: bool) -> None:
    """Round float32 `values` to tf32, and unless that is all that is wanted, put the rest into `small`."""
    if values.dtype.itemsize == 4:
        for i in static_range(len(values)):
            big = nearest_tf32(values[i]) if tf32 else _nearest_finite_tf32(values[i])
            values[i], small[i] = big, values[i] - big


@device_function
def _nearest_finite_tf32(x: Any) -> Any:
    """Being finite, it leaves an infinity or a NaN to the small part, which meets only big ones.

    An infinite big part would make NaN of the rest, and of a product with a small part of 0.
    """
    if ptx.capability() >= 90:
        return ptx.round_tf32(ptx.clamp_magnitude(x, _LARGEST_TF32))
    bits = np.float32(max(-_LARGEST_TF32, min(_LARGEST_TF32, x))).view(np.int32)
    return np.int32(bits + 0x1000 & -0x2000).view(np.float32)
