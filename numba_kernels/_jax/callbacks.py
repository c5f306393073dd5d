"""A plain call as a step of an XLA program, which lends it the operands, the results and the stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.experimental.buffer_callback import buffer_callback

from .._runtime import dlpack
from .._runtime.libraries import Lent
from .._runtime.settings import chosen, using

Arrays = dict[str, Any]  # each an array or a tuple of arrays
Options = tuple[tuple[str, Any], ...]  # whose values must be hashable


@dataclass(frozen=True)
class _Step:
    """Equal steps share a compiled program, so a call outside `jit` compiles only once."""

    function: Callable[..., Any]
    options: Options
    choice: tuple[Any, ...]  # XLA's threads know nothing of `nk.using`

    def __call__(self, context: Any, results: Arrays, operands: Arrays) -> None:
        lent = jax.tree.map(lambda buffer: Lent(dlpack.read(buffer)), operands | results)
        stream = None if jax.tree.leaves(lent)[0].tensor.device is None else context.stream
        backend, arch, kernels = self.choice
        with using(backend, arch, dict(kernels)):
            self.function(**lent, **dict(self.options), stream=stream)


def call_back(function: Callable[..., Any], operands: Arrays, results: Arrays, options: Options) -> Arrays:
    """`function` gets all three as keywords, and has to write the results, of which these are the shapes."""
    backend, arch, kernels = chosen()
    step = _Step(function, options, (backend, arch, tuple(dict(kernels or {}).items())))
    found: Arrays = buffer_callback(step, results)(operands)
    return found


def mappable(call: Callable[[Arrays], Any], together: Callable[[int, Arrays], Any], operands: Arrays) -> Any:
    """`call(operands)`. Under `vmap`, `together` serves all the members, or gives None to have a loop.

    It gets their number, and operands with the members along a first axis, of length 1 if they share one.
    """
    wrapped = custom_vmap(call)

    @wrapped.def_vmap
    def _rule(size: int, is_mapped: list[Arrays], arrays: Arrays) -> Any:
        stacked = jax.tree.map(lambda x, has: x if has else x[None], arrays, is_mapped[0])

        def member(n: Any) -> Any:
            return wrapped(jax.tree.map(lambda x: x[0] if len(x) == 1 else x[n], stacked))

        if not size:
            shapes = jax.eval_shape(call, jax.tree.map(lambda x: like(x, x.shape[1:]), stacked))
            found = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), shapes)
        elif (found := together(size, stacked)) is None:
            found = jax.lax.map(member, jnp.arange(size))
        return found, jax.tree.map(lambda _: True, found)

    return wrapped(operands)


def like(array: Any, shape: Any = None) -> Any:
    return jax.ShapeDtypeStruct(array.shape if shape is None else shape, array.dtype)
