"""Global and shared memory, watched for stray accesses, races and bank conflicts."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from greenlet import getcurrent

from .._compiler import ceil_div
from ..layout._banks import extra_passes
from ..ptx import SimulationError
from .sites import Site, site_of

_POISON = 0xFF  # NaN in every float type, so that a result that depends on unwritten memory shows it
_STATIC_LIMIT = 48 * 1024
_UNDER_WAY = 2**31 - 1  # a time that no clock reaches
_ASYNCHRONOUS = ("cp.async", "tensor load", "tensor store", "wgmma")
_VERBS = {"ld": "read", "st": "write", "atom": "atomic update", "cp.async": "asynchronous copy"}


class UnwrittenRead(SimulationError):
    """Found some time after the read, so its message already says who and where."""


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


class Access:
    """It is ordered before a thread whose clock has reached `time` for `agent`."""

    __slots__ = ("agent", "covered", "fences", "operation", "site", "thread", "time")

    def __init__(self, thread: Any, operation: str, site: Site, covered: int = 0xFFFF) -> None:
        self.thread, self.operation, self.site = thread, operation, site
        self.covered = covered  # a bit for each byte of the 16-byte cell
        self.agent, self.fences = thread.agent, thread.fences
        self.time = _UNDER_WAY if operation in _ASYNCHRONOUS else thread.time

    def complete(self, agent: int, time: int) -> None:
        self.agent, self.time = agent, time


class SharedMemory(GlobalMemory):
    """Remembers the latest accesses to each 16-byte cell: no aligned access straddles two."""

    space = "shared"

    def __init__(self, dynamic_bytes: int, statistics: Any) -> None:
        self.data, self.base = np.full(dynamic_bytes, _POISON, np.uint8), 0
        self.dynamic_bytes, self.static_bytes, self.statistics = dynamic_bytes, 0, statistics
        self.arrays: dict[Site, int] = {}
        self.writes: dict[int, tuple[Access, ...]] = {}
        self.reads: dict[int, dict[tuple[int, int], Access]] = {}
        self.bulk_reads: dict[Any, dict[int, Access]] = {}  # by reader, then by cell
        self.unwritten_reads: list[tuple[Access, int]] = []
        self.visits: Counter[tuple[int, Site]] = Counter()
        self.requests: dict[Any, dict[int, int]] = {}

    def allocate(self, nbytes: int, alignment: int = 16) -> int:
        """The address of the static array that the kernel's current line declares."""
        if (site := site_of(sys._getframe(1))) not in self.arrays:
            self.static_bytes += nbytes
            if self.static_bytes > _STATIC_LIMIT:
                raise SimulationError(f"the static shared arrays pass the limit of {_STATIC_LIMIT} bytes")
            self.arrays[site] = start = ceil_div(len(self.data), alignment) * alignment
            self.data = np.append(self.data, np.full(start + nbytes - len(self.data), _POISON, np.uint8))
        return self.arrays[site]

    def access(self, address: int, nbytes: int, operation: str) -> np.ndarray:
        thread: Any = getcurrent()
        thread.issue(operation + ".shared")
        self.record(thread, address, nbytes, operation)
        return self.data[address : address + nbytes]

    def record(self, thread: Any, address: int, nbytes: int, operation: str) -> Access:
        """One thread's access within one cell."""
        site = site_of(sys._getframe(2))
        visit = self.visits[thread.agent, site] = self.visits[thread.agent, site] + 1
        if visit % 4096 == 0:
            thread.give_way()
        # The lanes' n-th visits to one place are taken to be one instruction of their warp.
        self.requests.setdefault((thread.warp, site, visit, nbytes), {})[thread.lane] = address
        return self._note(
            Access(thread, operation, site, ((1 << nbytes) - 1) << address % 16), address, nbytes
        )

    def record_rows(self, rows: list[tuple[Any, int]], operation: str) -> np.ndarray:
        """16 bytes for each (thread, address), as one instruction. Gives the addresses of all the bytes."""
        site = site_of(sys._getframe(1))
        for thread, address in rows:
            self.require_alignment(address, 16)
            self._note(Access(thread, operation, site), address, 16)
        self.statistics.count_conflicts(site, extra_passes({thread.lane: at for thread, at in rows}, 16))
        return np.add.outer([address for _, address in rows], np.arange(16))

    def _note(self, access: Access, address: int, nbytes: int) -> Access:
        self.span(address, nbytes)
        cell = address // 16
        writes = self.writes.get(cell, ())
        self._check(access, writes, cell)
        if access.operation in ("ld", "atom"):
            unwritten = access.covered
            for write in writes:
                unwritten &= ~write.covered
            if unwritten:
                self.unwritten_reads.append((access, address))
        if access.operation == "ld":
            self.reads.setdefault(cell, {})[access.agent, access.covered] = access
            return access
        self._check(access, self.reads.get(cell, {}).values(), cell)
        self._check(access, [reads[cell] for reads in self.bulk_reads.values() if cell in reads], cell)
        unordered = access.operation == "atom"
        kept = [w for w in writes if w.covered & ~access.covered or (unordered and w.agent != access.agent)]
        self.writes[cell] = (*kept, access)
        return access

    def record_bulk(
        self, thread: Any, cells: list[int], operation: str, reader: Any = None, needed: bool = True
    ) -> Access:
        """An asynchronous access to whole cells, given in rising order. A write has no `reader`.

        Cells that are not `needed` may be unwritten.
        """
        self.span(16 * cells[0], 16 * (cells[-1] - cells[0] + 1))
        access = Access(thread, operation, site_of(sys._getframe(1)))
        for writes, cell in dict(zip(map(self.writes.get, cells), cells, strict=True)).items():
            self._check(access, writes or (), cell)
            if reader is not None and needed and not writes:
                self.unwritten_reads.append((access, 16 * cell))
            for write in writes or ():
                if (
                    reader is not None
                    and write.operation != "tensor load"
                    and write.fences == write.thread.fences
                ):
                    raise self._race(cell, access, write, "has no fence.proxy.async after it")
        if reader is not None:
            self.bulk_reads.setdefault(reader, {}).update(dict.fromkeys(cells, access))
            return access
        for cell in self.reads.keys() & cells:
            self._check(access, self.reads.pop(cell).values(), cell)
        for reads in self.bulk_reads.values():
            for read, cell in dict(zip(map(reads.get, cells), cells, strict=True)).items():
                self._check(access, [read] if read else (), cell)
        self.writes.update(dict.fromkeys(cells, (access,)))
        return access

    def _check(self, access: Access, earlier: Iterable[Access], cell: int) -> None:
        clock = access.thread.clock
        for other in earlier:
            unordered = other.covered & access.covered and clock[other.agent] < other.time
            if unordered and not access.operation == other.operation == "atom":
                own = other.agent == other.thread.agent and other.time != _UNDER_WAY
                raise self._race(
                    cell, access, other, "has no barrier after it" if own else "was not waited for"
                )

    def _race(self, cell: int, access: Access, earlier: Access, why: str) -> SimulationError:
        this, that = (_VERBS.get(one.operation, one.operation) for one in (access, earlier))
        return SimulationError(
            f"race on shared memory near byte {16 * cell}: this {this} meets the {that} by thread "
            f"{earlier.thread.number} at {earlier.site}, which {why}"
        )

    def refuse_unwritten_reads(self) -> None:
        """Call at a barrier or at the end. A read that merely came before its write is by then a race."""
        for access, address in self.unwritten_reads[:1]:
            who = f"thread {access.thread.number} of block {tuple(map(int, access.thread.block.index))}"
            verb = _VERBS.get(access.operation, access.operation)
            raise UnwrittenRead(
                f"{verb} of unwritten shared memory, at byte {address} ({who}, at {access.site})"
            )

    def count_conflicts(self) -> None:
        """Call when no warp is in the middle of an instruction."""
        for (_, site, _, width), offsets in self.requests.items():
            self.statistics.count_conflicts(site, extra_passes(offsets, width))
        self.visits.clear()
        self.requests.clear()
