"""A block's threads and the places where they wait for each other."""

import contextvars
import os
import sys
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from greenlet import greenlet

from .. import ptx
from ..ptx import SimulationError

FULL_MASK = 0xFFFFFFFF
_MACHINERY = (os.path.dirname(__file__), os.path.dirname(ptx.__file__))


class Dim3(NamedTuple):
    x: Any
    y: Any
    z: Any


class Site(NamedTuple):
    """A place in a kernel's source."""

    file: str
    line: int
    instruction: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


def site_of(frame: FrameType | None) -> Site:
    while frame is not None and frame.f_code.co_filename.startswith(_MACHINERY):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti) if frame else Site("?", 0, 0)


@dataclass
class Statistics:
    instructions: Counter[str] = field(default_factory=Counter)
    bank_conflicts: int = 0


class Warp:
    def __init__(self, lanes: int) -> None:
        self.alive = (1 << lanes) - 1
        self.epoch = 0  # how many times its lanes have synchronised
        self.meetings: dict[Any, dict[int, Any]] = {}  # (meaning, mask, ...) -> arguments by lane
        self.threads: list[Thread] = []


class Thread(greenlet):
    """What an instruction's meaning gets from `ptx.current_thread()`."""

    def __init__(self, block: "Block", number: int, index: Dim3, body: Callable[[], None]) -> None:
        super().__init__(body)
        self.gr_context = contextvars.copy_context()  # carries NumPy's error state
        self.block, self.number, self.index = block, number, index
        self.lane, self.warp = number % 32, block.warps[number // 32]
        self.warp.threads.append(self)
        self.copy_groups: list[list[Callable[[], None]]] = [[]]
        self.answer: Any = None

    def issue(self, mnemonic: str, since: int = 0, count: int = 1) -> None:
        """Count an instruction, and refuse it if the architecture lacks it."""
        if self.block.arch < since:
            raise SimulationError(
                f"this form of {mnemonic} needs sm_{since}; the arch is sm_{self.block.arch}"
            )
        self.block.statistics.instructions[mnemonic] += count

    def pause(self) -> None:
        """Let the others run until someone puts this thread back among the ready ones."""
        self.block.scheduler.switch()

    def give_way(self) -> None:
        """Let the others run once, so that a thread that polls cannot starve the one it waits for."""
        self.block.ready.append(self)
        self.pause()

    def barrier(self) -> None:
        block = self.block
        block.at_barrier.append((self, site_of(sys._getframe())))
        if len(block.at_barrier) == len(block.threads) and len({site for _, site in block.at_barrier}) == 1:
            self.issue("bar.sync")
            block.shared.synchronise()
            block.ready.extend(thread for thread, _ in block.at_barrier)
            block.at_barrier.clear()
        self.pause()

    def warp_barrier(self, mask: int = FULL_MASK) -> None:
        self.together("bar.warp.sync", _begin_epoch, self.warp, mask)

    def together(
        self,
        mnemonic: str,
        meaning: Callable[[dict[int, Any]], Any],
        arguments: Any,
        mask: int = FULL_MASK,
        whole_warp: bool = False,
        since: int = 0,
    ) -> Any:
        """A warp-wide instruction. The last lane to arrive runs `meaning` once, on everyone's arguments.

        Lanes that have returned are not waited for, unless the instruction needs the `whole_warp`.
        """
        key = (mnemonic, meaning, mask, whole_warp, since)
        self.warp.meetings.setdefault(key, {})[self.lane] = arguments
        self.hold_meeting(key)
        self.pause()
        return self.answer

    def hold_meeting(self, key: Any) -> None:
        mnemonic, meaning, mask, whole_warp, since = key
        warp = self.warp
        if len(warp.meetings[key]) == (mask if whole_warp else mask & warp.alive).bit_count():
            lanes = warp.meetings.pop(key)
            self.issue(mnemonic, since)
            answers = meaning(lanes) or {}
            for lane in sorted(lanes, reverse=True):
                warp.threads[lane].answer = answers.get(lane)
                # To the front: a warp runs as far ahead as it can, which is what brings races out.
                self.block.ready.appendleft(warp.threads[lane])


def _begin_epoch(lanes: dict[int, Warp]) -> None:
    next(iter(lanes.values())).epoch += 1


class Block:
    def __init__(
        self, index: Dim3, size: Dim3, grid: Dim3, arch: int, statistics: Statistics, shared: Any
    ) -> None:
        self.index, self.size, self.grid = index, size, grid
        self.arch, self.statistics, self.shared = arch, statistics, shared
        count = int(size.x * size.y * size.z)
        self.warps = [Warp(min(32, count - first)) for first in range(0, count, 32)]
        self.threads: list[Thread] = []
        self.ready: deque[Thread] = deque()
        self.at_barrier: list[tuple[Thread, Site]] = []
        self.scheduler = greenlet.getcurrent()

    def run(self, body: Callable[[], None], indices: list[Dim3]) -> None:
        def thread_body() -> None:
            body()
            thread = ptx.current_thread()
            thread.warp.alive &= ~(1 << thread.lane)
            for key in list(thread.warp.meetings):
                thread.hold_meeting(key)

        self.threads = [Thread(self, number, index, thread_body) for number, index in enumerate(indices)]
        self.ready.extend(self.threads)
        try:
            while self.ready:
                self._step(self.ready.popleft())
            if not all(thread.dead for thread in self.threads):
                raise SimulationError(
                    f"deadlock in block {tuple(map(int, self.index))}: {self._whereabouts()}"
                )
            self.shared.synchronise()
        finally:
            for thread in self.threads:
                thread.throw()  # a paused greenlet is never collected

    def _step(self, thread: Thread) -> None:
        try:
            thread.switch()
        except (SimulationError, IndexError) as error:
            last = error.__traceback__
            site = site_of(None)
            while last is not None:
                if not last.tb_frame.f_code.co_filename.startswith(_MACHINERY):
                    site = Site(last.tb_frame.f_code.co_filename, last.tb_lineno, 0)
                last = last.tb_next
            who = f"thread {thread.number} of block {tuple(map(int, self.index))}"
            raise SimulationError(f"{error} ({who}, at {site})") from error

    def _whereabouts(self) -> str:
        places: dict[str, list[int]] = {}
        for thread in self.threads:
            place = "returned" if thread.dead else f"wait at {site_of(thread.gr_frame)}"
            places.setdefault(place, []).append(thread.number)
        return "; ".join(f"{len(who)} threads (first {who[0]}) {place}" for place, who in places.items())
