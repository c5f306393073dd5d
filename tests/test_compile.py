"""Compiles the kernels for every architecture, with no GPU, and reads the result."""

import math
import re

import numpy as np
import pytest
import scipy.sparse as sp
from ml_dtypes import float8_e4m3fn
from numba import cuda
from support import bfloat16, replacing, require_compiler

import numba_kernels as nk
from numba_kernels._compiler import build, flatten, frozen_kernel
from numba_kernels._csrmm import config as csrmm_config
from numba_kernels._runtime import ARCHITECTURES, Call
from numba_kernels._spmm import routes
from numba_kernels._spmm.api import sampled_values
from numba_kernels._spmm.product import multiply

# Bytes. Its largest tiles fill the registers, and spill a few, mostly after the loop over the keys.
SPILLS = {"attention_mma": 64}


@pytest.fixture
def compiled():
    """Runs a call, compiling each kernel in place of launching it. Gives the PTX by kernel name."""
    require_compiler()

    def run(arch, function, simulate=False):
        found, launch_on_simulator = {}, Call._launch

        def launch(call, kernel, args, blocks, shape, shared_bytes):
            binary = build(
                frozen_kernel(kernel), flatten(args, [], []), shape, call.arch.number, call.arch.number
            )
            assert binary.cubin.startswith(b"\x7fELF")
            assert shared_bytes <= call.arch.shared_bytes
            assert ".local" not in binary.ptx, kernel.__name__
            assert binary.local_bytes <= SPILLS.get(kernel.__name__, 0), kernel.__name__
            found[kernel.__name__] = binary.ptx
            if simulate:
                launch_on_simulator(call, kernel, args, blocks, shape, shared_bytes)

        with replacing(Call, "_launch", launch), nk.using("sim", arch):
            function()
        return found

    return run


def matmul(dtype, m=2048, n=2048, k=2048, order="C", **options):
    return lambda: nk.matmul(np.empty((m, k), dtype), np.empty((k, n), dtype, order), **options)


def scaled(dtype):
    scales = {"scale_a": np.empty((2048, 16), np.float32), "scale_b": np.empty((16, 16), np.float32)}
    return matmul(dtype, order="F", **scales)


def grouped(dtype, *b_shape):
    return lambda: nk.grouped_matmul(np.empty((2048, 2048), dtype), np.empty(b_shape, dtype), [0, 9, 2048])


def attention(dtype, queries, dim, **options):
    q, k = np.empty((8, 16, queries, dim), dtype), np.empty((8, 16, 64, dim), dtype)
    return lambda: nk.attention(q, k, k, causal=True, return_lse=True, **options)


def attention_backward(dtype, dim, **options):
    x, lse = np.empty((8, 16, 256, dim), dtype), np.empty((8, 16, 256), np.float32)
    return lambda: nk.attention_backward(x, x, x, x, x, lse, causal=True, **options)


def packed_attention(dtype, dim, q_dtype=None):
    q, k, offsets = np.empty((4096, 4, dim), q_dtype or dtype), np.empty((4096, 2, dim), dtype), [0, 9, 4096]

    def call():
        out, lse = nk.attention_varlen(q, k, k, offsets, offsets, causal=True, return_lse=True)
        nk.attention_varlen_backward(out, q, k, k, out, lse, offsets, offsets, causal=True)

    return call


def paged_attention(dim):
    q, pages = np.empty((1, 8, 256, dim), np.float16), np.empty((64, 16, 2, dim), np.float16)
    return lambda: nk.attention_paged(q, pages, pages, np.arange(64)[None], [1000], causal=True)


def spmm(dtype, size, cols=512, order="C", route=None, slots=1, **options):
    columns = np.tile(np.arange(slots), (64, 1))
    a = nk.BlockedEll(np.empty((64 * size, slots * size), dtype), columns, (64 * size, 64 * size), size)

    def call():
        with replacing(routes, "route_of", (lambda *args: route) if route else routes.route_of):
            nk.spmm(a, np.empty((64 * size, cols), dtype, order), **options)

    return call


def sddmm(dtype, size, order="C", **options):
    x = np.empty((2 * size, 64), dtype, order)
    pattern = nk.BlockedEll(np.empty((2 * size, size)), [[0], [1]], (2 * size, 2 * size), size)
    return lambda: nk.sddmm(pattern, x, x, **options)


def sparse_layer(size):
    """The three products of a training step."""
    slots = round(307 / size)
    columns = np.random.default_rng(0).random((12288 // size, 3072 // size)).argsort()[:, :slots]
    a = nk.BlockedEll(np.empty((12288, slots * size), bfloat16), columns, (12288, 3072), size)
    x, dy = np.empty((6144, 3072), bfloat16), np.empty((6144, 12288), bfloat16)
    multiply(a._pattern, a.values, x, by_rows=True, bias=dy[0])
    args = a._pattern.beside(x), dy.T, x.T, None, slots * size, None, "ieee"
    return dy @ a, sampled_values(*args, with_sums=True, stream=None)


TENSOR_CORES = {
    "gemm_mma": matmul(np.float16),
    "attention_mma": attention(np.float16, 256, 128),
    "attention_few_queries": attention(np.float16, 1, 128),
    "attention_backward_mma": attention_backward(np.float16, 128),
    "spmm_mma": spmm(np.float16, 24),
    "sddmm_tiles": sddmm(np.float16, 72),
}
ON_HOPPER = ("gemm_mma", "attention_mma", "attention_backward_mma")
PLAIN = {
    "gemm_fma": matmul(np.float32),
    "gemm_tiled": lambda: nk.matmul(np.empty((99, 0), np.float32), np.empty((0, 99), np.float32)),
    "gemv_along": matmul(np.float32, 1, order="F"),
    "gemv_across": matmul(np.float32, 1),
    "gemm_small": matmul(np.float32, 8192, 12, 12),
    "spmm_general": spmm(np.float32, 3, 5),
    "spmm_subwarps": spmm(np.float32, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("kernel", TENSOR_CORES)
def test_tensor_core_kernels(compiled, kernel, arch):
    found = compiled(arch, TENSOR_CORES[kernel])
    if arch == "sm_90" and kernel in ON_HOPPER:
        assert "wgmma.mma_async" in found[kernel.replace("mma", "wgmma")]
        return
    ptx = found[kernel]
    assert "ldmatrix" in ptx and ".f64" not in ptx
    assert ("cp.async" in ptx) == (arch != "sm_75")
    assert f"mma.sync.aligned.{'m16n8k8' if arch == 'sm_75' else 'm16n8k16'}.row.col.f32.f16" in ptx


@pytest.mark.slow
@pytest.mark.parametrize(("size", "cols", "cached"), [(16, 72, True), (16, 80, False), (64, 1032, False)])
def test_flat_tiles_read_rows_that_share_sectors_through_l1(compiled, size, cols, cached):
    ptx = compiled("sm_80", spmm(np.float16, size, cols, route="mma"))["spmm_mma"]
    assert bool(re.search(r"cp\.async\.ca.*, 16,", ptx)) == cached


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("kernel", PLAIN)
def test_float32_kernels(compiled, kernel, arch):
    ptx = compiled(arch, PLAIN[kernel])[kernel]
    assert "fma.rn.f32" in ptx and "mma.sync" not in ptx and ".f64" not in ptx


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "call", "instruction"),
    [
        ("sm_80", matmul(bfloat16), "m16n8k16.row.col.f32.bf16"),
        ("sm_86", matmul(np.float32, precision="tf32"), "m16n8k8.row.col.f32.tf32"),
        ("sm_75", matmul(bfloat16), "fma.rn.f32"),
        ("sm_75", matmul(np.float32, precision="tf32"), "fma.rn.f32"),
        ("sm_120", matmul(np.complex128), "fma.rn.f64"),
        ("sm_75", matmul(np.complex64), "fma.rn.f32"),
        ("sm_80", matmul(np.float64), "m8n8k4.row.col.f64"),
        ("sm_86", matmul(np.float64), "fma.rn.f64"),
        ("sm_90", matmul(np.float64), "m16n8k8.row.col.f64"),
        ("sm_90", matmul(np.complex128, 1024, 1024), "m16n8k8.row.col.f64"),
        ("sm_80", matmul(np.int8, order="F"), "m16n8k32.row.col.s32.s8"),
        ("sm_89", matmul(float8_e4m3fn, order="F"), "m16n8k32.row.col.f32.e4m3"),
        ("sm_120", matmul(float8_e4m3fn, order="F"), "m16n8k32.row.col.f32.e4m3"),
        ("sm_89", scaled(float8_e4m3fn), "m16n8k32.row.col.f32.e4m3"),
        ("sm_75", grouped(np.float16, 2, 2048, 2048), "m16n8k8.row.col.f32.f16"),
        ("sm_120", grouped(bfloat16, 2048, 2048), "m16n8k16.row.col.f32.bf16"),
        ("sm_80", attention(bfloat16, 256, 64), "m16n8k16.row.col.f32.bf16"),
        ("sm_75", attention(np.float16, 256, 256), "m16n8k8.row.col.f32.f16"),
        ("sm_75", attention(np.float16, 1, 256), "m16n8k8.row.col.f32.f16"),
        ("sm_75", attention(bfloat16, 256, 256), "fma.rn.f32"),
        ("sm_75", attention(np.float32, 256, 64), "fma.rn.f32"),
        ("sm_75", attention_backward(np.float32, 64), "fma.rn.f32"),
        ("sm_89", attention(np.float64, 256, 256), "fma.rn.f64"),
        ("sm_80", attention(np.float64, 256, 64), "m8n8k4.row.col.f64"),
        ("sm_90", attention(np.float64, 256, 128), "m16n8k8.row.col.f64"),
        ("sm_80", attention(np.float32, 256, 64), "m16n8k8.row.col.f32.tf32"),
        ("sm_90", attention(np.float32, 256, 128), "min.xorsign.abs"),
        ("sm_90", attention_backward(np.float32, 128), "red.global.add.v4"),
        ("sm_80", attention_backward(bfloat16, 80), "ld.acquire"),
        ("sm_90", attention(bfloat16, 768, 64), "m64n128k16"),
        ("sm_90", attention(bfloat16, 256, 256), "m64n256k16"),
        (
            "sm_90",
            attention(
                bfloat16, 256, 64, softcap=9, dropout=0.1, seed=np.array(0), mask=lambda b, h, i, j: i > j
            ),
            "wgmma",
        ),
        ("sm_90", attention_backward(bfloat16, 256), "m64n256k16"),
        ("sm_75", attention_backward(np.float16, 256), "m16n8k8.row.col.f32.f16"),
        ("sm_86", attention_backward(np.float32, 64, precision="tf32"), "m16n8k8.row.col.f32.tf32"),
        (
            "sm_80",
            lambda: nk.matmul(np.empty((1080, 55, 55), bfloat16), np.empty((1080, 55, 25), bfloat16)),
            "m16n8k16.row.col.f32.bf16",
        ),
        ("sm_86", spmm(bfloat16, 128), "m16n8k16.row.col.f32.bf16"),
        ("sm_90", spmm(np.float16, 16, route="wgmma"), "m64n16k16"),
        ("sm_90", spmm(bfloat16, 8, route="stream"), "m16n8k8.row.col.f32.bf16"),
        ("sm_90", spmm(np.float16, 8, order="F", route="stream"), "m16n8k8"),
        ("sm_90", spmm(bfloat16, 16, route="stream"), "m16n8k16.row.col.f32.bf16"),
        ("sm_90", spmm(bfloat16, 128, route="wgmma"), "m64n128k16"),
        ("sm_90", spmm(np.float32, 32, precision="tf32"), "m16n8k8.row.col.f32.tf32"),
        ("sm_80", spmm(np.float64, 64), "m8n8k4.row.col.f64"),
        ("sm_75", spmm(np.float16, 128, 8), "ld.global.v4"),
        ("sm_90", spmm(np.complex128, 8), "fma.rn.f64"),
        ("sm_75", sddmm(np.float32, 32, "F"), "fma.rn.f32"),
        ("sm_86", sddmm(np.float32, 32, "F", precision="tf32"), "m16n8k8.row.col.f32.tf32"),
        ("sm_80", sddmm(bfloat16, 32), "st.global.v4"),
        ("sm_100", spmm(np.float16, 16), "m16n8k16.row.col.f32.f16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_types_and_sizes(compiled, arch, call, instruction):
    ptx = "".join(compiled(arch, call).values())
    assert instruction in ptx
    assert ".f64" not in ptx or "f64" in instruction


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("route", "order"), [("spread", "C"), ("spread", "F"), ("wgmma", "C")])
def test_products_behind_branches_are_not_serialised(compiled, route, order):
    assert "wgmma" in compiled("sm_90", spmm(bfloat16, 32, 512, order, route, slots=8))[f"spmm_{route}"]


@pytest.mark.filterwarnings("error::RuntimeWarning")  # the assembler's word that it serialised wgmma
@pytest.mark.parametrize(
    ("call", "instruction"),
    [
        (matmul(bfloat16, 8192, 8192, 1024), "k16.f32.bf16.bf16"),
        (matmul(np.float16, bias=np.empty(2048, np.float16), epilogue="gelu"), "k16.f32.f16.f16"),
        (matmul(bfloat16, 16, 4096, 4096, epilogue=lambda x: max(x, 0) ** 2), "k16.f32.bf16.bf16"),
        (matmul(bfloat16, 256, 256, 65536, epilogue="silu"), "k16.f32.bf16.bf16"),
        (matmul(bfloat16, 256, 256, 256, epilogue=lambda x: math.sqrt(abs(x)) / x), "k16.f32.bf16.bf16"),
        (grouped(bfloat16, 2, 2048, 2048), "k16.f32.bf16.bf16"),
        (scaled(float8_e4m3fn), "k32.f32.e4m3.e4m3"),
        (matmul(np.float32, precision="tf32"), "k8.f32.tf32.tf32"),
        (matmul(np.int8), "k32.s32.s8.s8"),
        (matmul(float8_e4m3fn), "k32.f32.e4m3.e4m3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hopper_products(compiled, call, instruction):
    found = compiled("sm_90", call)
    assert all(
        text in found["gemm_wgmma"] for text in (instruction, "cp.async.bulk.tensor", "mbarrier.try_wait")
    )
    assert not [name for name, ptx in found.items() if ".f64" in ptx]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("call", "kernel", "instruction"),
    [
        (packed_attention(bfloat16, 128), "attention_one_pass_wgmma", "cp.reduce.async.bulk"),
        (packed_attention(np.float16, 64), "attention_one_pass_wgmma", "cp.reduce.async.bulk"),
        (packed_attention(bfloat16, 8, np.float32), "fill_unused_tokens", "griddepcontrol"),
        (paged_attention(80), "attention_wgmma", "m64n80k16"),
        (attention_backward(bfloat16, 192), "attention_backward_wgmma", "m64n192k16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hopper_attention(compiled, call, kernel, instruction):
    assert instruction in compiled("sm_90", call)[kernel]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size", [32, 128])
def test_a_sparse_layer_on_hopper(compiled, size):
    found = compiled("sm_90", lambda: sparse_layer(size))
    assert list(found) == ["spmm_wgmma", "sddmm_wgmma"]
    assert all(f"m64n{size}k16" in ptx and ".f64" not in ptx for ptx in found.values())


def test_a_branch_on_the_thread_is_not_taken_for_a_constant(compiled):
    @cuda.jit
    def kernel(out):
        if cuda.threadIdx.x == 0:
            out[0] = 12345
        if not cuda.laneid:
            out[1] = 23456

    def launch():
        with Call(None) as call:
            call.launch(kernel, (call.empty((2,), np.dtype(np.int32)),), 1, 32)

    ptx = compiled("sm_80", launch)["kernel"]
    assert "12345" in ptx and "23456" in ptx


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "cols"), [("sm_75", 1), ("sm_90", 128)])
def test_csr_products(compiled, arch, cols):
    a, b = nk.Csr(sp.csr_array(np.ones((32, 32), np.float32))), np.ones((32, cols), np.float32)
    found = compiled(arch, lambda: (nk.spmm(a, b), nk.sddmm(a, b, b)))
    with replacing(csrmm_config, "FEW_SAMPLED", 0):
        found |= compiled(arch, lambda: nk.sddmm(a, b, b))
    for name in ("csr_spmm_tiles" if cols > 1 else "csr_spmv_tiles", "csr_sddmm", "csr_sddmm_few"):
        assert ("ld.global.v4" in found[name]) == (cols > 1)
        assert "fma.rn.f32" in found[name] or name == "csr_spmv_tiles"
    assert not [name for name, ptx in found.items() if ".f64" in ptx]


@pytest.mark.slow
def test_the_full_sparse_product(compiled):
    a = sp.csr_array(np.ones((2, 2), np.float32))
    ptx = compiled("sm_75", lambda: nk.spgemm(a, a), simulate=True)["spgemm_tables"]
    assert "match.any" in ptx and "atom.shared.cas" in ptx and ".f64" not in ptx


@pytest.mark.slow
def test_searches(compiled):
    a = sp.eye_array(2, k=1, format="csr")
    assert "atom.global.min.s32" in compiled("sm_75", lambda: nk.bfs(a, 0), simulate=True)["frontier_advance"]
    assert (
        "atom.global.max.u64" in compiled("sm_90", lambda: nk.shortest_paths(-a, 0), True)["frontier_alone"]
    )


@pytest.mark.slow
def test_triangle_counts(compiled, monkeypatch):
    a = sp.csr_array(np.ones((3, 3)))
    assert "atom.global.cas.b64" in compiled("sm_90", lambda: nk.triangle_count(a), True)["wedges_list_edges"]
    monkeypatch.setattr("numba_kernels._graph.config.SMALL", 0)
    assert "ld.global.v4" in compiled("sm_90", lambda: nk.triangle_count(a), True)["count_at_hubs"]


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_sparse_kernels(compiled, monkeypatch, arch):
    monkeypatch.setattr("numba_kernels._spgemm.config.SMALL", 0)
    full = sp.csr_array(np.ones((8, 8), np.float32))
    ring = nk.Semiring(max, lambda x, y: 0.5 * x + y, -np.inf, reorder=True)

    def calls():
        nk.k_truss(sp.csr_array(np.ones((24, 24), np.float32)), 0)
        nk.masked_spgemm(full, full, full, semiring=ring, select=lambda x: x > 0.5, empty="drop")

    found = compiled(arch, calls, simulate=True)
    assert "vote.sync" in found["deal_digits"] and "atom.shared.or" in found["masked_hash"]
    assert "shfl.sync" in found["masked_search"] and "vote.sync" in found["masked_search"]
    assert not [name for name, ptx in found.items() if ".f64" in ptx]
