"""Arithmetic that differs by type or by architecture."""

import math
from typing import Any

import numpy as np

from .. import ptx
from .._compiler import convert, device_function, struct


@device_function
def nearest_tf32(x: Any) -> Any:
    """A float32 rounded to 10 bits of mantissa, ties to even."""
    if ptx.capability() >= 90:
        return ptx.round_tf32(x)
    bits = np.float32(x).view(np.int32)
    rounded = np.int32((bits + 0xFFF + (bits >> 13 & 1)) & -0x2000).view(np.float32)
    return math.nan if math.isnan(x) else rounded


@device_function
def multiply_add(x: Any, y: Any, total: Any, dtype: np.dtype) -> Any:
    """total + x * y. For complex numbers this order gives four fused instructions, where `*` gives six."""
    if dtype.kind != "c":
        return total + x * y
    real, imag = total.real + x.real * y.real, total.imag + x.real * y.imag
    return convert(complex(real - x.imag * y.imag, imag + x.imag * y.real), dtype)


@struct
class Divisor:
    """A run-time int32 to divide by. A GPU has no such instruction, so the host prepares a multiplier."""

    value: Any
    multiplier: Any
    shift: Any

    def divmod(self, n: Any) -> tuple[Any, Any]:
        """`divmod(n, value)` for an int32 that is not negative."""
        quotient = np.int32(np.uint64(np.uint32(n)) * self.multiplier >> self.shift)
        return quotient, n - quotient * self.value
