"""Moving tensors to where, and into the form in which, a kernel needs them."""

import math
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div
from . import driver
from .kernels.copy import (
    LINES,
    ROW_THREADS,
    RUN,
    TILE,
    Squares,
    copy_rows,
    copy_squares,
    fill_zeros,
    strided_copy,
    tiled_copy,
)
from .symbols import Unpreparable, as_int32, as_int64, is_symbolic, minimum
from .tensor import Tensor, merge_axes, packed_strides

_LARGE, _WORD = 2**16, np.dtype(np.uint32)  # a smaller matrix is not worth another kernel's compiling


class Copying:
    """These methods of `Call` need only its memory and its launches."""

    arch: Any
    backend: str
    device: int | None
    stream: int
    empty: Any
    each: Any
    launch: Any
    then: Any

    def zeros(self, count: int, dtype: np.dtype) -> Tensor:
        return self.clear(self.empty((count,), dtype))

    def clear(self, tensor: Tensor) -> Tensor:
        """Fill a contiguous tensor with zeros."""
        if self.backend == "cpu":
            tensor.numpy()[...] = 0
        else:
            self.each(fill_zeros, tensor.size, tensor, as_int64(tensor.size))
        return tensor

    def upload(self, array: np.ndarray, target: Tensor) -> Tensor:
        """Fill a contiguous device tensor."""
        array = np.ascontiguousarray(array)
        driver.upload(target.address, array.ctypes.data, array.nbytes, self.stream)
        return target

    def _upload_operand(self, source: Tensor, target: Tensor) -> None:
        if driver.is_capturing(self.stream):
            raise ValueError("an array is on the host; a CUDA graph can only capture device arrays")
        self.upload(source.numpy(), target)

    def to_host(self, tensor: Tensor) -> np.ndarray:
        """A view if the tensor is on the host, else a copy, which is waited for."""
        if is_symbolic(tensor.address):
            raise Unpreparable("the call reads an array's values")
        if tensor.device is None:
            return tensor.numpy()
        low, high = tensor.span()
        data = np.empty(high - low, np.uint8)
        driver.download(data.ctypes.data, low, data.nbytes, self.stream)
        start = data.ctypes.data + tensor.address - low
        return Tensor(start, tensor.shape, tensor.strides, tensor.dtype, None, data).numpy()

    def input(self, tensor: Tensor) -> Tensor:
        """The tensor where the backend computes, with elements that a kernel can address."""
        if tensor.device is None and self.device is not None:
            source = tensor.without_repeats()
            if flip := tensor.is_column_major():
                source = source.transposed()  # the kernels take either order, and the host is slow to turn it
            moved = self.empty(source.shape, source.dtype)
            self.then(Copying._upload_operand, self, source, moved)
            return (moved.transposed() if flip else moved).broadcast_to(tensor.shape)
        if tensor.device is not None and self.device is None:
            tensor = Tensor.of(self.to_host(tensor))
        if tensor.is_aligned():
            return tensor
        return self.copy(self.empty(tensor.shape, tensor.dtype), tensor)

    def packed(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        """An `input` as a contiguous array of `dtype`; a copy only if it is not one."""
        if tensor.dtype == dtype and tensor.strides == packed_strides(tensor.shape, dtype.itemsize):
            return tensor
        return self.copy(self.empty(tensor.shape, dtype), tensor)

    def with_aligned_rows(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        """An `input` in `dtype`, with contiguous rows aligned to 16 bytes; a copy only if it is not so."""
        if tensor.dtype == dtype and tensor.has_aligned_rows(16):
            return tensor
        source, chunk = tensor.without_repeats(), 16 // dtype.itemsize
        source = source.broadcast_to((*source.shape[:-1], tensor.shape[-1]))
        padded = self.empty((*source.shape[:-1], ceil_div(source.shape[-1], chunk) * chunk), dtype)
        return self.copy(padded.restrided(source.shape, padded.strides), source).broadcast_to(tensor.shape)

    def in_either_order(self, tensor: Tensor, dtype: np.dtype) -> tuple[Tensor, bool]:
        """`with_aligned_rows` of the tensor (True) or of its transpose (False), whichever is nearer to it."""
        flipped = tensor.transposed()
        if tensor.has_aligned_rows(16) or not (flipped.has_aligned_rows(16) or tensor.is_column_major()):
            return self.with_aligned_rows(tensor, dtype), True
        return self.with_aligned_rows(flipped, dtype).transposed(), False

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """target[...] = source, both where the backend computes. Unaligned tensors must be of one type."""
        if self.backend == "cpu":
            target.numpy()[...] = source.numpy()
            return target
        into = target
        if not (target.is_aligned() and source.is_aligned()):
            into, source = target.as_bytes(), source.as_bytes()
        elif target.dtype == source.dtype and target.dtype in _dtypes.NARROW_FLOATS:
            bits = np.dtype(f"u{target.dtype.itemsize}")
            into, source = (t.restrided(t.shape, t.strides, 0, bits) for t in (target, source))
        has_long_rows = into.ndim > 0 and RUN // 2 <= into.shape[-1] < 2**30
        if self._copied_by_squares(into, source):
            return target
        if has_long_rows and into.steps[-1] == source.steps[-1] == 1 and source.dtype.itemsize > 1:
            self._copy_by_rows(into, source)
        elif into.ndim > 1 and minimum(*into.shape[-2:]) >= TILE // 2:
            self._copy_by_tiles(into, source)
        else:
            axes = merge_axes(into.shape, into.steps, source.steps)
            self.each(strided_copy, into.size, into, source, as_int64(into.size), *axes)
        return target

    def _copied_by_squares(self, target: Tensor, source: Tensor) -> bool:
        """This takes one large matrix, in whole and aligned chunks of 16 bytes on both sides."""
        side = 16 // source.dtype.itemsize
        if side not in (4, 8) or target.dtype != source.dtype or source.ndim < 2 or source.size < _LARGE:
            return False
        if source.is_column_major():
            target, source = target.transposed(), source.transposed()
        (*batch, rows, cols), turns = source.shape, bool(target.is_column_major())
        both = target.transposed() if turns else target, source
        if (
            math.prod(batch) != 1
            or rows % side + cols % side
            or not all(t.has_aligned_rows(16) for t in both)
        ):
            return False
        words = [
            t.restrided((t.shape[-2], t.shape[-1] * 4 // side), (t.strides[-2], 4), 0, _WORD) for t in both
        ]
        counts, steps = (rows // side, cols // side), tuple(as_int64(t.steps[0]) for t in words)
        threads = 32 * ceil_div(counts[0], 4) * ceil_div(counts[1], 8)
        self.each(copy_squares, threads, Squares(side, turns), *words, tuple(map(as_int32, counts)), steps)
        return True

    def _copy_by_rows(self, target: Tensor, source: Tensor) -> None:
        *rows, length = target.shape
        args = (
            target,
            source,
            as_int32(length),
            *merge_axes(tuple(rows), target.steps[:-1], source.steps[:-1]),
        )
        self.launch(copy_rows, args, math.prod(rows) * ceil_div(length, RUN), ROW_THREADS, blocks_per_sm=16)

    def _copy_by_tiles(self, target: Tensor, source: Tensor) -> None:
        *batch, rows, cols = target.shape
        matrix = [tuple(map(as_int64, pair)) for pair in ((rows, cols), target.steps[-2:], source.steps[-2:])]
        args = target, source, *matrix, tuple(merge_axes(tuple(batch), target.steps[:-2], source.steps[:-2]))
        blocks = math.prod(batch) * ceil_div(rows, TILE) * ceil_div(cols, TILE)
        per_sm = 8 if self.arch.number < 100 else 6  # where it needs more than 64 registers
        self.launch(tiled_copy, args, blocks, TILE * LINES, TILE * (TILE + 1) * target.dtype.itemsize, per_sm)
