"""Running the rows: in this process, or in several that compile side by side and are then timed one by one.

A row is timed by the process that compiled for it, since cuDNN keeps its plans only in memory.
"""

import gc
import multiprocessing
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from numba_kernels._runtime import driver

from . import timing

_NOT_WARMED = ("files", "calls", "startup", "simulator")  # they time what is new, or compile nothing


class Job(NamedTuple):
    suite: str
    name: str
    make: Callable[[], timing.Case]


Jobs = Callable[[], Iterator[Job]]  # each process lists them anew, since closures cannot be sent
Outcome = timing.Row | str  # or what went wrong


def _case(job: Job) -> timing.Case:
    """A row's random inputs follow from its name, so that a wrong result can be had again."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(zlib.crc32(job.name.encode()))
    return job.make()


def _outcome(job: Job, on_gpu: bool, seconds: float) -> Outcome:
    try:
        return timing.measure(job.suite, job.name, _case(job), on_gpu, seconds)
    except timing.WrongResult as error:
        return f"WRONG {error}"
    except Exception:
        return f"FAILED {job.suite}, {job.name}\n{traceback.format_exc(-3)}"


def in_this_process(jobs: Jobs, on_gpu: bool, seconds: float) -> Iterator[Outcome]:
    return (_outcome(job, on_gpu, seconds) for job in jobs())


def _free_memory() -> bool:
    """False if a kernel's fault has made the GPU useless to this process."""
    gc.collect()
    gc.freeze()  # or each collection would walk through all that the compilers keep
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            with driver.device(0) as gpu:
                gpu.trim()
        except RuntimeError:
            return False
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()
    return True


def _warm(job: Job) -> None:
    with suppress(Exception):  # it is reported when the row is timed
        case = _case(job)
        for function in case.ours, *case.peers.values():
            function()


def _work(task: Callable[..., Any], jobs: Jobs, number: int, *args: Any) -> tuple[Any, bool]:
    return task(list(islice(jobs(), number + 1))[-1], *args), _free_memory()


class _Worker:
    """A process that is replaced when it is lost."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._pool = jobs, self._new_pool()

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def do(self, task: Callable[..., Any], number: int, *args: Any) -> Any:
        try:
            result, is_well = self._pool.submit(_work, task, self._jobs, number, *args).result()
        except BrokenProcessPool:
            result, is_well = None, False
        if not is_well:
            self._pool.shutdown()
            self._pool = self._new_pool()
        return result

    def close(self) -> None:
        self._pool.shutdown(wait=False)


def in_processes(count: int, jobs: Jobs, on_gpu: bool, seconds: float) -> Iterator[Outcome]:
    listed, start = list(jobs()), time.perf_counter()
    workers = [_Worker(jobs) for _ in range(min(count, len(listed)))]
    # The last rows compile longest. Neighbours are kept apart, since they tend to need the same kernels.
    order = sorted(range(len(listed)), key=lambda n: (n < len(listed) - 3, n % 8))
    waiting, owners = iter([n for n in order if listed[n].suite not in _NOT_WARMED]), {}

    def warm(worker: _Worker) -> None:
        for number in waiting:
            owners[number] = worker
            worker.do(_warm, number)

    try:
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(warm, workers))
        print(f"compiled in {time.perf_counter() - start:.0f} s", flush=True)
        for number, job in enumerate(jobs()):
            if number not in owners:
                yield _outcome(job, on_gpu, seconds)
                continue
            outcome = owners[number].do(_outcome, number, on_gpu, seconds)
            yield outcome or f"FAILED {job.suite}, {job.name}: its process died"
    finally:
        for worker in workers:
            worker.close()
