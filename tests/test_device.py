"""`numba_kernels.device` in a user's own plain kernel."""

import numba
import numpy as np
import pytest
from numba import cuda
from numba.cuda.core.errors import TypingError
from support import bfloat16, require_compiler

import numba_kernels as nk
from numba_kernels import layout
from numba_kernels.device import make_array, mma, register_array, static_range
from numba_kernels.testing import round_to_tf32

FLOATS = numba.float32[::1]


def ptx_of(kernel, *kinds, cc=(8, 0)):
    require_compiler()
    return cuda.compile_ptx(kernel.py_func, kinds, cc=cc)[0]


def one_mma(shape, kind):
    a_layout, b_layout, c_layout = (layout.mma_fragment(shape, operand, kind) for operand in "abc")
    dtype = "float32" if kind == "tf32" else kind

    @cuda.jit
    def kernel(a, b, c):
        lane = cuda.threadIdx.x
        a_part, b_part = register_array(a_layout.size, dtype), register_array(b_layout.size, dtype)
        acc = register_array(4, "float32")
        for i in static_range(len(a_part)):
            a_part[i] = a[a_layout.coord(lane, i)]
        for i in static_range(len(b_part)):
            b_part[i] = b[b_layout.coord(lane, i)]
        mma(acc, a_part, b_part)
        for i in static_range(4):
            c[c_layout.coord(lane, i)] = acc[i]

    return kernel


MMAS = [
    ("m16n8k4", "tf32"),
    ("m16n8k8", "tf32"),
    ("m16n8k8", "float16"),
    ("m16n8k16", "float16"),
    ("m16n8k16", "bfloat16"),
]


@pytest.mark.parametrize(("shape", "kind"), MMAS)
def test_one_mma(run_kernel, shape, kind):
    rng, depth = np.random.default_rng(0), int(shape[6:])
    rounded = round_to_tf32 if kind == "tf32" else lambda x: x.astype(bfloat16)
    a, b = (rounded(rng.integers(-64, 64, size) / 8).astype(np.float32) for size in ((16, depth), (depth, 8)))
    c = np.full((16, 8), np.nan, np.float32)
    run_kernel(one_mma(shape, kind))[1, 32](a, b, c)
    np.testing.assert_array_equal(c, np.einsum("ik,kj", a, b))


def test_identity_times_arange(run_kernel):
    b, c = np.arange(128, dtype=np.float32).reshape(16, 8), np.zeros((16, 8), np.float32)
    run_kernel(one_mma("m16n8k16", "float16"))[1, 32](np.eye(16, dtype=np.float32), b, c)
    np.testing.assert_array_equal(c, b)


@pytest.mark.parametrize(("cc", "shape", "count"), [((7, 5), "m16n8k8", 2), ((8, 0), "m16n8k16", 1)])
def test_mma_compiles_to_what_the_gpu_has(cc, shape, count):
    ptx = ptx_of(one_mma("m16n8k16", "float16"), *[numba.float32[:, ::1]] * 3, cc=cc)
    assert ptx.count("mma.sync") == ptx.count(f"mma.sync.aligned.{shape}.") == count
    assert ".local" not in ptx


def test_the_simulator_refuses_an_instruction_that_the_arch_lacks():
    arrays = [np.zeros((16, 16), np.float32)] * 3
    with nk.using(arch="sm_75"), pytest.raises(nk.SimulationError, match="needs sm_80"):
        nk.simulate(one_mma("m16n8k4", "tf32"))[1, 32](*arrays)


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("float32"), numba.float32], ids=repr)
def test_register_array(run_kernel, dtype):
    size = np.int32(4)

    @cuda.jit
    def kernel(out):
        values, copy, nothing = (
            register_array(size, dtype),
            register_array(4, dtype),
            register_array(0, dtype),
        )
        for i in static_range(len(values)):
            values[i] = out[i] * 2
        copy.assign(values)
        values.assign(make_array(out[0], 7, 8, 9))
        total = 0.0
        for value in copy:
            total += value
        for value in nothing:
            total += value + 1000
        out[0], out[1], out[2], out[3] = total, values[3], len(nothing), copy[3]

    out = np.array([1, 2, 3, 4], np.float32)
    run_kernel(kernel)[1, 1](out)
    assert out.tolist() == [20, 9, 0, 8]
    assert ".local" not in ptx_of(kernel, FLOATS)


def test_static_range_unrolls_a_long_loop():
    @cuda.jit
    def kernel(out):
        values = register_array((8, 16), "float32")
        for k in range(len(out)):
            for i in static_range(8):
                for j in static_range(15, -1, -1):
                    values[i, j] += out[k] * out[k + i + j]
        for i in static_range(128):
            out[i] = values[i // 16, i % 16]

    assert ".local" not in ptx_of(kernel, FLOATS)


def assigns_too_few(out):
    register_array(4, "float32").assign(make_array(out[0], out[1]))


def indexes_past_the_end(out):
    out[0] = register_array(4, "float32")[4]


def passes_a_wrong_fragment(out):
    mma(register_array(4, "float32"), register_array(8, "float16"), register_array(3, "float16"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (assigns_too_few, "2 elements; expected 4"),
        (indexes_past_the_end, "out of bounds"),
        (passes_a_wrong_fragment, "b has 3 elements"),
    ],
)
def test_wrong_sizes_fail_at_compile_time_and_on_the_simulator(function, message):
    with pytest.raises(TypingError, match=message):
        ptx_of(cuda.jit(function), FLOATS)
    with pytest.raises((TypeError, ValueError, nk.SimulationError), match=message):
        nk.simulate(cuda.jit(function))[1, 32](np.zeros(2, np.float32))
