"""A plain kernel computes on the simulator what Numba's code computes: on the CPU, and on a GPU."""

import math

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba import cuda
from support import require_compiler

import numba_kernels as nk
from numba_kernels._runtime import simulation

TYPES = {
    "b": "bool",
    "i1": "int8",
    "u1": "uint8",
    "i2": "int16",
    "i4": "int32",
    "u4": "uint32",
    "i8": "int64",
}
TYPES |= {"u8": "uint64", "f4": "float32", "f8": "float64"}
THREADS = 32


def inputs(rng):
    """Each type's extremes, zeros and halves, among random values."""
    arrays = {}
    for name, dtype in TYPES.items():
        if np.dtype(dtype).kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            low += dtype == "int16"  # a GPU and a CPU differ on how minus the lowest overflows
            values = [
                low,
                high,
                0,
                0,
                1,
                2,
                3,
                7,
                100,
                high - 27,
                max(low, -1),
                max(low, -7),
                low // 3,
                high // 3,
            ]
        else:
            values = [0, 1] if dtype == "bool" else [0, 0, 0.5, 1.5, 2.5, -0.5, -3.5, 0.1, 7, -100.3, 1e7]
        arrays[name] = rng.choice(np.array(values, dtype), THREADS)
    return arrays


def combined(forms, *parts):
    return st.builds(str.format, st.sampled_from(forms), *parts)


# Left out is what Numba leaves undefined: shifts by 64 or more, and floats too large for an integer.
SUMS_AND_CHOICES = ["({} + {})", "({} - {})", "({} / {})", "({} if b[t] else {})", "({} or {})"]
PRODUCTS = ["({} * {})", "({} // {})", "({} % {})"]
OF_BITS = ["({} & {})", "({} | {})", "({} ^ {})", "({} << ({} & 15))", "({} >> ({} & 15))"]
CASTS = [f"np.{dtype}({{}})" for dtype in list(TYPES.values())[1:8]]
simple = st.sampled_from([f"{name}[t]" for name in list(TYPES)[1:8]] + ["t", "3", "200", "2**31"])
integers = st.recursive(
    simple,
    lambda inner: combined(OF_BITS, inner, simple) | combined([*CASTS, "~{}", "(-{})", "abs({})"], inner),
    max_leaves=2,
)
reals = st.sampled_from(["f4[t]", "f8[t]", "0.1", "np.float32(0.1)"])
leaves = (
    integers
    | reals
    | combined(["round({})", "int({})", "({} ** 2)", "float({})", "math.sqrt(abs({}))"], reals)
    | combined(["min({}, {})", "max({}, {})", "({} < {})", "({} == {})"], integers | reals, integers | reals)
    | combined(["({} ** (i1[t] % 4))", "np.float32({})", "({} + b[t])"], simple)
)
expressions = st.recursive(leaves, lambda x: combined(SUMS_AND_CHOICES + PRODUCTS, x, x), max_leaves=3)
# A GPU fuses a product of floats with the sum after it, and its remainder of floats is not exact.
same_on_a_gpu = st.recursive(
    leaves.filter(lambda text: "** 2)" not in text) | combined(PRODUCTS, integers, integers),
    lambda x: combined(SUMS_AND_CHOICES, x, x),
    max_leaves=3,
)


def function_of(lines, first):
    scope = {"np": np, "math": math, "cuda": cuda, "numba": numba}
    exec(
        f"def kernel(out, {', '.join(TYPES)}):\n {first}\n" + "".join(f"  {line}\n" for line in lines), scope
    )
    return scope["kernel"]


def compare(lines, width, reference):
    arrays = inputs(np.random.default_rng(len(str(lines)))).values()
    found, expected = np.zeros((2, width, THREADS))
    kernel = cuda.jit(function_of(["t = cuda.threadIdx.x", *lines], "if True:"))
    nk.simulate(kernel)[1, THREADS](found, *arrays)
    if reference == "gpu":
        kernel[1, THREADS](expected, *arrays)
    else:
        loop = function_of(["t = np.int32(thread)", *lines], f"for thread in range({THREADS}):")
        numba.njit(loop, error_model="numpy")(expected, *arrays)
    for row in range(width):
        line = next((line for line in lines if line.startswith(f"out[{row},")), lines)
        np.testing.assert_array_equal(found[row], expected[row], err_msg=str(line))


references = pytest.mark.parametrize("reference", ["njit", pytest.param("gpu", marks=pytest.mark.gpu)])


def rows_of(drawn):
    return [f"out[{row}, t] = {text}" for row, text in enumerate(drawn)], len(drawn)


@pytest.mark.slow
@given(st.lists(expressions, min_size=12, max_size=12))
def test_small_expressions_beside_njit(drawn):
    compare(*rows_of(drawn), "njit")


@pytest.mark.gpu
@settings(max_examples=12)
@given(st.lists(same_on_a_gpu, min_size=12, max_size=12))
def test_small_expressions_beside_a_gpu(drawn):
    compare(*rows_of(drawn), "gpu")


@references
@pytest.mark.parametrize(
    "program",
    [
        "x = f4[t]; if b[t]: x = 0.5; out[0, t] = x / np.float32(3)",
        "x = u1[t]; if b[t]: x = 1; out[0, t] = x - np.uint8(201)",
        "x = f4[t]; for n in range(t % 3): x = x / 3.0; out[0, t] = x / np.float32(7)",
        "x = 0; for n in range(t % 3): x += u8[t]; out[0, t] = x % 1000",
        "x = u4[t]; for n in range(u1[t] % np.uint8(3)): x = n; out[0, t] = x - np.uint8(2)",
        "x, y = (f4[t], 1) if b[t] else (2.5, u1[t]); out[0, t] = x / np.float32(3) + y",
        "x = i1[t : t + 1]; x[0] = i4[t] // 3; out[0, t] = x[0]; x[0] = 0",
        "out[0, t] = abs(complex(3, 4) * (i1[t] % 2))",
        "x, y = divmod(i4[t], i1[t]); out[0, t] = x + y",
        "out[0, t] = round(f8[t] / 3, 2) + numba.uint8(i8[t]) + (i1[t] % 5) ** -1",
        "third = lambda x: x / np.float32(3); out[0, t] = third(f4[t]) - third(0.1)",
    ],
)
def test_variables_loops_and_stores(reference, program):
    compare(program.split("; "), 1, reference)


def test_a_branch_on_a_global_widens_nothing(run_kernel):
    is_wide = False

    @cuda.jit
    def kernel(x, out):
        out[0] = (0.5 if is_wide else x[0]) / np.float32(3)

    run_kernel(kernel)[1, 1](np.ones(1, np.float32), out := np.zeros(1))
    assert out[0] == np.float32(1 / 3)


def test_bytes_do_not_wrap_and_nothing_divides_by_zero(run_kernel):
    @cuda.jit
    def kernel(p, out):
        t = cuda.threadIdx.x
        out[0, t], out[1, t], out[2, t] = (p[0] + p[1]) // 2, 1.0 / t, 7 // t
        out[3, t], out[4, t] = math.floor(-0.5 * t) / t, max(math.log(t - 1.0), 0.25)

    run_kernel(kernel)[1, 2](np.array([200, 100], np.uint8), out := np.zeros((5, 2)))
    np.testing.assert_array_equal(out, [[150, 150], [np.inf, 1], [0, 7], [np.nan, -1], [0.25, 0.25]])


@pytest.mark.parametrize("launcher", ["numba's", "ours"])
def test_a_signature_converts_arguments_and_results(run_kernel, launcher):
    require_compiler()
    halved = cuda.jit("uint8(int32)", device=True)(lambda x: x // 2)
    third = cuda.jit(["float32(float32)", "float64(float64)"], device=True)(lambda x: x / 3)

    @cuda.jit
    def kernel(x, out):
        out[0], out[1], out[2] = halved(2**32 + 600), third(x[0]), third(1.0)

    x, out = np.ones(1, np.float32), np.zeros(3)
    if launcher == "ours":
        with nk.trace() as trace:
            nk.device.launch(kernel, 1, 1, x, out)
        assert trace.launches[0].registers
    else:
        run_kernel(kernel)[1, 1](x, out)
    assert out.tolist() == [44, float(np.float32(1 / 3)), 1 / 3]


def test_a_kernels_signature_converts_its_arguments(run_kernel):
    @cuda.jit("void(float64[:], float32, uint8)")
    def kernel(out, x, n):
        out[0], out[1] = x, n

    run_kernel(kernel)[1, 1](out := np.zeros(2), 0.1, 3)
    assert out.tolist() == [float(np.float32(0.1)), 3]
    with pytest.raises(TypeError, match="argument 0 does not match"):
        nk.simulate(kernel)[1, 1](np.zeros(2, np.float32), 0.1, 3)


def test_with_no_compiler_what_numba_cannot_read_still_runs_and_says_so(monkeypatch):
    monkeypatch.setattr(simulation, "require_accepted", lambda *args: None)

    @cuda.jit
    def kernel(out):
        with np.errstate():
            out[0] = 1

    with pytest.warns(RuntimeWarning, match="kernel will not compile for a GPU"):
        nk.simulate(kernel)[1, 1](out := np.zeros(1))
    assert out[0] == 1
