"""A progress bar for work that turns out to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_PATIENCE = 1.0  # seconds


@contextmanager
def progress(what: str, total: int, unit: str = "edges") -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of units done. Only a terminal or a notebook gets a bar."""
    began, done = time.monotonic(), 0
    is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    bar: Any = None

    def report(count: int) -> None:
        nonlocal bar, done
        done += count
        if bar is not None:
            bar.update(count)
        elif is_watched and done < total and time.monotonic() - began > _PATIENCE:
            from tqdm import tqdm

            bar = tqdm(desc=what, total=total, initial=done, unit=f" {unit}", unit_scale=True, leave=False)

    try:
        yield report
    finally:
        if bar is not None:
            bar.close()
