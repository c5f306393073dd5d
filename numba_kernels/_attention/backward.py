"""The backward pass: the choice of kernels, and their launches."""

import math
from typing import Any

from .._compiler import ceil_div
from .._dtypes import widened
from .._runtime import Call, Tensor, as_int32, as_int64, maximum
from ..device._arguments import divisor_of, matrix_of, tma_tensor_of
from . import config_sm90, launch_sm80
from .config import Run
from .kernels.backward_sm90 import TmaOperands, attention_backward_wgmma
from .kernels.bias_gradient import sum_broadcast
from .kernels.gradients import LANES_PER_QUERY, attention_statistics
from .kernels.groups import sum_groups
from .launch import Launcher

_PADDING = 128  # statistics past the last query, which a whole tile may read


def backward(launcher: Launcher, deterministic: bool | None) -> None:
    whole = _split_groups(launcher, 1 if launcher.suits_hopper else launch_sm80.group_splits(launcher))
    launcher.fill_unused_tokens(dq=0, dk=0, dv=0)
    launcher.plan_mask()
    stats, dbias = _statistics(launcher), launcher.tensors.get("dbias")
    sums = None
    if dbias:
        # Atomic additions come in any order. For the same bits, each score gets a place of its own.
        shape = launcher.request.shape if deterministic else dbias.shape
        sums = launcher.call.zeros(math.prod(shape), launcher.dtype).restrided(shape, None)
    of_scores = sums and sums.broadcast_to(launcher.request.shape)
    if launcher.suits_hopper:
        _on_hopper(launcher, False, stats, of_scores)
        _on_hopper(launcher, True, stats, None)
    else:
        launch_sm80.backward(launcher, stats, of_scores, ordered=deterministic is not False)
    for name, result in whole.items():
        _sum_groups(launcher.call, launcher.tensors[name], result)
    if dbias and sums:
        summed = [n if kept == 1 else 1 for n, kept in zip(sums.shape, dbias.shape, strict=True)]
        axes = (tuple(map(as_int64, values)) for values in (dbias.shape, summed, sums.steps))
        launcher.call.each(
            sum_broadcast, dbias.size, dbias, sums, as_int64(dbias.size), as_int64(math.prod(summed)), *axes
        )


def _split_groups(launcher: Launcher, splits: int) -> dict[str, Tensor]:
    """Cut each key head's query heads into `splits` groups, each with a dk and a dv of its own.

    Those take the results' places among the launcher's tensors. Gives the results.
    """
    whole = {name: launcher.tensors[name] for name in ("dk", "dv")} if splits > 1 else {}
    for name, result in whole.items():
        batch, heads, keys, dim = result.shape
        launcher.tensors[name] = launcher.call.empty((batch, heads * splits, keys, dim), result.dtype)
    return whole


def _sum_groups(call: Call, parts: Tensor, result: Tensor) -> None:
    batch, heads, keys, dim = result.shape
    run = 16 // result.dtype.itemsize
    run = run if dim % run == 0 and result.has_aligned_rows(16) else 1
    sizes = (divisor_of(maximum(n, 1)) for n in (dim // run, keys, heads))
    args = matrix_of(result), matrix_of(parts), as_int32(batch), as_int32(parts.shape[1] // heads), *sizes
    call.each(sum_groups, result.size // run, *args, Run(run, widened(result.dtype)))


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
        Run(run if wide else 1, launcher.dtype),
    )
    launcher.call.each(attention_statistics, LANES_PER_QUERY * count, *matrices, *sizes)
    return launcher.batched(stats.transposed())


def _on_hopper(launcher: Launcher, by_keys: bool, stats: Tensor, dbias: Tensor | None) -> None:
    tile = config_sm90.backward_tile(launcher.widest(), by_keys, launcher.is_plain)
    chosen = config_sm90.backward_config(launcher.request.dtype, launcher.widest(), by_keys, *tile)
    num_splits = ceil_div(launcher.widest(by_keys), chosen.width)
    params, count = launcher.params(chosen.rows, num_splits, by_keys=by_keys, stores_dbias=dbias is not None)
    scheduler, blocks = launcher.scheduler(params, count)
    names = ("k", "v", "q", "dout") if by_keys else ("q", "dout", "k", "v")
    layouts = [chosen.own_tiles.layout] * 2 + [chosen.tiles.layout] * 2
    inputs: Any = (*map(tma_tensor_of, map(launcher.tensors.__getitem__, names), layouts), matrix_of(stats))
    args = (
        chosen,
        params,
        scheduler,
        TmaOperands(*inputs, *launcher.gradients(by_keys, dbias, chosen.staging)),
    )
    launcher.call.launch(attention_backward_wgmma, args, blocks, chosen.roles.threads, chosen.shared_bytes)
