"""Comparing with a float64 reference, and the dense product's."""

from typing import Any

import ml_dtypes
import numpy as np

from .. import _dtypes


def wide(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def roundoff(dtype: Any) -> float:
    """The largest relative error of rounding once to this type; 0 for integers."""
    dtype = _dtypes.parse(dtype)
    return 0 if dtype.kind in "iub" else float(ml_dtypes.finfo(dtype).eps) / 2


def round_to_tf32(array: Any) -> np.ndarray:
    """To 10 bits of mantissa, ties to even, as float64."""
    mantissa, exponent = np.frexp(wide(array))
    return np.ldexp(np.rint(mantissa * 2**11), exponent - 11)


def assert_within(result: Any, expected: Any, bound: Any) -> None:
    """Every element of `result` is within `bound`, a number or an array, of `expected`. NaN fails."""
    found, expected = wide(result), np.asarray(expected)
    if found.shape != expected.shape:
        raise AssertionError(f"the result has shape {found.shape}; expected {expected.shape}")
    with np.errstate(invalid="ignore"):
        wrong = ~((np.abs(found - expected) <= bound) | (found == expected))
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        allowed = np.broadcast_to(bound, wrong.shape)[first]
        example = f"at {first}, {found[first]} is not within {allowed} of {expected[first]}"
        raise AssertionError(f"{wrong.sum()} of {wrong.size} elements are wrong: {example}")


def product_reference(
    a: np.ndarray,
    b: np.ndarray,
    alpha: complex = 1,
    beta: complex = 0,
    old: Any = None,
    *,
    out_dtype: Any = None,
    tf32: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """`alpha * a @ b + beta * old` by `np.einsum` in float64, and how far a right result may be from it.

    The bound allows for summing in the accumulator's type, and for rounding once to `out_dtype`, which by
    default is the factors'.
    """
    result = _dtypes.promote(a.dtype, b.dtype) if out_dtype is None else _dtypes.parse(out_dtype)
    accumulator = np.result_type(
        np.float32, *(np.float32 if x.dtype.itemsize <= 2 else x.dtype for x in (a, b))
    )
    unit = roundoff(accumulator)
    if a.dtype.kind in "iub" and b.dtype.kind in "iub":
        unit = 0 if result.kind == "i" else roundoff(np.float32)
    # The tensor cores cut a sum of float8 products to 13 bits, up to four times before adding it in float32.
    cut = 4 * 2**-13 if a.dtype in _dtypes.FLOAT8 and b.dtype in _dtypes.FLOAT8 else 0
    a, b = (round_to_tf32(x) if tf32 else wide(x) for x in (a, b))
    rule = f"...{'i' * (a.ndim > 1)}k,...k{'j' * (b.ndim > 1)}->...{'i' * (a.ndim > 1)}{'j' * (b.ndim > 1)}"
    added = beta * wide(old) if beta else 0
    expected = alpha * np.einsum(rule, a, b, optimize=True) + added
    size = abs(alpha) * np.einsum(rule, abs(a), abs(b), optimize=True) + abs(added)
    smallest = 2**-24 if result == np.float16 else 0
    summing = 2 * (np.sqrt(a.shape[-1]) + 2) * unit + cut
    return expected, summing * size + roundoff(result) * abs(expected) + smallest


def assert_product(
    result: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    alpha: complex = 1,
    beta: complex = 0,
    old: Any = None,
    *,
    tf32: bool = False,
) -> None:
    """`result` is within the bound of `product_reference`."""
    assert_within(result, *product_reference(a, b, alpha, beta, old, out_dtype=result.dtype, tf32=tf32))
