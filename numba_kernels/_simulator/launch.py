"""A launch on the simulator."""

import math
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba import cuda as real_cuda

from .._compiler import (
    foreign_function,
    gpu_math,
    is_device_function,
    is_recursive,
    is_shipped,
    rebind,
    with_numba_arithmetic,
    with_signatures,
)
from ..ptx.threads import SimulationError
from .numba_api import cuda
from .threads import Cluster, Dim3, Launch, Statistics


def _simulated(value: Any) -> Any:
    """The stand-in for `numba.cuda`, or for a part of it, however the kernel's module imported it."""
    if value is real_cuda:
        return cuda
    if value is math:
        return gpu_math
    if value is numba:
        return SimpleNamespace(**{**vars(numba), "cuda": cuda})
    return next((fake for name, fake in vars(cuda).items() if value is getattr(real_cuda, name)), value)


def _positions(size: tuple[int, int, int]) -> list[Dim3]:
    return [Dim3(*map(np.int32, index[::-1])) for index in np.ndindex(size[::-1])]


def run(
    kernel: Any,
    args: tuple[Any, ...],
    grid: tuple[int, int, int],
    block: tuple[int, int, int],
    shared_bytes: int,
    arch: int,
    is_plain: bool,
    cluster: int,
) -> Statistics:
    """Run `kernel(*args)` in every thread.

    A plain kernel and its helpers have Numba's arithmetic. Any other has NumPy's, as a device function does.
    """

    def wrap(copy: Any, caller: Any = None) -> Any:
        if is_device_function(copy) or (caller and copy.__code__ is caller.__code__):
            return copy
        return with_numba_arithmetic(copy) if is_plain or is_recursive(copy) else with_signatures(copy)

    @cache
    def simulated(function: Any) -> Any:
        """A device function or a method that the kernel has called."""
        if is_shipped(function) and block[1:] != (1, 1):
            raise SimulationError("the block has several axes; the blocks of numba_kernels.device need one")
        return rebind(function, _simulated, partial(wrap, caller=function))

    keeps_numpy = None if is_plain else foreign_function(kernel)
    body = partial(rebind(kernel, _simulated, partial(wrap, caller=keeps_numpy)), *args)
    blocks = _positions(grid)
    sizes = Dim3(*map(np.int32, grid)), Dim3(*map(np.int32, block))
    launch = Launch(sizes[0], sizes[1], _positions(block), shared_bytes, arch, body, simulated, Statistics())
    # A GPU does not warn either, and prints bare numbers.
    with np.errstate(all="ignore"), np.printoptions(legacy="1.25"):
        for first in range(0, len(blocks), cluster):
            Cluster(blocks[first : first + cluster], launch).run()
    return launch.statistics
