"""The element types, and how they combine."""

import numbers
import operator
from typing import Any

import ml_dtypes
import numpy as np

bool_ = np.dtype(np.bool_)
int8 = np.dtype(np.int8)
uint8 = np.dtype(np.uint8)
int32 = np.dtype(np.int32)
int64 = np.dtype(np.int64)
float8_e4m3 = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2 = np.dtype(ml_dtypes.float8_e5m2)
float16 = np.dtype(np.float16)
bfloat16 = np.dtype(ml_dtypes.bfloat16)
float32 = np.dtype(np.float32)
float64 = np.dtype(np.float64)
complex64 = np.dtype(np.complex64)
complex128 = np.dtype(np.complex128)

FLOAT8 = (float8_e4m3, float8_e5m2)
HALVES = (float16, bfloat16)
NARROW_FLOATS = frozenset(FLOAT8 + HALVES)
WIDE_FLOATS = frozenset((float32, float64, complex64, complex128))  # they are summed in their own type
INTEGERS = tuple(np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8))
BY_NAME = {
    dtype.name: dtype
    for dtype in (bool_, *INTEGERS, *FLOAT8, *HALVES, float32, float64, complex64, complex128)
}
NAMES = {dtype: name for name, dtype in BY_NAME.items()}  # NumPy is slow to name a type
_KNOWN = {dtype: dtype for dtype in BY_NAME.values()}
_BY_CLASS = {dtype.type: dtype for dtype in BY_NAME.values()}


def parse(value: Any) -> np.dtype:
    """The dtype meant by a name, or by a NumPy, Numba or PyTorch type."""
    if isinstance(value, np.dtype) and value in _KNOWN:
        return _KNOWN[value]
    if type(value) is type and value in _BY_CLASS:
        return _BY_CLASS[value]
    name = str(value).removeprefix("torch.")
    if name not in BY_NAME and value is not None:
        try:
            name = np.dtype(value).name
        except (TypeError, ValueError):
            name = ""
    if name not in BY_NAME:
        raise TypeError(f"{value!r} is not an element type; expected one of {', '.join(BY_NAME)}")
    return BY_NAME[name]


def number(name: str, value: Any) -> Any:
    """The caller's argument `name` as a Python number."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return value


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    """The caller's argument `name` as a Python integer."""
    try:
        found = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if found < least or (most is not None and found > most):
        raise ValueError(f"{name} is {found}; expected {least} {'or more' if most is None else f'to {most}'}")
    return found


def widened(dtype: np.dtype) -> np.dtype:
    """The type in which arithmetic on `dtype` is done: narrow floats are only a storage format."""
    return float32 if dtype in NARROW_FLOATS else dtype


def accumulator(dtype: np.dtype) -> np.dtype:
    """The type in which products of `dtype` are summed."""
    return int32 if dtype == int8 else widened(dtype)


def promote(first: np.dtype, second: np.dtype) -> np.dtype:
    """NumPy's promotion, extended to the narrow floats that NumPy does not order."""
    if first == second:
        return first
    if first in FLOAT8 or second in FLOAT8:
        other = second if first in FLOAT8 else first
        return bfloat16 if other in FLOAT8 else other if other in HALVES else promote(bfloat16, other)
    if bfloat16 in (first, second):
        other = second if first == bfloat16 else first
        return bfloat16 if other.itemsize == 1 else np.promote_types(float32, other)
    return np.promote_types(first, second)


def round_to_tf32(values: Any) -> Any:
    """float32 values rounded to 10 bits of mantissa, ties to even, as Hopper's TMA does."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    rounded = ((bits + np.uint32(0xFFF) + (bits >> 13 & 1)) & np.uint32(0xFFFFE000)).view(np.float32)
    return np.where(np.isnan(values), np.float32(np.nan), rounded)
