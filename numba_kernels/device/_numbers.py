"""Arithmetic that differs by type or by architecture."""

import math
from typing import Any

import numpy as np

from .. import _dtypes, ptx
from .._compiler import device_function


@device_function
def nearest_tf32(x: Any) -> Any:
    """A float32 rounded to 10 bits of mantissa, ties away from zero."""
    if ptx.capability() >= 80:
        return ptx.round_tf32(x)
    if math.isnan(x):
        return x
    return np.int32((np.float32(x).view(np.int32) + 0x1000) & -0x2000).view(np.float32)


@device_function
def exp2(x: Any, dtype: np.dtype) -> Any:
    if dtype == _dtypes.float64:
        return math.exp2(x)
    return ptx.exp2(x)


@device_function
def log(x: Any) -> Any:
    """`math.log`, which in Python, unlike on a GPU, would raise an error at 0."""
    return -math.inf if x == 0 else math.log(x)
