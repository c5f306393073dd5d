"""The dense product on the CPU, by NumPy's BLAS."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import native
from .._runtime import Call, Tensor, check_offsets_on_host, in_parallel, record
from . import cpu_narrow
from .config import BLOCK
from .operands import Gemm


def _epilogue_loop(function: Any) -> Any:
    def loop(start: int, stop: int, values: Any) -> None:
        for i in range(start, stop):
            values[i] = function(values[i])

    return loop


def matmul(call: Call, gemm: Gemm) -> None:
    record("gemm_cpu", "cpu")
    _matmul(gemm)


def grouped_matmul(call: Call, gemm: Gemm) -> None:
    assert gemm.groups
    offsets, along_k = gemm.groups.offsets.numpy(), gemm.groups.along_k
    check_offsets_on_host("offsets", offsets, gemm.a.shape[3 if along_k else 2])
    record("gemm_cpu", "cpu")
    if not along_k:
        out = gemm.out.numpy()[0, 0]
        out[: offsets[0]] = out[offsets[-1] :] = 0
    for group, (start, stop) in enumerate(pairwise(offsets.tolist())):
        mine = replace(gemm, **{name: t.part(group, group + 1, 1) for name, t in gemm.tensors().items()})
        if along_k:
            _matmul(replace(mine, a=mine.a.part(start, stop, 3), b=mine.b.part(start, stop, 2)))
        elif stop > start:
            _matmul(replace(mine, **{name: t.part(start, stop, 2) for name, t in mine.by_rows().items()}))


def _stored(tensor: Tensor) -> np.ndarray:
    return tensor.without_repeats().numpy()


def _matmul(gemm: Gemm) -> None:
    product, out = gemm.product, gemm.out.numpy()
    with np.errstate(all="ignore"):
        result = _in_blocks(gemm) if gemm.has_blocks else _sums(gemm)
        for scale in gemm.tensors(("row_scales", "col_scales")).values():
            result = result.astype(product.alpha.dtype, copy=False) * _stored(scale)
        result = product.scaled(result, out)
        if gemm.bias:
            result += _stored(gemm.bias).astype(result.dtype)
        if gemm.epilogue:
            result = np.ascontiguousarray(result)
            in_parallel("epilogue_cpu", result.size, native(_epilogue_loop, (gemm.epilogue,), result), 2**16)
        out[...] = result


def _sums(gemm: Gemm) -> np.ndarray:
    """a @ b, as a new array of the output's shape."""
    if (sums := cpu_narrow.product(gemm)) is not None:
        return sums
    # BLAS has no integers, but float64 holds any sum of int8 products exactly.
    through_floats = gemm.product.accumulator == _dtypes.int32 and gemm.product.factors == _dtypes.int8
    a, b = (
        np.broadcast_to(
            _stored(t).astype(np.float64) if through_floats else gemm.product.widen(_stored(t)), t.shape
        )
        for t in (gemm.a, gemm.b)
    )
    if (
        b.ndim > 2 and b.size and not any(b.strides[:-2]) and a.flags.c_contiguous
    ):  # one call of BLAS, not many
        a, b = a.reshape(-1, a.shape[-1]), b[(0,) * (b.ndim - 2)]
    sums = (a @ b).reshape(gemm.out.shape)
    return sums.astype(np.int64).astype(np.int32) if through_floats else sums


def _in_blocks(gemm: Gemm) -> np.ndarray:
    sums, (k, n) = np.zeros(gemm.out.shape, np.float32), gemm.b.shape[-2:]
    for block, start in enumerate(range(0, k, BLOCK)):
        a, b, stop = gemm.a, gemm.b, min(start + BLOCK, k)
        part = _sums(replace(gemm, a=a.part(start, stop, a.ndim - 1), b=b.part(start, stop, b.ndim - 2)))
        if gemm.a_blocks:
            part *= gemm.a_blocks.numpy()[..., block, None]
        if gemm.b_blocks:
            part *= gemm.b_blocks.numpy()[..., block, None, :].repeat(BLOCK, -1)[..., :n]
        sums += part
    return sums
