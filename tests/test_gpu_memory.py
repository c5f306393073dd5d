"""Whose allocator gives memory, when it is freed, and what CUDA graphs make of it."""

import gc
import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.sparse as sp
from numba import cuda
from support import capturing

import numba_kernels as nk
from numba_kernels._runtime import driver

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")


def ones(*shape):
    return torch.ones(shape, dtype=torch.float16, device="cuda")


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("has_stream", [False, True])
def test_scratch_memory_comes_from_the_arrays_allocator(monkeypatch, library, has_stream):
    x = pytest.importorskip(library).asarray(ones(33, 33))  # odd rows need copies
    torch.cuda.synchronize()
    monkeypatch.delattr(driver.Device, "take")
    result = nk.matmul(x, x, stream=torch.cuda.Stream() if has_stream else None)
    torch.cuda.synchronize()
    assert (result == 33).all()


@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_running_out_of_scratch_memory_is_pytorchs_error_too(earlier_calls):
    def gradients(length):
        q, lse = ones(1, 1, 1, 16).expand(1, 1, length, 16), ones(1, 1, 1).float().expand(1, 1, length)
        return nk.attention_backward(
            q, q, q, q, q, lse, bias=ones(1, 1), return_dbias=True, deterministic=True
        )

    for _ in range(earlier_calls):
        gradients(256)
    with pytest.raises(MemoryError, match=r"4,398,\d{3},\d{3},\d{3} bytes") as raised:
        gradients(2**20)
    assert isinstance(raised.value, torch.OutOfMemoryError)
    assert gradients(256)[0].isfinite().all()


def test_pytorch_gives_up_freed_memory_that_the_driver_needs(monkeypatch):
    """Filling the GPU would starve the tests that run beside this one, so the driver only says it is full."""
    allocate = driver.cu.cuMemAllocFromPoolAsync
    ones(2**26)
    reserved = torch.cuda.memory_reserved()

    def only_when_emptied(*args):
        if torch.cuda.memory_reserved() >= reserved:
            return driver.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return allocate(*args)

    monkeypatch.setattr(driver.cu, "cuMemAllocFromPoolAsync", only_when_emptied)
    assert nk.Csr.from_scipy(sp.eye_array(3)).to_device().to_scipy().sum() == 3


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("deleted", ["after the work", "before"])
def test_arrays_used_on_another_stream_are_freed(library, deleted):
    module, side = pytest.importorskip(library), torch.cuda.Stream()
    used = torch.cuda.memory_allocated if library == "torch" else module.get_default_memory_pool().used_bytes
    where = {"device": "cuda"} if library == "torch" else {}
    gc.collect()
    time.sleep(0.2)
    before, a = used(), module.ones((512, 512), dtype=module.float16, **where)
    torch.cuda.synchronize()
    out = nk.matmul(a, a, stream=side)
    if deleted == "after the work":
        side.synchronize()
    del a, out
    side.synchronize()
    for _ in range(100 if deleted == "before" else 0):
        time.sleep(0.05 * (used() > before))
    assert used() <= before


def test_a_gpu_without_memory_pools(monkeypatch):
    x = cuda.to_device(np.ones((33, 33), np.float16))
    nk.matmul(x, x)
    gc.collect()
    with (gpu := driver.device(0)):
        gpu.free_returned()
    monkeypatch.setattr(gpu, "_pool", None)
    monkeypatch.delattr(driver.cu, "cuMemAllocFromPoolAsync")
    assert (nk.matmul(x, x).copy_to_host() == 33).all()
    assert nk.triangle_count(sp.csr_array(np.ones((5, 5)))) == 10
    with gpu:
        gpu.free_returned()


def test_a_mask_reads_a_tensor_with_no_axes_in_each_replay():
    import numba_kernels.torch as nkt

    q, v = 0 * ones(1, 1, 8, 16), torch.arange(8.0, device="cuda").half()[:, None].repeat(1, 1, 1, 16)
    last = torch.tensor(3, device="cuda")

    def attend():
        return nkt.attention(q, q, v, mask=lambda batch, head, i, j, last: j <= last, mask_args=(last,))

    attend()
    with capturing() as graph:
        out = attend()
    for value in (2, 6):
        last.fill_(value)
        graph.replay()
        assert (out == value / 2).all()


def test_containers_may_be_collected_during_a_capture():
    gc.collect()  # freeing what other tests have left of Numba's or JAX's would spoil a capture
    x = ones(32, 32)
    containers = [
        nk.BlockedEll.from_dense(x, 16),
        nk.Csr.from_scipy(sp.eye_array(3)).to_device(),
        nk.plan_mask(ones(300, 300).bool(), (300, 300)),
    ]
    values = containers[0].values  # PyTorch's memory, which the graph's owner has to keep
    containers[0] @ x
    nk.matmul(x, x)
    time.sleep(0.2)  # until nothing else holds them
    with capturing() as graph:
        used = containers[0] @ x
        containers.clear()
        gc.collect()
        out = nk.matmul(x, x)
    others = [nk.BlockedEll(values, [[-1, -1]] * 2, (32, 32), 16) for _ in range(8)]
    graph.replay()
    assert (out == 32).all() and (used == 32).all() and not (others[0] @ x).any()


_RELEASE_DURING_A_CAPTURE = """
import threading, torch
import numba_kernels as nk
from numba_kernels._runtime import buffers

buffers._POLL_SECONDS = 3600  # the thread below does the timer's work, at a known moment
x = torch.ones(32, 32, dtype=torch.float16, device="cuda")
torch.cuda.synchronize()
held = nk.matmul(x, x, stream=(side := torch.cuda.Stream()))
(in_use,) = buffers._in_use.values()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    assert in_use._queues
    (timer := threading.Thread(target=in_use._let_go)).start()
    timer.join()
    assert not in_use._queues
    out = nk.matmul(x, x)
graph.replay()
assert (out == 32).all()
"""


def test_our_timer_does_not_spoil_a_capture():
    """In PyTorch's default mode any thread can spoil one, so this takes a process without JAX."""
    done = subprocess.run([sys.executable, "-c", _RELEASE_DURING_A_CAPTURE], text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_a_graph_that_makes_a_numba_array_can_be_launched_twice():
    x = ones(33, 33)
    of_numba = cuda.as_cuda_array(x, sync=False)
    nk.matmul(of_numba, of_numba)
    with capturing() as graph:
        out = nk.matmul(of_numba, of_numba, stream=torch.cuda.current_stream())
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        torch.cuda.synchronize()
        assert (out.copy_to_host() == 33 * value**2).all()
