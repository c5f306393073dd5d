"""Joining results over disjoint sets of keys."""

import math
from typing import Any

import numpy as np

from .. import _dtypes
from .._runtime import Call, Result, Tensor, as_int32, as_int64, maximum, record, view
from ..device._arguments import matrix_of
from .config import MergeTiling
from .kernels.combine import merge_parts
from .request import TYPES


def merge(call: Call, outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor | None) -> None:
    """`outs` and `lses` are contiguous, with the parts first. `out` and `lse` have four axes."""
    rows = math.prod(out.shape[:3])
    sizes = as_int32(lses.size // rows), as_int64(rows), as_int64(out.shape[1])
    results = matrix_of(out), matrix_of(lse or out.part(0, 0, axis=3))
    elements, run = rows * maximum(out.shape[3], 1), 16 // outs.dtype.itemsize
    # Few elements have many splits, and need every thread and every load in flight that they can get.
    many = elements >= 256 * call.multiprocessors and out.shape[3] > 0 and out.shape[3] % run == 0
    tiling = MergeTiling(run, 6) if many else MergeTiling(1, 128 // lses.dtype.itemsize)
    args = tiling, outs if outs.size else lses, lses, *sizes, *results
    call.each(merge_parts, elements // tiling.run, *args, overlaps=True)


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
