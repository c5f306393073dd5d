"""Functions of one number that are applied to each element of a product."""

import math
from typing import Any

import numpy as np

from .._compiler import UserFunction
from .._dtypes import float32
from .kernels import activations

_HALF_ROOT_2 = math.sqrt(0.5)


def _relu(x: Any) -> Any:
    return 0 if x < 0 else x  # NaN stays


def _gelu(x: Any) -> Any:
    return 0.5 * x * math.erfc(-_HALF_ROOT_2 * x)  # 1 + erf would lose all the digits of the left tail


def _silu(x: Any) -> Any:
    small = math.exp(-abs(x))  # never overflows
    return x * (small if x < 0 else 1) / (1 + small)


_BUILT_IN = {"relu": _relu, "gelu": _gelu, "silu": _silu}
_IN_KERNELS = {_gelu.__code__: activations.gelu, _silu.__code__: activations.silu}


def for_kernels(epilogue: UserFunction | None) -> UserFunction | None:
    """The same function; or where we have one, its form in the GPU's own instructions."""
    if epilogue and epilogue.result == float32 and epilogue.code in _IN_KERNELS:
        return UserFunction("epilogue", _IN_KERNELS[epilogue.code], epilogue.dtypes, float32)
    return epilogue


def epilogue_of(epilogue: Any, dtype: np.dtype) -> UserFunction | None:
    """The caller's argument, as a function on `dtype`."""
    if epilogue is None:
        return None
    if not callable(epilogue):
        if not isinstance(epilogue, str) or epilogue not in _BUILT_IN:
            kind = ValueError if isinstance(epilogue, str) else TypeError
            raise kind(
                f"epilogue is {epilogue!r}; expected 'relu', 'gelu', 'silu' or a function of one number"
            )
        if dtype.kind not in ("fi" if epilogue == "relu" else "f"):
            raise TypeError(
                f"epilogue is {epilogue!r} but the result is {dtype}; expected a real floating-point one"
            )
        epilogue = _BUILT_IN[epilogue]
    return UserFunction("epilogue", epilogue, (dtype,), dtype)
