"""The launches of the kernels that are bound by memory."""

import math
from typing import Any

from .._compiler import ceil_div
from .._dtypes import HALVES, float32
from .._runtime import Call, Tensor, as_int32, as_int64, if_less, maximum, minimum
from ..device._arguments import divisor_of, matrix_of, schedule_of
from ..device._output import Output
from . import config_thin
from .config_thin import SmallTiling, is_packed
from .kernels.small import Packed, Pieces, gemm_small
from .kernels.vectors import gemv_across, gemv_along
from .operands import Gemm
from .split_k import with_split_k


def try_launch(call: Call, gemm: Gemm, has_tensor_cores: bool) -> bool:
    """False if the product is better left to tiles. `has_tensor_cores`: those would need no copy."""
    if gemm.has_blocks or min(gemm.a.dtype.itemsize, gemm.b.dtype.itemsize) == 1:
        return False
    is_dot = maximum(*gemm.out.shape) == 1
    return (not is_dot and _as_small(call, gemm, has_tensor_cores)) or _as_vectors(
        call, gemm, has_tensor_cores
    )


def _as_vectors(call: Call, gemm: Gemm, has_tensor_cores: bool) -> bool:
    m, n = gemm.out.shape[-2:]
    if (has_tensor_cores and maximum(m, n) >= 64) or minimum(m, n) > config_thin.MOST_VECTORS:
        return False
    gemm = gemm.transposed() if n < m else gemm
    x, b, product = gemm.a, gemm.b, gemm.product
    k, n = b.shape[-2:]
    along = n == 1 or b.is_column_major()
    if (k if along else 4 * n) < config_thin.LONG or b.steps[2 if along else 3] != 1:
        return False
    if along and x.steps[3] != 1:
        x = call.with_aligned_rows(x, x.dtype)
    tiling, depth = config_thin.vector_tiling(x, b, bool(along), product.accumulator, product.tf32)
    tiles = math.prod(x.shape[:2]) * ceil_div(x.shape[2], tiling.rows) * ceil_div(n, tiling.cols)
    num_splits = config_thin.vector_splits(tiles, k, depth, call.multiprocessors) if x.shape[0] == 1 else 1

    def launch(out: Output, part: int) -> None:
        schedule = schedule_of(out.matrix.data.shape, k, tiling.rows, tiling.cols, k_per_split=part)
        args = tiling, matrix_of(x), matrix_of(b), out, schedule
        kernel = gemv_along if along else gemv_across
        call.launch(
            kernel, args, schedule.count.item(), tiling.threads, tiling.shared_bytes, tiling.blocks_per_sm
        )

    with_split_k(call, gemm, num_splits, depth, launch)
    return True


def _as_small(call: Call, gemm: Gemm, has_tensor_cores: bool) -> bool:
    (outer, members, m, n), k, product = gemm.out.shape, gemm.a.shape[-1], gemm.product
    if maximum(16 * members, members * m, k) < 16 * config_thin.MANY or outer != 1:
        return False
    # Multiply-adds for each element that moves. Past this, larger tiles or the tensor cores win.
    most = 6 if has_tensor_cores else 22
    if members == 1 and product.factors.itemsize >= 4:  # tiles read such a tall matrix where it lies
        most = 11 if product.factors.itemsize == 4 else 7
    if most * (1 / m + 1 / n + 1 / k) < 1:
        return False
    a, b, out = (t.restrided(t.shape[1:], t.strides[1:]) for t in (gemm.a, gemm.b, gemm.out))
    if not (_follow_on(a) and _follow_on(b) and _follow_on(out) and is_packed(out)):
        return False
    sizes = out.dtype.itemsize, product.accumulator.itemsize
    has_mma = a.dtype == b.dtype == product.factors and a.dtype in HALVES and call.arch.number >= 80
    if not (cut := config_thin.small_cut(a, b, *sizes, has_mma, call.multiprocessors)):
        return False
    left, start = _packed(a, (cut.members, cut.rows, cut.depth), 0)
    right, stop = _packed(b.transposed(), (cut.members, n, cut.depth), start)
    if stop > config_thin.MOST_BYTES:
        return False
    # One of a few sizes, since each is a branch of the prepared call. The results need room too.
    needed = maximum(stop, cut.threads * 16 * max(sizes))
    shared_bytes = next(kib * 1024 for kib in (19, 27, 40, 64) if needed <= kib * 1024)
    down, across, bands = (
        ceil_div(cut.rows, cut.worker.rows),
        ceil_div(n, cut.worker.cols),
        ceil_div(m, cut.rows),
    )
    per_split = ceil_div(members, cut.members) * bands

    def launch(out: Output, part: int) -> None:
        target = out.matrix.data
        staged = float32 if target.dtype in HALVES and product.alpha.dtype == float32 else target.dtype
        tiling = SmallTiling(product.accumulator, staged, product.tf32, bool(part), cut.threads, cut.worker)
        slices, pitch = (cut.slices, target.steps[2]) if part else (1, n)
        out = Output(out.style, _with_pitch(target, pitch), out.bias, out.alpha, out.beta, out.factors)
        fields: Any = (divisor_of(cut.members), *map(as_int32, (cut.rows, cut.depth, slices)))
        fields += (*map(divisor_of, (down, across, bands, per_split)), as_int32(part or k))
        pieces = Pieces(tuple(map(as_int32, (members, m, n, k))), *fields)
        args, blocks = (tiling, pieces, left, right, out), target.shape[0] * per_split
        per_sm = (768 if product.accumulator.itemsize == 8 else 1024) // cut.threads
        call.launch(gemm_small, args, blocks, tiling.threads, shared_bytes, per_sm)

    with_split_k(call, gemm, cut.num_splits, cut.depth, launch)
    return True


def _with_pitch(tensor: Tensor, pitch: int) -> Any:
    """The stride of an axis of length 1 may be anything, but the kernel counts by it."""
    strides = (*tensor.strides[:2], pitch * tensor.dtype.itemsize, tensor.dtype.itemsize)
    return matrix_of(tensor.restrided(tensor.shape, strides))


def _follow_on(batch: Tensor) -> bool:
    """Whether the batch starts at a multiple of 16 bytes, and its members repeat or leave no gaps."""
    (members, rows, cols), step = batch.shape, batch.steps[0]
    return not batch.address % 16 + if_less(1, members, minimum(abs(step), abs(step - rows * cols)), 0)


def _packed(lines: Tensor, box: tuple[int, int, int], byte_offset: int) -> tuple[Packed, int]:
    """An operand, and where its part of shared memory ends."""
    chunk, k_major = 16 // lines.dtype.itemsize, is_packed(lines)
    member, line = if_less(1, lines.shape[0], lines.steps[0], 0), lines.shape[2 if k_major else 1]
    strides = (member, line, 1) if k_major else (member, 1, line)
    # A stride of an even number of chunks gets one more: that between members if they are narrow, else lines.
    by_member = if_less(1, box[0], if_less(line, 8 * chunk, minimum(member, 1), 0), 0)
    period = if_less(0, by_member, member, line)
    pad = if_less(0, period % (2 * chunk), 0, chunk)
    padded = line + pad * (1 - by_member)
    between = if_less(0, by_member, member + pad, member // line * padded)
    shared = (between, padded, 1) if k_major else (between, 1, padded)
    count = sum((length - 1) * stride for length, stride in zip(box, shared, strict=True)) + 1
    packed = Packed(
        lines,
        tuple(map(as_int64, strides)),
        tuple(map(as_int32, shared)),
        divisor_of(if_less(0, pad, period // chunk, 2**30)),
        as_int32(byte_offset),
    )
    return packed, byte_offset + 16 * (ceil_div(count, chunk) + 1)
