"""`nk.matmul`: checks, and the choice of kernel."""

import math
from typing import Any

import numpy as np

from .._runtime import Call, Product, Result, Tensor, check_lengths, check_product, merge_axes, view
from ..device._matrix import matrix_of
from ..device._output import output_of
from . import cpu, plan
from .mma_kernel import gemm_mma
from .schedule import Batch
from .tiled_kernel import gemm_tiled


def matmul(
    a: Any,
    b: Any,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "ieee",
    stream: Any = None,
) -> Any:
    """`alpha * a @ b + beta * out`, with `np.matmul`'s rules for batches, broadcasting and vectors.

    Parameters
    ----------
    a, b : arrays of any supported library, with any strides
        float16, bfloat16, float32, float64, complex64, complex128, int32, int64, int8 (gives int32) or
        float8 (gives bfloat16). Mixed types are promoted. 16-bit floats accumulate in float32.
    alpha, beta : numbers
        `beta != 0` needs `out`; with `beta == 0`, `out` is never read.
    out : array, optional
        Written in place and returned.
    out_dtype : type, optional
        The result's type when there is no `out`.
    precision : "ieee" or "tf32"
        "tf32" rounds float32 inputs to 10 bits of mantissa, for the tensor cores.
    stream : optional
        By default, the current stream of the arrays' library.
    """
    left, right, target = view("a", a), view("b", b), None if out is None else view("out", out)
    shape = _result_shape(left.shape, right.shape)
    product = check_product(left.dtype, right.dtype, shape, alpha, beta, target, out_dtype, precision)
    with Call(stream, left, right, target) as call:
        result = Result(call, shape, product.result, target and (out, target), keep_old=product.beta != 0)
        if math.prod(shape):
            left, right, into = call.input(left), call.input(right), result.tensor
            if right.ndim == 1:
                right, into = right.with_axis(1), into.with_axis(into.ndim)
            if left.ndim == 1:
                left, into = left.with_axis(0), into.with_axis(into.ndim - 1)
            (cpu.matmul if call.backend == "cpu" else _launch)(call, product, left, right, into)
        return result.deliver()


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    check_lengths(a=a[-2:], b=b[-2:])
    if not a or not b:
        raise ValueError(f"a has shape {a} and b {b}; expected at least one axis in each")
    if a[-1] != b[-2:][0]:
        raise ValueError(f"a has shape {a} and b {b}; expected b to have {a[-1]} rows, as a has columns")
    try:
        batch = a[:-2] if a[:-2] == b[:-2] else np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"a has shape {a} and b {b}; expected batch axes that broadcast") from None
    return (*batch, *a[-2:-1], *b[1:][-1:])


def _launch(call: Call, product: Product, a: Tensor, b: Tensor, out: Tensor) -> None:
    if out.is_column_major():
        a, b, out = b.transposed(), a.transposed(), out.transposed()  # so that stores run along rows
    batch_shape, (rows, cols) = out.shape[:-2], out.shape[-2:]
    tiling: Any
    if product.tensor_cores(call.arch.number):
        (a, a_by_rows), (b, b_by_rows) = (call.in_either_order(factor, product.factors) for factor in (a, b))
        tiling = plan.mma_tiling(product.factors, out.shape, a_by_rows, not b_by_rows, call.arch)
        kernel = gemm_mma
    else:
        kernel, tiling = gemm_tiled, plan.ScalarTiling(product.accumulator, product.tf32)
    a, b = (factor.broadcast_to(batch_shape + factor.shape[-2:]) for factor in (a, b))
    batch = Batch(*merge_axes(batch_shape, a.steps[:-2], b.steps[:-2], out.steps[:-2]))
    blocks = math.prod(batch_shape) * -(-rows // tiling.rows) * -(-cols // tiling.cols)
    args = (tiling, matrix_of(a), matrix_of(b), output_of(out, product.alpha, product.beta), batch)
    call.launch(kernel, args, blocks, tiling.threads, tiling.shared_bytes)
