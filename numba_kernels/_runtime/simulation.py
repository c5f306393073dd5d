"""Launching on the simulator: the library's kernels, and anyone's."""

import dataclasses
import enum
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from .. import _simulator, ptx
from .._compiler import (
    ArrayArgument,
    Binary,
    build_plainly,
    ceil_div,
    declaration_of,
    foreign_function,
    freeze,
    require_accepted,
)
from .._dtypes import integer
from . import tracing
from .architectures import Architecture
from .settings import current_architecture
from .tensor import Tensor


def _as_kernel_sees(value: Any) -> Any:
    if isinstance(value, Tensor):
        low, high = value.span()
        data = value.restrided((high - low,), (1,), low - value.address, np.dtype(np.uint8)).numpy()
        return ptx.Pointer(_simulator.GlobalMemory(data), value.address - low, value.dtype)
    if isinstance(value, ArrayArgument):
        return _simulator.watched(value.tensor.numpy())
    if isinstance(value, tuple):
        return _like(value, map(_as_kernel_sees, value))
    if declaration_of(type(value)):  # a struct
        return type(value)(
            *(_as_kernel_sees(getattr(value, field.name)) for field in dataclasses.fields(value))
        )
    return _simulator.watched(value)


def _like(model: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple, named if the model is."""
    return tuple.__new__(type(model), items)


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
    allow_global_races: bool = False,
) -> None:
    if not 0 <= shared_bytes <= arch.shared_bytes:
        raise ValueError(
            f"the launch asks for {shared_bytes} bytes of shared memory; {arch.name} has {arch.shared_bytes}"
        )
    function = foreign_function(kernel)
    options = is_plain, cluster, bool(tracing.open_traces.get()), allow_global_races
    if seen := _simulator.run(kernel, _as_kernel_sees(args), grid, block, shared_bytes, arch, *options):
        tracing.record(
            function.__name__,
            "sim",
            grid,
            block,
            shared_bytes,
            tracing.Code(function, compile),
            seen.instructions,
            seen.bank_conflicts.total(),
            dict(seen.bank_conflicts),
            seen.extra_sectors.total(),
            dict(seen.extra_sectors),
            seen.static_shared_bytes,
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
    if isinstance(value, tuple):
        return _like(value, (_argument(position, item) for item in value))
    if isinstance(value, int | float | complex) and not isinstance(value, enum.Enum):
        return np.asarray(value)[()]  # 64 bits wide, as Numba passes it
    if type(value).__module__ == "numba.cuda.args":  # cuda.In, cuda.Out or cuda.InOut
        array = _argument(position, value.value)
        return array.copy(order="K") if type(value).__name__ == "In" else array
    if hasattr(value, "__cuda_array_interface__") or (hasattr(value, "shape") and not hasattr(value, "flat")):
        raise TypeError(f"argument {position} is a {type(value).__name__}; the simulator takes NumPy arrays")
    return value


class _Simulated:
    def __init__(self, kernel: Any, allow_global_races: bool) -> None:
        self._kernel, self._allow_global_races = kernel, allow_global_races

    def __getitem__(self, configuration: Any) -> Callable[..., None]:
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError("expected [grid, block] or [grid, block, stream, shared_bytes]")
        grid, block = _dimensions("grid", configuration[0]), _dimensions("block", configuration[1])
        shared_bytes = operator.index(configuration[3]) if len(configuration) == 4 else 0
        if math.prod(block) > 1024:
            raise ValueError(f"block is {configuration[1]!r}; expected at most 1024 threads")

        def launch(*args: Any) -> None:
            checked = tuple(_argument(position, value) for position, value in enumerate(args))
            arch, frozen = current_architecture(), freeze(self._kernel)
            compile = partial(build_plainly, frozen, checked, arch.number)
            sizes, allowed = (grid, block, shared_bytes), self._allow_global_races
            steps: list[Callable[[], None]] = [
                partial(require_accepted, self._kernel, frozen, checked, arch.number),
                partial(run, self._kernel, checked, *sizes, arch, True, compile, 1, allowed),
            ]
            # Our blocks name a mistake more clearly on the simulator than through Numba's errors.
            for step in reversed(steps) if frozen.uses_our_blocks else steps:
                step()

        return launch

    def forall(self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Callable[..., None]:
        """At least `ntasks` threads along one axis, in blocks of `tpb`, by default 256."""
        threads = integer("tpb", tpb, 0, 1024) or 256
        if not (blocks := ceil_div(integer("ntasks", ntasks, 0), threads)):
            return lambda *args: None
        return self[blocks, threads, stream, sharedmem]


def simulate(kernel: Any, *, allow_global_races: bool = False) -> _Simulated:
    """Run a `@cuda.jit` kernel on the CPU, thread by thread: `simulate(kernel)[grid, block](*args)`.

    Arrays are NumPy's. A race, a read of unwritten shared memory, a deadlock, an access out of bounds, or an
    instruction that the current `arch` lacks raises `SimulationError`. `allow_global_races` is for a kernel
    that races on global memory on purpose.
    """
    if foreign_function(kernel) is None:
        raise TypeError(f"kernel is {kernel!r}; expected a @cuda.jit function")
    if getattr(kernel, "targetoptions", {}).get("device"):
        raise RuntimeError(f"Cannot compile a device function as a kernel: {kernel.__name__} has device=True")
    return _Simulated(kernel, allow_global_races)
