"""From NVVM IR to machine code, through NVVM and nvJitLink."""

import re
from typing import Any, NamedTuple

from cuda.bindings import nvjitlink
from numba.cuda.cudadrv import nvvm


class Assembled(NamedTuple):
    cubin: bytes
    report: str  # the assembler's

    @property
    def resources(self) -> dict[str, Any]:
        words = {"registers": "registers", "local_bytes": "bytes stack", "spill_bytes": "bytes spill stores"}
        return {name: int(re.findall(rf"(\d+) {what}", self.report)[0]) for name, what in words.items()}


def needs_whole_program(modules: tuple[str, ...]) -> bool:
    """Given PTX, the linker allows for calls between modules.

    So it ignores `setmaxnreg`, and serialises `wgmma` in a kernel that calls a routine, as a division does.
    """

    def has(*words: str) -> bool:
        return any(word in module for module in modules for word in words)

    return has("setmaxnreg") or (
        has("wgmma.mma_async") and has("fdiv", "frem", "div i64", "rem i64", '@"__nv_')
    )


def translate(modules: tuple[str, ...], arch: str, whole_program: bool) -> bytes:
    """PTX, or for a whole program LTO-IR, which the linker optimises. `arch` is such as "90a"."""
    if whole_program:
        return nvvm.compile_ir(modules, opt=3, arch=f"compute_{arch}", gen_lto=None)
    return nvvm.compile_ir(modules, opt=3, arch=f"compute_{arch}")


def assemble(code: bytes, arch: str, whole_program: bool) -> Assembled:
    """A cubin loads on any driver of the same major version; PTX from a newer toolkit would not."""
    cubin, report = _link(code, arch, whole_program, "-Xptxas=-v", "linked_cubin")
    return Assembled(cubin, report.decode())


def ptx_of(code: bytes, arch: str, whole_program: bool) -> str:
    """The PTX that `assemble` works from. For a whole program, that takes all the optimisations again."""
    ptx = _link(code, arch, True, "-ptx", "linked_ptx")[0] if whole_program else code
    return ptx.decode().strip("\0").strip()


def _link(code: bytes, arch: str, whole_program: bool, option: str, product: str) -> tuple[bytes, bytes]:
    options = [f"-arch=sm_{arch}", option, "-no-cache"] + ["-lto"] * whole_program
    kind = nvjitlink.InputType.LTOIR if whole_program else nvjitlink.InputType.PTX
    linker = nvjitlink.create(len(options), options)
    try:
        try:
            nvjitlink.add_data(linker, kind, code, len(code), "kernel")
            nvjitlink.complete(linker)
        except nvjitlink.nvJitLinkError as error:
            log = _fetch(linker, "error_log").decode()
            if re.search(r"Undefined reference.*(__half|bfloat16)", log):
                raise TypeError(
                    "the kernel computes with an array's 16-bit floats, for which Numba links CUDA C++; "
                    "expected them to go through a tile, or for float16 through np.float32"
                ) from None
            raise RuntimeError(f"cannot assemble for sm_{arch}: {log}") from error
        return _fetch(linker, product), _fetch(linker, "info_log")
    finally:
        nvjitlink.destroy(linker)


def _fetch(linker: int, what: str) -> bytes:
    buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
    getattr(nvjitlink, f"get_{what}")(linker, buffer)
    return bytes(buffer)
