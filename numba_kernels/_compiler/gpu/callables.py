"""The one way in which our functions enter Numba: a Python function plus a rule that types and emits it.

The Python function stays an ordinary one. Its body is what the simulator runs.
"""

import inspect
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.core.errors import TypingError
from numba.cuda.core.imputils import lower_constant
from numba.cuda.datamodel import models
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import register_model
from numba.cuda.typing import signature
from numba.cuda.typing.typeof import typeof_impl

from ..language import F, declaration_of, is_static
from ..user_functions import UserFunctionError
from .values import Static

Emit = Callable[..., Any]  # (context, builder, *values) -> value, or None for no result
Rule = Callable[..., tuple[Any, Emit]]  # (*argument types) -> result type, emit

i8, i16, i32, i64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
f32, f64 = ir.FloatType(), ir.DoubleType()


class Builtin(types.Callable, types.Dummy):
    """The Numba type of such a function."""

    def __init__(self, function: Callable[..., Any], rule: Rule) -> None:
        self.function, self.rule = function, rule
        self.typed: dict[tuple[Any, ...], Any] = {}
        super().__init__(function.__qualname__)

    @property
    def key(self) -> Any:
        return self.function, self.rule

    @cached_property
    def parameters(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def get_call_type(self, context: Any, args: Any, kws: dict[str, Any]) -> Any:
        parameters = self.parameters
        try:
            bound = parameters.bind(*args, **kws)
        except TypeError as error:
            raise TypingError(f"{self.name}: {error}") from None
        last = max((n for n, name in enumerate(parameters.parameters) if name in bound.arguments), default=0)
        for skipped in list(parameters.parameters.values())[:last]:
            bound.arguments.setdefault(skipped.name, types.Omitted(skipped.default))
        if bound.args not in self.typed:
            try:
                result, emit = self.rule(*bound.args)
            except UserFunctionError:
                raise
            except (TypeError, ValueError) as error:
                raise TypingError(f"{self.name}: {error}") from None

            def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
                value = emit(context, builder, *values)
                return context.get_dummy_value() if value is None else value

            cuda_target.target_context.insert_func_defn([(lower, (self, bound.args), bound.args)])
            self.typed[bound.args] = signature(result, *bound.args)
        typed = self.typed[bound.args]
        if kws:  # Numba needs the names to put keyword arguments in order
            given = list(parameters.parameters.values())[: last + 1]
            return typed.replace(pysig=parameters.replace(parameters=given))
        return typed

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, typed: Any) -> Any:
        return self, typed.args


class Method(types.Callable):
    """A builtin bound to the value of type `this`, which it carries along."""

    def __init__(self, builtin: Builtin, this: Any) -> None:
        self.builtin, self.receiver = builtin, this
        super().__init__(f"{builtin.name} of {this}")

    @property
    def key(self) -> Any:
        return self.builtin, self.receiver

    def get_call_type(self, context: Any, args: Any, kws: dict[str, Any]) -> Any:
        if kws:
            raise TypingError(f"{self.builtin.name} takes no keyword arguments in a kernel")
        typed = self.builtin.get_call_type(context, (self.receiver, *args), {})
        return signature(typed.return_type, *args, recvr=self.receiver)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, typed: Any) -> Any:
        return self.builtin.get_impl_key(typed)


register_model(Builtin)(models.OpaqueModel)
register_model(Method)(lambda manager, method: manager.lookup(method.receiver))
lower_constant(Builtin)(lambda context, builder, kind, value: context.get_dummy_value())

_RULES: dict[str, Callable[..., Rule]] = {}


def makes_rule(name: str) -> Callable[[F], F]:
    """The decorated function gets the details of a `declared(name, ...)`, and gives its rule."""
    return lambda make: _RULES.setdefault(name, make)  # type: ignore[return-value]


def is_rule(name: str) -> Callable[[F], F]:
    """The decorated function is the rule of a `declared(name)`."""

    def register(rule: F) -> F:
        _RULES[name] = lambda: rule
        return rule

    return register


@cache
def builtin_of(function: Any) -> Builtin:
    name, details, _ = function._declaration
    return Builtin(function, _RULES[name](*details))


_type_of_class, _type_of_object = typeof_impl.dispatch(type), typeof_impl.dispatch(object)


@typeof_impl.register(object)
@typeof_impl.register(type)
def _type_of(value: Any, purpose: Any) -> Any:
    if declaration_of(value):
        return builtin_of(value)
    if is_static(value):
        return type_of_callable(value) if callable(value) else Static(value)
    return (_type_of_class if isinstance(value, type) else _type_of_object)(value, purpose)


def type_of_callable(static: Any) -> Builtin:
    """For a compile-time value that a kernel calls: a user's function."""
    return builtin_of(static.declared)
