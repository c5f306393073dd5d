"""What `torch.func` and forward mode need of an operator. PyTorch's own wrapper gives it neither."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

Rule = Callable[..., Any]


def transformable(name: str, operator: Rule, remember: Any, gradients: Any, tangent: Any, vmap: Rule) -> Any:
    """The operator as an autograd function. `tangent` takes its inputs, and their tangents or None."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if remember:
            remember(ctx, inputs, output)
        ctx.save_for_forward(*(each if isinstance(each, Tensor) else None for each in inputs))
        ctx.constants = tree_map_only(Tensor, lambda _: None, inputs)
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, *outputs: Any) -> tuple[Any, ...]:
        if all(each is None for each in outputs):
            return (None,) * len(ctx.constants)
        if not gradients:
            raise NotImplementedError(f"numba_kernels::{name} has no derivative, so attention has no second")
        return tuple(gradients(ctx, *outputs))

    def jvp(ctx: Any, *tangents: Any) -> Any:
        if not tangent:
            raise NotImplementedError(f"numba_kernels::{name} has no forward-mode derivative; use backward")
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        return tangent([other if tensor is None else tensor for tensor, other in pairs], tangents)

    def forward(*inputs: Any) -> Any:
        return tuple(output) if type(output := operator(*inputs)) is list else output

    functions: tuple[Rule, ...] = forward, setup_context, backward, jvp
    methods = {each.__name__: staticmethod(each) for each in functions}
    return type(f"numba_kernels_{name}_", (torch.autograd.Function,), methods | {"vmap": staticmethod(vmap)})


def bilinear(product: Rule, a: Tensor, b: Tensor, da: Tensor | None, db: Tensor | None) -> Any:
    """The tangent of product(a, b); 0 if neither factor has one."""
    return sum(
        product(left, right) for left, right in ((da, b), (a, db)) if left is not None and right is not None
    )


def in_front(tensor: Tensor, axis: int | None) -> Tensor:
    """With the mapped axis first. A tensor that has none gets one of length 1."""
    return tensor.unsqueeze(0) if axis is None else tensor.movedim(axis, 0)


def with_axes(mapped: Tensor, count: int) -> Tensor:
    """With `count` axes after the mapped one, so that it broadcasts as its members do."""
    return mapped[(slice(None), *[None] * (count + 1 - mapped.ndim))]


def one_by_one(call: Rule, fake: Rule, size: int, axes: Any, inputs: Any) -> Any:
    """`vmap` as a loop, for what one call cannot serve."""

    def members(take: Callable[[Tensor], Tensor]) -> Any:
        return tree_map(
            lambda x, axis: x if axis is None else take(x.movedim(axis, 0)), list(inputs), list(axes)
        )

    if not size:
        member = fake(*members(lambda x: x.new_empty(x.shape[1:])))
        return tree_map(lambda x: x.new_empty((0, *x.shape)), member)
    results = [call(*members(lambda x, n=n: x[n])) for n in range(size)]  # type: ignore[misc]
    return tree_map(lambda *each: torch.stack(each), *results)
