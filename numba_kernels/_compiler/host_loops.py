"""Loops for the CPU backend: compiled by Numba, kept in our disk cache, and called without the GIL."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core.codegen import get_host_cpu_features
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from .._dtypes import bool_, uint8
from .cache import Entry, cached
from .functions import rebind
from .interrupts import compiling
from .reach import reach_of
from .user_functions import UserFunction, check_storable

_INTEGERS = int, np.integer, np.bool_


def _address_of(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # the general way builds a dict
    except (TypeError, ValueError):  # it is read-only, or empty
        return int(array.__array_interface__["data"][0])


def native(
    make_loop: Callable[..., Any], constants: tuple[Any, ...], *args: Any, later: tuple[np.dtype, ...] = ()
) -> Callable[..., None]:
    """Compile `make_loop(*constants)`, a function of `(start, stop, *args)`, and bind `args`.

    `args` are integers, and contiguous arrays or tensors, which the loop sees as bare pointers. Numba has no
    pointer to bool, so those arrays appear as uint8. Each call ends with arrays of the types `later`.
    """
    dtypes = tuple([None if isinstance(arg, _INTEGERS) else arg.dtype for arg in args])
    loop, engine = _load(make_loop, constants, dtypes + later)
    addresses = [_address_of(a) if isinstance(a, np.ndarray) else getattr(a, "address", a) for a in args]

    # The engine holds the code, and of those that several threads make at once, only one stays cached.
    def bound(start: int, stop: int, *arrays: np.ndarray, in_use: Any = (args, engine)) -> None:
        loop(start, stop, *addresses, *map(_address_of, arrays))

    return bound


def half_widener() -> Any:
    """A function from a float16's bits to float32, for a loop; None if this CPU has no instruction for it."""
    if "+f16c" not in get_host_cpu_features() and not llvm.get_process_triple().startswith(
        ("aarch64", "arm64")
    ):
        return None

    def widen(typing: Any, bits: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

        return numba.float32(numba.uint16), lower

    return intrinsic(widen)


def _jitted(function: Any) -> Any:
    return numba.njit(function, error_model="numpy", boundscheck=True, nogil=True)


def _compile_user_function(user: UserFunction, kinds: Any = None) -> Any:
    jitted = rebind(user.function, wrap=_jitted)
    try:
        with compiling():
            jitted.compile(kinds or tuple(map(numba.from_dtype, user.dtypes)))
        check_storable(jitted.nopython_signatures[0].return_type, user.result)
    except Exception as error:
        raise user.blame(error) from None
    return jitted


def around(make_loop: Callable[[Any], Any], user: UserFunction, *examples: Any) -> Any:
    """`make_loop(user)`, compiled, for a function that takes whole arrays. It is kept in memory only."""
    return _around(make_loop, user, tuple(map(numba.typeof, examples)))


@cache
def _around(make_loop: Any, user: UserFunction, kinds: tuple[Any, ...]) -> Any:
    return _jitted(make_loop(_compile_user_function(user, kinds)))


@cache
def _load(make_loop: Any, constants: tuple[Any, ...], dtypes: tuple[Any, ...]) -> tuple[Any, Any]:
    host = llvm.get_host_cpu_name(), get_host_cpu_features()
    dtypes = tuple(uint8 if dtype == bool_ else dtype for dtype in dtypes)

    def machine() -> Any:
        return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            *host, opt=3, jit=True
        )

    def make() -> Entry:
        ready = [_compile_user_function(c) if isinstance(c, UserFunction) else c for c in constants]
        kinds = [numba.int64 if d is None else numba.types.CPointer(numba.from_dtype(d)) for d in dtypes]
        typed = numba.void(numba.int64, numba.int64, *kinds)
        compiled = numba.cfunc(typed, error_model="numpy")(make_loop(*ready))
        # Numba refers to a large captured array by its address.
        facts = {"entry": compiled.native_name, "has_addresses": compiled._library.has_dynamic_globals}
        return facts, machine().emit_object(llvm.parse_assembly(compiled.inspect_llvm()))

    with compiling():
        key = make_loop.__module__, constants, dtypes, host
        facts, code = cached(make_loop.__name__, key, make, reach_of(make_loop, constants))
        cpu_target.target_context  # noqa: B018  (publishes the helpers that compiled code may call)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
    parameters = [ctypes.c_int64 if dtype is None else ctypes.c_void_p for dtype in (None, None, *dtypes)]
    return ctypes.CFUNCTYPE(None, *parameters)(engine.get_function_address(facts["entry"])), engine
