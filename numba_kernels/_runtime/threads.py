"""Threads for the CPU backend."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

from .._compiler import ceil_div
from . import tracing


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, and so gets a pool of its own."""
    return ThreadPoolExecutor(workers, "numba_kernels")


def in_parallel(name: str, count: int, task: Callable[..., None], grain: int = 1, *args: Any) -> None:
    """Run `task(start, stop, *args)` over `range(count)` in pieces of at least `grain`, and record it."""
    if count <= grain:
        tracing.record(name, "cpu", (min(count, 1), 1, 1))
        task(0, count, *args)
        return
    workers = core_count()
    size = max(grain, ceil_div(count, 16 * workers))  # many pieces, since their costs differ
    starts = range(0, count, size)
    tracing.record(name, "cpu", (len(starts), 1, 1))
    pieces = []
    try:
        for start in starts:
            pieces.append(_pool(workers, os.getpid()).submit(task, start, min(start + size, count), *args))
        for piece in pieces:
            piece.result()
    finally:  # after an error or an interrupt, nothing may still write to the caller's arrays
        wait([piece for piece in pieces if not piece.cancel()])
