"""A fixed-size array in a thread's registers, after Composable Kernel's `ck::Array`."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _dtypes
from .language import declared

_NARROW = {dtype.type for dtype in _dtypes.NARROW_FLOATS}  # comparing dtypes is slow


class RegisterArray:
    """What `register_array` and `make_array` give.

    It has `len`, `shape`, `size`, indexing and iteration. With fewer indices than axes it gives a view.
    float16 and bfloat16 elements are rounded when set and read back as float32.
    """

    __slots__ = ("data", "dtype")

    def __init__(self, data: np.ndarray) -> None:
        self.data, self.dtype = data, data.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if (min(index) if type(index) is tuple else index) < 0:
            raise _negative(index)
        if (kind := type(item := self.data[index])) is np.ndarray:
            return RegisterArray(item)
        return np.float32(item) if kind in _NARROW else item

    def __setitem__(self, index: Any, value: Any) -> None:
        if (min(index) if type(index) is tuple else index) < 0:
            raise _negative(index)
        self.data[index] = value

    def __repr__(self) -> str:
        return f"RegisterArray({self.data.tolist()}, {self.dtype})"

    @declared("assign")
    def assign(self, source: Any) -> None:
        """Copy every element of a register array or tuple of the same size."""
        values = np.asarray(source.data if isinstance(source, RegisterArray) else source)
        if values.size != self.size:
            raise ValueError(f"the source has {values.size} elements; expected {self.size}")
        self.data[...] = values.reshape(self.shape)

    @declared("fill")
    def fill(self, value: Any) -> None:
        self.data[...] = value

    @declared("reshape")
    def reshape(self, *lengths: int) -> "RegisterArray":
        """The same registers in another shape; one length may be -1."""
        return RegisterArray(self.data.reshape(lengths))


def _negative(index: Any) -> IndexError:
    return IndexError(f"index {index} is out of bounds: a register array does not count from its end")


def register_shape(shape: Any) -> tuple[int, ...]:
    """A register array's shape, checked."""
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, tuple) else (shape,)))
    except TypeError:
        raise TypeError(f"size is {shape!r}; expected an integer or a tuple of integers") from None
    if not lengths or min(lengths) < 0:
        raise ValueError(f"size is {shape!r}; expected lengths of 0 or more")
    return lengths


@declared("register_array", constants=("size", "dtype"))
def register_array(size: Any, dtype: Any) -> RegisterArray:
    """An array of zeros in this thread's registers.

    `size` is a compile-time integer, 0 included, or a tuple of them. `dtype` is a name, a NumPy type or a
    Numba type. Index it with constants or `static_range`; any other index moves it to slow local memory.
    """
    return RegisterArray(np.zeros(register_shape(size), _dtypes.parse(dtype)))


@declared("make_array")
def make_array(*values: Any) -> RegisterArray:
    """A register array of these values, in the type of the first."""
    if not values:
        raise TypeError("make_array got no values; an empty array is register_array(0, dtype)")
    return RegisterArray(np.array(values).astype(np.asarray(values[0]).dtype, copy=False))
