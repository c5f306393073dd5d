"""Whether a product's result can fit, which is known before it is allocated."""

from typing import NamedTuple

import numpy as np

from .._runtime import memory_of
from .._runtime.products import MAX_LENGTH


class Room(NamedTuple):
    device: int | None  # where the result goes
    dtype: np.dtype

    def _nbytes(self, entries: int) -> int:
        return entries * (4 + self.dtype.itemsize)

    def holds(self, entries: int) -> bool:
        is_small = entries < 2**16  # asking for the memory takes longer than such a product
        return is_small or (entries <= MAX_LENGTH and self._nbytes(entries) <= memory_of(self.device))

    def check(self, entries: int, is_exact: bool) -> None:
        if self.holds(entries):
            return
        place, memory = "the host" if self.device is None else f"GPU {self.device}", memory_of(self.device)
        size = f"{'' if is_exact else 'at least '}{entries:,} entries, in {self._nbytes(entries):,} bytes"
        limit = f"{place} has {memory:,} bytes, and a matrix holds at most {MAX_LENGTH:,} entries"
        raise MemoryError(f"the product has {size}; {limit}. Use a mask, or multiply some rows at a time")
