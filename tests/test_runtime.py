"""Backends, traces, `info` and the command line."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import HAS_GPU

import numba_kernels as nk
from numba_kernels import __main__ as command
from numba_kernels._runtime import driver, settings

ONE = np.ones((1, 1), np.float16)


def launch():
    with nk.trace() as trace:
        nk.matmul(ONE, ONE)
    return trace.launches[-1]


def test_using_nests():
    with nk.using("sim", "sm_75"):
        with nk.using("cpu"):
            assert launch().backend == "cpu"
        with nk.using(arch="sm_80"):
            assert "cp.async" in launch().instructions
        assert "cp.async" not in launch().instructions


def test_using_and_trace_are_local_to_the_thread(monkeypatch):
    monkeypatch.setenv("NUMBA_KERNELS_BACKEND", "cpu")
    with nk.using("sim"), nk.trace() as trace, ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result().backend == "cpu"
    assert not trace.launches


def test_a_launch_is_described(kernel_backend):
    with nk.using(arch="sm_80"):
        found = launch()
    assert (found.kernel, found.backend, found.grid, found.block) == (
        "gemm_mma",
        kernel_backend,
        (1, 1, 1),
        (128, 1, 1),
    )
    assert found.shared_bytes > 0


@pytest.mark.parametrize("arguments", [{"backend": "gpu"}, {"arch": "sm_70"}, {"arch": 90}])
def test_using_refuses_unknown_names(arguments):
    with pytest.raises(ValueError, match="expected"), nk.using(**arguments):
        pass


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_cuda_without_a_gpu_says_what_is_missing():
    with pytest.raises(RuntimeError, match=r"not available: .+"), nk.using("cuda"):
        pass


def test_an_unusable_gpu_gives_one_warning(monkeypatch):
    monkeypatch.delenv("NUMBA_KERNELS_BACKEND", raising=False)
    monkeypatch.setattr(driver, "problem", lambda: driver.Problem("the driver is too old", True))
    settings._detected_backend.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="too old") as warned:
            assert [launch().backend, launch().backend] == ["cpu", "cpu"]
        assert len(warned) == 1
    finally:
        settings._detected_backend.cache_clear()


def test_each_gpu_is_judged_for_itself(monkeypatch):
    cards = [SimpleNamespace(ordinal=0, problem="it is sm_61"), SimpleNamespace(ordinal=1, problem=None)]
    calls = SimpleNamespace(cuCtxGetDevice=lambda: (0, 0), cuDeviceGetCount=lambda: (0, 2))
    calls.CUresult = SimpleNamespace(CUDA_ERROR_OUT_OF_MEMORY=2)
    monkeypatch.setattr(driver, "cu", calls)
    monkeypatch.setattr(driver, "device", cards.__getitem__)
    monkeypatch.setattr(driver, "problem", lambda: None)
    monkeypatch.setattr(settings, "_detected_backend", lambda: ("cuda", ""))
    monkeypatch.delenv("NUMBA_KERNELS_BACKEND", raising=False)
    assert driver.default_device() is cards[1] and settings.backend_for(cards[1]) == "cuda"
    with pytest.warns(RuntimeWarning, match="on the CPU: it is sm_61"):
        assert settings.backend_for(cards[0]) == "cpu"
    with nk.using("cuda"), pytest.raises(RuntimeError, match="on GPU 0: it is sm_61"):
        settings.backend_for(cards[0])


def test_info(monkeypatch):
    monkeypatch.setenv("NUMBA_KERNELS_BACKEND", "sim")
    monkeypatch.setenv("NUMBA_KERNELS_CACHE_DIR", "<folder>")
    info = nk.info()
    assert (info["backend"], info["numpy"]) == ("sim", np.__version__)
    assert "NUMBA_KERNELS_BACKEND" in str(info)
    assert "&lt;folder&gt;" in info._repr_html_()


def run_command(backend, *arguments):
    environment = {**os.environ, "NUMBA_KERNELS_BACKEND": backend}
    return subprocess.run(
        [sys.executable, "-m", "numba_kernels", *arguments], env=environment, capture_output=True, text=True
    )


def test_the_command_runs_every_operation(fast_backend):
    done = run_command(fast_backend)
    lines = [line for line in done.stdout.splitlines() if line.endswith("ok") and fast_backend in line]
    assert done.returncode == 0, done.stderr
    assert [line.split()[0].rstrip(",") for line in lines] == [
        "matmul",
        "attention",
        "spmm",
        "masked_spgemm",
        "triangle_count",
    ]


def test_the_command_takes_a_file(tmp_path):
    (tmp_path / "edges.csv").write_text("from,to\n1,2\n2,3\n3,1\n")
    done = run_command("cpu", tmp_path / "edges.csv")
    assert done.returncode == 0 and "triangle_count = 1 " in done.stdout
    done = run_command("cpu", tmp_path / "absent.csv")
    assert done.returncode == 2 and "absent.csv" in done.stderr and "Traceback" not in done.stderr


def test_the_command_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["numba_kernels"])
    monkeypatch.setattr(nk, "matmul", lambda a, b: np.full_like(a, np.nan))
    with nk.using("cpu"):
        assert command.main() == 1
    assert capsys.readouterr().out.count("WRONG") == 1


def test_importing_starts_no_gpu_and_loads_no_optional_library():
    program = """
import sys, numba_kernels as nk
assert not {"scipy.sparse", "scipy.special"} & set(sys.modules)
for name in nk.__all__:
    getattr(nk, name)
assert not {"torch", "dask", "cupy", "jax", "hypothesis", "matplotlib"} & set(sys.modules)
if "libcuda.so" in open("/proc/self/maps").read():
    from cuda.bindings import driver
    assert driver.cuCtxGetCurrent()[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    assert set(nk.__all__) <= set(dir(nk)) and not hasattr(nk, "absent")
