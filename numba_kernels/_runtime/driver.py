"""The CUDA driver: devices, memory, stream order and launches. Nothing is loaded until it is asked for."""

import glob
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from .._compiler import Binary, ceil_div, toolchain_versions
from . import architectures

try:
    from cuda.bindings import driver as cu
except ImportError:  # macOS has no CUDA packages
    cu = None

POOL_KEEPS = 1 / 16  # of the GPU's memory: freed scratch memory that is held for reuse
FORKED = (
    "this process was forked after its parent had started CUDA, and so cannot use the GPU. Start it with "
    "multiprocessing.get_context('spawn'), or keep to host arrays and nk.using('cpu')"
)
_NO_PACKAGES = "the CUDA packages are not installed"
_started_in: int | None = None  # the process that started CUDA


def is_forked() -> bool:
    return _started_in not in (None, os.getpid())


def _start() -> Any:
    """The driver's status."""
    global _started_in
    if is_forked():
        raise RuntimeError(FORKED)
    if cu is None:
        raise RuntimeError(_NO_PACKAGES)
    (status,) = cu.cuInit(0)
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # the parent started it through another library
        _started_in = os.getppid()
        raise RuntimeError(FORKED)
    if not status:
        _started_in = os.getpid()
    return status


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned, or its error."""
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise _memory_error("the GPU is out of memory")
    if result[0]:
        raise RuntimeError(
            f"the CUDA driver reports {result[0].name}: {cu.cuGetErrorString(result[0])[1].decode()}"
        )
    return result[1] if len(result) > 1 else None


def check_status(status: int) -> None:
    check((cu.CUresult(status),))


class Problem(NamedTuple):
    cause: str
    gpu_present: bool


@cache
def problem() -> Problem | None:
    """Why the cuda backend cannot run, if it cannot."""
    try:
        status = _start()
    except (OSError, RuntimeError):
        if is_forked():
            return Problem(FORKED, True)
        cause = _NO_PACKAGES if cu is None else "no NVIDIA driver was found"
        return Problem(cause, bool(glob.glob("/dev/nvidia[0-9]*")))
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return Problem("the NVIDIA driver sees no GPU", False)
    try:
        check((status,))
        supported = check(cu.cuDriverGetVersion()) // 1000
        installed = int(toolchain_versions()["nvJitLink"].partition(".")[0])
        gpu = default_device()
    except RuntimeError as error:
        return Problem(str(error), True)
    if gpu.problem:
        return Problem(gpu.problem, True)
    if installed > supported:
        return Problem(
            f"the driver supports CUDA {supported}, but CUDA {installed} is installed (see cu12)", True
        )
    return None


def current_ordinal() -> int:
    status, handle = cu.cuCtxGetDevice()
    return 0 if status else int(handle)


def default_device() -> "Device":
    """Where arrays from the host go: the current GPU or, if that is too old, the first that is not."""
    if not (current := device(current_ordinal())).problem:
        return current
    return next((gpu for gpu in map(device, range(check(cu.cuDeviceGetCount()))) if not gpu.problem), current)


def ordinal_of(address: int) -> int:
    """The device that owns an address."""
    check((_start(),))
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(cu.cuPointerGetAttribute(attribute, address))) if address else current_ordinal()


class Device:
    """One GPU. Its methods need its context, the one that every CUDA library shares: `with device:`."""

    def __init__(self, ordinal: int) -> None:
        check((_start(),))
        self.ordinal, self._handle = ordinal, check(cu.cuDeviceGet(ordinal))
        self.name = check(cu.cuDeviceGetName(256, self._handle)).partition(b"\0")[0].decode()
        self.number = 10 * self._read("COMPUTE_CAPABILITY_MAJOR") + self._read("COMPUTE_CAPABILITY_MINOR")
        self.shared_bytes = self._read("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.multiprocessors = self._read("MULTIPROCESSOR_COUNT")
        self.memory_bytes = int(check(cu.cuDeviceTotalMem(self._handle)))
        self.architecture = architectures.nearest(self.number, self.shared_bytes)
        self.problem = (
            f"{self.name} is sm_{self.number}; sm_75 or later is needed" if self.number < 75 else None
        )
        self.functions: dict[Any, Any] = {}
        self._context: Any = None
        self.context_handle = -1
        self.returned: list[int] = []  # lent memory that has been dropped; see `Buffer`
        self._lock = threading.RLock()

    def _read(self, attribute: str) -> int:
        name = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return int(check(cu.cuDeviceGetAttribute(name, self._handle)))

    def describe(self) -> str:
        memory = self.memory_bytes / 2**30
        return f"{self.name} (sm_{self.number}, {self.multiprocessors} multiprocessors, {memory:.0f} GiB)"

    def __enter__(self) -> "Device":
        if is_forked():
            raise RuntimeError(FORKED)
        if self._context is None:
            self._open()
        check(cu.cuCtxPushCurrent(self._context))
        return self

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def _open(self) -> None:
        with self._lock:
            if self._context is not None:
                return
            context = check(cu.cuDevicePrimaryCtxRetain(self._handle))
            check(cu.cuCtxPushCurrent(context))
            try:
                with beside_captures():
                    self._pool = self._new_pool() if self._read("MEMORY_POOLS_SUPPORTED") else None
                    flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
                    self.idle_stream = int(_making_room(lambda: cu.cuStreamCreate(flags)))
            finally:
                cu.cuCtxPopCurrent()
            self.context_handle, self._context = int(context), context

    def _new_pool(self) -> Any:
        wanted = cu.CUmemPoolProps()
        wanted.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        wanted.location.id = self.ordinal
        pool = _making_room(lambda: cu.cuMemPoolCreate(wanted))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(int(self.memory_bytes * POOL_KEEPS))))
        return pool

    def allocate(self, nbytes: int, stream: int) -> int:
        """`take`, after freeing what has been returned."""
        if self.returned and not is_capturing(stream):
            self.free_returned()
        return self.take(nbytes, stream)

    def take(self, nbytes: int, stream: int) -> int:
        """Memory in stream order: it costs no wait, and can be captured in a graph.

        A virtual GPU, or one under Windows' TCC driver, has no pools, and so gets a plain allocation.
        """
        if nbytes > self.memory_bytes:
            raise out_of_memory(nbytes)
        # compute-sanitizer takes a `cp.async` of a row's last few bytes for a read of all 16.
        rounded = ceil_div(nbytes, 16) * 16 or 16
        try:
            if self._pool is None:
                return int(_making_room(lambda: cu.cuMemAlloc(rounded)))
            return int(_making_room(lambda: cu.cuMemAllocFromPoolAsync(rounded, self._pool, stream)))
        except MemoryError:
            raise out_of_memory(nbytes) from None

    def free(self, address: int, stream: int) -> None:
        if self._pool is None:
            cu.cuStreamSynchronize(stream)
            cu.cuMemFree(address)
        else:
            cu.cuMemFreeAsync(address, stream)

    def free_returned(self) -> None:
        """Free them once all the work now on any stream has run."""
        with self._lock:
            addresses = [self.returned.pop() for _ in range(len(self.returned))]
        event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            check(cu.cuCtxRecordEvent(self._context, event))
            check(cu.cuStreamWaitEvent(self.idle_stream, event, 0))
        except RuntimeError:  # a driver before CUDA 12.5
            synchronize(None)
        finally:
            cu.cuEventDestroy(event)
        for address in addresses:
            self.free(address, self.idle_stream)

    def trim(self) -> None:
        """Wait for the GPU, and give all unused memory back to the driver."""
        self.free_returned()
        synchronize(None)
        if self._pool is not None:
            check(cu.cuMemPoolTrimTo(self._pool, 0))

    def load(self, binary: Binary) -> Any:
        module = _making_room(lambda: cu.cuModuleLoadData(binary.cubin))
        function = _making_room(lambda: cu.cuModuleGetFunction(module, binary.entry.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        static = check(
            cu.cuFuncGetAttribute(cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        )
        check(cu.cuFuncSetAttribute(function, limit, self.shared_bytes - static))
        return function


def device(ordinal: int) -> Device:
    """The same object for every thread."""
    return _devices.get(ordinal) or _devices.setdefault(ordinal, Device(ordinal))


_devices: dict[int, Device] = {}


def out_of_memory(nbytes: int) -> MemoryError:
    return _memory_error(f"the GPU is out of memory: {nbytes:,} bytes were asked for")


def _memory_error(message: str) -> MemoryError:
    """Programs that halve their batch until it fits look for PyTorch's error."""
    theirs = getattr(sys.modules.get("torch"), "OutOfMemoryError", None)
    return _also(theirs)(message) if theirs else MemoryError(message)


@cache
def _also(theirs: type) -> Any:
    def reduce(error: Any) -> Any:
        return _memory_error, error.args

    return type("OutOfMemoryError", (MemoryError, theirs), {"__reduce__": reduce})


def _making_room(attempt: Callable[[], tuple[Any, ...]]) -> Any:
    """What a driver call returns. PyTorch and CuPy keep freed memory, which they give up if asked."""
    if (result := attempt())[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()
        if "cupy" in sys.modules:
            sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
        result = attempt()
    return check(result)


@contextmanager
def beside_captures() -> Iterator[None]:
    """Allow calls that would otherwise spoil any CUDA graph that is being captured, on whatever stream."""
    mode = check(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


def is_capturing(stream: int) -> bool:
    return bool(stream) and bool(check(cu.cuStreamIsCapturing(stream)))


def mark(stream: int) -> Any:
    event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    check(cu.cuEventRecord(event, stream))
    return event


def has_happened(event: Any) -> bool:
    """If so, the event is destroyed."""
    if cu.cuEventQuery(event)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        return False
    cu.cuEventDestroy(event)
    return True


def order(first: int, then: int) -> None:
    """Make later work on stream `then` wait for the work now on stream `first`."""
    event = mark(first)
    check(cu.cuStreamWaitEvent(then, event, 0))
    cu.cuEventDestroy(event)


def synchronize(stream: int | None) -> None:
    """Wait for one stream, or for all."""
    check(cu.cuCtxSynchronize() if stream is None else cu.cuStreamSynchronize(stream))


def upload(target: int, source: int, nbytes: int, stream: int) -> None:
    """The source may be changed or freed as soon as this returns."""
    if nbytes:
        check(cu.cuMemcpyHtoDAsync(target, source, nbytes, stream))
        memory_type = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        if not cu.cuPointerGetAttribute(memory_type, source)[0]:  # pinned: the driver made no staging copy
            synchronize(stream)


def download(target: int, source: int, nbytes: int, stream: int) -> None:
    if nbytes:
        check(cu.cuMemcpyDtoHAsync(target, source, nbytes, stream))
    synchronize(stream)


def launch(
    function: Any, blocks: int, threads: int, shared_bytes: int, overlaps: bool, stream: int, parameters: Any
) -> None:
    """`parameters` is (values, C types)."""
    made = cu.CUlaunchConfig()
    made.gridDimX, made.gridDimY, made.gridDimZ = blocks, 1, 1
    made.blockDimX, made.blockDimY, made.blockDimZ = threads, 1, 1
    made.sharedMemBytes, made.hStream = shared_bytes, stream
    if overlaps:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        made.attrs, made.numAttrs = [attribute], 1
    check(cu.cuLaunchKernelEx(made, function, parameters, 0))


@cache
def address_of(name: str) -> int:
    """Where a function of the driver is, for compiled host code to call."""
    flags = cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    return int(check(cu.cuGetProcAddress(name.encode(), 12000, flags)))
