"""What a user's kernel needs beyond the library's own: Numba arrays, static shared memory, and checks."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types

from ... import _dtypes
from ..registers import RegisterArray
from .callables import Emit, Rule, i8, i32, i64, is_rule, makes_rule
from .pointers import PointerType
from .registers import RegisterArrayType
from .routines import compiling_rule
from .structs import Struct
from .values import Static, value_of


def _element_of(array: Any) -> np.dtype:
    return _dtypes.parse(str(array.dtype).removeprefix("__nv_"))


def _outline(kind: Any) -> Any:
    """A stand-in for values of this type, which has all that is known of them at compile time."""
    if isinstance(kind, Static):
        return kind.value
    if isinstance(kind, Struct):
        return kind.cls(*map(_outline, kind.fields.values()))
    if isinstance(kind, RegisterArrayType):
        return RegisterArray(np.zeros(kind.shape, kind.dtype))
    if isinstance(kind, types.Array):
        return np.zeros((1,) * kind.ndim, _element_of(kind))
    return types.unliteral(kind).cast_python_value(0) if isinstance(kind, types.Number) else kind


@makes_rule("checked")
def _checked(function: Any, check: Callable[..., None]) -> Rule:
    compiled = compiling_rule(function)

    def rule(*given: Any) -> tuple[Any, Emit]:
        check(*map(_outline, given))
        return compiled(*given)

    return rule


@is_rule("matrix_parts")
def _matrix_parts(array: Any) -> tuple[Any, Emit]:
    """Gives a 2-D array's pointer, lengths, and strides in elements."""
    dtype = _element_of(array)
    result = types.Tuple([PointerType(dtype, "global"), types.int32, types.int32, types.int64, types.int64])

    def emit(context: Any, builder: Any, value: Any) -> Any:
        held = context.make_array(array)(context, builder, value)
        data = builder.addrspacecast(builder.bitcast(held.data, i8.as_pointer()), i8.as_pointer(1))
        lengths = [builder.trunc(length, i32) for length in cgutils.unpack_tuple(builder, held.shape, 2)]
        steps = [
            builder.sdiv(step, i64(dtype.itemsize)) for step in cgutils.unpack_tuple(builder, held.strides, 2)
        ]
        return context.make_tuple(builder, result, [data, *lengths, *steps])

    return result, emit


@makes_rule("reserving")
def _reserving(function: Any) -> Rule:
    def rule(*given: Any) -> tuple[Any, Emit]:
        wanted = function(*map(value_of, given, inspect.signature(function).parameters))
        known = Static(wanted.known)

        def emit(context: Any, builder: Any, *_: Any) -> Any:
            storage = ir.ArrayType(i8, wanted.nbytes)
            memory = ir.GlobalVariable(builder.module, storage, builder.module.get_unique_name("tile"), 3)
            memory.linkage, memory.align = "internal", wanted.alignment
            memory.initializer = storage(ir.Undefined)
            fields = context.get_constant_null(known), builder.ptrtoint(memory, i32)
            return cgutils.make_anonymous_struct(builder, fields)

        return Struct(wanted.cls, (known, PointerType(wanted.dtype, "shared"))), emit

    return rule
