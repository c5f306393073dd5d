"""Global memory. Accesses are only logged here, and `global_races` goes through the log afterwards."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from .memory import Memory
from .sites import Site, site_of

_BETWEEN_LOOKS = 8 * 4096


class Log:
    """Eight items for each access: address, bytes, operation, site, value, thread, its time and its clock."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.next_look = _BETWEEN_LOOKS

    def look_for_polling(self, thread: Any) -> None:
        """A thread that only reads an element or two, again and again, may be waiting for another."""
        first = len(self.items) - _BETWEEN_LOOKS // 2
        is_polling = len(set(self.items[first::8])) <= 2 and set(self.items[first + 2 :: 8]) == {"ld"}
        self.next_look = len(self.items) + _BETWEEN_LOOKS
        if is_polling:
            thread.resume()
            thread.launch.start_cluster()
            thread.pause()

    def add(
        self, thread: Any, address: int, nbytes: int, operation: str, site: Site, value: bytes | None = None
    ) -> None:
        self.items += address, nbytes, operation, site, value, thread.serial, thread.time, thread.clock

    def forget_latest(self, thread: Any) -> None:
        first = next(n for n in range(len(self.items) - 8, -1, -8) if self.items[n + 5] == thread.serial)
        del self.items[first : first + 8]

    def add_rows(
        self, thread: Any, rows: np.ndarray, operation: str, site: Site | None = None, values: Any = None
    ) -> Site:
        """A matrix with contiguous rows, which TMA moves. Gives the site, for when it has arrived."""
        site = site or site_of(sys._getframe(1))
        if rows.size:
            first, step = rows.ctypes.data, rows.strides[0]
            for row in range(len(rows)):
                value = None if values is None else values[row].tobytes()
                self.add(thread, first + row * step, rows[0].nbytes, operation, site, value)
        return site


class GlobalMemory(Memory):
    """The bytes from an array's lowest element to its highest."""

    space = "global"

    def __init__(self, data: np.ndarray) -> None:
        self.data, self.base, self.name = data, data.ctypes.data, ""

    @classmethod
    def under(cls, array: np.ndarray) -> "GlobalMemory":
        low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        interface = {"data": (low, not array.flags.writeable), "shape": (high - low,), "typestr": "|u1"}
        return cls(np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=array)))

    def describe(self) -> str:
        return f"global memory ({self.name})" if self.name else "global memory"

    def note(
        self, thread: Any, address: int, nbytes: int, operation: str, site: Site, value: bytes | None = None
    ) -> None:
        log = thread.log
        items = log.items
        items += self.base + address, nbytes, operation, site, value, thread.serial, thread.time, thread.clock
        if thread.tally:
            thread.tally.access(thread, operation, self, site, address, nbytes)
        if len(items) > log.next_look and operation == "ld":
            log.look_for_polling(thread)

    def read_for_copy(self, thread: Any, address: int, nbytes: int, width: int) -> bytes:
        """The source of a `cp.async` that is `width` wide, of which only `nbytes` are read."""
        site = site_of(sys._getframe(1))
        if thread.tally:
            thread.tally.access(thread, None, self, site, address if nbytes else None, width)
        if not nbytes:
            return b""
        self.require_alignment(address, width)
        thread.log.add(thread, self.base + address, nbytes, "ld", site)
        return self.span(address, nbytes).tobytes()
