"""What a user's kernel needs beyond the library's own: Numba arrays, static shared memory, and checks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types

from .. import _dtypes
from .callables import Emit, F, builtin, i8, i32, i64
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
        return RegisterArrayType.in_python(np.zeros(kind.shape, kind.dtype))
    if isinstance(kind, types.Array):
        return np.zeros((1,) * kind.ndim, _element_of(kind))
    return types.unliteral(kind).cast_python_value(0) if isinstance(kind, types.Number) else kind


def checked(check: Callable[..., None]) -> Callable[[F], F]:
    """A `device_function` whose arguments `check` sees first: at compile time, and on the simulator.

    At compile time, every number is 0.
    """

    def declare(function: Any) -> Any:
        compiled, parameters = compiling_rule(function), inspect.signature(function)

        def rule(*given: Any) -> tuple[Any, Emit]:
            check(*map(_outline, given))
            return compiled(*given)

        @functools.wraps(function)
        def in_python(*args: Any, **named: Any) -> Any:
            check(*(parameters.bind(*args, **named).args if named else args))
            return function(*args, **named)

        return builtin(rule)(in_python)

    return declare


def _matrix_parts(array: Any) -> tuple[Any, Emit]:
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


matrix_parts = builtin(_matrix_parts)
"""Declares the function that gives a 2-D array's pointer, lengths, and strides in elements."""


class Reservation(NamedTuple):
    """Static shared memory, and the struct of a compile-time value and a pointer that it is seen through."""

    cls: Any
    known: Any
    dtype: np.dtype
    nbytes: int


def reserving(reserve: Callable[[np.dtype, int, int], Any]) -> Callable[[Callable[..., Reservation]], Any]:
    """Each place that calls the decorated function gets its own memory. `reserve` is its meaning."""

    def alignment(nbytes: int) -> int:
        return min(nbytes & -nbytes, 1024) if nbytes % 16 == 0 else 16  # up to the widest swizzle's period

    def declare(function: Any) -> Any:
        def rule(*given: Any) -> tuple[Any, Emit]:
            cls, known, dtype, nbytes = function(*map(value_of, given, names))
            kind = Struct(cls, (Static(known), PointerType(dtype, "shared")))

            def emit(context: Any, builder: Any, *_: Any) -> Any:
                storage = ir.ArrayType(i8, nbytes)
                memory = ir.GlobalVariable(builder.module, storage, builder.module.get_unique_name("tile"), 3)
                memory.linkage, memory.align = "internal", alignment(nbytes)
                memory.initializer = storage(ir.Undefined)
                fields = context.get_constant_null(Static(known)), builder.ptrtoint(memory, i32)
                return cgutils.make_anonymous_struct(builder, fields)

            return kind, emit

        @functools.wraps(function)
        def in_python(*args: Any, **named: Any) -> Any:
            cls, known, dtype, nbytes = function(*args, **named)
            return cls(known, reserve(dtype, nbytes, alignment(nbytes)))

        names = tuple(inspect.signature(function).parameters)
        return builtin(rule, constants=names)(in_python)

    return declare
