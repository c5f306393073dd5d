"""Any library's array, reduced to an address, a shape and strides."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._compiler import PointerArgument
from .symbols import as_int64, if_less, maximum, minimum

Shape = tuple[int, ...]


def packed_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= maximum(length, 1)
    return tuple(reversed(strides))


class Tensor(PointerArgument):
    """A view that keeps its memory alive. As a kernel argument it becomes a pointer to its first element."""

    __slots__ = ("_array", "device", "library", "name", "owner", "readonly", "shape", "stream", "strides")

    def __init__(
        self,
        address: int,
        shape: Shape,
        strides: Shape | None,
        dtype: np.dtype,
        device: int | None,
        owner: Any,
        readonly: bool = False,
    ) -> None:
        self.address, self.shape, self.dtype = address, shape, dtype
        self.strides = packed_strides(shape, dtype.itemsize) if strides is None else strides  # in bytes
        self.device = device  # None on the host
        self.owner, self.readonly = owner, readonly
        self.library: Any = None  # set for a caller's array, as is the name
        self.name = "an array"
        self.stream: int | None = None  # where its library orders work on it
        self._array: np.ndarray | None = None  # what `of` was given

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        address, readonly = array.__array_interface__["data"]
        tensor = cls(address, array.shape, array.strides, array.dtype, None, array, readonly)
        tensor._array = array
        return tensor

    def numpy(self) -> np.ndarray:
        """The same memory, which must be on the host."""
        assert self.device is None
        if not self.size:
            return np.empty(self.shape, self.dtype)
        if self._array is not None and not self.readonly:  # the general way shows in small calls
            return self._array.view(np.ndarray)
        interface: dict[str, Any] = {
            "data": (self.address, self.readonly),
            "shape": self.shape,
            "strides": self.strides,
        }
        interface |= {"typestr": f"|V{self.dtype.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> Shape:
        """The strides in elements."""
        return tuple([stride // self.dtype.itemsize for stride in self.strides])

    def restrided(self, shape: Shape, strides: Shape | None, offset: int = 0, dtype: Any = None) -> "Tensor":
        dtype = self.dtype if dtype is None else dtype
        return Tensor(self.address + offset, shape, strides, dtype, self.device, self.owner, self.readonly)

    def transposed(self) -> "Tensor":
        """With the last two axes swapped."""
        shape, strides = ((*values[:-2], values[-1], values[-2]) for values in (self.shape, self.strides))
        return self.restrided(shape, strides)

    def permuted(self, *axes: int) -> "Tensor":
        return self.restrided(tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes))

    def with_axis(self, axis: int) -> "Tensor":
        """With a new axis of length 1 before `axis`."""
        shape, strides = self.shape, self.strides
        return self.restrided((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def as_vector(self) -> "Tensor":
        """A caller's array with no axes, as that caller's array of one element."""
        vector = self.with_axis(0)
        vector.library, vector.name, vector.stream = self.library, self.name, self.stream
        return vector

    def part(self, start: int, stop: int, axis: int = 0) -> "Tensor":
        """`self[start:stop]` along an axis."""
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self.restrided(shape, self.strides, start * self.strides[axis])

    def broadcast_to(self, shape: Shape) -> "Tensor":
        kept = [
            if_less(1, length, stride, 0) for length, stride in zip(self.shape, self.strides, strict=True)
        ]
        return self.restrided(shape, (0,) * (len(shape) - self.ndim) + tuple(kept))

    def without_repeats(self) -> "Tensor":
        """With each broadcast axis cut to length 1."""
        pairs = zip(self.shape, self.strides, strict=True)
        lengths = [if_less(0, abs(stride), length, minimum(length, 1)) for length, stride in pairs]
        return self.restrided(tuple(lengths), self.strides)

    def as_bytes(self) -> "Tensor":
        return self.restrided(
            (*self.shape, self.dtype.itemsize), (*self.strides, 1), dtype=np.dtype(np.uint8)
        )

    def span(self) -> tuple[int, int]:
        """The lowest address, and the one past the highest."""
        if not self.size:
            return self.address, self.address
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(minimum(reach, 0) for reach in reaches)
        return low, low + sum(map(abs, reaches)) + self.dtype.itemsize

    def overlaps(self, other: "Tensor") -> bool:
        (low, high), (other_low, other_high) = self.span(), other.span()
        return self.device == other.device and maximum(low, other_low) < minimum(high, other_high)

    def overlaps_itself(self) -> bool:
        covered = self.dtype.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride < covered and self.size:
                return True
            covered += (length - 1) * stride
        return False

    def is_column_major(self) -> bool:
        """Whether neighbours in a column lie closer together than neighbours in a row."""
        return (
            self.ndim > 1
            and minimum(*self.shape[-2:]) > 1
            and 0 < abs(self.strides[-2]) < abs(self.strides[-1])
        )

    def is_aligned(self) -> bool:
        """Whether a kernel can address the elements one by one."""
        return not self.address % self.dtype.alignment + self._remainders(self.dtype.itemsize, self.ndim)

    def has_aligned_rows(self, nbytes: int) -> bool:
        """Whether the last axis is contiguous, and every row starts at a multiple of `nbytes`."""
        contiguous = self.strides[-1] == self.dtype.itemsize or self.shape[-1] == 1
        return contiguous and not self.address % nbytes + self.misalignment(nbytes)

    def misalignment(self, nbytes: int) -> int:
        """0 if the rows are multiples of `nbytes` apart, and else more.

        The cost models read this. It leaves out the address, so that a copy of an array gives the same bits.
        """
        return self._remainders(nbytes, self.ndim - 1)

    def _remainders(self, nbytes: int, axes: int) -> int:
        return sum(if_less(1, self.shape[axis], self.strides[axis] % nbytes, 0) for axis in range(axes))


def merge_axes(shape: Shape, *all_steps: Shape) -> list[tuple[Any, ...]]:
    """The shape and each tensor's steps with as few axes as can be, at least one, as int64 for a kernel."""
    axes: list[tuple[int, ...]] = []
    for length, *steps in zip(shape, *all_steps, strict=True):
        if axes and all(outer == inner * length for outer, inner in zip(axes[-1][1:], steps, strict=True)):
            axes[-1] = (axes[-1][0] * length, *steps)
        elif length != 1:
            axes.append((length, *steps))
    return [
        tuple(map(as_int64, column)) for column in zip(*axes or [(1, *[0] * len(all_steps))], strict=True)
    ]
