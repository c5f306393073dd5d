"""The two kinds of barrier: those that count threads, and the `mbarrier` in shared memory."""

from typing import Any

from ..ptx import SimulationError
from .clocks import Clock, Gathering


class Barrier:
    def __init__(self, threads: int) -> None:
        self.threads, self.arrived = threads, 0
        self.waiting: list[Any] = []
        self.gathering = Gathering()

    def arrive(self, thread: Any) -> None:
        self.gathering.add(thread)
        self.arrived += 1
        if self.arrived < self.threads:
            return
        clock = self.gathering.close()
        for waiter in self.waiting:
            waiter.clock = clock
            waiter.resume()
        self.arrived, self.waiting = 0, []

    def wait(self, thread: Any) -> None:
        self.waiting.append(thread)
        self.arrive(thread)
        thread.pause()


class MemoryBarrier:
    """A phase ends when it has had its arrivals, and all the bytes that were announced have come."""

    def __init__(self, arrivals: int, agent: int, made: Any) -> None:
        self.arrivals, self.agent, self.made = arrivals, agent, made
        self.phase, self.missing, self.missing_bytes = 0, arrivals, 0
        self.waiting: list[Any] = []
        self.gathering = Gathering()
        self.completed: Clock | None = None

    def arrive(self, thread: Any, nbytes: int = 0) -> None:
        if not self.missing:
            raise SimulationError(f"an mbarrier for {self.arrivals} arrivals gets more within one phase")
        self.gathering.add(thread)
        self.missing -= 1
        self.deliver(-nbytes)

    def deliver(self, nbytes: int) -> None:
        self.missing_bytes -= nbytes
        if not self.missing and not self.missing_bytes:
            self.phase, self.missing = self.phase + 1, self.arrivals
            self.gathering.add_time(self.agent, self.phase)
            self.completed = self.gathering.close(self.completed)
            for waiter in self.waiting:
                waiter.resume()
            self.waiting = []

    def wait(self, thread: Any, parity: int) -> None:
        while self.phase % 2 == parity:
            self.waiting.append(thread)
            thread.pause()
        if self.completed:
            thread.clock = self.completed.seen_from(thread.clock)
