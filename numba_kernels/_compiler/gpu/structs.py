"""Classes in kernels: `static` ones live at compile time, a `struct` bundles run-time values."""

import dataclasses
import inspect
from functools import cache
from typing import Any

import numpy as np
from numba.cuda import cgutils, types
from numba.cuda.datamodel import models
from numba.cuda.extending import infer_getattr, lower_getattr_generic, register_model
from numba.cuda.typing.templates import AttributeTemplate

from ..freezing import mark_of
from ..language import is_static
from .arithmetic import settled
from .callables import Builtin, Emit, Method, Rule, makes_rule, type_of_callable
from .routines import compiling_rule
from .values import Named, Static


@cache
def _method(function: Any) -> Builtin:
    return Builtin(function, compiling_rule(function))


def method_of(owner: type, name: str, this: Any) -> Method | None:
    function = getattr(owner, name, None)
    return Method(_method(inspect.unwrap(function)), this) if inspect.isfunction(function) else None


def constant_type(value: Any) -> Any:
    """The type of a compile-time attribute."""
    if isinstance(value, tuple):
        return types.Tuple([constant_type(item) for item in value])
    return types.literal(value) if isinstance(value, int | str) else Static(value)


def constant_value(context: Any, builder: Any, kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [constant_value(context, builder, item) for item in kind])
    if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral):
        return context.get_constant(types.unliteral(kind), kind.literal_value)
    return context.get_constant_null(kind)


def declare_attributes(kind: type, resolve: Any) -> None:
    """`resolve(type, name)` gives a `Method`, the type of a constant, or None."""

    @infer_getattr
    class Attributes(AttributeTemplate):
        key = kind

        def generic_resolve(self, this: Any, name: str) -> Any:
            return resolve(this, name)

    @lower_getattr_generic(kind)
    def lower(context: Any, builder: Any, this: Any, value: Any, name: str) -> Any:
        if isinstance(this, Struct) and name in this.fields:
            return builder.extract_value(value, list(this.fields).index(name))
        found = resolve(this, name)
        return value if isinstance(found, Method) else constant_value(context, builder, found)


def _static_attribute(this: Static, name: str) -> Any:
    if isinstance(this.value, np.dtype) or not hasattr(this.value, name):
        return None
    value = getattr(this.value, name)
    if is_static(value) and callable(value):
        return type_of_callable(value)
    return method_of(type(this.value), name, this) or constant_type(value)


class Struct(Named):
    def __init__(self, cls: Any, kinds: tuple[Any, ...]) -> None:
        self.cls = cls
        self.fields = {field.name: kind for field, kind in zip(dataclasses.fields(cls), kinds, strict=True)}
        super().__init__(f"{cls.__name__}{mark_of(cls)}({', '.join(map(str, kinds))})")

    @property
    def key(self) -> Any:
        return self.cls, self.name

    def attribute(self, name: str) -> Any:
        return self.fields[name]


@register_model(Struct)
class _StructModel(models.StructModel):
    def __init__(self, manager: Any, kind: Struct) -> None:
        super().__init__(manager, kind, list(kind.fields.items()))


def _struct_attribute(this: Struct, name: str) -> Any:
    return this.fields[name] if name in this.fields else method_of(this.cls, name, this)


declare_attributes(Static, _static_attribute)
declare_attributes(Struct, _struct_attribute)


@makes_rule("struct")
def _constructor(cls: type) -> Rule:
    def construct(*given: Any) -> tuple[Any, Emit]:
        kind = Struct(cls, tuple(map(settled, given)))

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            casts = zip(values, given, kind.fields.values(), strict=True)
            return cgutils.make_anonymous_struct(builder, [context.cast(builder, *cast) for cast in casts])

        return kind, emit

    return construct
