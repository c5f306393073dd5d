"""Checking a caller's indices, and turning them into keys to sort."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._compiler import struct
from numba_kernels._sparse.config import IndexLayout
from numba_kernels.device._csr import csr_key
from numba_kernels.device._reductions import lower_bound
from numba_kernels.ptx import thread_index

BAD_STARTS, OUT_OF_RANGE, UNORDERED = range(3)


@struct
class Entries:
    """A `Source`'s indices as they are, in any order and of any integer type. Their arrays are contiguous."""

    layout: IndexLayout
    major: Any
    minor: Any
    count: Any
    majors: Any

    def major_of(self, entry: Any) -> Any:
        if self.layout.compressed:
            return lower_bound(self.major, np.int32(1), self.majors, entry + 1) - 1
        return self.major[entry]


@cuda.jit
def inspect_entries(findings: Any, entries: Entries, minors: Any) -> None:
    """Note what is wrong. No index is used as an address."""
    i, major, minor, count = np.int32(thread_index()), entries.major, entries.minor, entries.count
    if entries.layout.compressed and i <= entries.majors:
        highest = 0 if i == 0 else count
        lowest = count if i == entries.majors else 0 if i == 0 else np.int64(major[i - 1])
        if not lowest <= np.int64(major[i]) <= highest:
            findings[BAD_STARTS] = True
    if i < count:
        if not 0 <= np.int64(minor[i]) < minors:
            findings[OUT_OF_RANGE] = True
        if not entries.layout.compressed and not 0 <= np.int64(major[i]) < entries.majors:
            findings[OUT_OF_RANGE] = True
        if entries.layout.compressed and i and minor[i - 1] >= minor[i] and major[entries.major_of(i)] != i:
            findings[UNORDERED] = True


@cuda.jit
def entry_keys(keys: Any, entries: Entries) -> None:
    i = np.int32(thread_index())
    if i < entries.count:
        major, minor = entries.major_of(i), entries.minor[i]
        keys[i] = csr_key(minor, major) if entries.layout.by_columns else csr_key(major, minor)
