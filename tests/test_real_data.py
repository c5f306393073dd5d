"""Public graphs and matrices, against the values in their manifest."""

import json

import networkx as nx
import numpy as np
import pytest
from scipy.sparse import csgraph

import numba_kernels as nk
from numba_kernels._sparse.files import read_matrix
from numba_kernels.testing import assert_within


def entries(data, folder):
    found = [
        entry
        for entry in json.loads((data / "manifest.json").read_text())["files"]
        if entry["file"].startswith(folder)
    ]
    assert len(found) == len(list((data / folder).iterdir()))
    return found


def test_triangles_and_trusses(fast_backend, data):
    for entry in entries(data, "graphs"):
        graph, expected = nk.read_graph(data / entry["file"]), entry["expected"]
        largest = expected["max_truss_k"]
        found = {
            "nodes": graph.shape[0],
            "triangles": nk.triangle_count(graph),
            "max_truss_edges": nk.k_truss(graph, largest).nnz // 2,
            **{f"truss{k}_edges": nk.k_truss(graph, k).nnz // 2 for k in (3, 4, 5)},
        }
        assert found.items() <= expected.items(), entry["file"]
        assert nk.k_truss(graph, largest + 1).nnz == 0
        assert nk.triangles(graph).sum() == 3 * expected["triangles"]


@pytest.mark.slow
def test_searches_ranks_and_truss_numbers(fast_backend, data):
    for entry in entries(data, "graphs"):
        graph, expected = nk.read_graph(data / entry["file"], directed=True), entry["expected"]
        graph.data = np.random.default_rng(0).random(graph.nnz)
        source = np.diff(graph.indptr).argmax()
        hops = csgraph.dijkstra(graph, indices=source, unweighted=True)
        np.testing.assert_array_equal(nk.bfs(graph, source), np.where(np.isinf(hops), -1, hops))
        np.testing.assert_array_equal(
            nk.shortest_paths(graph, source), csgraph.dijkstra(graph, indices=source)
        )
        if graph.nnz < 300_000:  # NetworkX takes seconds to build a larger one
            ranks = nx.pagerank(nx.from_scipy_sparse_array(graph, create_using=nx.DiGraph))
            np.testing.assert_allclose(nk.pagerank(graph), list(ranks.values()), 1e-12)
        numbers = nk.truss_numbers(graph).data
        found = {f"truss{k}_edges": (numbers >= k).sum() // 2 for k in (3, 4, 5)}
        found |= {"max_truss_k": numbers.max(), "max_truss_edges": (numbers == numbers.max()).sum() // 2}
        assert found.items() <= expected.items(), entry["file"]


@pytest.mark.parametrize("block", [1, 3, 6, 16])
def test_matrices_times_dense(fast_backend, data, block):
    for entry in entries(data, "matrices"):
        matrix = read_matrix(data / entry["file"])
        assert (list(matrix.shape), matrix.nnz) == (entry["shape"], entry["nnz"])
        b = np.random.default_rng(0).standard_normal((matrix.shape[1], 9))
        bound = np.diff(matrix.indptr).max() * 2**-52 * (abs(matrix) @ abs(b))
        assert_within(nk.BlockedEll.from_scipy(matrix, block) @ b, matrix @ b, bound)


def test_matrix_market_forms(data):
    for entry in entries(data, "formats"):
        expected = np.array(entry["expected"]["dense"], float)
        expected = expected @ [1, 1j] if expected.ndim == 3 else expected
        np.testing.assert_array_equal(read_matrix(data / entry["file"]).toarray(), expected, entry["file"])
