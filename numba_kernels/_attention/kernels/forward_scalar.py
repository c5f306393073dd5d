"""The forward pass by multiply-adds: for types that the tensor cores lack, and heads too wide for tiles."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.config_sm80 import ScalarTiling
from numba_kernels._attention.kernels.mask import mask_of
from numba_kernels._attention.kernels.products_scalar import add_plain_product, add_plain_weighted
from numba_kernels._attention.kernels.scheduler import AttentionParams
from numba_kernels._attention.kernels.sections import Sections
from numba_kernels._attention.kernels.softmax import start_softmax
from numba_kernels.device import Matrix, Output, register_array


@cuda.jit
def attention_scalar(
    tiling: ScalarTiling,
    params: AttentionParams,
    q: Matrix,
    k: Any,
    v: Any,
    out: Output,
    lse: Matrix,
    sections: Sections,
) -> None:
    """out = softmax(scale * q @ k.T) @ v. A block has 64 queries, 16 to a warp, and a slice of v's columns.

    Scores and outputs keep the tensor cores' register layout, so the mask and the softmax are those of the
    other kernels. Every load into shared memory stands between two barriers.
    """
    shared = cuda.shared.array(0, np.uint8, alignment=1024)
    work = params.work_tile(sections.place(cuda.blockIdx.x), tiling.queries)
    mask, col = mask_of(work), work.split * tiling.value_dim
    query = work.row + cuda.threadIdx.x // 32 * 16  # this warp's first
    acc = register_array((1, tiling.value_dim // 8, 4), tiling.dtype)
    softmax = start_softmax(register_array((3, 1, 2), tiling.dtype), mask, query)

    blocks = mask.block_range(work.row, tiling.queries, tiling.keys)
    key = blocks.first()
    while key < blocks.stop:
        scores = register_array((1, tiling.keys // 8, 4), tiling.dtype)
        queries, keys = work.of_queries(q).window(work.row, 0), work.of_keys(k).window(key, 0)
        add_plain_product(scores, tiling, shared, queries, keys)
        softmax.update(scores, key)
        softmax.rescale(acc)
        values = work.of_keys(v).window(key, col)
        add_plain_weighted(acc, tiling, shared, scores, values, query < work.queries)
        key = blocks.after(key)

    softmax.finish(acc, work.of_results(lse).window(0, col), work.broken)  # only the first slice stores lse
    work.of_results(out).store_tiles(acc, query, col)
