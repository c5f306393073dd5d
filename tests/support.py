"""What the tests share beyond `numba_kernels.testing`."""

import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from numba_kernels import testing
from numba_kernels._compiler import toolchain_versions
from numba_kernels._runtime import Call, driver
from numba_kernels._runtime.prepared import programs
from numba_kernels._spmm import routes
from numba_kernels.testing._strategies import runnable_architectures

bfloat16 = ml_dtypes.bfloat16
HAS_GPU = driver.problem() is None
ARCHS = runnable_architectures()
needs_hopper = pytest.mark.skipif("sm_90" not in ARCHS, reason="this GPU cannot run Hopper's kernels")
archs, layouts, rngs = testing.architectures(), testing.layouts(), testing.generators()


def require_compiler():
    try:
        toolchain_versions()
    except RuntimeError as error:
        pytest.skip(str(error))


def name_of(value):
    return np.dtype(value).name if isinstance(value, type) else None


def kernels_of(trace):
    return [launch.kernel for launch in trace.launches]


forget_programs = programs.clear


@contextmanager
def replacing(owner, name, value):
    """Host code runs only when a call is prepared, so the calls that were must be forgotten."""
    forget_programs()
    with mock.patch.object(owner, name, value):
        yield
    forget_programs()


@contextmanager
def capturing(stream=None):
    """Gives a CUDA graph. Only this thread can spoil it, since an earlier test may have started XLA's."""
    torch = pytest.importorskip("torch")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        yield graph


def nsight_report(script, *metrics):
    """The script imports the package, so that must be installed or on PYTHONPATH."""
    command = ["ncu", "--clock-control=none", "--metrics", ",".join(metrics), sys.executable, script]
    done = subprocess.run(command, text=True, capture_output=True)
    if "ERR_NVGPUCTRPERM" in done.stdout:
        pytest.skip("this user may not read the GPU's counters")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def by_route(name):
    return replacing(routes, "route_of", lambda *args: name)


def multiprocessors(count):
    start = Call.__init__

    def replaced(call, *args):
        start(call, *args)
        call.multiprocessors = count

    return replacing(Call, "__init__", replaced)
