"""The copy behind every change of type, strides or alignment."""

from typing import Any

import numpy as np
from numba import cuda

from .._compiler import device_function, static_range
from ..ptx import thread_index


@device_function
def strided_offset(index: Any, shape: Any, steps: Any) -> Any:
    """Where the `index`-th element, counted in C order, lies."""
    offset = np.int64(0)
    for axis in static_range(len(shape) - 1, 0, -1):
        offset += index % shape[axis] * steps[axis]
        index //= shape[axis]
    return offset + index * steps[0]


@cuda.jit
def strided_copy(
    target: Any, source: Any, count: Any, shape: Any, target_steps: Any, source_steps: Any
) -> None:
    index = thread_index()
    if index < count:
        target[strided_offset(index, shape, target_steps)] = source[
            strided_offset(index, shape, source_steps)
        ]
