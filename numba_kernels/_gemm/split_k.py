"""Sums that are formed in parts, in scratch memory, and that one more launch finishes."""

from collections.abc import Callable

from .._compiler import ceil_div
from .._runtime import Call, Tensor, as_int32
from ..device._arguments import divisor_of, output_of
from ..device._output import Output
from .config import SumTiling
from .kernels.split_k import sum_parts
from .operands import Gemm


def with_split_k(
    call: Call, gemm: Gemm, num_splits: int, depth: int, launch: Callable[[Output, int], None]
) -> None:
    """`launch(output, length of a part of k)`, and if there are parts, their sum."""
    if num_splits == 1:
        launch(gemm.output(), 0)
        return
    k = gemm.a.shape[-1]
    part = ceil_div(k, num_splits * depth) * depth
    parts = empty_parts(call, gemm, ceil_div(k, part))
    launch(output_of(parts, parts.dtype.type(1), parts.dtype.type(0)), part)
    add_parts(call, gemm, parts)


def empty_parts(call: Call, gemm: Gemm, count: int) -> Tensor:
    """In place of the output's outer batch axis, which must be of length 1. Rows are aligned to 16 bytes."""
    (_, members, rows, cols), dtype = gemm.out.shape, gemm.product.accumulator
    run = 16 // dtype.itemsize
    return call.empty((count, members, rows, ceil_div(cols, run) * run), dtype).part(0, cols, axis=3)


def add_parts(call: Call, gemm: Gemm, parts: Tensor) -> None:
    count, members, rows, cols = parts.shape
    run = 16 // parts.dtype.itemsize
    runs = ceil_div(cols, run)
    parts = parts.part(0, runs * run, axis=3)  # the kernel reads the padding too
    total = members * rows * runs
    tiling = SumTiling(32 if count > 32 and total < 64 * call.multiprocessors else 1)
    args = tiling, parts, as_int32(count), as_int32(total), divisor_of(runs), divisor_of(rows), gemm.output()
    call.each(sum_parts, total * tiling.lanes, *args, overlaps=True)
