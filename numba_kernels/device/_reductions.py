"""Reductions and searches."""

from typing import Any

import numpy as np
from numba import cuda

from .. import _dtypes, ptx
from .._compiler import RegisterArray, convert, device_function, static_range


@device_function
def shuffle_xor(value: Any, distance: Any, dtype: np.dtype) -> Any:
    """`value` from the lane whose number is ours XOR `distance`, for every type that kernels compute in."""
    if dtype.kind == "c":
        return convert(
            complex(ptx.shuffle_xor(value.real, distance), ptx.shuffle_xor(value.imag, distance)), dtype
        )
    if dtype.kind == "f":
        return ptx.shuffle_xor(value, distance)
    word = _dtypes.int64 if dtype.itemsize == 8 else _dtypes.int32
    return convert(ptx.shuffle_xor(convert(value, word), distance), dtype)


@device_function
def shuffle(value: Any, lane: Any, dtype: np.dtype) -> Any:
    """`value` from that lane, for every type that kernels compute in."""
    if dtype.kind == "c":
        return convert(complex(ptx.shuffle(value.real, lane), ptx.shuffle(value.imag, lane)), dtype)
    if dtype.kind == "f":
        return ptx.shuffle(value, lane)
    word = _dtypes.int64 if dtype.itemsize == 8 else _dtypes.int32
    return convert(ptx.shuffle(convert(value, word), lane), dtype)


@device_function
def row_max(value: Any) -> Any:
    """The maximum over the four lanes that share a row of an accumulator."""
    value = max(value, ptx.shuffle_xor(value, 1))
    return max(value, ptx.shuffle_xor(value, 2))


@device_function
def row_sum(value: Any) -> Any:
    """The sum over the four lanes that share a row of an accumulator."""
    value += ptx.shuffle_xor(value, 1)
    return value + ptx.shuffle_xor(value, 2)


@device_function
def warp_max(value: Any) -> Any:
    """The maximum over all 32 lanes, in each of them."""
    for level in static_range(5):
        value = max(value, ptx.shuffle_xor(value, 1 << level))
    return value


@device_function
def warp_sum(value: Any) -> Any:
    """The sum over all 32 lanes, with the same bits in each of them."""
    for level in static_range(5):
        value += ptx.shuffle_xor(value, 1 << level)
    return value


@device_function
def warp_prefix_sum(value: Any) -> Any:
    """The sum over this lane and those before it."""
    lane = cuda.threadIdx.x % 32
    for level in static_range(5):
        earlier = ptx.shuffle(value, lane - (1 << level))
        if lane >= 1 << level:
            value += earlier
    return value


@device_function
def warp_upper_bound(value: Any, key: Any) -> Any:
    """The first lane whose `value` is above this lane's `key`, or else 31. The values rise with the lanes."""
    lane = np.int32(0)
    for level in static_range(5):
        if ptx.shuffle(value, lane + (16 >> level) - 1) <= key:
            lane += 16 >> level
    return lane


@device_function
def lower_bound(values: Any, start: Any, stop: Any, key: Any) -> Any:
    """The first position in the sorted `values[start:stop]` that holds `key` or more; else `stop`."""
    while start < stop:
        middle = start + (stop - start) // 2
        if values[middle] < key:
            start = middle + 1
        else:
            stop = middle
    return start


@device_function
def binary_search(places: RegisterArray, values: Any, length: Any, keys: RegisterArray) -> None:
    """places[i] = the position of keys[i] among the first `length` sorted values, or -1. `length` is not 0.

    The searches go in step, so their loads overlap; and lanes with the same `length` do not diverge.
    """
    places.fill(0)
    while length > 1:
        half = length // 2
        for i in static_range(len(keys)):
            if values[places[i] + half] <= keys[i]:
                places[i] += half
        length -= half
    for i in static_range(len(keys)):
        if values[places[i]] != keys[i]:
            places[i] = -1
