"""Exact arithmetic that is rounded once: "rn" to the nearest, "rz" toward zero, "rd" down and "ru" up."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

TO_INTEGER: dict[str, Any] = {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}


def _root(x: Fraction) -> Fraction:
    """Exact, or between two numbers that are far too close for any float to fall between them."""
    scaled = x.numerator * x.denominator << 256
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), x.denominator << 129)


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


# Each in fractions, and in floats for the infinities, NaN and the sign of 0.
OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "div": (operator.truediv, operator.truediv),
    "fma": (_multiply_add, lambda a, b, c: c if np.isinf(c) and np.isfinite([a, b]).all() else a * b + c),
    "rcp": (lambda x: 1 / x, np.reciprocal),
    "sqrt": (_root, np.sqrt),
    "rsqrt": (lambda x: _root(1 / x), lambda x: 1 / np.sqrt(x)),
    "convert": (operator.pos, operator.pos),
}


def _to_float(exact: Fraction, scalar: Any, mode: str) -> Any:
    facts, size = np.finfo(scalar), abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, facts.minexp) - facts.nmant)
    size = abs(TO_INTEGER[mode](exact / unit) * unit)
    if size > float(facts.max):
        stays_finite = mode in ("rz", "rd" if exact > 0 else "ru")
        return scalar(facts.max if stays_finite else np.inf) * scalar(1 if exact > 0 else -1)
    return scalar(float(size) if exact > 0 else -float(size))


def rounded(operation: str, scalar: Any, mode: str, *operands: Any) -> Any:
    """The result as a `scalar`, which is a NumPy type of floats."""
    in_fractions, in_floats = OPERATIONS[operation]
    numbers = [x.item() if isinstance(x, np.generic) else x for x in operands]
    try:
        exact = in_fractions(*map(Fraction, numbers))
    except (ArithmeticError, ValueError):
        exact = None
    if exact:
        return _to_float(exact, scalar, mode)
    if exact == 0 and mode == "rd" and operation in ("add", "sub", "fma"):  # what cancels gives -0
        negated = [x if operation == "fma" and n == 0 else -x for n, x in enumerate(numbers)]
        return -scalar(in_floats(*map(np.float64, negated)))
    return scalar(in_floats(*map(np.float64, numbers)))


def to_integer(value: Any, scalar: Any, mode: str) -> Any:
    """As PTX's `cvt`: the nearest value of the type, and for NaN 0, or in 64 bits the top bit alone."""
    bounds = np.iinfo(scalar)
    if value != value:
        return np.uint64(1 << 63).astype(scalar) if bounds.bits == 64 else scalar(0)
    whole = TO_INTEGER[mode](float(value)) if math.isfinite(value) else float(value)
    return scalar(min(max(whole, bounds.min), bounds.max))
