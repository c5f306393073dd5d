"""`cuda.fp16`. The approximate functions, such as `hsin`, are rounded correctly here."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from .libdevice import conversion
from .rounding import rounded
from .samples import pure


def _saturated(compute: Callable[..., Any], *args: Any) -> Any:
    return np.float16(min(found, 1) if (found := compute(*args)) > 0 else 0)


def _unordered(compare: Callable[..., Any], a: Any, b: Any) -> Any:
    return np.isnan(a) | np.isnan(b) | compare(a, b)


def _in_float64(compute: Callable[..., Any], value: Any) -> Any:
    return np.float16(compute(np.float64(value)))


_fma = partial(rounded, "fma", np.float16, "rn")
_EXACT: dict[str, Any] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "fma": _fma}
_COMPARISONS: dict[str, Any] = {name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt")}
_COMPARISONS["ne"] = lambda a, b: (a < b) | (a > b)
_AS_IN_NUMPY = "ceil cos exp exp2 floor log log10 log2 rint sin sqrt tanh trunc"
_OF_ONE: dict[str, Any] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "exp10": partial(np.power, 10.0),
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh_approx": np.tanh,
}
_ON_HALVES: dict[str, Any] = {
    **_EXACT,
    **{f"{name}_rn": compute for name, compute in _EXACT.items()},
    **{f"{name}_sat": partial(_saturated, compute) for name, compute in _EXACT.items()},
    **_COMPARISONS,
    **{f"{name}u": partial(_unordered, compare) for name, compare in _COMPARISONS.items()},
    **{name: partial(_in_float64, compute) for name, compute in _OF_ONE.items()},
    **{"abs": abs, "neg": operator.neg, "div": operator.truediv, "isnan": np.isnan},
    **{"max": np.fmax, "min": np.fmin, "max_nan": np.maximum, "min_nan": np.minimum},
    "fma_relu": lambda *args: np.maximum(_fma(*args), np.float16(0)),
    "isinf": lambda x: np.int32(np.sign(x) if np.isinf(x) else 0),
    "alf_as_short": lambda x: x.view(np.int16),
    "alf_as_ushort": lambda x: x.view(np.uint16),
}


@cache
def half_function(name: str) -> Any:
    """None if the simulator lacks it."""
    name = name.lstrip("_")
    if name in ("short_as_half", "ushort_as_half"):
        return pure(lambda bits: np.uint16(int(bits) % 2**16).view(np.float16))
    if meaning := _ON_HALVES.get(name.removeprefix("h")):
        return pure(lambda *args: meaning(*map(np.float16, args)))
    return (converting := conversion(name)) and pure(converting)
