"""Python values that exist only at compile time, carried in a Numba type."""

import hashlib
from dataclasses import dataclass
from typing import Any

from numba.cuda import types
from numba.cuda.core.imputils import lower_constant
from numba.cuda.datamodel import models
from numba.cuda.extending import register_model

from ..freezing import mark_of


class Named(types.Type):
    """A type whose name says everything about it, and is too long to be part of a symbol."""

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return "T" + hashlib.sha256(self.name.encode()).hexdigest()[:12], ()


class Static(Named):
    """The type with the single value `value`. It takes no register and no kernel parameter."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(repr(value) + mark_of(type(value)))

    @property
    def key(self) -> Any:
        return type(self.value), self.name  # a class that is defined again keeps its name


@register_model(Static)
class _StaticModel(models.StructModel):
    def __init__(self, manager: Any, kind: Static) -> None:
        super().__init__(manager, kind, [])


lower_constant(Static)(lambda context, builder, kind, value: context.get_constant_null(kind))


@dataclass(frozen=True)
class Frozen:
    """Wraps any value so that Numba types it as `Static`."""

    value: Any

    @property
    def _numba_type_(self) -> Static:
        return Static(self.value)


def value_of(kind: Any, what: str) -> Any:
    """The compile-time value that a type stands for."""
    if isinstance(kind, Static):
        return kind.value
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        return tuple(value_of(item, what) for item in kind)
    raise TypeError(f"{what} is a run-time {kind}; expected a value known at compile time")
