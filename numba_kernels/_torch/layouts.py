"""Results that lie in memory as an operand does, so that a model's transposes around a call cost no copy.

An order names a tensor's axes from the outermost in memory to the innermost, as "0213". The last axis always
stays last, and "" stands for a contiguous tensor.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false


def order_of(tensor: Tensor) -> str:
    if tensor.is_contiguous():
        return ""
    if len(steps := tensor.stride()) == 4:  # the usual cases, quickly
        if steps[0] >= steps[1] >= steps[2] > 0:
            return ""
        if steps[0] >= steps[2] > steps[1] > 0:
            return "0213"
    return _sorted_axes(tensor, bool)


def _sorted_axes(tensor: Tensor, holds: Callable[[Any], bool]) -> str:
    """A tensor that was broadcast has no order to follow."""
    steps, order = tensor.stride(), list[int]()
    long = [axis for axis, length in enumerate(tensor.shape[:-1]) if not holds(length == 1)]
    if any(holds(steps[axis] == 0) for axis in long):
        return ""
    for axis in long:
        order.insert(sum(not holds(steps[axis] > steps[other]) for other in order), axis)
    if order == long:
        return ""
    return "".join(str(order[long.index(axis)] if axis in long else axis) for axis in range(tensor.ndim))


def _undoing(order: str) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def restored(stored: Tensor, order: str) -> Tensor:
    """From a tensor whose axes are in `order`, the view that has them in their own."""
    if order == "0213":
        return stored.transpose(1, 2)
    return stored.permute(_undoing(order)) if order else stored


def fake_like(tensor: Tensor, shape: Any, dtype: Any) -> Tensor:
    """What a compiler must expect of a result that follows `tensor`, whose lengths may be unknown."""
    order = _sorted_axes(tensor, guard_or_false)
    return restored(
        tensor.new_empty([shape[int(axis)] for axis in order] or shape, dtype=dtype), order
    ).detach()
