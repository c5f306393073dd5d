"""What a launch hands the compiler, and what it gets back."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .language import is_static

# For each NumPy scalar type: Python's, C's, and what `flatten` returns.
_SCALARS = {
    dtype.type: (type(dtype.type(0).item()), np.ctypeslib.as_ctypes_type(dtype), (np.generic, dtype))
    for dtype in map(np.dtype, "?bBhHiIlLqQfd")
}


@dataclass(frozen=True)
class Binary:
    entry: str
    cubin: bytes
    find_ptx: Callable[[], str] = field(repr=False, compare=False)
    registers: int
    local_bytes: int  # per thread: arrays that did not stay in registers, and spills
    spill_bytes: int

    @cached_property
    def ptx(self) -> str:
        """A launch does not need it, so some kernels only make it now."""
        return self.find_ptx()


class BlockShape(NamedTuple):
    threads: int
    blocks_per_sm: int = 1  # how many must fit on a multiprocessor, which limits the registers
    cluster: int = 1  # consecutive blocks that run together, and can reach each other's shared memory
    overlaps: bool = False  # it may start before the kernel before it has finished, and waits for that itself


@dataclass(slots=True)
class PointerArgument:
    """A device address on its way into a kernel."""

    address: int
    dtype: np.dtype


@dataclass(slots=True)
class ArrayArgument:
    """A tensor that a user's kernel sees as a Numba array."""

    tensor: Any


class ScalarArgument:
    """A number of a known `dtype`, whose value the launcher fills in. A complex one has `real` and `imag`."""

    __slots__ = ("dtype",)
    dtype: np.dtype


class BlobArgument:
    """128 bytes that a kernel takes by value and sees as a pointer."""

    __slots__ = ()


def flatten(value: Any, values: list[Any], c_types: list[Any]) -> Any:
    """Append the kernel parameters that carry `value`, and return a hashable stand-in for its type.

    Pointers and blobs are appended as they are, for the launcher to fill in.
    """
    if scalar := _SCALARS.get(type(value)):
        values.append(scalar[0](value))
        c_types.append(scalar[1])
        return scalar[2]
    if isinstance(value, np.complexfloating | ScalarArgument):
        number: Any = value
        if number.dtype.kind == "c":
            flatten((number.real, number.imag), values, c_types)
        else:
            values.append(number)
            c_types.append(None)
        return np.generic, number.dtype
    if isinstance(value, PointerArgument):
        values.append(value)
        c_types.append(ctypes.c_void_p)
        return PointerArgument, value.dtype
    if isinstance(value, BlobArgument):
        values.append(value)
        c_types.append(None)
        return BlobArgument, None
    if isinstance(value, ArrayArgument):
        # Numba's fields: two owners, the size, an element's, the data, the axes.
        tensor = value.tensor
        before, after = (0, 0, tensor.size, tensor.dtype.itemsize), (*tensor.shape, *tensor.strides)
        flatten((*map(np.int64, before), tensor, *map(np.int64, after)), values, c_types)
        return ArrayArgument, (tensor.dtype, tensor.ndim)
    if is_static(value):
        return "static", value
    items = value if isinstance(value, tuple) else [getattr(value, name) for name in value.__slots__]
    return type(value), tuple([flatten(item, values, c_types) for item in items])
