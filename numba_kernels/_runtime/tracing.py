"""A record of what was launched."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .._compiler import Binary, is_shipped
from .._simulator import SourceLine
from .trace_picture import trace_picture


class Code(NamedTuple):
    function: Any
    compile: Callable[[], Binary]


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Only the simulator fills the counts and `static_shared_bytes`.

    `instructions` counts memory, synchronisation and tensor-core instructions by their PTX mnemonic, once
    for each warp that issues one. `bank_conflicts` are extra passes over shared memory. `extra_sectors` are
    32-byte sectors of global memory beyond the fewest that could hold each warp's access. The keys of the
    counts by line have `.file`, `.line` and `.text`.

    `source` and what follows it are None on the "cpu" backend. On the simulator, the first look at the
    machine code compiles the kernel for the launch's `arch`.
    """

    kernel: str
    backend: str
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0
    _code: Code | None = field(default=None, repr=False, compare=False)
    instructions: dict[str, int] | None = None
    bank_conflicts: int | None = None
    bank_conflicts_by_line: dict[SourceLine, int] | None = None
    extra_sectors: int | None = None
    extra_sectors_by_line: dict[SourceLine, int] | None = None
    static_shared_bytes: int | None = None

    @property
    def source(self) -> str | None:
        """The kernel in Python. For one of the library's, its whole file, which runs as it stands."""
        if self._code is None:
            return None
        function = self._code.function
        try:
            return inspect.getsource(sys.modules[function.__module__] if is_shipped(function) else function)
        except OSError:  # it was made by `exec`
            return None

    @cached_property
    def _binary(self) -> Any:
        return self._code and self._code.compile()

    @property
    def ptx(self) -> str | None:
        return self._binary and self._binary.ptx

    @property
    def registers(self) -> int | None:
        """For each thread. Warpgroups that trade registers start with so many."""
        return self._binary and self._binary.registers

    @property
    def spill_bytes(self) -> int | None:
        """What a thread stores to local memory for want of registers."""
        return self._binary and self._binary.spill_bytes

    @property
    def local_bytes(self) -> int | None:
        """A thread's local memory: for spills, and for arrays that did not stay in registers."""
        return self._binary and self._binary.local_bytes

    def _repr_html_(self) -> str:
        return trace_picture([self])


@dataclass
class Trace:
    launches: list[Launch] = field(default_factory=list)

    def _repr_html_(self) -> str:
        return trace_picture(self.launches)


open_traces: ContextVar[tuple[Trace, ...]] = ContextVar("numba_kernels_traces", default=())


@contextmanager
def trace() -> Iterator[Trace]:
    """Collect, in `.launches`, what this thread or task launches inside the `with` block.

    Each has `kernel`, `backend`, `grid`, `block` and `shared_bytes`; `source`, `ptx`, `registers`,
    `spill_bytes` and `local_bytes`; and from the simulator `instructions`, `static_shared_bytes`,
    `bank_conflicts` and `extra_sectors`, the last two also `_by_line`.
    """
    token = open_traces.set((*open_traces.get(), opened := Trace()))
    try:
        yield opened
    finally:
        open_traces.reset(token)


def record(*facts: object) -> None:
    """Takes the fields of a `Launch`, which is built only if someone is looking."""
    for opened in open_traces.get():
        opened.launches.append(Launch(*facts))  # type: ignore[arg-type]
