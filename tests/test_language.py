"""Device functions, structs, static values and shared arrays in a user's kernel, under both launchers."""

from dataclasses import dataclass

import numpy as np
import pytest
from numba import cuda
from support import require_compiler

import numba_kernels as nk
from numba_kernels import device as dv
from numba_kernels import ptx
from numba_kernels.layout import Padded, Swizzled


@pytest.fixture(params=["numba's", "ours"])
def launcher(request):
    return request.param


@pytest.fixture
def run(launcher, run_kernel, kernel_backend):
    """Runs one block, and gives its PTX if the launch was traced."""

    def run(kernel, threads, *args, shared_bytes=0):
        with nk.trace() as trace:
            if launcher == "ours":
                dv.launch(kernel, 1, threads, *args, shared_bytes=shared_bytes)
            else:
                run_kernel(kernel)[1, threads, 0, shared_bytes](*args)
        require_compiler()
        return "".join(launch.ptx for launch in trace.launches)

    return run


def test_a_jitted_helper_follows_the_launcher_and_a_device_function_does_not(run, launcher):
    helper = cuda.jit(device=True)(lambda x: x * 0.1)
    always_numpy = dv.device_function(lambda x: x * 0.1)
    through = dv.device_function(lambda x: helper(x))

    @cuda.jit
    def kernel(x, out):
        out[0], out[1], out[2], out[3] = x[0] * 0.1, helper(x[0]), through(x[0]), always_numpy(x[0])

    code = run(kernel, 1, np.full(1, 3, np.float32), out := np.zeros(4))
    narrow = float(np.float32(3) * np.float32(0.1))
    assert out.tolist() == [narrow if launcher == "ours" else 3 * 0.1] * 3 + [narrow]
    assert not code or (("mul.f64" in code) == (launcher != "ours") and "mul.f32" in code)


@cuda.jit(device=True)
def factorial(n):
    if n < 2:
        return 1
    return n * factorial(n - 1)


def test_a_helper_may_call_itself(run):
    @cuda.jit
    def kernel(n, out):
        out[0] = factorial(n[0])

    run(kernel, 1, np.full(1, 15), out := np.zeros(1, np.int64))
    assert out[0] == 1_307_674_368_000


@dv.static
@dataclass(frozen=True)
class Rotation:
    by: int

    def source(self):
        return (cuda.threadIdx.x + self.by) % cuda.blockDim.x


ROTATION = Rotation(3)


@dv.struct
class Exchange:
    slots: object

    def take(self, value):
        self.slots[cuda.threadIdx.x] = value
        cuda.syncthreads()
        return self.slots[ROTATION.source()]


@dv.device_function
def rotated(shared, value):
    return Exchange(ptx.shared_pointer(shared, np.int32)).take(value + cuda.blockIdx.x)


@pytest.mark.parametrize("length", [0, 64], ids=["dynamic", "static"])
def test_numbas_names_work_in_device_functions_and_methods(run, length):
    @cuda.jit
    def kernel(out):
        shared = cuda.shared.array(length, np.int32)
        out[cuda.grid(1)] = rotated(shared, cuda.threadIdx.x) + 100 * shared[1]

    run(kernel, 64, out := np.zeros(64, np.int32), shared_bytes=0 if length else 256)
    np.testing.assert_array_equal(out, np.roll(np.arange(64), -3) + 100)


LAYOUT = Swizzled(16, 16, "float32")


@pytest.mark.parametrize("nbytes", [0, 3072], ids=["dynamic", "static"])
def test_tiles_lie_over_a_shared_array(run, nbytes):
    memory = dv.SharedPlan()
    memory.tiles(LAYOUT)
    tiles = memory.tiles(LAYOUT, 2)

    @cuda.jit
    def kernel(x, out):
        shared = cuda.shared.array(nbytes, np.uint8, alignment=1024)
        dv.fetch_tile(tiles.over(shared).at(1), x, 0, 0)
        dv.commit_fetches()
        dv.wait_fetches(0)
        cuda.syncthreads()
        same = dv.tile_over(shared, LAYOUT, 2048)
        for row in range(16):
            out[row, cuda.threadIdx.x] = same.transposed()[row, cuda.threadIdx.x]

    x = np.arange(256, dtype=np.float32).reshape(16, 16)
    run(kernel, 16, x, out := np.zeros_like(x), shared_bytes=0 if nbytes else memory.nbytes)
    np.testing.assert_array_equal(out, x.T)


@pytest.mark.parametrize(
    ("layout", "alignment", "offset", "message"),
    [
        (LAYOUT, 4, 0, "expected alignment=16"),
        (LAYOUT, 16, 16, "out of bounds"),
        (Padded(16, 16, "float32"), 4, 0, "out of bounds"),
    ],
)
def test_the_simulator_refuses_a_tile_that_does_not_suit_its_array(layout, alignment, offset, message):
    @cuda.jit
    def kernel():
        dv.tile_over(cuda.shared.array(256, np.float32, alignment=alignment), layout, offset)

    with pytest.raises(nk.SimulationError, match=message):
        nk.simulate(kernel)[1, 1]()


def test_only_shared_memory_has_a_shared_pointer():
    with pytest.raises(TypeError, match=r"expected a cuda\.shared\.array"):
        nk.simulate(cuda.jit(lambda x: dv.tile_over(x, LAYOUT)))[1, 1](np.zeros(256))


def test_barriers_that_count_votes(run):
    @cuda.jit
    def kernel(out):
        vote = np.int32(cuda.threadIdx.x % 3 == 0)
        out[0], out[1], out[2] = (
            cuda.syncthreads_count(vote),
            cuda.syncthreads_or(vote),
            cuda.syncthreads_and(vote),
        )

    run(kernel, 64, out := np.zeros(3, np.int32))
    assert out.tolist() == [22, 1, 0]


def test_ceil_div(run):
    @cuda.jit
    def kernel(counts, size, out):
        i = cuda.threadIdx.x
        count = counts[i]
        out[0, i], out[1, i], out[2, i] = (
            dv.ceil_div(count, 8),
            dv.ceil_div(count, 7),
            dv.ceil_div(count, size),
        )
        out[3, i] = dv.ceil_div(17, 8)

    counts = np.array([0, 1, 7, 8, 9, -9, 2**31 - 2**16], np.int32)
    run(kernel, len(counts), counts, 5, out := np.zeros((4, len(counts)), np.int64))
    np.testing.assert_array_equal(out[:3], np.ceil(counts / np.array([[8], [7], [5]])))
    assert (out[3] == 3).all()


CELL = """
from dataclasses import dataclass
from numba import cuda
from numba_kernels import device as dv

@dv.struct
class Box:
    value: object
    def get(self):
        return self.value + IN_A_METHOD + {0}

@dv.static
@dataclass(frozen=True)
class Config:
    def get(self):
        return {1}

@dv.device_function
def boxed(x):
    return Box(x + IN_A_FUNCTION)

@cuda.jit
def kernel(config, out):
    out[0], out[1] = boxed(out[0]).get(), config.get()
"""


def test_a_launch_sees_every_change_in_a_notebook(kernel_backend):
    require_compiler()
    namespace = {"IN_A_METHOD": 0, "IN_A_FUNCTION": 0}

    def check(*expected):
        with nk.trace() as trace:
            dv.launch(namespace["kernel"], 1, 1, namespace["Config"](), out := np.zeros(2, np.int32))
        assert tuple(out) == expected
        assert all(str(number) in trace.launches[0].ptx for number in expected)

    exec(CELL.format(1000, 7001), namespace)
    check(1000, 7001)
    exec(CELL.format(1000, 7002), namespace)
    check(1000, 7002)
    exec(CELL.format(2000, 7002), namespace)
    check(2000, 7002)
    namespace["IN_A_METHOD"] = 300
    check(2300, 7002)
    namespace["IN_A_FUNCTION"] = 40
    check(2340, 7002)


def test_a_mask_may_call_a_device_function(backend):
    is_near = dv.device_function(lambda i, j: abs(i - j) <= 1)
    x = np.random.default_rng(0).standard_normal((5, 8)).astype(np.float32)
    found = nk.attention(x, x, x, mask=lambda b, h, i, j: is_near(i, j))
    nk.testing.assert_attention(found, x, x, x, window=(1, 1))


@pytest.mark.parametrize(
    ("decorator", "value", "message"),
    [(dv.device_function, max, "a plain Python function"), (dv.static, list, "a frozen dataclass")],
)
def test_a_decorator_refuses_what_it_cannot_compile(decorator, value, message):
    with pytest.raises(TypeError, match=message):
        decorator(value)
