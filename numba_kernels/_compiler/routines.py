"""Python functions compiled as device functions, once for each set of argument types."""

import inspect
from functools import cache
from typing import Any

from numba.cuda import types

from .arithmetic import settled
from .callables import Emit, F, Rule, builtin
from .pipeline import compile_function


def compiling_rule(function: Any) -> Rule:
    """The rule of a builtin whose own Python body is compiled."""
    compiled = cache(lambda kinds: compile_function(function, kinds, inline=True))

    def rule(*given: Any) -> tuple[Any, Emit]:
        bound = inspect.signature(function).bind(*given)
        bound.apply_defaults()
        omitted = tuple(types.Omitted(default) for default in bound.args[len(given) :])
        result = compiled(tuple(map(settled, given)) + omitted)
        typed = result.signature

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            casts = zip(values, given, typed.args, strict=False)
            values = (
                *(context.cast(builder, *cast) for cast in casts),
                *map(context.get_constant_null, omitted),
            )
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, typed, values)

        return typed.return_type, emit

    return rule


def device_function(function: F) -> F:
    """Like `cuda.jit(device=True)`, but always inlined, in our dialect, and still callable from Python.

    It must not return a register array that it made itself: that storage ends with the call.
    """
    return builtin(compiling_rule(function))(function)
