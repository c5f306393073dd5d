"""`numba_kernels.originals`, launched as their docstrings say."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numba import cuda
from support import ARCHS, name_of, require_compiler, rngs

import numba_kernels as nk
from numba_kernels import originals, testing

FLOATS = [np.float32, np.float64]
NUMBERS = [*FLOATS, np.int32, np.int64]


def guarded(values):
    """A contiguous copy between guard cells, which `launch` takes to the GPU along with it."""
    return testing.laid_out(np.asarray(values), "packed")


@pytest.fixture
def launch(run_kernel, kernel_backend):
    """Runs a kernel that writes the `guarded` array `out`, and gives the result."""

    def run(kernel, grid, block, *args, out):
        if kernel_backend == "sim":
            run_kernel(kernel)[grid, block](*args)
        else:  # Numba would copy only the view, and a write past its ends would go unseen.
            whole, start = cuda.to_device(out.base), (out.base.size - out.size) // 2
            view = whole[start : start + out.size].reshape(out.shape)
            run_kernel(kernel)[grid, block](*(view if arg is out else arg for arg in args))
            whole.copy_to_host(out.base)
        result = out.copy()
        testing.assert_guards_intact(out)
        return result

    return run


def flattened(matrix, order, padding):
    """The matrix with `padding` NaNs after each of its rows, or columns; and its leading dimension."""
    lines = np.pad(matrix.T if order else matrix, ((0, 0), (0, padding)), constant_values=np.nan)
    return lines.ravel(), lines.shape[1]


def check_bellmm(launch, rng, dtype, size, block, n, trans_a, trans_b, order_b, order_c, base, beta):
    """Three block rows, of which one is full, one partly padding and one empty. NaN is in all padding."""
    columns = np.array([rng.permutation(4)[:3] for _ in range(3)], np.int32)
    used = np.arange(3) < rng.permutation([3, rng.integers(1, 3), 0])[:, None]
    values, a = testing.random_array(rng, (3, size, 3, size), dtype), np.zeros((3, size, 4, size), dtype)
    for row, slot in np.ndindex(3, 3):
        if used[row, slot]:
            a[row, :, columns[row, slot]] = values[row, :, slot]
        else:
            values[row, :, slot] = np.nan
            if slot == 0 or used[row, slot - 1]:  # The slots after this one must be ignored too.
                columns[row, slot] = -1
    a = a.reshape(3 * size, 4 * size)
    b, old = (testing.random_array(rng, (rows * size, n), dtype) for rows in (4, 3))
    alpha, beta = testing.random_array(rng, (), dtype)[()], dtype(beta)

    flat_b, ldb = flattened([b, b.T, b.conj().T][trans_b], order_b, 2)
    flat_c, ldc = flattened(old if beta else np.full_like(old, np.nan), order_c, 1)
    c, grid = guarded(flat_c), (4, -(-n // block[1]))  # The last block has no row.
    matrix = 3 * size, size, (columns + base).ravel(), values.ravel()
    args = trans_a, trans_b, 3, n, alpha, *matrix, flat_b, ldb, order_b, beta, c, ldc, order_c, base
    lines = launch(originals.bellmm, grid, block, *args, out=c).reshape(-1, ldc)

    assert np.isnan(lines[:, -1]).all()
    result = lines[:, :-1].T if order_c else lines[:, :-1]
    testing.assert_product(result, a.conj() if trans_a else a, b, alpha, beta, old)


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64, np.complex128], ids=name_of)
def test_bellmm(launch, dtype):
    bit, block = st.integers(0, 1), st.tuples(st.integers(1, 4), st.integers(1, 4))
    options = st.tuples(st.sampled_from([0, 2]), st.integers(0, 2), bit, bit, bit, st.sampled_from([0, -1.5]))

    @given(rngs, st.integers(1, 5), block, st.integers(1, 6), options)
    def check(rng, size, block, n, options):
        check_bellmm(launch, rng, dtype, size, block, n, *options)

    check()


@pytest.mark.parametrize("order_b", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1, 2])
def test_bellmm_in_every_order(launch, trans_b, order_b):
    """The blocks are larger than the thread block, and the last strip of columns is ragged."""
    options = 2 * order_b, trans_b, order_b, trans_b % 2, 1 - order_b, 0.5j * trans_b
    check_bellmm(launch, np.random.default_rng(0), np.complex64, 3, (2, 2), 5, *options)


def check_masked(launch, a, b, mask, init, grid, block, index_type=np.int32):
    arrays = [
        x for m in (a, b, mask) for x in (m.indptr.astype(index_type), m.indices.astype(index_type), m.data)
    ]
    out = guarded(np.full(mask.nnz, np.nan if a.dtype.kind == "f" else 2**30, a.dtype))
    result = launch(originals.mxmT_masked, grid, block, *arrays, out, init, a.shape[0], out=out)
    product = (a.astype(np.float64) @ b.T).toarray()[mask.tocoo().coords]
    testing.assert_within(result, init + np.where(mask.data != 0, product, 0), 0)


@pytest.mark.parametrize(
    ("dtype", "index_type"),
    [(np.float32, np.int32), (np.float64, np.int64), (np.int32, np.uint32), (np.int64, np.int32)],
    ids=name_of,
)
def test_mxmT_masked(launch, dtype, index_type):
    length, few, density = st.integers(1, 12), st.integers(1, 3), st.sampled_from([0.5, 0.1, 1])

    @given(rngs, st.tuples(length, length, length), density, st.integers(-2, 2), few, st.tuples(few, few))
    def check(rng, lengths, density, init, grid, block):
        n, m, k = lengths
        a, b = (testing.random_sparse(rng, (rows, k), density, dtype) for rows in (n, m))
        mask = testing.random_sparse(rng, (n, m), np.where(np.eye(n, m), 1, 0.6), dtype)
        check_masked(launch, a, b, mask, dtype(init), grid, block, index_type)

    check()


def test_mxmT_masked_strides_over_rows_and_entries(launch):
    rng = np.random.default_rng(0)
    a, b, mask = (testing.random_sparse(rng, size, 0.6, np.float32) for size in ((9, 20), (70, 20), (9, 70)))
    unsorted = sp.csr_array((mask.data, 69 - mask.indices, mask.indptr), mask.shape)
    assert np.diff(mask.indptr).max() > 32 and (mask.data == 0).any()
    check_masked(launch, a, b, unsorted, np.float32(5), 2, (2, 32))


@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize("warps", [4, 8])
def test_smem_tile_o(launch, warps, width):
    @settings(max_examples=2)  # The values have no say in the indices.
    @given(rngs)
    def check(rng):
        partials = rng.integers(-(2**20), 2**20, (warps, 16, width)).astype(np.float32)
        out = guarded(np.full((16, width), np.nan, np.float32))
        result = launch(originals.smem_tile_o, 1, 32 * warps, partials, out, out=out)
        testing.assert_within(result, np.einsum("wij->ij", partials.astype(np.float64)), 0)

    check()


@pytest.mark.parametrize("width", [32, 64, 128])
def test_smem_tile_o_is_swizzled(width):
    """A warp's pairs fill the banks twice and its fours four times, so no layout could take fewer passes."""
    partials = np.ones((4, 16, width), np.float32)
    with nk.trace() as trace:
        nk.simulate(originals.smem_tile_o)[1, 128](partials, np.empty_like(partials[0]))
    assert trace.launches[0].bank_conflicts == partials.size // 32 * ((2 - 1) + (4 - 1))


@pytest.mark.parametrize(("warps", "width", "threads"), [(2, 16, 64), (4, 24, 128), (8, 16, 128)])
def test_smem_tile_o_refuses_other_shapes(run_kernel, kernel_backend, warps, width, threads):
    partials, out = np.ones((warps, 16, width), np.float32), np.zeros((16, width), np.float32)
    with pytest.raises(ValueError, match="4 or 8") if kernel_backend == "sim" else nullcontext():
        run_kernel(originals.smem_tile_o)[1, threads](partials, out)
    assert not out.any()


@pytest.mark.parametrize(("dtype", "depth"), [(np.float16, 16), (np.float32, 4)], ids=name_of)
def test_mma_fragments(launch, dtype, depth):
    if dtype == np.float32 and "sm_80" not in ARCHS:
        pytest.skip("tf32 needs sm_80")

    @given(rngs)
    def check(rng):
        a, b, old = (rng.integers(-99, 100, shape) for shape in ((16, depth), (depth, 8), (16, 8)))
        c = guarded(old.astype(np.float32))
        result = launch(originals.mma_fragments, 1, 32, a.astype(dtype), b.astype(dtype), c, out=c)
        testing.assert_within(result, old + np.einsum("ik,kj->ij", a, b), 0)

    check()


@pytest.mark.parametrize("dtype", NUMBERS, ids=name_of)
def test_register_array(launch, dtype):
    @given(rngs, st.integers(1, 20), st.integers(0, 4), st.integers(1, 8))
    @example(np.random.default_rng(0), 11, 3, 4)
    def check(rng, n, steps, threads):
        matrix, start = rng.integers(-4, 5, (4, 4)), rng.integers(-9, 10, (n, 4))
        vectors, grid = guarded(start.astype(dtype)), -(-n // threads)
        args = matrix.astype(dtype), vectors, steps
        result = launch(originals.register_array, grid, threads, *args, out=vectors)
        testing.assert_within(result, np.einsum("ij,nj->ni", np.linalg.matrix_power(matrix, steps), start), 0)

    check()


def smallest_launch(name, dtype):
    """The block and the arguments."""
    one, ones, zero = dtype(1), partial(np.ones, dtype=dtype), np.zeros(1, np.int32)
    csr, depth = (np.arange(2, dtype=np.int32), zero, ones(1)), 16 if dtype == np.float16 else 4
    return {
        "bellmm": (1, (0, 0, 1, 1, one, 1, 1, zero, ones(1), ones(1), 1, 0, one, ones(1), 1, 0, 0)),
        "mxmT_masked": (1, (*csr * 3, ones(1), one, 1)),
        "smem_tile_o": (128, (ones((4, 16, 16)), ones((16, 16)))),
        "mma_fragments": (32, (ones((16, depth)), ones((depth, 8)), np.ones((16, 8), np.float32))),
        "register_array": (1, (ones((4, 4)), ones((1, 4)), 1)),
    }[name]


COMPILED = [  # A kernel, the type of its values, and an instruction that it must have.
    ("bellmm", np.float32, "fma.rn.f32"),
    ("bellmm", np.complex64, "fma.rn.f32"),
    ("mxmT_masked", np.float32, "fma.rn.f32"),
    ("smem_tile_o", np.float32, "st.shared"),
    ("mma_fragments", np.float16, "f32.f16.f16.f32"),
    ("register_array", np.float32, "fma.rn.f32"),
]


@pytest.mark.parametrize(
    ("arch", "name", "dtype", "instruction"),
    [(arch, *case) for arch in ("sm_75", "sm_90") for case in COMPILED]
    + [(arch, "mma_fragments", np.float32, "m16n8k4.row.col.f32.tf32") for arch in ("sm_80", "sm_90")],
    ids=name_of,
)
def test_compiles_with_no_local_memory_or_float64(arch, name, dtype, instruction):
    require_compiler()
    block, args = smallest_launch(name, dtype)
    with nk.using("sim", arch), nk.trace() as trace:
        nk.simulate(getattr(originals, name))[1, block](*args)
    compiled = trace.launches[0]
    assert instruction in compiled.ptx and ".f64" not in compiled.ptx
    assert compiled.local_bytes == 0 and ".local" not in compiled.ptx


def test_they_are_loaded_on_first_use():
    program = """
import sys, numba_kernels as nk
assert "numba_kernels.originals" not in sys.modules
assert nk.originals.__all__ == ["bellmm", "mma_fragments", "mxmT_masked", "register_array", "smem_tile_o"]
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
