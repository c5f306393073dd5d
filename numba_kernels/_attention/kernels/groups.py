"""Adding up dk or dv, where the query heads of one key head were shared out among blocks."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels._attention.kernels.gradients import read_run, write_run
from numba_kernels.device import Divisor, Matrix, convert, register_array, static_range


@cuda.jit
def sum_groups(
    out: Matrix,
    parts: Matrix,
    batches: Any,
    splits: Any,
    runs: Divisor,
    keys: Divisor,
    heads: Divisor,
    run: Any,
) -> None:
    """Each head of `out` gets the sum of `splits` neighbouring heads of `parts`.

    A thread has one of a row's `runs`, which are `run.length` elements long.
    """
    row, col = np.int32(cuda.grid(1) // runs.value), np.int32(cuda.grid(1) % runs.value)
    flat_head, key = keys.divmod(row)
    batch, head = heads.divmod(flat_head)
    if batch >= batches:
        return
    values, sums = register_array(run.length, out.data.dtype), register_array(run.length, run.dtype)
    for split in range(splits):
        read_run(values, parts.member(batch, head * splits + split).pointer(key, col * run.length))
        for i in static_range(run.length):
            sums[i] += convert(values[i], sums.dtype)
    for i in static_range(run.length):
        values[i] = sums[i]
    write_run(out.member(batch, head).pointer(key, col * run.length), values)
