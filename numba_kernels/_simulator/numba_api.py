"""What a kernel sees in place of the `numba.cuda` module."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda as real_cuda

from .. import _dtypes
from .._compiler import as_element
from ..ptx.threads import count_votes, current_thread, exchange
from .threads import FULL_MASK


class SharedArray:
    """A `cuda.shared.array`, or a view of one: the byte address of each element."""

    def __init__(self, addresses: np.ndarray, dtype: np.dtype, alignment: int) -> None:
        self.addresses, self.dtype, self.alignment = addresses, dtype, alignment
        self.shape, self.size, self.ndim = addresses.shape, addresses.size, addresses.ndim

    def __len__(self) -> int:
        return len(self.addresses)

    def element(self, index: Any, operation: str) -> np.ndarray:
        address = int(self.addresses[index])
        return current_thread().block.shared.access(address, self.dtype.itemsize, operation).view(self.dtype)

    def __getitem__(self, index: Any) -> Any:
        part = self.addresses[index]
        return SharedArray(part, self.dtype, self.alignment) if part.ndim else self.element(index, "ld")[0]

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


@lru_cache(16)
def _addresses(start: int, shape: Any, itemsize: int) -> np.ndarray:
    """Every thread asks for the same."""
    return start + np.arange(np.prod(shape)).reshape(shape) * itemsize


@_giving(_sample_array)
def _shared_array(shape: Any, dtype: Any, alignment: int | None = None) -> SharedArray:
    shared, dtype = current_thread().block.shared, _dtypes.parse(dtype)
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    alignment = alignment or dtype.itemsize
    if count == 0:
        start, shape = 0, shared.dynamic_bytes // dtype.itemsize
    else:
        start = shared.allocate(count * dtype.itemsize, max(alignment, 16))
    return SharedArray(_addresses(start, shape, dtype.itemsize), dtype, alignment)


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


def _voting_barrier(combine: Callable[[list[bool]], Any]) -> Callable[[Any], Any]:
    @_giving(lambda vote: np.int32(1))
    def barrier(vote: Any) -> Any:
        block = (thread := current_thread()).block
        votes = block.votes = block.votes if len(block.votes) < len(block.threads) else []
        votes.append(bool(vote))
        thread.barrier()
        return np.int32(combine(votes))

    return barrier


def _count_bits(bits: Any) -> Any:
    dtype = np.asarray(bits).dtype
    return dtype.type((int(bits) % (1 << 8 * dtype.itemsize)).bit_count())


def _multiply_add(*factors: Any) -> Any:
    dtype = np.result_type(np.float32, *map(np.asarray, factors))
    a, b, c = map(dtype.type, factors)
    return dtype.type(np.longdouble(a) * b + c)


def _first(ndim: int, values: Any) -> Any:
    values = tuple(map(np.int64, values))[:ndim]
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

    x = property(lambda self: self._read(current_thread()).x)
    y = property(lambda self: self._read(current_thread()).y)
    z = property(lambda self: self._read(current_thread()).z)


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
    syncthreads_or=_voting_barrier(any),
    syncthreads_and=_voting_barrier(all),
    syncthreads_count=_voting_barrier(sum),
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
