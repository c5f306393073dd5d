"""Whether the CUDA compiler is installed, and whether its two halves fit each other."""

import re
from functools import cache
from typing import Any, NoReturn

_MISSING = "the CUDA compiler (NVVM and nvJitLink) is missing; install the extra cu12 or cu13"
_EMPTY_MODULE = """
target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
!nvvmir.version = !{{!0}}
!0 = !{{i32 {}, i32 {}}}
"""


def refuse_to_build(*_: Any) -> NoReturn:
    raise RuntimeError(_MISSING)


def accept_anything(*_: Any) -> None:
    """With no compiler, nothing can say which kernels Numba would refuse."""


@cache
def toolchain_versions() -> dict[str, str]:
    """Raises RuntimeError, with the remedy, where no kernel can be compiled."""
    try:
        import numba_cuda  # noqa: F401
        from cuda.bindings import nvjitlink

        compiler, linker = _nvvm_release(), nvjitlink.version()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(_MISSING) from error
    if compiler[:2] > linker:
        raise RuntimeError(_mismatch(compiler, linker))
    return {"NVVM": ".".join(map(str, compiler)), "nvJitLink": ".".join(map(str, linker))}


def _nvvm_release() -> tuple[int, ...]:
    """NVVM names its CUDA release only at the top of the PTX that it writes."""
    from cuda.bindings import nvvm

    program, module = nvvm.create_program(), _EMPTY_MODULE.format(*nvvm.ir_version()).encode()
    try:
        nvvm.add_module_to_program(program, module, len(module), "empty")
        nvvm.compile_program(program, 0, [])
        nvvm.get_compiled_result(program, ptx := bytearray(nvvm.get_compiled_result_size(program)))
    finally:
        nvvm.destroy_program(program)
    return tuple(map(int, re.findall(rb"release .*V(\d+)\.(\d+)\.(\d+)", ptx)[0]))


def _mismatch(compiler: tuple[int, ...], linker: tuple[int, ...]) -> str:
    """PyTorch pins nvJitLink, so it is NVVM that has to give way."""
    package = "nvidia-cuda-nvcc-cu12" if linker[0] == 12 else "nvidia-nvvm"
    nvvm, nvjitlink = ("{}.{}".format(*version) for version in (compiler, linker))
    return (
        f"NVVM {nvvm} writes code that nvJitLink {nvjitlink} is too old to read; "
        f'run pip install "{package}=={nvjitlink}.*" and start Python again'
    )
