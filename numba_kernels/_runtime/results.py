"""A dense result on its way back to the caller."""

from typing import Any

import numpy as np

from . import driver
from .call import Call
from .libraries import NUMPY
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
            out, target = call.new_result(shape, dtype)
        self.array, self.target, self.tensor = out, target, target
        clashes = not self.is_new and any(
            other is not target and other.overlaps(target) for other in call.operands
        )
        if target.device != call.device or clashes or not target.is_aligned():
            self.tensor = call.empty(shape, dtype)
            if keep_old:
                call.copy(self.tensor, call.input(target))

    def deliver(self) -> Any:
        call, target, tensor = self.call, self.target, self.tensor
        if tensor is not target and target.size:
            if target.device == call.device:
                call.copy(target, tensor)
            else:
                call.then(_transfer, call, target, tensor)
        if self.is_new:
            return call.hand_over(self.array)
        return None if self.array is None else call.hand_back(self.array, target)


def _transfer(call: Call, target: Tensor, source: Tensor) -> None:
    """Between the host and the GPU. `source` is contiguous."""
    if target.device is None and target.strides == source.strides:
        driver.download(target.address, source.address, source.size * source.dtype.itemsize, call.stream)
    elif target.device is None:
        target.numpy()[...] = call.to_host(source)
    else:  # computed on the host for a device array: what lies between its elements is kept
        staged = Tensor.of(call.to_host(target))
        staged.numpy()[...] = source.numpy()
        low, high = target.span()
        driver.upload(low, staged.span()[0], high - low, call.stream)


def copy_of(call: Call, tensor: Tensor, dtype: np.dtype) -> Any:
    """A tensor on the call's device, as a new array of the call's library."""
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
        if call.device is not None and tensor.device is None:
            call.result_on_device, call.library = True, NUMPY
        array = copy_of(call, call.input(tensor), tensor.dtype)
        call.wait()
        return array
