"""The dense product on tensor cores: float16, bfloat16 and tf32."""

from typing import Any

from numba import cuda

from .._compiler import struct
from .._dtypes import float32
from ..device import register_array
from ..device._matrix import Matrix
from ..device._output import Output
from ..device._pipeline import Tiling, accumulate_product
from .schedule import Batch, operands_of_block


@struct
class _AlongK:
    """The pipeline's operands: consecutive slices of k."""

    tiling: Tiling
    a: Matrix
    b: Matrix
    steps: Any
    whole_steps: Any

    def at(self, step: Any) -> tuple[Matrix, Matrix]:
        k = step * self.tiling.depth
        return self.a.window(0, k), self.b.window(k, 0)


@cuda.jit
def gemm_mma(tiling: Tiling, a: Matrix, b: Matrix, out: Output, batch: Batch) -> None:
    """out = alpha * a @ b + beta * out, one `tiling.rows` x `tiling.cols` tile to a block.

    Every warp both copies and multiplies, and keeps its patch of the tile in registers throughout.
    `accumulate_product` has the loop and its one barrier.
    """
    a, b, out = operands_of_block(cuda.blockIdx.x, tiling, a, b, out, batch)
    acc = register_array(tiling.accumulators, float32)
    steps = (a.cols + tiling.depth - 1) // tiling.depth
    whole_steps = a.cols // tiling.depth if a.rows >= tiling.rows and b.cols >= tiling.cols else 0
    accumulate_product(acc, tiling, _AlongK(tiling, a, b, steps, whole_steps))
    row, col = tiling.warp_origin(cuda.threadIdx.x)
    out.store_tiles(acc, row, col)
