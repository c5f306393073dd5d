"""The dense product."""

import math
import string
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from .. import _gemm
from .._gemm import epilogues
from .operands import checked_operands, gradient_for, product_type
from .operators import needs_only_values, register
from .sharding import Axes
from .transforms import bilinear, in_front, with_axes

SLOPES = {name + "'": slope for name, slope in epilogues.SLOPES.items()}  # an operator takes only names


def check_epilogue(epilogue: Any) -> None:
    if epilogue not in (None, "relu", "gelu", "silu"):
        raise ValueError(
            f"epilogue is {epilogue!r}; expected 'relu', 'gelu' or 'silu', whose slopes are known"
        )


def slope_of(epilogue: str) -> str:
    if epilogue in SLOPES:
        raise NotImplementedError("a product has no second derivative through an epilogue; apply it apart")
    return epilogue + "'"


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


def _shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])


def _fake(
    a: Tensor, b: Tensor, bias: Any, alpha: Any, epilogue: Any, out_dtype: Any, precision: str
) -> Tensor:
    return a.new_empty(_shape(a, b), dtype=product_type(a, b, out_dtype))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, ctx.alpha, ctx.epilogue, ctx.out_dtype, ctx.precision = inputs
    ctx.save_for_backward(a, b, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, bias = ctx.saved_tensors
    if ctx.epilogue:
        grad = grad * _matmul(a, b, bias, ctx.alpha, slope_of(ctx.epilogue), ctx.out_dtype, ctx.precision)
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


def _tangent(inputs: Any, tangents: Any) -> Tensor:
    (a, b, bias, alpha, epilogue, *options), (da, db, dbias, *_) = inputs, tangents
    total = bilinear(lambda x, y: _matmul(x, y, None, alpha, None, *options), a, b, da, db)
    if dbias is not None:
        total = total + dbias.expand(_shape(a, b)).to(product_type(a, b, options[0]))
    return total * _matmul(a, b, bias, alpha, slope_of(epilogue), *options) if epilogue else total


def _batched(size: int, mapped: Any, inputs: Any) -> Tensor | None:
    a, b = in_front(inputs[0], mapped[0]), in_front(inputs[1], mapped[1])
    bias = None if inputs[2] is None else in_front(inputs[2], mapped[2])
    if min(a.ndim, b.ndim) < 2 or mapped[3] is not None:
        return None
    # A vector becomes a matrix, and the bias gets the result's new axis too.
    gained = [-1] * (b.ndim == 2) + [-2] * (a.ndim == 2)
    b = b.unsqueeze(-1) if b.ndim == 2 else b
    rank = max(a.ndim, b.ndim) - 1
    if bias is not None:
        bias = with_axes(bias, rank - len(gained))
        for axis in gained:
            bias = bias.unsqueeze(axis)
    a = a.expand(size, *a.shape[1:]) if mapped[1] is None else a
    out = _matmul(with_axes(a, rank), with_axes(b, rank), bias, *inputs[3:])
    return out.squeeze(tuple(gained))


def _axes(a: Tensor, b: Tensor, bias: Any, alpha: Any, epilogue: Any, *options: Any) -> Axes:
    batch, m, n = string.ascii_uppercase, "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    k = "k" if bias is None and epilogue is None else "."  # or the results would not simply add up
    return Axes((batch + m + k, batch + k + n, batch + m + n), (batch + m + n,))


_SCHEMA = (
    "(Tensor a, Tensor b, Tensor? bias, Scalar alpha, str? epilogue, ScalarType? out_dtype, str precision)"
    " -> Tensor"
)
_matmul: Any = register(
    "matmul",
    _SCHEMA,
    _product,
    _fake,
    _remember,
    _backward,
    flops=lambda a, b, *options: 2 * math.prod(_shape(a, b)) * a.shape[-1],
    tangent=_tangent,
    batched=_batched,
    axes=_axes,
)
