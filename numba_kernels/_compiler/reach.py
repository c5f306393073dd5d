"""All the code and data that compiling a function may use: the part of the source that its cache key covers.

The search starts at a kernel and its arguments' types. From a function it follows the globals that are read,
the closure and the defaults. From a class it follows the special methods, and each member whose name any
of the functions reads from any object. Data is described by its value, so it does not matter which file made
a constant. Imports are not followed, so host code that shares a file's imports is not reached.
"""

import enum
import functools
import hashlib
import inspect
import os
import re
import sys
from collections import deque
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np

from .bytecode import digest_of, reads_of
from .freezing import IN_THIS_PROCESS, PLAIN, library_name
from .functions import PACKAGE, is_of_a_library, jitted_as
from .language import is_static

_DEEPEST = 16  # data within data, which may be a cycle
_WRITTEN_IN_C = 1 << 8  # the flag of a class that cannot be changed
_PYTHONS_OWN = re.compile("_.*_|_abc_impl")
_FIND_BY_NAME = {"getattr", "attrgetter", "methodcaller", "vars"}
_FIND_ANYTHING = {"globals", "eval", "exec", "__import__", "import_module"}
_HOLDERS = {  # each with the attributes that say all about it
    property: ("fget",),
    functools.cached_property: ("func",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    MethodType: ("__func__", "__self__"),
    inspect.Signature: (),  # of a function that is described too
    type(NotImplemented): (),
}
_FIELDS = "member_descriptor", "getset_descriptor", "_tuplegetter"  # the class's list of fields covers these

# The compiler keeps its work on a function for the whole process. If what the function reads changes, the
# description may be of one state and the code of another. These are the first descriptions, or else None.
_first_seen: dict[tuple[Any, str], Any] = {}


class Reach(NamedTuple):
    description: str  # holds `IN_THIS_PROCESS` if it cannot be trusted in another process
    modules: frozenset[str] | None  # those of this package that hold reached code; None stands for all


def reach_of(*roots: Any) -> Reach:
    return _Search().run(roots)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == PACKAGE


@functools.cache
def _is_settled(module: str) -> bool:
    """Whether every key covers this module anyway: by its source if it is the compiler's, else by version.

    The simulator's code is never compiled.
    """
    if _is_ours(module):
        return module.startswith((f"{PACKAGE}._compiler", f"{PACKAGE}._simulator"))
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return is_of_a_library(module)
    file = getattr(sys.modules.get(module), "__file__", None)  # a user's file may have the same name
    return file is None or file.startswith(os.path.dirname(os.__file__))


def _module_of(owner: Any) -> str:
    if isinstance(owner, FunctionType):  # a wrapper's `__module__` is that of what it wraps
        return str(owner.__globals__.get("__name__"))
    return owner.__name__ if isinstance(owner, ModuleType) else str(owner.__module__)


class _Search:
    """Functions, classes and modules are owners. Each is described once, and referred to by a number."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._waiting: deque[Any] = deque()
        self._members_left: dict[Any, set[str]] = {}
        self._names: set[str] = {"_fields", "_field_defaults"}  # of the attributes that may be read
        self._searched_modules: set[str] = set()  # those whose code finds attributes by computed names
        self._modules: set[str] = set()
        self._digest = hashlib.sha256()
        self._referred: list[Any] = []
        self._module = ""  # of the owner that is being described
        self._is_whole_package = self._is_only_for_now = False

    def run(self, roots: tuple[Any, ...]) -> Reach:
        self._note(None, "", self._describe, roots)
        while self._waiting:
            while self._waiting:
                owner = self._waiting.popleft()
                describe = self._function if isinstance(owner, FunctionType) else self._scope
                self._note(owner, "", describe, owner)
            while self._note_members():
                pass
        description = self._digest.hexdigest() + IN_THIS_PROCESS * self._is_only_for_now
        return Reach(description, None if self._is_whole_package else frozenset(self._modules))

    def _note(self, owner: Any, name: str, describe: Callable[[Any], Any], value: Any) -> None:
        self._module, self._referred = "" if owner is None else _module_of(owner), []
        try:
            text = repr(describe(value))
        except RecursionError:
            text = self._give_up()
        seen = text, self._referred
        if owner is not None and _first_seen.setdefault((owner, name), seen) != seen:
            _first_seen[owner, name], self._is_only_for_now = None, True
        for other in self._referred:
            if other not in self._numbers:
                self._numbers[other] = len(self._numbers)
                self._waiting.append(other)
        numbers = [self._numbers.get(each) for each in (owner, *self._referred)]
        self._digest.update(repr((name, text, numbers)).encode())
        if _is_ours(self._module):
            self._modules.add(self._module)

    def _note_members(self) -> bool:
        found = False
        for owner, left in self._members_left.items():
            module = _module_of(owner)
            # No file vouches for the rest of a user's class.
            is_whole = module in self._searched_modules or (isinstance(owner, type) and not _is_ours(module))
            for name in sorted(name for name in left if name in self._names or is_whole):
                left.remove(name)
                self._note(owner, name, self._describe, vars(owner)[name])
                found = True
        return found

    def _give_up(self) -> str:
        """Whatever this package holds was made by its source. What a user holds may come from anywhere."""
        if _is_ours(self._module):
            self._is_whole_package = True
        else:
            self._is_only_for_now = True
        return "unknown"

    def _function(self, function: FunctionType) -> Any:
        closure = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        marks = {name: x for name, x in vars(function).items() if name != "_jitted"}
        parts = function.__code__, function.__defaults__, function.__kwdefaults__, closure, marks
        described = [self._module, function.__qualname__, self._describe(parts), jitted_as(function)]
        if _is_settled(self._module):
            return described
        reads = reads_of(function.__code__)
        self._names |= reads.attributes
        named = {name for path in reads.paths for name in path}
        if named & _FIND_BY_NAME:
            self._searched_modules.add(self._module)
        if reads.imports or named & _FIND_ANYTHING:
            self._give_up()
        return described, [self._describe(_look_up(function, path)) for path in reads.paths]

    def _scope(self, owner: type | ModuleType) -> Any:
        members = vars(owner)
        self._members_left[owner] = {name for name in members if not _PYTHONS_OWN.fullmatch(name)}
        if isinstance(owner, ModuleType):
            return "__getattr__" in members and self._give_up(), owner.__name__
        kinds = FunctionType | staticmethod | classmethod
        special = {name: x for name, x in members.items() if name.startswith("__") and isinstance(x, kinds)}
        fields = list(getattr(owner, "__dataclass_fields__", ()))
        choices = dict(owner.__members__) if issubclass(owner, enum.Enum) else None
        return owner.__qualname__, self._describe((type(owner), owner.__bases__, special, fields, choices))

    def _describe(self, value: Any, depth: int = 0) -> Any:
        """Gives nested plain data, whose `repr` is exact."""
        kind = type(value)
        if kind in PLAIN:
            if kind is str:
                self._names.add(value)  # `getattr` may be given it
            return value
        if kind is CodeType:
            return [digest_of(value)]
        if isinstance(value, FunctionType | type | ModuleType):
            return self._refer(value)
        if isinstance(value, np.dtype | numba.types.Type) or kind.__name__ in _FIELDS:
            return [repr(value)]
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            digest = hashlib.sha256(value.tobytes()).hexdigest()
            return [kind.__name__, repr(value.dtype), value.shape, digest]
        is_ours = is_static(value) or _is_ours(str(getattr(value, "__module__", "")))
        if not is_ours and (name := library_name(value)):
            return [name]
        if depth == _DEEPEST:
            raise RecursionError
        if (parts := _parts_of(value)) is None:
            return [self._give_up()]
        return [self._refer(kind), *(self._describe(part, depth + 1) for part in parts)]

    def _refer(self, owner: Any) -> str:
        if _is_settled(module := _module_of(owner)) and _is_told_by_name(owner, module):
            return f"{module}.{getattr(owner, '__qualname__', '')}"
        self._referred.append(owner)
        return "owner"


def _is_told_by_name(owner: Any, module: str) -> bool:
    """A library may also make functions and classes to order. The compiler's functions have their marks."""
    if isinstance(owner, FunctionType):
        return not (owner.__closure__ or _is_ours(module))
    if isinstance(owner, ModuleType) or owner.__flags__ & _WRITTEN_IN_C:
        return True
    return getattr(sys.modules.get(module), owner.__qualname__, None) is owner


def _look_up(function: Any, path: tuple[str, ...]) -> Any:
    """The global at the start of `path`. Of a module, only the attribute that is read counts."""
    value = function.__globals__.get(path[0], function.__builtins__.get(path[0]))
    for name in path[1:]:
        if not isinstance(value, ModuleType) or _is_settled(value.__name__):
            break
        value = getattr(value, name, None)
    return value


def _parts_of(value: Any) -> list[Any] | None:
    """What tells `value` from others of its class, or None if some of that is hidden."""
    kind = type(value)
    if kind in _HOLDERS:
        return [getattr(value, name) for name in _HOLDERS[kind]]
    if isinstance(value, enum.Enum):
        return [value.name, value.value]
    if isinstance(value, tuple) or kind is list:
        return list(value)
    if kind is dict:
        return [part for item in value.items() for part in item]
    if kind in (set, frozenset):
        return sorted(value, key=repr)
    if kind is BuiltinFunctionType:
        is_method = not isinstance(value.__self__, ModuleType)
        return [value.__module__, value.__qualname__, value.__self__ if is_method else None]
    if hasattr(kind, "targetoptions") or "targetoptions" in getattr(value, "__dict__", ()):
        return [value.py_func, repr(jitted_as(value))]
    bases = kind.__mro__[:-1]
    if kind.__new__ is not object.__new__ or any(base.__flags__ & _WRITTEN_IN_C for base in bases):
        return None
    slots = [name for base in bases for name, x in vars(base).items() if inspect.ismemberdescriptor(x)]
    names = sorted({*slots, *getattr(value, "__dict__", ())})
    # A cached property is there or not as chance has it, and is described by its function.
    stored = [name for name in names if not isinstance(getattr(kind, name, None), functools.cached_property)]
    return [part for name in stored for part in (name, getattr(value, name, None))]
