"""The two kinds of barrier: those that count threads, and the `mbarrier` in shared memory."""

from typing import Any

import numpy as np

from ..ptx import SimulationError


class Barrier:
    def __init__(self, threads: int, agents: int) -> None:
        self.threads, self.arrived = threads, 0
        self.waiting: list[Any] = []
        self.clock = np.zeros(agents, np.int32)

    def arrive(self, thread: Any) -> bool:
        """Whether this thread was the last to come."""
        thread.publish(self.clock)
        self.arrived += 1
        if self.arrived < self.threads:
            return False
        for waiter in self.waiting:
            waiter.observe(self.clock)
            waiter.resume()
        self.arrived, self.waiting = 0, []
        return True

    def wait(self, thread: Any) -> bool:
        self.waiting.append(thread)
        last = self.arrive(thread)
        thread.pause()
        return last


class MemoryBarrier:
    """A phase ends when it has had its arrivals, and all the bytes that were announced have come."""

    def __init__(self, arrivals: int, agent: int, agents: int, made: Any) -> None:
        self.arrivals, self.agent, self.made = arrivals, agent, made
        self.phase, self.missing, self.missing_bytes = 0, arrivals, 0
        self.waiting: list[Any] = []
        self.gathering, self.completed = np.zeros(agents, np.int32), np.zeros(agents, np.int32)

    def arrive(self, thread: Any, nbytes: int = 0) -> None:
        if not self.missing:
            raise SimulationError(f"an mbarrier for {self.arrivals} arrivals gets more within one phase")
        thread.publish(self.gathering)
        self.missing -= 1
        self.deliver(-nbytes)

    def deliver(self, nbytes: int) -> None:
        self.missing_bytes -= nbytes
        if not self.missing and not self.missing_bytes:
            self.phase, self.missing = self.phase + 1, self.arrivals
            self.completed = self.gathering.copy()
            self.completed[self.agent] = self.phase
            for waiter in self.waiting:
                waiter.resume()
            self.waiting = []

    def wait(self, thread: Any, parity: int) -> None:
        while self.phase % 2 == parity:
            self.waiting.append(thread)
            thread.pause()
        thread.observe(self.completed)
