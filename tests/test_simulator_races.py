"""What the simulator says about memory: races, stray indices, and what a trace counts."""

import re
import runpy
import shutil
import warnings

import numpy as np
import pytest
from numba import cuda
from support import nsight_report

import numba_kernels as nk
from numba_kernels import device, ptx
from numba_kernels._runtime import Call


@cuda.jit
def histogram(x, h):
    i = cuda.grid(1)
    if x[i] >= 0:
        h[x[i]] += 1


@pytest.mark.parametrize(("other", "block"), [(1, 0), (40, 0), (64, 1)], ids=["lanes", "warps", "blocks"])
def test_a_histogram_without_atomics(other, block):
    x = np.full(128, -1)
    x[[0, other]] = 5
    with pytest.raises(nk.SimulationError, match=r"race on global memory at h\[5\].*atomic") as caught:
        nk.simulate(histogram)[2, 64](x, np.zeros(8, int))
    assert f"(thread {other % 64} of block ({block}, 0, 0), at " in str(caught.value)
    assert "`h[x[i]] += 1`" in str(caught.value)
    nk.simulate(histogram, allow_global_races=True)[2, 64](x, np.zeros(8, int))


def test_storing_one_value_is_no_race_and_storing_two_is():
    @cuda.jit
    def kernel(values, flag, out, in_shared):
        i, shared = cuda.grid(1), cuda.shared.array(1, np.float64)
        target = shared if in_shared else flag
        target[0] = values[i]
        out[i] = target[0]

    for in_shared, name in ((False, "global memory at flag"), (True, "shared memory at shared")):
        values, out = np.full(80, np.nan), np.zeros(80)
        nk.simulate(kernel)[2, 40](values, np.zeros(1), out, in_shared)
        assert np.isnan(out).all()
        values[77] = 1
        with pytest.raises(nk.SimulationError, match=rf"race on {name}\[0\]"):
            nk.simulate(kernel)[2, 40](values, np.zeros(1), out, in_shared)


def test_a_barrier_orders_one_block_only_and_views_are_the_same_memory():
    @cuda.jit
    def shift(source, target):
        i = cuda.grid(1)
        value = source[i, 1]
        cuda.syncthreads()
        target[i, 1] = value

    x = np.arange(130.0).reshape(65, 2)
    nk.simulate(shift)[1, 64](x[1:], x)
    assert x[:64, 1].tolist() == list(range(3, 130, 2))
    with pytest.raises(nk.SimulationError, match=r"at source\[31, 1\].*nothing orders the two blocks"):
        nk.simulate(shift)[2, 32](x[1:], x)


@cuda.jit
def last_block_adds_up(partial, counter, fence):
    """Thread 1 writes and fences, and thread 0 counts the block in."""
    is_last = cuda.shared.array(1, np.bool_)
    if cuda.threadIdx.x == 1:
        partial[cuda.blockIdx.x] = cuda.blockIdx.x + 1
        if fence == 2:
            cuda.threadfence()
        elif fence == 1:
            cuda.threadfence_block()
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        is_last[0] = cuda.atomic.add(counter, 0, 1) == cuda.gridDim.x - 1
    cuda.syncthreads()
    if is_last[0] and cuda.threadIdx.x == 2:
        total = 0
        for value in partial:
            total += value
        partial[0] = total


def test_a_fence_and_an_atomic_order_blocks(run_kernel):
    run_kernel(last_block_adds_up)[5, 3](partial := np.zeros(5, int), np.zeros(1, np.int32), 2)
    assert partial[0] == 15


@pytest.mark.parametrize("fence", [0, 1], ids=["no fence", "a block's fence"])
def test_an_atomic_alone_does_not(fence):
    with pytest.raises(nk.SimulationError, match=r"race on global memory at partial\[0\]"):
        nk.simulate(last_block_adds_up)[5, 3](np.zeros(5, int), np.zeros(1, np.int32), fence)


def test_a_lock():
    @cuda.jit
    def kernel(lock, total, is_fenced):
        while cuda.atomic.compare_and_swap(lock, 0, 1):
            pass
        cuda.threadfence()
        total[0] += 1
        if is_fenced:
            cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)

    nk.simulate(kernel)[3, 40](np.zeros(1, np.int32), total := np.zeros(1), True)
    assert total[0] == 120
    with pytest.raises(nk.SimulationError, match=r"race on global memory at total\[0\]"):
        nk.simulate(kernel)[1, 2](np.zeros(1, np.int32), total, False)


def test_reading_a_sum_that_others_still_add_to():
    @cuda.jit
    def kernel(total, out):
        cuda.atomic.add(total, 0, 1)
        cuda.syncthreads()
        out[cuda.grid(1)] = total[0]

    nk.simulate(kernel)[1, 4](np.zeros(1), np.zeros(8))
    with pytest.raises(nk.SimulationError, match="atomic update meets the read"):
        nk.simulate(kernel)[2, 4](np.zeros(1), np.zeros(8))


def test_waiting_for_a_later_block():
    @cuda.jit
    def kernel(flag, x, is_atomic):
        if cuda.blockIdx.x == 2:
            x[0] = 7
            cuda.threadfence()
            cuda.atomic.exch(flag, 0, 1)
        else:
            while (cuda.atomic.add(flag, 0, 0) if is_atomic else flag[0]) == 0:
                pass
            x[1 + cuda.blockIdx.x] = x[0]

    nk.simulate(kernel)[3, 1](np.zeros(1, np.int32), x := np.zeros(3), True)
    assert x.tolist() == [7, 7, 7]
    with pytest.raises(nk.SimulationError, match="race on global memory"):
        nk.simulate(kernel)[3, 1](np.zeros(1, np.int32), x, False)
    with pytest.raises(nk.SimulationError, match=r"deadlock.*only poll"):
        nk.simulate(kernel)[1, 1](np.zeros(1, np.int32), x, True)


@pytest.mark.parametrize("is_relaxed", [True, False])
def test_pointers_race_unless_they_are_relaxed(is_relaxed):
    @cuda.jit
    def kernel(cells):
        if is_relaxed:
            ptx.store_relaxed(cells + 1, max(ptx.load_relaxed(cells + 1), cuda.threadIdx.x))
        else:
            cells[1] = max(cells[1], cuda.threadIdx.x)

    def launch():
        with nk.using("sim"), Call(None) as call:
            call.launch(kernel, (call.zeros(2, np.dtype(np.int32)),), 1, 2)

    if is_relaxed:
        launch()
    else:
        with pytest.raises(nk.SimulationError, match=r"race on global memory at cells\[1\]"):
            launch()


def test_tma_meets_another_blocks_store():
    layout, plan = nk.layout.Swizzled(8, 16, "float32"), device.SharedPlan()
    tiles, ring = plan.tiles(layout, 1), plan.ring(1, consumer_warps=1)

    @cuda.jit
    def kernel(tensor, x, row):
        ring.start()
        if cuda.threadIdx.x == 0 and cuda.blockIdx.x == 0:
            tensor.load(tiles.at(0), 0, 0, ring.acquire(0, layout.nbytes))
            ring.wait(0)
        elif cuda.threadIdx.x == 0:
            x[row, 3] = 1

    x = np.zeros((16, 16), np.float32)
    with nk.using("sim", "sm_90"):
        device.launch(kernel, 2, 32, device.tma_tensor(x, layout), x, 8, shared_bytes=plan.nbytes)
        with pytest.raises(nk.SimulationError, match=r"race on global memory at \S+7, 3\]"):
            device.launch(kernel, 2, 32, device.tma_tensor(x, layout), x, 7, shared_bytes=plan.nbytes)


@cuda.jit
def tile_loop(x, out, missing):
    tile, t, total = cuda.shared.array((2, 32), np.float64), cuda.threadIdx.x, 0.0
    for turn in range(2):
        tile[t // 32, t % 32] = x[turn, t]
        if missing != 1:
            cuda.syncthreads()
        total += tile[1 - t // 32, t % 32]
        if missing != 2:
            cuda.syncthreads()
    out[t] = total


@pytest.mark.parametrize("missing", [1, 2])
def test_a_missing_barrier_is_told_where_it_belongs(missing):
    write, read = (tile_loop.py_func.__code__.co_firstlineno + n for n in (4, 7))
    with pytest.raises(nk.SimulationError, match=r"race on shared memory at tile\[[01], \d+\]") as caught:
        nk.simulate(tile_loop)[1, 64](np.ones((2, 64)), np.zeros(64), missing)
    message, (first, second) = str(caught.value), (write, read) if missing == 1 else (read, write)
    assert f"one belongs after line {first} and before line {second}" in message
    assert "= x[turn, t]`" in message and "`total += tile[" in message


def test_an_index_that_is_sometimes_negative_wraps_and_warns():
    @cuda.jit
    def kernel(x, out, first):
        s, t = cuda.shared.array(4, np.float64), cuda.threadIdx.x
        s[t] = x[t, -1] + x[-1, 0]
        cuda.syncthreads()
        if t >= first:
            out[t] = s[t - 1] + s[t]

    x, out = np.array([[0, 1], [0, 2], [0, 4], [0, 8.0]]), np.zeros(4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nk.simulate(kernel)[1, 4](x, out, 1)
    with pytest.warns(RuntimeWarning, match=r"s\[-1\] in thread 0 ") as caught:
        nk.simulate(kernel)[1, 4](x, out, 0)
    assert out.tolist() == [9, 3, 6, 12]
    assert [one.lineno for one in caught] == [kernel.py_func.__code__.co_firstlineno + 6]
    with pytest.raises(nk.SimulationError, match=r"bounds: x\[3, -1\], where the shape is \(3, 2\)"):
        nk.simulate(kernel)[1, 4](x[:3], out, 0)


COPIES = """
import numpy as np
from numba import cuda

@cuda.jit
def copy(source, target, stride, offset):
    i = cuda.grid(1)
    value = source[i * stride + offset]
    target[i] = value

def launch_all(run):
    for stride, offset in (1, 0), (2, 0), (32, 0), (1, 1), (0, 0):
        run(copy)[2, 64](np.ones(4096, np.float32), np.zeros(128, np.float32), stride, offset)
"""


@pytest.fixture
def copies(tmp_path):
    (script := tmp_path / "copies.py").write_text(COPIES)
    with nk.trace() as trace:
        runpy.run_path(str(script))["launch_all"](nk.simulate)
    return script, trace.launches


def test_sectors_are_counted_by_line_and_instructions_by_the_warp(copies):
    launches = copies[1]
    assert [launch.extra_sectors for launch in launches] == [0, 4 * 4, 4 * 28, 4 * 1, 0]
    assert [line.text for line in launches[2].extra_sectors_by_line] == [
        "value = source[i * stride + offset]"
    ]
    assert all(launch.instructions == {"ld.global": 4, "st.global": 4} for launch in launches)


def test_a_trace_has_static_shared_memory_and_each_warps_barriers():
    with nk.trace() as trace:
        nk.simulate(tile_loop)[1, 64, 0, 48](np.ones((2, 64)), np.zeros(64), 0)
    launch = trace.launches[0]
    assert (launch.static_shared_bytes, launch.shared_bytes) == (512, 48)
    assert launch.instructions == {
        "ld.global": 4,
        "st.shared": 4,
        "ld.shared": 4,
        "bar.sync": 8,
        "st.global": 2,
    }


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.skipif(not shutil.which("ncu"), reason="Nsight Compute is not installed")
def test_requests_and_sectors_are_those_that_nsight_compute_counts(copies):
    script, launches = copies
    script.write_text(f"import numba_kernels\n{COPIES}\nlaunch_all(lambda kernel: kernel)")
    metrics = [
        f"l1tex__t_{what}_pipe_lsu_mem_global_op_{op}.sum"
        for what in ("requests", "sectors")
        for op in ("ld", "st")
    ]
    report = nsight_report(script, *metrics)
    loads, stores, loaded, stored = (np.array(re.findall(rf"{m}\D+(\d+)", report), int) for m in metrics)
    assert loads.tolist() == [launch.instructions["ld.global"] for launch in launches]
    assert stores.tolist() == [launch.instructions["st.global"] for launch in launches]
    fewest = np.array([16, 16, 16, 16, 4]) + 16
    assert (loaded + stored - fewest).tolist() == [launch.extra_sectors for launch in launches]
