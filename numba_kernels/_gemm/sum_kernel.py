"""The second half of a product whose k was split."""

from typing import Any

import numpy as np
from numba import cuda

from ..device._matrix import Matrix
from ..device._output import Output
from ..ptx import thread_index


@cuda.jit
def sum_parts(parts: Matrix, count: Any, members: Any, out: Output) -> None:
    """A thread adds up one element's `count` parts, always in the same order, and applies the epilogue."""
    index, size = np.int32(thread_index()), parts.rows * parts.cols
    member, row, col = index // size, index % size // parts.cols, index % parts.cols
    if member < members:
        total = parts.data[index]
        for part in range(1, count):
            total += parts.member(part, 0).data[index]
        out.member(0, member).store(row, col, total)
