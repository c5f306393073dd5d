"""The dense product by `mma.sync` or by multiply-adds, behind a `cp.async` pipeline."""

from typing import Any

from numba import cuda

from numba_kernels import ptx
from numba_kernels._compiler import device_function, struct
from numba_kernels.device import Schedule, SharedTile, register_array
from numba_kernels.device._matrix import Matrix
from numba_kernels.device._output import Output
from numba_kernels.device._pipeline import accumulate_product
from numba_kernels.device._tilings import FmaTiling, MmaTiling, Tiling


@cuda.jit
def gemm_mma(tiling: MmaTiling, a: Matrix, b: Matrix, out: Output, schedule: Schedule) -> None:
    """On tensor cores: float64 on Hopper, and every type that has them on the other architectures."""
    _form_tile(tiling, a, b, out, schedule)


@cuda.jit
def gemm_fma(tiling: FmaTiling, a: Matrix, b: Matrix, out: Output, schedule: Schedule) -> None:
    """Without tensor cores: float32, complex numbers, and float64 where its tensor cores gain nothing."""
    _form_tile(tiling, a, b, out, schedule)


@struct
class _AlongK:
    """The pipeline's operands: consecutive slices of k."""

    tiling: Tiling
    a: Matrix
    b: Matrix
    steps: Any
    whole_steps: Any

    def fetch(self, a_tile: SharedTile, b_tile: SharedTile, step: Any, whole: bool) -> None:
        k = step * self.tiling.depth
        a_tile.fetch(self.a.window(0, k), self.tiling.threads, whole)
        b_tile.fetch(self.b.window(k, 0), self.tiling.threads, whole)


@device_function
def _form_tile(tiling: Any, a: Matrix, b: Matrix, out: Output, schedule: Schedule) -> None:
    """out = epilogue(alpha * a @ b + beta * out + bias), one `tiling.rows` x `tiling.cols` tile to a block.

    Every warp both copies and multiplies, and keeps its patch of the tile in registers throughout.
    `accumulate_product` has the loop and its one barrier.
    """
    a, b, out = schedule.work(ptx.block_id()).operands(a, b, out)
    steps = (a.cols + tiling.depth - 1) // tiling.depth
    whole_steps = a.cols // tiling.depth if a.rows >= tiling.rows and b.cols >= tiling.cols else 0
    acc = register_array(tiling.accumulators, tiling.sum_type)
    accumulate_product(acc, tiling, _AlongK(tiling, a, b, steps, whole_steps))
    tiling.store(out, acc)
