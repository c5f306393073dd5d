"""The dense product on the CPU, by NumPy's BLAS."""

from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import native
from .._runtime import Call, in_parallel, record
from .operands import Gemm


def _epilogue_loop(function: Any) -> Any:
    def loop(start: int, stop: int, values: Any) -> None:
        for i in range(start, stop):
            values[i] = function(values[i])

    return loop


def matmul(call: Call, gemm: Gemm) -> None:
    record("gemm_cpu", "cpu")
    product, out = gemm.product, gemm.out.numpy()
    # BLAS has no integers, but float64 holds any sum of int8 products exactly.
    through_floats = product.factors == _dtypes.int8
    factors = []
    for tensor in (gemm.a, gemm.b):
        stored = tensor.without_repeats().numpy()
        wide = stored.astype(np.float64) if through_floats else product.widen(stored)
        factors.append(np.broadcast_to(wide, tensor.shape))
    with np.errstate(all="ignore"):
        result = factors[0] @ factors[1]
        result = product.scaled(result.astype(np.int64).astype(np.int32) if through_floats else result, out)
        if gemm.bias:
            result += gemm.bias.without_repeats().numpy().astype(result.dtype)
        if gemm.epilogue:
            result = np.ascontiguousarray(result)
            in_parallel("epilogue_cpu", result.size, native(_epilogue_loop, (gemm.epilogue,), result), 2**16)
        out[...] = result
