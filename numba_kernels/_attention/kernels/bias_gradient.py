"""The gradient of a bias that was broadcast."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels.device import device_function, static_range


@cuda.jit
def sum_broadcast(out: Any, values: Any, count: Any, terms: Any, kept: Any, summed: Any, steps: Any) -> None:
    """Each element of the contiguous `out` gets the sum of the values that it would be broadcast to."""
    if cuda.grid(1) < count:
        first = values + _offset(cuda.grid(1), kept, steps)
        total = first[0] if terms else 0
        for term in range(np.int64(1), terms):
            total += first[_offset(term, summed, steps)]
        out[cuda.grid(1)] = total


@device_function
def _offset(index: Any, shape: Any, steps: Any) -> Any:
    """Where the `index`-th element, counted in C order, lies."""
    offset = np.int64(0)
    for axis in static_range(len(shape) - 1, 0, -1):
        offset += index % shape[axis] * steps[axis]
        index //= shape[axis]
    return offset + index * steps[0]
