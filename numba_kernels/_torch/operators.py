"""Registered operators, and the ways round PyTorch's dispatcher, which takes longer than a whole call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.libraries import TORCH

_PLAIN = Tensor, torch.nn.Parameter  # a subclass may mean anything
_is_compiling, _has_storage = torch.compiler.is_compiling, torch._C._has_storage
_is_under_dynamo = torch._C._dynamo.eval_frame.get_eval_frame_callback  # also between compiled graphs
_is_autocasting, _may_be_transformed = torch._C._is_any_autocast_enabled, TORCH.may_be_transformed


def needs_only_values(first: Any, *others: Any) -> bool:
    """Whether the plain call does all that the operator would. The others may be None."""
    if _is_compiling() or _is_under_dynamo() or _may_be_transformed() or _is_autocasting():
        return False
    if type(first) not in _PLAIN:
        return False
    on_gpu = first.is_cuda
    for tensor in first, *others:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN or not (tensor.is_cuda if on_gpu else tensor.is_cpu):
            return False
        if (tensor.requires_grad and torch.is_grad_enabled()) or tensor.is_nested or not _has_storage(tensor):
            return False
    return True


def register(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    remember: Any = None,
    backward: Any = None,
) -> Callable[..., Any]:
    """Register `numba_kernels::name`, and give a function that calls it only where PyTorch has to see it."""
    operator = torch.library.custom_op(f"numba_kernels::{name}", function, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    if backward:
        operator.register_autograd(backward, setup_context=remember)

    takes_tensors = [each.startswith("Tensor") for each in schema[1 : schema.index(")")].split(", ")]

    def forward(ctx: Any, *inputs: Any) -> Any:
        remember(ctx, inputs, output := function(*inputs))
        return output

    def gradients(ctx: Any, *outputs: Any) -> tuple[Any, ...]:
        return tuple([None if type(each) is list else each for each in backward(ctx, *outputs)])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    with_autograd: Any = type(f"numba_kernels_{name}_", (torch.autograd.Function,), methods)

    def call(*inputs: Any) -> Any:
        if _is_compiling() or _is_under_dynamo() or _may_be_transformed():
            return operator(*inputs)
        needs_gradient = False
        for value, takes_tensor in zip(inputs, takes_tensors, strict=True):
            if isinstance(value, Tensor):
                # Where the schema wants a number, the dispatcher reads it from the tensor.
                if not (takes_tensor and type(value) in _PLAIN and _has_storage(value)) or value.is_meta:
                    return operator(*inputs)
                needs_gradient |= value.requires_grad
        if needs_gradient and torch.is_grad_enabled():
            return with_autograd.apply(*inputs) if backward else operator(*inputs)
        return function(*inputs)

    return call
