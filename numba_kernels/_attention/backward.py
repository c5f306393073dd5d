"""The backward pass: the choice of kernels, and their launches."""

import math
from typing import Any

import numpy as np

from .._compiler import ceil_div
from .._runtime import Tensor, as_int32, as_int64, maximum
from ..device._arguments import divisor_of, matrix_of, tma_tensor_of
from . import config, config_sm90
from .config import VectorLength
from .kernels.backward_sm80 import BackwardOperands, attention_backward_mma, attention_backward_scalar
from .kernels.backward_sm90 import TmaOperands, attention_backward_wgmma
from .kernels.bias_gradient import sum_broadcast
from .kernels.gradients import LANES_PER_QUERY, attention_statistics
from .launch import Launcher

_PADDING = 128  # statistics past the last query, which a whole tile may read


def backward(launcher: Launcher, deterministic: bool) -> None:
    launcher.fill_unused_tokens(dq=0, dk=0, dv=0)
    launcher.plan_mask()
    stats, dbias = _statistics(launcher), launcher.tensors.get("dbias")
    sums = None
    if dbias:
        # Atomic additions come in any order. For the same bits, each score gets a place of its own.
        shape = launcher.request.shape if deterministic else dbias.shape
        sums = launcher.call.zeros(math.prod(shape), launcher.dtype).restrided(shape, None)
    for by_keys in (False, True):
        launch = _on_hopper if launcher.suits_hopper else _on_any_gpu
        launch(
            launcher, by_keys, stats, None if by_keys else sums and sums.broadcast_to(launcher.request.shape)
        )
    if dbias and sums:
        summed = [n if kept == 1 else 1 for n, kept in zip(sums.shape, dbias.shape, strict=True)]
        axes = (tuple(map(as_int64, values)) for values in (dbias.shape, summed, sums.steps))
        launcher.call.each(
            sum_broadcast, dbias.size, dbias, sums, as_int64(dbias.size), as_int64(math.prod(summed)), *axes
        )


def _statistics(launcher: Launcher) -> Tensor:
    """(batch, heads, queries and padding, 2): lse in base 2, and delta."""
    dout, out, lse = (launcher.tensors[name] for name in ("dout", "out", "lse"))
    places = ceil_div(launcher.queries, _PADDING) * _PADDING + _PADDING
    stats, run = launcher.call.empty((*out.shape[:2], 2, places), launcher.dtype), 16 // out.dtype.itemsize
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
    matrices = map(matrix_of, (stats, dout, out, lse, launcher.tensors.get("dlse") or lse.part(0, 0, axis=3)))
    sizes = (
        as_int32(count),
        divisor_of(places),
        divisor_of(maximum(launcher.heads, 1)),
        VectorLength(run if wide else 1),
    )
    launcher.call.each(attention_statistics, LANES_PER_QUERY * count, *matrices, *sizes)
    return launcher.batched(stats.transposed())


def _widest(launcher: Launcher, by_keys: bool = True) -> int:
    return max(launcher.dim, launcher.value_dim * by_keys, 1)


def _results(launcher: Launcher, by_keys: bool, dbias: Tensor | None, staging: Any = None) -> Any:
    dx = launcher.output("dk" if by_keys else "dq", launcher.request.scale, staging)
    return (
        dx,
        launcher.output("dv", 1, staging) if by_keys else dx,
        matrix_of(dbias) if dbias else np.int32(0),
    )


def _on_any_gpu(launcher: Launcher, by_keys: bool, stats: Tensor, dbias: Tensor | None) -> None:
    tiling: Any = config.scalar_tiling(
        launcher.dtype, _widest(launcher, by_keys), launcher.request.tf32, backward=True
    )
    if launcher.tensor_cores:
        tiling = config.backward_tiling(launcher.request.dtype, _widest(launcher), launcher.call.arch)
    num_splits = ceil_div(_widest(launcher, by_keys), tiling.value_dim)
    params, count = launcher.params(
        tiling.queries, num_splits, by_keys=by_keys, stores_dbias=dbias is not None
    )
    inputs: Any = (*map(launcher.matrix, ("q", "dout", "k", "v")), matrix_of(stats))
    args = tiling, params, BackwardOperands(*inputs, *_results(launcher, by_keys, dbias))
    kernel = attention_backward_mma if launcher.tensor_cores else attention_backward_scalar
    launcher.call.launch(kernel, args, count, tiling.threads, tiling.shared_bytes)


def _on_hopper(launcher: Launcher, by_keys: bool, stats: Tensor, dbias: Tensor | None) -> None:
    tile = config_sm90.backward_tile(_widest(launcher), by_keys, launcher.is_plain)
    chosen = config_sm90.backward_config(launcher.request.dtype, _widest(launcher), by_keys, *tile)
    num_splits = ceil_div(_widest(launcher, by_keys), chosen.width)
    params, count = launcher.params(chosen.rows, num_splits, by_keys=by_keys, stores_dbias=dbias is not None)
    scheduler, blocks = launcher.scheduler(params, count)
    names = ("k", "v", "q", "dout") if by_keys else ("q", "dout", "k", "v")
    layouts = [chosen.own_tiles.layout] * 2 + [chosen.tiles.layout] * 2
    inputs: Any = (*map(tma_tensor_of, map(launcher.tensors.__getitem__, names), layouts), matrix_of(stats))
    args = (
        chosen,
        params,
        scheduler,
        TmaOperands(*inputs, *_results(launcher, by_keys, dbias, chosen.staging)),
    )
    launcher.call.launch(attention_backward_wgmma, args, blocks, chosen.roles.threads, chosen.shared_bytes)
