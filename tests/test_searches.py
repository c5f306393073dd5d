"""`bfs`, `shortest_paths` and `pagerank`."""

import importlib
import sys

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse import csgraph
from support import kernels_of

import numba_kernels as nk
from numba_kernels._graph import searches, searches_cpu


def random_graph(count, degree=2):
    """Directed, with stored zeros, and with two hubs in a row whose own rows are several pieces long."""
    rng = np.random.default_rng(count)
    u, v = rng.integers(0, count - 5, (2, degree * count))
    hubs = np.repeat([0, 1], [count // 2, count // 2])
    graph = sp.csr_array(
        (np.ones(len(u) + len(hubs)), (np.r_[u, hubs], np.r_[v, 1 : len(hubs) - 4, :5])), (count,) * 2
    )
    graph.data = (rng.random(graph.nnz) * (rng.random(graph.nnz) > 0.05)).astype(np.float32)
    return graph


def assert_searches(graph, source):
    hops, found = csgraph.dijkstra(graph, indices=source, unweighted=True), nk.bfs(graph, source)
    np.testing.assert_array_equal(found, np.where(np.isinf(hops), -1, hops).astype(np.int32), strict=True)
    np.testing.assert_array_equal(
        nk.shortest_paths(graph, source), csgraph.dijkstra(graph, indices=source), strict=True
    )


def test_searches_match_scipy(backend):
    assert_searches(random_graph(300 if backend == "sim" else 50_000, 1 if backend == "sim" else 4), 0)


def test_a_frontier_of_more_items_than_the_grid_has_lanes(kernel_backend):
    count = 140 if kernel_backend == "sim" else 400_000
    u, v = np.r_[np.zeros(count, int), 1 : count + 1], np.arange(1, 2 * count + 1)
    graph = sp.csr_array((np.ones(2 * count), (u, v)), (2 * count + 1,) * 2)
    assert nk.bfs(graph, 0).tolist() == [0] + [1] * count + [2] * count


def test_a_long_thin_graph_takes_few_launches(backend):
    count = 40 if backend == "sim" else 30_000
    with nk.trace() as trace:
        assert_searches(sp.eye_array(count, k=1, format="csr", dtype=np.int8), 2)
    assert kernels_of(trace).count("frontier_alone") <= 2 * (8 if backend == "sim" else 72)


def test_a_grid(fast_backend):
    line = sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(700, 700))
    grid = sp.kronsum(line, line, format="csr")
    grid.data = np.random.default_rng(0).uniform(1, 2, grid.nnz)
    assert_searches(grid, 350 * 701)


def test_negative_lengths(backend, monkeypatch):
    """Heights change no cycle's length, so none becomes negative."""
    monkeypatch.setattr(searches, "_FIRST_CHECK", 1)
    graph = random_graph(24 if backend == "sim" else 500).astype(np.float64)
    heights, (u, v) = np.random.default_rng(0).integers(-9, 9, graph.shape[0]), graph.tocoo().coords
    graph.data = np.round(9 * graph.data) + heights[u] - heights[v]
    np.testing.assert_array_equal(nk.shortest_paths(graph, 0), csgraph.bellman_ford(graph, indices=0))


@pytest.mark.parametrize("count", [5, 150])
def test_a_negative_cycle_is_found_early_and_only_where_it_is_reached(backend, monkeypatch, count):
    monkeypatch.setattr(searches, "_FIRST_CHECK", 8)
    looks, look = [], searches._has_negative_cycle
    monkeypatch.setattr(searches, "_has_negative_cycle", lambda *args: looks.append(look(*args)) or looks[-1])
    graph = sp.csr_array(([1, 2, 2, -5], ([0, 1, 2, 3], [1, 2, 3, 1])), (count, count))
    with pytest.raises(ValueError, match="negative length"):
        nk.shortest_paths(graph, 0)
    assert looks == ([] if count == 5 else [True])
    assert nk.shortest_paths(graph, 4)[:5].tolist() == [np.inf] * 4 + [0]


@pytest.mark.parametrize("kind", [pytest.param(nx.Graph, marks=pytest.mark.slow), nx.MultiDiGraph])
def test_networkx_graphs(backend, kind):
    graph = kind([("a", "b", {"weight": 5}), ("a", "b", {"weight": 2}), ("b", "c"), ("d", "a"), ("c", "c")])
    hops, lengths = nx.shortest_path_length(graph, "b"), nx.shortest_path_length(graph, "a", weight="weight")
    assert nk.bfs(graph, "b").tolist() == [hops.get(node, -1) for node in graph]
    assert nk.shortest_paths(graph, "a").tolist() == [lengths.get(node, np.inf) for node in graph]
    np.testing.assert_allclose(
        nk.pagerank(graph, tol=0.01), list(nx.pagerank(graph, tol=0.01).values()), 1e-13
    )


def test_pagerank_matches_networkx(backend):
    """Some vertices have no edges going out, and others only edges of weight 0."""
    graph, tol = (random_graph(40, 1), 3e-3) if backend == "sim" else (random_graph(3000, 1), 1e-12)
    graph.data[graph.indptr[2] : graph.indptr[6]] = 0
    expected = nx.pagerank(
        nx.from_scipy_sparse_array(graph.astype(float), create_using=nx.DiGraph), 0.7, tol=tol
    )
    found = nk.pagerank(nk.Csr(graph).to_device(), 0.7, tol=tol)
    np.testing.assert_allclose(
        found.copy_to_host() if backend == "cuda" else found, list(expected.values()), 1e-12
    )
    assert nk.pagerank(sp.csr_array((0, 0))).shape == (0,)
    with pytest.raises(RuntimeError, match="max_iter=1 "):
        nk.pagerank(graph, tol=1e-12, max_iter=1)


@pytest.mark.parametrize("function", [nk.bfs, nk.shortest_paths, lambda graph, _: nk.pagerank(graph)])
def test_long_work_shows_a_bar_and_can_be_interrupted(backend, monkeypatch, function):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(importlib.import_module("numba_kernels._runtime.progress"), "_PATIENCE", -1)
    monkeypatch.setattr(searches, "_LAUNCHES", (0, 1))
    monkeypatch.setattr(searches_cpu, "_STEP", 1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("tqdm.tqdm", interrupt)
    with pytest.raises(KeyboardInterrupt):
        function(sp.eye_array(9, k=1), 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nk.bfs(sp.eye_array(3), 3), ValueError, "source is 3"),
        (lambda: nk.bfs(sp.eye_array(3), 1.0), TypeError, "source is 1.0"),
        (lambda: nk.bfs(nx.path_graph(3), "a"), ValueError, "a node of the graph"),
        (lambda: nk.bfs(sp.eye_array(3, 4), 0), ValueError, "square"),
        (lambda: nk.shortest_paths(sp.eye_array(3) * np.nan, 0), ValueError, "NaN"),
        (lambda: nk.shortest_paths(sp.eye_array(3) * 1j, 0), TypeError, "real"),
        (lambda: nk.pagerank(nx.Graph([(0, 1, {"weight": None})])), TypeError, "'weight' is no real"),
        (lambda: nk.pagerank(sp.eye_array(3), 1.5), ValueError, "damping is 1.5"),
        (lambda: nk.pagerank(sp.eye_array(3), tol=np.nan), ValueError, "tol is nan"),
    ],
)
def test_bad_arguments_are_refused(backend, call, error, message):
    with pytest.raises(error, match=message):
        call()
