"""A call's arguments, taken apart into their kind, their numbers and their arrays.

The kind is all that is not a length, a stride, an address or a scalar. `read` runs in every call, and
`stand_ins` only in a rehearsal; the two go through the arguments in the same order.
"""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._compiler import declaration_of, fingerprint, is_static
from .call import Call
from .libraries import CUPY, TORCH, library_of, view
from .rehearsal import Rehearsal, Script
from .symbols import Complex, Scalar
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
    """Numbers and tensors that are passed in many calls and never change, and so are read only once."""

    __slots__ = ("arrays", "kind", "numbers", "value")

    def __init__(self, value: Any) -> None:
        kind: list[Any] = [FIXED]
        self.value, self.numbers, self.arrays = value, list[Any](), list[Any]()
        read((value,), kind, self.numbers, self.arrays)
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
    """Append to the three lists. An array is there as it is, or as a pair of itself and its view."""
    for value in values:
        way = _ways.get(type(value)) or _way_of(value)
        if way == CONSTANT:
            kind.append(value)
        elif way == TORCH_TENSOR and TORCH.is_plain(value):
            shape = value.shape
            kind += TORCH_TENSOR, value.dtype, value.device, len(shape)
            numbers += value.data_ptr(), *shape, *value.stride()
            arrays.append(value)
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
            numbers += value.numbers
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
        tensor = value if way == OURS else view("an argument", value)
        kind += type(tensor.library), tensor.dtype, tensor.device, tensor.ndim, tensor.readonly
        numbers += tensor.address, *tensor.shape, *tensor.strides
        arrays.append((value, tensor))


def view_of(array: Any) -> Tensor:
    """Of an item of `read`'s arrays."""
    return array[1] if type(array) is tuple else view("an argument", array)


def stand_ins(values: Iterable[Any], script: Script, numbers: list[Any], arrays: list[Any]) -> list[Any]:
    """The values that `read` was given, with symbols for their numbers and tensors of symbols for arrays."""
    symbols, numbered = map(script.tape.input, numbers), enumerate(arrays)

    def symbol(number: Any) -> Any:
        made = next(symbols)
        assert made.value == number or number != number, "the arguments were read in another order"
        return made

    def of_array(way: int) -> Tensor:
        position, array = next(numbered)
        real = view_of(array)
        unit = real.dtype.itemsize if way == TORCH_TENSOR and type(array) is not tuple else 1
        address, shape = symbol(real.address), tuple(map(symbol, real.shape))
        strides = tuple([symbol(stride // unit) * unit for stride in real.strides])
        tensor = Tensor(address, shape, strides, real.dtype, real.device, position, real.readonly)
        tensor.library = real.library
        return tensor

    def of_record(record: Any, names: tuple[str, ...]) -> Any:
        made = object.__new__(type(record))
        for name in names:
            value = getattr(record, name)
            is_for_a_kernel = type(value) in _SCALARS  # and so must keep its type
            setattr(made, name, Scalar(value.dtype, of(value)) if is_for_a_kernel else of(value))
        return made

    def of(value: Any) -> Any:
        way = _ways.get(type(value)) or _way_of(value)
        if way in (CONSTANT, BYTES, FUNCTION):
            return value
        if way in (INT, FLOAT, SCALAR):
            return symbol(value)
        if way == COMPLEX:
            return Complex(symbol(value.real), symbol(value.imag))
        if way == TUPLE:
            return tuple.__new__(type(value), list(map(of, value)))
        if way in (RECORD, FIXED):
            return of_record(value, _fields(value) if way == RECORD else ("value",))
        return Rehearsal(script, within=value) if way == CALL else of_array(way)

    return list(map(of, values))
