"""A launcher for what Numba's lacks: large shared memory, tensor maps and clusters."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _dtypes
from .._compiler import ArrayArgument, is_static
from .._dtypes import integer
from .._runtime import Call, Result, Tensor, suits_tensor_map, using, view
from .._runtime.settings import current_backend
from ..layout import Swizzled
from ._arguments import can_stage, output_of, schedule_of, staged_output_of, tma_tensor_of
from ._schedule import Schedule
from ._staged_output import Staging


@dataclass(frozen=True)
class _Wrapped:
    """An array, and what the kernel gets in its place."""

    array: Any
    make: Callable[[Tensor], Any]


def _require_tensor_map(tensor: Tensor, layout: Swizzled) -> None:
    stored = tensor.transposed() if layout.by_columns and tensor.ndim > 1 else tensor
    if not 2 <= tensor.ndim <= 4 or tensor.dtype != layout.dtype or not suits_tensor_map(stored):
        lines = "columns" if layout.by_columns else "rows"
        raise ValueError(
            f"an array is {tensor.dtype}, with shape {tensor.shape} and strides {tensor.strides}; "
            f"expected {layout.dtype}, 2 to 4 axes, and contiguous {lines} that are aligned to 16 bytes"
        )


def tma_tensor(array: Any, layout: Swizzled, cluster: int = 1) -> Any:
    """An argument of `launch`, which the kernel sees as a `TmaTensor` that moves tiles of this layout.

    With a `cluster`, each of its blocks loads a share of every tile for all of them.
    """
    if not isinstance(layout, Swizzled):
        raise TypeError(f"layout is {layout!r}; expected a layout.Swizzled")
    if integer("cluster", cluster, 1, 8) and (layout.lines > 256 * cluster or layout.lines % (8 * cluster)):
        raise ValueError(
            f"the tile has {layout.lines} lines; expected a multiple of {8 * cluster}, up to {256 * cluster}"
        )

    def make(tensor: Tensor) -> Any:
        _require_tensor_map(tensor, layout)
        return tma_tensor_of(tensor, layout, cluster)

    return _Wrapped(array, make)


def staged(array: Any, staging: Staging) -> Any:
    """An argument of `launch`, which the kernel sees as a `StagedOutput`. See `SharedPlan.staging`."""
    if not isinstance(staging, Staging):
        raise TypeError(f"staging is {staging!r}; expected what SharedPlan.staging gives")

    def make(tensor: Tensor) -> Any:
        _require_tensor_map(tensor, staging.tiles.layout)
        if not can_stage(tensor):
            raise ValueError(
                f"an array is {tensor.dtype} of shape {tensor.shape}; expected rows of a multiple of 16 bytes"
            )
        number = _dtypes.widened(tensor.dtype).type
        return staged_output_of(output_of(tensor, number(1), number(0)), staging)

    return _Wrapped(array, make)


def schedule(shape: tuple[int, int], k: int, rows: int, cols: int, cluster: int = 1) -> Schedule:
    """An argument of `launch`: the `rows` x `cols` tiles of a result, in an order that suits the cache."""
    names = "shape[0]", "shape[1]", "k", "rows", "cols", "cluster"
    m, n, k, rows, cols, cluster = (
        integer(*pair, 1, 2**31 - 2**16) for pair in zip(names, (*shape, k, rows, cols, cluster), strict=True)
    )
    return schedule_of((1, 1, m, n), k, rows, cols, cluster)


def launch(
    kernel: Any,
    blocks: int,
    threads: int,
    *args: Any,
    shared_bytes: int = 0,
    cluster: int = 1,
    stream: Any = None,
) -> None:
    """`kernel[blocks, threads](*args)` on the GPU, or on the simulator if the backend is not "cuda".

    Parameters
    ----------
    kernel : a `@cuda.jit` function
        It is compiled as the library's are, with NumPy's arithmetic, and kept in the disk cache.
    args : arrays of any supported library, numbers, layouts, and wrapped arguments
        Those are what `tma_tensor`, `staged` and `schedule` give.
        Host arrays are uploaded, and those that can be written are copied back.
    shared_bytes : dynamic shared memory, up to all that the GPU has; see `SharedPlan`
    cluster : so many consecutive blocks run together (sm_90)
    stream : by default, the current stream of the arrays' library
    """
    if not hasattr(kernel, "py_func"):
        raise TypeError(f"kernel is {kernel!r}; expected a @cuda.jit function")
    blocks, threads = integer("blocks", blocks, 1, 2**31 - 1), integer("threads", threads, 1, 1024)
    if blocks % integer("cluster", cluster, 1, 8):
        raise ValueError(f"blocks is {blocks}; expected a multiple of the cluster, {cluster}")
    given = [arg if _is_plain(arg) or isinstance(arg, _Wrapped) else _Wrapped(arg, _as_array) for arg in args]
    arrays = {
        id(arg.array): (arg.array, view(f"argument {n}", arg.array))
        for n, arg in enumerate(given)
        if isinstance(arg, _Wrapped)
    }
    tensors = [tensor for _, tensor in arrays.values()]
    with using("cuda" if current_backend() == "cuda" else "sim"), Call(stream, *tensors) as call:
        integer("shared_bytes", shared_bytes, 0, call.arch.shared_bytes)
        if cluster > 1 and not call.arch.has_wgmma:
            raise ValueError(f"cluster is {cluster}; on {call.arch.name}, expected 1")
        here = {key: call.input(tensor) for key, (_, tensor) in arrays.items()}
        moved = [
            (tensor, here[key])
            for key, (_, tensor) in arrays.items()
            if here[key] is not tensor and not tensor.readonly
        ]
        for tensor, _ in moved:
            if tensor.overlaps_itself() or any(
                other is not tensor and _share(other, tensor) for other in tensors
            ):
                raise ValueError(
                    "an array that has to be copied shares memory with itself or another; expected it not to"
                )
        made = [
            arg.make(here[id(arg.array)]) if isinstance(arg, _Wrapped) else _as_scalar(arg) for arg in given
        ]
        call.launch(kernel, tuple(made), blocks, threads, shared_bytes, cluster=cluster)
        for tensor, copy in moved:
            result = Result(call, tensor.shape, tensor.dtype, None, tensor)
            call.copy(result.tensor, copy)
            result.deliver()


def _share(first: Tensor, second: Tensor) -> bool:
    if first.device is None and second.device is None:
        return bool(np.shares_memory(first.numpy(), second.numpy()))
    return first.overlaps(second)


def _is_plain(value: Any) -> bool:
    return isinstance(value, numbers.Number | np.bool_ | Schedule) or is_static(value)


def _as_scalar(value: Any) -> Any:
    return np.asarray(value)[()] if isinstance(value, numbers.Number) else value  # 64 bits wide, as in Numba


def _as_array(tensor: Tensor) -> ArrayArgument:
    if tensor.dtype in _dtypes.FLOAT8:
        raise TypeError(
            f"an array is {tensor.dtype}, which Numba cannot index; expected it to go through tma_tensor"
        )
    return ArrayArgument(tensor)
