"""Checking a caller's indices, and turning them into keys to sort."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._sparse.config import IndexLayout
from numba_kernels.device import csr_key, lower_bound, struct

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
        return self.major_between(entry, np.int32(0), self.majors - 1)

    def major_between(self, entry: Any, lowest: Any, highest: Any) -> Any:
        """The same, sooner. Only a compressed layout reads the bounds."""
        if self.layout.compressed:
            return lower_bound(self.major, lowest + 1, highest + 1, entry + 1) - 1
        return self.major[entry]


@cuda.jit
def inspect_entries(findings: Any, entries: Entries, minors: Any, minds_order: Any) -> None:
    """Note in `findings` what is wrong with the indices. None of them is used as an address."""
    i, major, minor, count = np.int32(cuda.grid(1)), entries.major, entries.minor, entries.count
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
        fails_to_rise = entries.layout.compressed and i > 0 and minor[i - 1] >= minor[i]
        if minds_order and fails_to_rise and major[entries.major_of(i)] != i:  # it may as a row starts
            findings[UNORDERED] = True


@cuda.jit
def entry_keys(keys: Any, entries: Entries) -> None:
    """Give each entry the key of its row and column."""
    i = np.int32(cuda.grid(1))
    if i < entries.count:
        major, minor = entries.major_of(i), entries.minor[i]
        keys[i] = csr_key(minor, major) if entries.layout.by_columns else csr_key(major, minor)
