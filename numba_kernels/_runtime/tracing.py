"""A record of what was launched."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Only the simulator fills `instructions` and `bank_conflicts`.

    `instructions` counts memory, synchronisation and tensor-core instructions by their PTX mnemonic: a
    warp-wide one once for the warp, a barrier once for the block, any other once for each thread.
    """

    kernel: str
    backend: str
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0
    instructions: dict[str, int] | None = None
    bank_conflicts: int | None = None


@dataclass
class Trace:
    launches: list[Launch] = field(default_factory=list)


_open_traces: ContextVar[tuple[Trace, ...]] = ContextVar("numba_kernels_traces", default=())


@contextmanager
def trace() -> Iterator[Trace]:
    """Collect, in `.launches`, what this thread or task launches inside the `with` block."""
    token = _open_traces.set((*_open_traces.get(), opened := Trace()))
    try:
        yield opened
    finally:
        _open_traces.reset(token)


def record(*facts: object) -> None:
    """Takes the fields of a `Launch`, which is built only if someone is looking."""
    for opened in _open_traces.get():
        opened.launches.append(Launch(*facts))  # type: ignore[arg-type]
