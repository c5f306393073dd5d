import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from numba_kernels._compiler.cache import cached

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
