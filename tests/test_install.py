"""Whatever is installed beside it, the package works or says how to mend that."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
from numba import cuda, float32

import numba_kernels as nk
from numba_kernels._compiler import toolchain

needs_cuda_packages = pytest.mark.skipif(not find_spec("numba_cuda"), reason="there are no CUDA packages")


def simulated_product(arch):
    with nk.using("sim", arch), nk.trace() as trace:
        assert nk.matmul(np.ones((3, 8), np.float16), np.ones((8, 8), np.float16)).tolist() == [[8] * 8] * 3
    return trace.launches[0]


@needs_cuda_packages
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])  # the second goes through link-time optimisation
def test_kernels_compile(arch):
    """It does not skip where the compiler cannot work, as the other tests of compiled code do."""
    assert simulated_product(arch).registers > 0


@needs_cuda_packages
@pytest.mark.parametrize(
    ("compiler", "linker", "package"),
    [((13, 5, 79), (13, 0), "nvidia-nvvm==13.0.*"), ((12, 9, 86), (12, 8), "nvidia-cuda-nvcc-cu12==12.8.*")],
)
def test_a_mismatch_prints_the_command_that_mends_it(monkeypatch, compiler, linker, package):
    monkeypatch.setattr(toolchain, "_nvvm_release", lambda: compiler)
    monkeypatch.setattr("cuda.bindings.nvjitlink.version", lambda: linker)
    toolchain.toolchain_versions.cache_clear()
    with pytest.raises(RuntimeError) as raised:
        _ = simulated_product("sm_80").ptx
    assert f'pip install "{package}"' in str(raised.value) == nk.info()["toolchain"]


@pytest.mark.skipif(bool(find_spec("numba_cuda")), reason="the CUDA packages are installed")
def test_without_cuda_packages_only_machine_code_is_missing():
    assert (nk.info()["backend"], nk.info()["numba-cuda"]) == ("cpu", "not installed")
    with pytest.raises(RuntimeError, match=r"CUDA compiler .* is missing"):
        _ = simulated_product("sm_90").ptx
    with pytest.raises(RuntimeError, match="packages are not installed"), nk.using("cuda"):
        pass
    assert "cuda.bindings" not in sys.modules


def test_a_kernel_of_ones_own_runs_on_the_simulator():
    @cuda.jit
    def kernel(x):
        shared, thread = cuda.shared.array(32, float32), cuda.threadIdx.x
        shared[thread] = nk.device.warp_sum(x[thread]) + thread
        cuda.syncthreads()
        x[thread] = shared[31 - thread]

    nk.simulate(kernel)[1, 32](x := np.ones(32, np.float32))
    assert x.tolist() == list(range(63, 31, -1))
