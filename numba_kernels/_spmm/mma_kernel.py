"""Blocked-ELL times dense on tensor cores, for blocks that are multiples of 16."""

from typing import Any

from numba import cuda

from .._compiler import struct
from .._dtypes import float32
from ..device import register_array
from ..device._matrix import Matrix
from ..device._output import Output
from ..device._pipeline import accumulate_product
from ..device._tilings import MmaTiling
from .plan import BlockSize


@struct
class StoredBlocks:
    """The slots that are not padding: block row r has those from `starts[r]` up to `starts[r + 1]`."""

    block: BlockSize
    starts: Any
    slots: Any
    columns: Any


@struct
class _AlongBlocks:
    """The pipeline's operands: slices of one stored block after another, and the rows of B they name."""

    tiling: MmaTiling
    blocks: StoredBlocks
    first: Any
    values: Matrix
    b: Matrix
    steps: Any
    whole_steps: Any

    def at(self, step: Any) -> tuple[Matrix, Matrix]:
        size, depth = self.blocks.block.size, self.tiling.depth
        block, within = self.first + step // (size // depth), step % (size // depth) * depth
        b = self.b.window(self.blocks.columns[block] * size + within, 0)
        a = self.values.window(0, self.blocks.slots[block] * size + within)
        # A ragged last block may hold anything past B's last row, and NaN times zero is NaN.
        return a.cut(a.rows, b.rows), b


@cuda.jit
def spmm_mma(tiling: MmaTiling, blocks: StoredBlocks, values: Matrix, b: Matrix, out: Output) -> None:
    """out = alpha * a @ b + beta * out: the dense product's pipeline, with B's rows chosen by A's blocks.

    Consecutive thread blocks go down one strip of B's columns, so that the strip stays in the L2 cache.
    """
    tile_rows = (out.matrix.rows - 1) // tiling.rows + 1
    row, col = cuda.blockIdx.x % tile_rows * tiling.rows, cuda.blockIdx.x // tile_rows * tiling.cols
    size = blocks.block.size
    first, last = blocks.starts[row // size], blocks.starts[row // size + 1]
    steps = (last - first) * (size // tiling.depth)
    whole_steps = steps if b.rows % size == 0 and b.cols - col >= tiling.cols else 0
    acc = register_array(tiling.accumulators, float32)
    accumulate_product(
        acc,
        tiling,
        _AlongBlocks(tiling, blocks, first, values.window(row, 0), b.window(0, col), steps, whole_steps),
    )
    tiling.store(out.window(row, col), acc)
