"""A dense result on its way back to the caller."""

from typing import Any

import numpy as np

from . import driver
from .call import Call
from .libraries import NUMPY, view
from .tensor import Shape, Tensor


def check_out(out: Tensor, shape: Shape) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}; expected {shape}")
    if out.readonly:
        raise ValueError("out is read-only or immutable; expected an array that can be written in place")
    if out.overlaps_itself():
        raise ValueError(
            f"out has strides {out.strides}, so its elements share memory; expected distinct ones"
        )


class Result:
    """`tensor` is where the kernels write; `deliver` then gives the caller's array.

    `out` is the caller's array, if there is one, and `target` its view. With `keep_old`, `tensor` starts with
    its values.
    """

    def __init__(
        self,
        call: Call,
        shape: Shape,
        dtype: np.dtype,
        out: Any = None,
        target: Tensor | None = None,
        keep_old: bool = False,
    ) -> None:
        self.call, self.is_new = call, target is None
        if target is None:
            call.library.check_result_type(dtype)
        if target is None and call.result_on_device:
            out = call.library.empty(shape, dtype, call.gpu.ordinal, call.stream, call.stream_owner)
            target = view("out", out)
        elif target is None:
            out = np.empty(shape, dtype) if call.backend != "sim" else call.empty(shape, dtype).numpy()
            target = Tensor.of(out)
        self.array, self.target, self.tensor = out, target, target
        clashes = not self.is_new and any(
            other is not target and other.overlaps(target) for other in call.operands
        )
        if target.device != call.here or clashes or not target.is_aligned():
            self.tensor = call.empty(shape, dtype)
            if keep_old:
                call.copy(self.tensor, call.input(target))

    def deliver(self) -> Any:
        call, target, tensor = self.call, self.target, self.tensor
        if tensor is not target and target.size:
            if target.device == call.here:
                call.copy(target, tensor)
            elif self.is_new and target.device is None:
                driver.download(target.address, tensor.address, self.array.nbytes, call.stream)
            elif target.device is None:
                target.numpy()[...] = call.to_host(tensor)
            else:  # computed on the host for a device array: what lies between its elements is kept
                staged = Tensor.of(call.to_host(target))
                staged.numpy()[...] = tensor.numpy()
                low, high = target.span()
                driver.upload(low, staged.span()[0], high - low, call.stream)
        if not self.is_new:
            if self.array is not None:
                target.library.mark_written(self.array)
            return self.array
        if target.device is None:
            return call.library.from_host(self.array)
        return call.library.from_device(self.array, call.stream)


def copy_of(call: Call, tensor: Tensor, dtype: np.dtype) -> Any:
    """A tensor that is here, as a new array of the call's library."""
    result = Result(call, tensor.shape, dtype)
    call.copy(result.tensor, tensor)
    return result.deliver()


def fetch_to_host(tensor: Tensor) -> np.ndarray:
    """Outside any call: a view if the tensor is on the host, else a copy."""
    with Call(None, tensor) as call:
        return call.to_host(tensor)


def to_device(tensor: Tensor) -> Any:
    """A copy where the backend computes. From the host to a GPU, it becomes a Numba array."""
    with Call(None, tensor) as call:
        if call.here is not None and tensor.device is None:
            call.result_on_device, call.library = True, NUMPY
        array = copy_of(call, call.input(tensor), tensor.dtype)
        call.wait()
        return array
