"""What the simulator has to know of Numba's types and of its library."""

from types import FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype

from .. import _dtypes
from .functions import Jitted
from .interrupts import compiling
from .plain_arithmetic import typing_context

try:
    from numba.cuda.core.errors import TypingError
except ImportError:
    from numba.core.errors import TypingError


def is_numba_type(value: Any) -> bool:
    return isinstance(value, types.Type)


def element_type(kind: Any, is_local: bool = False) -> np.dtype:
    """The dtype of an array that a kernel declares. A local one may hold objects of a user's type."""
    if isinstance(kind, types.Record):
        return as_dtype(kind)
    if isinstance(kind, np.dtype) and kind.names:
        return kind
    if isinstance(kind, types.Boolean):
        return _dtypes.bool_
    if is_numba_type(kind) and not isinstance(kind, types.Number):
        if is_local:
            return np.dtype(object)
        raise NotImplementedError(f"the simulator has no shared arrays or views of {kind}")
    return _dtypes.parse(kind)


def require_simulable(original: Any, jitted: Jitted | None) -> None:
    """Refuses a function whose Python is not what a GPU would run."""
    name = original.__name__
    if jitted and not jitted.signatures:
        return
    with compiling():
        (context := typing_context()).refresh()
        try:
            kind = context.resolve_value_type(original)
        except Exception as error:
            if jitted:  # for the CPU, with a signature
                raise TypingError(f"Untyped global name {name!r}: {error}") from None
            return
    overloads = [getattr(template, "_overload_func", None) for template in getattr(kind, "templates", ())]
    # `register_jitable` makes one that gives the function itself.
    if not jitted and any(overload and overload.__name__ != "ov_wrap" for overload in overloads):
        raise NotImplementedError(f"the simulator has no @overload, which is how {name} is compiled")


def libdevice_signature(name: str) -> tuple[list[np.dtype], list[np.dtype]]:
    """The types of the arguments and of the results. What C returns through a pointer is a result."""
    from numba.cuda.libdevicefuncs import functions

    result, args = functions[f"__nv_{name}"]
    results = [result] * (result != types.void) + [arg.ty for arg in args if arg.is_ptr]
    return [np.dtype(str(arg.ty)) for arg in args if not arg.is_ptr], [np.dtype(str(x)) for x in results]


def library_helper(jitted: Any) -> Any:
    """A jitted function of Numba's own, as one that `rebind` takes for a user's."""
    function = jitted.py_func
    copy: Any = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__module__, copy._jitted = "<helper>", Jitted({}, ())
    return copy
