"""What the operators share: checks, autocast and types."""

from typing import Any

import torch
from torch import Tensor

from .. import _dtypes
from .._runtime import check_product


def prepared(**tensors: Any) -> list[Tensor]:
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
