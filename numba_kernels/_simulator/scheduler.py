"""Which thread runs when. A block starts when the earlier ones have finished, or can only wait for it."""

import contextvars
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet

from ..ptx import SimulationError
from .clocks import Gathering, Releases, join
from .counts import Statistics
from .global_memory import Log
from .shared_memory import UnwrittenRead
from .sites import Site, site_of, site_of_error
from .threads import Block, Cluster, Dim3, Thread

Sizes = tuple[int, int, int]
# Polls that change nothing, for each thread that has started: before another block is, and before giving up.
_PATIENCE, _HOPELESS = 4, 50
_LEAST_HOPELESS = 100_000


class _Worker(greenlet):
    """Runs one thread after another, since a greenlet costs more to start than a short thread takes."""

    def __init__(self, launch: "Launch") -> None:
        super().__init__()
        self.gr_context = contextvars.copy_context()  # carries NumPy's error state
        self.launch, self.simulated = launch, launch.simulated
        self.thread: Any = None

    def run(self) -> None:
        launch = self.launch
        ready, body = launch.ready, launch.body
        try:
            while True:
                self.thread.worker = self
                body()
                self.thread.finish()
                launch.polls = 0
                if ready and ready[0].worker is None:
                    self.thread = ready.popleft()
                else:
                    launch.idle.append(self)
                    launch.switch()
        except UnwrittenRead as error:
            raise SimulationError(*error.args) from None
        except (SimulationError, IndexError) as error:
            raise SimulationError(f"{error} ({self.thread}, at {site_of_error(error)})") from error


class Launch:
    def __init__(
        self,
        body: Callable[[], None],
        simulated: Callable[[Any], Any],  # gives the copy of a device function that sees our `cuda`
        grid: Sizes,
        block: Sizes,
        shared_bytes: int,
        arch: int,
        cluster_size: int,
        statistics: Statistics | None,
    ) -> None:
        self.body, self.simulated, self.statistics = body, simulated, statistics
        self.grid, self.size = Dim3(*map(np.int32, grid)), Dim3(*map(np.int32, block))
        self.shared_bytes, self.arch, self.cluster_size = shared_bytes, arch, cluster_size
        self.indices = [Dim3(*map(np.int32, index[::-1])) for index in np.ndindex(block[::-1])]
        self.positions = [index[::-1] for index in np.ndindex(block[::-1])]  # the same, in Python's integers
        self.log, self.releases = Log(), Releases()
        # Where an index was negative, with an example for each choice of axes; and where none was.
        self.wrapped: dict[Site, dict[int, str]] = {}
        self.unwrapped: set[Site] = set()
        self.ready: deque[Thread] = deque()
        self.idle: list[_Worker] = []
        self.polls = self._vain_polls = 0  # since anything last changed
        self.most_resident_blocks = math.inf
        self._grid = grid
        self._unstarted = iter(range(math.prod(grid) // cluster_size))
        self._running: list[Cluster] = []
        self._workers: list[_Worker] = []
        self._at_grid_barrier: list[Thread] = []
        self._converging: dict[Any, dict[Site, list[Thread]]] = {}  # by warp
        self._home = getcurrent()

    def position_of(self, block: int) -> Sizes:
        across, down, _ = self._grid
        return block % across, block // across % down, block // (across * down)

    def describe(self, block: int, thread: int) -> str:
        return f"thread {thread} of block {self.position_of(block)}"

    def run(self) -> None:
        try:
            while self.ready or self._release_converging() or self.start_cluster() or self._release_grid():
                thread = self.ready.popleft()
                if (worker := thread.worker) is None:
                    if not self.idle:
                        self._workers.append(_Worker(self))
                        self.idle.append(self._workers[-1])
                    worker = self.idle.pop()
                    worker.thread = thread
                worker.switch()
            for block in (block for cluster in self._running for block in cluster.blocks if block.alive):
                where = f"deadlock in block {self.position_of(block.number)}"
                raise SimulationError(
                    f"{where}: not all that a barrier waits for reach it; {_whereabouts(block)}"
                )
        except UnwrittenRead as error:
            raise SimulationError(*error.args) from None
        finally:
            for worker in self._workers:
                worker.throw()  # a paused greenlet is never collected

    def switch(self) -> None:
        """From a worker to the next ready thread. Only `run` starts one, or the stacks would pile up."""
        ready = self.ready
        (ready.popleft().worker if ready and ready[0].worker is not None else self._home).switch()

    def start_cluster(self) -> bool:
        """Whether there was one to start."""
        for cluster in [each for each in self._running if not any(block.alive for block in each.blocks)]:
            self._running.remove(cluster)
            for block in cluster.blocks:
                block.settle()
                if self.statistics:
                    static_bytes = max(self.statistics.static_shared_bytes, block.shared.static_bytes)
                    self.statistics.static_shared_bytes = static_bytes
                block.close()
        # Only the grid's barrier, or a poll, can be waiting for a later block.
        is_stuck = self._running and not self.ready and not self._at_grid_barrier
        if is_stuck or (number := next(self._unstarted, None)) is None:
            return False
        self._running.append(cluster := Cluster(number, self))
        for block in cluster.blocks:
            self.ready += block.threads
        return True

    def poll(self, thread: Thread) -> None:
        """An atomic has changed nothing, and its thread may well try again."""
        has_only_polled = self._accesses(thread) - thread.accesses_before <= 1
        self._vain_polls = self._vain_polls + 1 if self.polls and has_only_polled else 0
        self.polls += 1
        threads = len(self._running) * self.cluster_size * len(self.indices)
        thread.resume()
        if self.polls % (_PATIENCE * threads) == 0 and (self._release_converging() or self.start_cluster()):
            self.polls = 0
        if self._vain_polls > _LEAST_HOPELESS + _HOPELESS * threads:
            raise SimulationError("deadlock: the threads that are left only poll, and nothing changes")
        self.switch()
        thread.accesses_before = self._accesses(thread)

    def _accesses(self, thread: Thread) -> int:
        return len(self.log.items) // 8 + thread.block.shared.accesses

    def grid_barrier(self, thread: Thread) -> None:
        if (blocks := math.prod(self._grid)) > self.most_resident_blocks:
            raise SimulationError(
                f"the grid has {blocks} blocks, and a grid-wide sync needs all to run at once; "
                f"a typical sm_{self.arch} holds {self.most_resident_blocks} of this size"
            )
        thread.issue("grid.sync")
        self._at_grid_barrier.append(thread)
        self.switch()

    def _release_grid(self) -> bool:
        """Threads that have returned are not waited for, but each block's first speaks for it."""
        waiting, blocks = self._at_grid_barrier, [block for each in self._running for block in each.blocks]
        has_all = len(waiting) == sum(block.alive for block in blocks)
        if not has_all or sum(thread.number == 0 for thread in waiting) < math.prod(self._grid):
            return False
        joint = None
        for block in blocks:
            block.settle()
            gathering = Gathering()
            for thread in block.threads:
                gathering.add(thread)
            joint = join(joint, gathering.close())
        assert joint is not None
        for thread in waiting:
            thread.clock = joint.seen_from(thread.clock)
            thread.resume()
        self._at_grid_barrier = []
        return True

    def converge(self, thread: Thread, site: Site) -> int:
        """The lanes that come to this site once the others have gone as far as they can."""
        self._converging.setdefault(thread.warp, {}).setdefault(site, []).append(thread)
        self.switch()
        return int(thread.answer)

    def _release_converging(self) -> bool:
        """In each warp, the lanes at the earliest line, who may yet catch up with the others."""
        had_any = bool(self._converging)
        for warp, by_site in list(self._converging.items()):
            threads = by_site.pop(min(by_site, key=lambda site: site.place))
            for thread in threads:
                thread.answer = sum(1 << each.lane for each in threads)
                thread.resume()
            if not by_site:
                del self._converging[warp]
        return had_any


def _whereabouts(block: Block) -> str:
    places: dict[str, list[int]] = {}
    for thread in block.threads:
        place = "have returned" if thread.has_returned else f"wait at {site_of(thread.worker.gr_frame)}"
        places.setdefault(place, []).append(thread.number)
    return "; ".join(f"threads {_runs(who)} {place}" for place, who in places.items())


def _runs(numbers: list[int]) -> str:
    firsts, lasts = ([n for n in numbers if n + step not in numbers] for step in (-1, 1))
    runs = [
        f"{first}-{last}" if first < last else str(first) for first, last in zip(firsts, lasts, strict=True)
    ]
    return ", ".join(runs[:8]) + ", ..." * (len(runs) > 8)
