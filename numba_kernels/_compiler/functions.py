"""Python functions as data: what they capture, a copy with other captures, and a fingerprint."""

import dis
import hashlib
import inspect
import math
from collections.abc import Callable, Iterator
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_PACKAGE = __name__.partition(".")[0]

# For `math` on the simulator: Python's raises errors where a GPU's gives an infinity or NaN.
_FROM_NUMPY = (
    "acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 pow sin sinh sqrt tan tanh"
)
gpu_math = SimpleNamespace(**{**vars(math), **{name: getattr(np, name) for name in _FROM_NUMPY.split()}})


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


@cache
def _names(code: CodeType, opname: str) -> list[str]:
    parts = _all_code(code)
    return sorted(
        {step.argval for part in parts for step in dis.get_instructions(part) if step.opname == opname}
    )


def _captures(function: Any) -> tuple[dict[str, Any], list[Any]]:
    """The globals that a function reads, and the values in its closure."""
    scope = function.__globals__
    used = {name: scope[name] for name in _names(function.__code__, "LOAD_GLOBAL") if name in scope}
    return used, [cell.cell_contents for cell in function.__closure__ or ()]


def foreign_function(value: Any) -> Any:
    """The Python function behind `value`, jitted or not, if it is a user's own; else None."""
    function = getattr(value, "py_func", value) if callable(value) else None
    if not inspect.isfunction(function) or hasattr(function, "_builtin"):
        return None
    return None if (function.__module__ or "").partition(".")[0] in ("numba", "numpy") else function


def rebind(
    function: Any,
    replace: Callable[[Any], Any] = lambda value: value,
    wrap: Callable[[Any], Any] = lambda copy: copy,
    extra_globals: dict[str, Any] | None = None,
    copies: dict[Any, Any] | None = None,
) -> Any:
    """`wrap` of a copy of `function` that captures `replace(value)` for each value it captures now.

    The functions it calls are copied in the same way.
    """
    copies = {} if copies is None else copies
    if function not in copies:
        scope = {
            "__builtins__": function.__builtins__,
            "__name__": function.__module__,
            **(extra_globals or {}),
        }
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
        copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
        copies[function] = wrap(copy)

        def carry(value: Any) -> Any:
            helper = foreign_function(value)
            return rebind(helper, replace, wrap, extra_globals, copies) if helper else replace(value)

        used, closure = _captures(function)
        scope.update({name: carry(value) for name, value in used.items()})
        for cell, value in zip(cells, closure, strict=True):
            cell.cell_contents = carry(value)
    return copies[function]


def _describe(value: Any, attributes: list[str], seen: set[int]) -> Any:
    """Nested plain data that changes whenever code that reads `value` would compile differently."""
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple):
        return type(value).__name__, [_describe(item, attributes, seen) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if isinstance(value, CodeType):
        return value.co_code, value.co_argcount, value.co_names, _describe(value.co_consts, [], seen)
    if isinstance(value, ModuleType):
        if id(value) in seen or value.__name__.partition(".")[0] in (_PACKAGE, "math", "numba", "numpy"):
            return value.__name__
        read = [name for name in attributes if name in vars(value)]
        return [(name, _describe(vars(value)[name], attributes, seen | {id(value)})) for name in read]
    if (function := foreign_function(value)) and id(function) not in seen:
        used, closure = _captures(function)
        parts = (function.__code__, function.__defaults__, tuple(used.items()), tuple(closure))
        read = _names(function.__code__, "LOAD_ATTR") + _names(function.__code__, "LOAD_METHOD")
        return _describe(parts, read, seen | {id(function)})
    if inspect.isfunction(value):
        return value.__module__, value.__qualname__
    return repr(value)


def fingerprint(function: Any) -> str:
    """A hash of a function's code and of every value it captures, as they are now."""
    return hashlib.sha256(repr(_describe(function, [], set())).encode()).hexdigest()[:32]
