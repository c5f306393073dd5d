"""Lets `@cuda.jit(signature)` be used where there is no GPU, so that such a kernel can be simulated.

Numba compiles and loads it at once, and fails without a driver. Importing this wraps `cuda.jit`: it then
gives a function that is compiled later, and in either case notes the signatures. Nothing else changes.
"""

import functools
from typing import Any

from numba import cuda
from numba.core import sigutils
from numba.core.typing import signature

_jit = cuda.jit


def _normalised(given: Any) -> Any:
    args, result = sigutils.normalize_signature(given)
    return signature(result, *args)


@functools.wraps(_jit)
def _noting_signatures(func_or_sig: Any = None, *args: Any, **options: Any) -> Any:
    eagerly = _jit(func_or_sig, *args, **options)
    if not isinstance(func_or_sig, list) and not sigutils.is_signature(func_or_sig):
        return eagerly

    def decorate(function: Any) -> Any:
        try:
            jitted = eagerly(function)
        except cuda.CudaSupportError:
            jitted = _jit(function, *args, **options)
        if getattr(jitted, "_can_compile", False):
            given = func_or_sig if isinstance(func_or_sig, list) else [func_or_sig]
            jitted._noted_signatures = tuple(map(_normalised, given))
        return jitted

    return decorate


def noted_signatures(jitted: Any) -> tuple[Any, ...]:
    """Those that Numba has not compiled. One that leaves the result's type open has None for it."""
    return getattr(jitted, "_noted_signatures", ())


cuda.jit = _noting_signatures
