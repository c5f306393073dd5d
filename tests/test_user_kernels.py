"""Tiles, copies, reductions and the launcher, in a user's own kernel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda
from numba.cuda.core.errors import TypingError
from support import bfloat16, needs_hopper, require_compiler

import numba_kernels as nk
from numba_kernels import device as dv
from numba_kernels import testing
from numba_kernels._compiler import build_plainly, freeze
from numba_kernels.layout import Padded, Swizzled


def pipelined_gemm(a_layout, b_layout):
    """One warp forms 32 x 16, with the next tiles on their way meanwhile."""
    dtype, depth = a_layout.dtype, a_layout.cols
    step, sums = max(32 // dtype.itemsize, 8), {1: "int32", 8: "float64"}.get(dtype.itemsize, "float32")

    @cuda.jit
    def kernel(a, b, c):
        row, col = 32 * cuda.blockIdx.x, 16 * cuda.blockIdx.y
        a_tiles, b_tiles = dv.shared_tiles(a_layout, 2), dv.shared_tiles(b_layout, 2)
        a_parts, b_parts = dv.register_array((2, step // 2), dtype), dv.register_array((2, step // 4), dtype)
        acc = dv.register_array((2, 2, 4), sums)
        for turn in range((a.shape[1] + depth - 1) // depth + 1):
            dv.fetch_tile(a_tiles.at(turn % 2), a, row, turn * depth)
            dv.fetch_tile(b_tiles.at(turn % 2), b, turn * depth, col)
            dv.commit_fetches()
            dv.wait_fetches(1)
            cuda.syncthreads()
            if turn:
                for k in dv.static_range(0, depth, step):
                    dv.load_a(a_parts, a_tiles.at(1 - turn % 2), 0, k)
                    dv.load_b(b_parts, b_tiles.at(1 - turn % 2), k, 0)
                    dv.mma_tiles(acc, a_parts, b_parts)
            cuda.syncthreads()
        dv.wait_fetches(0)
        dv.store_tiles(c, acc, row, col)

    return kernel


TILES = {
    "float16": (Swizzled(32, 32, "float16"), Swizzled(32, 16, "float16")),
    "by columns": (
        Swizzled(32, 32, "float16", by_columns=True),
        Swizzled(32, 16, "float16", by_columns=True),
    ),
    "padded": (Padded(32, 16, "float16", 8), Padded(16, 16, "float16", 1)),
    "tf32": (Swizzled(32, 16, "float32"), Padded(16, 16, "float32", 8)),
    "int8": (Swizzled(32, 32, "int8"), Swizzled(32, 16, "int8", by_columns=True)),
    "float64": (Padded(32, 8, "float64", 4), Padded(8, 16, "float64", 4)),
}


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize(("k", "order"), [(48, "C"), (48, "F"), (21, "C")])
def test_a_pipelined_gemm(run_kernel, tiles, k, order):
    rng, dtype = np.random.default_rng(0), TILES[tiles][0].dtype
    a, b = (np.asarray(testing.random_array(rng, shape, dtype), order=order) for shape in ((40, k), (k, 8)))
    c = np.zeros((40, 8), {1: np.int32, 8: np.float64}.get(dtype.itemsize, np.float32))
    run_kernel(pipelined_gemm(*TILES[tiles]))[(2, 1), 32](a, b, c)
    testing.assert_product(c, a, b, tf32=tiles == "tf32")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_a_traced_launch_leads_to_its_code(arch):
    require_compiler()
    a, kernel = np.ones((32, 32), np.float16), pipelined_gemm(*TILES["float16"])
    with nk.using("sim", arch), nk.trace() as trace:
        nk.simulate(kernel)[1, 32](a, a, np.zeros((32, 16), np.float32))
        nk.matmul(a, a)
    for launch, name in zip(trace.launches, ("def kernel(a, b, c)", "def gemm_"), strict=True):
        assert name in launch.source and f".target {arch}" in launch.ptx and "mma" in launch.ptx
        assert 16 < launch.registers < 256 and launch.spill_bytes == launch.local_bytes == 0
    assert ("cp.async" in trace.launches[0].ptx) == (arch != "sm_75")


def test_a_launch_on_each_backend_has_code_unless_it_is_the_cpus(backend):
    require_compiler()
    with nk.trace() as trace:
        nk.matmul(np.ones((2, 2)), np.ones((2, 2)))
    (launch,) = trace.launches
    assert [launch.source is None, launch.ptx is None, launch.registers is None] == [backend == "cpu"] * 3


def test_spills_are_counted():
    require_compiler()

    @cuda.jit
    def greedy(x, out):
        values = dv.register_array(200, "float32")
        for turn in range(len(x)):
            for i in dv.static_range(200):
                values[i] = values[i] * x[turn] + np.float32(i)
        for value in values:
            out[cuda.threadIdx.x] *= value

    with nk.using("sim"), nk.trace() as trace:
        dv.launch(greedy, 1, 1024, np.ones(1, np.float32), np.ones(1024, np.float32))
    assert trace.launches[0].registers <= 64 and trace.launches[0].spill_bytes > 400


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_reductions(run_kernel, dtype):
    @cuda.jit
    def kernel(x, out):
        lane = cuda.threadIdx.x
        out[0, lane], out[1, lane] = dv.warp_sum(x[lane]), dv.warp_max(x[lane])
        out[2, lane], out[3, lane] = dv.row_sum(x[lane]), dv.row_max(x[lane])

    x, out = np.random.default_rng(0).integers(-99, 0, 32).astype(dtype), np.zeros((4, 32), dtype)
    run_kernel(kernel)[1, 32](x, out)
    rows = x.reshape(8, 4)
    np.testing.assert_array_equal(
        out, np.broadcast_arrays(x.sum(), x.max(), rows.sum(1).repeat(4), rows.max(1).repeat(4))
    )


def test_two_tiles_of_one_layout_are_apart(run_kernel):
    layout = Swizzled(8, 16, "bfloat16")

    @cuda.jit
    def kernel(out):
        first, second = dv.shared_tile(layout), dv.shared_tile(layout)
        first[1, 2], second[1, 2] = 1 + 2**-10, 5
        out[0], out[1] = first[1, 2], second.transposed()[2, 1]

    run_kernel(kernel)[1, 1](out := np.zeros(2))
    assert out.tolist() == [1, 5]


HALVES, FLOATS = Swizzled(16, 16, "float16"), Swizzled(16, 16, "float32")
SUMS = nk.layout.OutputTileLayout(32, 4)


def wrong_size(x):
    dv.load_a(dv.register_array((1, 4), "float16"), dv.shared_tile(HALVES), 0, 0)


def wrong_type(x):
    dv.load_b(dv.register_array((2, 4), "bfloat16"), dv.shared_tile(HALVES), 0, 0)


def too_many_fragments(x):
    dv.load_a(dv.register_array((2, 8), "float16"), dv.shared_tile(HALVES), 0, 0)


def wrong_order(x):
    dv.load_b(dv.register_array((2, 2), "float32"), dv.shared_tile(FLOATS), 0, 0)


def swapped_fragments(x):
    a, b = dv.register_array((1, 8), "float16"), dv.register_array((2, 4), "float16")
    dv.mma_tiles(dv.register_array((1, 2, 4), "float32"), b, a)


def no_registers(x):
    dv.mma(x, x, x)


def no_tile(x):
    dv.fetch_tile(x, x, 0, 0)


def no_matrix(x):
    dv.fetch_tile(dv.shared_tile(HALVES), x[0], 0, 0)


def narrow_accumulators(x):
    dv.output_tile(SUMS).write(dv.register_array((2, 4), "float32"))


def too_large(x):
    dv.shared_tiles(FLOATS, 49)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (wrong_size, r"a is a register array of shape \(1, 4\).*expected .* \(m, 8\) and type float16"),
        (wrong_type, "type bfloat16; expected .* float16"),
        (too_many_fragments, "2 fragments of 16 by 16, which do not fit"),
        (wrong_order, "ldmatrix cannot read b .*by_columns=True"),
        (swapped_fragments, r"b is a register array of shape \(1, 8\)"),
        (no_registers, "acc is an array of 2 axes; expected a register array"),
        (no_tile, "expected a SharedTile"),
        (no_matrix, "expected an array of 2 axes"),
        (narrow_accumulators, r"expected a register array of shape \(4, 4\)"),
        (too_large, "50176 bytes"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_mistakes_fail_at_compile_time_and_on_the_simulator(function, message):
    x = np.zeros((16, 16), np.float16)
    with pytest.raises((TypeError, ValueError), match=message):
        nk.simulate(cuda.jit(function))[1, 32](x)
    require_compiler()
    with pytest.raises(TypingError, match=message):
        build_plainly(freeze(function), (x,), 80)


def test_the_simulator_checks_places_and_blocks():
    @cuda.jit
    def kernel(k):
        dv.load_a(dv.register_array((1, 4), "float32"), dv.shared_tile(FLOATS), 0, k)

    for block, k, message in [
        (32, 4, "k is 4; expected a multiple of 8"),
        (32, 16, "out of bounds"),
        ((16, 2), 0, "several axes"),
    ]:
        with pytest.raises(nk.SimulationError, match=message):
            nk.simulate(kernel)[1, block](k)


@needs_hopper
@given(
    source=testing.arrays((st.integers(1, 4), 5), st.sampled_from([np.float32, bfloat16])),
    layout=testing.layouts(),
)
def test_launch_with_large_shared_memory(backend, source, layout):
    memory = dv.SharedPlan()
    tiles = memory.tiles(Padded(128, 128, "float32"), 3)

    @cuda.jit
    def kernel(source, out, scale):
        far, near = tiles.at(2), dv.shared_tile(FLOATS)
        row, col = cuda.blockIdx.x, cuda.threadIdx.x
        dv.fetch_tile(near, source, 0, 0)
        dv.commit_fetches()
        dv.wait_fetches(0)
        cuda.syncthreads()
        far[127, col] = near[row, col]
        cuda.syncthreads()
        out[row, col] = scale * far[127, out.shape[1] - 1 - col]

    out = testing.laid_out(np.zeros(source.shape, np.float32), layout)
    with nk.trace() as trace:
        dv.launch(kernel, len(source), 5, source, out, 2, shared_bytes=memory.nbytes)
    np.testing.assert_array_equal(out, 2 * source[:, ::-1].astype(np.float32))
    testing.assert_guards_intact(out)
    assert trace.launches[0].shared_bytes > 190_000


@cuda.jit
def doubles(x):
    x[cuda.threadIdx.x] *= 2


def test_launch_writes_to_other_libraries_arrays(backend):
    torch = pytest.importorskip("torch")
    x = torch.arange(6.0, device="cuda" if backend == "cuda" else "cpu")
    dv.launch(doubles, 1, 3, x[::2])
    assert x.tolist() == [0, 1, 4, 3, 8, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dv.launch(doubles.py_func, 1, 1, x), "expected a @cuda.jit function"),
        (lambda x: dv.launch(doubles, (1, 1), 1, x), "blocks is"),
        (lambda x: dv.launch(doubles, 1, 2048, x), "threads is 2048"),
        (lambda x: dv.launch(doubles, 3, 1, x, cluster=2), "multiple of the cluster"),
        (lambda x: dv.launch(doubles, 1, 1, x, shared_bytes=2**20), "shared_bytes is"),
        (lambda x: dv.launch(doubles, 1, 1, "text"), "argument 0"),
        (lambda x: dv.launch(doubles, 1, 1, dv.tma_tensor(x, HALVES)), "expected float16"),
        (lambda x: dv.launch(doubles, 1, 1, dv.tma_tensor(x[:, 1:], FLOATS)), "aligned to 16 bytes"),
        (lambda x: dv.tma_tensor(x, Padded(8, 8, "float32")), "expected a layout.Swizzled"),
    ],
    ids=range(9),
)
def test_bad_launches_are_refused(kernel_backend, call, message):
    with nk.trace() as trace, pytest.raises((TypeError, ValueError), match=message):
        call(np.ones((16, 16), np.float32))
    assert not trace.launches


@pytest.mark.parametrize(
    "layout",
    [Swizzled(16, 16, "float16"), Padded(16, 16, "float32"), Swizzled(16, 16, "float64", by_columns=True)],
)
def test_a_tile_goes_through_accumulators_with_its_fill(run_kernel, layout):
    @cuda.jit
    def kernel(x, out):
        tile, acc = dv.shared_tile(layout), dv.register_array((1, 1, 4), "float32")
        dv.fetch_tile(tile, x, 0, 0, fill=-9)
        dv.commit_fetches()
        dv.wait_fetches(0)
        cuda.syncthreads()
        dv.load_tiles(acc, tile, 0, 4)
        dv.scale_rows(acc, dv.make_array(1, 2).reshape(1, 2))
        dv.store_tiles(out, acc, 0, 0)

    x, out = np.arange(96).reshape(12, 8).astype(layout.dtype), np.zeros((16, 8))
    run_kernel(kernel)[1, 32](x, out)
    np.testing.assert_array_equal(
        out, np.pad(x[:, 4:], (0, 4), constant_values=-9) * np.repeat([[1], [2]], 8, 0)
    )


def test_numpys_common_functions_work_on_every_backend(backend):
    def of_one(x):
        rounded = np.floor(x) + np.ceil(x) + np.sign(np.negative(x)) + np.isinf(x) + np.isfinite(x)
        grown = np.exp(x) + np.exp2(x) + np.expm1(x) + np.power(np.fabs(x), x) + np.square(x)
        return (
            rounded + grown + np.log1p(np.sqrt(np.abs(x))) + np.copysign(np.multiply(x, x), np.subtract(x, 1))
        )

    x = np.array([[-1.5], [0.25], [2.0]])
    with nk.trace() as trace:
        testing.assert_within(nk.matmul(x, np.ones((1, 1)), epilogue=of_one), of_one(x), 1e-13)
    if backend == "sim":
        require_compiler()
        assert "sqrt" in trace.launches[-1].ptx
