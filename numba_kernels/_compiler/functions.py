"""Python functions as data: what they capture, and copies that capture something else."""

import dataclasses
import dis
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
from numba.core.typing import signature

from .language import PACKAGE, declaration_of, declared, device_function, is_shipped, methods_of, struct
from .signed_jit import noted_signatures

# What these hold is settled by their versions, which are in the key of every compiled kernel.
_LIBRARIES = PACKAGE, "builtins", "cmath", "math", "ml_dtypes", "numba", "numpy", "operator", "_operator"


class Jitted(NamedTuple):
    """How a function was decorated. A copy has this as `_jitted`, in place of Numba's compiled code."""

    options: dict[str, Any]
    signatures: tuple[Any, ...]  # if they were spelled out


_DEVICE_FUNCTION = Jitted({"device_function": True}, ())


def is_device_function(copy: Any) -> bool:
    """Whether the original of a copy is a user's `@device_function`."""
    return bool(copy._jitted == _DEVICE_FUNCTION)


def as_device_function(copy: Any) -> Any:
    """A copy of a helper, to be compiled with NumPy's arithmetic. Its signatures still convert."""
    if copy._jitted and copy._jitted.signatures:
        return declared("signed", copy, copy._jitted.signatures)(device_function(copy))
    return device_function(copy)


def is_recursive(copy: Any) -> bool:
    """Whether a jitted helper names itself. It cannot be inlined, so Numba compiles it, by its own rules."""
    names = *_names(copy.__code__, "LOAD_GLOBAL"), *copy.__code__.co_freevars
    return bool(copy._jitted) and copy.__name__ in names


def is_foreign_struct(value: Any) -> bool:
    return inspect.isclass(value) and declaration_of(value) is not None and not is_shipped(value)


def is_of_a_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


@cache
def _names(code: CodeType, *opnames: str) -> list[str]:
    steps = (step for part in _all_code(code) for step in dis.get_instructions(part))
    return sorted({step.argval for step in steps if step.opname in opnames})


def globals_of(function: Any) -> dict[str, Any]:
    """Those that it reads, built-in names included."""
    scopes = function.__globals__, function.__builtins__
    names = _names(function.__code__, "LOAD_GLOBAL")
    return {name: scope[name] for name in names for scope in scopes[::-1] if name in scope}


def foreign_function(value: Any) -> Any:
    """The Python function behind `value`, jitted or not, if it is a user's own; else None."""
    function = getattr(value, "py_func", value) if callable(value) else None
    if not inspect.isfunction(function):
        return None
    if declaration := declaration_of(function):
        is_foreign = declaration.rule == "device_function" and not is_shipped(declaration.details[0])
        return declaration.details[0] if is_foreign else None
    return None if (function.__module__ or "").partition(".")[0] in ("numba", "numpy") else function


def jitted_as(value: Any) -> Jitted | None:
    if inspect.isfunction(value):
        return _DEVICE_FUNCTION if declaration_of(value) else vars(value).get("_jitted")
    if not hasattr(value, "targetoptions"):
        return None
    # A GPU kernel has only the types of its arguments here.
    compiled = {} if value._can_compile else value.overloads
    signatures = [
        signature(getattr(x.signature, "return_type", numba.void), *kinds) for kinds, x in compiled.items()
    ]
    return Jitted(dict(value.targetoptions), tuple(signatures) or noted_signatures(value))


def _without_keyword_only(function: Any) -> tuple[CodeType, tuple[Any, ...]]:
    """Its code and defaults. Numba mistakes keyword-only parameters, so they become ordinary ones."""
    code, defaults, named = function.__code__, function.__defaults__ or (), function.__kwdefaults__ or {}
    if not code.co_kwonlyargcount or code.co_flags & inspect.CO_VARARGS:
        return code, defaults
    count = code.co_argcount + code.co_kwonlyargcount
    names = code.co_varnames[code.co_argcount : count]
    return code.replace(co_argcount=count, co_kwonlyargcount=0), (*defaults, *map(named.get, names))


class Copier:
    """Copies a function, and those that it reaches: directly, or in tuples, the user's modules and structs.

    A copy captures `replace(value)` in place of any other value, and is itself replaced by `wrap(copy)`.
    """

    def __init__(self, replace: Callable[[Any], Any], wrap: Callable[[Any], Any]) -> None:
        self.replace, self.wrap = replace, wrap
        self.meet: Callable[[Any, Jitted | None], None] = lambda function, jitted: None  # sees each original
        self.attributes: set[str] = set()  # all that any of the functions reads, of whatever object
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._fewest_attributes = -1  # that a snapshot has looked for

    def copy(self, function: Any) -> Any:
        while True:
            self._copies, self._fewest_attributes = {}, -1
            made = self.carry(function)
            # A function that was met late may read more of a module that an earlier one hands it.
            if self._fewest_attributes in (-1, len(self.attributes)):
                return made

    def carry(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if foreign_function(value):
            return self._function(value, self.wrap)
        if is_foreign_struct(value):
            return self._struct(value)
        if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields")):
            return tuple.__new__(type(value), map(self.carry, value))
        if isinstance(value, ModuleType) and not is_of_a_library(value.__name__):
            return self.snapshot(value)
        return self.replace(value)

    def remember(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = value, copy  # holding the value keeps its id from being used again
        return copy

    def read(self, value: Any) -> Iterator[tuple[str, Any]]:
        """The attributes of `value` that the functions may read."""
        if self._fewest_attributes < 0:
            self._fewest_attributes = len(self.attributes)
        for name in sorted(self.attributes):
            try:
                yield name, getattr(value, name)
            except Exception:  # most of the names are for other objects, and a property may raise anything
                continue

    def snapshot(self, value: Any) -> ModuleType:
        """Numba reads a module's attributes at compile time, so a module can stand for any object."""
        name = value.__name__ if isinstance(value, ModuleType | type) else type(value).__name__
        made = self.remember(value, ModuleType(f"<{name.strip('<>')}>"))
        vars(made).update({name: self.carry(item) for name, item in list(self.read(value))})
        return made

    def _struct(self, cls: Any) -> Any:
        fields = {
            "__annotations__": {field.name: Any for field in dataclasses.fields(cls)},
            "__module__": "<copy>",
        }
        made: Any = self.remember(cls, struct(type(cls.__name__, (), fields)))
        for name, method in methods_of(cls).items():
            setattr(made, name, self._function(method, lambda copy: copy))
        return made

    def _function(self, value: Any, wrap: Callable[[Any], Any]) -> Any:
        function = foreign_function(value)
        self.attributes.update(_names(function.__code__, "LOAD_ATTR", "LOAD_METHOD"))
        code, defaults = _without_keyword_only(function)
        scope = {"__builtins__": function.__builtins__, "__name__": function.__module__}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy: Any = FunctionType(code, scope, function.__name__, defaults, cells)
        copy.__qualname__, copy._jitted = function.__qualname__, jitted_as(value)
        self.meet(value, copy._jitted)
        copy.__defaults__ = tuple(map(self.carry, defaults)) or None
        if code.co_kwonlyargcount:
            copy.__kwdefaults__ = {name: self.carry(x) for name, x in (function.__kwdefaults__ or {}).items()}
        wrapped = self.remember(value, wrap(copy))
        scope.update({name: self.carry(item) for name, item in globals_of(function).items()})
        for cell, old in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self.carry(old.cell_contents)
        return wrapped


def rebind(
    function: Any,
    replace: Callable[[Any], Any] = lambda value: value,
    wrap: Callable[[Any], Any] = lambda copy: copy,
    meet: Callable[[Any, Jitted | None], None] | None = None,
) -> Any:
    """See `Copier`."""
    copier = Copier(replace, wrap)
    copier.meet = meet or copier.meet
    return copier.copy(function)
