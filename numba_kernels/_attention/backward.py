"""The backward pass: the choice of kernels, and their launches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from .. import ptx
from .._compiler import static
from .._runtime import Tensor
from .._runtime.copy_kernel import strided_offset
from ..device._matrix import matrix_of
from ..device._numbers import divisor_of
from ..device._tma import tiled_matrix_of
from . import hopper_plan, plan
from .backward_kernel import BackwardOperands, attention_backward_mma, attention_backward_scalar
from .gradients import LANES_PER_QUERY, attention_statistics
from .job import Job
from .wgmma_backward_kernel import TiledOperands, attention_backward_wgmma

_PADDING = 128  # statistics past the last query, which a whole tile may read


@static
@dataclass(frozen=True)
class _Run:
    length: int


def backward(job: Job, deterministic: bool) -> None:
    job.fill_unused_tokens(dq=0, dk=0, dv=0)
    job.plan_mask()
    stats, dbias = _statistics(job), job.tensors.get("dbias")
    sums = None
    if dbias:
        # Atomic additions come in any order. For the same bits, each score gets a place of its own.
        shape = job.settings.shape if deterministic else dbias.shape
        sums = job.call.zeros(math.prod(shape), job.dtype).restrided(shape, None)
    for by_keys in (False, True):
        launch = _on_hopper if job.suits_hopper else _on_any_gpu
        launch(job, by_keys, stats, None if by_keys else sums and sums.broadcast_to(job.settings.shape))
    if dbias and sums:
        summed = [n if kept == 1 else 1 for n, kept in zip(sums.shape, dbias.shape, strict=True)]
        axes = (tuple(map(np.int64, values)) for values in (dbias.shape, summed, sums.steps))
        job.call.each(
            sum_broadcast, dbias.size, dbias, sums, np.int64(dbias.size), np.int64(math.prod(summed)), *axes
        )


@cuda.jit
def sum_broadcast(out: Any, values: Any, count: Any, terms: Any, kept: Any, summed: Any, steps: Any) -> None:
    """Each element of the contiguous `out` gets the sum of the values that it would be broadcast to."""
    if ptx.thread_index() < count:
        first = values + strided_offset(ptx.thread_index(), kept, steps)
        total = first[0] if terms else 0
        for term in range(np.int64(1), terms):
            total += first[strided_offset(term, summed, steps)]
        out[ptx.thread_index()] = total


def _statistics(job: Job) -> Tensor:
    """(batch, heads, queries and padding, 2): lse in base 2, and delta."""
    dout, out, lse = (job.tensors[name] for name in ("dout", "out", "lse"))
    places = -(-job.queries // _PADDING) * _PADDING + _PADDING
    stats, run = job.call.empty((*out.shape[:2], 2, places), job.dtype), 16 // out.dtype.itemsize
    if (count := stats.size // 2) >= 2**31 - 2**16:
        raise ValueError(
            f"q has {math.prod(out.shape[:2]):,} heads in all; expected fewer, for the backward pass"
        )
    wide = (
        dout.dtype == out.dtype
        and out.shape[3] % run == 0
        and dout.has_aligned_rows(16)
        and out.has_aligned_rows(16)
    )
    matrices = map(matrix_of, (stats, dout, out, lse, job.tensors.get("dlse") or lse.part(0, 0, axis=3)))
    sizes = np.int32(count), divisor_of(places), divisor_of(max(job.heads, 1)), _Run(run if wide else 1)
    job.call.each(attention_statistics, LANES_PER_QUERY * count, *matrices, *sizes)
    return job.batched(stats.transposed())


def _widest(job: Job, by_keys: bool = True) -> int:
    return max(job.tensors["q"].shape[3], job.tensors["v"].shape[3] * by_keys, 1)


def _results(job: Job, by_keys: bool, dbias: Tensor | None, staging: Any = None) -> Any:
    dx = job.output("dk" if by_keys else "dq", job.settings.scale, staging)
    return dx, job.output("dv", 1, staging) if by_keys else dx, matrix_of(dbias) if dbias else np.int32(0)


def _on_any_gpu(job: Job, by_keys: bool, stats: Tensor, dbias: Tensor | None) -> None:
    tiling: Any = plan.scalar_tiling(job.dtype, _widest(job, by_keys), job.settings.tf32, backward=True)
    if job.tensor_cores:
        tiling = plan.backward_tiling(job.settings.dtype, _widest(job), job.call.arch)
    parts = -(-_widest(job, by_keys) // tiling.value_dim)
    problem, count = job.problem(tiling.queries, parts, by_keys=by_keys, stores_dbias=dbias is not None)
    inputs: Any = (*map(job.matrix, ("q", "dout", "k", "v")), matrix_of(stats))
    args = tiling, problem, BackwardOperands(*inputs, *_results(job, by_keys, dbias))
    kernel = attention_backward_mma if job.tensor_cores else attention_backward_scalar
    job.call.launch(kernel, args, count, tiling.threads, tiling.shared_bytes)


def _on_hopper(job: Job, by_keys: bool, stats: Tensor, dbias: Tensor | None) -> None:
    tile = hopper_plan.backward_tile(_widest(job), by_keys, job.is_plain)
    chosen = hopper_plan.backward_plan(job.settings.dtype, _widest(job), by_keys, *tile)
    parts = -(-_widest(job, by_keys) // chosen.width)
    problem, count = job.problem(chosen.rows, parts, by_keys=by_keys, stores_dbias=dbias is not None)
    pairs, blocks = job.pairs(problem, count)
    names = ("k", "v", "q", "dout") if by_keys else ("q", "dout", "k", "v")
    layouts = [chosen.own_tiles.layout] * 2 + [chosen.tiles.layout] * 2
    inputs: Any = (*map(tiled_matrix_of, map(job.tensors.__getitem__, names), layouts), matrix_of(stats))
    args = chosen, problem, pairs, TiledOperands(*inputs, *_results(job, by_keys, dbias, chosen.staging))
    job.call.launch(attention_backward_wgmma, args, blocks, chosen.roles.threads, chosen.shared_bytes)
