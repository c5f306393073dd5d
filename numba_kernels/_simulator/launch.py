"""A launch on the simulator."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba import cuda as real_cuda

from .._compiler import gpu_math, rebind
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


def _positions(size: tuple[int, int, int], index: Callable[[int], Any]) -> list[Dim3]:
    return [Dim3(index(x), index(y), index(z)) for z, y, x in np.ndindex(size[::-1])]


def run(
    function: Any,
    args: tuple[Any, ...],
    grid: tuple[int, int, int],
    block: tuple[int, int, int],
    shared_bytes: int,
    arch: int,
    index: Callable[[int], Any],
    cluster: int,
) -> Statistics:
    """Run `function(*args)` in every thread. `index` is the type of `threadIdx.x` and its kin."""
    body, blocks = partial(rebind(function, _simulated), *args), _positions(grid, index)
    sizes = Dim3(*map(index, grid)), Dim3(*map(index, block))
    launch = Launch(sizes[0], sizes[1], _positions(block, index), shared_bytes, arch, body, Statistics())
    with np.errstate(all="ignore"):  # a GPU does not warn either
        for first in range(0, len(blocks), cluster):
            Cluster(blocks[first : first + cluster], launch).run()
    return launch.statistics
