"""The functions of `numba.cuda` on bits and floats, and its vector types."""

from collections import namedtuple
from functools import cache
from typing import Any

import numpy as np

from ..._compiler import as_element
from .rounding import rounded
from .samples import pure


def _bits_of(value: Any) -> tuple[int, int, Any]:
    """An integer as an unsigned one, its width and its type."""
    dtype = np.asarray(value).dtype
    return int(value) % (1 << 8 * dtype.itemsize), 8 * dtype.itemsize, dtype.type


def count_bits(value: Any) -> Any:
    bits, _, scalar = _bits_of(value)
    return scalar(bits.bit_count())


def leading_zeros(value: Any) -> Any:
    bits, width, scalar = _bits_of(value)
    return scalar(width - bits.bit_length())


def reversed_bits(value: Any) -> Any:
    scalar = np.uint64 if _bits_of(value)[1] == 64 else np.uint32
    width = 8 * scalar().itemsize
    return scalar(int(f"{int(value) % (1 << width):0{width}b}"[::-1], 2))


def first_set_bit(value: Any) -> Any:
    return np.uint32((int(value) & -int(value)).bit_length())


def _float_type(*values: Any) -> Any:
    return np.result_type(np.float32, *map(np.asarray, values)).type


def _multiply_add(*factors: Any) -> Any:
    scalar = _float_type(*factors)
    a, b, c = map(scalar, factors)
    if scalar is np.float32:  # the product is exact in float64, so only a tie can be rounded wrongly
        wide = np.float64(float(a) * float(b) + float(c))
        if int(wide.view(np.int64)) % 2**28 or scalar(wide) == wide:
            return scalar(wide)
    return rounded("fma", scalar, "rn", a, b, c)


NUMBERS = {
    "popc": pure(count_bits),
    "clz": pure(leading_zeros),
    "brev": pure(reversed_bits),
    "ffs": pure(first_set_bit),
    "fma": pure(_multiply_add),
    "cbrt": pure(lambda x: np.cbrt(_float_type(x)(x))),
    "selp": pure(lambda condition, a, b: a if condition else b),
}


@cache
def vector_type(name: str) -> Any:
    """The constructor of a type such as "float32x4", which takes numbers and shorter vectors."""
    dtype, count = np.dtype(name[:-2]), int(name[-1])
    vector: Any = namedtuple(name, list("xyzw"[:count]))  # type: ignore[misc]

    @pure
    def make(*parts: Any) -> Any:
        values = [value for part in parts for value in (part if isinstance(part, tuple) else (part,))]
        if len(values) != count:
            raise TypeError(f"{name} got {len(values)} numbers; expected {count}")
        return vector(*(dtype.type(as_element(value, dtype)) for value in values))

    return make
