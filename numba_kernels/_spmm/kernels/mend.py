"""The repair after a product that went through the dense kernels."""

import math
from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._spmm.config import GeneralConfig
from numba_kernels._spmm.kernels.general import row_times_column
from numba_kernels.device import Matrix, Output, wait_for_prerequisites

MENDED_ROWS = 64  # by one thread: as many as `spmm_spread` multiplies, or leaves out, together


@cuda.jit
def mend_columns(
    config: GeneralConfig,
    columns: Matrix,
    values: Matrix,
    block_size: Any,
    b: Matrix,
    old: Matrix,
    out: Output,
) -> None:
    """Form a run of a column again, from the stored blocks alone, if it met an infinity or a NaN in B.

    Times the zeros, that has spoilt every row of the run, so one row tells.
    """
    top, col = np.int32(cuda.grid(1) // b.cols * MENDED_ROWS), np.int32(cuda.grid(1) % b.cols)
    wait_for_prerequisites()
    if top >= old.rows or math.isfinite(out.matrix.pointer(top, col)[0]):
        return
    for row in range(top, min(top + MENDED_ROWS, old.rows)):
        out.matrix.pointer(row, col)[0] = old.pointer(row, col)[0]
        out.store(row, col, row_times_column(config, columns, values, block_size, row, b.window(0, col)))
