"""Work that Ctrl-C must not cut short: Numba fills its tables as it goes, and they would stay incomplete."""

import gc
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

try:
    from numba.cuda.core.compiler_lock import global_compiler_lock  # it takes Numba's own too
except ImportError:
    from numba.core.compiler_lock import global_compiler_lock

_UNTIL_THE_WAIT = 0.02  # seconds; a search holds the GIL, and so must not start sooner


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C takes effect at the end of the block, and a second one at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[Any] = []

    def note(*details: Any) -> None:
        pending.append(details)
        if len(pending) > 1:
            pending.clear()
            signal.default_int_handler(*details)

    try:
        signal.signal(signal.SIGINT, note)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])


@contextmanager
def collector_paused() -> Iterator[Callable[[], None]]:
    """Numba makes so many objects that Python would search the whole process for cycles again and again.

    Gives a function to call before a long wait without the GIL, so that one search is made meanwhile.
    """
    was_enabled = gc.isenabled()

    def collect_meanwhile() -> None:
        if was_enabled:
            with suppress(RuntimeError):  # no thread starts once Python is shutting down
                threading.Timer(_UNTIL_THE_WAIT, gc.collect, (1,)).start()

    try:
        if was_enabled:  # if not, another thread may be about to enable it
            gc.disable()
        yield collect_meanwhile
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def compiling() -> Iterator[None]:
    with uninterrupted(), global_compiler_lock, collector_paused():
        yield
