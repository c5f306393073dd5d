"""What a kernel calls an array or an element, for messages."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ptx import Pointer
from .sites import kernel_frames


def parts_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The value, and what tuples and structs hold, each with the expression that reaches it."""
    yield name, value
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", None)
        for position, item in enumerate(value):
            yield from parts_of(f"{name}.{fields[position]}" if fields else f"{name}[{position}]", item)
    elif dataclasses.is_dataclass(value) and hasattr(type(value), "_declaration"):
        for field in dataclasses.fields(value):
            yield from parts_of(f"{name}.{field.name}", getattr(value, field.name))


def _variables() -> Iterator[tuple[str, Any]]:
    """Those of the running thread, the kernel's before its helpers'."""
    for frame in reversed(list(kernel_frames(sys._getframe()))):
        for name, value in frame.f_locals.items():
            if not (name.startswith("_") and name.endswith("_")):  # the translation's own
                yield from parts_of(name, value)


def name_of_array(array: Any) -> str:
    found = (name for name, value in _variables() if value is array)
    return next(found, f"an array in {array.memory.describe()}")


def subscript(index: Any) -> str:
    return f"[{', '.join(map(str, index)) or '()'}]"


def element_at(name: str, shape: Any, strides: Any, itemsize: int, offset: int) -> str | None:
    """The element that holds the byte at `offset` from the first, if there is one."""
    index = [0] * len(shape)
    offset -= sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True) if stride < 0)
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])):
        steps = min(max(offset, 0) // abs(strides[axis]), shape[axis] - 1) if strides[axis] else 0
        offset -= steps * abs(strides[axis])
        index[axis] = shape[axis] - 1 - steps if strides[axis] < 0 else steps
    return name + subscript(index) if 0 <= offset < itemsize and all(shape) else None


def _in_array(name: str, value: Any, space: str, address: int) -> str | None:
    if not (hasattr(value, "strides") and hasattr(value, "memory") and value.memory.space == space):
        return None
    offset = address - value.memory.base - value.address
    return element_at(name, value.shape, value.strides, value.itemsize, offset)


def _in_tile(name: str, value: Any, address: int) -> str | None:
    pointer, tiles = getattr(value, "data", None), getattr(value, "tiles", value)
    if not isinstance(pointer, Pointer) or pointer.memory.space != "shared":
        return None
    if not hasattr(layout := getattr(tiles, "layout", None), "offset") or layout is None:
        return None
    number, offset = divmod((address - pointer.address) // pointer.dtype.itemsize, layout.size)
    if not 0 <= number < getattr(tiles, "count", 1):
        return None
    name += f".at({number})" * (tiles is not value)
    places = (place for place in np.ndindex(layout.rows, layout.cols) if layout.offset(*place) == offset)
    return next((name + subscript(place) for place in places), None)


def shared_element(address: int) -> str:
    """Tiles come first, since the array under them is mere bytes."""
    variables = list(_variables())
    found = [_in_tile(name, value, address) for name, value in variables]
    found += [_in_array(name, value, "shared", address) for name, value in variables]
    return next(filter(None, found), f"byte {address}")


def global_element(arguments: list[tuple[str, Any]], address: int) -> str:
    for name, value in arguments:
        if found := _in_array(name, value, "global", address):
            return found
    for name, value in arguments:
        if isinstance(value, Pointer) and 0 <= address - value.memory.base < len(value.memory.data):
            return f"{name}[{(address - value.memory.base - value.address) // value.dtype.itemsize}]"
        if tensor := getattr(value, "tensor", None):  # of a tensor map
            layout = tensor.shape, tensor.strides, tensor.dtype.itemsize
            if found := element_at(name, *layout, address - tensor.address):
                return found
    return f"address {address:#x}"
