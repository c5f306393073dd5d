"""The dense product by `mma.sync` or by multiply-adds, behind a `cp.async` pipeline."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels.device import (
    FmaTiling,
    Matrix,
    MmaTiling,
    Output,
    Schedule,
    SharedTile,
    ceil_div,
    device_function,
    multistage_mainloop,
    register_array,
    struct,
)


@cuda.jit
def gemm_mma(tiling: MmaTiling, a: Matrix, b: Matrix, out: Output, schedule: Schedule) -> None:
    """`_form_tile` on tensor cores: for float64 on Hopper, and elsewhere for every type that has them."""
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    _form_tile(tiling, shared, a, b, out, schedule)


@cuda.jit
def gemm_fma(tiling: FmaTiling, a: Matrix, b: Matrix, out: Output, schedule: Schedule) -> None:
    """`_form_tile` by multiply-adds: for float32, complex types, and float64 with no fast tensor cores."""
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    _form_tile(tiling, shared, a, b, out, schedule)


@struct
class _AlongK:
    """The pipeline's operands: consecutive slices of k."""

    tiling: Any
    a: Matrix
    b: Matrix
    steps: Any
    whole_steps: Any

    def fetch(self, a_tile: SharedTile, b_tile: SharedTile, step: Any, whole: bool) -> None:
        k = step * self.tiling.depth
        a_tile.fetch(self.a.window(0, k), self.tiling.threads, whole)
        b_tile.fetch(self.b.window(k, 0), self.tiling.threads, whole)


@device_function
def _form_tile(tiling: Any, shared: Any, a: Matrix, b: Matrix, out: Output, schedule: Schedule) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias), one `tiling.rows` x `tiling.cols` tile to a block.

    Every warp both copies and multiplies, and keeps its patch of the tile in registers throughout.
    `multistage_mainloop` has the loop and its one barrier.
    """
    a, b, out = schedule.work(cuda.blockIdx.x).operands(a, b, out)
    steps = ceil_div(a.cols, tiling.depth)
    is_whole = a.rows >= tiling.rows and b.cols >= tiling.cols
    whole_steps = a.cols // tiling.depth if is_whole else 0
    acc = register_array(tiling.accumulators, tiling.sum_type)
    multistage_mainloop(acc, tiling, shared, _AlongK(tiling, a, b, steps, whole_steps))
    tiling.store(out, acc)
