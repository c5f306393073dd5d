"""A caller's Python function, such as a semiring's `add`, as part of a kernel."""

import dis
import functools
import inspect
import math
import os
import re
import traceback
from typing import Any

import numba
import numpy as np

from .freezing import Frozen, freeze
from .functions import foreign_function, rebind
from .language import declared, device_function, static
from .plain_arithmetic import gpu_math


class UserFunctionError(TypeError):
    """A caller's function does not compile. Passes through Numba, which would bury it in a traceback."""


def check_storable(kind: Any, dtype: np.dtype) -> None:
    """`kind` is a Numba type."""
    complex_to_real = isinstance(kind, numba.types.Complex) and dtype.kind not in "cb"
    if not isinstance(kind, numba.types.Number | numba.types.Boolean) or complex_to_real:
        raise TypeError(f"a value of type {kind} cannot become {dtype}")


def _unwrapped(function: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function behind a partial or a bound method, and the arguments that it has been given already."""
    if isinstance(function, functools.partial):
        inner, args, named = _unwrapped(function.func)
        return inner, (*args, *function.args), named | function.keywords
    if inspect.ismethod(function):
        return function.__func__, (function.__self__,), {}
    return function, (), {}


@functools.cache
def _caller_code(count: int, before: int, names: tuple[str, ...], boxed: tuple[int, ...]) -> Any:
    own = [f"x{n}" for n in range(count)]
    passed = [name + "[0]" * (n in boxed) for n, name in enumerate(own)]
    given = [*(f"first{n}" for n in range(before)), *passed, *(f"{name}=value_of_{name}" for name in names)]
    return compile(f"lambda {', '.join(own)}: function({', '.join(given)})", __file__, "eval")


def _caller(
    function: Any, count: int, args: tuple[Any, ...], named: dict[str, Any], boxed: tuple[int, ...]
) -> Any:
    """A function of exactly `count` arguments, which captures the rest. Kernels take no `*args`."""
    scope = {f"first{n}": arg for n, arg in enumerate(args)} | {f"value_of_{k}": x for k, x in named.items()}
    return eval(_caller_code(count, len(args), tuple(named), boxed), scope | {"function": function})


def fingerprint(given: Any) -> Frozen:
    """Equal for two callables only if a `UserFunction` of the one would equal that of the other."""
    function, args, named = _unwrapped(given)
    is_simple = foreign_function(function) and not args and not named
    return freeze(function if is_simple else _caller(function, 0, args, named, ()))


def casting(copy: Any) -> Any:
    """A copy of a jitted helper, with the conversions that its one signature asks for."""
    if not copy._jitted or len(copy._jitted.signatures) != 1:
        return copy
    (signature,) = copy._jitted.signatures
    names = copy.__code__.co_varnames[: len(signature.args)]
    kinds = dict(zip((*names, "result"), (*signature.args, signature.return_type), strict=True))
    casts = {
        f"as_{name}": np.dtype(str(kind)).type
        for name, kind in kinds.items()
        if isinstance(kind, numba.types.Number | numba.types.Boolean)
    }

    def cast(name: str, text: str) -> str:
        return f"as_{name}({text})" if f"as_{name}" in casts else text

    call = f"function({', '.join(cast(name, name) for name in names)})"
    copy._jitted = None
    return eval(f"lambda {', '.join(names)}: {cast('result', call)}", casts | {"function": copy})


@static
class UserFunction:
    """`function` from `dtypes` to `result`, with what it captures frozen as it is at this moment.

    It is a compile-time value: a kernel calls it as a field of its configuration. At the positions in `boxed`
    the kernel passes an array, and the function gets its one element.
    """

    def __init__(
        self, role: str, function: Any, dtypes: tuple[Any, ...], result: np.dtype, boxed: tuple[int, ...] = ()
    ) -> None:
        self.role, self.dtypes, self.result = role, dtypes, result
        function, args, named = _unwrapped(function)
        if source := foreign_function(function):
            named = self._with_defaults(source, args, named)
        elif len(dtypes) > 2:  # it is a built-in such as max, operator.add or np.minimum
            raise TypeError(f"{role} is {function!r}; expected a plain Python function")
        if not source or args or named or boxed:
            function = _caller(function, len(dtypes), args, named, boxed)
        self.code, self._first = (source or function).__code__, len(args)
        frozen = freeze(function)
        self._frozen, self._identity = (
            frozen.function,
            f"UserFunction({role}, {frozen.key}, {dtypes}, {result})",
        )

    def _with_defaults(self, source: Any, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        signature = inspect.signature(source, follow_wrapped=False)
        try:
            given = signature.bind(*args, *self.dtypes, **named).arguments
        except TypeError:
            expected = f"a function of {len(self.dtypes)} argument(s)"
            raise TypeError(f"{self.role} is {source.__name__}{signature}; expected {expected}") from None
        rest = (each for each in signature.parameters.values() if each.name not in given)
        return named | {each.name: each.default for each in rest if each.default is not each.empty}

    @functools.cached_property
    def function(self) -> Any:
        """Plain Python, of exactly the arguments that a kernel gives."""
        return rebind(self._frozen, wrap=casting)

    def reads(self, position: int) -> bool:
        """Whether the result can depend on that argument."""
        if (position := position + self._first) >= self.code.co_argcount:
            return True
        name, steps = self.code.co_varnames[position], dis.get_instructions(self.code)
        return any(
            name in (step.argval if isinstance(step.argval, tuple) else (step.argval,)) for step in steps
        )

    def __call__(self, *args: Any) -> Any:
        """The meaning in Python."""
        try:
            value = self._simulated(*args)
            if not isinstance(value, int | float | complex | np.number | np.bool_):
                raise TypeError(f"a value of type {type(value).__name__} cannot become {self.result}")
            return self.result.type(value)
        except Exception as error:
            raise self.blame(error) from None

    @functools.cached_property
    def _simulated(self) -> Any:
        return rebind(self.function, lambda value: gpu_math if value is math else value)

    @functools.cached_property
    def declared(self) -> Any:
        """What a kernel calls."""
        compiled = rebind(self.function, wrap=device_function)
        return declared("user_function", self, compiled._declaration)(compiled)

    def __repr__(self) -> str:
        return self._identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def blame(self, error: Exception) -> UserFunctionError:
        """An error from compiling or running this function, cut down to its cause and its line."""
        code, text = self.code, re.sub(r"\x1b\[[0-9;]*m", "", str(error))
        file = re.escape(os.path.basename(code.co_filename))
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == code.co_filename]
        line = [*re.findall(rf'{file}", line (\d+)', text), *lines, code.co_firstlineno][0]
        parts = [
            part.strip() for part in text.splitlines() if part.strip() and not part.startswith("Failed in")
        ]
        cause = " ".join(parts[:2] if parts and parts[0].endswith(":") else parts[:1]) or type(error).__name__
        return UserFunctionError(
            f"the {self.role} function {code.co_name!r} fails in {code.co_filename}, line {line}: {cause}"
        )
