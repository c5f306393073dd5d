"""The backward pass: the choice of kernels, and their launches."""

import math

from .._compiler import ceil_div
from .._dtypes import widened
from .._runtime import Call, Tensor, as_int32, as_int64, maximum, minimum
from ..device._arguments import divisor_of, matrix_of
from . import launch_sm80, launch_sm90
from .config import Run
from .kernels.broadcast import SINK_QUERIES, fold, sink_gradients
from .kernels.gradients import LANES_PER_QUERY, attention_statistics
from .kernels.groups import sum_groups
from .launch import Launcher

_PADDING = 128  # statistics past the last query, which a whole tile may read
_TERMS = 64


def backward(launcher: Launcher, deterministic: bool | None) -> None:
    is_tiny = launcher.has_many_short_heads and minimum(launcher.keys, launcher.dim) <= 32
    kernels = launch_sm90 if launcher.suits_hopper and not is_tiny else launch_sm80
    whole = _split_groups(launcher, kernels.group_splits(launcher))
    launcher.fill_unused_tokens(dq=0, dk=0, dv=0)
    launcher.plan_mask()
    stats, dbias = _statistics(launcher), launcher.tensors.get("dbias")
    sums = None
    if dbias:
        # Atomic additions come in any order. For the same bits, each score gets a place of its own.
        shape = launcher.request.shape if deterministic else dbias.shape
        sums = launcher.call.zeros(math.prod(shape), launcher.dtype).restrided(shape, None)
    of_scores = sums and sums.broadcast_to(launcher.request.shape)
    kernels.backward(launcher, stats, of_scores, ordered=deterministic is not False)
    for name, result in whole.items():
        _sum_groups(launcher.call, launcher.tensors[name], result)
    if dbias and sums:
        _sum_to_shape(launcher.call, sums, dbias)
    if dsinks := launcher.tensors.get("dsinks"):
        _sink_gradients(launcher, stats, dsinks)


def _sink_gradients(launcher: Launcher, stats: Tensor, dsinks: Tensor) -> None:
    params, count = launcher.params(SINK_QUERIES, 1)
    batch, heads = 1 if launcher.features.varlen else launcher.sequences, launcher.heads
    sums = launcher.call.empty((batch, heads, count // maximum(batch * heads, 1)), launcher.dtype)
    launcher.call.launch(sink_gradients, (params, launcher.matrix("lse"), matrix_of(stats), sums), count, 32)
    _sum_to_shape(launcher.call, sums, dsinks.restrided((1, heads, 1), None))


def _sum_to_shape(call: Call, values: Tensor, result: Tensor) -> None:
    """Sum over the axes along which `result` would be broadcast. Both are contiguous.

    A thread adds at most `_TERMS` numbers, so a long axis takes several rounds, and each fills the GPU.
    """
    shape, rounds = list(values.shape), []
    for axis, kept in enumerate(result.shape):
        while shape[axis] != kept:
            length = math.prod(shape[axis:])
            shape[axis] = maximum(ceil_div(shape[axis], _TERMS), 1)
            rounds.append((math.prod(shape), math.prod(shape[axis:]), length))
    for left, sizes in zip(range(len(rounds) or 1, 0, -1), rounds or [(result.size, 1, 1)], strict=True):
        out = result if left == 1 else call.empty(sizes[:1], values.dtype)
        call.each(fold, sizes[0], out, values, *map(as_int64, sizes))
        values = out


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
