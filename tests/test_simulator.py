import numpy as np
import pytest
from numba import cuda, float32

import numba_kernels as nk
from numba_kernels import ptx
from numba_kernels._gemm import hopper_plan
from numba_kernels.device import _pipeline


def reverser(barrier, reach=63):
    @cuda.jit
    def kernel(values):
        tile, thread = cuda.shared.array(64, float32), cuda.threadIdx.x
        tile[thread] = values[thread]
        if barrier == "all" or (barrier == "some" and thread < 40):
            cuda.syncthreads()
        if barrier == "warp":
            cuda.syncwarp()
        values[thread] = tile[reach - thread]

    return kernel


def test_shared_memory_and_a_barrier(run_kernel):
    values = np.arange(64, dtype=np.float32)
    run_kernel(reverser("all"))[1, 64](values)
    assert values.tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize(
    ("kernel", "size", "message"),
    [
        (reverser("none"), 64, "race on shared memory"),
        (reverser("warp"), 64, "race on shared memory"),
        (reverser("all", reach=64), 64, "out of bounds"),
        (reverser("all"), 63, "out of bounds"),
    ],
)
def test_bugs_are_reported_with_their_line(kernel, size, message):
    with pytest.raises(nk.SimulationError, match=rf"{message}.*test_simulator.py, line \d+"):
        nk.simulate(kernel)[1, 64](np.zeros(size, np.float32))


def test_a_barrier_that_some_threads_skip():
    @cuda.jit
    def kernel():
        if cuda.threadIdx.x < 40:
            cuda.syncthreads()

    with pytest.raises(nk.SimulationError, match=r"deadlock.*40 threads.*24 threads"):
        nk.simulate(kernel)[1, 64]()


def test_a_warp_barrier_orders_one_warp():
    values = np.arange(32, dtype=np.float32)
    nk.simulate(reverser("warp", reach=31))[1, 32](values)
    assert values.tolist() == list(range(31, -1, -1))


def test_warp_operations_atomics_and_grids(run_kernel):
    @cuda.jit
    def kernel(sums, votes):
        x, y = cuda.grid(2)
        value = x + 100 * y
        for distance in (16, 8, 4, 2, 1):
            value += cuda.shfl_down_sync(0xFFFFFFFF, value, distance)
        odd = cuda.popc(cuda.ballot_sync(0xFFFFFFFF, x % 2 == 1))
        if cuda.laneid == 0:
            cuda.atomic.add(sums, y, value)
            cuda.atomic.add(votes, 0, odd)

    sums, votes = np.zeros(2, np.int64), np.zeros(1, np.int64)
    run_kernel(kernel)[(2, 1), (32, 2)](sums, votes)
    assert (sums.tolist(), votes[0]) == ([2016, 8416], 64)


@pytest.mark.parametrize(("stride", "conflicts"), [(1, 0), (32, 31)])
def test_bank_conflicts_are_counted(stride, conflicts):
    @cuda.jit
    def kernel():
        cuda.shared.array(1024, float32)[cuda.threadIdx.x * stride] = 1

    with nk.trace() as trace:
        nk.simulate(kernel)[1, 32]()
    assert trace.launches[0].bank_conflicts == conflicts


def test_a_shipped_kernel_without_its_wait_fails(monkeypatch):
    monkeypatch.setattr(_pipeline, "wait_fetches", lambda pending: None)
    a = np.ones((16, 16), np.float16)
    with nk.using("sim", "sm_80"), pytest.raises(nk.SimulationError, match="not waited for"):
        nk.matmul(a, a)


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ("mbarrier_wait", "race|more within one phase"),
        ("wgmma_wait", "meets the wgmma"),
        ("wgmma_fence", "no wgmma.fence"),
        ("fence_async", "no fence.proxy.async"),
        ("warp_barrier", "race"),
        ("wait_stores", "tensor store"),
        ("mbarrier_arrive", "deadlock"),
        ("barrier", "after its initialisation"),
    ],
)
def test_the_hopper_kernel_without_an_instruction_fails(monkeypatch, instruction, message):
    monkeypatch.setattr(ptx, instruction, lambda *args: None)
    monkeypatch.setattr(hopper_plan, "choose", lambda *args: hopper_plan.Choice(64, 32, 1, 1))
    with nk.using("sim", "sm_90"), pytest.raises(nk.SimulationError, match=message):
        nk.matmul(np.ones((64, 1024), np.float16), np.ones((1024, 32), np.float16))


@pytest.mark.parametrize("configuration", [(0, 32), (1, 2048), ((1, 1, 1, 1), 32), (1, 32, 0, 2**20)])
def test_bad_launches(configuration):
    with pytest.raises(ValueError, match=r"expected|shared memory"):
        nk.simulate(reverser("all"))[configuration](np.zeros(64, np.float32))
