"""NumPy's common functions of real numbers, which Numba compiles for the CPU but numba-cuda lacks.

Without them, a user's function that works on the CPU and on the simulator would fail on a GPU.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba.cuda import ufuncs

_OF_FLOATS: dict[Any, Any] = {
    np.exp: lambda x: math.exp(x),
    np.exp2: lambda x: math.exp2(x),
    np.expm1: lambda x: math.expm1(x),
    np.log1p: lambda x: math.log1p(x),
    np.sqrt: lambda x: math.sqrt(x),
    np.fabs: lambda x: abs(x),
    np.power: lambda x, y: math.pow(x, y),
    np.copysign: lambda x, y: math.copysign(x, y),
    np.isinf: lambda x: math.isinf(x),
    np.isfinite: lambda x: math.isfinite(x),
    np.floor: lambda x: math.floor(x),
    np.ceil: lambda x: math.ceil(x),
}
_OF_NUMBERS: dict[Any, Any] = {
    np.add: lambda x, y: x + y,
    np.subtract: lambda x, y: x - y,
    np.multiply: lambda x, y: x * y,
    np.negative: lambda x: -x,
    np.square: lambda x: x * x,
    np.absolute: lambda x: abs(x),
    np.sign: lambda x: x if x != x else (x > 0) - (x < 0),
}
_theirs = ufuncs.ufunc_db


def _loop(function: Any) -> Any:
    return lambda context, builder, typed, values: context.compile_internal(builder, function, typed, values)


@cache
def _with_ours() -> dict[Any, Any]:
    known = _theirs()
    for functions, letters in ((_OF_FLOATS, "fd?"), (_OF_NUMBERS, "iIlLqQfd")):
        for ufunc, function in functions.items():
            loops = [loop for loop in ufunc.types if set(loop) <= set(f"{letters}->") and loop[0] != "?"]
            known.setdefault(ufunc, dict.fromkeys(loops, _loop(function)))
    return dict(known)


ufuncs.ufunc_db = _with_ours
