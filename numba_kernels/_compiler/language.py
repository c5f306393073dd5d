"""What kernels are written in, as plain Python: each construct's meaning, and a mark for the compiler.

Nothing here needs a CUDA package, so the simulator runs without one. `gpu` gives each mark its compiled form.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import numpy as np
from greenlet import getcurrent

from .. import _dtypes

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
PACKAGE = __name__.partition(".")[0]
STATIC_CLASSES: set[type] = set()


class Declaration(NamedTuple):
    """The name of the rule that compiles a function, and what that rule needs to know."""

    rule: str
    details: tuple[Any, ...]
    constants: tuple[str, ...]  # the parameters that are evaluated at compile time


def declared(rule: str, *details: Any, constants: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Make a function callable in kernels. Its body is what the simulator runs."""

    def declare(function: Any) -> Any:
        function._declaration = Declaration(rule, details, constants)
        return function

    return declare


def declaration_of(value: Any) -> Declaration | None:
    return vars(value).get("_declaration") if inspect.isfunction(value) or inspect.isclass(value) else None


def is_shipped(value: Any) -> bool:
    """Whether a function or a class is this package's own, and not a user's or a copy."""
    module = sys.modules.get(value.__module__) if str(value.__module__).startswith(f"{PACKAGE}.") else None
    if module is None:
        return False
    if inspect.isclass(value):
        return vars(module).get(value.__name__) is value
    return value.__globals__ is vars(module)


def _callable_from_python(function: Any) -> Any:
    """`numba.cuda` means nothing in Python, so a simulated thread runs a copy that sees a stand-in."""
    if is_shipped(function) and "cuda" not in function.__code__.co_names:
        return function

    @functools.wraps(function)
    def in_python(*args: Any, **named: Any) -> Any:
        simulated = getattr(getcurrent(), "simulated", None)
        return (simulated(function) if simulated else function)(*args, **named)

    return in_python


def methods_of(cls: type) -> dict[str, Any]:
    """The methods that a kernel can call, inherited ones too, as they were written."""
    names = (name for name in dir(cls) if name in ("__getitem__", "__setitem__") or not name.startswith("__"))
    found = {name: inspect.getattr_static(cls, name) for name in names}
    return {name: inspect.unwrap(value) for name, value in found.items() if inspect.isfunction(value)}


def _with_callable_methods(cls: type[T]) -> type[T]:
    for name, method in methods_of(cls).items():
        if (in_python := _callable_from_python(method)) is not method:
            setattr(cls, name, in_python)
    return cls


def device_function(function: F) -> F:
    """Like `cuda.jit(device=True)`, but always inlined, with NumPy's arithmetic, and callable from Python.

    It must not return a register array that it made itself: that storage ends with the call.
    """
    if not inspect.isfunction(function):
        raise TypeError(f"device_function got {function!r}; expected a plain Python function")
    return declared("device_function", function)(_callable_from_python(function))


def checked(check: Callable[..., None]) -> Callable[[F], F]:
    """A `device_function` whose arguments `check` sees first: at compile time, and on the simulator.

    At compile time, every number is 0.
    """

    def declare(function: Any) -> Any:
        parameters, meaning = inspect.signature(function), _callable_from_python(function)

        @functools.wraps(function)
        def in_python(*args: Any, **named: Any) -> Any:
            check(*(parameters.bind(*args, **named).args if named else args))
            return meaning(*args, **named)

        return declared("checked", function, check)(in_python)

    return declare


def static(cls: type[T]) -> type[T]:
    """Make instances of a frozen dataclass compile-time values. Their `repr` must tell them apart."""
    if not inspect.isclass(cls) or cls.__hash__ is None:
        raise TypeError(f"static got {cls!r}; expected a frozen dataclass")
    STATIC_CLASSES.add(cls)
    return _with_callable_methods(cls)


def is_static(value: Any) -> bool:
    return type(value) in STATIC_CLASSES


@dataclass_transform()
def struct(cls: type[T]) -> type[T]:
    """A dataclass that kernels can take, build and call methods on. Its fields are never reassigned."""
    cls = _with_callable_methods(dataclasses.dataclass(slots=True)(cls))
    return declared("struct", cls)(cls)


@dataclasses.dataclass(frozen=True)
class Asm:
    """PTX text in which `$name` stands for the parameter of that name, and `$result` for the result.

    `operands` has one word for each parameter. A number is "r" (int32), "l" (int64), "f" (float32),
    "d" (float64) or "n" (a constant); a pointer is "p"; "-" is not passed. A register array is "in", "out",
    "inout" or "bits" (an input in untyped registers), and becomes the list of its registers.
    """

    text: str
    operands: str = ""
    result: str = ""
    pure: bool = False  # depends on its operands alone, so the compiler may move, merge or drop it


def instruction(describe: Asm | Callable[..., Asm]) -> Callable[[F], F]:
    """Compile calls of the decorated function to `describe`; its body is the meaning in Python.

    Where the text depends on the operands, `describe` is a function. It gets static values as they are,
    and for the rest a type: pointers have `dtype` and `space`, register arrays `dtype`, `size` and `nbytes`.
    """
    return lambda function: declared("instruction", function, describe)(function)


class Reservation(NamedTuple):
    """Static shared memory, and the struct of a compile-time value and a pointer that it is seen through."""

    cls: Any
    known: Any
    dtype: np.dtype
    nbytes: int

    @property
    def alignment(self) -> int:
        """Up to the period of the widest swizzle."""
        return min(self.nbytes & -self.nbytes, 1024) if self.nbytes % 16 == 0 else 16


def reserving(reserve: Callable[[np.dtype, int, int], Any]) -> Callable[[Callable[..., Reservation]], Any]:
    """Each place that calls the decorated function gets its own memory. `reserve` is its meaning."""

    def declare(function: Any) -> Any:
        @functools.wraps(function)
        def in_python(*args: Any, **named: Any) -> Any:
            wanted = function(*args, **named)
            return wanted.cls(wanted.known, reserve(wanted.dtype, wanted.nbytes, wanted.alignment))

        return declared("reserving", function, constants=tuple(inspect.signature(function).parameters))(
            in_python
        )

    return declare


@declared("loop", "full")
def static_range(*bounds: int) -> range:
    """`range`, unrolled at compile time, so that a register array indexed by it stays in registers.

    The bounds must be constants, or come from an enclosing `static_range`.
    """
    return range(*bounds)


@declared("loop", "disable")
def rolled_range(*bounds: int) -> range:
    """An int32 `range` that is never unrolled, for a loop whose copies would only cost registers."""
    return range(*bounds)


@declared("ceil_div")
def ceil_div(count: Any, size: Any) -> Any:
    """How many pieces of `size` it takes to cover `count`. It serves on the host too."""
    return (count + size - 1) // size


@declared("convert", constants=("dtype",))
def convert(value: Any, dtype: Any) -> Any:
    """`value` as it would read back from an array of `dtype`."""
    dtype = dtype if isinstance(dtype, np.dtype) else _dtypes.parse(dtype)
    value = dtype.type(value)
    return np.float32(value) if dtype in _dtypes.NARROW_FLOATS else value
