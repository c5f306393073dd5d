"""The masked product's fixed baseline: spla's method in Numba. Do not tune it."""

from typing import Any

import numpy as np
from numba import cuda

import numba_kernels  # noqa: F401  (makes numba-cuda work with NumPy 2.5)


@cuda.jit
def scalar_merge(indptr: Any, indices: Any, values: Any, out: Any) -> None:
    """L @ L.T at L."""
    for row in range(cuda.blockIdx.x, indptr.size - 1, cuda.gridDim.x):
        for entry in range(indptr[row] + cuda.threadIdx.x, indptr[row + 1], cuda.blockDim.x):
            a, a_end = indptr[row], indptr[row + 1]
            b, b_end = indptr[indices[entry]], indptr[indices[entry] + 1]
            total = np.float32(0)
            while a < a_end and b < b_end:
                if indices[a] == indices[b]:
                    total += values[a] * values[b]
                    a += 1
                    b += 1
                elif indices[a] < indices[b]:
                    a += 1
                else:
                    b += 1
            out[entry] = total


@cuda.jit
def scalar_merge_of_three(
    a_indptr: Any, a_indices: Any, a_values: Any,
    b_indptr: Any, b_indices: Any, b_values: Any,
    indptr: Any, indices: Any, out: Any,
) -> None:  # fmt: skip
    """The same, with arrays of their own for A, B and the mask."""
    for row in range(cuda.blockIdx.x, indptr.size - 1, cuda.gridDim.x):
        for entry in range(indptr[row] + cuda.threadIdx.x, indptr[row + 1], cuda.blockDim.x):
            a, a_end = a_indptr[row], a_indptr[row + 1]
            b, b_end = b_indptr[indices[entry]], b_indptr[indices[entry] + 1]
            total = np.float32(0)
            while a < a_end and b < b_end:
                if a_indices[a] == b_indices[b]:
                    total += a_values[a] * b_values[b]
                    a += 1
                    b += 1
                elif a_indices[a] < b_indices[b]:
                    a += 1
                else:
                    b += 1
            out[entry] = total
