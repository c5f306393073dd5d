"""Reading and writing DLPack capsules."""

import ctypes
from typing import Any

import numpy as np

from .. import _dtypes
from . import driver
from .tensor import Tensor

_HOST_DEVICES, _CUDA_DEVICES = (1, 3), (2, 13)  # plain and pinned; plain and managed
_LEGACY_STREAM = 1
_READ_ONLY, _COPIED = 1, 2
_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_KINDS |= {10: "float8_e4m3fn", 12: "float8_e5m2"}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: Any) -> tuple[_DLTensor, int]:
    """The tensor, and its flags."""
    address = _capsule_pointer(capsule, name := _capsule_name(capsule))
    if name == b"dltensor":
        return _DLTensor.from_address(address), 0
    versioned = _Versioned.from_address(address)
    return versioned.tensor, versioned.flags


def read(array: Any) -> Tensor:
    """A view of `array`. The capsule stays unconsumed, so it releases the memory when it is collected."""
    device_type, ordinal = map(int, array.__dlpack_device__())
    if device_type not in _HOST_DEVICES + _CUDA_DEVICES:
        raise TypeError(f"it is on DLPack device type {device_type}; expected the host or a CUDA GPU")
    on_gpu = device_type in _CUDA_DEVICES
    options = {"stream": _LEGACY_STREAM} if on_gpu else {}
    try:
        capsule = array.__dlpack__(**options, max_version=(1, 0))  # only this version can say "read-only"
    except TypeError:  # the protocol's way to tell that the producer is older
        capsule = array.__dlpack__(**options)
    found, flags = _contents(capsule)
    if found.lanes != 1:
        raise TypeError(f"its elements are vectors of {found.lanes}; expected single numbers")
    dtype = _dtypes.parse(_KINDS.get(found.code, f"DLPack type {found.code}").format(found.bits))
    shape = tuple(found.shape[: found.ndim])
    strides = tuple(step * dtype.itemsize for step in found.strides[: found.ndim]) if found.strides else None
    tensor = Tensor(
        (found.data or 0) + found.byte_offset, shape, strides, dtype, ordinal if on_gpu else None, capsule
    )
    tensor.stream, tensor.readonly = 0 if on_gpu else None, bool(flags & (_READ_ONLY | _COPIED))
    return tensor


class Export:
    """A device tensor, written on `stream`, for another library's `from_dlpack`."""

    def __init__(self, tensor: Tensor, stream: int) -> None:
        self.tensor, self.stream = tensor, stream

    def __dlpack_device__(self) -> tuple[int, int | None]:
        return _CUDA_DEVICES[0], self.tensor.device

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        tensor = self.tensor
        if stream != -1:
            with driver.device(tensor.device or 0):
                driver.order(self.stream, stream or 0)
        # NumPy builds the capsule and its deleter without touching the memory; we correct device and type.
        stand_in = np.dtype(complex) if tensor.dtype.itemsize == 16 else np.dtype(f"u{tensor.dtype.itemsize}")
        capsule = (
            Tensor(tensor.address, tensor.shape, tensor.strides, stand_in, None, tensor).numpy().__dlpack__()
        )
        made, _flags = _contents(capsule)
        made.data, (made.device_type, made.device_id) = tensor.address, self.__dlpack_device__()
        made.code = next(code for code, name in _KINDS.items() if name.format(made.bits) == tensor.dtype.name)
        return capsule
