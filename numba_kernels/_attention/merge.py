"""Joining results over disjoint sets of keys."""

import math
from typing import Any

import numpy as np
from numba import cuda

from .. import _dtypes, ptx
from .._compiler import convert, rolled_range, static_range
from .._runtime import Call, Result, Tensor, record, view
from ..device._matrix import Matrix, matrix_of
from ..device._numbers import exp2, log
from ..device._overlap import wait_for_last_kernel
from .request import TYPES
from .scoring import LOG2_E
from .softmax import finite_or_zero, inverse_or_zero

_IN_FLIGHT_BYTES = 128  # of each of the two arrays, since the kernel does little but wait for its loads


@cuda.jit
def merge_parts(outs: Any, lses: Any, parts: Any, rows: Any, heads: Any, out: Matrix, lse: Matrix) -> None:
    """A thread for each element: an online softmax over the parts' log-sums.

    `outs` and `lses` are contiguous, (parts, rows, columns) and (parts, rows).
    """
    width, dtype, in_flight = max(out.cols, 1), lses.dtype, _IN_FLIGHT_BYTES // lses.dtype.itemsize
    row, col = ptx.thread_index() // width, ptx.thread_index() % width
    wait_for_last_kernel()
    if row >= rows:
        return
    highest, total, value = convert(-math.inf, dtype), convert(0, dtype), convert(0, dtype)
    for first in rolled_range(0, parts, in_flight):
        logs, values = ptx.register_array(in_flight, dtype), ptx.register_array(in_flight, dtype)
        for i in static_range(in_flight):
            place = min(first + i, parts - 1) * rows + row  # no branch, so that all the loads go out at once
            logs[i], values[i] = lses[place], outs[place * width + col]
            logs[i] = logs[i] if first + i < parts else -math.inf
        before = highest
        for i in static_range(in_flight):
            highest = max(highest, logs[i])
        fade = exp2((before - finite_or_zero(highest)) * LOG2_E, dtype)
        total, value = total * fade, value * fade
        for i in static_range(in_flight):
            weight = exp2((logs[i] - finite_or_zero(highest)) * LOG2_E, dtype)
            total, value = total + weight, value + (0 if logs[i] == -math.inf else weight * values[i])
    flat_head, query = row // out.rows, row % out.rows
    if col < out.cols:
        out.member(flat_head // heads, flat_head % heads).pointer(query, col)[0] = value * inverse_or_zero(
            total
        )
    if col == 0 and lse.cols:
        lse.member(flat_head // heads, flat_head % heads).pointer(query, 0)[0] = highest + log(total)


def merge(call: Call, outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor | None) -> None:
    """`outs` and `lses` are contiguous, with the parts first. `out` and `lse` have four axes."""
    rows = math.prod(out.shape[:3])
    sizes = np.int32(lses.size // rows), np.int64(rows), np.int64(out.shape[1])
    results = matrix_of(out), matrix_of(lse or out.part(0, 0, axis=3))
    call.each(
        merge_parts,
        rows * max(out.shape[3], 1),
        outs if outs.size else lses,
        lses,
        *sizes,
        *results,
        overlaps=True,
    )


def _merge_on_cpu(outs: np.ndarray, lses: np.ndarray, out: np.ndarray, lse: np.ndarray) -> None:
    record("merge_cpu", "cpu")
    with np.errstate(all="ignore"):
        lse[...] = np.logaddexp.reduce(lses, axis=0)
        weights = np.exp(lses - np.where(lse == -np.inf, 0, lses.max(0)))
        weights /= np.maximum(weights.sum(0), 1)
        out[...] = np.where(lses == -np.inf, 0, weights * outs.astype(lses.dtype)).sum(0)


def _parts(name: str, arrays: Any) -> list[Tensor]:
    """A list of arrays, or one whose first axis counts them."""
    if isinstance(arrays, list | tuple):
        parts = [view(name, array) for array in arrays]
    else:
        whole = view(name, arrays)
        parts = [
            whole.restrided(whole.shape[1:], whole.strides[1:], n * whole.strides[0])
            for n in range((*whole.shape, 0)[0])
        ]
        for part in parts:
            part.library, part.stream = whole.library, whole.stream
    if not parts or {(part.shape, part.dtype) for part in parts} != {(parts[0].shape, parts[0].dtype)}:
        raise ValueError(
            f"{name} has shapes {[part.shape for part in parts]}; expected arrays of one shape and type"
        )
    if parts[0].dtype not in TYPES:
        raise TypeError(f"{name} is {parts[0].dtype}; expected float16, bfloat16, float32 or float64")
    return parts


def merge_attention(outs: Any, lses: Any) -> tuple[Any, Any]:
    """The output and lse over all the keys, from those over disjoint sets of them.

    Both arguments are lists of arrays, or arrays whose first axis counts the parts. The shapes are those that
    `attention` gives, or those of `attention_varlen`; if they fit both, they are taken for the first.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    shape, lse_shape = outs[0].shape, lses[0].shape
    packed = len(shape) == 3 and shape[:2] != lse_shape == shape[1::-1]
    if len(outs) != len(lses) or not 2 <= len(shape) <= 4 or not (packed or lse_shape == shape[:-1]):
        found = f"{len(outs)} parts of shape {shape} and lses {len(lses)} of {lse_shape}"
        raise ValueError(f"outs has {found}; expected as many of each, and an lse for each row")
    dtype = np.promote_types(_dtypes.widened(outs[0].dtype), _dtypes.widened(lses[0].dtype))

    def four_axes(tensor: Tensor, is_lse: bool) -> Tensor:
        tensor = tensor.with_axis(tensor.ndim) if is_lse else tensor.permuted(1, 0, 2) if packed else tensor
        return tensor.broadcast_to((1,) * (4 - tensor.ndim) + tensor.shape)

    with Call(None, *outs, *lses) as call:
        results = Result(call, shape, outs[0].dtype), Result(call, lse_shape, dtype)
        out, lse = four_axes(results[0].tensor, False), four_axes(results[1].tensor, True)
        stacks = call.empty((len(outs), *out.shape), out.dtype), call.empty((len(outs), *lse.shape), dtype)
        for stack, parts in zip(stacks, (outs, lses), strict=True):
            for n, part in enumerate(parts if stack.size else ()):
                call.copy(stack.part(n, n + 1), four_axes(call.input(part), parts is lses).with_axis(0))
        if lse.size and call.backend == "cpu":
            _merge_on_cpu(stacks[0].numpy(), stacks[1].numpy(), out.numpy(), lse.numpy())
        elif lse.size:
            merge(call, *stacks, out, lse)
        return results[0].deliver(), results[1].deliver()
