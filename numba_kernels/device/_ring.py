"""A ring of stages between one thread that fills them and the warps that use them (sm_90)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import _dtypes, ptx
from .._compiler import rolled_range, static, static_range, struct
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

    def at(self, step: Any) -> "PipelineState":
        stage, phase = np.int32(step % self.stages), np.int32(step // self.stages % 2)
        return PipelineState(self, shared_memory(_dtypes.int64, self.byte_offset), stage, phase, self.stages)

    def first(self, stages: Any) -> "PipelineState":
        """For a whole warp: step 0 of a pipeline that uses only so many stages, known at run time."""
        barriers = ptx.pinned(shared_memory(_dtypes.int64, self.byte_offset))
        return PipelineState(self, barriers, np.int32(0), np.int32(0), stages)

    def start(self) -> None:
        """Every thread calls this before the roles part. It holds a barrier."""
        if cuda.threadIdx.x == 0:
            for stage in static_range(self.stages):
                ptx.mbarrier_init(self.at(stage).full(), self.producers)
                ptx.mbarrier_init(
                    self.at(stage).empty(),
                    self.consumer_warps * self.cluster * (32 if self.every_lane else 1),
                )
            ptx.fence_proxy_async()
        if self.cluster > 1:
            ptx.mbarrier_init_cluster_sync()
        cuda.syncthreads()

    def acquire(self, step: Any, nbytes: Any) -> Any:
        """Short for `at(step).acquire(nbytes)`, and so on for the methods below."""
        return self.at(step).acquire(nbytes)

    def reserve(self, step: Any) -> None:
        self.at(step).reserve()

    def commit(self, step: Any) -> None:
        self.at(step).commit()

    def drain(self, steps: Any) -> None:
        self.at(steps).drain()

    def wait(self, step: Any) -> None:
        self.at(step).wait()

    def release(self, step: Any) -> None:
        self.at(step).release()


@struct
class PipelineState:
    """A step's place in a `Ring`. Where steps are short, carrying this along spares each a division."""

    ring: Ring
    barriers: Any
    stage: Any
    phase: Any
    stages: Any

    def next(self, steps: Any = 1) -> "PipelineState":
        """So many steps on, and at most once round."""
        stage, stages = np.int32(self.stage + steps), self.stages
        wraps = stage >= stages
        return PipelineState(
            self.ring, self.barriers, stage - stages if wraps else stage, self.phase ^ np.int32(wraps), stages
        )

    def full(self) -> Any:
        return self.barriers + self.stage

    def empty(self) -> Any:
        return self.full() + self.ring.stages

    def acquire(self, nbytes: Any) -> Any:
        """The producer waits for the stage to be empty. Gives the barrier for its `nbytes` of loads."""
        self.reserve()
        ptx.mbarrier_arrive_expect_tx(self.full(), nbytes)
        return self.full()

    def reserve(self) -> None:
        """A producer that fills the stage with stores of its own waits for it to be empty."""
        ptx.mbarrier_wait(self.empty(), self.phase ^ 1)

    def commit(self) -> None:
        """One thread of each such producer says that its part of the stage is full."""
        ptx.mbarrier_arrive(self.full())

    def drain(self) -> None:
        """The producer calls this after its last step: a block must outlive the signals of its cluster."""
        if self.ring.cluster > 1:
            for ahead in rolled_range(self.stages):
                self.next(ahead).reserve()

    def wait(self) -> None:
        """A consumer waits for the stage to be full."""
        ptx.mbarrier_wait(self.full(), self.phase)

    def release(self) -> None:
        """A consumer warp has finished with the stage."""
        ring, lane = self.ring, cuda.threadIdx.x % 32
        if ring.every_lane or (ring.cluster == 1 and lane == 0):
            ptx.mbarrier_arrive(self.empty())
        if ring.cluster > 1 and lane < ring.cluster:
            ptx.mbarrier_arrive_cluster(self.empty(), lane)

    def skip(self, steps: Any) -> "PipelineState":
        """A consumer warp lets so many stages go by unused."""
        state = self
        for _ in rolled_range(steps):
            state.wait()
            state.release()
            state = state.next()
        return state
