"""Finds races in a launch's log of global memory.

NumPy first drops the bytes that only one thread touches, or that nobody writes. In most kernels that is all.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..ptx import SimulationError
from .clocks import Clock
from .memory import VERBS, where_a_barrier_belongs
from .sites import Site

_WRITES, _PLAIN = 1, 2
_TRAITS = {"ld": _PLAIN, "st": _PLAIN | _WRITES, "atom": _WRITES, "ld.relaxed": 0, "st.relaxed": _WRITES}


class Access(NamedTuple):
    address: int
    nbytes: int
    operation: str
    site: Site
    value: bytes | None
    thread: int  # its number in the grid
    time: int
    clock: Clock


class _Race(Exception):
    """Holds the later access and the earlier."""


class _Accesses:
    """Each thread's latest access of one kind to one element."""

    def __init__(self, cluster_threads: int) -> None:
        self.by_thread: dict[int, Access] = {}
        self._earliest: dict[int, Access] = {}
        self._cluster_threads = cluster_threads
        # These spare the threads that leave one barrier the same search.
        self._seen_by: Clock | None = None
        self._one_seen_by: Clock | None = None

    def add(self, access: Access) -> None:
        self.by_thread[access.thread], self._seen_by = access, None
        self._earliest.setdefault(access.thread, access)

    def require_before(self, access: Access) -> None:
        if access.clock is self._seen_by:
            return
        is_by_clock_alone = True
        for other in self.by_thread.values():
            if not access.clock.has_seen(*divmod(other.thread, self._cluster_threads), other.time):
                if other.thread != access.thread:
                    raise _Race(access, other)
                is_by_clock_alone = False
        self._seen_by = access.clock if is_by_clock_alone else None

    def require_one_before(self, access: Access) -> None:
        if access.thread in self.by_thread or access.clock is self._one_seen_by:
            return
        for other in self._earliest.values():
            if access.clock.has_seen(*divmod(other.thread, self._cluster_threads), other.time):
                self._one_seen_by = access.clock
                return
        raise _Race(access, other)


class _Element:
    """The latest plain stores, which are all of one value, and the accesses since the first of them."""

    def __init__(self, cluster_threads: int) -> None:
        self._cluster_threads = cluster_threads
        self._kinds: dict[str, _Accesses] = {}
        self._stored: Any = None

    def meet(self, access: Access, stored: bytes | None) -> None:
        kind, kinds = access.operation, self._kinds
        if kind == "st" and (stored is None or stored != self._stored):
            for earlier in kinds.values():
                earlier.require_before(access)
            kinds.clear()
            self._stored = stored
        elif kind == "st":  # of the same value again, which changes nothing for any reader
            pass
        elif kind == "ld":
            if "st" in kinds:
                kinds["st"].require_one_before(access)
            self._require(access, "atom", "st.relaxed")
        elif kind == "ld.relaxed":
            self._require(access, "st")
        else:
            self._require(access, "st", "ld")
            self._stored = None
        if kind not in kinds:
            kinds[kind] = _Accesses(self._cluster_threads)
        kinds[kind].add(access)

    def _require(self, access: Access, *kinds: str) -> None:
        for kind in kinds:
            if kind in self._kinds:
                self._kinds[kind].require_before(access)


def _contended(items: list[Any]) -> Iterator[list[Access]]:
    """Groups of overlapping accesses among which a race is possible, each in the order of the log."""
    starts = np.array(items[0::8], np.int64)
    order = np.argsort(starts, kind="stable")
    starts = starts[order]
    reach = np.maximum.accumulate(starts + np.array(items[1::8], np.int64)[order])
    firsts = np.flatnonzero(np.r_[True, starts[1:] >= reach[:-1]])
    threads = np.array(items[5::8], np.int64)[order]
    traits = np.frombuffer(bytes(map(_TRAITS.__getitem__, items[2::8])), np.uint8)[order]
    is_shared = np.minimum.reduceat(threads, firsts) < np.maximum.reduceat(threads, firsts)
    chosen = np.flatnonzero(is_shared & (np.bitwise_or.reduceat(traits, firsts) == _PLAIN | _WRITES))
    for first, end in zip(firsts[chosen], np.r_[firsts[1:], len(starts)][chosen], strict=True):
        yield [Access(*items[8 * n : 8 * n + 8]) for n in sorted(order[first:end].tolist())]


def _search(group: list[Access], cluster_threads: int) -> None:
    edges = sorted({edge for access in group for edge in (access.address, access.address + access.nbytes)})
    numbers = {edge: number for number, edge in enumerate(edges)}
    elements = [_Element(cluster_threads) for _ in edges[1:]]
    for access in group:
        for number in range(numbers[access.address], numbers[access.address + access.nbytes]):
            start, stop = (edge - access.address for edge in edges[number : number + 2])
            elements[number].meet(access, access.value and access.value[start:stop])


def refuse_races(items: list[Any], launch: Any, name_of: Callable[[int], str]) -> None:
    """`name_of` gives the element at an address."""
    block_threads = math.prod(map(int, launch.size))
    try:
        for group in _contended(items) if items else ():
            _search(group, block_threads * launch.cluster_size)
    except _Race as race:
        later, earlier = race.args
    else:
        return
    if later.thread // block_threads == earlier.thread // block_threads:
        entries = zip(items[3::8], items[5::8], items[7::8], strict=True)
        passed = [
            site for site, thread, clock in entries if thread == earlier.thread and clock is earlier.clock
        ]
        remedy = where_a_barrier_belongs(earlier.site, later.site, passed)
    else:
        remedy = "and nothing orders the two blocks"
    if earlier.site.place == later.site.place:
        remedy += "; an element that several threads update needs an atomic"
    this, that = (launch.describe(*divmod(one.thread, block_threads)) for one in (later, earlier))
    raise SimulationError(
        f"race on global memory at {name_of(max(later.address, earlier.address))}: this "
        f"{VERBS[later.operation]} meets the {VERBS[earlier.operation]} by {that} at {earlier.site}, "
        f"{remedy} ({this}, at {later.site})"
    )
