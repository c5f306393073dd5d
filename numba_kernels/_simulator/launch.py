"""A launch on the simulator."""

import inspect
import math
from functools import cache, partial
from typing import Any

import numpy as np

from .._compiler import (
    foreign_function,
    is_device_function,
    is_recursive,
    is_shipped,
    rebind,
    require_simulable,
    with_numba_arithmetic,
    with_signatures,
)
from ..ptx.threads import SimulationError
from .arrays import warn_of_wrapping, watched
from .counts import Statistics
from .global_memory import GlobalMemory
from .global_races import refuse_races
from .language import stand_in
from .names import global_element, parts_of
from .scheduler import Launch, Sizes

_THREADS_PER_MULTIPROCESSOR = {75: 1024, 86: 1536, 89: 1536, 120: 1536}  # the others have 2048
_BLOCKS_PER_MULTIPROCESSOR = 32


def _named(kernel: Any, args: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """The arguments and their parts. Each one's memory learns its name."""
    given = inspect.signature(foreign_function(kernel)).bind(*args).arguments
    parts = [part for name, value in given.items() for part in parts_of(name, value)]
    for name, value in parts:
        if "memory" in dir(type(value)) and isinstance(value.memory, GlobalMemory):
            value.memory.name = name
    return parts


def _captured(value: Any) -> Any:
    return stand_in(watched(value, is_global=False))


def run(
    kernel: Any,
    args: tuple[Any, ...],
    grid: Sizes,
    block: Sizes,
    shared_bytes: int,
    arch: Any,
    is_plain: bool,
    cluster: int,
    is_counted: bool,
    allow_global_races: bool,
) -> Statistics | None:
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
        return rebind(function, stand_in, partial(wrap, caller=function))

    named = _named(kernel, args)
    keeps_numpy = None if is_plain else foreign_function(kernel)
    replace, meet = (_captured, require_simulable) if is_plain else (stand_in, None)
    copy = rebind(kernel, replace, partial(wrap, caller=keeps_numpy), meet)
    body = copy.bound(args) if isinstance(copy, with_numba_arithmetic) else partial(copy, *args)
    statistics = Statistics() if is_counted else None
    launch = Launch(body, simulated, grid, block, shared_bytes, arch.number, cluster, statistics)
    fitting = _THREADS_PER_MULTIPROCESSOR.get(arch.number, 2048) // (32 * math.ceil(math.prod(block) / 32))
    launch.most_resident_blocks = arch.multiprocessors * min(fitting, _BLOCKS_PER_MULTIPROCESSOR)
    # A GPU does not warn either, and prints bare numbers.
    with np.errstate(all="ignore"), np.printoptions(legacy="1.25"):
        launch.run()
    warn_of_wrapping(launch.wrapped, launch.unwrapped)
    items, launch.log.items = launch.log.items, []
    if not allow_global_races:
        refuse_races(items, launch, partial(global_element, named))
    return statistics
