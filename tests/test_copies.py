"""A shipped kernel can be copied into a notebook, changed, and run in the original's place."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from support import by_route, replacing, require_compiler

import numba_kernels as nk
from numba_kernels._csrmm import config as csrmm_config
from numba_kernels._gemm import config_thin
from numba_kernels._graph import config as graph_config
from numba_kernels._graph import trusses
from numba_kernels._runtime import Call
from numba_kernels._sparse.canonical import by_kernels
from numba_kernels._sparse.csr import source_of
from numba_kernels._spgemm import config as spgemm_config

PACKAGE = Path(nk.__file__).parent


def run_cell(source):
    exec(source, namespace := {})
    return namespace


def numbers(*shape, dtype=np.float16):
    return np.random.default_rng(len(shape)).integers(-2, 3, shape).astype(dtype)


def matmul(dtype, k=16):
    return lambda: nk.matmul(numbers(8, k, dtype=dtype), numbers(k, 8, dtype=dtype))


def attention(dtype=np.float16, queries=17, keys=8, **options):
    q, k = numbers(queries, 16, dtype=dtype), numbers(keys, 16, dtype=dtype)
    return lambda: nk.attention(q, k, k, **options)


def backward(dtype=np.float16, **options):
    x = numbers(4, 16, dtype=dtype)
    with nk.using("cpu"):
        out, lse = nk.attention(x, x, x, return_lse=True)
    return lambda: nk.attention_backward(x, x, x, x, out, lse, **options)


def varlen():
    q, k, offsets = numbers(6, 2, 16), numbers(6, 1, 16), np.array([0, 2, 5])
    out, lse = nk.attention_varlen(q, k, k, offsets, offsets, return_lse=True)
    return out, *nk.attention_varlen_backward(q, q, k, k, out, lse, offsets, offsets)


def spmm(route, size, dtype=np.float16):
    def call():
        with by_route(route):
            return nk.BlockedEll.from_dense(numbers(size, 2 * size, dtype=dtype), size) @ numbers(
                2 * size, 8, dtype=dtype
            )

    return call


def sddmm():
    return nk.sddmm(nk.BlockedEll.from_dense(np.eye(16), 16), numbers(16, 8), numbers(16, 8)).T.values


def deep_sddmm(dtype=np.float16):
    x = numbers(16, 16, dtype=dtype)
    return nk.sddmm(nk.BlockedEll.from_dense(np.eye(16), 16), x, x, precision="tf32").values


def scaled_diagonal():
    return (2 * nk.BlockedEll.from_dense(numbers(4, 4), 2)).diagonal()


@replacing(spgemm_config, "SMALL", 0)
def masked():
    a, b = sp.csr_array(np.ones((1, 60))), sp.csr_array(np.ones((60, 4)))
    long = sp.csr_array(np.ones((1, 260))), sp.eye_array(260, format="csr")
    busy = a, sp.csr_array(np.ones((20, 60))), sp.csr_array(np.ones((1, 20)))
    return (
        nk.masked_spgemm(a, b, sp.csr_array(np.ones((1, 4))), empty="drop"),
        nk.masked_spgemm(*long, long[0], transpose_b=True),
        nk.masked_spgemm(*busy, transpose_b=True),
    )


def graphs():
    clique = np.ones((7, 7))
    clique[6, 1:] = clique[1:, 6] = 0
    graph = sp.csr_array(clique)
    return nk.k_truss(graph, 3), nk.clustering(graph), nk.jaccard(graph), nk.triangle_count(graph)


@replacing(graph_config, "SMALL", 0)
@replacing(trusses, "_ROUNDS_AT_ONCE", 2)
def more_graphs():
    graph = sp.block_diag([np.tri(3), np.tri(2), np.tri(2), np.tri(4)], "csr")
    return nk.triangle_count(graph), nk.truss_numbers(graph), nk.jaccard(graph, [[0, 1]])


def searches():
    graph = sp.csr_array(np.tri(3))
    return nk.bfs(graph, 1), nk.shortest_paths(graph, 1), nk.pagerank(graph, tol=0.5)


def csr_products():
    a, b, ordered = sp.csr_array(np.tri(3)), np.arange(3.0), nk.Semiring(max, min, 0)
    with replacing(csrmm_config, "FEW", 0):
        tiled = nk.spmm(a, b), nk.spmm(a, np.tri(3))
    with replacing(csrmm_config, "FEW_SAMPLED", 0):
        tiled += (nk.sddmm(a, b, b),)
    return *tiled, nk.spmm(a, b, semiring=ordered), nk.sddmm(a, b, b), nk.spgemm(a, a)


def merged_rows():
    with replacing(spgemm_config, "FEW_ROWS", 0):
        return nk.spgemm(sp.csr_array(np.tri(3)), sp.csr_array(np.tri(3)))


def unordered_entries():
    entries = sp.coo_array(([1.0, 2.0, 3.0], ([1, 0, 1], [0, 1, 0])), shape=(2, 2))
    with Call(None) as call:
        return call.to_host(by_kernels(call, source_of("a", entries)).values).copy()


def small_products():
    with replacing(config_thin, "MANY", 2):
        return nk.matmul(numbers(2, 2, 2), numbers(2, 2, 2))


CASES = {
    "gemm_wgmma": ("sm_90", matmul(np.float16)),
    "gemm_mma sum_parts": ("sm_80", matmul(np.float16, 1024)),
    "gemm_fma": ("sm_80", matmul(np.float32)),
    "gemv_along": ("sm_80", lambda: nk.matmul(numbers(2, 256, dtype=np.float32), numbers(256))),
    "gemv_across": ("sm_80", lambda: nk.matmul(numbers(3, dtype=np.float32), numbers(3, 64))),
    "gemm_small": ("sm_80", small_products),
    "plan_groups": ("sm_80", lambda: nk.grouped_matmul(numbers(3, 8), numbers(1, 8, 8), [1, 3])),
    "gemm_tiled": ("sm_80", matmul(np.int32)),
    "attention_wgmma": ("sm_90", attention()),
    "attention_mma classify_tiles link_tiles": ("sm_80", attention(keys=130, mask=lambda b, h, i, j: j <= i)),
    "attention_scalar": ("sm_75", attention(np.float32)),
    "attention_few_queries": ("sm_80", attention(queries=1)),
    "merge_parts": ("sm_80", lambda: nk.merge_attention(numbers(2, 3, 4), numbers(2, 3, dtype=np.float32))),
    "find_extents fill_unused_tokens": ("sm_80", varlen),
    "attention_one_pass_wgmma finish_dq order_sequences clear_counters sum_groups": ("sm_90", varlen),
    "attention_backward_wgmma attention_statistics sink_gradients": (
        "sm_90",
        backward(sinks=np.zeros(1), return_dsinks=True),
    ),
    "attention_backward_mma attention_dq fold": ("sm_80", backward(bias=np.zeros(4), return_dbias=True)),
    "attention_backward_scalar": ("sm_75", backward(np.float32)),
    "spmm_wgmma": ("sm_90", spmm("wgmma", 16)),
    "spmm_spread": ("sm_90", spmm("spread", 16)),
    "spmm_stream": ("sm_90", spmm("stream", 8)),
    "spmm_mma mark_blocks gather_blocks": ("sm_80", spmm("mma", 8)),
    "spmm_subwarps": ("sm_80", spmm("subwarps", 3, np.float32)),
    "spmm_general": ("sm_80", spmm("general", 3, np.float32)),
    "place_blocks mend_columns": ("sm_80", spmm("dense", 4)),
    "sddmm_tiles transpose_blocks": ("sm_80", sddmm),
    "sddmm_wgmma": ("sm_90", deep_sddmm),
    "round_to_tf32": ("sm_75", lambda: deep_sddmm(np.float32)),
    "scale_values read_diagonal": ("sm_80", scaled_diagonal),
    "masked_merge masked_merge_hubs masked_search masked_hash transposed_keys gather_kept": ("sm_80", masked),
    "count_ends degree_keys invert oriented_keys both_ways add_to_ends finish_vertices finish_edges "
    "mark_strong count_up queue_weak next_round delete_edges sort_few scan_chunks "
    "masked_subwarps wedges_count_ends wedges_make_room wedges_list_edges wedges_close": (
        "sm_80",
        graphs,
    ),
    "fill_hub_matrix count_at_hubs next_round_or_level peel_level mark_remaining jaccard_pairs sum_chunks": (
        "sm_80",
        more_graphs,
    ),
    "frontier_start frontier_alone frontier_advance mark_unreached inspect_lengths update_ranks "
    "compress_keys gather": ("sm_90", searches),
    "csr_spmm_start csr_spmv_tiles csr_spmm_tiles csr_spmm_finish csr_spmm_rows csr_sddmm find_first_rows "
    "csr_sddmm_few spgemm_survey spgemm_list_tasks spgemm_tables": ("sm_90", csr_products),
    "spgemm_merge": ("sm_90", merged_rows),
    "count_digits deal_digits": ("sm_80", lambda: nk.Csr(sp.csr_array(np.tri(24))).T.indices),
    "inspect_entries entry_keys mark_first_keys gather_pattern gather_values": ("sm_80", unordered_entries),
}


def as_arrays(result):
    if isinstance(result, tuple):
        return [array for part in result for array in as_arrays(part)]
    return [result.toarray() if sp.issparse(result) else np.asarray(result)]


@pytest.mark.slow
@pytest.mark.parametrize("names", CASES, ids=lambda names: names.split()[0])
def test_a_copy_gives_the_same_result(names):
    arch, call = CASES[names]
    with nk.using("sim", arch):
        with nk.trace() as trace:
            expected = call()
        sources = {launch.kernel: launch.source for launch in trace.launches}
        copies = {name: run_cell(sources[name])[name] for name in names.split()}
        with nk.using(kernels=copies), nk.trace() as trace:
            found = call()
    ran = {launch._code.function for launch in trace.launches}
    assert {copy.py_func for copy in copies.values()} <= ran
    for mine, theirs in zip(as_arrays(found), as_arrays(expected), strict=True):
        np.testing.assert_array_equal(mine, theirs)


def test_those_cases_cover_every_kernel():
    covered = set(" ".join(CASES).split())
    for path in PACKAGE.glob("*/kernels/*.py"):
        kernels = set(re.findall(r"^@cuda\.jit\ndef (\w+)", path.read_text(), re.M))
        assert kernels <= run_cell(path.read_text()).keys()
        assert kernels <= covered or path.parent.parent.name == "_runtime", path


def pasted(*names):
    """Several of attention's files in one cell, without their imports of each other."""
    own = {f"numba_kernels._attention.kernels.{name}" for name in names}
    files = (ast.parse((PACKAGE / "_attention" / "kernels" / f"{name}.py").read_text()) for name in names)
    nodes = (node for file in files for node in file.body if getattr(node, "module", None) not in own)
    return "\n".join(map(ast.unparse, nodes))


@pytest.mark.slow
def test_a_copy_with_its_own_structs_and_device_functions():
    kernel, call, cell = "attention_wgmma", attention(), pasted("mask", "softmax", "forward_sm90")
    assert "return share *" in cell

    def launched(kernels):
        with nk.using("sim", "sm_90", kernels), nk.trace() as trace:
            return call(), trace.launches[-1]

    expected, shipped = launched({})
    same, copy = launched({kernel: run_cell(cell)[kernel]})
    doubled, changed = launched({kernel: run_cell(cell.replace("return share", "return 2 * share"))[kernel]})
    np.testing.assert_array_equal(same, expected)
    np.testing.assert_allclose(doubled, 2 * expected, rtol=0, atol=2**-23)  # but for subnormal numbers
    narrowed = run_cell(cell.replace("8 * j + side >= stop", "8 * j + side >= stop - 7"))[kernel]
    assert (launched({kernel: narrowed})[0] == numbers(8, 16)[0]).all()  # only the first key is left
    assert copy.source is None  # `exec` keeps no text

    require_compiler()
    assert instructions(copy) == instructions(shipped) != instructions(changed)
    assert changed.local_bytes == 0


def instructions(launch):
    return re.findall(r"^\s+([a-z][\w.]+)\s", launch.ptx, re.M)
