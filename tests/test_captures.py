"""All that a user's function or kernel can reach decides which compiled code it gets."""

import collections
import dataclasses
import enum
import functools
import os
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import numba
import numpy as np
import pytest
from numba import cuda
from support import require_compiler

import numba_kernels as nk
from numba_kernels._compiler import cache, freeze
from numba_kernels._compiler.freezing import IN_THIS_PROCESS

ONE = np.ones((1, 1), np.float32)


def applied(epilogue):
    """The result for 1. On the simulator, also the code that a GPU would run."""
    with nk.trace() as trace:
        result = nk.matmul(ONE, ONE, epilogue=epilogue).item()
    return result, trace.launches[0].ptx


def module_with(**values):
    vars(module := ModuleType("settings")).update(values)
    return module


def with_a_helper(value):
    module = module_with(VALUE=value)
    exec("def helper(): return VALUE", vars(module))
    return module


class WithProperty:
    def __init__(self, value):
        self._value = value

    @property
    def value(self):
        return self._value

    def times(self, x):
        return x * self.value


def reads_value(thing):
    return thing.value


def swapped(value):
    """Two helpers whose code differs only in the names of the parameters."""
    return (lambda a, b: a - b + 2.5) if value == 3 else (lambda b, a: b - a + 2.5)


def function_of(expression, thing):
    return eval(f"lambda x: x * {expression}", {"thing": thing, "reads_value": reads_value})


# What holds the value, and how a function reads it.
HOLDERS = {
    "IntEnum": (lambda n: enum.IntEnum("Token", {"PAD": n}), "(2 + (thing.PAD == 3))"),
    "Enum": (lambda n: enum.Enum("Token", {"PAD": n}), "thing.PAD.value"),
    "class": (lambda n: type("Settings", (), {"value": n}), "thing.value"),
    "property": (WithProperty, "thing.value"),
    "no repr": (lambda n: dataclasses.make_dataclass("Settings", ["value"], repr=False)(n), "thing.value"),
    "nested": (lambda n: module_with(inner=SimpleNamespace(values=(1, n))), "thing.inner.values[1]"),
    "handed on": (lambda n: module_with(value=n), "reads_value(thing)"),
    "named fields": (lambda n: collections.namedtuple("Pair", "a b" if n == 2 else "b a")(2, 3), "thing.a"),
    "helper of a module": (with_a_helper, "thing.helper()"),
    "default": (lambda n: lambda a=0, b=n, c=0: a + b + c, "thing(c=0)"),
    "keyword only": (lambda n: lambda *, value=n: value, "thing()"),
    "parameter names": (swapped, "thing(a=0.5, b=0.0)"),
    "array in a tuple": (lambda n: (np.r_[np.zeros(2000), n, np.zeros(9)],), "thing[0][2000]"),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_another_value_gives_other_code(backend, name):
    if backend == "sim":
        require_compiler()
    make, expression = HOLDERS[name]
    keys = [freeze(function_of(expression, make(value))).key for value in (2, 2, 3)]
    assert keys[0] == keys[1] != keys[2] and IN_THIS_PROCESS not in keys[0]
    if backend == "sim" and name not in ("IntEnum", "handed on", "default", "array in a tuple"):
        return  # the key is what counts, and each compilation takes seconds
    (first, old), (second, new) = (applied(function_of(expression, make(value))) for value in (2, 3))
    assert (first, second) == (2, 3) and (old != new or backend == "cpu")


def test_a_jitted_helper_sees_its_globals_as_they_are_now(fast_backend):
    module = with_a_helper(2)
    module.helper = numba.njit(module.helper)
    function = function_of("thing.helper()", module)
    assert module.helper() == applied(function)[0] == 2
    module.VALUE = 3
    assert applied(function)[0] == 3


def scaled(scale, x, *, shift=0):
    return scale * x + shift


@pytest.mark.parametrize(
    "make",
    [
        lambda n: lambda x, s=n: x * s,
        lambda n: lambda x, *, table=np.array([n]): x * table[0],  # noqa: B008
        lambda n: functools.partial(scaled, n - 1, shift=1),
        lambda n: WithProperty(n).times,
        lambda n: numba.njit("uint8(float32)")(lambda x: x * n + 0.5),
    ],
    ids=["default", "keyword only", "partial", "method", "signature"],
)
def test_functions_with_more_than_their_one_argument(backend, make):
    if backend == "sim":
        require_compiler()
    assert applied(make(2))[0] == 2 and nk.matmul(ONE, ONE, epilogue=make(3)) == 3


def test_a_mask_may_capture_a_large_array(backend):
    ids, x = np.arange(100_000) // 2, np.arange(4.0)[:, None]
    with nk.trace() as trace:
        out = nk.attention(0 * x, x, x, mask=lambda batch, head, i, j, shift=0: ids[i] == ids[j + shift])
    assert out.ravel().tolist() == [0.5, 0.5, 2.5, 2.5]
    if backend == "sim":
        require_compiler()
        assert any("captured" in launch.ptx for launch in trace.launches)


def test_a_look_up_that_cannot_be_described_is_refused(backend):
    with pytest.raises(TypeError, match="epilogue function '<lambda>' fails"):
        applied(function_of("len(thing['PATH'])", os.environ))


PROGRAM = """
import enum, sys, numpy as np, numba_kernels as nk
from numba.extending import intrinsic
Token = enum.IntEnum("Token", {"PAD": int(sys.argv[1])})
table = np.full(2**18, int(Token.PAD), float)  # which the CPU's code knows by its address
@intrinsic
def opaque(context):
    from numba import int64
    return int64(), lambda context, *_: context.get_constant(int64, int(Token.PAD))
one = np.ones((1, 1))
for epilogue in (lambda x: x * (2 + (Token.PAD == 3)), lambda x: table[int(x)], lambda x: x * opaque()):
    print(nk.matmul(one, one, epilogue=epilogue).item())
"""


@pytest.mark.slow
def test_a_new_process_gets_the_new_value_and_no_old_address(fast_backend, tmp_path):
    environment = os.environ | {
        "NUMBA_KERNELS_BACKEND": fast_backend,
        "NUMBA_KERNELS_CACHE_DIR": str(tmp_path),
    }
    for value in "2", "3", "3":
        printed = subprocess.check_output([sys.executable, "-c", PROGRAM, value], env=environment, text=True)
        assert printed.split() == [f"{value}.0"] * 3
    stored = list(tmp_path.glob("*epilogue*" if fast_backend == "cpu" else "gemm*"))
    assert len(stored) == (2 if fast_backend == "cpu" else 4)


@pytest.mark.parametrize("launcher", ["numba's", "ours"])
def test_a_kernel_gets_its_helpers_as_they_are_now(kernel_backend, launcher):
    require_compiler()
    scope = {"cuda": cuda, "SHIFT": 0}
    define = "@cuda.jit(device=True)\ndef helper(): return {} + SHIFT"
    exec("@cuda.jit\ndef kernel(out): out[0] = helper()", scope)
    with nk.trace() as trace:
        for change, expected in (define.format(1111), 1111), (define.format(2222), 2222), ("SHIFT = 1", 2223):
            exec(change, scope)
            out = np.zeros(1, np.int32)
            if launcher == "ours":
                nk.device.launch(scope["kernel"], 1, 1, out)
            else:
                nk.simulate(scope["kernel"])[1, 1](out)
            assert out == expected
    for launch, value in zip(
        [x for x in trace.launches if x.kernel == "kernel"], (1111, 2222, 2223), strict=True
    ):
        assert f" {value};" in launch.ptx


def test_nothing_is_stored_once_the_library_has_been_edited(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_KERNELS_CACHE_DIR", str(tmp_path))
    cache.cached("kernel", 1, lambda: ({}, b"stored"))
    (path, time), *others = cache._AS_IMPORTED
    monkeypatch.setattr(cache, "_AS_IMPORTED", [(path, time - 1), *others])
    assert [cache.cached("kernel", key, lambda: ({}, b"new"))[1] for key in (1, 2)] == [b"new", b"new"]
    assert len(list(tmp_path.iterdir())) == 1


def test_every_kernel_of_ours_can_be_stored():
    for name in nk.__all__:
        getattr(nk, name)
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("numba_kernels.")]
    kernels = {
        value for module in modules for value in vars(module).values() if "Dispatcher" in type(value).__name__
    }
    assert len(kernels) > 40
    assert not [kernel for kernel in kernels if IN_THIS_PROCESS in freeze(kernel).key]
