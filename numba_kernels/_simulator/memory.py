"""What global and shared memory have in common."""

import sys
from typing import Any

import numpy as np

from ..ptx.threads import SimulationError, current_thread
from .sites import Site, site_of

VERBS = {
    "ld": "read",
    "st": "write",
    "atom": "atomic update",
    "ld.relaxed": "atomic read",
    "st.relaxed": "atomic write",
    "cp.async": "asynchronous copy",
}


class Memory:
    """Bytes that `ptx.Pointer`s and arrays address. This class itself is a thread's own, and unwatched."""

    space = "local"
    data: np.ndarray = np.empty(0, np.uint8)
    base = 0  # the address of `data`, as far as alignment goes

    def note(
        self, thread: Any, address: int, nbytes: int, operation: str, site: Site, value: bytes | None = None
    ) -> None:
        """Count an access that is within bounds, and watch it for races. A store gives its `value`."""

    def describe(self) -> str:
        return f"{self.space} memory"

    def span(self, address: int, nbytes: int) -> np.ndarray:
        if not 0 <= address <= len(self.data) - nbytes:
            found = f"{nbytes} bytes at offset {address} of {len(self.data)}"
            raise SimulationError(f"access to {self.describe()} out of bounds: {found}")
        return self.data[address : address + nbytes]

    def require_alignment(self, address: int, nbytes: int) -> None:
        if (self.base + address) % nbytes:
            raise SimulationError(
                f"misaligned access to {self.describe()}: {nbytes} bytes at offset {address}"
            )

    def access(self, address: int, nbytes: int, operation: str) -> np.ndarray:
        """The bytes, for the caller to read or write."""
        held = self.span(address, nbytes)
        self.note(current_thread(), address, nbytes, operation, site_of(sys._getframe(2)))
        return held

    def store(self, address: int, dtype: np.dtype, values: Any, nbytes: int = 0) -> None:
        """One number, or an array of `nbytes`."""
        held = self.span(address, nbytes or dtype.itemsize)
        held.view(dtype)[... if nbytes else 0] = values
        self.note(current_thread(), address, len(held), "st", site_of(sys._getframe(2)), held.tobytes())

    def place(self, address: int) -> Any:
        """Tells this byte from all others of the launch."""
        return self.base + address if self.space == "global" else (current_thread().block.number, address, 0)


def where_a_barrier_belongs(earlier: Site, later: Site, passed: list[Site]) -> str:
    """Two threads have met at these sites. The first has `passed` those, in order, since its last barrier.

    If it went by `later` on its way, then it has run ahead into a loop's next turn.
    """
    if earlier.place == later.place:
        return "with no barrier between them"
    has_run_ahead = later in passed and earlier in passed and passed.index(later) < passed.index(earlier)
    first, second = (later.place, earlier.place) if has_run_ahead else (earlier.place, later.place)
    after, before = (
        f"line {one.line}" + f" of {one.file}" * (first.file != second.file) for one in (first, second)
    )
    again = " comes round again" * (first.file == second.file and second.line < first.line)
    return f"with no barrier between them; one belongs after {after} and before {before}{again}"
