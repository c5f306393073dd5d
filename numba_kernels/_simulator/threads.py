"""Threads, and the places where they wait for each other.

What a thread may rely on is kept as a vector clock: for each agent, the latest of its actions that is
ordered before the thread's next. Agents are threads, and whatever completes asynchronous work.
"""

import contextvars
import sys
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from greenlet import greenlet

from .._compiler import ceil_div
from ..ptx import SimulationError
from .barriers import Barrier, MemoryBarrier
from .memory import SharedMemory, UnwrittenRead
from .sites import Site, SourceLine, site_of, site_of_error

FULL_MASK = 0xFFFFFFFF
_MEMORY_BARRIERS = 96  # the most that a block can have


class Dim3(NamedTuple):
    x: Any
    y: Any
    z: Any


@dataclass
class Statistics:
    instructions: Counter[str] = field(default_factory=Counter)
    bank_conflicts: Counter[SourceLine] = field(default_factory=Counter)

    def count_conflicts(self, site: Site, passes: int) -> None:
        if passes:
            self.bank_conflicts[site.place] += passes


class Warp:
    def __init__(self, number: int, lanes: int, agent: int) -> None:
        self.number, self.alive = number, (1 << lanes) - 1
        self.agent, self.time = agent, 0  # of its asynchronous products
        self.meetings: dict[Any, dict[int, Any]] = {}  # (meaning, mask, ...) -> arguments by lane
        self.threads: list[Thread] = []
        self.products: Any = None  # `ptx.warpgroups` keeps those under way here


class Thread(greenlet):
    """What an instruction's meaning gets from `current_thread()`."""

    def __init__(self, block: "Block", number: int, index: Dim3, body: Callable[[], None]) -> None:
        super().__init__()
        self.gr_context = contextvars.copy_context()  # carries NumPy's error state
        self.block, self.number, self.index, self._body = block, number, index, body
        self.lane, self.warp = number % 32, block.warps[number // 32]
        self.warp.threads.append(self)
        self.agent, self.time = block.cluster.new_agent(), 1
        self.clock = np.zeros(block.cluster.agents, np.int32)
        self.clock[self.agent] = 1
        self.fences = 0  # how often it has made its writes visible to asynchronous readers
        self.copy_groups: list[list[Callable[[], None]]] = [[]]
        self.store_groups: list[list[Callable[[], None]]] = [[]]
        self.answer: Any = None

    def run(self) -> None:
        self._body()
        if any(self.store_groups):
            raise SimulationError("the thread returned while a tensor store was still reading shared memory")
        self.block.alive -= 1
        self.warp.alive &= ~(1 << self.lane)
        for key in list(self.warp.meetings):
            self.hold_meeting(key)

    def issue(self, mnemonic: str, since: int = 0, only: bool = False) -> None:
        """Count an instruction, and refuse it if the architecture lacks it."""
        arch = self.block.arch
        if arch < since or (only and arch != since):
            raise SimulationError(f"this form of {mnemonic} needs sm_{since}; the arch is sm_{arch}")
        self.block.statistics.instructions[mnemonic] += 1

    def publish(self, clock: np.ndarray) -> None:
        """Let whoever later `observe`s this clock rely on all that the thread has done and seen."""
        np.maximum(clock, self.clock, out=clock)
        self.time = self.clock[self.agent] = self.time + 1

    def observe(self, clock: np.ndarray) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def pause(self) -> None:
        """Let the others run until someone puts this thread back among the ready ones."""
        self.block.cluster.scheduler.switch()

    def resume(self) -> None:
        self.block.cluster.ready.append(self)

    def give_way(self) -> None:
        """Let the others run once, so that a thread that polls cannot starve the one it waits for."""
        self.resume()
        self.pause()

    def barrier(self) -> None:
        """All the block's threads must come to this very line."""
        block = self.block
        if block.barrier(site_of(sys._getframe()), len(block.threads)).wait(self):
            self.issue("bar.sync")
            block.shared.refuse_unwritten_reads()
            block.shared.count_conflicts()

    def warp_barrier(self, mask: int = FULL_MASK) -> None:
        self.together("bar.warp.sync", _order_lanes, self, mask)

    def together(
        self,
        mnemonic: str,
        meaning: Callable[[dict[int, Any]], Any],
        arguments: Any,
        mask: int = FULL_MASK,
        whole_warp: bool = False,
        since: int = 0,
        only: bool = False,
    ) -> Any:
        """A warp-wide instruction. The last lane to arrive runs `meaning` once, on everyone's arguments.

        Lanes that have returned are not waited for, unless the instruction needs the `whole_warp`.
        """
        key = (mnemonic, meaning, mask, whole_warp, since, only)
        self.warp.meetings.setdefault(key, {})[self.lane] = arguments
        self.hold_meeting(key)
        self.pause()
        return self.answer

    def hold_meeting(self, key: Any) -> None:
        mnemonic, meaning, mask, whole_warp, since, only = key
        warp = self.warp
        if len(warp.meetings[key]) == (mask if whole_warp else mask & warp.alive).bit_count():
            lanes = warp.meetings.pop(key)
            self.issue(mnemonic, since, only)
            answers = meaning(lanes) or {}
            for lane in sorted(lanes, reverse=True):
                warp.threads[lane].answer = answers.get(lane)
                # To the front: a warp runs as far ahead as it can, which is what brings races out.
                self.block.cluster.ready.appendleft(warp.threads[lane])


def _order_lanes(lanes: dict[int, Thread]) -> None:
    joint = np.zeros_like(next(iter(lanes.values())).clock)
    for thread in lanes.values():
        thread.publish(joint)
    for thread in lanes.values():
        thread.observe(joint)


@dataclass(frozen=True)
class Launch:
    grid: Dim3
    size: Dim3
    indices: list[Dim3]  # of a block's threads
    shared_bytes: int
    arch: int
    body: Callable[[], None]
    simulated: Callable[[Any], Any]  # gives the copy of a device function that sees our `cuda`
    statistics: Statistics


class Block:
    def __init__(self, cluster: "Cluster", rank: int, index: Dim3, launch: Launch) -> None:
        self.cluster, self.rank, self.index = cluster, rank, index
        self.size, self.grid, self.arch, self.statistics = (
            launch.size,
            launch.grid,
            launch.arch,
            launch.statistics,
        )
        self.simulated = launch.simulated
        self.shared = SharedMemory(launch.shared_bytes, launch.statistics)
        self.alive = count = len(launch.indices)
        self.warps = [Warp(n // 32, min(32, count - n), cluster.new_agent()) for n in range(0, count, 32)]
        self.threads = [Thread(self, n, index, launch.body) for n, index in enumerate(launch.indices)]
        self.votes: list[bool] = []  # at a barrier that counts them
        self._barriers: dict[Any, Barrier] = {}
        self._memory_barriers: dict[int, MemoryBarrier] = {}

    def barrier(self, name: Any, threads: int) -> Barrier:
        if name not in self._barriers:
            self._barriers[name] = Barrier(threads, self.cluster.agents)
        return self._barriers[name]

    def make_memory_barrier(self, address: int, arrivals: int, access: Any) -> None:
        if len(self._memory_barriers) == _MEMORY_BARRIERS:
            raise SimulationError(f"the simulator has room for {_MEMORY_BARRIERS} mbarriers in a block")
        self._memory_barriers[address] = MemoryBarrier(
            arrivals, self.cluster.new_agent(), self.cluster.agents, access
        )

    def memory_barrier(self, thread: Thread, address: int) -> MemoryBarrier:
        if not self.alive:
            raise SimulationError(f"access to block {self.rank} of the cluster, which has finished")
        found = self._memory_barriers.get(address)
        if found is None or thread.clock[found.made.agent] < found.made.time:
            raise SimulationError(
                f"the mbarrier at byte {address} is used with no barrier after its initialisation"
            )
        return found


class Cluster:
    """Blocks that run at the same time; usually one."""

    def __init__(self, indices: list[Dim3], launch: Launch) -> None:
        threads = len(launch.indices)
        self.agents = len(indices) * (threads + ceil_div(threads, 32) + _MEMORY_BARRIERS)
        self.new_agent = iter(range(self.agents)).__next__
        self.scheduler = greenlet.getcurrent()
        self.blocks = [Block(self, rank, index, launch) for rank, index in enumerate(indices)]
        self.barrier = Barrier(len(indices) * threads, self.agents)
        self.ready = deque(thread for block in self.blocks for thread in block.threads)

    def run(self) -> None:
        threads = list(self.ready)
        try:
            while self.ready:
                _step(self.ready.popleft())
            for block in self.blocks:
                if block.alive:
                    where = f"deadlock in block {tuple(map(int, block.index))}"
                    raise SimulationError(
                        f"{where}: not all that a barrier waits for reach it; {_whereabouts(block)}"
                    )
                block.shared.refuse_unwritten_reads()
                block.shared.count_conflicts()
        finally:
            for thread in threads:
                thread.throw()  # a paused greenlet is never collected


def _step(thread: Thread) -> None:
    try:
        thread.switch()
    except UnwrittenRead as error:
        raise SimulationError(*error.args) from None
    except (SimulationError, IndexError) as error:
        who = f"thread {thread.number} of block {tuple(map(int, thread.block.index))}"
        raise SimulationError(f"{error} ({who}, at {site_of_error(error)})") from error


def _whereabouts(block: Block) -> str:
    places: dict[str, list[int]] = {}
    for thread in block.threads:
        place = "have returned" if thread.dead else f"wait at {site_of(thread.gr_frame)}"
        places.setdefault(place, []).append(thread.number)
    return "; ".join(f"threads {_runs(who)} {place}" for place, who in places.items())


def _runs(numbers: list[int]) -> str:
    firsts, lasts = ([n for n in numbers if n + step not in numbers] for step in (-1, 1))
    runs = [
        f"{first}-{last}" if first < last else str(first) for first, last in zip(firsts, lasts, strict=True)
    ]
    return ", ".join(runs[:8]) + ", ..." * (len(runs) > 8)
