"""One call of an operation: where it runs, its operands there, its scratch memory and its launches."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import BlockShape, build, flatten, frozen_kernel
from . import driver, simulation
from .copy_kernel import RUN, TILE, copy_rows_launch, fill_zeros, strided_copy, tiled_copy_launch
from .libraries import NUMPY, Library, stream_handle
from .recording import KernelLaunch, Recording
from .settings import current_architecture, current_backend
from .tensor import Shape, Tensor, merge_axes, packed_strides
from .tracing import Code

_EACH = 128  # threads in a block of an element-wise kernel
RECORDINGS = 1024  # the most that are kept
# A list, to which `Call.repeatable` adds its recording and its tensors.
witness: ContextVar[list[Any] | None] = ContextVar("numba_kernels_witness", default=None)


class Call:
    """A context around one call. The first of `operands` decides the result's library and the stream.

    "Here" is where the backend computes: the GPU for "cuda", the host for "cpu" and "sim".
    """

    def __init__(self, stream: Any, *operands: Tensor | None) -> None:
        self.backend = current_backend()
        self.operands = [tensor for tensor in operands if tensor is not None]
        on_device = [tensor for tensor in self.operands if tensor.device is not None]
        ordinals = sorted({tensor.device for tensor in on_device if tensor.device is not None})
        if len(ordinals) > 1:
            first, other = on_device[0], next(t for t in on_device if t.device != on_device[0].device)
            found = f"{first.name} is on GPU {first.device} and {other.name} on GPU {other.device}"
            raise ValueError(f"{found}; expected all the arrays on one")
        self.result_on_device = bool(on_device)
        self.library: Library = next((t.library for t in on_device or self.operands if t.library), NUMPY)

        theirs = [tensor for tensor in on_device if tensor.stream is not None]
        if stream is not None:
            # The caller has taken charge of the libraries' current streams, but not of the read-only copies
            # that we had made on them.
            theirs = [tensor for tensor in theirs if not tensor.library.has_current_stream or tensor.readonly]
        self.stream_owner = getattr(theirs[0].owner, "stream", None) if theirs and stream is None else stream
        streams = [tensor.stream or 0 for tensor in theirs]
        self.stream = stream_handle(stream) if stream is not None else streams[0] if streams else 0
        self._other_streams = set(streams) - {self.stream}

        self.gpu: Any = None
        if ordinals or self.backend == "cuda":
            self.gpu = driver.device(ordinals[0] if ordinals else driver.current_ordinal())
        self.here: int | None = self.gpu.ordinal if self.backend == "cuda" else None
        self.arch = current_architecture(self.gpu.architecture if self.backend == "cuda" else None)
        if self.backend == "cuda" and not self.arch.runs_on(self.gpu.number, self.gpu.shared_bytes):
            raise ValueError(f"arch is {self.arch.name}, whose kernels {self.gpu.name} cannot run")
        self.multiprocessors: int = (self.gpu if self.backend == "cuda" else self.arch).multiprocessors
        self._scratch: list[int] = []
        self._recording: Recording | None = None
        # Memory whose owner does not know of our stream must not be reused before the work is done.
        ordered = {self.stream, *streams}
        self._keep = [
            t.owner
            for t in on_device
            if not (t.library and t.library.has_current_stream and t.stream in ordered)
        ]

    def __enter__(self) -> "Call":
        if self.gpu:
            self.gpu.__enter__()
            if self._other_streams and driver.is_capturing(self.stream):
                self._other_streams.clear()  # a graph cannot wait for work outside it
            for other in self._other_streams:
                driver.order(other, self.stream)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self.gpu:
            try:
                for address in self._scratch:
                    self.gpu.free(address, self.stream)
                for other in self._other_streams:
                    driver.order(self.stream, other)
                if self._keep:
                    self.gpu.keep_until_done(self._keep, self.stream)
            finally:
                self.gpu.__exit__()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Scratch memory taken inside the `with` block is free for reuse after it."""
        outer = len(self._scratch)
        yield
        while len(self._scratch) > outer:
            self.release_scratch()

    def take_scratch(self, nbytes: int) -> int:
        self._scratch.append(address := self.gpu.allocate(nbytes, self.stream))
        if self._recording:
            self._recording.note_allocation(nbytes)
        return int(address)

    def release_scratch(self) -> None:
        """Give back the latest piece."""
        self.gpu.free(self._scratch.pop(), self.stream)
        if self._recording:
            self._recording.note_release()

    def empty(self, shape: Shape, dtype: np.dtype, lasting: bool = False) -> Tensor:
        """Contiguous memory here, aligned to 16 bytes, that ends with the call unless it is `lasting`."""
        return self._allocate(shape, dtype, self.here, lasting)

    def _allocate(self, shape: Shape, dtype: np.dtype, device: int | None, lasting: bool = False) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if device is None:
            memory = np.empty(nbytes + 15, np.uint8)
            if self.backend == "sim":
                memory.fill(0xFF)  # NaN, so that an element that no thread wrote shows
            return Tensor(-(-memory.ctypes.data // 16) * 16, shape, None, dtype, None, memory)
        if lasting:
            self._keep.append(buffer := driver.Buffer(self.gpu, nbytes, self.stream))
            return Tensor(buffer.address, shape, None, dtype, device, buffer)
        address = self.take_scratch(nbytes)
        return Tensor(
            address, shape, None, dtype, device, self._recording and self._recording.origin(address)
        )

    def lasting(self, tensor: Tensor, device: int | None) -> Tensor:
        """A contiguous tensor on the host (None) or this call's GPU, in memory that only containers hold."""
        if tensor.device == device and isinstance(tensor.owner, driver.Buffer):
            kept = tensor.restrided(tensor.shape, None)
        elif device is None:
            return Tensor.of(self.to_host(tensor).copy())
        elif tensor.device is None or self.here is None:
            kept = self.upload(self.to_host(tensor), self._allocate(tensor.shape, tensor.dtype, device, True))
        else:
            kept = self.copy(self.empty(tensor.shape, tensor.dtype, lasting=True), tensor)
        kept.library, kept.stream = NUMPY, self.stream  # so that a call on another stream waits for this one
        return kept

    def keep(self, tensor: Tensor) -> None:
        """Hold a `lasting` tensor that is not an operand until the call's work has run."""
        if tensor.device is not None:
            self._keep.append(tensor.owner)

    def wait(self) -> None:
        """Block until the work so far has run."""
        if self.gpu:
            driver.synchronize(self.stream)

    def zeros(self, count: int, dtype: np.dtype) -> Tensor:
        return self.clear(self.empty((count,), dtype))

    def clear(self, tensor: Tensor) -> Tensor:
        """Fill a contiguous tensor with zeros."""
        if self.backend == "cpu":
            tensor.numpy()[...] = 0
        else:
            self.each(fill_zeros, tensor.size, tensor, np.int64(tensor.size))
        return tensor

    def upload(self, array: np.ndarray, target: Tensor) -> Tensor:
        """Fill a contiguous device tensor."""
        array = np.ascontiguousarray(array)
        driver.upload(target.address, array.ctypes.data, array.nbytes, self.stream)
        return target

    def to_host(self, tensor: Tensor) -> np.ndarray:
        """A view if the tensor is on the host, else a copy, which is waited for."""
        if tensor.device is None:
            return tensor.numpy()
        low, high = tensor.span()
        data = np.empty(high - low, np.uint8)
        driver.download(data.ctypes.data, low, data.nbytes, self.stream)
        start = data.ctypes.data + tensor.address - low
        return Tensor(start, tensor.shape, tensor.strides, tensor.dtype, None, data).numpy()

    def input(self, tensor: Tensor) -> Tensor:
        """The tensor here, with elements that a kernel can address."""
        if tensor.device is None and self.here is not None:
            if driver.is_capturing(self.stream):
                raise ValueError("an array is on the host; a CUDA graph can only capture device arrays")
            array = tensor.without_repeats().numpy()
            if flip := tensor.is_column_major():
                array = array.mT  # the kernels take either order, and transposing on the host is slow
            moved = self.upload(array, self.empty(array.shape, array.dtype))
            return (moved.transposed() if flip else moved).broadcast_to(tensor.shape)
        if tensor.device is not None and self.here is None:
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
        padded = self.empty((*source.shape[:-1], -(-source.shape[-1] // chunk) * chunk), dtype)
        return self.copy(padded.restrided(source.shape, padded.strides), source).broadcast_to(tensor.shape)

    def in_either_order(self, tensor: Tensor, dtype: np.dtype) -> tuple[Tensor, bool]:
        """`with_aligned_rows` of the tensor (True) or of its transpose (False), whichever is nearer to it."""
        flipped = tensor.transposed()
        if tensor.has_aligned_rows(16) or not (flipped.has_aligned_rows(16) or tensor.is_column_major()):
            return self.with_aligned_rows(tensor, dtype), True
        return self.with_aligned_rows(flipped, dtype).transposed(), False

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """target[...] = source, both here. Unaligned tensors must be of one type."""
        if self.backend == "cpu":
            target.numpy()[...] = source.numpy()
            return target
        into = target
        if not (target.is_aligned() and source.is_aligned()):
            into, source = target.as_bytes(), source.as_bytes()
        elif target.dtype == source.dtype and target.dtype in _dtypes.NARROW_FLOATS:
            bits = np.dtype(f"u{target.dtype.itemsize}")
            into, source = (
                tensor.restrided(tensor.shape, tensor.strides, 0, bits) for tensor in (target, source)
            )
        if (
            into.ndim
            and RUN // 2 <= into.shape[-1] < 2**30
            and into.steps[-1] == source.steps[-1] == 1
            and source.dtype.itemsize > 1
        ):
            self.launch(*copy_rows_launch(into, source))
            return target
        if into.ndim > 1 and min(into.shape[-2:]) >= TILE // 2:
            self.launch(*tiled_copy_launch(into, source))
            return target
        axes = merge_axes(into.shape, into.steps, source.steps)
        self.each(strided_copy, into.size, into, source, np.int64(into.size), *axes)
        return target

    def each(self, kernel: Any, count: int, *args: Any, overlaps: bool = False) -> None:
        """Launch at least `count` threads."""
        self.launch(kernel, args, -(-count // _EACH), _EACH, overlaps=overlaps)

    def launch(
        self,
        kernel: Any,
        args: Any,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        blocks_per_sm: int = 1,
        cluster: int = 1,
        overlaps: bool = False,
    ) -> None:
        """Arguments are tensors here, NumPy scalars, static values, and tuples and structs of those."""
        if blocks >= 2**31:
            raise ValueError(f"the problem needs {blocks:,} thread blocks; one launch can have {2**31 - 1:,}")
        if blocks:
            self._launch(
                kernel, args, blocks, BlockShape(threads, blocks_per_sm, cluster, overlaps), shared_bytes
            )

    def _launch(self, kernel: Any, args: Any, blocks: int, shape: BlockShape, shared_bytes: int) -> None:
        grid, block = (blocks, 1, 1), (shape.threads, 1, 1)
        values: list[Any] = []
        c_types: list[Any] = []
        key = (frozen_kernel(kernel), flatten(args, values, c_types), shape, self.arch.number)
        target = self.arch.number if self.backend == "sim" else self.gpu.number
        compile = partial(build, *key[:3], min(self.arch.number, target), target)
        if self.backend == "sim":
            simulation.run(kernel, args, grid, block, shared_bytes, self.arch, False, compile, shape.cluster)
            return
        if (function := self.gpu.functions.get(key)) is None:
            function = self.gpu.functions[key] = self.gpu.load(compile())
        overlaps = shape.overlaps and self.arch.has_wgmma
        sizes = blocks, shape.threads, shared_bytes
        launch = KernelLaunch(
            Code(kernel.py_func, compile), function, *sizes, overlaps, values, tuple(c_types)
        )
        launch.run(self.stream)
        if self._recording:
            self._recording.note_launch(launch)

    def repeatable(self, key: Any, work: Callable[..., None], *tensors: Tensor | None) -> None:
        """`work(*tensors)`, or on the GPU a replay of what it did the last time.

        The tensors must be here, and be all that its kernels touch apart from scratch memory. Its launches
        may depend only on `key` and on the tensors' types, shapes, strides and alignment.
        """
        if self.backend != "cuda":
            work(*tensors)
            return
        layouts = [t and (t.dtype, t.shape, t.strides, t.address % 128) for t in tensors]
        key, known = (key, self.arch.number, *layouts), self.gpu.recordings
        if recording := known.get(key):
            recording.replay(self.stream, [tensor.address for tensor in tensors if tensor])
        else:
            recording = self._record(work, tensors)
            if len(known) >= RECORDINGS:
                known.clear()
            known[key] = recording
        if (seen := witness.get()) is not None:
            seen.append((recording, [tensor for tensor in tensors if tensor]))

    def _record(self, work: Callable[..., None], tensors: tuple[Tensor | None, ...]) -> Recording:
        self._recording = recording = Recording(self.gpu)
        work(
            *(
                t and Tensor(t.address, t.shape, t.strides, t.dtype, t.device, recording.origin(t.address))
                for t in tensors
            )
        )
        self._recording = None
        return recording
