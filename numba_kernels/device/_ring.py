"""A ring of stages between one thread that fills them and the warps that use them (sm_90)."""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from .. import _dtypes, ptx
from .._compiler import static, static_range
from ..ptx.memory import shared_memory


@static
@dataclass(frozen=True)
class Ring:
    """The mbarriers of a pipeline, in dynamic shared memory. `SharedPlan.ring` makes one.

    Both sides count their steps from 0, and step s uses stage `stage(s)`. Each stage has a "full" barrier,
    which TMA signals, and an "empty" one, which each consumer warp signals. Blocks of a cluster
    write into each other's stages, so there a stage is empty when the consumers of all the blocks say so.
    """

    stages: int
    consumer_warps: int
    cluster: int
    every_lane: bool  # signals for itself, as it must if it reads the stage with loads of its own
    byte_offset: int
    producers: int = 1  # the threads that call `acquire` or `commit` for each stage

    def stage(self, step: Any) -> Any:
        return step % self.stages

    def _full(self, step: Any) -> Any:
        return shared_memory(_dtypes.int64, self.byte_offset) + self.stage(step)

    def _empty(self, step: Any) -> Any:
        return self._full(step) + self.stages

    def start(self) -> None:
        """Every thread calls this before the roles part. It holds a barrier."""
        if cuda.threadIdx.x == 0:
            for stage in static_range(self.stages):
                ptx.mbarrier_init(self._full(stage), self.producers)
                ptx.mbarrier_init(
                    self._empty(stage), self.consumer_warps * self.cluster * (32 if self.every_lane else 1)
                )
            ptx.fence_proxy_async()
        if self.cluster > 1:
            ptx.mbarrier_init_cluster_sync()
        cuda.syncthreads()

    def acquire(self, step: Any, nbytes: Any) -> Any:
        """The producer waits for the stage to be empty. Gives the barrier for its `nbytes` of loads."""
        self.reserve(step)
        ptx.mbarrier_arrive_expect_tx(self._full(step), nbytes)
        return self._full(step)

    def reserve(self, step: Any) -> None:
        """A producer that fills the stage with stores of its own waits for it to be empty."""
        ptx.mbarrier_wait(self._empty(step), (step // self.stages + 1) % 2)

    def commit(self, step: Any) -> None:
        """One thread of each such producer says that its part of the stage is full."""
        ptx.mbarrier_arrive(self._full(step))

    def drain(self, steps: Any) -> None:
        """The producer calls this after its last step: a block must outlive the signals of its cluster."""
        if self.cluster > 1:
            for step in range(steps, steps + self.stages):
                self.reserve(step)

    def wait(self, step: Any) -> None:
        """A consumer waits for the stage to be full."""
        ptx.mbarrier_wait(self._full(step), step // self.stages % 2)

    def release(self, step: Any) -> None:
        """A consumer warp has finished with the stage."""
        lane = cuda.threadIdx.x % 32
        if self.every_lane or (self.cluster == 1 and lane == 0):
            ptx.mbarrier_arrive(self._empty(step))
        if self.cluster > 1 and lane < self.cluster:
            ptx.mbarrier_arrive_cluster(self._empty(step), lane)
