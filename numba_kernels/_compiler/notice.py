"""Says what a long wait for the compiler is about."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator

_PATIENCE = 1.0  # seconds


def _say(name: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the stream may have been closed meanwhile
        sys.stderr.write(f"numba_kernels: compiling {name}\n")
        sys.stderr.flush()


def _is_watched() -> bool:
    try:
        return "ipykernel" in sys.modules or sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is no stream, or it is closed
        return False


@contextlib.contextmanager
def announced(name: str) -> Iterator[None]:
    """If the block takes over a second, a terminal or a notebook gets one line, while the work goes on."""
    if not _is_watched():
        yield
        return
    # A notebook finds the cell that a line belongs to from the context.
    timer = threading.Timer(_PATIENCE, contextvars.copy_context().run, (_say, name))
    timer.daemon = True
    try:
        with contextlib.suppress(RuntimeError):  # no thread starts once Python is shutting down
            timer.start()
        yield
    finally:
        timer.cancel()
