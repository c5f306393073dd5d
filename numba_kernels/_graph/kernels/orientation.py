"""Numbering a graph's vertices by degree, and listing its edges as keys to sort.

`entries` are a matrix's indices as the caller stores them: `major` and `minor`, compressed or not.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels.device import CsrMatrix, csr_key, rolled_range

HUB_DEGREE = 2**16 - 1  # past it there are too few vertices for their order to matter
RUN = 256


@cuda.jit
def count_ends(degrees: Any, entries: Any, stride: Any) -> None:
    """Estimate the degrees from every `stride`-th entry. Any order of the vertices gives the right result."""
    i = cuda.grid(1) * stride
    if i < entries.count:
        ptx.atomic_add(degrees + entries.minor[i], stride)
        if not entries.layout.compressed:
            ptx.atomic_add(degrees + entries.major[i], stride)


@cuda.jit
def degree_keys(keys: Any, degrees: Any, entries: Any) -> None:
    """Give each vertex a key that sorts by falling degree.

    A row's length is exact where the graph is symmetric, so the sample must be well above it to count.
    """
    i = cuda.grid(1)
    if i < entries.majors:
        degree = degrees[i]
        if entries.layout.compressed:
            degree = max(degree // 2, np.int32(entries.major[i + 1] - entries.major[i]))
        keys[i] = csr_key(HUB_DEGREE - degree if 0 <= degree < HUB_DEGREE else 0, 0)


@cuda.jit
def invert(ranks: Any, labels: Any, count: Any) -> None:
    """Invert the permutation `labels` into `ranks`."""
    i = cuda.grid(1)
    if i < count:
        ranks[labels[i]] = i


@cuda.jit
def oriented_keys(keys: Any, entries: Any, ranks: Any) -> None:
    """Give each edge the key of its place in the lower triangle. A self-loop gets the key 0.

    A warp has `RUN` entries. It finds the first and the last one's rows, and seeks the rest between those.
    """
    lane, first = cuda.threadIdx.x % 32, cuda.grid(1) // 32 * RUN
    if first >= entries.count:
        return
    stop = min(first + RUN, entries.count)
    end = np.int32(entries.major_of(np.int32(stop - 1 if lane else first)))
    lowest, highest = ptx.shuffle(end, 0), ptx.shuffle(end, 1)
    for i in rolled_range(first + lane, stop, 32):
        u, v = ranks[entries.major_between(np.int32(i), lowest, highest)], ranks[entries.minor[i]]
        keys[i] = csr_key(max(u, v), min(u, v)) if u != v else 0


@cuda.jit
def both_ways(keys: Any, doubled: Any, lower: CsrMatrix, count: Any, labels: Any) -> None:
    """List each edge in both directions, between the caller's vertices, as keys and values."""
    i = np.int32(cuda.grid(1))
    if i < count:
        u, v = labels[lower.row_of(i)], labels[lower.columns[i]]
        keys[i], keys[count + i] = csr_key(u, v), csr_key(v, u)
        doubled[i] = doubled[count + i] = lower.values[i]
