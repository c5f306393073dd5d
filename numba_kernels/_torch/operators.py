"""Registered operators, and the ways round PyTorch's dispatcher, which takes longer than a whole call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._runtime.libraries import TORCH
from .operands import refuse_derivatives
from .sharding import Axes, is_distributed, on_shards
from .transforms import one_by_one, transformable

_PLAIN = Tensor, torch.nn.Parameter  # a subclass may mean anything
_FUNCTIONALIZE = torch._C._functorch.TransformType.Functionalize
_is_compiling, _has_storage = torch.compiler.is_compiling, torch._C._has_storage
_is_under_dynamo = torch._C._dynamo.eval_frame.get_eval_frame_callback  # also between compiled graphs
_is_autocasting, _may_be_transformed = torch._C._is_any_autocast_enabled, TORCH.may_be_transformed


def needs_only_values(*tensors: Any) -> bool:
    """Whether the plain call does all that the operator would, for these tensors or None.

    On the CPU the time that this saves would not show.
    """
    if _is_compiling() or _is_under_dynamo() or _may_be_transformed() or _is_autocasting():
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN or not tensor.is_cuda:
            return False
        if tensor.requires_grad and torch.is_grad_enabled():
            return False
    return True


def are_plain(*tensors: Any) -> bool:
    """`needs_only_values`, but for the gradients."""
    if _is_compiling() or _is_under_dynamo() or _may_be_transformed() or _is_autocasting():
        return False
    return all(tensor is None or (type(tensor) in _PLAIN and tensor.is_cuda) for tensor in tensors)


def register(
    name: str,
    schema: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    remember: Any = None,
    backward: Any = None,
    *,
    flops: Callable[..., int],
    tangent: Any = None,
    batched: Callable[..., Any] = lambda size, mapped, inputs: None,
    axes: Callable[..., Axes] = lambda *inputs: Axes(),
) -> Callable[..., Any]:
    """Register `numba_kernels::name`, and give a function that calls it only where PyTorch has to see it.

    `batched` serves `vmap` by one call, with the mapped axis first in its results, or gives None.
    """
    operator = torch.library.custom_op(f"numba_kernels::{name}", function, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    if backward:
        operator.register_autograd(backward, setup_context=remember)
    count: Any = register_flop_formula(getattr(torch.ops.numba_kernels, name), get_raw=True)
    count(lambda *inputs, out_val: flops(*inputs))

    kinds, names = zip(*(each.split() for each in schema[1 : schema.index(")")].split(", ")), strict=True)
    takes_tensors = [kind.startswith("Tensor") for kind in kinds]

    def refuse_lost_gradients(inputs: Any) -> None:
        """A transform hides from the wrappers that a number, or a tensor in a list, needs one."""
        for kind, argument, value in zip(kinds, names, inputs, strict=True):
            if kind not in ("Tensor", "Tensor?"):
                refuse_derivatives(**{argument: value})

    def forward(ctx: Any, *inputs: Any) -> Any:
        remember(ctx, inputs, output := function(*inputs))
        return output

    def gradients(ctx: Any, *outputs: Any) -> tuple[Any, ...]:
        return tuple([None if type(each) is list else each for each in backward(ctx, *outputs)])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    with_autograd: Any = type(f"numba_kernels_{name}_", (torch.autograd.Function,), methods)

    def vmap(info: Any, mapped: Any, *inputs: Any) -> tuple[Any, int]:
        refuse_lost_gradients(inputs)
        found = batched(info.batch_size, mapped, inputs) if info.batch_size else None
        found = one_by_one(call, fake, info.batch_size, mapped, inputs) if found is None else found
        return tuple(found) if type(found) is list else found, 0

    operator.register_vmap(vmap)
    with_rules = transformable(name, operator, remember, backward and gradients, tangent, vmap)

    @torch.compiler.allow_in_graph  # since Dynamo does not look into a function that has a forward-mode rule
    def transformed(*inputs: Any) -> Any:
        refuse_lost_gradients(inputs)
        top = torch._C._functorch.peek_interpreter_stack()
        if top and top.key() == _FUNCTIONALIZE and torch.autograd.forward_ad._current_level < 0:
            return operator(*inputs)  # that transform takes no autograd function
        return with_rules.apply(*inputs)

    def seen(*inputs: Any) -> Any:
        if is_distributed(inputs):
            return on_shards(call, inputs, axes(*inputs))
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return transformed(*inputs)
        return operator(*inputs)

    def call(*inputs: Any) -> Any:
        if _is_compiling() or _is_under_dynamo() or _may_be_transformed():
            return seen(*inputs)
        needs_gradient = False
        for value, takes_tensor in zip(inputs, takes_tensors, strict=True):
            if isinstance(value, Tensor):
                # Where the schema wants a number, the dispatcher reads it from the tensor.
                if not (takes_tensor and type(value) in _PLAIN and _has_storage(value)) or value.is_meta:
                    return seen(*inputs)
                needs_gradient |= value.requires_grad
        if needs_gradient and torch.is_grad_enabled():
            return with_autograd.apply(*inputs) if backward else operator(*inputs)
        return function(*inputs)

    return call
