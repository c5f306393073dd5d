"""Elements in memory and in registers. Narrow floats are stored as bits and computed with as float32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda.np.numpy_support import from_dtype

from ... import _dtypes
from ..user_functions import check_storable
from .callables import Emit, f32, i16, i32, is_rule
from .values import value_of


def register_type(dtype: np.dtype) -> Any:
    return from_dtype(_dtypes.widened(dtype))


def storage_type(context: Any, dtype: np.dtype) -> Any:
    if dtype in _dtypes.NARROW_FLOATS:
        return ir.IntType(8 * dtype.itemsize)
    return context.get_data_type(from_dtype(dtype))


def _cvt(builder: Any, text: str, constraints: str, result: Any, value: Any) -> Any:
    return builder.asm(ir.FunctionType(result, [value.type]), text, constraints, [value], side_effect=False)


def from_storage(context: Any, builder: Any, dtype: np.dtype, bits: Any) -> Any:
    if dtype == _dtypes.float16:
        return _cvt(builder, "cvt.f32.f16 $0, $1;", "=f,h", f32, bits)
    if dtype == _dtypes.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(bits, i32), i32(16)), f32)
    if dtype == _dtypes.float8_e5m2:  # the upper byte of a float16
        return from_storage(context, builder, _dtypes.float16, builder.shl(builder.zext(bits, i16), i16(8)))
    if dtype == _dtypes.float8_e4m3:  # a float16 with one exponent bit fewer: the bias differs by 8
        half = builder.and_(builder.shl(builder.sext(bits, i16), i16(7)), i16(~0x4000))
        value = builder.fmul(from_storage(context, builder, _dtypes.float16, half), f32(256))
        is_nan = builder.icmp_unsigned("==", builder.and_(bits, bits.type(0x7F)), bits.type(0x7F))
        return builder.select(is_nan, f32(float("nan")), value)
    return context.data_model_manager[from_dtype(dtype)].from_data(builder, bits)


def to_storage(context: Any, builder: Any, dtype: np.dtype, value: Any, kind: Any) -> Any:
    """`value`, of Numba type `kind`, rounded to nearest in `dtype`."""
    value = context.cast(builder, value, kind, register_type(dtype))
    if dtype == _dtypes.float16:
        return _cvt(builder, "cvt.rn.f16.f32 $0, $1;", "=h,f", i16, value)
    if dtype == _dtypes.bfloat16:  # by hand, since sm_75 has no instruction for it
        bits = builder.bitcast(value, i32)
        odd = builder.and_(builder.lshr(bits, i32(16)), i32(1))
        rounded = builder.trunc(builder.lshr(builder.add(builder.add(bits, i32(0x7FFF)), odd), i32(16)), i16)
        return builder.select(builder.fcmp_unordered("uno", value, value), i16(0x7FFF), rounded)
    if dtype in _dtypes.FLOAT8:
        raise TypeError(f"{dtype} can be read but not written")
    return context.data_model_manager[from_dtype(dtype)].as_data(builder, value)


@is_rule("convert")
def _convert(given: Any, target: Any) -> tuple[Any, Emit]:
    dtype = _dtypes.parse(value_of(target, "dtype"))
    check_storable(given, dtype)

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        return from_storage(context, builder, dtype, to_storage(context, builder, dtype, value, given))

    return register_type(dtype), emit
