"""Shared memory, watched for stray accesses, races and reads of what nothing has written."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._compiler import ceil_div
from ..layout._banks import extra_passes
from ..ptx import SimulationError
from .memory import VERBS, Memory, where_a_barrier_belongs
from .names import shared_element
from .sites import Site, site_of

_POISON = 0xFF  # NaN in every float type, so that a result that depends on unwritten memory shows it
_STATIC_LIMIT = 48 * 1024
_TURN = 20_000  # accesses
_UNDER_WAY = 2**31 - 1  # a time that no clock reaches
_READS, _ATOMIC = ("ld", "atom", "ld.relaxed"), ("atom", "ld.relaxed", "st.relaxed")
_ASYNCHRONOUS = frozenset(("cp.async", "tensor load", "tensor store", "wgmma"))


class UnwrittenRead(SimulationError):
    """Found some time after the read, so its message already says who and where."""


class Access:
    """It is ordered before a thread whose clock has reached `time` for `agent`."""

    __slots__ = ("agent", "covered", "fences", "operation", "site", "thread", "time", "value")

    def __init__(
        self, thread: Any, operation: str, site: Site, covered: int = 0xFFFF, value: bytes | None = None
    ) -> None:
        self.thread, self.operation, self.site = thread, operation, site
        self.value = value  # what a store wrote, or what a thread reads back from its own store
        self.covered = covered  # a bit for each byte of the 16-byte cell
        self.agent, self.fences = thread.agent, thread.fences
        self.time = _UNDER_WAY if operation in _ASYNCHRONOUS else thread.time

    def complete(self, agent: int, time: int) -> None:
        self.agent, self.time = agent, time

    def is_fenced_for(self, reader: Any) -> bool:
        """Whether TMA or `wgmma` may read this write. The writer or the reader can make the proxy fence."""
        if self.operation == "tensor load" or self.fences != self.thread.fences:
            return True
        seen = reader.seen_at_proxy_fence
        return seen is not None and bool(seen.times[self.agent] >= self.time)


class SharedMemory(Memory):
    """Remembers the latest accesses to each 16-byte cell."""

    space = "shared"

    def __init__(self, dynamic_bytes: int, tally: Any) -> None:
        # Arrays are views of this, so it cannot grow. Twice the limit leaves room for their alignments.
        self._whole = np.empty(dynamic_bytes + 2 * _STATIC_LIMIT, np.uint8)
        self.data, self.base = self._whole[:dynamic_bytes], 0
        self.data.fill(_POISON)
        self.dynamic_bytes, self.static_bytes, self.tally = dynamic_bytes, 0, tally
        self.starts: dict[Site, int] = {}
        self.arrays: dict[Any, Any] = {}  # what `cuda.shared.array` has given
        self.writes: dict[int, tuple[Access, ...]] = {}
        self.reads: dict[int, dict[tuple[int, int, str], Access]] = {}
        self.bulk_reads: dict[Any, dict[int, Access]] = {}  # by reader, then by cell
        self.unwritten_read: str | None = None
        self.visited: dict[tuple[int, Site], None] = {}  # by each agent since the last barrier, in order
        self.accesses, self._next_turn = 0, _TURN

    def allocate(self, nbytes: int, alignment: int = 16) -> int:
        """The address of the static array that the kernel's current line declares."""
        if (site := site_of(sys._getframe(1))) not in self.starts:
            self.static_bytes += nbytes
            self.starts[site] = start = ceil_div(used := len(self.data), alignment) * alignment
            if self.static_bytes > _STATIC_LIMIT or start + nbytes > len(self._whole):
                raise SimulationError(f"the static shared arrays pass the limit of {_STATIC_LIMIT} bytes")
            self.data = self._whole[: start + nbytes]
            self.data[used:] = _POISON
        return self.starts[site]

    def note(
        self, thread: Any, address: int, nbytes: int, operation: str, site: Site, value: bytes | None = None
    ) -> None:
        if self.tally:
            self.tally.access(thread, operation, "shared", site, address, nbytes)
        self.visited[thread.agent, site] = None
        while nbytes:  # only a record or a complex number can straddle two cells
            size = min(nbytes, 16 - address % 16)
            self._note(Access(thread, operation, site, ((1 << size) - 1) << address % 16, value), address)
            address, nbytes = address + size, nbytes - size
        self.accesses += 1
        if self.accesses > self._next_turn and operation == "ld":
            self._next_turn = self.accesses + _TURN
            thread.give_way()  # it may be polling

    def record(self, thread: Any, address: int, nbytes: int, operation: str) -> Access:
        """One thread's access within one cell, by an instruction that has been counted."""
        site = site_of(sys._getframe(1))
        self.span(address, nbytes)
        if self.tally:
            self.tally.access(thread, None, "shared", site, address, nbytes)
        self.visited[thread.agent, site] = None
        return self._note(Access(thread, operation, site, ((1 << nbytes) - 1) << address % 16), address)

    def record_rows(self, rows: list[tuple[Any, int]], operation: str) -> np.ndarray:
        """16 bytes for each (thread, address), as one instruction. Gives the addresses of all the bytes."""
        site, last = site_of(sys._getframe(1)), len(self.data) - 16
        for thread, address in rows:
            if address % 16 or not 0 <= address <= last:
                self.require_alignment(address, 16)
                self.span(address, 16)
            self.visited[thread.agent, site] = None
            self._note(Access(thread, operation, site), address)
        if self.tally:
            self.tally.conflicts(site, extra_passes({thread.lane: at for thread, at in rows}, 16))
        return np.add.outer([address for _, address in rows], np.arange(16))

    def _note(self, access: Access, address: int) -> Access:
        cell, operation = address // 16, access.operation
        writes = self.writes.get(cell, ())
        if operation in _READS:
            unwritten = access.covered
            for write in writes:
                unwritten &= ~write.covered
                if write.agent == access.agent and write.covered == access.covered and operation == "ld":
                    access.value = write.value
            if unwritten:
                self._note_unwritten(access, address)
        alike = self._check(access, writes, cell)
        if operation in ("ld", "ld.relaxed"):
            self.reads.setdefault(cell, {})[access.agent, access.covered, operation] = access
            return access
        if cell in self.reads:
            self._check(access, self.reads[cell].values(), cell)
        if self.bulk_reads:
            self._check(access, [reads[cell] for reads in self.bulk_reads.values() if cell in reads], cell)
        if alike or operation == "atom":
            kept = [w for w in writes if w.covered & ~access.covered or w.agent != access.agent]
        else:
            kept = [w for w in writes if w.covered & ~access.covered]
        self.writes[cell] = (*kept, access)
        return access

    def _note_unwritten(self, access: Access, address: int) -> None:
        if self.unwritten_read is None:
            verb, element = VERBS.get(access.operation, access.operation), shared_element(address)
            where = f"{access.thread}, at {access.site}"
            self.unwritten_read = f"{verb} of unwritten shared memory, at {element} ({where})"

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
                self._note_unwritten(access, 16 * cell)
            for write in writes or ():
                if reader is not None and not write.is_fenced_for(thread):
                    raise self._race(cell, access, write, "which has no fence.proxy.async after it")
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

    def _check(self, access: Access, earlier: Iterable[Access], cell: int) -> bool:
        """Whether any of those is unordered, but harmless: both are atomic, or both store one value."""
        thread, alike = access.thread, False
        times = thread.clock.times
        for other in earlier:
            if not other.covered & access.covered:
                continue
            if (thread.time if other.agent == thread.agent else times[other.agent]) >= other.time:
                continue
            has_same_value = access.value is not None and access.value == other.value
            alike = (access.operation in _ATOMIC and other.operation in _ATOMIC) or (
                has_same_value and access.covered == other.covered
            )
            if not alike:
                raise self._race(cell, access, other, self._remedy(access, other))
        return alike

    def _remedy(self, access: Access, earlier: Access) -> str:
        if earlier.agent != earlier.thread.agent or earlier.time == _UNDER_WAY:
            return "which was not waited for"
        passed = [site for agent, site in self.visited if agent == earlier.agent]
        return where_a_barrier_belongs(earlier.site, access.site, passed)

    def _race(self, cell: int, access: Access, earlier: Access, why: str) -> SimulationError:
        this, that = (VERBS.get(one.operation, one.operation) for one in (access, earlier))
        both = access.covered & earlier.covered
        element = shared_element(16 * cell + (both & -both).bit_length() - 1)
        return SimulationError(
            f"race on shared memory at {element}: this {this} meets the {that} by thread "
            f"{earlier.thread.number} at {earlier.site}, {why}"
        )

    def settle(self) -> None:
        """Call at a barrier or at the end. A read that merely came before its write is by then a race."""
        if self.unwritten_read:
            raise UnwrittenRead(self.unwritten_read)
        self.visited.clear()
