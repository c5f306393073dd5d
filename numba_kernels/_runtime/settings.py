"""Which backend, architecture and kernels a call uses."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from . import driver
from .architectures import ARCHITECTURES, Architecture

BACKENDS = ("cuda", "cpu", "sim")


class Choice(NamedTuple):
    """The arguments of the `using` blocks that are open."""

    backend: str | None = None
    arch: str | None = None
    kernels: Mapping[str, Any] | None = None


_chosen: ContextVar[Choice] = ContextVar("numba_kernels_using", default=Choice())  # noqa: B039
chosen = _chosen.get
# `os.environ.get` takes a microsecond to miss, which is a tenth of a whole call.
_environment, _VARIABLE = vars(os.environ)["_data"], os.environ.encodekey("NUMBA_KERNELS_BACKEND")


def _check_backend(name: str, backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"{name} is {backend!r}; expected 'cuda', 'cpu' or 'sim'")
    if backend == "cuda" and (problem := driver.problem()):
        raise RuntimeError(f"the cuda backend is not available: {problem.cause}")


@cache
def _shipped_kernels() -> frozenset[str]:
    """Their names, from the source: importing every family would take a second."""
    files = Path(__file__).parents[1].glob("*/kernels/*.py")
    return frozenset(
        name for file in files for name in re.findall(r"@cuda.jit\ndef (\w+)", file.read_text("utf-8"))
    )


def _check_kernels(kernels: Any) -> None:
    if not isinstance(kernels, Mapping):
        raise TypeError(f"kernels is a {type(kernels).__name__}; expected {{launch.kernel: your kernel}}")
    for name, kernel in kernels.items():
        if name not in _shipped_kernels():
            raise ValueError(f"kernels has {name!r}; expected among {', '.join(sorted(_shipped_kernels()))}")
        if not hasattr(kernel, "py_func"):
            raise TypeError(f"kernels[{name!r}] is {kernel!r}; expected a @cuda.jit function")


@contextmanager
def using(
    backend: str | None = None, arch: str | None = None, kernels: Mapping[str, Any] | None = None
) -> Iterator[None]:
    """Choose where the calls inside a `with` block run. Blocks nest, and are local to the thread or task.

    Parameters
    ----------
    backend : "cuda" (the kernels on the GPU), "sim" (the same kernels, thread by thread on the CPU) or
        "cpu" (compiled CPU code)
    arch : run the kernels meant for "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100" or "sm_120"
    kernels : `{launch.kernel: mine}` launches your kernel in the shipped one's place, on "cuda" and "sim"
    """
    if backend is not None:
        _check_backend("backend", backend)
    if arch is not None and arch not in list(ARCHITECTURES):
        raise ValueError(f"arch is {arch!r}; expected one of {', '.join(ARCHITECTURES)}")
    if kernels is not None:
        _check_kernels(kernels)
    outer = chosen()
    kernels = {**(outer.kernels or {}), **(kernels or {})} or None
    token = _chosen.set(Choice(backend or outer.backend, arch or outer.arch, kernels))
    try:
        yield
    finally:
        _chosen.reset(token)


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
    if _environment.get(_VARIABLE):
        _check_backend("NUMBA_KERNELS_BACKEND", backend := os.environ["NUMBA_KERNELS_BACKEND"])
        return backend, "set by NUMBA_KERNELS_BACKEND"
    return _detected_backend()


def current_backend() -> str:
    return chosen().backend or default_backend()[0]


def backend_for(gpu: driver.Device | None) -> str:
    """The backend of a call whose arrays lie on that GPU, or on the host."""
    backend, choice = current_backend(), chosen()
    if backend == "cuda" and gpu and gpu.problem:
        if choice.backend or _environment.get(_VARIABLE):
            raise RuntimeError(f"the cuda backend is not available on GPU {gpu.ordinal}: {gpu.problem}")
        warnings.warn(f"numba_kernels runs this call on the CPU: {gpu.problem}", RuntimeWarning, stacklevel=2)
        return "cpu"
    if backend == "cpu" and choice.kernels and not choice.backend:
        message = "the cpu backend runs no kernels, and so not yours; say nk.using('sim', kernels=...)"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return backend


def current_architecture(default: Architecture | None = None) -> Architecture:
    name = chosen().arch
    return ARCHITECTURES[name] if name else default or ARCHITECTURES["sm_90"]
