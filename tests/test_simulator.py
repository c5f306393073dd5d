import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from numba import cuda, float32
from support import nsight_report, replacing

import numba_kernels as nk
from numba_kernels import device, ptx
from numba_kernels._gemm import costs_sm90
from numba_kernels._simulator.language import numba_api
from numba_kernels._simulator.sites import site_of
from numba_kernels._simulator.threads import Thread
from numba_kernels._spgemm import config as spgemm_config
from numba_kernels._spmm import routes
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

    with pytest.raises(
        nk.SimulationError, match=r"deadlock.*threads 0-39 wait at .*syncthreads.*threads 40-63 have returned"
    ):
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
        ("fence_proxy_async", "no fence.proxy.async"),
        ("syncwarp", "race"),
        ("tma_store_wait", "tensor store"),
        ("mbarrier_arrive", "deadlock"),
        ("syncthreads", "after its initialisation"),
    ],
)
def test_the_hopper_kernel_without_an_instruction_fails(monkeypatch, instruction, message):
    for module in ptx, ptx.warpgroups, numba_api.cuda:
        if hasattr(module, instruction):
            monkeypatch.setattr(module, instruction, lambda *args: None)
    monkeypatch.setattr(costs_sm90, "choose", lambda *args: costs_sm90.Choice(64, 32, 1, 1))
    with nk.using("sim", "sm_90"), pytest.raises(nk.SimulationError, match=message):
        nk.matmul(np.ones((64, 1280), np.float16), np.ones((1280, 32), np.float16))


@pytest.mark.parametrize("configuration", [(0, 32), (1, 2048), ((1, 1, 1, 1), 32), (1, 32, 0, 2**20)])
def test_bad_launches(configuration):
    with pytest.raises(ValueError, match=r"expected|shared memory"):
        nk.simulate(reverser("all"))[configuration](np.zeros(64, np.float32))


TILE = nk.layout.Swizzled(16, 16, "float16")


def fetcher(fault):
    @cuda.jit
    def kernel(source, out):
        tile, thread = device.shared_tile(TILE), cuda.threadIdx.x
        if fault != "unwritten":
            device.fetch_tile(tile, source, 0, 0)
        device.commit_fetches()
        if fault != "no wait":
            device.wait_fetches(0)
        if fault != "no barrier":
            cuda.syncthreads()
        out[thread] = tile[thread % 16 + (fault == "past the tile"), 3]

    return kernel


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unwritten", "read of unwritten shared memory"),
        ("no wait", r"read meets the asynchronous copy by thread \d+ at .*fetch_tile.* was not waited for"),
        ("no barrier", r"race on shared memory.* by thread \d+ at "),
        ("past the tile", "out of bounds: the tile's row is 16"),
    ],
)
def test_faults_name_the_users_line_and_the_threads(fault, message):
    with pytest.raises(nk.SimulationError, match=message) as caught:
        nk.simulate(fetcher(fault))[1, 64](np.ones((16, 16), np.float16), np.zeros(64))
    assert re.search(
        r"\(thread \d+ of block \(0, 0, 0\), at .*test_simulator.py, line \d+, `", str(caught.value)
    )
    assert "numba_kernels/device" not in str(caught.value) and "out[thread] = tile[" in str(caught.value)


def test_half_a_written_word_is_unwritten():
    @cuda.jit
    def kernel(out):
        cuda.shared.array(0, np.int16)[0] = 1
        out[0] = cuda.shared.array(0, np.int32)[0]

    with pytest.raises(nk.SimulationError, match="unwritten"):
        nk.simulate(kernel)[1, 1, 0, 4](np.zeros(1))


def test_print_and_breakpoint(tmp_path):
    (script := tmp_path / "debugged.py").write_text(
        "import numba_kernels as nk\n"
        "from numba import cuda\n"
        "@cuda.jit\n"
        "def kernel():\n"
        "    mine = 10 * cuda.threadIdx.x\n"
        "    if mine == 30:\n"
        "        breakpoint()\n"
        "    cuda.syncthreads()\n"
        "    if mine == 20:\n"
        "        print('printed', mine)\n"
        "nk.simulate(kernel)[1, 4]()\n"
    )
    commands = "p 'paused', mine + cuda.blockDim.x\nnext\ncontinue\n"
    done = subprocess.run(
        [sys.executable, script], input=commands, text=True, capture_output=True, check=True
    )
    assert "('paused', 34)" in done.stdout and "printed 20" in done.stdout


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


def attention(queries, dtype=np.float16):
    return lambda: nk.attention(ones(queries, 64, dtype=dtype), *[ones(130, 64, dtype=dtype)] * 2)


def attention_backward():
    x = ones(40, 64)
    nk.attention_backward(x, x, x, x, x, ones(40, dtype=np.float32))


def spmm(route, size, slots, cols=24, dtype=np.float16):
    def call():
        a = nk.BlockedEll(ones(size, size * slots, dtype=dtype), [range(slots)], (size, size * slots), size)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(routes, "route_of", lambda *args: route)
            a @ ones(size * slots, cols, dtype=dtype)

    return call


@replacing(spgemm_config, "SMALL", 0)
def masked():
    a, b = sp.csr_array(ones(1, 60, dtype=float)), sp.csr_array(ones(20, 60, dtype=float))
    nk.masked_spgemm(a, b, sp.csr_array(ones(1, 20, dtype=float)), transpose_b=True)


def sddmm():
    nk.sddmm(nk.BlockedEll.from_dense(np.eye(16), 16), ones(16, 16), ones(16, 16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "arch", "call", "removed"),
    [
        ("gemm_mma", "sm_80", lambda: nk.matmul(ones(16, 16), ones(16, 16)), 0),
        ("gemm_fma", "sm_80", lambda: nk.matmul(*[ones(8, 8, dtype=np.float32)] * 2), "cp_async_wait"),
        ("gemv_across", "sm_80", lambda: nk.matmul(ones(16, dtype=float), ones(16, 256, dtype=float)), 0),
        *(
            ("gemm_small", "sm_80", lambda: nk.matmul(*[ones(256, 3, 3, dtype=float)] * 2), cut)
            for cut in ("cp_async_wait", 0, 2)
        ),
        ("attention_mma", "sm_80", attention(70), 0),
        ("attention_mma", "sm_80", attention(70), "cp_async_wait"),
        ("attention_few_queries", "sm_80", attention(1), -1),
        ("attention_wgmma", "sm_90", attention(130), "mbarrier_wait"),
        *(("attention_backward_mma", "sm_80", attention_backward, cut) for cut in ("cp_async_wait", 2)),
        ("attention_backward_wgmma", "sm_90", attention_backward, "mbarrier_wait"),
        ("spmm_mma", "sm_80", spmm("mma", 8, 2), 0),
        ("spmm_wgmma", "sm_90", spmm("wgmma", 16, 2), "mbarrier_wait"),
        ("spmm_wgmma", "sm_90", spmm("wgmma", 16, 2), "bar_sync"),
        *(
            ("spmm_spread", "sm_90", spmm("spread", 16, 2), cut)
            for cut in ("mbarrier_wait", "fence_proxy_async")
        ),
        *(("spmm_stream", "sm_90", spmm("stream", size, 2), "cp_async_wait") for size in (8, 16)),
        ("spmm_subwarps", "sm_80", spmm("subwarps", 1, 200, 1, np.float32), 0),
        *(("sddmm_tiles", "sm_80", sddmm, cut) for cut in ("cp_async_wait", -2, -1)),
        ("sddmm_wgmma", "sm_90", sddmm, "mbarrier_wait"),
        *(("masked_hash", "sm_80", masked, barrier) for barrier in (0, 1)),
        ("deal_digits", "sm_80", lambda: nk.Csr(sp.csr_array(ones(1, 289, dtype=float))).T, 1),
    ],
    ids=lambda value: "" if callable(value) else str(value),
)
def test_each_kernel_family_without_a_barrier_or_a_wait_fails(monkeypatch, kernel, arch, call, removed):
    """A number removes that one of the kernel's block-wide barriers; a name, that instruction."""
    wait, sites, skipped = getattr(ptx, str(removed), None), [], []

    def is_in_kernel():
        frame = sys._getframe()
        while frame and frame.f_code.co_name != kernel:
            frame = frame.f_back
        return frame is not None

    def replaced(thread):
        site = site_of(sys._getframe(1))
        if is_in_kernel() and site not in sites:
            sites.append(site)
        if site not in skipped:
            thread.block.barrier(site, len(thread.block.threads)).wait(thread)

    with nk.using("sim", arch):
        if wait:
            monkeypatch.setattr(ptx, removed, lambda *args: None if is_in_kernel() else wait(*args))
        else:
            monkeypatch.setattr(Thread, "barrier", replaced)
            call()
            skipped.append(sites[removed])
        with pytest.raises(nk.SimulationError, match=r"race|unwritten|deadlock|within one phase"):
            call()


BANKS = """
import sys
import numpy as np
import numba_kernels as nk
from numba import cuda
from numba_kernels import device

def reader(layout):
    @cuda.jit
    def kernel(out):
        tile, a = device.shared_tile(layout), device.register_array((1, 4), "float32")
        for row in range(16):
            tile[row, cuda.threadIdx.x] = out[row, cuda.threadIdx.x]
        cuda.syncthreads()
        device.load_a(a, tile, 0, 8)
        for i in device.static_range(4):
            out[i, cuda.threadIdx.x] = a[0, i]
    return kernel

kernels = [reader(nk.layout.Swizzled(16, 32, "float32")), reader(nk.layout.Padded(16, 32, "float32", 0))]
"""


@pytest.fixture
def readers(tmp_path):
    """Kernels that read a fragment from a swizzled tile, and from a plain one."""
    (script := tmp_path / "banks.py").write_text(BANKS)
    with nk.trace() as trace:
        for kernel in runpy.run_path(str(script))["kernels"]:
            nk.simulate(kernel)[1, 32](np.ones((16, 32), np.float32))
    return script, trace.launches


def test_bank_conflicts_are_counted_by_the_users_line(readers):
    swizzled, plain = readers[1]
    assert (swizzled.bank_conflicts, swizzled.bank_conflicts_by_line) == (0, {})
    assert {line.text: n for line, n in plain.bank_conflicts_by_line.items()} == {
        "device.load_a(a, tile, 0, 8)": 28
    }


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.skipif(not shutil.which("ncu"), reason="Nsight Compute is not installed")
def test_bank_conflicts_are_those_that_nsight_compute_counts(readers):
    script, launches = readers
    script.write_text(BANKS + "for kernel in kernels: kernel[1, 32](np.ones((16, 32), np.float32))")
    metric = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
    report = nsight_report(script, metric)
    assert [int(n) for n in re.findall(rf"{metric}\s+(\d+)", report)] == [
        one.bank_conflicts for one in launches
    ]
