"""Semirings: what "add" and "multiply" mean in a sparse product."""

import itertools
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import UserFunction, static
from .._runtime import as_scalar, rank


@dataclass(frozen=True)
class Semiring:
    """Two plain Python functions of two numbers, which are compiled into the kernel.

    Parameters
    ----------
    add, multiply : functions
        They take and give numbers of the result's type. Globals and closures are read at each call.
    identity : number
        `add(identity, x)` is `x`. For integers, an infinity stands for the type's extreme value.
    reorder : bool
        Declares `add` associative and commutative, which lets a whole warp work on one long entry.
        Otherwise every sum is formed from left to right.
    """

    add: Callable[[Any, Any], Any]
    multiply: Callable[[Any, Any], Any]
    identity: Any
    _: KW_ONLY
    reorder: bool = False

    def __post_init__(self) -> None:
        for name in ("add", "multiply"):
            if not callable(function := getattr(self, name)):
                raise TypeError(f"{name} is {function!r}; expected a function of two numbers")
        element("identity", self.identity, _dtypes.complex128)


def element(name: str, value: Any, dtype: np.dtype) -> Any:
    """`value` as a NumPy scalar of `dtype`, if that can hold it."""
    value = _dtypes.number(name, value)
    if dtype.kind == "c":
        return as_scalar(dtype, value)
    real: Any = value.real
    if dtype.kind == "f" and not value.imag:
        return as_scalar(dtype, real)
    if not value.imag:
        real = int(real) if isinstance(real, Integral) else float(real)
        lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        whole = {math.inf: highest, -math.inf: lowest}.get(real, real)
        if lowest <= whole <= highest and whole == int(whole):
            return dtype.type(whole)
    raise ValueError(f"{name} is {value!r}; expected a value of the result's type, {dtype}")


def _plus(x: Any, y: Any) -> Any:
    return x + y


def _times(x: Any, y: Any) -> Any:
    return x * y


def _pair(x: Any, y: Any) -> int:
    return 1


# A NaN wins, as in np.minimum and np.maximum. Python's own would make the result depend on the order.
def _min(x: Any, y: Any) -> Any:
    return x if x < y or x != x else y


def _max(x: Any, y: Any) -> Any:
    return x if x > y or x != x else y


BUILT_IN = {
    name: Semiring(add, multiply, identity, reorder=True)
    for name, add, multiply, identity in [
        ("plus_times", _plus, _times, 0),
        ("plus_pair", _plus, _pair, 0),
        ("min_plus", _min, _plus, math.inf),
        ("max_plus", _max, _plus, -math.inf),
        ("max_times", _max, _times, -math.inf),
        ("max_min", _max, _min, -math.inf),
        ("min_max", _min, _max, math.inf),
        ("or_and", _max, _min, False),
    ]
}


@static
@dataclass(frozen=True)
class CompiledSemiring:
    """A semiring as a kernel has it: its functions take and give numbers of `dtype`."""

    dtype: np.dtype
    add: UserFunction
    multiply: UserFunction
    reorder: bool
    reads_values: bool


def check_semiring(semiring: Any) -> None:
    if not isinstance(semiring, Semiring) and not (isinstance(semiring, str) and semiring in BUILT_IN):
        kind = ValueError if isinstance(semiring, str) else TypeError
        raise kind(f"semiring is {semiring!r}; expected a Semiring or one of {', '.join(BUILT_IN)}")


def compiled(
    semiring: Any, factors: np.dtype, wished: Any = None, name: str = "out_dtype"
) -> tuple[CompiledSemiring, Any, np.dtype]:
    """What the caller's `semiring` means for such factors: its compiled form, identity and result's type.

    `wished` is the type that the caller's argument `name` asks for, if any.
    """
    check_semiring(semiring)
    result = _natural_type(semiring, factors)
    if wished is not None:
        result = _wished_type(result, wished, name)
    if isinstance(semiring, str):
        if result.kind == "c" and semiring not in ("plus_times", "plus_pair", "or_and"):
            found = f"semiring is {semiring!r} but the values are {result}"
            raise TypeError(f"{found}; expected real ones, which have an order")
        dtype = _dtypes.bool_ if semiring == "or_and" else _dtypes.widened(result)
        return *_built_in(semiring, dtype), result
    ring = _compile(semiring, dtype := _dtypes.widened(result), reads_values=True)
    if dtype.kind in "biu" and wished is None:
        _warn_of_fractions(ring)
    return ring, element("identity", semiring.identity, dtype), result


def _compile(semiring: Semiring, dtype: np.dtype, reads_values: bool) -> CompiledSemiring:
    add, multiply = (
        UserFunction(role, getattr(semiring, role), (dtype, dtype), dtype) for role in ("add", "multiply")
    )
    return CompiledSemiring(dtype, add, multiply, bool(semiring.reorder), reads_values)


@cache
def _built_in(name: str, dtype: np.dtype) -> tuple[CompiledSemiring, Any]:
    semiring = BUILT_IN[name]
    return _compile(semiring, dtype, name != "plus_pair"), element("identity", semiring.identity, dtype)


def _natural_type(semiring: str | Semiring, factors: np.dtype) -> np.dtype:
    if isinstance(semiring, Semiring):
        return factors
    if semiring == "or_and":
        return _dtypes.bool_
    return (
        _dtypes.int64 if semiring == "plus_pair" or (factors.kind == "b" and "plus" in semiring) else factors
    )


def _wished_type(natural: np.dtype, wished: Any, name: str) -> np.dtype:
    try:
        dtype = _dtypes.parse(wished)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    if dtype in _dtypes.FLOAT8:
        raise TypeError(f"{name} is {dtype}; expected a wider type")
    if rank(dtype) < rank(natural) or (dtype.kind == "b" and natural.kind != "b"):
        raise TypeError(
            f"{name} is {dtype}; expected a kind of number that can hold the product, of {natural}"
        )
    return dtype


def _warn_of_fractions(ring: CompiledSemiring) -> None:
    if role := _role_with_fractions(ring):
        message = (
            f"the semiring's {role} gives fractions, which are lost in a result of {ring.dtype}; "
            "pass a floating-point out_dtype to keep them, or an integer one to drop them"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)


@cache
def _role_with_fractions(ring: CompiledSemiring) -> str | None:
    """The functions are tried on a few pairs of numbers."""
    numbers = [ring.dtype.type(number) for number in (0, 1, 2, 3, 7, 101)]
    for user, pair in itertools.product((ring.multiply, ring.add), itertools.product(numbers, repeat=2)):
        with np.errstate(all="ignore"), suppress(Exception):  # a real fault is reported when it is compiled
            value = user.function(*pair)
            if math.isfinite(value) and value != int(value):
                return user.role
    return None
