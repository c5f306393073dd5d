"""Python functions compiled as device functions, once for each set of argument types."""

import inspect
from functools import cache, partial
from typing import Any

from numba.cuda import types

from ..language import Declaration
from ..user_functions import check_storable
from . import quick_division
from .arithmetic import settled
from .callables import Emit, Rule, makes_rule
from .elements import register_type
from .pipeline import compile_function


class _Text:
    """Takes the place of a finished module, so that it is written out once and its many objects can go."""

    functions = ()  # Numba would go through these to set their linkage

    def __init__(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration:
                function.linkage = "linkonce_odr"
        self.text = str(module)

    def __str__(self) -> str:
        return self.text


def _compile_routine(function: Any, kinds: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    """Gives only what a call needs: the signature, the description of the symbol, and the code."""
    result = compile_function(function, kinds, inline=True)
    result.library._module = _Text(result.library._module)
    result.fndesc.typemap = result.fndesc.calltypes = None
    return result.signature, result.fndesc, result.library


@makes_rule("device_function")
def compiling_rule(function: Any) -> Rule:
    """The rule of a builtin whose own Python body is compiled."""
    compiled = cache(partial(_compile_routine, function))

    def rule(*given: Any) -> tuple[Any, Emit]:
        bound = inspect.signature(function).bind(*given)
        bound.apply_defaults()
        omitted = tuple(types.Omitted(default) for default in bound.args[len(given) :])
        typed, description, library = compiled(tuple(map(settled, given)) + omitted)

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            casts = zip(values, given, typed.args, strict=False)
            values = (
                *(context.cast(builder, *cast) for cast in casts),
                *map(context.get_constant_null, omitted),
            )
            context.add_linking_libs([library])
            return context.call_internal(builder, description, typed, values)

        return typed.return_type, emit

    return rule


@makes_rule("user_function")
def _user_function(user: Any, declaration: Declaration) -> Rule:
    """The result is converted to the type that the kernel wants, and an error names the function."""
    compiled = compiling_rule(*declaration.details)

    def rule(*given: Any) -> tuple[Any, Emit]:
        before = quick_division.is_wanted.set(user.role == "epilogue")
        try:
            returned, emit = compiled(*given)
            check_storable(returned, user.result)
        except Exception as error:
            raise user.blame(error) from None
        finally:
            quick_division.is_wanted.reset(before)
        result = register_type(user.result)
        return result, lambda context, builder, *values: context.cast(
            builder, emit(context, builder, *values), returned, result
        )

    return rule
