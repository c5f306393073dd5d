"""One call of an operation: where it runs, on which stream, its memory and its launches."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from .._compiler import BlockShape, build, ceil_div, flatten, frozen_kernel
from . import driver, simulation, tracing
from .buffers import Buffer, keep_until_done
from .copies import Copying
from .libraries import NUMPY, Library, stream_handle, view
from .settings import backend_for, chosen, current_architecture
from .symbols import ALIGNMENT
from .tensor import Shape, Tensor
from .tensor_maps import TensorMap, encode

_EACH = 128  # threads in a block of an element-wise kernel


class KernelLaunch(NamedTuple):
    code: tracing.Code
    function: Any  # the driver's
    blocks: int
    threads: int
    shared_bytes: int
    overlaps: bool
    values: list[Any]  # numbers, tensors and tensor maps
    c_types: tuple[Any, ...]

    def trace(self) -> None:
        sizes = (self.blocks, 1, 1), (self.threads, 1, 1), self.shared_bytes
        tracing.record(self.code.function.__name__, "cuda", *sizes, self.code)


class Call(Copying):
    """A context around one call. The first of `operands` decides the result's library and the stream.

    `device` is where the backend computes: a GPU's ordinal for "cuda", and None for "cpu" and "sim".
    """

    def __init__(self, stream: Any, *operands: Tensor | None) -> None:
        self.operands = [tensor for tensor in operands if tensor is not None]
        on_gpu = [tensor for tensor in self.operands if tensor.device is not None]
        self.result_on_device = bool(on_gpu)
        self.library: Library = next((t.library for t in on_gpu or self.operands if t.library), NUMPY)
        self._choose_gpu(on_gpu)
        self._choose_stream(stream, on_gpu)
        self._scratch: list[Any] = []  # a library's arrays, or addresses from our pool

    def _choose_gpu(self, on_gpu: list[Tensor]) -> None:
        for other in on_gpu:
            if other.device != (first := on_gpu[0]).device:
                found = f"{first.name} is on GPU {first.device} and {other.name} on GPU {other.device}"
                raise ValueError(f"{found}; expected all the arrays on one")
        self.gpu: Any = driver.device(on_gpu[0].device or 0) if on_gpu else None
        self.backend = backend_for(self.gpu)
        if self.backend != "cuda":
            self.device, self.arch = None, current_architecture()
            self.multiprocessors = self.arch.multiprocessors
            return
        self.gpu = gpu = self.gpu or driver.default_device()
        self.device, self.multiprocessors = gpu.ordinal, gpu.multiprocessors
        self.arch = current_architecture(gpu.architecture)
        if not self.arch.runs_on(gpu.number, gpu.shared_bytes):
            raise ValueError(f"arch is {self.arch.name}, whose kernels {gpu.name} cannot run")

    def _choose_stream(self, stream: Any, on_gpu: list[Tensor]) -> None:
        theirs = [tensor for tensor in on_gpu if tensor.stream is not None]
        if stream is not None:
            # The caller has taken charge of the libraries' current streams, but not of the read-only copies
            # that we had made on them.
            theirs = [tensor for tensor in theirs if not tensor.library.has_current_stream or tensor.readonly]
        self.stream_owner = getattr(theirs[0].owner, "stream", None) if theirs and stream is None else stream
        streams = [tensor.stream or 0 for tensor in theirs]
        self.stream = stream_handle(stream) if stream is not None else streams[0] if streams else 0
        self._other_streams = set(streams) - {self.stream}
        # Memory whose owner does not know of our stream must not be reused before the work is done.
        ordered = {self.stream, *streams}
        self._kept = [
            t for t in on_gpu if not (t.library and t.library.has_current_stream and t.stream in ordered)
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
                self._release_scratch(0)
                for other in self._other_streams:
                    driver.order(self.stream, other)
                if self._kept:
                    memory = [(t.library or NUMPY).memory_of(t.owner) for t in self._kept]
                    keep_until_done(self.gpu, memory, [t.owner for t in self._kept], self.stream)
            finally:
                self.gpu.__exit__()

    def keep(self, tensor: Tensor) -> None:
        """Hold a `lasting` tensor that is not an operand until the call's work has run."""
        if tensor.device is not None:
            self._kept.append(tensor)

    def wait(self) -> None:
        """Block until the work so far has run."""
        if self.gpu:
            driver.synchronize(self.stream)

    def then(self, step: Callable[..., None], *args: Any) -> None:
        """`step(*args)`, which may touch the tensors' values. A rehearsal keeps it for when there are any."""
        step(*args)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Scratch memory taken inside the `with` block is free for reuse after it."""
        outer = len(self._scratch)
        yield
        self._release_scratch(outer)

    def _release_scratch(self, kept: int) -> None:
        while len(self._scratch) > kept:
            if isinstance(piece := self._scratch.pop(), int):
                self.gpu.free(piece, self.stream)

    def take_scratch(self, nbytes: int) -> tuple[Any, Any]:
        """An address where the backend computes and, on the host, the memory's owner."""
        if self.device is None:
            memory = np.empty(nbytes + ALIGNMENT - 1, np.uint8)
            if self.backend == "sim":
                memory.fill(0xFF)  # NaN, so that an element that no thread wrote shows
            return ceil_div(memory.ctypes.data, ALIGNMENT) * ALIGNMENT, memory
        # Whatever memory is free is likely to lie in the allocator of the arrays' library.
        library: Any = self.library
        if self.result_on_device and library.lends_scratch(self.stream):
            shape = (ceil_div(nbytes or 1, 16) * 16,)  # see `Device.take`
            array = library.empty(shape, np.dtype(np.uint8), self.device, self.stream, None)
            self._scratch.append(array)
            return library.address_of(array), None
        self._scratch.append(address := self.gpu.allocate(nbytes, self.stream))
        return address, None

    def empty(self, shape: Shape, dtype: np.dtype, lasting: bool = False) -> Tensor:
        """Contiguous memory where the backend computes. It ends with the call, unless it is `lasting`."""
        if lasting and self.device is not None:
            return self._in_buffer(shape, dtype)
        address, owner = self.take_scratch(math.prod(shape) * dtype.itemsize)
        return Tensor(address, shape, None, dtype, self.device, owner)

    def _in_buffer(self, shape: Shape, dtype: np.dtype) -> Tensor:
        buffer = Buffer(self.gpu, math.prod(shape) * dtype.itemsize, self.stream)
        self.keep(tensor := Tensor(buffer.address, shape, None, dtype, self.gpu.ordinal, buffer))
        return tensor

    def lasting(self, tensor: Tensor, device: int | None) -> Tensor:
        """A contiguous tensor on the host (None) or this call's GPU, in memory that only containers hold."""
        if tensor.device == device and isinstance(tensor.owner, Buffer):
            kept = tensor.restrided(tensor.shape, None)
        elif device is None:
            return Tensor.of(self.to_host(tensor).copy())
        elif tensor.device is None or self.device is None:
            kept = self.upload(self.to_host(tensor), self._in_buffer(tensor.shape, tensor.dtype))
        else:
            kept = self.copy(self._in_buffer(tensor.shape, tensor.dtype), tensor)
        kept.library, kept.stream = NUMPY, self.stream  # so that a call on another stream waits for this one
        return kept

    def constant(self, tensor: Tensor, device: int | None) -> Tensor:
        """A `lasting` tensor that never changes. This waits, so that no later call has to."""
        kept = self.lasting(tensor, device)
        self.wait()
        if device is not None:
            kept.stream, kept.owner.is_lent = None, True
        return kept

    def new_result(self, shape: Shape, dtype: np.dtype) -> tuple[Any, Tensor]:
        """An array for `hand_over`, and its view."""
        self.library.check_result_type(dtype)
        if self.result_on_device:
            array = self.library.empty(shape, dtype, self.gpu.ordinal, self.stream, self.stream_owner)
            return array, view("out", array)
        array = self.empty(shape, dtype).numpy() if self.backend == "sim" else np.empty(shape, dtype)
        return array, Tensor.of(array)

    def hand_over(self, array: Any) -> Any:
        """A new result that has been written, as an array of the call's library."""
        if self.result_on_device:
            return self.library.from_device(array, self.stream)
        return self.library.from_host(array)

    def hand_back(self, array: Any, target: Tensor) -> Any:
        """The caller's `out`, which has been written."""
        return target.library.mark_written(array)

    def each(self, kernel: Any, count: int, *args: Any, overlaps: bool = False) -> None:
        """Launch at least `count` threads."""
        self.launch(kernel, args, ceil_div(count, _EACH), _EACH, overlaps=overlaps)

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
        """`args` are tensors on `device`, NumPy scalars, static values, and tuples and structs of those."""
        if blocks >= 2**31:
            raise ValueError(f"the problem needs {blocks:,} thread blocks; one launch can have {2**31 - 1:,}")
        if not blocks:
            return
        if (swapped := chosen().kernels) and str(kernel.py_func.__module__).startswith("numba_kernels."):
            kernel = swapped.get(kernel.py_func.__name__, kernel)
        shape = BlockShape(threads, blocks_per_sm, cluster, overlaps)
        self._launch(kernel, args, blocks, shape, int(shared_bytes))  # a program holds it as a constant

    def _launch(self, kernel: Any, args: Any, blocks: int, shape: BlockShape, shared_bytes: int) -> None:
        values: list[Any] = []
        c_types: list[Any] = []
        key = (frozen_kernel(kernel), flatten(args, values, c_types), shape, self.arch.number)
        hash(key)  # on the simulator too, a static value that holds a length must show
        target = self.arch.number if self.backend == "sim" else self.gpu.number
        compile = partial(build, *key[:3], min(self.arch.number, target), target)
        if self.backend == "sim":
            sizes = (blocks, 1, 1), (shape.threads, 1, 1), shared_bytes
            self.then(simulation.run, kernel, args, *sizes, self.arch, False, compile, shape.cluster)
            return
        if (function := self.gpu.functions.get(key)) is None:
            function = self.gpu.functions[key] = self.gpu.load(compile())
        code, overlaps = tracing.Code(kernel.py_func, compile), shape.overlaps and self.arch.has_wgmma
        self._send(
            KernelLaunch(
                code, function, blocks, shape.threads, shared_bytes, overlaps, values, tuple(c_types)
            )
        )

    def _send(self, launch: KernelLaunch) -> None:
        values = tuple(
            v.address if isinstance(v, Tensor) else encode(v.description()) if isinstance(v, TensorMap) else v
            for v in launch.values
        )
        sizes = launch.blocks, launch.threads, launch.shared_bytes
        driver.launch(launch.function, *sizes, launch.overlaps, self.stream, (values, launch.c_types))
        launch.trace()
