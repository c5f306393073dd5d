"""A function as it is at one moment, and the key under which its compiled code is kept.

The compiler is given only the frozen copy, and the key describes all of that copy. So nothing can change
the compiled code without changing the key.
"""

import enum
import hashlib
import inspect
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np

from .bytecode import digest_of
from .functions import PACKAGE, Copier, globals_of, is_foreign_struct, is_of_a_library
from .language import STATIC_CLASSES, declaration_of, is_shipped, is_static, methods_of

# A key that holds this speaks of an object by its address, and so must not outlive the process.
IN_THIS_PROCESS = f"process-{secrets.token_hex(8)}"
PLAIN = {type(None), type(...), bool, int, float, complex, str, bytes, range, slice}
_DEEPEST = 6  # objects within objects: a property may make new ones without end


@dataclass(frozen=True)
class Frozen:
    """`function` and its helpers capture copies, which nothing else can change."""

    key: str
    function: Any = field(compare=False)
    uses_our_blocks: bool = field(default=False, compare=False)


def freeze(function: Any) -> Frozen:
    freezer = _Freezer()
    copy = freezer.copy(function)
    description = repr(_Describer(freezer).describe(copy))
    key = hashlib.sha256(description.encode()).hexdigest()[:32]
    key += f" {IN_THIS_PROCESS}" * (IN_THIS_PROCESS in description)
    return Frozen(key, copy, f"['library', '{PACKAGE}" in description)


_freeze_once = cache(freeze)


def frozen_kernel(kernel: Any) -> Frozen:
    """What a kernel of ours reaches cannot change, but a user's is looked at anew for each launch."""
    return _freeze_once(kernel) if str(kernel.__module__).startswith(f"{PACKAGE}.") else freeze(kernel)


def library_name(value: Any) -> str | None:
    """A text that means `value` in every process, if it is part of Python, NumPy, Numba or this package."""
    if isinstance(value, ModuleType):
        return value.__name__ if is_of_a_library(value.__name__) else None
    if is_static(value) or isinstance(value, np.dtype | numba.types.Type):
        return repr(value) + mark_of(type(value))
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    module = "numpy" if isinstance(value, np.ufunc) else module
    if not (isinstance(module, str) and isinstance(name, str) and is_of_a_library(module)):
        return None
    is_ours = module.partition(".")[0] == PACKAGE and declaration_of(value)
    is_there = vars(sys.modules.get(module, ModuleType(""))).get(name) is value
    return f"{module}.{name}" if is_ours or is_there else None


def mark_of(cls: type) -> str:
    """What tells a user's static class or struct from another of the same name, such as its last version."""
    is_foreign = is_foreign_struct(cls) or (cls in STATIC_CLASSES and not is_shipped(cls))
    return f" {IN_THIS_PROCESS} {id(cls)}" if is_foreign else ""


def _has_own_type(value: Any) -> bool:
    """Numba knows these by their classes, so a snapshot would not do."""
    cls = value if isinstance(value, type) else type(value)
    return issubclass(cls, enum.Enum | tuple | np.generic)


def _is_foreign_to_us(value: Any) -> bool:
    """Whether Numba would compile it by rules of its own: an intrinsic, a C function, an array on a GPU."""
    if inspect.isroutine(value) or type(value).__module__.startswith(("numba.", "ctypes", "numpy")):
        return True
    return hasattr(type(value), "_numba_type_") or hasattr(value, "__cuda_array_interface__")


class _Freezer(Copier):
    def __init__(self) -> None:
        super().__init__(self._frozen, lambda copy: copy)
        self._depth = 0

    def _frozen(self, value: Any) -> Any:
        if type(value) in PLAIN or library_name(value):
            return value
        if isinstance(value, np.ndarray | np.void):
            return value.copy()
        if type(value) is list:
            (items := self.remember(value, [])).extend(map(self.carry, value))
            return items
        if isinstance(value, dict) and not any(name not in vars(dict) for name, _ in self.read(value)):
            (items := self.remember(value, {})).update({key: self.carry(x) for key, x in value.items()})
            return items
        if type(value) in (set, frozenset):
            return frozenset(value)
        if _has_own_type(value) or _is_foreign_to_us(value) or isinstance(value, int | float | complex | str):
            return value
        if self._depth == _DEEPEST:
            return ModuleType("<too deep>")
        self._depth += 1
        try:
            return self.snapshot(value)
        finally:
            self._depth -= 1


class _Describer:
    """Gives nested plain data, whose `repr` is exact."""

    def __init__(self, freezer: _Freezer) -> None:
        self._freezer = freezer
        self._met: dict[int, tuple[int, Any]] = {}

    def describe(self, value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        if type(value) is tuple:
            return tuple(map(self.describe, value))
        if name := library_name(value):
            return ["library", name]
        if id(value) in self._met:
            return ["again", self._met[id(value)][0]]
        self._met[id(value)] = len(self._met), value
        return list(self._parts(value))

    def _parts(self, value: Any) -> Iterator[Any]:
        describe = self.describe
        if isinstance(value, CodeType):
            yield from ("code", digest_of(value))
        elif inspect.isfunction(value) and hasattr(value, "_jitted"):  # one of the copies
            closure = tuple(cell.cell_contents for cell in value.__closure__ or ())
            parts = value.__code__, value.__defaults__, value.__kwdefaults__, globals_of(value), closure
            yield from ("function", describe(parts), repr(value._jitted))
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            digest = hashlib.sha256(value.tobytes()).hexdigest()
            yield from (type(value).__name__, value.dtype.descr, str(value.dtype), value.shape, digest)
        elif isinstance(value, ModuleType) and value.__name__.startswith("<"):
            yield from (
                "snapshot",
                describe({name: x for name, x in vars(value).items() if name != "__name__"}),
            )
        elif type(value) in (list, dict):
            yield from (
                type(value).__name__,
                describe(tuple(value.items() if type(value) is dict else value)),
            )
        elif is_foreign_struct(value):
            yield from ("struct", value.__slots__, describe(methods_of(value)))
        elif type(value) is frozenset:
            yield from ("set", sorted(repr(describe(item)) for item in value))
        elif _has_own_type(value) and not isinstance(value, np.generic):
            yield from self._enum_or_named_tuple(value)
        else:
            yield from (IN_THIS_PROCESS, id(value))  # the frozen copy keeps it alive

    def _enum_or_named_tuple(self, value: Any) -> Iterator[Any]:
        if isinstance(value, type):
            yield (
                [(base.__module__, base.__qualname__) for base in value.__mro__],
                getattr(value, "_fields", ()),
            )
            members = getattr(value, "__members__", {})
            yield self.describe((tuple(members.items()), getattr(value, "_field_defaults", None)))
        else:
            yield self.describe((type(value), tuple(value) if isinstance(value, tuple) else value._value_))
        for name, item in self._freezer.read(value):
            if not (inspect.isroutine(item) or inspect.isdatadescriptor(item)):  # Numba cannot call those
                yield name, self.describe(item)
