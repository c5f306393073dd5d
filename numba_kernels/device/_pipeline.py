"""The main loop of a tensor-core product: a ring of shared tiles, filled ahead by `cp.async`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import ptx
from .._compiler import device_function, static, static_range, struct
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
    simple: bool = False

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

    def fetch(self, stage: Any, operands: Any, step: Any) -> None:
        tiling = self.tiling
        if step < operands.steps:
            a, b = operands.at(step)
            self.a.stage(stage).fetch(a if tiling.a_k_major else a.transposed(), tiling.threads)
            self.b.stage(stage).fetch(b.transposed() if tiling.b_k_major else b, tiling.threads)
        commit_fetches()  # an empty group too, so that the waits count the same near the end

    def load(self, a: RegisterArray, b: RegisterArray, stage: Any, k: Any) -> None:
        row, col = self.tiling.warp_origin(ptx.thread_id())
        load_a(a, self.a.stage(stage), row, k, self.tiling.a_k_major)
        load_b(b, self.b.stage(stage), col, k, self.tiling.b_k_major)


@device_function
def accumulate_product(acc: RegisterArray, tiling: Tiling, operands: Any) -> None:
    """acc += the sum over `operands.steps` steps of a @ b, where `operands.at(step)` gives both matrices.

    Two things run ahead of the tensor cores: copies into shared memory by `stages - 1` steps, and loads
    into registers by one instruction's depth. One barrier a step says both that the next stage has
    arrived and that everyone has finished with the last, which the next copy will overwrite.
    """
    stages, mma_depth = tiling.stages, 32 // tiling.dtype.itemsize
    ring = _Ring(
        tiling, shared_tile(tiling.a_tile, 0), shared_tile(tiling.b_tile, stages * tiling.a_tile.nbytes)
    )
    a = ptx.register_array((2, acc.shape[0], mma_depth // 2), tiling.dtype)  # in use, and next
    b = ptx.register_array((2, acc.shape[1], mma_depth // 4), tiling.dtype)

    for stage in static_range(stages - 1):
        ring.fetch(stage, operands, stage)
    if tiling.simple:
        reading, writing = 0, stages - 1
        for step in range(operands.steps):
            wait_fetches(stages - 2)
            ptx.barrier()
            ring.fetch(writing, operands, step + stages - 1)
            for k in static_range(0, tiling.depth, mma_depth):
                ring.load(a[0], b[0], reading, k)
                mma_tiles(acc, a[0], b[0])
            reading, writing = (reading + 1 if reading + 1 < stages else 0), reading
        return
    wait_fetches(stages - 2)
    ptx.barrier()
    if operands.steps > 0:
        ring.load(a[1], b[1], 0, 0)

    reading, writing = 0, stages - 1
    for step in range(operands.steps):
        for k in static_range(0, tiling.depth, mma_depth):
            a[0].assign(a[1])
            b[0].assign(b[1])
            if k + mma_depth < tiling.depth:
                ring.load(a[1], b[1], reading, k + mma_depth)
            if k == 0:
                ring.fetch(writing, operands, step + stages - 1)
            if k + mma_depth == tiling.depth:
                wait_fetches(stages - 2)
                ptx.barrier()
                reading, writing = (reading + 1 if reading + 1 < stages else 0), reading
                if step + 1 < operands.steps:
                    ring.load(a[1], b[1], reading, 0)
            mma_tiles(acc, a[0], b[0])
