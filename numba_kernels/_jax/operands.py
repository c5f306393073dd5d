"""What the operations share: the checks that are made while JAX traces, and the care of gradients."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.libraries import library_of
from .callbacks import Arrays, Options


def as_arrays(**given: Any) -> Arrays:
    """Without those that are None."""
    arrays: Arrays = {}
    for name, value in given.items():
        try:
            arrays |= {} if value is None else {name: jnp.asarray(value)}
        except (TypeError, ValueError):
            raise TypeError(f"{name} is a {type(value).__name__}; expected a JAX or NumPy array") from None
    return arrays


def as_options(**given: Any) -> Options:
    """They become part of the compiled program, and so cannot be traced."""

    def constant(name: str, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} is traced; expected a plain Python value (see static_argnames)")
        if isinstance(value, list | tuple):
            return tuple(constant(name, each) for each in value)
        return value.item() if isinstance(value, np.ndarray | jax.Array) and not value.ndim else value

    return tuple((name, constant(name, value)) for name, value in given.items())


def refuse_in_place(out: Any, stream: Any, beta: Any = 0) -> None:
    if out is not None or beta != 0:
        raise ValueError("out or beta is given; expected neither, since JAX's arrays cannot be written")
    if stream is not None:
        raise ValueError("stream is given; expected None, since XLA chooses the stream")


def stand_ins(arrays: Any) -> Any:
    """Zeros that take no memory, on which the plain call's checks run."""
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), arrays)


def result_of(shape: tuple[int, ...], dtype: np.dtype, operand: Any) -> Any:
    library_of(operand).check_result_type(dtype)
    return jax.ShapeDtypeStruct(shape, dtype)


def taken_apart(primals: Arrays, differentiable: tuple[str, ...]) -> tuple[Arrays, dict[str, tuple[()]]]:
    """The arrays and, as keys, the names of those whose gradients are wanted."""
    wanted: dict[str, tuple[()]] = {
        name: () for name, each in primals.items() if any(leaf.perturbed for leaf in jax.tree.leaves(each))
    }
    if others := sorted(set(wanted) - set(differentiable)):
        raise ValueError(f"{others[0]} has no gradient in this call; pass it through jax.lax.stop_gradient")
    return jax.tree.map(lambda primal: primal.value, primals), wanted


def or_zeros(cotangent: Any) -> Any:
    is_zero = isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
    return jnp.zeros(cotangent.shape, cotangent.dtype) if is_zero else cotangent


def gradient_for(operand: Any, gradient: Any) -> Any:
    """For an operand that was broadcast, or promoted to complex."""
    gradient = gradient if jnp.iscomplexobj(operand) else gradient.real
    shape = (1,) * (gradient.ndim - operand.ndim) + operand.shape
    spread = tuple(axis for axis, length in enumerate(shape) if length != gradient.shape[axis])
    return (gradient.sum(spread) if spread else gradient).reshape(operand.shape).astype(operand.dtype)


def with_axes(stacked: Any, count: int) -> Any:
    """With `count` axes after the first, so that it broadcasts as its members do."""
    return jnp.expand_dims(stacked, tuple(range(1, count + 2 - stacked.ndim)))
