"""Threads, warps and blocks, and the places where they wait for each other."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._compiler import ceil_div
from ..ptx import SimulationError
from .barriers import Barrier, MemoryBarrier
from .clocks import Clock, Gathering
from .counts import Tally
from .shared_memory import SharedMemory
from .sites import site_of

FULL_MASK = 0xFFFFFFFF
_MEMORY_BARRIERS = 96  # the most that a block can have


class Dim3(NamedTuple):
    x: Any
    y: Any
    z: Any


class Warp:
    def __init__(self, number: int, lanes: int, agent: int) -> None:
        self.number, self.alive = number, (1 << lanes) - 1
        self.agent, self.time = agent, 0  # of its asynchronous products
        self.meetings: dict[Any, dict[int, Any]] = {}  # (meaning, mask, ...) -> arguments by lane
        self.threads: list[Thread] = []
        self.products: Any = None  # `ptx.warpgroups` keeps those under way here

    def finish_products(self) -> None:
        """Its lanes may rely on the products that were completed at its current time."""
        later: dict[Clock, Clock] = {}
        for thread in self.threads:
            if thread.clock not in later:
                later[thread.clock] = thread.clock.with_time(self.agent, self.time)
            thread.clock = later[thread.clock]


class Thread:
    """What an instruction's meaning gets from `current_thread()`."""

    # Most threads never change these, and making a thread is much of a short kernel's time.
    time = 1
    fences = 0  # how often it has made its writes visible to asynchronous readers
    seen_at_proxy_fence: Clock | None = None
    fenced_in_block: Clock | None = None
    answer: Any = None
    worker: Any = None  # the greenlet that runs it
    has_returned = False
    accesses_before = -1  # how many the launch had made when it last came back from a poll
    _copy_groups: Any = None
    _store_groups: Any = None

    def __init__(self, block: "Block", number: int, index: Dim3) -> None:
        launch = self.launch = block.launch
        self.block, self.number, self.index = block, number, index
        self.lane, self.warp = number & 31, block.warps[number >> 5]
        self.agent, self.serial = block.first_agent + number, block.first_serial + number
        self.clock, self.log, self.tally = block.cluster.first_clock, launch.log, block.tally

    def __str__(self) -> str:
        return str(self.launch.describe(self.block.number, self.number))

    @property
    def copy_groups(self) -> list[list[Callable[[int, int], None]]]:
        self._copy_groups = self._copy_groups or [[]]
        return self._copy_groups

    @property
    def store_groups(self) -> list[list[Callable[[], None]]]:
        self._store_groups = self._store_groups or [[]]
        return self._store_groups

    def finish(self) -> None:
        if self._store_groups and any(self._store_groups):
            raise SimulationError("the thread returned while a tensor store was still reading shared memory")
        self.has_returned = True
        self.block.alive -= 1
        self.warp.alive &= ~(1 << self.lane)
        if self.warp.meetings:
            for key in list(self.warp.meetings):
                self.hold_meeting(key)

    def require(self, mnemonic: str, since: int, only: bool) -> None:
        arch = self.block.arch
        if arch < since or (only and arch != since):
            raise SimulationError(f"this form of {mnemonic} needs sm_{since}; the arch is sm_{arch}")

    def issue(self, mnemonic: str, since: int = 0, only: bool = False) -> None:
        """Count an instruction, and refuse it if the architecture lacks it."""
        self.require(mnemonic, since, only)
        if self.tally:
            self.tally.access(self, mnemonic, None, site_of(sys._getframe(2)), None, 0)

    def has_seen(self, agent: int, time: int) -> bool:
        return bool((self.time if agent == self.agent else self.clock.times[agent]) >= time)

    def fence(self, in_block: bool = False) -> None:
        """Later atomics pass on what the thread has done and seen, to its block or to the whole GPU."""
        now, clock = self.clock.with_time(self.agent, self.time), self.clock
        now.fenced, self.time = None, self.time + 1
        if in_block:
            self.fenced_in_block = now
        else:
            self.clock = Clock(clock.cluster, clock.times, clock.others, now)

    def acquire(self, memory: Any, address: int) -> None:
        self.launch.releases.acquire(self, memory.place(address))

    def release(self, memory: Any, address: int) -> None:
        self.launch.releases.release(self, memory.place(address))

    def store_release(self, memory: Any, address: int) -> None:
        """A fence and a `release`, for this one store alone."""
        clock = self.clock
        self.fence()
        self.release(memory, address)
        self.clock = clock

    def pause(self) -> None:
        """Let the others run until someone puts this thread back among the ready ones."""
        self.launch.switch()

    def resume(self) -> None:
        self.launch.ready.append(self)

    def give_way(self) -> None:
        """Let the others run once, so that a thread that polls cannot starve the one it waits for."""
        self.resume()
        self.pause()

    def barrier(self) -> None:
        """All the block's threads must come to this very line."""
        block = self.block
        barrier = block.barrier(site_of(sys._getframe(1)), len(block.threads))
        if barrier.arrived == barrier.threads - 1:
            block.settle()
            if self.tally:
                self.tally.count("bar.sync", len(block.warps))
        barrier.wait(self)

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
        if not mask >> self.lane & 1:
            raise SimulationError(f"lane {self.lane} calls {mnemonic}, but is not in its mask, {mask:#010x}")
        key = (mnemonic, meaning, mask, whole_warp, since, only)
        self.warp.meetings.setdefault(key, {})[self.lane] = arguments
        self.hold_meeting(key)
        self.launch.switch()
        return self.answer

    def hold_meeting(self, key: Any) -> None:
        mnemonic, meaning, mask, whole_warp, since, only = key
        warp = self.warp
        if len(warp.meetings[key]) == (mask if whole_warp else mask & warp.alive).bit_count():
            lanes = warp.meetings.pop(key)
            self.require(mnemonic, since, only)
            if self.tally:
                self.tally.count(mnemonic)
            answers = meaning(lanes) or {}
            for lane in sorted(lanes, reverse=True):
                warp.threads[lane].answer = answers.get(lane)
                # To the front: a warp runs as far ahead as it can, which is what brings races out.
                self.launch.ready.appendleft(warp.threads[lane])


def _order_lanes(lanes: dict[int, Thread]) -> None:
    gathering = Gathering()
    for thread in lanes.values():
        gathering.add(thread)
    clock = gathering.close()
    for thread in lanes.values():
        thread.clock = clock


class Block:
    def __init__(self, cluster: "Cluster", rank: int, number: int, launch: Any) -> None:
        self.cluster, self.rank, self.number, self.launch = cluster, rank, number, launch
        self.size, self.grid, self.arch = launch.size, launch.grid, launch.arch
        self.index = Dim3(*map(np.int32, launch.position_of(number)))
        self.corner = [int(at) * int(size) for at, size in zip(self.index, self.size, strict=True)]
        self.tally = launch.statistics and Tally(launch.statistics)
        self.shared = SharedMemory(launch.shared_bytes, self.tally)
        self.alive = count = len(launch.indices)
        self.first_agent, self.first_serial = rank * count, number * count
        self.warps = [Warp(n // 32, min(32, count - n), cluster.new_agent()) for n in range(0, count, 32)]
        self.threads = [Thread(self, n, index) for n, index in enumerate(launch.indices)]
        for warp in self.warps:
            warp.threads = self.threads[32 * warp.number : 32 * warp.number + 32]
        self.votes: list[bool] = []  # at a barrier that counts them
        self._barriers: dict[Any, Barrier] = {}
        self._memory_barriers: dict[int, MemoryBarrier] = {}

    def settle(self) -> None:
        """Call when all its threads are at a barrier, or have returned."""
        self.shared.settle()
        if self.tally:
            self.tally.settle()

    def close(self) -> None:
        """Break the cycles, so that a large grid does not wait for the garbage collector."""
        for warp in self.warps:
            warp.threads = []
        self.shared.arrays.clear()
        del self.threads, self.shared, self.cluster

    def barrier(self, name: Any, threads: int) -> Barrier:
        if name not in self._barriers:
            self._barriers[name] = Barrier(threads)
        return self._barriers[name]

    def make_memory_barrier(self, address: int, arrivals: int, access: Any) -> None:
        if len(self._memory_barriers) == _MEMORY_BARRIERS:
            raise SimulationError(f"the simulator has room for {_MEMORY_BARRIERS} mbarriers in a block")
        self._memory_barriers[address] = MemoryBarrier(arrivals, self.cluster.new_agent(), access)

    def memory_barrier(self, thread: Thread, address: int) -> MemoryBarrier:
        if not self.alive:
            raise SimulationError(f"access to block {self.rank} of the cluster, which has finished")
        found = self._memory_barriers.get(address)
        if found is None or not thread.has_seen(found.made.agent, found.made.time):
            raise SimulationError(
                f"the mbarrier at byte {address} is used with no barrier after its initialisation"
            )
        return found


class Cluster:
    """Blocks that start together; usually one. Its threads are its first agents."""

    def __init__(self, number: int, launch: Any) -> None:
        count, threads = launch.cluster_size, len(launch.indices)
        agents = count * (threads + ceil_div(threads, 32) + _MEMORY_BARRIERS)
        self.new_agent = iter(range(count * threads, agents)).__next__
        self.first_clock = Clock(number, np.zeros(agents, np.int32), {})
        self.blocks = [Block(self, rank, number * count + rank, launch) for rank in range(count)]
        self.barrier = Barrier(count * threads)
