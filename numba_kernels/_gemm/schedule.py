"""Which tile of which matrix a block computes."""

from typing import Any

import numpy as np

from .._compiler import device_function, struct
from .._runtime import strided_offset
from ..device._matrix import Matrix
from ..device._output import Output

_GROUP = 8  # tile rows walked together


@struct
class Batch:
    """The batch axes, and each operand's steps along them: 0 where it is broadcast."""

    shape: Any
    a_steps: Any
    b_steps: Any
    out_steps: Any


@device_function
def operands_of_block(block: Any, tiling: Any, a: Matrix, b: Matrix, out: Output, batch: Batch) -> Any:
    """A, B and the output, each starting at this block's tile.

    Blocks that run at the same time cover a squarish patch of the output, and so find each other's rows
    of A and columns of B in the L2 cache.
    """
    tile_rows, tile_cols = (a.rows - 1) // tiling.rows + 1, (b.cols - 1) // tiling.cols + 1
    member, tile = np.int64(block // (tile_rows * tile_cols)), block % (tile_rows * tile_cols)
    first_row, within = tile // (_GROUP * tile_cols) * _GROUP, tile % (_GROUP * tile_cols)
    height = min(tile_rows - first_row, _GROUP)
    row, col = (first_row + within % height) * tiling.rows, within // height * tiling.cols
    return (
        a.moved(strided_offset(member, batch.shape, batch.a_steps)).window(row, 0),
        b.moved(strided_offset(member, batch.shape, batch.b_steps)).window(0, col),
        out.onto(out.matrix.moved(strided_offset(member, batch.shape, batch.out_steps)).window(row, col)),
    )
