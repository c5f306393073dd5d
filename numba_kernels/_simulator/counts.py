"""What a trace learns from the simulator: instructions, bank conflicts and sectors, all by the warp."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from .._compiler import ceil_div
from ..layout._banks import extra_passes
from .sites import Site, SourceLine

_SECTOR = 32


@dataclass
class Statistics:
    instructions: Counter[str] = field(default_factory=Counter)
    bank_conflicts: Counter[SourceLine] = field(default_factory=Counter)
    extra_sectors: Counter[SourceLine] = field(default_factory=Counter)
    static_shared_bytes: int = 0


class Tally:
    """Counts for one block. The lanes' n-th visits to one place are taken to be one instruction."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._visits: dict[tuple[Any, ...], list[list[int | None]]] = {}  # each lane's addresses

    def count(self, mnemonic: str, warps: int = 1) -> None:
        self._statistics.instructions[mnemonic] += warps

    def conflicts(self, site: Site, passes: int) -> None:
        if passes:
            self._statistics.bank_conflicts[site.place] += passes

    def access(
        self, thread: Any, operation: str | None, memory: Any, site: Site, address: int | None, nbytes: int
    ) -> None:
        """`memory` is "shared", a `GlobalMemory`, or None for an instruction that touches neither."""
        if (lanes := self._visits.get(key := (thread.warp, operation, memory, site, nbytes))) is None:
            lanes = self._visits[key] = [[] for _ in range(32)]
        lanes[thread.lane].append(address)

    def settle(self) -> None:
        """Call when no warp is in the middle of an instruction."""
        for (_, operation, memory, site, nbytes), lanes in self._visits.items():
            space = "" if memory is None else ".shared" if memory == "shared" else ".global"
            if operation:
                self.count(operation.removesuffix(".relaxed") + space, max(map(len, lanes)))
            if space == ".shared":
                self.conflicts(site, sum(_extra_passes(each, nbytes) for each in zip_longest(*lanes)))
            elif space and (extra := sum(_extra_sectors(each, nbytes) for each in zip_longest(*lanes))):
                self._statistics.extra_sectors[site.place] += extra
        self._visits.clear()


@lru_cache(4096)
def _extra_passes(addresses: tuple[int | None, ...], nbytes: int) -> int:
    offsets = {lane: address for lane, address in enumerate(addresses) if address is not None}
    return extra_passes(offsets, min(nbytes & -nbytes, 16))


def _extra_sectors(addresses: tuple[int | None, ...], nbytes: int) -> int:
    """An array is taken to start at a sector, as an allocation on a GPU does."""
    distinct = {address for address in addresses if address is not None}
    sectors = {n for at in distinct for n in range(at // _SECTOR, (at + nbytes - 1) // _SECTOR + 1)}
    return max(len(sectors) - ceil_div(len(distinct) * nbytes, _SECTOR), 0)
