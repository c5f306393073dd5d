"""Threads, many shapes, no memory, Ctrl-C and fork."""

import gc
import itertools
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
import scipy.sparse as sp
from numba import cuda

import numba_kernels as nk
from numba_kernels._compiler import host_loops
from numba_kernels._runtime import driver


@pytest.fixture
def torch(fast_backend):
    return pytest.importorskip("torch") if fast_backend == "cuda" else None


@pytest.fixture
def place(torch):
    """Puts an array where the backend computes."""
    return (lambda array: torch.tensor(array, device="cuda")) if torch else np.asarray


def pool_bytes(which):
    name = getattr(driver.cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{which}_MEM_CURRENT")
    return int(driver.check(driver.cu.cuMemPoolGetAttribute(driver.device(0)._pool, name)))


def run(program, backend):
    environment = {**os.environ, "NUMBA_KERNELS_BACKEND": backend}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.large
def test_eight_threads_on_their_own_streams(fast_backend, torch, place):
    """All use the same shapes, and so the same prepared calls. Rows of 33 need scratch memory."""
    together = Barrier(8)

    def work(number):
        host = np.random.default_rng(number).integers(-1, 2, (20, 33, 33)).astype(np.float16)
        together.wait()
        with nk.using(fast_backend), torch.cuda.stream(torch.cuda.Stream()) if torch else nullcontext():
            xs = [place(x) for x in host]
            blocked = nk.BlockedEll.from_dense(xs[0], 16)
            found = [(nk.matmul(x, x), blocked @ x, nk.attention(x, x[:1], x[1:2])) for x in xs * 5]
            graph = sp.csr_array(abs(host[0]).astype(np.float32))
            counts = nk.masked_spgemm(graph, graph, graph, transpose_b=True)
            np.testing.assert_array_equal(counts.toarray(), ((graph @ graph.T) * graph).toarray())
            for x, results in zip([*host] * 5, found, strict=True):
                for result, expected in zip(
                    results, (x @ x, host[0] @ x, np.tile(x[1], (33, 1))), strict=True
                ):
                    np.testing.assert_array_equal(result.cpu() if torch else result, expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.slow
@pytest.mark.large
def test_changing_shapes_leave_memory_flat_and_compile_few_kernels(torch, place):
    """100,000 calls."""
    dtype, most = (np.float16, 256) if torch else (np.float32, 40)
    x, heads = place(np.ones((most, 8 * most), dtype)), place(np.ones((40, most, 64), dtype))
    blocked = nk.BlockedEll.from_dense(x[:32, :32], 16)
    calls = [
        lambda m, n, k: (nk.matmul(x[:m, : 8 * (k % 32 + 1)], x[:n, : 8 * (k % 32 + 1)].T), 8 * (k % 32 + 1)),
        lambda m, n, k: (nk.attention(heads[: k % 4 + 1, :m], *[heads[:1, :n]] * 2), 1),
        lambda m, n, k: (blocked @ x[:32, : 8 * n], 32),
    ]

    def state_after(shapes):
        for turn, shape in enumerate(shapes):
            result, expected = calls[turn % 3](*shape)
            assert turn % 500 or abs(result - expected).max() < 1e-3
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        if not torch:
            return resident, 0, host_loops._load.cache_info().currsize
        return (
            resident,
            pool_bytes("RESERVED") + torch.cuda.memory_reserved(),
            len(driver.device(0).functions),
        )

    shapes = np.random.default_rng(0).integers(1, most + 1, (2, 50_000, 3)).tolist()
    # Vectors have kernels of their own, and are too rare among the draws to be sure of coming early.
    shapes[0] += [edge for edge in itertools.product((1, 2, most), (1, 2, most), (1, 31)) for _ in calls]
    before, half, end = (np.array(state_after(part)) for part in ([], *shapes))
    host_growth, gpu_growth, late_kernels = end - half
    assert (end - before)[2] <= 20 and late_kernels == 0
    assert host_growth < 8 * 2**20 and gpu_growth <= 2 * 2**20


def test_a_result_too_large_for_the_host():
    one = np.ones((1, 1), np.float32)
    with nk.using("cpu"):
        with pytest.raises(MemoryError, match="PiB"):
            nk.matmul(np.broadcast_to(one, (2**25, 1)), np.broadcast_to(one, (1, 2**25)))
        assert nk.matmul(one, one) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "numba"])
def test_a_result_too_large_for_the_gpu(library):
    module = pytest.importorskip(library)
    column = (cuda.to_device if library == "numba" else module.asarray)(np.ones((2**20, 1), np.float32))
    with pytest.raises(MemoryError, match="4,398,046,511,104 bytes"):
        nk.matmul(column, column.reshape(1, 2**20))
    assert nk.matmul(column[:1], column[:1])[0, 0] == 1


INTERRUPTED = """
import os, signal, threading, time, numpy as np, numba_kernels as nk
signal.signal(signal.SIGINT, signal.default_int_handler)
x, caught = np.ones((16, 16), np.float32), 0
def work():
    return nk.matmul(x, x, epilogue="relu")[0, 0] + (nk.BlockedEll(x, [[0]], (16, 16), 16) @ x)[0, 0]
for delay in [0.01, 0.1, 0.1, 0.3, 0.3, 0.3] + [0.001 * n for n in range(1, 30)]:
    try:
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        timer.start()
        while timer.is_alive():
            assert work() == 32
        time.sleep(0.05)
    except KeyboardInterrupt:
        caught += 1
print(caught, work())
"""


def test_ctrl_c_while_importing_compiling_or_running(fast_backend, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_KERNELS_CACHE_DIR", str(tmp_path))
    caught, result = run(INTERRUPTED, fast_backend).split()
    assert int(caught) >= 30 and float(result) == 32  # Python drops one that lands in a finaliser


FORKING = """
import os, numpy as np, numba_kernels as nk
x = np.ones((600, 64), np.float32)
nk.attention(x, x, x)
if os.fork() == 0:
    try:
        print(round(nk.attention(x, x, x)[0, 0]))
    except RuntimeError as error:
        print(error)
    with nk.using("cpu"):
        print(round(nk.attention(x, x, x)[0, 0]))
else:
    assert os.wait()[1] == 0
    print(round(nk.attention(x, x, x)[0, 0]))
"""


def test_a_forked_child_can_use_only_the_cpu(fast_backend):
    assert run(FORKING, fast_backend).splitlines() == [
        driver.FORKED if fast_backend == "cuda" else "1",
        "1",
        "1",
    ]


@pytest.mark.gpu
def test_a_child_of_a_parent_that_used_the_gpu_through_another_library():
    program = "import os, numba.cuda; numba.cuda.to_device([1]); import numba_kernels as nk\n"
    program += "if os.fork() == 0: print(nk.info()['reason'], flush=True); os._exit(0)\nos.wait()"
    assert run(program, "").strip() == driver.FORKED
