"""Numba's arithmetic in Python, for plain kernels on the simulator.

Numba's own tables give the type of each operation. An int64 is a Python int, which is the fastest to compute
with, and every other number is a NumPy scalar.
"""

import cmath
import enum
import math
import operator
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba import types

from .interrupts import compiling

# Python's `math` raises errors where a GPU's gives an infinity or NaN.
_FROM_NUMPY = (
    "acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 pow sin sinh sqrt tan tanh"
)
gpu_math = SimpleNamespace(**vars(math) | {name: partial(getattr(np, name)) for name in _FROM_NUMPY.split()})

_SCALARS = {np.dtype(letter).type for letter in "?bBhHiIlLqQefdFD"}
_KINDS: dict[type, Any] = {
    cls: getattr(types, np.dtype(cls).name.replace("bool", "boolean")) for cls in _SCALARS
}
_KINDS |= {bool: types.boolean, int: types.int64, float: types.float64, complex: types.complex128}
_PLAIN = {getattr(operator, f"i{name.rstrip('_')}"): getattr(operator, name) for name in (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_", "xor"
)}  # fmt: skip
_COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
_RING = operator.add, operator.sub, operator.mul
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_OF_INTEGERS: dict[Any, Any] = {
    **{
        op: op for op in (operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor)
    },
    operator.floordiv: lambda x, y: x // y if y and (x, y) != (-(2**63), -1) else 0,
    operator.mod: lambda x, y: x % y if y else 0,
    # Numba leaves other counts than 0 to 63 undefined. These are the results of a GPU's instructions.
    operator.lshift: lambda x, y: x << min(y % 2**32, 64),
    operator.rshift: lambda x, y: x >> min(y % 2**32, 64),
    min: min,
    max: max,
}
_OF_FLOATS: dict[Any, Any] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, abs)},
    **{getattr(math, name): getattr(np, name) for name in f"{_FROM_NUMPY} floor ceil trunc fmod".split()},
    math.remainder: lambda x, y: math.remainder(x, y) if y and math.isfinite(x) else math.nan,
    min: lambda *values: np.fmin.reduce(values),  # unlike a CPU, a GPU passes over a NaN
    max: lambda *values: np.fmax.reduce(values),
}


@cache
def typing_context() -> Any:
    """The GPU's differs a little: `math.floor` gives a float there."""
    with compiling():
        if find_spec("numba_cuda"):
            from numba.cuda.descriptor import cuda_target as target
        else:
            from numba.core.registry import cpu_target as target
        target.typing_context.refresh()
    return target.typing_context


def kind_of(value: Any) -> Any:
    """Numba's type of a number, a tuple of those for a tuple, and None for anything else."""
    if type(value) is tuple:
        return tuple(map(kind_of, value))
    return _KINDS.get(type(value)) or (types.int64 if isinstance(value, int) else None)


@cache
def unified(first: Any, second: Any) -> Any:
    """The kind of a variable that is given both."""
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, tuple) and isinstance(second, tuple):
        return tuple(map(unified, first, second))
    return None if tuple in (type(first), type(second)) else typing_context().unify_pairs(first, second)


def choose_signature(signatures: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    """The one of a jitted function's that Numba would call with these arguments."""
    if len(signatures) == 1:
        return signatures[0]
    kinds = [kind_of(arg) if np.isscalar(arg) else numba.typeof(sample_of(arg)) for arg in args]
    if found := typing_context().resolve_overload("the function", signatures, kinds, {}):
        return found
    raise TypeError(f"the arguments are {kinds}; expected those of one of {signatures}")


def sample_of(value: Any) -> Any:
    """For an array, one that can be read at index 0 with no effect."""
    if type(value) is tuple:
        return tuple(map(sample_of, value))
    if hasattr(type(value), "sample"):  # a record
        return value.sample()
    if not (getattr(value, "ndim", 0) and isinstance(getattr(value, "dtype", None), np.dtype)):
        return value
    ones = np.ones((1,) * value.ndim, value.dtype)
    return ones.view(np.recarray) if ones.dtype.names else ones


@cache
def converter(kind: Any) -> Callable[[Any], Any]:
    """Converts to `kind` as Numba does: integers wrap, and nothing raises an error."""
    if isinstance(kind, tuple | types.BaseTuple):
        parts = [converter(part) for part in kind]
        return lambda values: tuple(convert(value) for convert, value in zip(parts, values, strict=True))
    if isinstance(kind, types.Boolean):
        return bool
    if not isinstance(kind, types.Number):
        return lambda value: value
    scalar = np.dtype(str(types.unliteral(kind))).type
    if not isinstance(kind, types.Integer):
        return lambda value: scalar(np.int64(value) if type(value) is int else value)
    bounds, wide = np.iinfo(scalar), np.iinfo(np.int32 if kind.bitwidth < 32 else scalar)
    low, high, count, scalar = bounds.min, bounds.max, 2**kind.bitwidth, int if scalar is np.int64 else scalar

    def to_integer(value: Any) -> Any:
        if isinstance(value, float | np.floating):  # past the type's range a GPU gives the nearest value
            value = 0 if value != value else min(max(float(value), wide.min), wide.max)
        value = int(value)
        return scalar(value if low <= value <= high else (value - low) % count + low)

    return to_integer


def as_element(value: Any, dtype: Any) -> Any:
    """`value` on its way into an array. NumPy would refuse an integer that does not fit."""
    is_integer = isinstance(dtype, np.dtype) and dtype.kind in "iu" and type(value) is not dtype.type
    return converter(_KINDS[dtype.type])(value) if is_integer and type(value) in _KINDS else value


def bit_counter(value: Any) -> Callable[[], Any]:
    """`value.bit_count`, which in Python leaves out the bits of a negative number's sign."""
    kind = kind_of(value)
    return lambda: converter(kind)((int(value) % 2**kind.bitwidth).bit_count())


class TypedRange:
    """A range over another type than int64."""

    def __init__(self, kind: Any, *bounds: int) -> None:
        self.convert, self.range = converter(kind), range(*bounds)

    def __iter__(self) -> Iterator[Any]:
        return map(self.convert, self.range)

    def __len__(self) -> int:
        return len(self.range)


class Operation(dict[tuple[type, ...], Any]):
    """An operator or a function, which on numbers means what it does to Numba.

    As a dictionary, it gives that meaning for the classes of the arguments.
    """

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self._function(*args, **named) if named else self[tuple(map(type, args))](*args)

    def __missing__(self, classes: tuple[type, ...]) -> Any:
        kinds = tuple(_KINDS.get(cls) or (types.int64 if issubclass(cls, int) else None) for cls in classes)
        self[classes] = _shortcut(_PLAIN.get(self._function, self._function), classes) or self._specialise(
            kinds
        )
        return self[classes]

    def _specialise(self, kinds: tuple[Any, ...]) -> Any:
        if not kinds or not all(isinstance(kind, types.Type) for kind in kinds):
            return self._function
        function, context = _PLAIN.get(self._function, self._function), typing_context()
        with compiling():
            try:
                is_operator = getattr(function, "__module__", "") == "_operator"
                typed = function if is_operator else context.resolve_value_type(function)
                signature = context.resolve_function_type(typed, kinds, {})
            except Exception:  # the typing contexts have no errors in common
                signature = None
        if signature is None:  # it will not compile for a GPU
            return function
        return _meaning(function, kinds if function in (min, max) else signature.args, signature.return_type)


def _shortcut(function: Any, classes: tuple[type, ...]) -> Any:
    """The same meaning, but faster, for what most kernels mostly do."""
    if len(classes) != 2:
        return None
    if function in (operator.is_, operator.is_not) and any(issubclass(cls, enum.Enum) for cls in classes):
        return function
    if classes in ((np.float32, np.float32), (np.float64, np.float64)):
        return function if function in (*_COMPARISONS, *_RING, operator.truediv) else None
    if not set(classes) <= {int, np.int32, np.int64}:
        return None
    if function in _COMPARISONS:
        return lambda x, y: function(int(x), int(y))
    if function not in (*_RING, operator.floordiv, operator.mod):
        return None
    compute, wrap = _OF_INTEGERS[function], converter(types.int64)
    return lambda x, y: found if _LOWEST <= (found := compute(int(x), int(y))) <= _HIGHEST else wrap(found)


def _meaning(function: Any, given: tuple[Any, ...], result: Any) -> Any:
    """For arguments that Numba converts to the kinds `given`."""
    finish = converter(result)
    if function is range:
        return range if result.dtype == types.int64 else partial(TypedRange, result.dtype)
    if function in (int, float):
        return finish
    if function is round and given[0] == types.float32 and len(given) == 2:
        given = types.float64, given[1]  # as on a GPU
    if function is math.modf:  # which Numba lacks on a CPU
        return lambda value: np.modf(converter(given[0])(value))
    if isinstance(result, types.Integer) and function in _OF_INTEGERS:
        compute = _OF_INTEGERS[function]
        if len(set(given)) == 1 or function not in (operator.floordiv, operator.mod, min, max):
            return lambda *args: finish(compute(*map(int, args)))
        return lambda *args: finish(compute(*[int(finish(arg)) for arg in args]))
    has_complex = any(isinstance(kind, types.Complex) for kind in given)
    if function in _COMPARISONS:
        compute = function
    elif isinstance(result, types.Float) and function in _OF_FLOATS and not has_complex:
        compute, given = _OF_FLOATS[function], (result,) * len(given)
    elif isinstance(function, np.ufunc):
        compute, given = function, given if result == types.boolean or has_complex else (result,) * len(given)
    else:
        compute = _compiled(function, tuple(types.float32 if k == types.float16 else k for k in given))
    convert = [converter(kind) for kind in given]
    return lambda *args: finish(compute(*map(operator.call, convert, args)))


def _compiled(function: Any, kinds: tuple[Any, ...]) -> Any:
    """What is rare or intricate, such as powers and `round`, is left to Numba's code for the CPU."""
    call = (lambda x: function(x)) if len(kinds) == 1 else (lambda x, y: function(x, y))
    with compiling():
        jitted = numba.njit(kinds, error_model="numpy")(call)
    scalars = [np.dtype(str(kind)).type for kind in kinds]
    return lambda *args: jitted(*map(operator.call, scalars, args))


def _cast(kind: Any, original: Any) -> Any:
    convert = converter(kind)
    return lambda value=0: convert(value) if type(value) in _KINDS else original(value)


@cache
def _meanings() -> dict[int, Any]:
    """By the function's id, since not everything that can be called can be hashed."""
    on_numbers = abs, divmod, float, int, max, min, pow, range, round, *vars(operator).values()
    ufuncs = [value for value in vars(np).values() if isinstance(value, np.ufunc)]
    found = {
        id(each): Operation(each)
        for each in (*on_numbers, *vars(math).values(), *vars(cmath).values(), *ufuncs)
        if callable(each)
    }
    found |= {id(getattr(gpu_math, name)): found[id(getattr(math, name))] for name in _FROM_NUMPY.split()}
    for cls in _SCALARS:
        found[id(cls)] = found[id(_KINDS[cls])] = _cast(_KINDS[cls], cls)
    return found


def meaning_of(function: Any) -> Any:
    """What a call of `function` does in a plain kernel. If that is not `function`, it has no side effect."""
    return _meanings().get(id(function), function)
