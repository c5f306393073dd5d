"""A call's arguments, taken apart into their kind, their numbers and their arrays.

The kind is all that is not a length, a stride, an address or a scalar. `read` runs in every call, and
`StandIns` only in a rehearsal; the two go through the arguments in the same order.
"""

import struct
import sys
from collections.abc import Iterable
from numbers import Number
from typing import Any

import numpy as np

from .._compiler import declaration_of, fingerprint, is_static
from .call import Call
from .libraries import CUPY, TORCH, library_of, view
from .rehearsal import Rehearsal, Script
from .symbols import Complex, Scalar, Unpreparable
from .tensor import Tensor

# The ways to read a value. They also stand in a kind, where no constant equals them.
CONSTANT, INT, FLOAT, TORCH_TENSOR, CUPY_ARRAY, FIXED, TUPLE = range(2, 9)
COMPLEX, SCALAR, BYTES, OURS, RECORD, FUNCTION, CALL, ARRAY = range(9, 17)
_SCALARS = np.int32, np.int64, np.float32, np.float64
_ways: dict[type, int] = {
    **dict.fromkeys((type(None), bool, str), CONSTANT),
    **dict.fromkeys(_SCALARS, SCALAR),
    **{int: INT, float: FLOAT, complex: COMPLEX, Tensor: OURS, Call: CALL},
}


class Fixed:
    """Integers and tensors that are passed in many calls and never change, and so are read only once."""

    __slots__ = ("arrays", "kind", "packed", "value")

    def __init__(self, value: Any) -> None:
        kind: list[Any] = [FIXED]
        self.value, self.arrays = value, list[Any]()
        read((value,), kind, numbers := list[Any](), self.arrays)
        self.packed = struct.pack(f"{len(numbers)}q", *numbers)
        self.kind = repr(kind)  # a string remembers its hash


def _way_of(value: Any) -> int:
    cls, torch = type(value), sys.modules.get("torch")
    library = library_of(value)
    if (
        library is TORCH and torch and cls in (torch.Tensor, torch.nn.Parameter)
    ):  # a subclass may mean anything
        way = TORCH_TENSOR
    elif library is CUPY:
        way = CUPY_ARRAY
    elif isinstance(value, type | np.dtype | getattr(torch, "dtype", type)) or is_static(value):
        way = CONSTANT
    elif cls is tuple or (isinstance(value, tuple) and hasattr(cls, "_fields")):
        way = TUPLE
    elif declaration_of(cls) or hasattr(cls, "_read_by_fields"):
        way = RECORD
    else:
        way = FIXED if cls is Fixed else BYTES if isinstance(value, np.generic) else ARRAY
        way = FUNCTION if callable(value) else way
    if len(_ways) < 1024:  # a program may make classes without end
        _ways[cls] = way
    return way


def _fields(record: Any) -> tuple[str, ...]:
    return getattr(record, "_read_by_fields", None) or record.__slots__


def read(values: Iterable[Any], kind: list[Any], numbers: list[Any], arrays: list[Any]) -> None:
    """Append to the three lists. An array is there as it is, or as a pair of itself and its view.

    A `Fixed`'s numbers are one item, of bytes.
    """
    is_transformed = None
    for value in values:
        way = _ways.get(type(value)) or _way_of(value)
        if way == TORCH_TENSOR:
            dtype, shape = value.dtype, value.shape
            if is_transformed is None:
                is_transformed = TORCH.may_be_transformed()
            needs_gradient = value.requires_grad and sys.modules["torch"].is_grad_enabled()
            if is_transformed or needs_gradient or value.is_neg() or (dtype.is_complex and value.is_conj()):
                _read_other(ARRAY, value, kind, numbers, arrays)  # its address and strides do not say all
                continue
            kind += TORCH_TENSOR, dtype, value.device, len(shape)
            numbers.append(value.data_ptr())
            numbers += shape
            numbers += value.stride()
            arrays.append(value)
        elif way == CONSTANT:
            kind.append(value)
        elif way <= FLOAT:
            kind.append(way)
            numbers.append(value)
        elif way == CUPY_ARRAY:
            shape, data = value.shape, value.data
            kind += CUPY_ARRAY, value.dtype, data.device_id, len(shape)
            numbers += data.ptr, *shape, *value.strides
            arrays.append(value)
        elif way == FIXED:
            kind += FIXED, value.kind
            numbers.append(value.packed)
            arrays += value.arrays
        elif way == TUPLE:
            kind += TUPLE, type(value), len(value)
            read(value, kind, numbers, arrays)
        else:
            _read_other(way, value, kind, numbers, arrays)


def _read_other(way: int, value: Any, kind: list[Any], numbers: list[Any], arrays: list[Any]) -> None:
    kind.append(way)
    if way == COMPLEX:
        numbers += value.real, value.imag
    elif way == SCALAR:
        kind.append(type(value))
        numbers.append(value.item())
    elif way == BYTES:
        kind += type(value), value.tobytes()
    elif way == RECORD:
        kind.append(type(value))
        read([getattr(value, name) for name in _fields(value)], kind, numbers, arrays)
    elif way == FUNCTION:
        kind += fingerprint(value), getattr(value, "__code__", None)
    elif way == CALL:
        kind += value.backend, value.device, value.arch.number, value.multiprocessors
    else:
        if isinstance(value, Number):
            raise Unpreparable("a number is of a class of its own")
        tensor = value if way == OURS else view("an argument", value)
        kind += type(tensor.library), tensor.dtype, tensor.device, tensor.ndim, tensor.readonly
        numbers += tensor.address, *tensor.shape, *tensor.strides
        arrays.append((value, tensor))


def layout_of(numbers: list[Any]) -> struct.Struct:
    """For `read`'s numbers, in every call of their kind."""
    codes = [f"{len(x)}s" if type(x) is bytes else "d" if isinstance(x, float) else "q" for x in numbers]
    return struct.Struct("".join(codes))


def view_of(array: Any) -> Tensor:
    """Of an item of `read`'s arrays."""
    return array[1] if type(array) is tuple else view("an argument", array)


class StandIns:
    """Gives the values that `read` was given, with symbols for numbers and tensors of symbols for arrays."""

    def __init__(self, script: Script, numbers: list[Any], arrays: list[Any]) -> None:
        each = [n for x in numbers for n in (memoryview(x).cast("q") if type(x) is bytes else [x])]
        self.count, self._symbols = len(each), map(script.tape.input, each)
        self._script, self._arrays = script, enumerate(arrays)

    def of(self, value: Any) -> Any:
        way = _ways.get(type(value)) or _way_of(value)
        if way in (CONSTANT, BYTES, FUNCTION):
            return value
        if way in (INT, FLOAT, SCALAR):
            return self._symbol(value)
        if way == COMPLEX:
            return Complex(self._symbol(value.real), self._symbol(value.imag))
        if way == TUPLE:
            return tuple.__new__(type(value), list(map(self.of, value)))
        if way in (RECORD, FIXED):
            return self._record(value, _fields(value) if way == RECORD else ("value",))
        return Rehearsal(self._script, within=value) if way == CALL else self._array(way)

    def _symbol(self, number: Any) -> Any:
        made = next(self._symbols)
        assert made.value == number or number != number, "the arguments were read in another order"
        return made

    def _array(self, way: int) -> Tensor:
        position, array = next(self._arrays)
        real = view_of(array)
        unit = real.dtype.itemsize if way == TORCH_TENSOR and type(array) is not tuple else 1
        address, shape = self._symbol(real.address), tuple(map(self._symbol, real.shape))
        strides = tuple([self._symbol(stride // unit) * unit for stride in real.strides])
        tensor = Tensor(address, shape, strides, real.dtype, real.device, position, real.readonly)
        tensor.library = real.library
        return tensor

    def _record(self, record: Any, names: tuple[str, ...]) -> Any:
        made = object.__new__(type(record))
        for name in names:
            value = getattr(record, name)
            is_for_a_kernel = type(value) in _SCALARS  # and so must keep its type
            setattr(made, name, Scalar(value.dtype, self.of(value)) if is_for_a_kernel else self.of(value))
        return made
