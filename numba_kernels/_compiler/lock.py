"""One compilation at a time, and none cut short."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.cuda.core.compiler_lock import global_compiler_lock


@contextmanager
def compiling() -> Iterator[None]:
    """A Ctrl-C takes effect at the end of the block, and a second one at once.

    Numba fills its tables as it goes, and after an exception in the middle of that they stay incomplete.
    """
    handler: Any = signal.getsignal(signal.SIGINT)
    puts_off = callable(handler) and threading.current_thread() is threading.main_thread()
    pending: list[Any] = []

    def note(*details: Any) -> None:
        pending.append(details)
        if len(pending) > 1:
            pending.clear()
            handler(*details)

    with global_compiler_lock:
        try:
            if puts_off:
                signal.signal(signal.SIGINT, note)
            yield
        finally:
            if puts_off:
                signal.signal(signal.SIGINT, handler)
            if pending:
                handler(*pending[0])
