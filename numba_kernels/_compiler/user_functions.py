"""A caller's Python function, such as a semiring's `add`, as part of a kernel."""

import inspect
import math
import os
import re
import traceback
from functools import cached_property
from typing import Any

import numpy as np

from .callables import Builtin, UserFunctionError
from .elements import check_storable, register_type
from .functions import fingerprint, foreign_function, gpu_math, rebind
from .routines import device_function
from .values import STATIC_CLASSES


class UserFunction:
    """`function` from `dtypes` to `result`, with what it captures frozen as it is at this moment.

    It is a compile-time value: a kernel calls it as a field of its plan.
    """

    def __init__(self, role: str, function: Any, dtypes: tuple[Any, ...], result: np.dtype) -> None:
        source = foreign_function(function)
        if source is None:  # a built-in such as max, operator.add or np.minimum
            if len(dtypes) > 2:
                raise TypeError(f"{role} is {function!r}; expected a plain Python function")
            source = (lambda x: function(x)) if len(dtypes) == 1 else (lambda x, y: function(x, y))
        try:
            inspect.signature(source).bind(*dtypes)
        except TypeError:
            found = f"{source.__name__}{inspect.signature(source)}"
            raise TypeError(f"{role} is {found}; expected a function of {len(dtypes)} argument(s)") from None
        self.role, self.dtypes, self.result = role, dtypes, result
        self.function = rebind(source, lambda value: value.copy() if isinstance(value, np.ndarray) else value)
        self._identity = f"UserFunction({fingerprint(self.function)}, {dtypes}, {result})"

    def __call__(self, *args: Any) -> Any:
        """The meaning in Python."""
        try:
            value = self._simulated(*args)
            if not isinstance(value, int | float | complex | np.number | np.bool_):
                raise TypeError(f"a value of type {type(value).__name__} cannot become {self.result}")
            return self.result.type(value)
        except Exception as error:
            raise self.blame(error) from None

    @cached_property
    def _simulated(self) -> Any:
        return rebind(self.function, lambda value: gpu_math if value is math else value)

    def __repr__(self) -> str:
        return self._identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _numba_type_(self) -> Any:
        compiled = rebind(self.function, wrap=device_function)._builtin

        def rule(*kinds: Any) -> Any:
            try:
                returned, emit = compiled.rule(*kinds)
                check_storable(returned, self.result)
            except Exception as error:
                raise self.blame(error) from None
            result = register_type(self.result)
            return result, lambda context, builder, *values: context.cast(
                builder, emit(context, builder, *values), returned, result
            )

        return Builtin(compiled.function, rule)

    def blame(self, error: Exception) -> UserFunctionError:
        """An error from compiling or running this function, cut down to its cause and its line."""
        code, text = self.function.__code__, re.sub(r"\x1b\[[0-9;]*m", "", str(error))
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


STATIC_CLASSES.add(UserFunction)
