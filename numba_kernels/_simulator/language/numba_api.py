"""What a kernel sees in place of the `numba.cuda` module, and of anything else from Numba."""

import math
import operator
import re
import sys
from functools import cache, partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numba
import numpy as np
from greenlet import getcurrent
from numba import cuda as real_cuda

from ..._compiler import element_type, gpu_math, is_numba_type, library_helper, rebind, with_numba_arithmetic
from ...ptx.threads import current_thread
from ..arrays import PRIVATE, Array, array_over
from ..sites import site_of
from .atomics import ATOMICS, CACHE_HINTS
from .collectives import COLLECTIVES, GridGroup
from .halves import half_function
from .libdevice import libdevice_function
from .numbers import NUMBERS, vector_type
from .samples import giving, pure


def _sample_array(shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
    return np.ones((1,) * np.size(shape), element_type(dtype, is_local=True))


@giving(_sample_array)
def _shared_array(shape: Any, dtype: Any, alignment: int | None = None) -> Array:
    shared = current_thread().block.shared
    if (key := (site_of(sys._getframe(1)), shape, dtype)) not in shared.arrays:
        dtype = element_type(dtype)
        count = math.prod(shape) if isinstance(shape, tuple) else shape
        alignment = alignment or (dtype.alignment if dtype.names else dtype.itemsize)
        if count == 0:
            start, shape = 0, shared.dynamic_bytes // dtype.itemsize
        else:
            start = shared.allocate(count * dtype.itemsize, max(alignment, 16))
        data = shared.span(start, int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)
        shared.arrays[key] = array_over(data, shared, start)
        shared.arrays[key].alignment = alignment
    return shared.arrays[key]


@giving(_sample_array)
def _local_array(shape: Any, dtype: Any, alignment: int | None = None) -> Array:
    data = np.empty(shape, element_type(dtype, is_local=True))
    if not data.dtype.hasobject:
        data.view(np.uint8)[...] = 0xFF
    return array_over(data, PRIVATE, 0)


def _first(ndim: int, values: Any) -> Any:
    values = tuple(map(np.int64, values))[:ndim]
    return values[0] if ndim == 1 else values


@giving(lambda ndim: _first(ndim, (1, 1, 1)))
def _grid(ndim: int) -> Any:
    thread = getcurrent().thread
    corner, position = thread.block.corner, thread.launch.positions[thread.number]
    if ndim == 1:
        return np.int64(corner[0] + position[0])
    return _first(ndim, map(operator.add, corner, position))


@giving(lambda ndim: _first(ndim, (1, 1, 1)))
def _gridsize(ndim: int) -> Any:
    block = current_thread().block
    return _first(
        ndim, (int(blocks) * int(size) for blocks, size in zip(block.grid, block.size, strict=True))
    )


def _coordinates(path: str) -> Any:
    reads = {axis: operator.attrgetter(f"thread.{path}.{axis}") for axis in "xyz"}
    axes = {axis: property(lambda self, read=read: read(getcurrent())) for axis, read in reads.items()}  # type: ignore[misc]
    return type("Dim3", (), axes)()


class _Module(SimpleNamespace):
    """One of Numba's. Each attribute gets its stand-in when it is first read."""

    _name: str

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        try:
            real = getattr(import_module(self._name), name)
        except AttributeError as error:
            try:
                real = import_module(f"{self._name}.{name}")  # Numba's compiler imports some of them late
            except ImportError:
                raise error from None
        setattr(self, name, found := stand_in(real, f"{self._name}.{name}"))
        return found


class _Cuda(_Module):
    @property
    def laneid(self) -> Any:
        return np.int32(current_thread().lane)


cuda = _Cuda(
    _name="numba.cuda",
    threadIdx=_coordinates("index"),
    blockIdx=_coordinates("block.index"),
    blockDim=_coordinates("block.size"),
    gridDim=_coordinates("block.grid"),
    grid=_grid,
    gridsize=_gridsize,
    warpsize=np.int32(32),
    shared=SimpleNamespace(array=_shared_array),
    local=SimpleNamespace(array=_local_array),
    const=SimpleNamespace(array_like=pure(lambda array: array)),
    cg=SimpleNamespace(this_grid=GridGroup),
    atomic=SimpleNamespace(**ATOMICS),
    **CACHE_HINTS,
    **COLLECTIVES,
    **NUMBERS,
)
_STUBS = "numba.cuda.stubs", "numba.cuda._internal", "numba.misc.special"  # classes that stand for functions
_HINTS: dict[str, Any] = {
    "literal_unroll": lambda items: items,
    "literally": lambda value: value,
    "prange": range,
}


@cache
def _paths() -> dict[int, str]:
    """Where in `cuda` each of Numba's objects has its stand-in, by the object's id."""
    groups = [name for name, fake in vars(cuda).items() if type(fake) is SimpleNamespace]
    paths = [*vars(cuda), *(f"{group}.{name}" for group in groups for name in vars(getattr(cuda, group)))]
    found = {}
    for path in paths:
        if hasattr(real_cuda, path.partition(".")[0]):
            found[id(operator.attrgetter(path)(real_cuda))] = path
    return found


def _refuse(name: str, *args: Any, **named: Any) -> NoReturn:
    raise NotImplementedError(f"the simulator has no {name}")


def stand_in(value: Any, name: str = "") -> Any:
    """What a kernel sees in place of a global or a captured value, however its module imported that."""
    if value is real_cuda:
        return cuda
    if value is math:
        return gpu_math
    if path := _paths().get(id(value)):
        return operator.attrgetter(path)(cuda)
    if isinstance(value, ModuleType):
        return _Module(_name=value.__name__) if value.__name__.partition(".")[0] == "numba" else value
    # An intrinsic has the module of the function that it was made from.
    modules = [str(getattr(each, "__module__", "")) for each in (value, type(value))]
    is_plain_class = isinstance(value, type) and not modules[0].startswith(_STUBS)
    is_cuda_type = is_numba_type(value) and str(value).startswith("__nv_")  # bfloat16 and float8
    is_foreign = is_cuda_type or type(value).__name__ == "ExternFunction"
    is_code = is_foreign or (callable(value) and not is_numba_type(value) and not is_plain_class)
    if not is_code or not any(module.partition(".")[0] == "numba" for module in modules):
        return value
    own_name = str(getattr(value, "__name__", None) or getattr(value, "name", type(value).__name__))
    found = _of_numba(value, modules[0], own_name)
    return found or partial(_refuse, name.removeprefix("numba.") or f"{own_name} (from {modules[0]})")


def _of_numba(value: Any, module: str, name: str) -> Any:
    if module == "numba.cuda.libdevice":
        return libdevice_function(name)
    if module.endswith(".cuda_fp16"):
        return half_function(name)
    if module == "numba.cuda.stubs" and re.fullmatch(r"[a-z]+\d+x\d", name):
        return vector_type(name)
    if hasattr(value, "py_func"):  # such as the random numbers
        return rebind(library_helper(value), stand_in, with_numba_arithmetic)
    return _HINTS.get(name) or (value if value is numba.typeof else None)
