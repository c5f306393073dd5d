"""Numba's arrays and records, in any memory, as a simulated kernel sees them."""

import operator
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from greenlet import getcurrent

from .._compiler import element_type
from ..ptx import SimulationError
from .global_memory import GlobalMemory
from .memory import Memory
from .names import name_of_array, subscript
from .sites import Site, site_of

PRIVATE = Memory()  # local and constant arrays
_INTEGERS = frozenset((int, np.int32, np.int64))
_VIEWS = frozenset(("T", "real", "imag"))
_MAKING_VIEWS = frozenset(("ravel", "reshape", "transpose", "view"))


class Array:
    """A NumPy array whose accesses its `memory` watches. `address` is that of its first element there."""

    __slots__ = ("_length", "address", "alignment", "data", "dtype", "itemsize", "memory", "shape", "strides")
    alignment: int  # only in shared memory

    def __init__(self, data: np.ndarray, memory: Memory, address: int) -> None:
        self.data, self.memory, self.address = data, memory, address
        self.dtype, self.itemsize, self.shape, self.strides = (
            data.dtype,
            data.itemsize,
            data.shape,
            data.strides,
        )
        self._length = len(data) if data.ndim == 1 and not data.dtype.names else 0  # for the short way

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.data.size

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.shape[0]))

    def __repr__(self) -> str:
        return repr(self.data)

    def __getitem__(self, index: Any) -> Any:
        thread, site = getcurrent().thread, site_of(sys._getframe(1))
        if type(index) in _INTEGERS and 0 <= (index := int(index)) < self._length:
            thread.launch.unwrapped.add(site)
            address = self.address + index * self.strides[0]
        elif (address := self.locate(index, thread, site)) is None:
            return self._view(self.data[index])
        elif self.dtype.names:
            return Record(self._view(self.data[(*index, ...) if type(index) is tuple else (index, ...)]))
        self.memory.note(thread, address, self.itemsize, "ld", site)
        return self.data[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        thread, site = getcurrent().thread, site_of(sys._getframe(1))
        if type(index) in _INTEGERS and 0 <= (index := int(index)) < self._length:
            thread.launch.unwrapped.add(site)
            address = self.address + index * self.strides[0]
        elif (address := self.locate(index, thread, site)) is None:
            self._view(self.data[index]).fill(value)
            return
        elif type(value) is Record:
            value = value._array.read()[()]
        self.data[index] = value
        memory, size = self.memory, self.itemsize
        memory.note(thread, address, size, "st", site, memory.data[address : address + size].tobytes())

    def locate(self, index: Any, thread: Any, site: Site) -> Any:
        """The address of an element, or None if the index gives a view."""
        given = index if isinstance(index, tuple) else (index,)
        address, wrapped = self.address, 0
        for axis, (position, length, stride) in enumerate(zip(given, self.shape, self.strides, strict=False)):
            if type(position) is not int:
                if type(position) is slice or position is ... or position is None:
                    return None
                position = operator.index(position)
            if not 0 <= position < length:
                if not -length <= position < 0:
                    found = f"{name_of_array(self)}{subscript(given)}, where the shape is {self.shape}"
                    raise SimulationError(f"access out of bounds: {found}")
                position, wrapped = position + length, wrapped | 1 << axis
            address += position * stride
        if not wrapped:
            thread.launch.unwrapped.add(site)
        elif wrapped not in (seen := thread.launch.wrapped.setdefault(site, {})):
            seen[wrapped] = f"{name_of_array(self)}{subscript(given)} in {thread}"
        return address if len(given) == len(self.shape) else None

    def _view(self, part: np.ndarray) -> "Array":
        if self.memory is PRIVATE:
            return array_over(part, PRIVATE, 0)
        view = array_over(part, self.memory, self.address + part.ctypes.data - self.data.ctypes.data)
        if self.memory.space == "shared":
            view.alignment = min(self.alignment, view.address & -view.address or self.alignment)
        return view

    def read(self) -> np.ndarray:
        """A copy of all the elements."""
        thread, site = getcurrent().thread, site_of(sys._getframe(1))
        for index in np.ndindex(self.shape):
            address = self.address + sum(map(operator.mul, index, self.strides))
            self.memory.note(thread, address, self.itemsize, "ld", site)
        return self.data.copy()

    def fill(self, values: Any) -> None:
        values = values.read() if isinstance(values, Array) else values
        if type(values) is Record:
            values = values._array.read()
        values = np.broadcast_to(np.asarray(values).astype(self.dtype), self.shape)
        for index in np.ndindex(self.shape):
            self[index] = values[index]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        if method != "__call__" or out is None:
            raise TypeError(f"np.{ufunc.__name__} of an array would allocate; a kernel must pass the result")
        out[0].fill(ufunc(*(x.read() if isinstance(x, Array) else x for x in inputs)))
        return out[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def _method(self, name: str, *args: Any, **named: Any) -> Any:
        if name not in _MAKING_VIEWS:
            return getattr(self.read(), name)(*args, **named)
        if name == "view":
            args = (element_type(args[0]),)
        part = getattr(self.data, name)(*args, **named)
        if part.size and not np.may_share_memory(part, self.data):
            raise SimulationError(f"{name} of {name_of_array(self)} would copy it, which a kernel cannot")
        return self._view(part)


class _Flat:
    def __init__(self, array: Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.size

    def __iter__(self) -> Iterator[Any]:
        return map(self._array.__getitem__, np.ndindex(self._array.shape))

    def __getitem__(self, position: Any) -> Any:
        return self._array[np.unravel_index(position, self._array.shape)]

    def __setitem__(self, position: Any, value: Any) -> None:
        self._array[np.unravel_index(position, self._array.shape)] = value


def _forwarded(name: str) -> property:
    if name in _VIEWS:
        return property(lambda self: self._view(getattr(self.data, name)))
    if callable(getattr(np.ndarray, name)):
        return property(lambda self: lambda *args, **named: self._method(name, *args, **named))
    return property(lambda self: getattr(self.data, name))


_OF_ALL_ELEMENTS = "all any argmax argmin item max mean min prod std sum var"
for _name in (*_VIEWS, *_MAKING_VIEWS, *_OF_ALL_ELEMENTS.split(), "flags", "nbytes"):
    setattr(Array, _name, _forwarded(_name))
Array.flat = property(_Flat)  # type: ignore[attr-defined]


class RecordArray(Array):
    """Its fields are arrays too."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return self._view(self.data[index]) if isinstance(index, str) else super().__getitem__(index)

    def __getattr__(self, name: str) -> Any:
        if name not in (self.dtype.names or ()):
            raise AttributeError(f"the records have no field {name!r}")
        return self[name]


class Record:
    """One element of a structured array. It stands for the memory, as in Numba, and is no copy."""

    __slots__ = ("_array",)
    _array: Array

    def __init__(self, array: Array) -> None:
        object.__setattr__(self, "_array", array)

    def _field(self, key: Any) -> Array:
        names = self._array.dtype.names or ()
        if isinstance(key, str) and key not in names:
            raise AttributeError(f"the record has no field {key!r}")
        return self._array._view(self._array.data[key if isinstance(key, str) else names[key]])

    def __getitem__(self, key: Any) -> Any:
        field = self._field(key)
        return field if field.shape else field[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._field(key).fill(value)

    __getattr__, __setattr__ = __getitem__, __setitem__

    def sample(self) -> Any:
        """One of the same type that can be read with no effect."""
        return np.ones((), self._array.dtype).view(np.recarray)[()]


def array_over(data: np.ndarray, memory: Memory, address: int) -> Array:
    return (RecordArray if data.dtype.names else Array)(data, memory, address)


def watched(value: Any, is_global: bool = True) -> Any:
    """A NumPy array or record in global or constant memory, as a kernel sees it. Anything else stays."""
    if isinstance(value, np.void) and value.dtype.names:
        return Record(watched(np.asarray(value), is_global))
    if not isinstance(value, np.ndarray):
        return value
    data = value.view(np.ndarray)
    if not is_global:
        return array_over(data, PRIVATE, 0)
    memory = GlobalMemory.under(data)
    return array_over(data, memory, data.ctypes.data - memory.base)


def warn_of_wrapping(wrapped: dict[Site, dict[int, str]], unwrapped: set[Site]) -> None:
    """An index that is always negative is meant. One that only sometimes is has mostly lost a guard."""
    for site, examples in wrapped.items():
        if len(examples) + (site in unwrapped) > 1:
            example = next(iter(examples.values()))
            message = f"{example} counts from the end, and other indices there do not; is a guard missing?"
            warnings.warn_explicit(message, RuntimeWarning, site.place.file, site.place.line)
