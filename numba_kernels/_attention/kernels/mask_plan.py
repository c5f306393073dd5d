"""Finding the tiles that a mask hides.

A plan has an int32 for each square of `PLAN_TILE`: twice the number of the first square, from this one on
along the row, that is not wholly hidden; plus 1 if this one is only partly visible.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._attention.config import PLAN_TILE, MaskFunction
from numba_kernels.device import Matrix

_SOME_KEPT, _SOME_HIDDEN = 1, 2


@cuda.jit
def classify_tiles(
    mask: MaskFunction, args: Any, kinds: Matrix, heads: Any, count: Any, queries: Any, keys: Any
) -> None:
    """Note whether each square has kept elements and hidden ones. Its warp stops once it has seen both."""
    index, lane = np.int32(cuda.grid(1) // 32), cuda.threadIdx.x % 32
    if index >= count:
        return
    flat_head = index // (kinds.rows * kinds.cols)
    row, col = index // kinds.cols % kinds.rows, index % kinds.cols
    batch, head, kind = flat_head // heads, flat_head % heads, 0
    for top in range(row * PLAN_TILE, min((row + 1) * PLAN_TILE, queries), 16):
        kept = hidden = False
        for i in range(top, min(top + 16, queries)):
            for j in range(PLAN_TILE // 32):
                keeps = mask.keeps(batch, head, i, min(col * PLAN_TILE + 32 * j + lane, keys - 1), *args)
                kept, hidden = kept | keeps, hidden | (not keeps)
        kind |= (_SOME_KEPT if ptx.ballot(kept) else 0) | (_SOME_HIDDEN if ptx.ballot(hidden) else 0)
        if kind == _SOME_KEPT | _SOME_HIDDEN:
            break
    if lane == 0:
        kinds.member(batch, head).pointer(row, col)[0] = kind


@cuda.jit
def link_tiles(table: Matrix, kinds: Matrix, heads: Any, count: Any) -> None:
    """Turn the squares' kinds into a plan. A thread goes through one row of squares, from its end."""
    index = np.int32(cuda.grid(1))
    if index < count:
        batch, head, row = index // table.rows // heads, index // table.rows % heads, index % table.rows
        following = table.cols
        for col in range(table.cols - 1, -1, -1):
            kind = kinds.member(batch, head).pointer(row, col)[0]
            following = col if kind & _SOME_KEPT else following
            table.member(batch, head).pointer(row, col)[0] = 2 * following + (1 if kind & _SOME_HIDDEN else 0)
