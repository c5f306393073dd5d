"""Arithmetic that has an instruction of its own."""

import math
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import Asm, RegisterArray, instruction
from .threads import current_thread


@instruction(Asm("ex2.approx.ftz.f32 $result, $x;", "f", "f", pure=True))
def exp2(x: Any) -> Any:
    """2 ** x in float32, within 2 units in the last place; results below 2 ** -126 are 0."""
    return np.float32(0) if x < -126 else np.exp2(np.float32(x))


@instruction(Asm("rcp.approx.ftz.f32 $result, $x;", "f", "f", pure=True))
def reciprocal(x: Any) -> Any:
    """1 / x in float32, within 1 unit in the last place; numbers below 2 ** -126 count as 0."""

    def flushed(value: Any) -> Any:
        return value * np.float32(0) if abs(value) < 2.0**-126 else value

    with np.errstate(divide="ignore"):
        return flushed(np.float32(1) / flushed(np.float32(x)))


@instruction(Asm("{ .reg .b32 t; brev.b32 t, $bits; clz.b32 $result, t; }", "r", "r", pure=True))
def lowest_set_bit(bits: Any) -> Any:
    """The position of the lowest 1 in an int32; 32 if there is none."""
    return np.int32((int(bits) & -int(bits)).bit_length() - 1 if bits else 32)


@instruction(Asm("popc.b32 $result, $bits;", "r", "r", pure=True))
def count_bits(bits: Any) -> Any:
    """The number of 1s in an int32."""
    return np.int32((int(bits) & 0xFFFFFFFF).bit_count())


@instruction(Asm("{ .reg .b32 t; cvt.rn.tf32.f32 t, $x; mov.b32 $result, t; }", "f", "f", pure=True))
def round_tf32(x: Any) -> Any:
    """The nearest number with 10 bits of mantissa. The tensor cores would cut the other bits off."""
    current_thread().issue("cvt.rn.tf32", since=90)
    if 2.0**-126 <= abs(value := float(np.float32(x))) < 2.0**127:  # NumPy is slow on one number
        fraction, exponent = math.frexp(value)
        return np.float32(math.ldexp(round(fraction * 2**11), exponent - 11))
    return _dtypes.round_to_tf32(x)[()]


@instruction(Asm("min.xorsign.abs.f32 $result, $x, $limit;", "f f", "f", pure=True))
def clamp_magnitude(x: Any, limit: Any) -> Any:
    """The float32 x, held between -limit and a positive limit. NaN becomes one of the two."""
    current_thread().issue("min.xorsign.abs", since=86)
    return np.float32(math.copysign(abs(x) if abs(x) < limit else limit, x))


def _pack_text(pair: Any, low: Any, high: Any) -> Asm:
    kind = {_dtypes.float16: "f16x2", _dtypes.bfloat16: "bf16x2"}[pair.dtype]
    return Asm(f"cvt.rn.{kind}.f32 $pair, $high, $low;", "out f f", pure=True)


@instruction(_pack_text)
def pack(pair: RegisterArray, low: Any, high: Any) -> None:
    """Round two float32 numbers into one register of float16 or bfloat16."""
    current_thread().issue("cvt.rn.x2", since=80)
    pair.data[0], pair.data[1] = np.float32(low), np.float32(high)
