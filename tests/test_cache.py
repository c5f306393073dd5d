import collections
import dataclasses
import enum
import functools
import gc
import io
import operator
import os
import re
import select
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from support import require_compiler

import numba_kernels as nk
from numba_kernels._compiler import cache, declaration_of, frozen_kernel, notice, static
from numba_kernels._compiler.cache import cached
from numba_kernels._compiler.freezing import IN_THIS_PROCESS
from numba_kernels._compiler.interrupts import compiling
from numba_kernels._compiler.language import STATIC_CLASSES
from numba_kernels._compiler.reach import reach_of

PROGRAM = """
import sys, operator, scipy.sparse as sp, numba_kernels as nk
WEIGHT = int(sys.argv[1])
one = sp.csr_array([[1]])
ring = nk.Semiring(operator.add, lambda x, y: WEIGHT * x, 0)
print(nk.masked_spgemm(one, one, one, transpose_b=True, semiring=ring).data[0])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.slow
def test_a_second_process_compiles_only_what_has_changed(fast_backend, folder):
    def run(weight):
        environment = {**os.environ, "NUMBA_KERNELS_BACKEND": fast_backend}
        assert (
            int(subprocess.check_output([sys.executable, "-c", PROGRAM, str(weight)], env=environment))
            == weight
        )
        return {(path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}

    first = run(2)
    assert first and run(2) == first
    assert run(3) > first


def entry(code):
    return lambda: ({"size": len(code)}, code)


def test_an_entry_is_made_once_for_each_key(folder):
    assert (
        cached("kernel", 1, entry(b"first"))
        == cached("kernel", 1, entry(b"second"))
        == ({"size": 5}, b"first")
    )
    assert cached("kernel", 2, entry(b"second"))[1] == b"second"
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cached("kernel", 1, entry(b"first"))
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cached("kernel", 1, entry(b"second"))[1] == cached("kernel", 1, entry(b"third"))[1] == b"second"


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert cached("kernel", 1, entry(b"code"))[1] == b"code"


def test_concurrent_writers_and_readers_see_whole_entries(folder):
    def use(task):
        return cached("kernel", task // 8, entry(bytes([task // 8]) * 2**20))[1] == bytes([task // 8]) * 2**20

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(use, range(64)))
    assert len(list(folder.iterdir())) == 8


def run_program(backend, first=""):
    environment = {**os.environ, "NUMBA_KERNELS_BACKEND": backend}
    assert int(subprocess.check_output([sys.executable, "-c", first + PROGRAM, "2"], env=environment)) == 2


@pytest.mark.slow
def test_calls_work_with_a_full_a_damaged_or_a_read_only_cache(fast_backend, folder, monkeypatch):
    run_program(fast_backend, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))")
    assert not list(folder.iterdir())
    run_program(fast_backend)
    whole = {path: path.read_bytes() for path in folder.iterdir()}
    for path, content in whole.items():
        path.write_bytes(content[:-200] + bytes(100) + b"?" * 100)
    run_program(fast_backend)
    assert whole and not any(path.read_bytes().endswith(b"?" * 100) for path in whole)
    monkeypatch.setenv("NUMBA_KERNELS_CACHE_DIR", "/proc/self")  # which not even root can write to
    run_program(fast_backend)


def test_loading_unpickles_nothing(fast_backend, folder):
    run_program(fast_backend)
    hook = "lambda event, args: event == 'pickle.find_class' and os._exit(3)"
    run_program(fast_backend, f"import os, sys; sys.addaudithook({hook})")


@pytest.mark.parametrize("fault", ["writable", "another's"])
def test_code_that_another_user_could_have_written_is_not_loaded(folder, fault):
    cached("kernel", 1, entry(b"first"))
    (path,) = folder.iterdir()
    assert path.stat().st_mode & 0o077 == 0
    if fault == "writable":
        path.chmod(0o666)
    elif os.geteuid():
        pytest.skip("only root can give a file away")
    else:
        os.chown(path, 12345, -1)
    assert cached("kernel", 1, entry(b"second"))[1] == b"second"


class PackageCopy:
    """The package in a temporary folder, to be edited and run in new processes."""

    def __init__(self, parent, folder):
        self.root, self.folder = parent / "numba_kernels", folder
        shutil.copytree(Path(nk.__file__).parent, self.root, ignore=shutil.ignore_patterns("__pycache__"))

    def entries(self):
        return {(path.name, path.stat().st_ino) for path in self.folder.glob("*")}

    def run(self, program):
        """What the program prints, and the names of the kernels that it stores."""
        before = self.entries()
        printed = subprocess.check_output([sys.executable, "-Bc", program], cwd=self.root.parent, text=True)
        return printed.split(), {name.partition("-")[0] for name, _ in self.entries() - before}

    def defining(self, function):
        return [path for path in self.root.rglob("*.py") if f"\ndef {function}(" in path.read_text()]

    def edit(self, *paths):
        assert paths
        for path in paths:
            path.write_text(path.read_text() + "\nEDITED = True\n")


@pytest.fixture
def copy(tmp_path, folder):
    require_compiler()
    return PackageCopy(tmp_path, folder)


# Each kernel of this family stores a number, which it reaches in its own way and from its own file.
FAMILY = {
    "__init__": "from .blocks import block\nfrom .host import launch",
    "kernels": """
from numba import cuda
from numba_kernels import _family
from .constants import CONSTANT
from .host import launch
@cuda.jit
def by_import(out): out[0] = CONSTANT
@cuda.jit
def by_module(out): out[0] = _family.block()
@cuda.jit
def by_property(out, plan): out[0] = plan.launch
@cuda.jit
def by_method(out, pair): out[0] = pair.method()
""",
    "arguments": """
from dataclasses import dataclass
from .._compiler import static, struct
from . import host, sizes
from .instructions import instructed
@static
@dataclass(frozen=True)
class Plan:
    @property
    def launch(self): return sizes.Sizes().size
@struct
class Pair:
    first: int
    def method(self): return instructed()
    @classmethod
    def on_the_host(cls): return host.launch()
""",
    "constants": "from .base import base\nCONSTANT = base()",
    "base": "def base(): return 1111",
    "blocks": "from .._compiler import device_function\nblock = device_function(lambda: 1111)",
    "sizes": "class Sizes:\n    size = property(lambda self: 1111)",
    "instructions": """
from .._compiler import Asm, instruction
@instruction(Asm("mov.b32 $result, 1111;", result="r"))
def instructed(): pass
""",
    "host": "from .. import _runtime\ndef launch(): return _runtime",
}
BUILD = """
import re, numpy as np
from numba_kernels._compiler import BlockShape, PointerArgument, build, flatten, frozen_kernel
from numba_kernels._family.arguments import Pair, Plan
from numba_kernels._family.kernels import *
{}
for kernel, *args in [by_import], [by_module], [by_property, Plan()], [by_method, Pair(np.int32(0))]:
    key = flatten((PointerArgument(0, np.dtype("int32")), *args), [], [])
    print(*re.findall(r" (1111|2222);", build(frozen_kernel(kernel), key, BlockShape(32), 80, 80).ptx))
"""


@pytest.mark.slow
def test_an_edit_recompiles_just_the_kernels_that_reach_it(copy):
    (family := copy.root / "_family").mkdir()
    for name, source in FAMILY.items():
        (family / f"{name}.py").write_text(source)
    everything = {"by_import", "by_module", "by_property", "by_method"}
    assert copy.run(BUILD.format("")) == (["1111"] * 4, everything)
    copy.edit(family / "host.py", family / "__init__.py", *copy.root.glob("_runtime/*.py"))
    assert copy.run(BUILD.format("")) == (["1111"] * 4, set())
    for name in "base", "blocks", "sizes", "instructions":
        (family / f"{name}.py").write_text(FAMILY[name].replace("1111", "2222"))
    assert copy.run(BUILD.format("")) == (["2222"] * 4, everything)
    # After this edit, the file on disk is not the one that the process runs.
    while_running = f"open({str(family / 'blocks.py')!r}, 'w').write({FAMILY['blocks']!r} + '#')"
    assert copy.run(BUILD.format(while_running)) == (["2222"] * 4, set())
    assert copy.run(BUILD.format("")) == (["2222", "1111", "2222", "2222"], {"by_module"})


MATMUL = """
import numpy as np, numba_kernels as nk
with nk.using("sim", "sm_80"), nk.trace() as trace:
    nk.matmul(np.ones((2, 2), np.float32), np.ones((2, 2), np.float32))
(launch,) = [launch for launch in trace.launches if "gemm" in launch.kernel]
print(launch.registers and launch.kernel)
"""


@pytest.mark.slow
def test_matmul_is_recompiled_for_its_kernel_and_the_compiler_only(copy):
    (kernel,), _ = copy.run(MATMUL)
    others = "matmul", "attention_wgmma", "gemm_wgmma", "masked_hash", "row_max", "trace"
    copy.edit(*copy.root.glob("[!_]*/__init__.py"), *(path for x in others for path in copy.defining(x)))
    assert copy.run(MATMUL) == ([kernel], set())
    for function in kernel, "fold_constants":
        copy.edit(*copy.defining(function))
        assert copy.run(MATMUL) == ([kernel], {kernel})


COMPILER_ALONE = """
import sys, types
sys.modules["numba_kernels"] = package = types.ModuleType("numba_kernels")
package.__path__ = sys.argv[1:]
import numba_kernels._compiler
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", ""))
"""


def test_the_compiler_imports_only_files_that_are_in_every_key():
    root = Path(nk.__file__).parent
    files = subprocess.check_output([sys.executable, "-c", COMPILER_ALONE, root], text=True).splitlines()
    ours = [file for file in files if file.startswith(f"{root}{os.sep}")]
    assert ours and not [file for file in ours if not file.startswith(cache._COMPILER)]


def test_all_that_our_kernels_reach_can_be_described(monkeypatch):
    """Or else they would be recompiled after any edit, or in each process."""
    monkeypatch.setattr("numba_kernels._compiler.reach._first_seen", {})  # other tests replace functions
    for name in nk.__all__:
        getattr(nk, name)
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("numba_kernels.")]
    values = [value for module in modules for value in vars(module).values()]
    classes = {x for x in values if isinstance(x, type) and (x in STATIC_CLASSES or declaration_of(x))}
    kernels = {frozen_kernel(x).function for x in values if "Dispatcher" in type(x).__name__}
    reach = reach_of(kernels, classes)
    assert len(kernels) > 40 and len(classes) > 20
    assert reach.modules and IN_THIS_PROCESS not in reach.description


def plan_that_reads(expression, thing):
    """A user's compile-time value, whose `repr` says nothing of its property."""
    scope = {"__name__": "notebook", "thing": thing}
    members = {"size": property(eval(f"lambda self: {expression}", scope)), "__module__": "notebook"}
    return static(dataclasses.dataclass(frozen=True)(type("Plan", (), members)))(), scope


def module_with(**values):
    vars(module := ModuleType("settings")).update(values)
    return module


def closure(n):
    return lambda: n


# What holds the value, and how a property reads it.
HOLDERS = {
    "number": (lambda n: n, "thing"),
    "sign": (lambda n: 0.0 if n == 2 else -0.0, "thing"),
    "table": (lambda n: {"a": [np.full(2000, n)]}, "thing['a'][0][1000]"),
    "ufunc": (lambda n: np.add if n == 2 else np.subtract, "thing(1, 1)"),
    "enum": (lambda n: enum.Enum("Token", {"PAD": n}), "thing.PAD.value"),
    "module": (lambda n: module_with(inner=module_with(value=n)), "thing.inner.value"),
    "module handed on": (lambda n: module_with(value=n), "(lambda module: module.value)(thing)"),
    "computed name": (lambda n: type("Sizes", (), {"rows_1": n}), "getattr(thing, f'rows_{1}')"),
    "base class": (lambda n: type("Sizes", (type("Base", (), {"_rows": n}),), {})(), "thing._rows"),
    "slots": (lambda n: dataclasses.make_dataclass("Sizes", ["rows"], slots=True)(n), "thing.rows"),
    "made to order": (lambda n: dataclasses.make_dataclass("Sizes", [("rows", int, n)]), "thing().rows"),
    "named tuple": (lambda n: collections.namedtuple("Pair", "a b" if n == 2 else "b a")(2, 3), "thing.a"),
    "closure": (closure, "thing()"),
    "default": (lambda n: lambda *, value=n: value, "thing()"),
    "code": (lambda n: eval(f"lambda: [x for x in (1, 2) if x in {{0, {n}}}]", {}), "thing()"),
    "cache": (lambda n: functools.cache(closure(n)), "thing()"),
    "partial": (lambda n: functools.partial(operator.add, n), "thing(1)"),
    "method of a dict": (lambda n: {1: n}.get, "thing(1)"),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_another_value_behind_a_property_gives_another_key(name):
    make, expression = HOLDERS[name]
    keys = [reach_of(plan_that_reads(expression, make(value))[0]).description for value in (2, 2, 3)]
    assert keys[0] == keys[1] != keys[2] and IN_THIS_PROCESS not in keys[0]


def cycle():
    (items := []).extend([items] * 9)
    return items


@pytest.mark.parametrize(
    ("expression", "thing"),
    [
        ("thing.groups", re.compile("(a)")),
        ("next(thing)", iter([1])),
        ("globals()['thing']", 1),
        ("thing", cycle()),
    ],
)
def test_what_cannot_be_described_is_not_stored(folder, expression, thing):
    reach = reach_of(plan_that_reads(expression, thing)[0])
    assert [cached("kernel", 1, entry(code), reach)[1] for code in (b"old", b"new")] == [b"old", b"new"]


def test_nothing_is_stored_once_a_reached_global_has_changed():
    """The compiler may still hold code that it made from the old value."""
    plan, scope = plan_that_reads("thing", 2)
    assert IN_THIS_PROCESS not in reach_of(plan).description
    for scope["thing"] in 3, 2:
        assert IN_THIS_PROCESS in reach_of(plan).description


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_left_as_it_was_found(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError), compiling(), compiling():
            raise ZeroDivisionError
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def timers():
    return [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]


def long_compile():
    """Lasts until the message is due."""
    for timer in timers():
        timer.join()
    return {}, b"code"


def test_a_terminal_is_told_of_a_long_compile_while_it_lasts(folder, monkeypatch):
    screen, terminal = os.openpty()

    def make():
        return long_compile()[0], os.read(screen, 200) if select.select([screen], [], [], 60)[0] else b""

    with open(screen, "rb"), open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        patch.setattr(notice, "_PATIENCE", 0)
        assert cached("gemm", 1, make)[1].strip() == b"numba_kernels: compiling gemm"


@pytest.mark.parametrize(("where", "lines"), [("notebook", 1), ("pipe", 0), ("nowhere", 0)])
def test_a_notebook_is_told_once_and_a_pipe_never(folder, monkeypatch, where, lines):
    stream = io.StringIO()
    monkeypatch.setattr(sys, "stderr", None if where == "nowhere" else stream)
    monkeypatch.setattr(notice, "_PATIENCE", 0)
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    if where != "notebook":
        del sys.modules["ipykernel"]
    assert cached("gemm", 1, long_compile) == cached("gemm", 1, long_compile) == ({}, b"code")
    assert stream.getvalue() == "numba_kernels: compiling gemm\n" * lines


def test_a_short_compile_says_nothing(folder, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(notice, "_PATIENCE", 60)
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    cached("gemm", 1, entry(b"code"))
    long_compile()
    assert stream.getvalue() == ""
