"""What the operators share: checks, autocast and types."""

from typing import Any

import torch
from torch import Tensor

from .. import _dtypes
from .._runtime import check_product


def checked_operands(**tensors: Any) -> list[Tensor]:
    """An operator's main operands, in autocast's type where that is on."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} is a {_kind(tensor)}; expected a dense torch.Tensor")
        if tensor.device != first.device:
            found = f"{first_name} is on {first.device} and {name} on {tensor.device}"
            raise ValueError(f"{found}; expected them on one device")
    place = first.device.type
    if place not in ("cpu", "cuda") or not torch.is_autocast_enabled(place):
        return list(tensors.values())
    dtype = torch.get_autocast_dtype(place)
    eligible = (torch.float16, torch.bfloat16, torch.float32)
    return [tensor.to(dtype) if tensor.dtype in eligible else tensor for tensor in tensors.values()]


class _NoTangent(torch.autograd.Function):
    """PyTorch calls `jvp` exactly where a tensor has a tangent, however its transforms are nested."""

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, tensor: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[str, Tensor], output: Tensor) -> None:
        ctx.operand = inputs[0]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise NotImplementedError(
            f"{ctx.operand} has a tangent, but numba_kernels has no forward-mode derivative for it "
            "(jvp, jacfwd, forward_ad); use backward or torch.autograd.grad"
        )


def refuse_tangents(**operands: Any) -> None:
    """For operands that have no forward-mode rule: PyTorch would take their part of the tangent for zero."""
    if torch.autograd.forward_ad._current_level >= 0:
        _probe(operands)


@torch.compiler.disable  # which would leave out a function whose result is not used
def _probe(operands: dict[str, Any]) -> None:
    for name, operand in operands.items():
        if isinstance(operand, Tensor):
            _NoTangent.apply(name, operand)


def refuse_derivatives(**options: Any) -> None:
    """For options that get no gradient. One may be a tensor, or a list that holds some."""
    for name, value in options.items():
        if isinstance(value, (tuple, list)):
            refuse_derivatives(**{f"{name}[{n}]": item for n, item in enumerate(value)})
        elif isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient; expected none, since this call gives it none")
    refuse_tangents(**options)


def _kind(value: Any) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return "nested tensor" if value.is_nested else f"{value.layout} tensor"


def product_type(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    product = check_product(_dtypes.parse(a.dtype), _dtypes.parse(b.dtype), (), 1, 0, None, out_dtype, "ieee")
    return getattr(torch, product.result.name)


def gradient_for(shape: Any, dtype: torch.dtype, gradient: Tensor) -> Tensor:
    """For an operand that was broadcast, or promoted to complex."""
    return (gradient if dtype.is_complex else gradient.real).sum_to_size(shape).to(dtype)
