"""The gradient of a bias that was broadcast."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._runtime.kernels.copy import strided_offset


@cuda.jit
def sum_broadcast(out: Any, values: Any, count: Any, terms: Any, kept: Any, summed: Any, steps: Any) -> None:
    """Each element of the contiguous `out` gets the sum of the values that it would be broadcast to."""
    if ptx.thread_index() < count:
        first = values + strided_offset(ptx.thread_index(), kept, steps)
        total = first[0] if terms else 0
        for term in range(np.int64(1), terms):
            total += first[strided_offset(term, summed, steps)]
        out[ptx.thread_index()] = total
