"""The dense product."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from .. import _gemm
from .operands import checked_operands, gradient_for, product_type, refuse_tangents
from .operators import needs_only_values, register

_HALF_ROOT_2, _BELL_HEIGHT = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


def _relu_slope(x: Any) -> Any:
    return 0.0 if x <= 0 else 1.0


def _gelu_slope(x: Any) -> Any:
    return 0.5 * math.erfc(-_HALF_ROOT_2 * x) + _BELL_HEIGHT * x * math.exp(-0.5 * x * x)


def _silu_slope(x: Any) -> Any:
    small = math.exp(-abs(x))
    sigmoid = (small if x < 0 else 1) / (1 + small)
    return sigmoid * (1 + x * (1 - sigmoid))


SLOPES = {"relu'": _relu_slope, "gelu'": _gelu_slope, "silu'": _silu_slope}


def check_epilogue(epilogue: Any) -> None:
    if epilogue not in (None, "relu", "gelu", "silu"):
        raise ValueError(
            f"epilogue is {epilogue!r}; expected 'relu', 'gelu' or 'silu', whose slopes are known"
        )


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: complex = 1,
    bias: Tensor | None = None,
    epilogue: str | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str = "ieee",
) -> Tensor:
    """`nk.matmul`, with gradients for `a`, `b` and `bias`.

    `epilogue` is "relu", "gelu" or "silu". Its input is not stored, so the backward pass forms it again.
    """
    if epilogue is not None:
        check_epilogue(epilogue)
    if type(alpha) in (int, float) and needs_only_values(a, b, bias):
        if bias is epilogue is out_dtype is None and precision == "ieee" and alpha == 1:
            return _gemm.matmul(a, b)  # each option that is passed costs a tenth of a microsecond
        return _product(a, b, bias, alpha, epilogue, out_dtype, precision)
    a, b, *added = checked_operands(a=a, b=b) if bias is None else checked_operands(a=a, b=b, bias=bias)
    return _matmul(a, b, added[0] if added else None, alpha, epilogue, out_dtype, precision)


def _product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    alpha: Number,
    epilogue: str | None,
    out_dtype: torch.dtype | None,
    precision: str,
) -> Tensor:
    function = SLOPES.get(epilogue or "", epilogue)
    return _gemm.matmul(
        a, b, alpha=alpha, bias=bias, epilogue=function, out_dtype=out_dtype, precision=precision
    )


def _fake(
    a: Tensor, b: Tensor, bias: Any, alpha: Any, epilogue: Any, out_dtype: Any, precision: str
) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), dtype=product_type(a, b, out_dtype))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, ctx.alpha, ctx.epilogue, ctx.out_dtype, ctx.precision = inputs
    ctx.save_for_backward(a, b, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_tangents(grad=grad)
    a, b, bias = ctx.saved_tensors
    if ctx.epilogue in SLOPES:
        raise NotImplementedError("matmul has no second derivative through an epilogue; apply it apart")
    if ctx.epilogue:
        grad = grad * _matmul(a, b, bias, ctx.alpha, ctx.epilogue + "'", ctx.out_dtype, ctx.precision)
    dbias = gradient_for(bias.shape, bias.dtype, grad) if ctx.needs_input_grad[2] else None

    def product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
        alpha = ctx.alpha.conjugate() if isinstance(ctx.alpha, complex) else ctx.alpha
        return gradient_for(
            like.shape, like.dtype, _matmul(left, right, None, alpha, None, None, ctx.precision)
        )

    left, right = a, b
    if b.ndim == 1:
        right, grad = b.unsqueeze(-1), grad.unsqueeze(-1)
    if a.ndim == 1:
        left, grad = a.unsqueeze(0), grad.unsqueeze(-2)
    if right.ndim == 2:  # a shared weight: its sum over the batch becomes part of the product
        left, grad = left.flatten(0, -2), grad.flatten(0, -2)
    da = product(grad, right.mH, left).reshape(a.shape) if ctx.needs_input_grad[0] else None
    db = product(left.mH, grad, right).reshape(b.shape) if ctx.needs_input_grad[1] else None
    return da, db, dbias, None, None, None, None


_SCHEMA = (
    "(Tensor a, Tensor b, Tensor? bias, Scalar alpha, str? epilogue, ScalarType? out_dtype, str precision)"
    " -> Tensor"
)
_matmul = register("matmul", _SCHEMA, _product, _fake, _remember, _backward)
