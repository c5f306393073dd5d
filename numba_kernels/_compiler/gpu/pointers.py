"""Typed pointers to global and shared memory: `p[i]`, `p[i] = x` and `p + n`.

Unlike Numba's arrays they are one kernel parameter, do not wrap negative indices, and are 32 bits wide in
shared memory. `ptx.Pointer` is their meaning in Python.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.datamodel import models
from numba.cuda.extending import lower_builtin, register_model
from numba.cuda.typing import signature
from numba.cuda.typing.templates import AbstractTemplate, infer_global

from ... import _dtypes
from ..user_functions import check_storable
from .callables import Emit, i8, i32, i64, is_rule
from .elements import from_storage, register_type, storage_type, to_storage
from .structs import Struct, declare_attributes, method_of
from .values import Named, Static, value_of

_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces


BLOB = ir.ArrayType(i8, 128).as_pointer()


class PointerType(Named):
    def __init__(self, dtype: np.dtype, space: str) -> None:
        self.dtype, self.space = dtype, space
        super().__init__(f"{space} {dtype}*")

    def attribute(self, name: str) -> Any:
        return Static(self.dtype) if name == "dtype" else None


@register_model(PointerType)
def _model(manager: Any, kind: PointerType) -> Any:
    by_space = {"shared": i32, "global": i8.as_pointer(_GLOBAL), "parameter": BLOB}
    return models.PrimitiveModel(manager, kind, by_space[kind.space])


declare_attributes(PointerType, PointerType.attribute)


def declare_operator(op: Any, kind: type, result_of: Any, arity: int) -> Any:
    """Type `op` for a first operand of class `kind`; returns the decorator for its lowering."""

    @infer_global(op)
    class Template(AbstractTemplate):
        prefer_literal = True

        def generic(self, args: Any, kws: Any) -> Any:
            return signature(result_of(*args), *args) if args and isinstance(args[0], kind) else None

    return lower_builtin(op, kind, *[types.Any] * (arity - 1))


def _indexed(pointer: PointerType, index: Any) -> PointerType:
    if not isinstance(index, types.Integer):
        raise TypeError(f"a pointer's offset is {index}; expected an integer")
    return pointer


def _stored(pointer: PointerType, index: Any, value: Any) -> Any:
    check_storable(value, _indexed(pointer, index).dtype)
    return types.none


@declare_operator(operator.add, PointerType, _indexed, 2)
@declare_operator(operator.iadd, PointerType, _indexed, 2)
def _advance(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    pointer, index = typed.args[:2]
    if pointer.space == "shared":
        steps = context.cast(builder, values[1], index, types.int32)
        return builder.add(values[0], builder.mul(steps, i32(pointer.dtype.itemsize)))
    steps = context.cast(builder, values[1], index, types.int64)
    return builder.gep(values[0], [builder.mul(steps, i64(pointer.dtype.itemsize))])


def _element(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    pointer, address = typed.args[0], _advance(context, builder, typed, values)
    stored = storage_type(context, pointer.dtype)
    if pointer.space == "shared":
        return builder.inttoptr(address, stored.as_pointer(_SHARED))
    return builder.bitcast(address, stored.as_pointer(_GLOBAL))


@declare_operator(operator.getitem, PointerType, lambda *args: register_type(_indexed(*args).dtype), 2)
def _load(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    dtype = typed.args[0].dtype
    bits = builder.load(_element(context, builder, typed, values), align=dtype.alignment)
    return from_storage(context, builder, dtype, bits)


@declare_operator(operator.setitem, PointerType, _stored, 3)
def _store(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    dtype = typed.args[0].dtype
    bits = to_storage(context, builder, dtype, values[2], typed.args[2])
    builder.store(bits, _element(context, builder, typed, values), align=dtype.alignment)
    return context.get_dummy_value()


def _struct_item(name: str, struct: Struct, *args: Any) -> tuple[Any, Emit]:
    method = method_of(struct.cls, name, struct)
    if method is None:
        raise TypeError(f"a {struct.cls.__name__} cannot be indexed")
    return method.builtin.rule(struct, *args)


@declare_operator(operator.getitem, Struct, lambda *args: _struct_item("__getitem__", *args)[0], 2)
def _get_struct_item(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    return _struct_item("__getitem__", *typed.args)[1](context, builder, *values)


@declare_operator(operator.setitem, Struct, lambda *args: _struct_item("__setitem__", *args)[0], 3)
def _set_struct_item(context: Any, builder: Any, typed: Any, values: Any) -> Any:
    return _struct_item("__setitem__", *typed.args)[1](context, builder, *values)


def _dynamic_memory(module: Any) -> Any:
    start = module.globals.get("shared_memory")
    if start is None:
        start = ir.GlobalVariable(module, ir.ArrayType(i8, 0), "shared_memory", _SHARED)
        start.linkage, start.align = "external", 1024  # the period of the widest swizzle
    return start


def merge_dynamic_arrays(function: Any) -> None:
    """Numba gives each dynamic `cuda.shared.array` a symbol of its own. On sm_90 each costs instructions."""
    for block in function.blocks:
        for cast in (step for step in block.instructions if step.opname == "addrspacecast"):
            (source,) = cast.operands
            is_shared = isinstance(source, ir.GlobalVariable) and source.addrspace == _SHARED
            if is_shared and source.linkage == "external":
                cast.replace_usage(source, _dynamic_memory(function.module))


@is_rule("shared_memory")
def _shared_memory(dtype: Any, byte_offset: Any) -> tuple[Any, Emit]:
    def emit(context: Any, builder: Any, _: Any, offset: Any) -> Any:
        start = builder.ptrtoint(_dynamic_memory(builder.module), i32)
        return builder.add(start, context.cast(builder, offset, byte_offset, types.int32))

    return PointerType(_dtypes.parse(value_of(dtype, "dtype")), "shared"), emit


@is_rule("shared_pointer")
def _shared_pointer(array: Any, dtype: Any, byte_offset: Any = None) -> tuple[Any, Emit]:
    if not isinstance(array, types.Array):
        raise TypeError(f"array is {array}; expected a cuda.shared.array")

    def emit(context: Any, builder: Any, value: Any, _: Any, offset: Any = None) -> Any:
        data = builder.bitcast(context.make_array(array)(context, builder, value).data, i8.as_pointer())
        start = builder.ptrtoint(builder.addrspacecast(data, i8.as_pointer(_SHARED)), i32)
        if byte_offset is None:
            return start
        return builder.add(start, context.cast(builder, offset, byte_offset, types.int32))

    return PointerType(_dtypes.parse(value_of(dtype, "dtype")), "shared"), emit


@is_rule("reinterpreted")
def _reinterpreted(pointer: Any, dtype: Any) -> tuple[Any, Emit]:
    kind = PointerType(_dtypes.parse(value_of(dtype, "dtype")), pointer.space)
    return kind, lambda context, builder, address, _: address


@is_rule("pinned")
def _pinned(pointer: Any) -> tuple[Any, Emit]:
    if not isinstance(pointer, PointerType) or pointer.space != "shared":
        raise TypeError(f"pointer is {pointer}; expected a pointer into shared memory")

    def emit(context: Any, builder: Any, address: Any) -> Any:
        text = "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;"
        shuffle = ir.InlineAsm(ir.FunctionType(i32, [i32]), text, "=r,r", side_effect=True)
        return builder.call(shuffle, [address], attrs=("convergent",))

    return pointer, emit
