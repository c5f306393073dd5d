"""`nk.matmul`: its checks."""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from .._runtime import Result, Tensor, check_lengths, open_call, prepared, rank, view
from . import cpu, launch
from .epilogues import epilogue_of
from .operands import Gemm
from .scales import Scaling


@prepared
def matmul(
    a: Any,
    b: Any,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    out: Any = None,
    bias: Any = None,
    epilogue: str | Callable[[Any], Any] | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    precision: str = "ieee",
    stream: Any = None,
) -> Any:
    """`epilogue(alpha * a @ b + beta * out + bias)`, with `np.matmul`'s rules for batches and vectors.

    Parameters
    ----------
    a, b : arrays of any supported library, with any strides
        float16, bfloat16, float32, float64, complex64, complex128, int32, int64, int8 (gives int32) or
        float8 (gives bfloat16). Mixed types are promoted. 16-bit floats accumulate in float32.
    alpha, beta : numbers
        `beta != 0` needs `out`; with `beta == 0`, `out` is never read.
    out : array, optional
        Written in place and returned.
    bias : array, optional
        Broadcasts against the result.
    epilogue : "relu", "gelu" (the erf form), "silu" or a Python function of one number, optional
        Compiled into the kernel, and applied before the result is rounded to its type.
    scale_a, scale_b : float32 arrays, optional
        They multiply 8-bit factors, and make the result bfloat16 by default.
        `scale_a` is one number, (m, 1) or (m, ceil(k / 128)).
        `scale_b` is one number, (1, n) or (ceil(k / 128), ceil(n / 128)).
    out_dtype : type, optional
        The result's type when there is no `out`.
    precision : "ieee" or "tf32"
        "tf32" rounds float32 inputs to 10 bits of mantissa, for the tensor cores.
    stream : optional
        By default, the current stream of the arrays' library.
    """
    left, right, target = view("a", a), view("b", b), None if out is None else view("out", out)
    shape = _result_shape(left.shape, right.shape)
    scaling = Scaling(left, right, scale_a, scale_b)
    product = scaling.product(shape, alpha, beta, target, out_dtype, precision)
    added, function = None if bias is None else view("bias", bias), epilogue_of(epilogue, product.alpha.dtype)
    if added:
        check_bias(added, shape, product.result)
    with open_call(stream, left, right, target, added, *scaling.scales) as call:
        result = Result(call, shape, product.result, out, target, keep_old=product.beta != 0)
        if math.prod(shape):
            tensors = call.input(left), call.input(right), result.tensor, added and call.input(added)
            gemm = Gemm(product, function, *_as_matrices(*tensors))
            (cpu if call.backend == "cpu" else launch).matmul(call, scaling.applied(call, gemm))
        return result.deliver()


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    check_lengths(a=a[-2:], b=b[-2:])
    if not a or not b:
        raise ValueError(f"a has shape {a} and b {b}; expected at least one axis in each")
    if a[-1] != b[-2:][0]:
        raise ValueError(f"a has shape {a} and b {b}; expected b to have {a[-1]} rows, as a has columns")
    batch: list[int] = []
    for left, right in zip_longest(a[-3::-1], b[-3::-1], fillvalue=1):
        if left != right and left != 1 != right:
            raise ValueError(f"a has shape {a} and b {b}; expected batch axes that broadcast")
        batch.insert(0, right if left == 1 else left)
    return (*batch, *a[-2:-1], *b[1:][-1:])


def check_bias(bias: Tensor, shape: tuple[int, ...], result: np.dtype) -> None:
    if bias.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(bias.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"bias has shape {bias.shape}; expected one that broadcasts to the result's, {shape}"
        )
    if rank(bias.dtype) > rank(result):
        raise TypeError(
            f"bias is {bias.dtype}; expected values that the result, {result}, can hold (see out_dtype)"
        )


def _as_matrices(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """With an axis put back where a vector has none, and broadcast over the batch."""
    results = [out, *([bias.broadcast_to(out.shape)] if bias else [])]
    if b.ndim == 1:
        b, results = b.with_axis(1), [tensor.with_axis(tensor.ndim) for tensor in results]
    if a.ndim == 1:
        a, results = a.with_axis(0), [tensor.with_axis(tensor.ndim - 1) for tensor in results]
    a, b = (factor.broadcast_to(results[0].shape[:-2] + factor.shape[-2:]) for factor in (a, b))
    return a, b, results[0], results[1] if bias else None
