"""From a `cuda.jit` kernel and its arguments to a cubin, for any architecture and with no GPU."""

import ctypes
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import nvjitlink, nvvm
from numba.cuda import compiler, dispatcher, types
from numba.cuda.np.numpy_support import from_dtype
from numba.cuda.typing.typeof import typeof

from .cache import Entry, cached
from .callables import i32
from .functions import fingerprint
from .interrupts import compiling
from .pipeline import compile_function
from .pointers import BLOB, ArrayArgument, BlobArgument, PointerArgument, PointerType
from .structs import Struct, is_static
from .values import Static

# For each NumPy scalar type: Python's, C's, and what `flatten` returns.
_SCALARS = {
    dtype.type: (type(dtype.type(0).item()), np.ctypeslib.as_ctypes_type(dtype), (np.generic, dtype))
    for dtype in map(np.dtype, "?bBhHiIlLqQfd")
}


@dataclass(frozen=True)
class Binary:
    entry: str
    ptx: str
    registers: int
    local_bytes: int  # per thread: arrays that did not stay in registers, and spills
    spill_bytes: int
    cubin: bytes


class BlockShape(NamedTuple):
    threads: int
    blocks_per_sm: int = 1  # how many must fit on a multiprocessor, which limits the registers
    cluster: int = 1  # consecutive blocks that run together, and can reach each other's shared memory
    overlaps: bool = False  # it may start before the kernel before it has finished, and waits for that itself


def flatten(value: Any, values: list[Any], c_types: list[Any]) -> Any:
    """Append the kernel parameters that carry `value`, and return a hashable stand-in for its type.

    Pointers and blobs are appended as they are, for the launcher to fill in.
    """
    if scalar := _SCALARS.get(type(value)):
        values.append(scalar[0](value))
        c_types.append(scalar[1])
        return scalar[2]
    if isinstance(value, np.complexfloating):
        flatten((value.real, value.imag), values, c_types)
        return np.generic, value.dtype
    if isinstance(value, PointerArgument):
        values.append(value)
        c_types.append(ctypes.c_void_p)
        return PointerArgument, value.dtype
    if isinstance(value, BlobArgument):
        values.append(value)
        c_types.append(None)
        return BlobArgument, None
    if isinstance(value, ArrayArgument):
        # Numba's fields: two owners, the size, an element's, the data, the axes.
        tensor = value.tensor
        before, after = (0, 0, tensor.size, tensor.dtype.itemsize), (*tensor.shape, *tensor.strides)
        flatten((*map(np.int64, before), tensor, *map(np.int64, after)), values, c_types)
        return ArrayArgument, (tensor.dtype, tensor.ndim)
    if is_static(value):
        return Static, value
    items = value if isinstance(value, tuple) else [getattr(value, name) for name in value.__slots__]
    return type(value), tuple([flatten(item, values, c_types) for item in items])


def _numba_type(key: Any) -> Any:
    kind, detail = key
    if kind is PointerArgument:
        return PointerType(detail, "global")
    if kind is BlobArgument:
        return PointerType(np.dtype(np.uint8), "parameter")
    if kind is ArrayArgument:
        return types.Array(from_dtype(detail[0]), detail[1], "A")
    if kind is np.generic:
        return from_dtype(detail)
    if kind is Static:
        return Static(detail)
    items = tuple(map(_numba_type, detail))
    return types.Tuple(items) if kind is tuple else Struct(kind, items)


def build(kernel: Any, key: Any, shape: BlockShape, source_arch: int, target_arch: int) -> Binary:
    """Compile for arguments whose `flatten` gave `key`.

    The PTX uses the instructions of `source_arch`; the cubin runs on `target_arch`, which may be newer.
    """
    kinds = tuple(_numba_type(key))

    def make() -> Entry:
        entry, library = _lower(kernel, kinds, shape)
        # The "a" targets unlock instructions that only this very architecture has.
        suffix = "a" if source_arch == target_arch == 90 else ""
        with compiling():
            ptx = library.get_asm_str(cc=(cc := (*divmod(source_arch, 10), suffix)))
            # Given PTX, the linker allows for calls between modules, and so ignores `setmaxnreg`.
            whole_program = "setmaxnreg" in ptx
            code = library.get_ltoir(cc=cc) if whole_program else ptx.encode()
        cubin, report = _assemble(code, f"sm_{target_arch}{suffix}", whole_program)
        if loss := re.search(r"Potential Performance Loss: (.*)", report):
            warnings.warn(f"{kernel.__name__}: {loss[1]}", RuntimeWarning, stacklevel=1)
        return {"entry": entry, "ptx": ptx, **_resources(report)}, cubin

    identity = (fingerprint(kernel), list(map(str, kinds)), shape, source_arch, target_arch)
    facts, cubin = cached(kernel.__name__, (identity, toolchain_versions()), make)
    return Binary(**facts, cubin=cubin)


def _resources(report: str) -> dict[str, Any]:
    words = {"registers": "registers", "local_bytes": "bytes stack", "spill_bytes": "bytes spill stores"}
    return {name: int(re.findall(rf"(\d+) {what}", report)[0]) for name, what in words.items()}


def build_plainly(function: Any, examples: tuple[Any, ...], arch: int) -> Binary:
    """Compile as Numba's own launcher would, for arguments like these. The result is only to be looked at."""
    toolchain_versions()
    suffix = "a" if arch == 90 else ""
    with compiling(), _no_device_needed():
        try:
            ptx, _ = compiler.compile_ptx(
                function, tuple(map(typeof, examples)), cc=(*divmod(arch, 10), suffix)
            )
        except KeyError as error:
            if not isinstance(missing := error.args[0], np.ufunc):
                raise
            raise TypeError(
                f"{function.__name__} calls np.{missing.__name__}, which Numba lacks on a GPU"
            ) from None
    cubin, report = _assemble(ptx.encode(), f"sm_{arch}{suffix}", False)
    return Binary(function.__name__, ptx, **_resources(report), cubin=cubin)


@cache
def toolchain_versions() -> dict[str, str]:
    """Raises RuntimeError where the CUDA compiler is not installed."""
    try:
        return {"NVVM": "{}.{}".format(*nvvm.version()), "nvJitLink": "{}.{}".format(*nvjitlink.version())}
    except RuntimeError as error:
        raise RuntimeError(
            "the CUDA compiler (NVVM and nvJitLink) is missing; install the extra cu12 or cu13"
        ) from error


@cache
def _lower(kernel: Any, kinds: tuple[Any, ...], shape: BlockShape) -> tuple[str, Any]:
    with compiling(), _no_device_needed():
        result = compile_function(kernel.py_func, kinds, inline=False)
        entry = result.fndesc.llvm_func_name
        function = result.library.get_function(entry)
        compiler.kernel_fixup(function, debug=False)
        _annotate(function, shape)
    return entry, result.library


def _annotate(function: Any, shape: BlockShape) -> None:
    facts = {"maxntidx": i32(shape.threads), "minctasm": i32(shape.blocks_per_sm)}
    if shape.cluster > 1:
        facts |= {"cluster_dim_x": i32(shape.cluster), "cluster_dim_y": i32(1), "cluster_dim_z": i32(1)}
    blobs = {number: arg for number, arg in enumerate(function.args, 1) if arg.type == BLOB}
    for arg in blobs.values():
        arg.attributes._to_list = lambda kind: ["byval", "align 64"]  # NVVM cannot read llvmlite's spelling
    module = function.module
    if blobs:  # or each thread would copy them to local memory, where the copy engine cannot read them
        facts["grid_constant"] = module.add_metadata(list(map(i32, blobs)))
    for name, value in facts.items():
        module.add_named_metadata("nvvm.annotations", [function, name, value])


@contextmanager
def _no_device_needed() -> Iterator[None]:
    """Numba asks for the current device when it compiles one of its own helpers, such as `np.minimum`."""
    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(7, 5))
    try:
        yield
    finally:
        dispatcher.get_current_device = original


def _assemble(code: bytes, arch: str, whole_program: bool) -> tuple[bytes, str]:
    # A cubin loads on any driver of the same major version; PTX from a newer toolkit would not.
    options = [f"-arch={arch}", "-Xptxas=-v", "-no-cache"] + ["-lto"] * whole_program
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
            raise RuntimeError(f"cannot assemble for {arch}: {log}") from error
        return _fetch(linker, "linked_cubin"), _fetch(linker, "info_log").decode()
    finally:
        nvjitlink.destroy(linker)


def _fetch(linker: int, what: str) -> bytes:
    buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
    getattr(nvjitlink, f"get_{what}")(linker, buffer)
    return bytes(buffer)
