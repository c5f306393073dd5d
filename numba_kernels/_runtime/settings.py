"""Which backend and architecture a call uses."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from . import driver
from .architectures import ARCHITECTURES, Architecture

BACKENDS = ("cuda", "cpu", "sim")
_chosen: ContextVar[tuple[str | None, str | None]] = ContextVar("numba_kernels_using", default=(None, None))


def _check_backend(name: str, backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"{name} is {backend!r}; expected 'cuda', 'cpu' or 'sim'")
    if backend == "cuda" and (problem := driver.problem()):
        raise RuntimeError(f"the cuda backend is not available: {problem.cause}")


@contextmanager
def using(backend: str | None = None, arch: str | None = None) -> Iterator[None]:
    """Choose where the calls inside a `with` block run. Blocks nest, and are local to the thread or task.

    Parameters
    ----------
    backend : "cuda" (the kernels on the GPU), "sim" (the same kernels, thread by thread on the CPU) or
        "cpu" (compiled CPU code)
    arch : run the kernels meant for "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100" or "sm_120"
    """
    if backend is not None:
        _check_backend("backend", backend)
    if arch is not None and arch not in list(ARCHITECTURES):
        raise ValueError(f"arch is {arch!r}; expected one of {', '.join(ARCHITECTURES)}")
    outer_backend, outer_arch = _chosen.get()
    token = _chosen.set((backend or outer_backend, arch or outer_arch))
    try:
        yield
    finally:
        _chosen.reset(token)


def chosen() -> tuple[str | None, str | None]:
    """The arguments for a `using` that repeats the present choice, as in another process."""
    return _chosen.get()


@cache
def _detected_backend() -> tuple[str, str]:
    problem = driver.problem()
    if problem is None:
        return "cuda", "a GPU is available"
    if problem.gpu_present:
        warnings.warn(f"numba_kernels runs on the CPU: {problem.cause}", RuntimeWarning, stacklevel=2)
    return "cpu", problem.cause


def default_backend() -> tuple[str, str]:
    """The backend outside any `using` block, and why."""
    if backend := os.environ.get("NUMBA_KERNELS_BACKEND"):
        _check_backend("NUMBA_KERNELS_BACKEND", backend)
        return backend, "set by NUMBA_KERNELS_BACKEND"
    return _detected_backend()


def choice() -> tuple[object, ...]:
    """All that decides the backend and the architecture."""
    return _chosen.get(), os.environ.get("NUMBA_KERNELS_BACKEND")


def current_backend() -> str:
    return _chosen.get()[0] or default_backend()[0]


def current_architecture(default: Architecture | None = None) -> Architecture:
    name = _chosen.get()[1]
    return ARCHITECTURES[name] if name else default or ARCHITECTURES["sm_90"]
