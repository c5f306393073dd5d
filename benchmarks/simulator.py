"""The simulator, with all its checks on. The first launch of a kernel, which Numba checks, is not timed."""

import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda

import numba_kernels as nk

from .timing import Case, Suite, require


@cuda.jit
def _add(a: Any, b: Any, out: Any) -> None:
    i = cuda.grid(1)
    if i < len(out):
        out[i] = a[i] + b[i]


@cuda.jit
def _add_up(a: Any, b: Any, out: Any) -> None:
    terms, thread, i = cuda.shared.array(256, np.float32), cuda.threadIdx.x, cuda.grid(1)
    terms[thread] = a[i] + b[i] if i < len(a) else 0
    for step in range(8):
        cuda.syncthreads()
        if thread < 128 >> step:
            terms[thread] += terms[thread + (128 >> step)]
    if thread == 0:
        cuda.atomic.add(out, 0, terms[0])


def _case(kernel: Any, length: int, is_traced: bool) -> Case:
    a, b = np.random.default_rng(0).integers(0, 9, (2, length)).astype(np.float32)
    expected = a + b if kernel is _add else (a + b).sum(keepdims=True)
    nk.simulate(kernel)[1, 256](a[:1], b[:1], np.zeros(1, np.float32))

    def launch() -> tuple[np.ndarray, float]:
        out, start = np.zeros_like(expected), time.perf_counter()
        with nk.trace() if is_traced else nullcontext():
            nk.simulate(kernel).forall(length)(a, b, out)
        return out, time.perf_counter() - start

    return Case(launch, {}, lambda out: require((out == expected).all()), own_rounds=3)


def simulator(data: Path | None) -> Suite:
    yield "vector add of 100,000", partial(_case, _add, 100_000, False)
    yield "vector add of 100,000, traced", partial(_case, _add, 100_000, True)
    yield "sum of 10,000 through shared memory", partial(_case, _add_up, 10_000, False)
