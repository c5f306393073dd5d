"""Whether Numba's own launcher would take a kernel, which the simulator must not run otherwise."""

import warnings
from functools import cache, lru_cache
from typing import Any

from numba import cuda
from numba.cuda import compiler, types
from numba.cuda.typing.typeof import Purpose, typeof

from ..freezing import Frozen
from ..interrupts import compiling
from ..plain_arithmetic import choose_signature
from ..signed_jit import noted_signatures
from ..toolchain import toolchain_versions
from .build import missing_ufunc, no_device_needed, with_new_helpers


def _lower(function: Any, kinds: tuple[Any, ...], arch: int) -> None:
    """As far as LLVM's code. NVVM and the assembler would take far longer, and find little more."""
    with compiling(), no_device_needed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = compiler.compile_cuda(function, None, kinds, cc=(*divmod(arch, 10), "a" * (arch == 90)))
        except KeyError as error:
            raise missing_ufunc(function, error) from None
    if result.signature.return_type != types.void:
        raise TypeError(f"CUDA kernel must have void return type; {function.__name__} returns a value")


@cache
def _can_compile() -> bool:
    """Not without NVVM's library, or where a test suite has replaced parts of Numba."""
    helper = cuda.jit(device=True)(lambda: None)
    try:
        toolchain_versions()
        _lower(lambda: helper(), (), 75)
    except Exception:
        return False
    return True


@lru_cache(256)
def _accepts_copy(kernel: Frozen, kinds: tuple[Any, ...], arch: int) -> bool:
    try:
        with compiling(), no_device_needed():
            _lower(with_new_helpers(kernel, lambda helper: helper), kinds, arch)
    except Exception:
        return False
    return True


def require_accepted(kernel: Any, frozen: Frozen, args: tuple[Any, ...], arch: int) -> None:
    """Raises what Numba would. With a GPU, a kernel that has a signature is compiled already."""
    if not getattr(kernel, "_can_compile", True) or not _can_compile():
        return
    kinds = tuple(typeof(arg, Purpose.argument) for arg in args)
    if signatures := noted_signatures(kernel):
        kinds = tuple(choose_signature(signatures, args).args)
    # The copy leaves the user's helpers uncompiled. But only the original has what extends Numba.
    if not _accepts_copy(frozen, kinds, arch):
        try:
            _lower(getattr(kernel, "py_func", kernel), kinds, arch)
        except Exception as error:
            error.add_note(f"Numba cannot compile {frozen.function.__name__} for a GPU.")
            raise
