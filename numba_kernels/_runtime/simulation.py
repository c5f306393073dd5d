"""Launching on the simulator: the library's kernels, and anyone's."""

import dataclasses
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .. import _simulator, ptx
from .._compiler import ArrayArgument, Binary, build_plainly, declaration_of, foreign_function, freeze
from . import tracing
from .architectures import Architecture
from .settings import current_architecture
from .tensor import Tensor


def as_kernel_sees(value: Any) -> Any:
    if isinstance(value, Tensor):
        low, high = value.span()
        data = value.restrided((high - low,), (1,), low - value.address, np.dtype(np.uint8)).numpy()
        return ptx.Pointer(_simulator.GlobalMemory(data), value.address - low, value.dtype)
    if isinstance(value, ArrayArgument):
        return value.tensor.numpy()
    if isinstance(value, tuple):
        return tuple(map(as_kernel_sees, value))
    if declaration_of(type(value)):  # a struct
        return type(value)(
            *(as_kernel_sees(getattr(value, field.name)) for field in dataclasses.fields(value))
        )
    return value


def run(
    kernel: Any,
    args: Any,
    grid: Any,
    block: Any,
    shared_bytes: int,
    arch: Architecture,
    is_plain: bool,
    compile: Callable[[], Binary],
    cluster: int = 1,
) -> None:
    if not 0 <= shared_bytes <= arch.shared_bytes:
        raise ValueError(
            f"the launch asks for {shared_bytes} bytes of shared memory; {arch.name} has {arch.shared_bytes}"
        )
    function = foreign_function(kernel)
    seen = _simulator.run(
        kernel, as_kernel_sees(args), grid, block, shared_bytes, arch.number, is_plain, cluster
    )
    counts = seen.instructions, seen.bank_conflicts.total(), dict(seen.bank_conflicts)
    tracing.record(
        function.__name__, "sim", grid, block, shared_bytes, tracing.Code(function, compile), *counts
    )


def _dimensions(name: str, given: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, given if isinstance(given, tuple | list) else (given,)))
    except TypeError:
        raise TypeError(f"{name} is {given!r}; expected one to three integers") from None
    if not 1 <= len(lengths) <= 3 or min(lengths) < 1:
        raise ValueError(f"{name} is {given!r}; expected one to three positive integers")
    return (*lengths, 1, 1)[:3]


def _argument(position: int, value: Any) -> Any:
    if isinstance(value, int | float | complex):
        return np.asarray(value)[()]  # 64 bits wide, as Numba passes it
    if hasattr(value, "__cuda_array_interface__") or (hasattr(value, "shape") and not hasattr(value, "flat")):
        raise TypeError(f"argument {position} is a {type(value).__name__}; the simulator takes NumPy arrays")
    return value


class _Simulated:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, configuration: Any) -> Callable[..., None]:
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError("expected [grid, block] or [grid, block, stream, shared_bytes]")
        grid, block = _dimensions("grid", configuration[0]), _dimensions("block", configuration[1])
        shared_bytes = operator.index(configuration[3]) if len(configuration) == 4 else 0
        if math.prod(block) > 1024:
            raise ValueError(f"block is {configuration[1]!r}; expected at most 1024 threads")

        def launch(*args: Any) -> None:
            checked = tuple(_argument(position, value) for position, value in enumerate(args))
            arch = current_architecture()
            compile = partial(build_plainly, freeze(self._kernel), checked, arch.number)
            run(self._kernel, checked, grid, block, shared_bytes, arch, True, compile)

        return launch


def simulate(kernel: Any) -> _Simulated:
    """Run a `@cuda.jit` kernel on the CPU, thread by thread: `simulate(kernel)[grid, block](*args)`.

    Arrays are NumPy's. A race on shared memory or a read of it unwritten, a deadlock, an access out of
    bounds, or an instruction that the current `arch` lacks raises `SimulationError`.
    """
    if foreign_function(kernel) is None:
        raise TypeError(f"kernel is {kernel!r}; expected a @cuda.jit function")
    return _Simulated(kernel)
