import importlib
import math
import sys

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from support import kernels_of, rngs

import numba_kernels as nk
from numba_kernels._graph import config as graph_config
from numba_kernels._graph import trusses
from numba_kernels._sparse import canonical
from numba_kernels._spgemm import config
from numba_kernels.testing import assert_same_sparse, random_sparse


@given(rng=rngs, data=st.data(), density=st.floats(0, 0.7))
def test_matches_the_cube_of_the_adjacency_matrix(backend, rng, data, density):
    count = data.draw(st.integers(0, 14 if backend == "sim" else 300))
    graph = random_sparse(rng, (count, count), density)
    edges = np.zeros((count, count))
    edges[graph.tocoo().coords] = 1
    edges = np.maximum(edges, edges.T) * (1 - np.eye(count))
    assert nk.triangle_count(graph) == np.einsum("ij,jk,ki", edges, edges, edges, optimize=True) / 6


@pytest.mark.parametrize(
    "edges",
    [[(0, 1), (1, 2), (0, 2), (1, 1)], [(0, 1), (1, 2), (0, 2)] * 2, [(0, 1), (1, 2), (2, 0)]],
    ids=["self-loop", "twice", "cycle"],
)
def test_one_triangle(backend, edges):
    count = nk.triangle_count(sp.coo_array((np.ones(len(edges)), np.transpose(edges)), shape=(3, 3)))
    assert count == 1 and type(count) is int


@pytest.mark.parametrize("seed", range(3))
def test_the_karate_club_under_any_relabelling(backend, seed):
    order = np.random.default_rng(seed).permutation(34)
    graph = nx.to_scipy_sparse_array(nx.karate_club_graph())[order][:, order]
    assert nk.triangle_count(nk.Csr.from_scipy(graph).to_device() if seed else graph) == 45


@pytest.fixture
def as_if_large(monkeypatch):
    """Some vertices are hubs, more have a row in the bit matrix, and the rest have none."""
    monkeypatch.setattr(graph_config, "SMALL", 0)
    monkeypatch.setattr(graph_config, "HUBS", graph_config.HubConfig(5, 12))


@pytest.mark.parametrize(
    "form", ["symmetric", "one entry short", pytest.param("triangle", marks=pytest.mark.slow)]
)
def test_a_large_graph_is_counted_at_its_hubs_and_past_them(kernel_backend, as_if_large, form):
    graph = nx.gnp_random_graph(24, 0.45, seed=0)
    matrix = nx.to_scipy_sparse_array(graph, format="coo")
    if form == "triangle":
        matrix = sp.triu(matrix)
    elif form == "one entry short":
        matrix = sp.coo_array((matrix.data[1:], (matrix.row[1:], matrix.col[1:])), matrix.shape)
    with nk.trace() as trace:
        assert nk.triangle_count(matrix) == sum(nx.triangles(graph).values()) // 3
    assert kernels_of(trace).count("oriented_keys") == (1 if form == "symmetric" else 2)


def test_a_small_graph_takes_few_launches_and_is_still_checked(kernel_backend, monkeypatch):
    matrix = sp.csr_array(np.ones((9, 9)))
    with nk.trace() as trace:
        assert nk.triangle_count(matrix) == math.comb(9, 3)
    assert len(trace.launches) == 7
    monkeypatch.setattr(canonical, "_is_checked_by_kernels", lambda *args: True)  # as for a matrix on a GPU
    matrix.indices[5] = 10**9
    with pytest.raises(ValueError, match="outside its shape"):
        nk.triangle_count(matrix)


@pytest.mark.parametrize("format", ["csr", pytest.param("coo", marks=pytest.mark.slow)])
def test_rows_that_are_empty_or_span_the_warps_runs(backend, format):
    """One row has over two runs of entries, and no edge is stored twice, so a wrong row loses a triangle."""
    graph = nx.gnm_random_graph(600, 150, seed=0)
    graph.add_edges_from((7, other) for other in range(8, 600))
    matrix = sp.triu(nx.to_scipy_sparse_array(graph), format=format)
    assert (
        nk.triangles(matrix).sum() == 3 * nk.triangle_count(matrix) == sum(nx.triangles(graph).values()) > 300
    )


def test_networkx_graphs(backend):
    assert nk.triangle_count(nx.MultiDiGraph(["ab", "bc", "ca", "ac", "cd"])) == 1
    assert nk.triangle_count(nx.Graph()) == 0


@pytest.mark.gpu
def test_a_skewed_graph_is_counted_as_on_the_cpu():
    """It has more vertices than the bit matrix has rows."""
    u, v = (300_000 * np.random.default_rng(0).random((2, 1_500_000)) ** 3).astype(int)
    graph = sp.csr_array((np.ones(len(u)), (u, v)), (300_000,) * 2)
    with nk.using("cpu"):
        expected = nk.triangle_count(graph)
    with nk.using("cuda"):
        assert nk.triangle_count(graph) == nk.triangle_count(graph + graph.T) == expected


@pytest.mark.large
def test_more_than_2_to_the_31_triangles(fast_backend):
    assert nk.triangle_count(sp.csr_array(np.tri(2350, dtype=bool))) == math.comb(2350, 3) > 2**31


def test_a_graph_must_be_square():
    with pytest.raises(ValueError, match="square"):
        nk.triangle_count(sp.eye_array(2, 3))


def matrix_of(graph, value, dtype, count):
    """Symmetric, with stored zeros."""
    edges = [*graph.edges, *((v, u) for u, v in graph.edges)]
    values = np.array([value(u, v) for u, v in edges], dtype)
    return sp.csr_array((values, np.reshape(edges, (-1, 2)).astype(int).T), shape=(count, count))


def networkx_truss(graph, k):
    kept = nx.k_truss(graph, k)
    return matrix_of(kept, lambda u, v: len(nx.common_neighbors(kept, u, v)), np.int64, len(graph))


@given(
    rng=rngs,
    data=st.data(),
    format=st.sampled_from(["csr", "coo", "csc"]),
    k=st.sampled_from([4, 3, 5, 2, 7, 0]),
)
def test_matches_networkx(backend, rng, data, format, k):
    count = data.draw(st.sampled_from([9, 12, 1, 0] if backend == "sim" else [40, 150, 9, 1, 0]))
    matrix = random_sparse(rng, (count, count), rng.random((count, 1)) ** (1 if count < 20 else 6)).asformat(
        format
    )
    graph = nx.empty_graph(count)
    graph.add_edges_from((int(u), int(v)) for u, v in zip(*matrix.tocoo().coords, strict=True) if u != v)
    triangles, clustering = nk.triangles(matrix), nk.clustering(matrix)
    assert (triangles.dtype, clustering.dtype) == (np.int64, np.float64)
    assert triangles.tolist() == list(nx.triangles(graph).values())
    assert clustering.tolist() == list(nx.clustering(graph).values())
    similarity = matrix_of(graph, lambda u, v: next(nx.jaccard_coefficient(graph, [(u, v)]))[2], float, count)
    assert_same_sparse(nk.jaccard(matrix), similarity)
    assert_same_sparse(nk.k_truss(matrix, k), networkx_truss(graph, k))


def test_a_long_chain_of_deletions(backend):
    """In a triangulated tube, only the rims' edges lack a second triangle. A clique at one end stays."""
    graph = nx.Graph()
    for ring, i in np.ndindex(24 if backend == "sim" else 300, 4):
        here, beside = 4 * ring + i, 4 * ring + (i + 1) % 4
        graph.add_edges_from([(here, beside), (here, here + 4), (here, beside + 4)])
    graph = nx.convert_node_labels_to_integers(graph)
    graph.add_edges_from(nx.complete_graph([0, 1, 2, *range(len(graph), len(graph) + 3)]).edges)
    with nk.trace() as trace:
        assert_same_sparse(nk.k_truss(graph, 4), networkx_truss(graph, 4))
    assert backend == "cpu" or kernels_of(trace).count("delete_edges") > 16


def test_a_csr_gives_a_csr_and_any_k_works(backend):
    held = nk.Csr.from_scipy(sp.csr_array(np.tri(4))).to_device()
    assert nk.k_truss(held, np.int8(4)).to_scipy().toarray().tolist() == (2 - 2 * np.eye(4)).tolist()
    assert nk.k_truss(held, 10**30).nnz == 0
    assert nk.jaccard(held).to_scipy().data.tolist() == [0.5] * 12
    with pytest.raises(TypeError, match=r"k is 3\.0"):
        nk.k_truss(held, 3.0)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(importlib.import_module("numba_kernels._runtime.progress"), "_PATIENCE", -1)
    monkeypatch.setattr(config, "BAND", 4)
    monkeypatch.setattr(config, "CPU_BAND", 4)


@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_long_work_shows_a_bar_where_someone_watches(backend, impatient, monkeypatch, capsys, place):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", object())
    assert nk.triangles(nx.complete_graph(5)).sum() == 30
    assert ("triangles:  40%" in capsys.readouterr().err) == (place != "log")


def test_an_interrupt_stops_the_work_and_spoils_nothing(backend, impatient, monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, nk.trace() as trace, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys.stderr, "isatty", lambda: True)
        patch.setattr("tqdm.tqdm", interrupt)
        nk.triangles(nx.complete_graph(5))
    assert sum(name in ("masked_subwarps", "masked_cpu") for name in kernels_of(trace)) == 1
    assert nk.triangles(nx.complete_graph(5)).sum() == 30


def networkx_truss_numbers(graph):
    numbers, kept, k = nx.Graph(), graph, 2
    while kept.edges:
        numbers.add_edges_from(kept.edges, k=k)
        kept, k = nx.k_truss(kept, k + 1), k + 1
    return matrix_of(graph, lambda u, v: numbers[u][v]["k"], np.int64, len(graph))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_truss_numbers(backend, monkeypatch, seed):
    """The lists of neighbours are made anew, and two hubs' edge has more triangles than a warp has lanes."""
    monkeypatch.setattr(trusses, "_ROUNDS_AT_ONCE", 2)
    graph = nx.gnp_random_graph(11 if backend == "sim" else 120, 0.6 if backend == "sim" else 0.2, seed)
    graph.add_edge(2, len(graph))
    graph.add_edges_from([(0, 1), *((hub, len(graph) + other) for other in range(36) for hub in (0, 1))])
    with nk.trace() as trace:
        assert_same_sparse(nk.truss_numbers(graph), networkx_truss_numbers(graph))
    assert backend == "cpu" or "mark_remaining" in kernels_of(trace)
    assert nk.truss_numbers(sp.eye_array(3)).nnz == 0


def test_lists_that_are_made_anew_keep_the_edges_about_to_go(kernel_backend, monkeypatch):
    """Two triangles share a base, which must learn that their sides have gone."""
    monkeypatch.setattr(trusses, "_ROUNDS_AT_ONCE", 1)
    monkeypatch.setattr(trusses, "_STALE", 2)
    graph = nx.Graph([(0, 1), (0, 2), (1, 2), (0, 3), (1, 3)])
    assert nk.truss_numbers(graph).data.tolist() == [3] * 10


def test_jaccard_of_pairs(backend):
    graph = nx.relabel_nodes(nx.star_graph(140), str)
    graph.add_edges_from(("1", str(other)) for other in range(5, 143))
    graph.add_nodes_from("ab")
    pairs = [("0", "1"), ("1", "0"), ("2", "7"), ("7", "7"), ("a", "b"), ("a", "0"), ("0", "142")]
    expected = [value for _, _, value in nx.jaccard_coefficient(graph, pairs)]
    assert nk.jaccard(graph, pairs).tolist() == expected
    assert nk.jaccard(sp.csr_array(np.tri(3)), np.array([[0, 2]], np.uint8)).tolist() == [1 / 3]
    assert nk.jaccard(sp.eye_array(2), []).shape == (0,)


@pytest.mark.parametrize(
    ("pairs", "error", "message"),
    [([[0, 3]], ValueError, "0 to 2"), ([0, 1], ValueError, "shape"), ([[0.0, 1]], TypeError, "integers")],
)
def test_bad_pairs_are_refused(pairs, error, message):
    with pytest.raises(error, match=message):
        nk.jaccard(sp.eye_array(3), pairs)
