"""The dense product on the CPU, by NumPy's BLAS."""

import numpy as np

from .. import _dtypes
from .._runtime import Call, Product, Tensor, record


def matmul(call: Call, product: Product, a: Tensor, b: Tensor, out: Tensor) -> None:
    record("gemm_cpu", "cpu")
    # BLAS has no integers, but float64 holds any sum of int8 products exactly.
    through_floats = product.factors == _dtypes.int8
    factors = []
    for tensor in (a, b):
        stored = tensor.without_repeats().numpy()
        wide = stored.astype(np.float64) if through_floats else product.widen(stored)
        factors.append(np.broadcast_to(wide, tensor.shape))
    with np.errstate(all="ignore"):
        result = factors[0] @ factors[1]
    product.finish(result.astype(np.int64).astype(np.int32) if through_floats else result, out.numpy())
