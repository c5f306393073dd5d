"""Threads for the CPU backend."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from . import tracing


def in_parallel(name: str, count: int, task: Callable[[int, int], None], grain: int = 1) -> None:
    """Run `task(start, stop)` over `range(count)` in pieces of at least `grain`, and record the launch."""
    workers = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = max(grain, -(-count // (16 * workers)))  # many pieces, since their costs differ
    starts = range(0, count, size)
    tracing.record(name, "cpu", (len(starts), 1, 1))
    if len(starts) <= 1:
        task(0, count)
        return
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(lambda start: task(start, min(start + size, count)), starts))
