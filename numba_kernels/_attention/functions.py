"""Masks and biases on the host: functions of (batch, head, i, j, *args). An array becomes one too."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import UserFunction
from .._runtime import Shape, Tensor, as_index, as_int32, as_int64, as_scalar, check_lengths, view
from .kernels.features import Array


def _read(batch: Any, head: Any, i: Any, j: Any, array: Any) -> Any:
    return array[batch, head, i, j]


def tile_loop(function: Any) -> Any:
    """For the CPU: evaluates a function over a tile."""

    def loop(out: Any, batch: int, head: int, query: int, key: int, args: Any) -> None:
        for h, i, j in np.ndindex(out.shape):
            out[h, i, j] = function(batch, head + h, query + i, key + j, *args)

    return loop


@dataclass(frozen=True)
class Function:
    """`args` has NumPy scalars, and the names of tensors."""

    compiled: UserFunction
    args: tuple[Any, ...]
    is_array: bool
    varies: tuple[bool, bool]  # whether it can differ from batch entry to batch entry, and from head to head

    def values(self, tensors: dict[str, Tensor], shape: Shape) -> list[Any]:
        found = [tensors[arg] if isinstance(arg, str) else arg for arg in self.args]
        return [found[0].broadcast_to(shape)] if self.is_array else found


def _argument(name: str, value: Any, dtype: np.dtype, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, bool | np.bool_):
        return np.bool_(value)
    if isinstance(value, numbers.Integral):
        return as_int32(value) if -(2**31) <= as_index(value) < 2**31 else as_int64(value)
    if isinstance(value, numbers.Real):
        return as_scalar(dtype, value)
    tensors[name] = tensor = view(name, value)
    check_lengths(**{name: tensor.shape})
    if not tensor.size or tensor.dtype.kind == "c":
        raise ValueError(
            f"{name} is {tensor.dtype} of shape {tensor.shape}; expected a number, or an array of real ones"
        )
    return name


def function_of(
    name: str, given: Any, args: Any, shape: Shape | None, dtype: np.dtype, tensors: dict[str, Tensor]
) -> Function | None:
    """The caller's `mask` or `bias`. Its arrays go into `tensors`. With no `shape`, it cannot be an array."""
    result = _dtypes.bool_ if name == "mask" else dtype
    if not isinstance(args, tuple | list) or (args and not callable(given)):
        raise TypeError(
            f"{name}_args is a {type(args).__name__}; expected a tuple, and {name} to be a function"
        )
    if given is None:
        return None
    if callable(given):
        values = tuple(_argument(f"{name}_args[{n}]", arg, dtype, tensors) for n, arg in enumerate(args))
        # An array with no axes is a number that the kernel reads itself, so the host need not wait for it.
        boxed = {n: arg for n, arg in enumerate(values, 4) if isinstance(arg, str) and not tensors[arg].ndim}
        for arg in boxed.values():
            tensors[arg] = tensors[arg].as_vector()
        compiled = UserFunction(name, given, (None,) * (4 + len(values)), result, tuple(boxed))
        varies = compiled.reads(0), compiled.reads(1)
        return Function(compiled, values, False, varies)
    if shape is None:
        raise TypeError(f"{name} is a {type(given).__name__}; for packed sequences, expected a function")
    tensors[name] = tensor = view(name, given)
    if (tensor.dtype != _dtypes.bool_) if name == "mask" else _dtypes.widened(tensor.dtype).kind != "f":
        raise TypeError(
            f"{name} is {tensor.dtype}; expected {'bool' if name == 'mask' else 'floats'}, or a function"
        )
    if tensor.ndim > 4 or any(n not in (1, m) for n, m in zip(tensor.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} has shape {tensor.shape}; expected one that broadcasts to {shape}")
    batch, head = map(bool, tensor.broadcast_to(shape).strides[:2])
    return Function(UserFunction(name, _read, (None,) * 5, result), (name,), True, (batch, head))


def argument_of(value: Any) -> Any:
    """On the host: a tensor or a NumPy scalar, as a user's function gets it."""
    if not isinstance(value, Tensor):
        return value
    return Array(value, tuple(map(as_int32, value.shape)), tuple(map(as_int64, value.steps)))
