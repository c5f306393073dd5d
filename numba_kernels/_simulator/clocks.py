"""What a thread may rely on: for each agent, the latest of its actions that is ordered before the thread's.

Agents are threads, and whatever completes asynchronous work. Each cluster of blocks numbers its own.
"""

from typing import Any

import numpy as np


class Clock:
    """A vector clock. It never changes, so all the threads that leave a barrier share one."""

    __slots__ = ("_joins", "cluster", "fenced", "others", "times")

    def __init__(
        self, cluster: int, times: np.ndarray, others: dict[int, np.ndarray], fenced: "Clock | None" = None
    ) -> None:
        self.cluster, self.times = cluster, times
        self.others = others  # the times of other clusters
        self.fenced = fenced  # the part that a fence has made visible to the whole GPU
        self._joins: dict[Clock, Clock] = {}

    def has_seen(self, cluster: int, agent: int, time: int) -> bool:
        times = self.times if cluster == self.cluster else self.others.get(cluster)
        return times is not None and times[agent] >= time

    def with_time(self, agent: int, time: int) -> "Clock":
        times = self.times.copy()
        times[agent] = time
        return Clock(self.cluster, times, self.others, self.fenced)

    def joined(self, other: "Clock | None") -> "Clock":
        """All that either has seen, for this one's cluster."""
        if other is None or other is self:
            return self
        if other.cluster == self.cluster:
            theirs, beyond = other.times, other.others
        else:
            beyond = {**other.others, other.cluster: other.times}
            theirs = beyond.pop(self.cluster, self.times)
        times, others = np.maximum(self.times, theirs), _union(self.others, beyond)
        return Clock(self.cluster, times, others, join(self.fenced, other.fenced))

    def seen_from(self, mine: "Clock") -> "Clock":
        """`mine.joined(self)`, computed once for all the threads that share `mine`."""
        if (found := self._joins.get(mine)) is None:
            found = self._joins[mine] = mine.joined(self)
            self._joins[found] = found
        return found


def join(first: Clock | None, second: Clock | None) -> Clock | None:
    return second if first is None else first.joined(second)


def _union(first: dict[int, np.ndarray], second: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    if first is second or not first or not second:
        return first or second
    both = {**first, **second}
    for cluster, times in first.items():
        if both[cluster] is not times:
            theirs = both[cluster]
            both[cluster] = times if (times >= theirs).all() else np.maximum(times, theirs)
    return both


class Gathering:
    """All that the threads that come to a barrier have done and seen."""

    def __init__(self) -> None:
        self._clocks: dict[Clock, None] = {}
        self._agents: list[int] = []
        self._times: list[int] = []

    def add(self, thread: Any) -> None:
        self._clocks[thread.clock] = None
        self.add_time(thread.agent, thread.time)
        thread.time += 1

    def add_time(self, agent: int, time: int) -> None:
        self._agents.append(agent)
        self._times.append(time)

    def close(self, before: Clock | None = None) -> Clock:
        """The joint clock. The gathering is then empty again."""
        for clock in self._clocks:
            before = join(before, clock)
        assert before is not None
        times = before.times.copy()
        times[self._agents] = self._times
        self._clocks, self._agents, self._times = {}, [], []
        return Clock(before.cluster, times, before.others, before.fenced)


class Releases:
    """The order that atomics make: one that follows a fence passes on what came before that fence.

    Whoever next meets that element with an atomic may rely on it.
    """

    def __init__(self) -> None:
        self._clocks: dict[Any, Clock | None] = {}

    def acquire(self, thread: Any, place: Any) -> None:
        if self._clocks:
            for key in (place, (place, thread.block.number)):
                if released := self._clocks.get(key):
                    thread.clock = released.seen_from(thread.clock)

    def release(self, thread: Any, place: Any) -> None:
        if thread.clock.fenced:
            self._clocks[place] = thread.clock.fenced.joined(self._clocks.get(place))
        if thread.fenced_in_block:
            key = place, thread.block.number
            self._clocks[key] = thread.fenced_in_block.joined(self._clocks.get(key))
