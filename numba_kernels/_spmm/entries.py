"""The calls behind `diagonal` and a scalar multiple."""

from typing import Any

import numpy as np

from .. import _dtypes
from .._runtime import Call, Fixed, Result, as_int32, check_product, view
from .._runtime.products import rank
from ..device._arguments import divisor_of, matrix_of, output_of
from . import cpu
from .kernels.entries import read_diagonal, scale_values
from .pattern import opened


def diagonal(listing: Fixed, values: Any, k: int) -> Any:
    stored, (facts, index) = view("values", values), opened(listing)
    corner = max(-k, 0), max(k, 0)
    length = max(min(facts.shape[0] - corner[0], facts.shape[1] - corner[1]), 0)
    with Call(None, stored, index) as call:
        result = Result(call, (length,), stored.dtype)
        if length and call.backend == "cpu":
            cpu.diagonal(facts, corner, call.input(stored), result.tensor, call.input(index))
        elif length:
            number = _dtypes.accumulator(stored.dtype).type
            place = (
                facts.stored_blocks(call.input(index)),
                divisor_of(facts.size),
                tuple(map(as_int32, corner)),
            )
            out = output_of(result.tensor.with_axis(1), number(1), number(0))
            call.each(read_diagonal, length, *place, matrix_of(call.input(stored)), out)
        return result.deliver()


def scaled(values: Any, factor: complex) -> Any:
    """The values keep their type, unless the factor is of a higher kind. Narrow integers become int32."""
    stored = view("values", values)
    kind = 2 if isinstance(factor, complex) else 0 if isinstance(factor, int) else 1
    least = (_dtypes.int32, _dtypes.float64, _dtypes.complex64)[kind]
    other = stored.dtype if rank(stored.dtype) >= max(kind, 1) else least
    product = check_product(stored.dtype, other, stored.shape, factor, 0, None, None, "ieee")
    with Call(None, stored) as call:
        result = Result(call, stored.shape, product.result)
        if stored.size and call.backend == "cpu":
            with np.errstate(all="ignore"):
                result.tensor.numpy()[...] = product.alpha * product.widen(call.input(stored).numpy())
        elif stored.size:
            out = output_of(result.tensor, product.alpha, product.beta)
            call.each(scale_values, stored.size, matrix_of(call.input(stored)), out)
        return result.deliver()
