"""`cuda.libdevice`. A function is computed in float64 and rounded, so a fast one is better than a GPU's."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from ..._compiler import as_element, libdevice_signature
from . import numbers
from .rounding import rounded, to_integer
from .samples import pure

_AS_IN_NUMPY = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor
fmax fmin fmod hypot ldexp log log10 log1p log2 modf pow rint sin sinh sqrt tan tanh trunc"""
_IN_SCIPY = {
    **{name: name for name in ("erf", "erfc", "erfcinv", "erfcx", "erfinv", "j0", "j1", "y0", "y1")},
    **{"lgamma": "gammaln", "tgamma": "gamma", "normcdf": "ndtr", "normcdfinv": "ndtri"},
}


def _special(name: str, *args: Any) -> Any:
    return getattr(import_module("scipy.special"), name)(*args)


def _sin_pi(x: float) -> float:
    if not math.isfinite(x):
        return math.nan
    rest = math.remainder(x, 1)
    return math.sin(math.pi * rest) * (-1 if (x - rest) % 2 else 1) if rest else math.copysign(0, x)


def _cos_pi(x: float) -> float:
    if not math.isfinite(x):
        return math.nan
    rest = abs(math.remainder(x, 2))
    return math.cos(math.pi * rest) if rest < 0.25 else _sin_pi(0.5 - rest)


def _round_away(x: float) -> float:
    part, whole = np.modf(x)
    return float(whole + np.sign(x) if abs(part) >= 0.5 else whole)


def _remainder_and_quotient(x: float, y: float) -> tuple[float, int]:
    if not y or not math.isfinite(x) or y != y:
        return math.nan, 0
    quotient = round(Fraction(x) / Fraction(y)) if math.isfinite(y) else 0
    return math.remainder(x, y), abs(quotient) % 8 * (-1 if quotient < 0 else 1)


def _exponent(x: float) -> float:
    return math.frexp(x)[1] - 1 if x and math.isfinite(x) else abs(x) if x else -math.inf


def _byte_perm(x: int, y: int, choice: int) -> int:
    pool = (x % 2**32 | y % 2**32 << 32).to_bytes(8, "little")
    return int.from_bytes([pool[choice >> shift & 7] for shift in (0, 4, 8, 12)], "little")


def _low_24(x: int) -> int:
    return (x + 2**23) % 2**24 - 2**23


def _as_type(source: Any, target: Any) -> Callable[[Any], Any]:
    return lambda value: np.asarray(value).astype(source).view(target)[()]


def _unsigned(width: int, function: Callable[..., int]) -> Callable[..., int]:
    """Numba gives these functions signed types."""
    return lambda *args: function(*(arg % 2**width for arg in args))


_ON_UNSIGNED: dict[str, Callable[..., Any]] = {
    "max": max,
    "min": min,
    "hadd": lambda x, y: x + y >> 1,
    "rhadd": lambda x, y: x + y + 1 >> 1,
    "mulhi": lambda x, y: x * y >> 32,
    "sad": lambda x, y, z: abs(x - y) + z,
}
# These take Python's numbers. A name with an "f" after it means the same.
_MEANINGS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: partial(_special, theirs) for name, theirs in _IN_SCIPY.items()},
    **_ON_UNSIGNED,
    **{f"u{name}": _unsigned(32, function) for name, function in _ON_UNSIGNED.items()},
    **{"abs": abs, "llabs": abs, "llmax": max, "llmin": min},
    **{"ullmax": _unsigned(64, max), "ullmin": _unsigned(64, min)},
    "mul24": lambda x, y: _low_24(x) * _low_24(y),
    "umul24": _unsigned(24, lambda x, y: x * y),
    "mul64hi": lambda x, y: x * y >> 64,
    "umul64hi": _unsigned(64, lambda x, y: x * y >> 64),
    "byte_perm": _byte_perm,
    "jn": lambda n, x: _special("jv", n, x) if n >= 0 else math.nan,
    "yn": lambda n, x: _special("yn", n, x) if n >= 0 else math.nan,
    "exp10": lambda x: np.power(10.0, x),
    "powi": lambda x, n: np.power(x, float(n)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "fdivide": np.divide,
    "fdim": lambda x, y: 0.0 if x <= y else x - y,
    "saturate": lambda x: min(x, 1.0) if x > 0 else 0.0,
    "sinpi": _sin_pi,
    "cospi": _cos_pi,
    "sincos": lambda x: (np.sin(x), np.cos(x)),
    "sincospi": lambda x: (_sin_pi(x), _cos_pi(x)),
    "nearbyint": np.rint,
    "round": _round_away,
    "llrint": lambda x: to_integer(x, np.int64, "rn"),
    "llround": lambda x: to_integer(_round_away(x), np.int64, "rn"),
    "frexp": math.frexp,
    "scalbn": np.ldexp,
    "logb": _exponent,
    "ilogb": lambda x: -(2**31) if x != x else to_integer(_exponent(x), np.int32, "rn"),
    "remainder": lambda x, y: _remainder_and_quotient(x, y)[0],
    "remquo": _remainder_and_quotient,
    **dict.fromkeys(("finite", "isfinited"), math.isfinite),
    **dict.fromkeys(("isinf", "isinfd"), math.isinf),
    **dict.fromkeys(("isnan", "isnand"), math.isnan),
    **dict.fromkeys(("signbit", "signbitd"), np.signbit),
    "double2hiint": lambda x: int(np.float64(x).view(np.int64)) >> 32,
    "double2loint": lambda x: int(np.float64(x).view(np.int64)),
    "hiloint2double": lambda high, low: np.int64(high << 32 | low % 2**32).view(np.float64),
}
# These need their arguments in the very types.
_TYPED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("popc", "popcll"), numbers.count_bits),
    **dict.fromkeys(("clz", "clzll"), numbers.leading_zeros),
    **dict.fromkeys(("brev", "brevll"), numbers.reversed_bits),
    **dict.fromkeys(("ffs", "ffsll"), numbers.first_set_bit),
    **dict.fromkeys(("fma", "fmaf"), numbers.NUMBERS["fma"]),
    **dict.fromkeys(("nextafter", "nextafterf"), np.nextafter),
    "float_as_int": _as_type(np.float32, np.int32),
    "int_as_float": _as_type(np.int32, np.float32),
    "double_as_longlong": _as_type(np.float64, np.int64),
    "longlong_as_double": _as_type(np.int64, np.float64),
    "float2half_rn": _as_type(np.float16, np.int16),
    "half2float": _as_type(np.int16, np.float16),
}
C_TYPES: dict[str, Any] = {
    **{"char": np.int8, "short": np.int16, "int": np.int32, "ll": np.int64},
    **{"uchar": np.uint8, "ushort": np.uint16, "uint": np.uint32, "ull": np.uint64},
    **{"half": np.float16, "float": np.float32, "double": np.float64},
}


def conversion(name: str) -> Callable[[Any], Any] | None:
    """The meaning of a name such as "float2int_rz"."""
    found = re.fullmatch(r"([a-z]+)2([a-z]+)(?:_(r[nzdu]))?", name)
    if not found or not {found[1], found[2]} <= C_TYPES.keys():
        return None
    source, target, mode = C_TYPES[found[1]], C_TYPES[found[2]], found[3] or "rn"
    if issubclass(target, np.integer):
        return lambda value: to_integer(source(value), target, mode)
    return lambda value: rounded("convert", target, mode, np.asarray(value).astype(source)[()])


def _meaning(name: str, result: Any) -> Callable[..., Any] | None:
    if found := _TYPED.get(name) or conversion(name):
        return found
    if directed := re.fullmatch(r"(?:[df](add|sub|mul|div|rcp|r?sqrt)|(fma)f?)_(r[nzdu])", name):
        return partial(rounded, directed[1] or directed[2], result.type, directed[3])
    name = name.removeprefix("fast_")
    meaning = _MEANINGS.get(name) or _MEANINGS.get(name.removesuffix("f"))
    return meaning and (lambda *args: meaning(*(arg.item() for arg in args)))


def _as(dtype: np.dtype, value: Any) -> Any:
    return dtype.type(as_element(value, dtype))


@cache
def libdevice_function(name: str) -> Any:
    """None if the simulator lacks it."""
    given, results = libdevice_signature(name)
    if (meaning := _meaning(name, results[0])) is None:
        return None

    @pure
    def function(*args: Any) -> Any:
        found = meaning(*(_as(dtype, arg) for dtype, arg in zip(given, args, strict=True)))
        return _as(results[0], found) if len(results) == 1 else tuple(map(_as, results, found))

    return function
