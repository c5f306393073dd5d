"""Arrays that a function captures. Numba puts them in constant memory, which ends at 64 KiB."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types

from .callables import i8

_SMALL = 1024  # bytes that stay in constant memory
_GLOBAL = 1  # NVVM's address space


def constant_array(context: Any, builder: Any, kind: Any, array: np.ndarray) -> Any:
    """Takes the place of the target's `make_constant_array`."""
    if array.nbytes <= _SMALL:
        return type(context).make_constant_array(context, builder, kind, array)
    array, module = np.array(array, order="A"), builder.module
    content = ir.Constant(ir.ArrayType(i8, array.nbytes), bytearray(array.tobytes("A")))
    memory = ir.GlobalVariable(module, content.type, module.get_unique_name("captured"), _GLOBAL)
    memory.linkage, memory.global_constant, memory.initializer, memory.align = "internal", True, content, 16
    made = context.make_array(kind)(context, builder)
    shape, strides = ([context.get_constant(types.intp, n) for n in x] for x in (array.shape, array.strides))
    data = builder.bitcast(builder.addrspacecast(memory, i8.as_pointer()), made.data.type)
    context.populate_array(
        made, data=data, shape=shape, strides=strides, itemsize=array.itemsize, meminfo=None
    )
    return made._getvalue()
