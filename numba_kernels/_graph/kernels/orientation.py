"""Numbering a graph's vertices by degree, and listing its edges as keys to sort."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._sparse.kernels.entries import Entries
from numba_kernels.device._csr import CsrMatrix, csr_key

HUB_DEGREE = 2**16 - 1  # past it there are too few vertices for their order to matter


@cuda.jit
def count_ends(degrees: Any, entries: Entries, stride: Any) -> None:
    """A sample will do, and repeats may count: any order of the vertices gives the right result."""
    i = ptx.thread_index() * stride
    if i < entries.count:
        ptx.atomic_add(degrees + entries.minor[i], stride)
        if not entries.layout.compressed:
            ptx.atomic_add(degrees + entries.major[i], stride)


@cuda.jit
def degree_keys(keys: Any, degrees: Any, entries: Entries) -> None:
    """A row's length is exact where the graph is symmetric, so the sample must be well above it to count."""
    i = ptx.thread_index()
    if i < entries.majors:
        degree = degrees[i]
        if entries.layout.compressed:
            degree = max(degree // 2, np.int32(entries.major[i + 1] - entries.major[i]))
        keys[i] = csr_key(HUB_DEGREE - degree if 0 <= degree < HUB_DEGREE else 0, 0)


@cuda.jit
def invert(ranks: Any, labels: Any, count: Any) -> None:
    i = ptx.thread_index()
    if i < count:
        ranks[labels[i]] = i


@cuda.jit
def oriented_keys(keys: Any, entries: Entries, ranks: Any) -> None:
    """A self-loop gets the key 0."""
    i = np.int32(ptx.thread_index())
    if i < entries.count:
        u, v = ranks[entries.major_of(i)], ranks[entries.minor[i]]
        keys[i] = csr_key(max(u, v), min(u, v)) if u != v else 0


@cuda.jit
def both_ways(keys: Any, doubled: Any, lower: CsrMatrix, count: Any, labels: Any) -> None:
    i = np.int32(ptx.thread_index())
    if i < count:
        u, v = labels[lower.row_of(i)], labels[lower.columns[i]]
        keys[i], keys[count + i] = csr_key(u, v), csr_key(v, u)
        doubled[i] = doubled[count + i] = lower.values[i]
