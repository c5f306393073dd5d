"""The rules that `matmul` and `spmm` share: types, `alpha`, `beta`, `precision` and sizes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _dtypes
from .results import check_out
from .symbols import as_scalar, maximum
from .tensor import Shape, Tensor

MAX_LENGTH = 2**31 - 2**16  # kernels count along an axis in int32, up to a tile past its end
_FLOATS = (*_dtypes.HALVES, _dtypes.float32, _dtypes.float64, _dtypes.complex64, _dtypes.complex128)
_RESULTS = (*_FLOATS, _dtypes.int32, _dtypes.int64)
_FACTORS = (*_RESULTS, _dtypes.int8, *_dtypes.FLOAT8)


def check_lengths(**shapes: Shape) -> None:
    for name, shape in shapes.items():
        if maximum(0, *shape) > MAX_LENGTH:
            raise ValueError(f"{name} has shape {shape}; expected at most {MAX_LENGTH:,} along each axis")


def rank(dtype: np.dtype) -> int:
    """Integers, real numbers, complex numbers: each kind can hold the ones before."""
    return 2 if dtype.kind == "c" else 0 if dtype.kind in "biu" else 1


@dataclass(frozen=True)
class Product:
    """The types and scalars of `alpha * a @ b + beta * out`."""

    factors: np.dtype  # what both factors are converted to
    accumulator: np.dtype
    result: np.dtype
    alpha: Any  # NumPy scalars, in the type that scaling is done in
    beta: Any
    tf32: bool

    def tensor_cores(self, arch: int) -> bool:
        return self.factors == _dtypes.float16 or (
            arch >= 80 and (self.tf32 or self.factors == _dtypes.bfloat16)
        )

    def widen(self, factor: np.ndarray) -> np.ndarray:
        """A factor as the CPU backend multiplies it."""
        return _dtypes.round_to_tf32(factor) if self.tf32 else factor.astype(self.accumulator, copy=False)

    def scaled(self, product: np.ndarray, out: np.ndarray) -> np.ndarray:
        """On the CPU backend: alpha * product + beta * out."""
        with np.errstate(all="ignore"):
            product = product.astype(self.alpha.dtype, copy=False)
            if self.alpha != 1:
                product = self.alpha * product
            return product + self.beta * out.astype(self.alpha.dtype) if self.beta != 0 else product


def check_product(
    a: np.dtype,
    b: np.dtype,
    shape: Shape,
    alpha: Any,
    beta: Any,
    out: Tensor | None,
    out_dtype: Any,
    precision: str,
    names: str = "ab",
) -> Product:
    if precision not in ("ieee", "tf32"):
        raise ValueError(f"precision is {precision!r}; expected 'ieee' or 'tf32'")
    factors = _dtypes.promote(a, b)
    if factors not in _FACTORS:
        found = f"{names[0]} is {a} and {names[1]} is {b}"
        raise TypeError(f"{found}; expected types that promote to one of {_names(_FACTORS)}")
    factors = _dtypes.bfloat16 if factors in _dtypes.FLOAT8 else factors  # holds every float8 exactly
    natural = _dtypes.int32 if factors == _dtypes.int8 else factors
    try:
        result = natural if out_dtype is None else _dtypes.parse(out_dtype)
    except TypeError as error:
        raise TypeError(f"out_dtype: {error}") from None
    if out is not None:
        check_out(out, shape)
        result = out.dtype
    if result not in _RESULTS or rank(result) < rank(natural):
        fitting = _names([dtype for dtype in _RESULTS if rank(dtype) >= rank(natural)])
        raise TypeError(f"{'out_dtype' if out is None else 'out'} is {result}; expected one of {fitting}")
    accumulator = _dtypes.accumulator(factors)
    scaling = np.promote_types(accumulator, _dtypes.widened(result))
    alpha, beta = _scalar("alpha", alpha, scaling), _scalar("beta", beta, scaling)
    if beta != 0 and out is None:
        raise ValueError(f"beta is {beta} but out is None; expected an array to add to")
    return Product(
        factors, accumulator, result, alpha, beta, precision == "tf32" and factors == _dtypes.float32
    )


def _names(dtypes: Any) -> str:
    return ", ".join(dtype.name for dtype in dtypes)


def _scalar(name: str, value: Any, dtype: np.dtype) -> Any:
    value = _dtypes.number(name, value)
    if dtype.kind == "c":
        return as_scalar(dtype, value)
    real: Any = value.real
    if value.imag:
        raise TypeError(f"{name} is {value!r}; expected a real number, since the result is real")
    if dtype.kind == "i" and not (np.iinfo(dtype).min <= real <= np.iinfo(dtype).max and real == round(real)):
        raise ValueError(
            f"{name} is {value!r}; expected an {dtype} value, or else a floating-point out_dtype"
        )
    return as_scalar(dtype, real)
