"""The grouped product. Each of its two forms has its gradients in the other."""

from typing import Any

import torch
from torch import Tensor

from .. import _gemm
from .matmul import SLOPES, check_epilogue
from .operands import checked_operands, gradient_for, product_type, refuse_tangents
from .operators import register


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    epilogue: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str = "ieee",
) -> Tensor:
    """`nk.grouped_matmul`, with gradients for `a`, `b` and `bias`. A scaled product has none.

    `epilogue` is "relu", "gelu" or "silu". Its input is not stored, so the backward pass forms it again.
    """
    check_epilogue(epilogue)
    a, b, *added = checked_operands(a=a, b=b) if bias is None else checked_operands(a=a, b=b, bias=bias)
    if not isinstance(offsets, Tensor):
        raise TypeError(f"offsets is a {type(offsets).__name__}; expected a torch.Tensor")
    if scale_a is not None or scale_b is not None:
        refuse_tangents(scale_a=scale_a, scale_b=scale_b)
        given = {"a": a, "b": b, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
        for name, tensor in given.items():
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
            if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} requires a gradient; expected none in a scaled product")
    return _grouped(
        a, b, offsets, added[0] if added else None, scale_a, scale_b, epilogue, out_dtype, precision
    )


def _product(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    epilogue: str | None,
    out_dtype: torch.dtype | None,
    precision: str,
) -> Tensor:
    options: dict[str, Any] = {"bias": bias, "scale_a": scale_a, "scale_b": scale_b, "out_dtype": out_dtype}
    function = SLOPES.get(epilogue or "", epilogue)
    return _gemm.grouped_matmul(a, b, offsets, epilogue=function, precision=precision, **options)


def _fake(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Any,
    scale_a: Any,
    scale_b: Any,
    epilogue: Any,
    out_dtype: Any,
    precision: str,
) -> Tensor:
    groups, is_plain = (offsets.shape[0] - 1,) * (b.ndim == 2), scale_a is None and scale_b is None
    dtype = product_type(a, b, out_dtype) if is_plain else out_dtype or torch.bfloat16
    return a.new_empty((*groups, a.shape[0], b.shape[-1]), dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.epilogue, ctx.out_dtype, ctx.precision = inputs[6:]
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_tangents(grad=grad)
    a, b, offsets, bias = ctx.saved_tensors
    if ctx.epilogue in SLOPES:
        raise NotImplementedError(
            "grouped_matmul has no second derivative through an epilogue; apply it apart"
        )
    if ctx.epilogue:
        grad = grad * _grouped(
            a, b, offsets, bias, None, None, ctx.epilogue + "'", ctx.out_dtype, ctx.precision
        )

    def product(left: Tensor, right: Tensor) -> Tensor:
        return _grouped(left, right, offsets, None, None, None, None, None, ctx.precision)

    found: list[Tensor | None] = [None] * 9
    if ctx.needs_input_grad[0]:
        da = product(grad, b.mH) if b.ndim == 3 else product(b.conj(), grad.mT).mT
        found[0] = gradient_for(a.shape, a.dtype, da)
    if ctx.needs_input_grad[1]:
        found[1] = gradient_for(b.shape, b.dtype, product(a.mH, grad))
    if ctx.needs_input_grad[3]:
        by_rows = product(grad.new_ones(1, len(grad)), grad) if b.ndim == 3 else grad
        found[3] = gradient_for(bias.shape, bias.dtype, by_rows.sum(1))
    return tuple(found)


_SCHEMA = (
    "(Tensor a, Tensor b, Tensor offsets, Tensor? bias, Tensor? scale_a, Tensor? scale_b, str? epilogue, "
    "ScalarType? out_dtype, str precision) -> Tensor"
)
_grouped = register("grouped_matmul", _SCHEMA, _product, _fake, _remember, _backward)
