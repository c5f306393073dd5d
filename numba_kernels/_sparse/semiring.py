"""Semirings: what "add" and "multiply" mean in a sparse product."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .. import _dtypes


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
        return dtype.type(value)
    real: Any = value.real
    if dtype.kind == "f" and not value.imag:
        return dtype.type(real)
    if not value.imag:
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


def resolve(semiring: Any, factors: np.dtype) -> tuple[Semiring, np.dtype]:
    """The semiring that the caller's argument means, and the type in which it works on such factors."""
    if isinstance(semiring, Semiring):
        return semiring, factors
    if not isinstance(semiring, str) or semiring not in BUILT_IN:
        kind = ValueError if isinstance(semiring, str) else TypeError
        raise kind(f"semiring is {semiring!r}; expected a Semiring or one of {', '.join(BUILT_IN)}")
    if semiring == "or_and":
        return BUILT_IN[semiring], _dtypes.bool_
    if semiring == "plus_pair" or (factors.kind == "b" and "plus" in semiring):
        return BUILT_IN[semiring], _dtypes.int64
    if factors.kind == "c" and semiring != "plus_times":
        raise TypeError(
            f"semiring is {semiring!r} but the values are {factors}; expected real ones, which have an order"
        )
    return BUILT_IN[semiring], factors
