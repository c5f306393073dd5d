"""Register arrays in compiled code. `RegisterArray` is their meaning in Python.

The value is a pointer to stack storage. Once loops are unrolled every index is a constant, and LLVM
turns the storage into registers. Narrow types are packed into 32-bit words, as the tensor cores take them.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.errors import TypingError
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.datamodel import models
from numba.cuda.extending import lower_builtin, register_model
from numba.cuda.typing.templates import AbstractTemplate, infer

from ... import _dtypes
from ..language import declaration_of
from ..registers import RegisterArray, register_shape
from ..user_functions import check_storable
from .callables import Emit, Method, builtin_of, f32, f64, i8, i32, i64, is_rule
from .elements import from_storage, register_type, storage_type, to_storage
from .loops import request_unrolling
from .pointers import declare_operator
from .structs import constant_type, declare_attributes
from .values import Named, Static, value_of

_WORDS = {_dtypes.float32: f32, _dtypes.float64: f64, _dtypes.int64: i64}


class RegisterArrayType(Named, types.IterableType):
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        super().__init__(f"register_array({shape}, {dtype})")

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    @property
    def iterator_type(self) -> Any:
        return _Iterator(self)

    def attribute(self, name: str) -> Static | None:
        return Static(getattr(self, name)) if name in ("shape", "dtype", "size", "nbytes") else None

    def item_type(self, axes: int) -> Any:
        """What indexing the first `axes` axes gives."""
        rest = self.shape[axes:]
        return RegisterArrayType(rest, self.dtype) if rest else register_type(self.dtype)

    def words(self, builder: Any, value: Any, untyped: bool = False) -> list[Any]:
        """Pointers to the array's machine registers."""
        word = i32 if untyped else _WORDS.get(self.dtype, i32)
        first = builder.bitcast(value, word.as_pointer())
        return [
            builder.gep(first, [i32(i)]) for i in range(-(-self.nbytes // (8 if word in (f64, i64) else 4)))
        ]


class _Iterator(types.SimpleIteratorType):
    def __init__(self, array: RegisterArrayType) -> None:
        self.array = array
        super().__init__(f"iterator of {array}", array.item_type(1))


register_model(RegisterArrayType)(lambda manager, kind: models.PrimitiveModel(manager, kind, i8.as_pointer()))


@register_model(_Iterator)
def _iterator_model(manager: Any, kind: _Iterator) -> Any:
    return models.StructModel(manager, kind, [("array", kind.array), ("next", types.CPointer(types.int32))])


def _address(builder: Any, array: RegisterArrayType, value: Any, indices: list[Any]) -> Any:
    offset = i32(0)
    for axis, index in enumerate(indices):
        stride = math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize
        offset = builder.add(offset, builder.mul(index, i32(stride)))
    return builder.gep(value, [offset], inbounds=True)


def _read(context: Any, builder: Any, array: RegisterArrayType, value: Any, indices: list[Any]) -> Any:
    address = _address(builder, array, value, indices)
    if len(indices) < len(array.shape):
        return address
    bits = builder.load(builder.bitcast(address, storage_type(context, array.dtype).as_pointer()))
    return from_storage(context, builder, array.dtype, bits)


def _write(context: Any, builder: Any, dtype: np.dtype, address: Any, value: Any, kind: Any) -> None:
    bits = to_storage(context, builder, dtype, value, kind)
    builder.store(bits, builder.bitcast(address, bits.type.as_pointer()))


def _flat(array: RegisterArrayType) -> RegisterArrayType:
    return RegisterArrayType((array.size,), array.dtype)


def _write_all(context: Any, builder: Any, array: RegisterArrayType, value: Any, items: Any) -> None:
    for i, (item, kind) in enumerate(items):
        _write(context, builder, array.dtype, _address(builder, _flat(array), value, [i32(i)]), item, kind)


def _item_type(array: RegisterArrayType, index: Any) -> Any:
    kinds = tuple(index) if isinstance(index, types.BaseTuple) else (index,)
    if len(kinds) > len(array.shape) or not all(isinstance(kind, types.Integer) for kind in kinds):
        raise TypingError(f"{array} takes up to {len(array.shape)} integer indices; got {index}")
    return array.item_type(len(kinds))


class _ConstantIndex(AbstractTemplate):
    """Sees a constant index first, only to check it. Numba then goes on to the ordinary operator."""

    def generic(self, args: Any, kws: Any) -> None:
        array, index = args[:2]
        if isinstance(array, RegisterArrayType):
            for place, length in zip(
                index if isinstance(index, tuple) else (index,), array.shape, strict=False
            ):
                if isinstance(place, int) and not 0 <= place < length:
                    raise TypingError(f"index {place} is out of bounds for {array}")


for _operation in ("static_getitem", "static_setitem"):
    infer(type(_operation, (_ConstantIndex,), {"key": _operation}))


def _stored(array: RegisterArrayType, index: Any, value: Any) -> Any:
    if isinstance(_item_type(array, index), RegisterArrayType):
        raise TypingError(f"an element of {array} takes {len(array.shape)} indices; use assign for a row")
    check_storable(value, array.dtype)
    return types.none


def _indices(context: Any, builder: Any, kind: Any, value: Any) -> list[Any]:
    many = isinstance(kind, types.BaseTuple)
    pairs = zip(cgutils.unpack_tuple(builder, value), kind, strict=True) if many else [(value, kind)]
    return [context.cast(builder, *pair, types.int32) for pair in pairs]


@declare_operator(operator.getitem, RegisterArrayType, _item_type, 2)
def _get(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    indices = _indices(context, builder, typed.args[1], values[1])
    return _read(context, builder, typed.args[0], values[0], indices)


@declare_operator(operator.setitem, RegisterArrayType, _stored, 3)
def _set(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    address = _address(
        builder, typed.args[0], values[0], _indices(context, builder, typed.args[1], values[1])
    )
    _write(context, builder, typed.args[0].dtype, address, values[2], typed.args[2])
    return context.get_dummy_value()


@declare_operator(len, RegisterArrayType, lambda array: types.literal(len(array)), 1)
def _length(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    return context.get_constant(types.intp, len(typed.args[0]))


@lower_builtin("getiter", RegisterArrayType)
def _iterate(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, [values[0], cgutils.alloca_once_value(builder, i32(0))])


@lower_builtin("iternext", _Iterator)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: Any, typed: Any, values: Any, result: Any) -> None:
    request_unrolling(builder)
    array, (value, counter) = typed.args[0].array, cgutils.unpack_tuple(builder, values[0], 2)
    index = builder.load(counter)
    valid = builder.icmp_signed("<", index, i32(len(array)))
    result.set_valid(valid)
    if len(array):  # read with no branch, which some versions of NVVM would not unroll
        result.yield_(_read(context, builder, array, value, [builder.select(valid, index, i32(0))]))
    builder.store(builder.add(index, i32(1)), counter)


def _allocate(builder: Any, array: RegisterArrayType) -> Any:
    storage = cgutils.alloca_once(builder, ir.ArrayType(i32, -(-array.nbytes // 4)))
    storage.align = 16
    value = builder.bitcast(storage, i8.as_pointer())
    for word in array.words(builder, value):
        builder.store(word.type.pointee(0), word)
    return value


@is_rule("register_array")
def _register_array(size: Any, dtype: Any) -> tuple[Any, Emit]:
    array = RegisterArrayType(register_shape(value_of(size, "size")), _dtypes.parse(value_of(dtype, "dtype")))
    return array, lambda context, builder, *_: _allocate(builder, array)


@is_rule("make_array")
def _make_array(*given: Any) -> tuple[Any, Emit]:
    if not given:
        raise TypeError("got no values; an empty array is register_array(0, dtype)")
    check_storable(given[0], _dtypes.complex128)
    array = RegisterArrayType((len(given),), _dtypes.parse(str(types.unliteral(given[0]))))
    for kind in given:
        check_storable(kind, array.dtype)

    def emit(context: Any, builder: Any, *items: Any) -> Any:
        value = _allocate(builder, array)
        _write_all(context, builder, array, value, zip(items, given, strict=True))
        return value

    return array, emit


@is_rule("assign")
def _assign(array: RegisterArrayType, source: Any) -> tuple[Any, Emit]:
    if isinstance(source, RegisterArrayType):
        kinds = [register_type(source.dtype)] * source.size
    elif isinstance(source, types.BaseTuple):
        kinds = list(source)
    else:
        raise TypeError(f"the source is {source}; expected a register array or a tuple")
    if len(kinds) != array.size:
        raise ValueError(f"the source has {len(kinds)} elements; expected {array.size}")
    for kind in set(kinds):
        check_storable(kind, array.dtype)

    def emit(context: Any, builder: Any, value: Any, other: Any) -> None:
        if isinstance(source, RegisterArrayType) and source.dtype == array.dtype and array.nbytes % 4 == 0:
            for target, word in zip(array.words(builder, value), source.words(builder, other), strict=True):
                builder.store(builder.load(word), target)
            return
        if isinstance(source, RegisterArrayType):
            items = [_read(context, builder, _flat(source), other, [i32(i)]) for i in range(source.size)]
        else:
            items = cgutils.unpack_tuple(builder, other, len(kinds))
        _write_all(context, builder, array, value, zip(items, kinds, strict=True))

    return types.none, emit


@is_rule("fill")
def _fill(array: RegisterArrayType, kind: Any) -> tuple[Any, Emit]:
    check_storable(kind, array.dtype)

    def emit(context: Any, builder: Any, value: Any, item: Any) -> None:
        _write_all(context, builder, array, value, [(item, kind)] * array.size)

    return types.none, emit


@is_rule("reshape")
def _reshape(array: RegisterArrayType, *lengths: Any) -> tuple[Any, Emit]:
    shape = np.empty(array.shape, bool).reshape([value_of(length, "a length") for length in lengths]).shape
    return RegisterArrayType(shape, array.dtype), lambda context, builder, value, *_: value


def _attribute(array: RegisterArrayType, name: str) -> Any:
    if declaration_of(method := getattr(RegisterArray, name, None)):
        return Method(builtin_of(method), array)
    return (known := array.attribute(name)) and constant_type(known.value)


declare_attributes(RegisterArrayType, _attribute)
