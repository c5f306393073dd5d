"""From a `cuda.jit` kernel and its arguments to a cubin, for any architecture and with no GPU."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import compiler, dispatcher, types
from numba.cuda.np.numpy_support import from_dtype
from numba.cuda.typing.typeof import typeof

from ..cache import Entry, cached
from ..freezing import Frozen
from ..functions import as_device_function, is_device_function, is_recursive, rebind
from ..interrupts import collector_paused, compiling
from ..language import device_function
from ..launches import ArrayArgument, Binary, BlobArgument, BlockShape, PointerArgument
from ..notice import announced
from ..reach import reach_of
from ..toolchain import toolchain_versions
from .callables import i32
from .linking import assemble, needs_whole_program, ptx_of, translate
from .pipeline import compile_function
from .pointers import BLOB, PointerType, merge_dynamic_arrays
from .structs import Struct
from .values import Static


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
    if kind == "static":
        return Static(detail)
    items = tuple(map(_numba_type, detail))
    return types.Tuple(items) if kind is tuple else Struct(kind, items)


def build(kernel: Frozen, key: Any, shape: BlockShape, source_arch: int, target_arch: int) -> Binary:
    """Compile for arguments whose `flatten` gave `key`.

    The PTX uses the instructions of `source_arch`; the cubin runs on `target_arch`, which may be newer.
    """
    kinds, name = tuple(_numba_type(key)), kernel.function.__name__
    # The "a" targets unlock instructions that only this very architecture has.
    suffix = "a" if source_arch == target_arch == 90 else ""
    source, target = f"{source_arch}{suffix}", f"{target_arch}{suffix}"

    def make() -> Entry:
        with collector_paused() as collect_meanwhile:
            entry, modules = _lower(kernel, kinds, shape)
            whole_program = needs_whole_program(modules)
            with compiling():
                code = translate(modules, source, whole_program)
            collect_meanwhile()
            made = assemble(code, target, whole_program)
        if loss := re.search(r"Potential Performance Loss: (.*)", made.report):
            warnings.warn(f"{name}: {loss[1]}", RuntimeWarning, stacklevel=1)
        layout = {"cubin_bytes": len(made.cubin), "whole_program": whole_program}
        return {"entry": entry, "resources": made.resources, **layout}, made.cubin + code

    identity = (kernel.key, list(map(str, kinds)), shape, source_arch, target_arch)
    facts, both = cached(name, (identity, toolchain_versions()), make, reach_of(kernel.function, key))
    cubin, code = both[: facts["cubin_bytes"]], both[facts["cubin_bytes"] :]
    find_ptx = partial(ptx_of, code, target, facts["whole_program"])
    return Binary(facts["entry"], cubin, find_ptx, **facts["resources"])


def build_plainly(kernel: Frozen, examples: tuple[Any, ...], arch: int) -> Binary:
    """Compile as Numba's own launcher would, for arguments like these. The result is only to be looked at."""
    toolchain_versions()
    suffix = "a" if arch == 90 else ""
    with announced(kernel.function.__name__), compiling(), no_device_needed():
        function = with_new_helpers(kernel, lambda helper: helper)
        try:
            ptx, _ = compiler.compile_ptx(
                function, tuple(map(typeof, examples)), cc=(*divmod(arch, 10), suffix)
            )
        except KeyError as error:
            raise missing_ufunc(function, error) from None
    made = assemble(ptx.encode(), f"{arch}{suffix}", False)
    return Binary(function.__name__, made.cubin, partial(str, ptx), **made.resources)


def missing_ufunc(function: Any, error: KeyError) -> Exception:
    """Numba says no more than the key."""
    if not isinstance(missing := error.args[0], np.ufunc):
        return error
    return TypeError(f"{function.__name__} calls np.{missing.__name__}, which Numba lacks on a GPU")


def with_new_helpers(kernel: Frozen, if_plain: Callable[[Any], Any]) -> Any:
    """Numba keeps what it has compiled of a jitted helper, with the globals that it saw then."""
    signed: list[tuple[Any, Any]] = []

    def wrap(copy: Any) -> Any:
        if copy.__code__ is kernel.function.__code__:
            return copy
        # The launcher decides the arithmetic.
        if (if_plain is device_function and not is_recursive(copy)) or is_device_function(copy):
            return as_device_function(copy)
        if not copy._jitted:
            return if_plain(copy)
        options = {name: copy._jitted.options.get(name) or False for name in ("fastmath", "forceinline")}
        helper = cuda.jit(device=True, inline=copy._jitted.options.get("inline", "never"), **options)(copy)
        signed.extend((helper, signature) for signature in copy._jitted.signatures)
        return helper

    function = rebind(kernel.function, wrap=wrap)
    for helper, signature in reversed(signed):  # callees first
        helper.compile_device(signature.args, signature.return_type)
    for helper, _ in signed:
        helper.disable_compile()
    return function


@cache
def _in_our_dialect(kernel: Frozen) -> Any:
    """All the variants of a kernel share one copy, and so the work on its bytecode and on its helpers."""
    return with_new_helpers(kernel, device_function)


@cache
def _lower(kernel: Frozen, kinds: tuple[Any, ...], shape: BlockShape) -> tuple[str, tuple[str, ...]]:
    """The kernel's symbol, and the NVVM IR of the kernel and of all that it calls."""
    with compiling(), no_device_needed():
        result = compile_function(_in_our_dialect(kernel), kinds, inline=False)
        entry = result.fndesc.llvm_func_name
        function = result.library.get_function(entry)
        merge_dynamic_arrays(function)
        compiler.kernel_fixup(function, debug=False)
        _annotate(function, shape)
        # Numba lists a module once for each way in which the kernel reaches it. The last place counts,
        # since NVVM drops a function that no module before it calls.
        return entry, tuple(map(str, dict.fromkeys(reversed(result.library.modules))))[::-1]


def _annotate(function: Any, shape: BlockShape) -> None:
    facts = {"maxntidx": i32(shape.threads), "minctasm": i32(shape.blocks_per_sm)}
    if shape.cluster > 1:
        facts |= {"cluster_dim_x": i32(shape.cluster), "cluster_dim_y": i32(1), "cluster_dim_z": i32(1)}
    blobs = {number: arg for number, arg in enumerate(function.args, 1) if arg.type == BLOB}
    for arg in blobs.values():
        arg.attributes._to_list = lambda kind: ["byval", "align 64"]  # NVVM cannot read llvmlite's spelling
    module = function.module
    if blobs:  # or each thread would copy them to local memory, where TMA cannot read them
        facts["grid_constant"] = module.add_metadata(list(map(i32, blobs)))
    for name, value in facts.items():
        module.add_named_metadata("nvvm.annotations", [function, name, value])


@contextmanager
def no_device_needed() -> Iterator[None]:
    """Numba asks for the current device when it compiles one of its own helpers, such as `np.minimum`."""
    original = dispatcher.get_current_device
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(7, 5))
    try:
        yield
    finally:
        dispatcher.get_current_device = original
