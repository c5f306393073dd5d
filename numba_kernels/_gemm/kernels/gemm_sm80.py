"""The dense product by `mma.sync` or by multiply-adds, behind a `cp.async` pipeline."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._gemm.kernels.block_scales import BlockScales, add_scaled
from numba_kernels.device import (
    FmaTiling,
    Matrix,
    MmaTiling,
    Output,
    RegisterArray,
    SharedTile,
    ceil_div,
    device_function,
    launch_dependents,
    multistage_mainloop,
    register_array,
    rolled_range,
    static_range,
    struct,
    tile_over,
)

_TOGETHER = 4  # rows that a thread reads before it stores them


@cuda.jit
def gemm_mma(
    tiling: MmaTiling, a: Matrix, b: Matrix, out: Output, schedule: Any, scales: BlockScales
) -> None:
    """`_form_tile` on tensor cores: for float64 on Hopper, and elsewhere for every type that has them."""
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    _form_tile(tiling, shared, a, b, out, schedule, scales)


@cuda.jit
def gemm_fma(
    tiling: FmaTiling, a: Matrix, b: Matrix, out: Output, schedule: Any, scales: BlockScales
) -> None:
    """`_form_tile` by multiply-adds: for float32 and complex64, and wider types with no fast tensor cores."""
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    _form_tile(tiling, shared, a, b, out, schedule, scales)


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
        self.tiling.fetch(a_tile, self.a.window(0, k), whole)
        self.tiling.fetch(b_tile, self.b.window(k, 0), whole)


@struct
class _Scaling:
    """Moves each step's products, times their scales, into a second set of accumulators."""

    tiling: Any
    scales: BlockScales
    work: Any
    total: RegisterArray

    def conclude(self, acc: RegisterArray, step: Any) -> None:
        scales, k = register_array(2 * len(acc) + 1, np.float32), self.work.first_k + step * self.tiling.depth
        self.scales.read(scales, self.work, self.tiling.warp_origin()[0], k)
        add_scaled(self.total, acc, scales)
        acc.fill(0)


@device_function
def _form_tile(
    tiling: Any, shared: Any, a: Matrix, b: Matrix, out: Output, schedule: Any, scales: BlockScales
) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias), one `tiling.rows` x `tiling.cols` tile to a block.

    Every warp both copies and multiplies, and keeps its patch of the tile in registers throughout.
    `multistage_mainloop` has the loop and its one barrier. Two more enclose the sums' way into shared memory.
    """
    launch_dependents()
    if cuda.blockIdx.x >= schedule.total():  # the host knows only how many tiles groups can have at most
        return
    work = schedule.work(cuda.blockIdx.x)
    a, b, out = work.operands(a, b, out)
    steps = ceil_div(a.cols, tiling.depth)
    is_whole = a.rows >= tiling.rows and b.cols >= tiling.cols
    whole_steps = a.cols // tiling.depth if is_whole else 0
    acc = register_array(tiling.accumulators, tiling.sum_type)
    operands = _AlongK(tiling, a, b, steps, whole_steps)
    if len(scales.of_a) or len(scales.of_b):
        total = register_array(tiling.accumulators, np.float32)
        multistage_mainloop(acc, tiling, shared, operands, (_Scaling(tiling, scales, work, total),))
        _store(tiling, tile_over(shared, tiling.scaled_layout), out, total)
    else:
        multistage_mainloop(acc, tiling, shared, operands)
        _store(tiling, tile_over(shared, tiling.sums_layout), out, acc)


@device_function
def _store(tiling: Any, sums: SharedTile, out: Output, acc: RegisterArray) -> None:
    """The sums go through the stages' memory, so that a warp stores whole lines, in one short loop."""
    run = 2 if out.style.pairs else 1
    cuda.syncthreads()
    tiling.stash(sums, acc)
    cuda.syncthreads()
    lanes = tiling.cols // run
    col, step = cuda.threadIdx.x % lanes * run, tiling.threads // lanes
    values = register_array((_TOGETHER, 2), acc.dtype)
    for row in rolled_range(cuda.threadIdx.x // lanes, min(tiling.rows, out.matrix.rows), _TOGETHER * step):
        for i in static_range(_TOGETHER):
            if out.style.pairs:
                ptx.load_vector(values[i], sums.pointer(row + i * step, col))
            else:
                values[i, 0] = sums.get(row + i * step, col)
        for i in static_range(_TOGETHER):
            if out.style.pairs:
                out.store_pair(row + i * step, col, values[i, 0], values[i, 1])
            else:
                out.store(row + i * step, col, values[i, 0])
