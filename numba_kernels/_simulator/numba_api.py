"""What a kernel sees in place of the `numba.cuda` module."""

import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda as real_cuda

from .. import _dtypes
from .._compiler import as_element
from ..ptx import current_thread
from ..ptx.threads import count_votes, exchange
from .threads import FULL_MASK


class SharedArray:
    """A `cuda.shared.array`, or a view of one: the byte address of each element."""

    def __init__(self, addresses: np.ndarray, dtype: np.dtype) -> None:
        self.addresses, self.dtype = addresses, dtype
        self.shape, self.size, self.ndim = addresses.shape, addresses.size, addresses.ndim

    def __len__(self) -> int:
        return len(self.addresses)

    def element(self, index: Any, operation: str) -> np.ndarray:
        address = int(self.addresses[index])
        return current_thread().block.shared.access(address, self.dtype.itemsize, operation).view(self.dtype)

    def __getitem__(self, index: Any) -> Any:
        part = self.addresses[index]
        return SharedArray(part, self.dtype) if part.ndim else self.element(index, "ld")[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        if not (part := self.addresses[index]).ndim:
            self.element(index, "st")[0] = value
            return
        for position in np.ndindex(part.shape):
            self[index][position] = value[position] if hasattr(value, "shape") and value.shape else value


def _giving(sample: Callable[..., Any]) -> Callable[[Any], Any]:
    """Says, with no effect on the threads, what type a function gives. Merged variables need to know."""

    def mark(function: Any) -> Any:
        function.sample_result = sample
        return function

    return mark


def _sample_array(shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
    return np.ones((1,) * np.size(shape), _dtypes.parse(dtype))


@_giving(_sample_array)
def _shared_array(shape: Any, dtype: Any, alignment: int | None = None) -> SharedArray:
    shared, dtype = current_thread().block.shared, _dtypes.parse(dtype)
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    if count == 0:
        return SharedArray(np.arange(shared.dynamic_bytes // dtype.itemsize) * dtype.itemsize, dtype)
    start = shared.allocate(count * dtype.itemsize)
    return SharedArray(start + np.arange(count).reshape(shape) * dtype.itemsize, dtype)


@_giving(_sample_array)
def _local_array(shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
    array = np.empty(shape, _dtypes.parse(dtype))
    array.view(np.uint8)[...] = 0xFF
    return array


def _atomic(combine: Callable[..., Any]) -> Callable[..., Any]:
    @_giving(lambda array, *_: array.dtype.type(1))
    def update(array: Any, index: Any, *values: Any) -> Any:
        thread = current_thread()
        thread.give_way()
        if isinstance(array, SharedArray):
            array, index = array.element(index, "atom"), 0
        else:
            thread.issue("atom.global")
        old = array[index]
        array[index] = combine(old, *(array.dtype.type(as_element(value, array.dtype)) for value in values))
        return old

    return update


def _shuffle(source_of: Callable[[int, int], int]) -> Callable[..., Any]:
    @_giving(lambda mask, value, other: value)
    def shuffle(mask: Any, value: Any, other: Any) -> Any:
        thread = current_thread()
        source = source_of(thread.lane, int(other))
        return thread.together("shfl.sync", exchange, (value, source), int(mask) & FULL_MASK)

    return shuffle


def _ballot(mask: Any, vote: Any) -> Any:
    return current_thread().together("vote.sync", count_votes, vote, int(mask) & FULL_MASK)


def _count_bits(bits: Any) -> Any:
    dtype = np.asarray(bits).dtype
    return dtype.type((int(bits) % (1 << 8 * dtype.itemsize)).bit_count())


def _multiply_add(*factors: Any) -> Any:
    dtype = np.result_type(np.float32, *map(np.asarray, factors))
    a, b, c = map(dtype.type, factors)
    return dtype.type(np.longdouble(a) * b + c)


def _first(ndim: int, values: Any) -> Any:
    values = tuple(map(int, values))[:ndim]
    return values[0] if ndim == 1 else values


@_giving(lambda ndim: _first(ndim, (1, 1, 1)))
def _grid(ndim: int) -> Any:
    thread = current_thread()
    axes = zip(thread.block.index, thread.block.size, thread.index, strict=True)
    return _first(ndim, (int(block) * int(size) + int(index) for block, size, index in axes))


@_giving(lambda ndim: _first(ndim, (1, 1, 1)))
def _gridsize(ndim: int) -> Any:
    block = current_thread().block
    return _first(
        ndim, (int(blocks) * int(size) for blocks, size in zip(block.grid, block.size, strict=True))
    )


class _Coordinates:
    def __init__(self, path: str) -> None:
        self._read = operator.attrgetter(path)

    def __getattr__(self, axis: str) -> Any:
        return getattr(self._read(current_thread()), axis)


class _Cuda(SimpleNamespace):
    @property
    def laneid(self) -> Any:
        return np.int32(current_thread().lane)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(real_cuda, name):
            raise AttributeError(f"numba.cuda has no attribute {name!r}")
        raise NotImplementedError(f"the simulator has no cuda.{name}")


cuda = _Cuda(
    threadIdx=_Coordinates("index"),
    blockIdx=_Coordinates("block.index"),
    blockDim=_Coordinates("block.size"),
    gridDim=_Coordinates("block.grid"),
    grid=_grid,
    gridsize=_gridsize,
    warpsize=np.int32(32),
    shared=SimpleNamespace(array=_shared_array),
    local=SimpleNamespace(array=_local_array),
    const=SimpleNamespace(array_like=lambda array: array),
    syncthreads=lambda: current_thread().barrier(),
    syncwarp=lambda mask=FULL_MASK: current_thread().warp_barrier(int(mask) & FULL_MASK),
    threadfence=lambda: None,
    threadfence_block=lambda: None,
    shfl_sync=_shuffle(lambda lane, other: other % 32),
    shfl_xor_sync=_shuffle(operator.xor),
    shfl_up_sync=_shuffle(operator.sub),
    shfl_down_sync=_shuffle(operator.add),
    ballot_sync=_ballot,
    any_sync=lambda mask, vote: _ballot(mask, vote) != 0,
    all_sync=lambda mask, vote: _ballot(mask, not vote) == 0,
    popc=_count_bits,
    ffs=lambda bits: np.uint32((int(bits) & -int(bits)).bit_length()),
    fma=_multiply_add,
    selp=lambda condition, a, b: a if condition else b,
    atomic=SimpleNamespace(
        add=_atomic(operator.add),
        sub=_atomic(operator.sub),
        and_=_atomic(operator.and_),
        or_=_atomic(operator.or_),
        xor=_atomic(operator.xor),
        min=_atomic(min),
        max=_atomic(max),
        exch=_atomic(lambda old, new: new),
        cas=_atomic(lambda old, expected, new: new if old == expected else old),
    ),
)
