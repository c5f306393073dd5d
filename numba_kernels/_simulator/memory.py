"""Global and shared memory, watched for stray accesses, races and bank conflicts."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from greenlet import getcurrent

from ..layout._banks import extra_passes
from ..ptx import SimulationError
from .threads import Site, Statistics, site_of

_POISON = 0xFF  # NaN in every float type, so that a result that depends on unwritten memory shows it


class GlobalMemory:
    """The bytes from an array's lowest element to its highest."""

    space = "global"

    def __init__(self, data: np.ndarray) -> None:
        self.data, self.base = data, data.ctypes.data

    def span(self, address: int, nbytes: int) -> np.ndarray:
        if not 0 <= address <= len(self.data) - nbytes:
            found = f"{nbytes} bytes at offset {address} of {len(self.data)}"
            raise SimulationError(f"access to {self.space} memory out of bounds: {found}")
        return self.data[address : address + nbytes]

    def require_alignment(self, address: int, nbytes: int) -> None:
        if (self.base + address) % nbytes:
            raise SimulationError(
                f"misaligned access to {self.space} memory: {nbytes} bytes at offset {address}"
            )

    def access(self, address: int, nbytes: int, operation: str) -> np.ndarray:
        thread: Any = getcurrent()
        thread.issue(operation + ".global")
        return self.span(address, nbytes)


class _Access(NamedTuple):
    covered: int  # a bit for each byte of the 16-byte cell
    thread: Any
    epoch: int
    operation: str
    site: Site


_VERBS = {"ld": "read", "st": "write", "atom": "atomic update", "cp.async": "asynchronous copy"}


class SharedMemory(GlobalMemory):
    """Remembers every access since the last barrier, by 16-byte cell: no aligned access straddles two."""

    space = "shared"

    def __init__(self, dynamic_bytes: int, statistics: Statistics) -> None:
        self.data, self.base = np.full(dynamic_bytes, _POISON, np.uint8), 0
        self.dynamic_bytes, self.statistics = dynamic_bytes, statistics
        self.arrays: dict[Site, int] = {}
        self.reads: dict[int, set[_Access]] = {}
        self.writes: dict[int, set[_Access]] = {}
        self.in_flight: dict[int, _Access] = {}
        self.visits: Counter[tuple[Any, Site]] = Counter()
        self.requests: dict[Any, dict[int, int]] = {}

    def allocate(self, site: Site, nbytes: int) -> int:
        """The address of the static array declared at `site`."""
        if site not in self.arrays:
            self.arrays[site] = start = -(-len(self.data) // 16) * 16
            self.data = np.append(self.data, np.full(start + nbytes - len(self.data), _POISON, np.uint8))
        return self.arrays[site]

    def access(self, address: int, nbytes: int, operation: str) -> np.ndarray:
        thread: Any = getcurrent()
        site = site_of(sys._getframe(2))
        visit = self.visits[thread, site] = self.visits[thread, site] + 1
        if visit % 4096 == 0:
            thread.give_way()
        data = self.span(address, nbytes)
        self._record(thread, address, nbytes, operation, site)
        if operation != "cp.async":
            thread.issue(operation + ".shared")
        # The lanes' n-th visits to one place are taken to be one instruction of their warp.
        self.requests.setdefault((thread.warp, site, visit, nbytes), {})[thread.lane] = address
        return data

    def read_rows(self, rows: list[tuple[Any, int]]) -> np.ndarray:
        """16 bytes for each (thread, address), as one instruction."""
        site = site_of(sys._getframe(1))
        for thread, address in rows:
            self.require_alignment(address, 16)
            self._record(thread, address, 16, "ld", site)
        self.statistics.bank_conflicts += extra_passes({thread.lane: address for thread, address in rows}, 16)
        return np.concatenate([self.span(address, 16) for _, address in rows])

    def start_copy(self, address: int, data: bytes) -> Callable[[], None]:
        """Claim 16 bytes for an asynchronous copy. They arrive only when the result is called."""
        thread: Any = getcurrent()
        self.require_alignment(address, 16)
        self.access(address, 16, "cp.async")
        site = site_of(sys._getframe(1))
        self.in_flight[address // 16] = _Access(0xFFFF, thread, 0, "cp.async", site)

        def land() -> None:
            del self.in_flight[address // 16]
            self._record(thread, address, 16, "cp.async", site)
            self.data[address : address + 16] = np.frombuffer(data, np.uint8)

        return land

    def _record(self, thread: Any, address: int, nbytes: int, operation: str, site: Site) -> None:
        cell, warp = address // 16, thread.warp
        access = _Access(((1 << nbytes) - 1) << (address % 16), thread, warp.epoch, operation, site)
        if cell in self.in_flight:
            raise self._race(address, access, self.in_flight[cell], "was not waited for")
        for history in (self.writes,) if operation == "ld" else (self.writes, self.reads):
            for earlier in history.get(cell, ()):
                if earlier.covered & access.covered and earlier.thread is not thread:
                    ordered = earlier.thread.warp is warp and earlier.epoch < warp.epoch
                    if not ordered and not operation == earlier.operation == "atom":
                        raise self._race(address, access, earlier, "has no barrier after it")
        (self.reads if operation == "ld" else self.writes).setdefault(cell, set()).add(access)

    def _race(self, address: int, access: _Access, earlier: _Access, why: str) -> SimulationError:
        return SimulationError(
            f"race on shared memory at byte {address}: this {_VERBS[access.operation]} meets the "
            f"{_VERBS[earlier.operation]} by thread {earlier.thread.number} at {earlier.site}, which {why}"
        )

    def synchronise(self) -> None:
        """Every thread has passed a barrier."""
        for (_, _, _, width), offsets in self.requests.items():
            self.statistics.bank_conflicts += extra_passes(offsets, width)
        for history in (self.reads, self.writes, self.visits, self.requests):
            history.clear()
