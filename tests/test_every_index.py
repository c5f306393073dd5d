"""For each kernel, one problem in which every index passes 0 and every ring goes round.

The properties draw small problems for the simulator, which often have one batch entry or one tile. Here the
tiles are made small instead, and the GPU has two multiprocessors. `tools/plant_faults.py` tests these tests.
"""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from attention_support import change_tilings, check_forward_and_backward, paged
from support import by_route, kernels_of, multiprocessors, needs_hopper

import numba_kernels as nk
from numba_kernels._attention import config_sm80 as attention_tilings
from numba_kernels._attention import config_sm90 as attention_sm90
from numba_kernels._gemm import costs_sm80 as gemm_tilings
from numba_kernels._gemm import costs_sm90
from numba_kernels.device import _arguments
from numba_kernels.testing import assert_attention, random_array


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def launched(kernel_backend):
    """Gives the names of the kernels that have run so far."""
    with nk.trace() as trace, multiprocessors(2):
        yield lambda: set(kernels_of(trace))


@pytest.fixture
def short_steps(monkeypatch):
    """Attention takes 16 keys to a step."""
    monkeypatch.setattr(attention_sm90, "forward_keys", lambda *args: 16)
    monkeypatch.setattr(attention_sm90, "backward_cols", lambda *args: 16)
    change_tilings(monkeypatch, {"keys": 16}, {"keys": 16, "queries": 16, "warps": 1})


def whole_numbers(rng, shape, dtype):
    return rng.integers(-2, 3, shape).astype(dtype)


def heads_of(rng, dtype, queries, keys, group=2, batch=2, key_heads=2, dim=8):
    shapes = (key_heads * group, queries), (key_heads, keys), (key_heads, keys)
    return [random_array(rng, (batch, *shape, dim), dtype) for shape in shapes]


WGMMA, MMA = pytest.param("wgmma", "sm_90", marks=needs_hopper), ("mma", "sm_80")


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "arch"), [WGMMA, MMA, ("scalar", "sm_75")])
def test_attention_over_batches_and_groups_of_heads(launched, short_steps, rng, kernel, arch):
    """The options are the same code in every kernel, so only the quickest has them all."""
    dtype, group, queries, keys = (np.float32, 2, 2, 3) if kernel == "scalar" else (np.float16, 3, 18, 34)
    q, k, v = heads_of(rng, dtype, queries, keys, group)
    options = {"alibi_slopes": rng.uniform(0, 0.2, (2, 6)), "dropout": 0.2, "seed": 1}
    options["bias"] = random_array(rng, (2, 6, 1, keys), np.float32)
    with nk.using(arch=arch), multiprocessors(1):
        check_forward_and_backward(rng, q, k, v, **options if kernel == "mma" else {})
    assert launched() >= {f"attention_{kernel}", f"attention_backward_{kernel}"}


@pytest.mark.slow
def test_attention_over_scalar_tiles(launched, rng):
    q, k, v = heads_of(rng, np.float32, 66, 66, group=1, batch=1, key_heads=1, dim=2)
    with nk.using(arch="sm_75"):
        check_forward_and_backward(rng, q, k, v, window=(3, 0))
    assert "attention_scalar" in launched()


def in_a_corner(batch, head, i, j):
    """Which squares of the plan are hidden differs for each batch entry and head."""
    return (i // 128 == batch) & (j // 128 == head) & (i % 128 < 9 + j % 3) & (j % 128 < 12)


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "arch"), [WGMMA, MMA])
def test_attention_over_tiles_with_a_planned_mask(launched, rng, kernel, arch):
    q, k, v = heads_of(rng, np.float16, 134, 134, group=1)
    with nk.using(arch=arch):
        check_forward_and_backward(rng, q, k, v, mask=in_a_corner, window=(130, 130))
    assert launched() >= {f"attention_{kernel}", f"attention_backward_{kernel}", "link_tiles"}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "queries", "dim"), [(np.float16, 17, 136), (np.float64, 2, 66)])
def test_attention_over_slices_of_wide_heads(launched, rng, dtype, queries, dim):
    q, k, v = heads_of(rng, dtype, queries, 3, group=1, batch=1, key_heads=1, dim=dim)
    with nk.using(arch="sm_75"):
        check_forward_and_backward(rng, q, k, v)


@pytest.mark.slow
@pytest.mark.parametrize(("page_size", "queries"), [(7, 9), (7, 18), (8, 18)])
def test_attention_over_pages(launched, rng, page_size, queries):
    q, k, v = heads_of(rng, np.float16, queries, 40)
    lengths = np.array([23, 40])
    out, lse = nk.attention_paged(q, *paged(rng, k, v, page_size, lengths), causal=True, return_lse=True)
    assert_attention({"out": out, "lse": lse}, q, k, v, kv_lengths=lengths, causal=True)


@pytest.mark.slow
def test_attention_over_packed_sequences(launched, rng):
    q, k, v = (x[0].swapaxes(0, 1) for x in heads_of(rng, np.float16, 12, 15, batch=1))
    offsets = [0, 5, 12], [0, 9, 15]
    out, lse = nk.attention_varlen(q, k, v, *offsets, return_lse=True)
    dq, dk, dv = nk.attention_varlen_backward(q, q, k, v, out, lse, *offsets)
    for rows, cols in (slice(0, 5), slice(0, 9)), (slice(5, 12), slice(9, 15)):
        found = {"out": out[rows], "dq": dq[rows], "dk": dk[cols], "dv": dv[cols]}
        found = {name: array.swapaxes(0, 1) for name, array in found.items()} | {"lse": lse[:, rows]}
        assert_attention(found, *(x.swapaxes(0, 1)[None] for x in (q[rows], k[cols], v[cols], q[rows])))


def test_attention_over_splits_of_keys(launched, monkeypatch, rng):
    """Each block has three steps, for its two stages."""
    monkeypatch.setattr(attention_tilings, "num_splits", lambda *args: 2)
    q, k, v = heads_of(rng, np.float16, 2, 330, group=3, dim=72)
    out, lse = nk.attention(q[..., :8], k[..., :8], v, return_lse=True)
    assert_attention({"out": out, "lse": lse}, q[..., :8], k[..., :8], v)
    assert launched() >= {"attention_few_queries", "merge_parts"}


def test_attention_merged_in_runs(launched, rng):
    q, k, v = heads_of(rng, np.float32, 9, 7)
    with nk.using("cpu"):
        parts = [nk.attention(q, k[:, :, n : n + 1], v[:, :, n : n + 1], return_lse=True) for n in range(7)]
    out, lse = nk.merge_attention(*map(list, zip(*parts, strict=True)))
    assert_attention({"out": out, "lse": lse}, q, k, v)


def test_attention_merged_from_many_parts(launched, rng):
    q, k, v = heads_of(rng, np.float32, 2, 40, group=1)
    k[:, :, -2:] = q  # so that the largest sums come after the first batch of loads
    with nk.using("cpu"):
        parts = [nk.attention(q, k[:, :, n : n + 1], v[:, :, n : n + 1], return_lse=True) for n in range(40)]
    out, lse = nk.merge_attention(*map(list, zip(*parts, strict=True)))
    assert_attention({"out": out, "lse": lse}, q, k, v)


@pytest.fixture
def small_tiles(monkeypatch):
    """Gives a function that sets the number of parts of k."""
    monkeypatch.setattr(_arguments, "_BAND", 64)  # so that there are whole bands and a short one
    monkeypatch.setattr(
        gemm_tilings, "_tiles", lambda route, arch: [(32, 32, 32 // route.a_type.itemsize, 1, 2, 3, True, 1)]
    )

    def split(parts):
        monkeypatch.setattr(gemm_tilings, "splits_of", lambda *args: [parts])
        monkeypatch.setattr(costs_sm90, "choose", lambda *args: costs_sm90.Choice(64, 64, 1, parts))

    return split


GEMM = [
    pytest.param("gemm_wgmma", "sm_90", np.float16, 64, marks=needs_hopper, id="wgmma"),
    pytest.param("gemm_mma", "sm_80", np.float16, 16, id="mma"),
    pytest.param("gemm_fma", "sm_80", np.float32, 8, id="fma"),
]
TILED = pytest.param("gemm_tiled", "sm_80", np.int32, 16, id="tiled")


@pytest.mark.parametrize(("kernel", "arch", "dtype", "depth"), [*GEMM, TILED])
def test_gemm_over_two_batch_axes(launched, small_tiles, rng, kernel, arch, dtype, depth):
    small_tiles(1)
    a = whole_numbers(rng, (3, 2, 3, 8), dtype).swapaxes(0, 1)  # so that the axes cannot be merged
    b, (old, bias) = whole_numbers(rng, (2, 3, 8, 8), dtype), whole_numbers(rng, (2, 2, 3, 3, 8), dtype)
    with nk.using(arch=arch):
        np.testing.assert_array_equal(nk.matmul(a, b, beta=1, out=old.copy(), bias=bias), a @ b + old + bias)
    assert kernel in launched()


@pytest.mark.parametrize(("kernel", "arch", "dtype", "depth"), [*GEMM, TILED])
def test_gemm_over_bands_of_tiles(launched, small_tiles, rng, kernel, arch, dtype, depth):
    small_tiles(1)
    k, cols = depth + 8 if kernel == "gemm_tiled" else 4 * depth + 8, 72
    a, b = whole_numbers(rng, (70, k), dtype), whole_numbers(rng, (k, cols), dtype)
    with nk.using(arch=arch):
        np.testing.assert_array_equal(nk.matmul(a, b), a @ b)
    assert kernel in launched()


@pytest.mark.parametrize(("kernel", "arch", "dtype", "depth"), GEMM)
def test_gemm_over_parts_of_k(launched, small_tiles, rng, kernel, arch, dtype, depth):
    small_tiles(10)  # more than the sum has loads in flight
    a, b = whole_numbers(rng, (2, 3, 10 * depth), dtype), whole_numbers(rng, (2, 10 * depth, 8), dtype)
    with nk.using(arch=arch):
        np.testing.assert_array_equal(nk.matmul(a, b), a @ b)
    assert launched() >= {kernel, "sum_parts"}


def blocks_of(rng, size, block_rows, block_cols, dtype, kept=0.7):
    """A dense matrix with zero blocks and a ragged edge, and its `BlockedEll`."""
    keeps = np.kron(rng.random((block_rows, block_cols)) < kept, np.ones((size, size), bool))
    dense = (rng.choice([-1, 1, 2], keeps.shape) * keeps).astype(dtype)[:-1]
    with nk.using("cpu"):
        return dense, nk.BlockedEll.from_dense(dense, size)


@pytest.mark.parametrize(
    ("route", "arch", "dtype", "size", "blocks", "cols"),
    [
        pytest.param("wgmma", "sm_90", np.float16, 64, (5, 9), 264, marks=needs_hopper),
        pytest.param("stream", "sm_90", np.float16, 8, (34, 90), 136, marks=needs_hopper),
        pytest.param(
            "stream", "sm_90", np.float16, 16, (20, 54), 136, marks=[needs_hopper, pytest.mark.slow]
        ),
        ("mma", "sm_80", np.float16, 72, (2, 4), 136),
        ("mma", "sm_80", np.float16, 136, (2, 1), 8),
        ("mma", "sm_80", np.float16, 16, (2, 130), 24),
        ("subwarps", "sm_80", np.float32, 11, (3, 3), 136),
        ("subwarps", "sm_80", np.float32, 2, (2, 300), 1),
        ("general", "sm_80", np.float32, 35, (2, 2), 35),
        ("dense", "sm_80", np.float16, 4, (3, 4), 9),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_spmm_over_rows_and_strips(launched, rng, monkeypatch, route, arch, dtype, size, blocks, cols):
    monkeypatch.setattr("numba_kernels._spmm.config_sm90.tile_width", lambda *args: 256)
    dense, a = blocks_of(rng, size, *blocks, dtype, 0.08 if route == "stream" else 0.7)
    b = whole_numbers(rng, (dense.shape[1], cols), dtype)
    with nk.using(arch=arch), by_route(route):
        np.testing.assert_array_equal(a @ b, dense.astype(float) @ b)
    assert {"dense": "mend_columns"}.get(route, f"spmm_{route}") in launched()


@pytest.mark.parametrize(
    ("dtype", "size", "blocks", "depth"),
    [(np.float16, 72, (2, 3), 136), (np.float32, 8, (2, 24), 72), (np.float32, 35, (2, 2), 8)],
)
def test_sddmm_over_rows_and_strips(launched, rng, dtype, size, blocks, depth):
    dense, pattern = blocks_of(rng, size, *blocks, dtype)
    x, y = (whole_numbers(rng, (length, depth), dtype) for length in dense.shape)
    with nk.using(arch="sm_80"):
        np.testing.assert_array_equal(nk.sddmm(pattern, x, y).to_scipy().toarray(), (x @ y.T) * (dense != 0))
    assert "sddmm_tiles" in launched()


@needs_hopper
def test_hopper_sddmm_over_rows_and_strips(launched, rng, monkeypatch):
    monkeypatch.setattr("numba_kernels._spmm.config_sm90.cheapest", lambda costs: 1)  # two parts
    dense, _ = blocks_of(rng, 16, 3, 24, np.float16)
    dense[16:32, 64:] = 0  # so that a tile is only padding
    with nk.using("cpu"):
        pattern = nk.BlockedEll.from_dense(dense, 16)
    x, y = (whole_numbers(rng, (length, 200), np.float16) for length in dense.shape)
    with nk.using(arch="sm_90"):
        np.testing.assert_array_equal(nk.sddmm(pattern, x, y).to_scipy().toarray(), (x @ y.T) * (dense != 0))
    assert "sddmm_wgmma" in launched() and pattern.values.shape[1] > 256


def test_masked_tables_over_several_owners(launched, monkeypatch, rng):
    """Each of the long rows of a and of b owns a table, and there are more of those than blocks."""
    monkeypatch.setattr("numba_kernels._spgemm.config.SMALL", 0)
    lengths = np.array([400, 300, 350] + [30] * 40)[:, None]
    a, b = (
        sp.csr_array(rng.integers(1, 4, (43, 500)) * (rng.random((43, 500)) < lengths / 500)) for _ in "ab"
    )
    mask = sp.csr_array((lengths > 30) ^ (lengths.T > 30))
    found = nk.masked_spgemm(a, b, mask, transpose_b=True)
    np.testing.assert_array_equal(found.toarray(), (a @ b.T).toarray() * mask.toarray())
    assert "masked_hash" in launched()


def test_truss_deletes_more_edges_than_there_are_warps(launched):
    """Each of six tents stands on an edge of a clique, and lends it a triangle until its poles go."""
    graph = nx.complete_graph(12)
    graph.add_edges_from((12 + tent, 2 * tent + pole) for tent in range(6) for pole in (0, 1))
    found = nk.k_truss(nx.to_scipy_sparse_array(graph, range(18)), 4).toarray()
    np.testing.assert_array_equal(found, np.pad(10 - 10 * np.eye(12), (0, 6)))
    assert "delete_edges" in launched()
