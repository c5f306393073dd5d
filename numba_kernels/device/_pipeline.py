"""The main loop of a tensor-core product: a ring of shared tiles, filled ahead by `cp.async`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import ptx
from .._compiler import device_function, rolled_range, static, static_range, struct
from ..layout import Swizzled
from ..ptx import RegisterArray
from ._fragments import load_a, load_b, mma_tiles
from ._tiles import SharedTile, commit_fetches, shared_tile, wait_fetches


@static
@dataclass(frozen=True)
class Tiling:
    """A block forms a `rows` x `cols` tile, `depth` of k a step, with a grid of warps."""

    dtype: np.dtype  # float32 means tf32
    rows: int
    cols: int
    depth: int
    warp_rows: int
    warp_cols: int
    stages: int
    a_k_major: bool = True  # whether k runs along the operand's contiguous axis
    b_k_major: bool = False
    simple: int = 0

    @property
    def threads(self) -> int:
        return 32 * self.warp_rows * self.warp_cols

    @property
    def a_tile(self) -> Swizzled:
        return Swizzled(*((self.rows, self.depth) if self.a_k_major else (self.depth, self.rows)), self.dtype)

    @property
    def b_tile(self) -> Swizzled:
        return Swizzled(*((self.cols, self.depth) if self.b_k_major else (self.depth, self.cols)), self.dtype)

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.a_tile.nbytes + self.b_tile.nbytes)

    @property
    def accumulators(self) -> tuple[int, int, int]:
        """The shape of a thread's accumulators: its warp's 16 x 8 tiles, down and across."""
        return self.rows // self.warp_rows // 16, self.cols // self.warp_cols // 8, 4

    def warp_origin(self, thread: Any) -> tuple[Any, Any]:
        warp = thread // 32
        row, col = warp % self.warp_rows, warp // self.warp_rows
        return row * (self.rows // self.warp_rows), col * (self.cols // self.warp_cols)


@struct
class _Ring:
    tiling: Tiling
    a: SharedTile
    b: SharedTile

    def fetch(self, stage: Any, operands: Any, step: Any, whole: bool) -> None:
        tiling = self.tiling
        if whole or step < operands.steps:
            a, b = operands.at(step)
            self.a.stage(stage).fetch(a if tiling.a_k_major else a.transposed(), tiling.threads, whole)
            self.b.stage(stage).fetch(b.transposed() if tiling.b_k_major else b, tiling.threads, whole)
        commit_fetches()  # an empty group too, so that the waits count the same near the end

    def step(self, acc: RegisterArray, stage: Any, operands: Any, ahead: Any, whole: bool) -> Any:
        """Multiply one stage's tiles, and refill the stage before it for step `ahead`. Gives the next stage."""
        tiling = self.tiling
        mma_depth = 32 // tiling.dtype.itemsize
        a = ptx.register_array((acc.shape[0], mma_depth // 2), tiling.dtype)
        b = ptx.register_array((acc.shape[1], mma_depth // 4), tiling.dtype)
        row, col = tiling.warp_origin(ptx.thread_id())
        wait_fetches(tiling.stages - 2)
        ptx.barrier()
        for k in static_range(0, tiling.depth, mma_depth):
            load_a(a, self.a.stage(stage), row, k, tiling.a_k_major)
            load_b(b, self.b.stage(stage), col, k, tiling.b_k_major)
            if k == tiling.simple:
                self.fetch(stage - 1 if stage else tiling.stages - 1, operands, ahead, whole)
            mma_tiles(acc, a, b)
        return stage + 1 if stage + 1 < tiling.stages else 0


@device_function
def accumulate_product(acc: RegisterArray, tiling: Tiling, operands: Any) -> None:
    """acc += the sum over `operands.steps` steps of a @ b, where `operands.at(step)` gives both matrices.

    Copies into shared memory run `stages - 1` steps ahead. One barrier a step says both that this stage
    has arrived and that everyone has finished with the last, which the next copy will overwrite.
    The first `operands.whole_steps` meet no edge. They get a loop with no branch in it, in which the
    assembler can hide the copies' address arithmetic between the products.
    """
    lead, stage = tiling.stages - 1, 0
    ring = _Ring(tiling, shared_tile(tiling.a_tile, 0), shared_tile(tiling.b_tile, tiling.stages * tiling.a_tile.nbytes))
    for step in rolled_range(lead):
        ring.fetch(step, operands, step, False)
    for ahead in rolled_range(lead, operands.whole_steps):
        stage = ring.step(acc, stage, operands, ahead, True)
    for ahead in rolled_range(max(lead, operands.whole_steps), operands.steps + lead):
        stage = ring.step(acc, stage, operands, ahead, False)
