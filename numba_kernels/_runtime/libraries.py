"""The array libraries: how to look at an array of each, and how to make a result for it.

None is imported here: an array can only come from a library that is loaded already.
"""

import math
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda

from .. import _dtypes
from . import dlpack, driver
from .buffers import Buffer
from .symbols import is_symbolic
from .tensor import Shape, Tensor


class Lent:
    """Memory that is ours for one call, whose `stream=` orders the work on it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tensor.shape

    def transposed(self) -> "Lent":
        return Lent(self.tensor.transposed())


class Library:
    """NumPy on the host and Numba on the device, which also serve arrays of unknown origin."""

    has_current_stream = False  # if not, each array names a stream of its own
    knows_graphs = False  # whether its allocator sets aside the memory that a CUDA graph uses

    def view(self, array: Any) -> Tensor:
        if type(array) is Lent:
            lent = array.tensor
            return Tensor(
                lent.address, lent.shape, lent.strides, lent.dtype, lent.device, lent.owner, lent.readonly
            )
        if cuda.devicearray.is_cuda_ndarray(array):
            return _from_interface(array, array.dtype, stream_handle(array.stream))
        if not isinstance(array, np.ndarray | np.generic):
            if hasattr(array, "__dlpack__"):
                return dlpack.read(array)
            if interface := getattr(array, "__cuda_array_interface__", None):
                return _from_interface(array, np.dtype(interface["typestr"]), interface.get("stream"))
        if isinstance(array, np.ma.MaskedArray) or hasattr(array, "nnz"):
            raise TypeError(f"it is a {type(array).__name__}; expected a plain dense array")
        host = np.asarray(array)
        tensor = Tensor.of(host.astype(_dtypes.parse(host.dtype), copy=False))
        tensor.readonly |= tensor.owner is not host or not isinstance(array, np.ndarray)
        return tensor

    def empty(self, shape: Shape, dtype: np.dtype, device: int, stream: int, stream_owner: Any) -> Any:
        """A new device array. The device's context is current."""
        buffer = Buffer(driver.device(device), math.prod(shape) * dtype.itemsize, stream)
        buffer.stream_owner = stream_owner
        return self.lend(buffer, shape, dtype, stream)

    def lend(self, buffer: Buffer, shape: Shape, dtype: np.dtype, stream: int) -> Any:
        """A Numba array over our memory. Numba's own would wait whenever it frees."""
        buffer.is_lent = True
        interface = {"shape": shape, "typestr": dtype, "data": (buffer.address, False), "version": 3}
        return cuda.from_cuda_array_interface(interface | {"stream": stream or None}, buffer, sync=False)

    def lends_scratch(self, stream: int) -> bool:
        """Whether an array from `empty` may be dropped as soon as the work on it has been queued."""
        return self.knows_graphs or (self.has_current_stream and not driver.is_capturing(stream))

    def memory_of(self, array: Any) -> Any:
        """What keeps the array's memory from being freed, if possible without keeping the array."""
        return getattr(array, "gpu_data", array)

    def check_result_type(self, dtype: np.dtype) -> None:
        """Refuse a type that the library would silently change."""

    def mark_written(self, array: Any) -> Any:
        """Tell the library that its array was changed in place. Gives the array."""
        return array

    def check_transforms(self, array: Any) -> None:
        """Refuse an array whose derivative a call would lose, or whose library is recording operations."""

    def is_traced(self, array: Any) -> bool:
        """Whether it stands in for an array within a transform, and has only a shape and a type."""
        return False

    def from_device(self, array: Any, stream: int) -> Any:
        """The result, given the array from `empty`, now written."""
        return array

    def from_host(self, array: np.ndarray) -> Any:
        return array


def _raise_if_out_of_memory(error: Exception, shape: Shape, dtype: np.dtype) -> None:
    if isinstance(error, MemoryError) or "out of memory" in str(error).lower().replace("_", " "):
        raise driver.out_of_memory(math.prod(shape) * dtype.itemsize) from None


def _from_interface(array: Any, dtype: np.dtype, stream: int | None) -> Tensor:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None or not dtype.isnative:
        raise TypeError("it is masked or byte-swapped; expected a plain dense array")
    address, readonly = interface["data"]
    shape, device = tuple(interface["shape"]), driver.ordinal_of(address)
    tensor = Tensor(
        address or 0, shape, interface.get("strides"), _dtypes.parse(dtype), device, array, readonly
    )
    tensor.stream = None if stream is None else stream_handle(stream)
    return tensor


class _Torch(Library):
    has_current_stream = knows_graphs = True

    @cached_property
    def current_stream(self) -> Callable[[int], int]:
        """From a device's ordinal to a handle. The public way takes as long as a launch."""
        torch = sys.modules["torch"]
        return getattr(
            torch._C, "_cuda_getCurrentRawStream", lambda n: torch.cuda.current_stream(n).cuda_stream
        )

    @cached_property
    def current_device(self) -> Any:
        return sys.modules["torch"]._C._cuda_getDevice

    def making_current(self, device: int) -> Any:
        return sys.modules["torch"].cuda.device(device)

    @cached_property
    def may_be_transformed(self) -> Callable[[], Any]:
        """Whether forward-mode differentiation, `torch.func`, a tracer or a dispatch mode is at work."""
        forward, core = sys.modules["torch"].autograd.forward_ad, sys.modules["torch"]._C
        functorch, tracing = core._are_functorch_transforms_active, core._is_tracing
        modes = core._len_torch_dispatch_stack
        return lambda: forward._current_level >= 0 or functorch() or tracing() or modes()

    def own_type(self, dtype: np.dtype) -> Any:
        return getattr(sys.modules["torch"], _dtypes.NAMES[dtype])

    @cached_property
    def empty_now(self) -> Any:
        """What torch.compile allocates with: from a shape, steps and a type, on the current stream."""
        return sys.modules["torch"]._C._dynamo.guards._empty_strided_cuda

    @cached_property
    def address_of(self) -> Any:
        return sys.modules["torch"].Tensor.data_ptr

    def memory_of(self, array: Any) -> Any:
        return array.untyped_storage()

    def check_transforms(self, array: Any) -> None:
        torch = sys.modules["torch"]
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "it requires a gradient, which this call would lose; "
                "use numba_kernels.torch, which has autograd, or pass tensor.detach()"
            )
        if not self.may_be_transformed():
            return
        if self.is_traced(array):
            raise ValueError(
                "it is inside a transform of torch.func; use numba_kernels.torch, which has rules for it"
            )
        if (
            torch._C._is_fwd_grad_enabled()
            and torch.autograd.forward_ad.unpack_dual(array).tangent is not None
        ):
            raise ValueError("it has a forward-mode tangent, which this call would lose")
        if torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
            raise ValueError(
                "it is being traced, and the trace would take this call's result for a constant; "
                "use numba_kernels.torch, whose operators can be traced"
            )

    def is_traced(self, array: Any) -> bool:
        return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(array))

    def mark_written(self, array: Any) -> Any:
        """Or autograd would use the new values where it had saved the old ones."""
        sys.modules["torch"].autograd.graph.increment_version(array)
        return array

    def view(self, array: Any) -> Tensor:
        torch = sys.modules["torch"]
        if array.layout != torch.strided or array.is_nested or not (array.is_cuda or array.is_cpu):
            found = f"it is a {'nested' if array.is_nested else array.layout} tensor on {array.device}"
            raise TypeError(f"{found}; expected a dense one, CPU or CUDA")
        resolved = array.resolve_conj().resolve_neg()
        dtype, device = _dtypes.parse(array.dtype), array.device.index if array.is_cuda else None
        strides = tuple([step * dtype.itemsize for step in resolved.stride()])
        tensor = Tensor(resolved.data_ptr(), tuple(array.shape), strides, dtype, device, resolved)
        tensor.readonly = resolved is not array
        tensor.stream = None if device is None else self.current_stream(device)
        return tensor

    def empty(self, shape: Shape, dtype: np.dtype, device: int, stream: int, stream_owner: Any) -> Any:
        torch = sys.modules["torch"]
        place: Any = nullcontext()
        if stream != self.current_stream(device):  # its allocator reuses memory by stream
            other = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
            place = torch.cuda.stream(other)
        try:
            with place:
                return torch.empty(shape, dtype=self.own_type(dtype), device=device)
        except RuntimeError as error:
            _raise_if_out_of_memory(error, shape, dtype)
            raise

    def from_host(self, array: np.ndarray) -> Any:
        torch = sys.modules["torch"]
        if array.dtype == _dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


class _CuPy(Library):
    has_current_stream = True

    def view(self, array: Any) -> Tensor:
        tensor = Tensor(
            array.data.ptr, array.shape, array.strides, _dtypes.parse(array.dtype), array.device.id, array
        )
        tensor.stream = self.current_stream(array.device.id)
        return tensor

    def current_stream(self, device: int) -> int:
        handle: int = sys.modules["cupy"].cuda.get_current_stream(device).ptr
        return 0 if handle == 1 else handle

    @cached_property
    def current_device(self) -> Any:
        return sys.modules["cupy"].cuda.runtime.getDevice

    def making_current(self, device: int) -> Any:
        return sys.modules["cupy"].cuda.Device(device)

    def own_type(self, dtype: np.dtype) -> Any:
        return dtype

    def empty_now(self, shape: Shape, steps: Shape, dtype: Any) -> Any:
        return sys.modules["cupy"].ndarray(shape, dtype)

    address_of = attrgetter("data.ptr")

    def memory_of(self, array: Any) -> Any:
        return array.data

    def empty(self, shape: Shape, dtype: np.dtype, device: int, stream: int, stream_owner: Any) -> Any:
        cupy = sys.modules["cupy"]
        place: Any = nullcontext()
        if stream != cupy.cuda.get_current_stream(device).ptr:
            if hasattr(cupy.cuda.Stream, "from_external"):
                place = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
            else:
                place = cupy.cuda.ExternalStream(stream)
        try:
            with cupy.cuda.Device(device), place:
                return cupy.empty(shape, dtype)
        except MemoryError as error:
            _raise_if_out_of_memory(error, shape, dtype)
            raise


class _Jax(Library):
    """There is one for each array, since JAX may have several devices on the host too."""

    def is_traced(self, array: Any) -> bool:
        return isinstance(array, sys.modules["jax"].core.Tracer)

    def view(self, array: Any) -> Tensor:
        if self.is_traced(array):
            raise TypeError(
                "it is traced by jax.jit, grad or vmap, and so has no values yet; "
                "use numba_kernels.jax, or call this outside them"
            )
        tensor = dlpack.read(array)
        tensor.readonly, self._device = True, next(iter(array.devices()))
        return tensor

    def check_result_type(self, dtype: np.dtype) -> None:
        if (narrower := sys.modules["jax"].dtypes.canonicalize_dtype(dtype)) != dtype:
            raise TypeError(
                f"the result is {dtype}, which JAX would round to {narrower}; "
                f'expected {narrower} operands and out_dtype, or jax.config.update("jax_enable_x64", True)'
            )

    def from_device(self, array: Any, stream: int) -> Any:
        if not array.size:
            return sys.modules["jax"].numpy.empty(array.shape, array.dtype, device=self._device)
        return sys.modules["jax"].dlpack.from_dlpack(dlpack.Export(NUMPY.view(array), stream))

    def from_host(self, array: np.ndarray) -> Any:
        self.check_result_type(array.dtype)
        return sys.modules["jax"].device_put(array, self._device)


NUMPY, TORCH, CUPY = Library(), _Torch(), _CuPy()


def library_of(array: Any) -> Library:
    def is_a(module: str, name: str) -> bool:
        return isinstance(array, getattr(sys.modules.get(module), name, ()))

    if is_a("torch", "Tensor"):
        return TORCH
    return CUPY if is_a("cupy", "ndarray") else _Jax() if is_a("jax", "Array") else NUMPY


def view(name: str, array: Any, detached: bool = False) -> Tensor:
    """The caller's argument `name` as a tensor. `detached` is for uses that can lose no gradient."""
    if isinstance(array, Tensor) and is_symbolic(array.address):  # a rehearsal's stand-in
        tensor = array.restrided(array.shape, array.strides)
        tensor.library, tensor.name = array.library, name
        return tensor
    library = library_of(array)
    try:
        if not detached:
            library.check_transforms(array)
        tensor = library.view(array)
    except (TypeError, ValueError, BufferError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} ({type(array).__name__}) cannot be used: {error}") from None
    tensor.library, tensor.name = library, name
    return tensor


def outline(name: str, array: Any) -> Tensor:
    """For its shape and type alone, which a traced array has too."""
    if library_of(array).is_traced(array):
        return Tensor(0, tuple(array.shape), None, _dtypes.parse(array.dtype), None, None)
    return view(name, array, detached=True)


def device_of(name: str, array: Any) -> int | None:
    """The ordinal of the array's GPU, or None."""
    if getattr(array, "is_cuda", False) and hasattr(array, "get_device"):  # in a tenth of the time
        return int(array.get_device())
    return view(name, array, detached=True).device


def stream_handle(stream: Any) -> int:
    """The driver's handle for any library's stream; 0 for the default stream."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1] or 0
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, int | np.integer) or handle < 0:
        raise TypeError(
            f"stream is {stream!r}; expected a torch, CuPy, Numba or cuda.core stream, or its handle"
        )
    return 0 if handle == 1 else int(handle)  # 1 is another name for the default stream
