import math

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from support import random_sparse, rngs

import numba_kernels as nk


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


def test_networkx_graphs(backend):
    assert nk.triangle_count(nx.MultiDiGraph(["ab", "bc", "ca", "ac", "cd"])) == 1
    assert nk.triangle_count(nx.Graph()) == 0


@pytest.mark.large
def test_more_than_2_to_the_31_triangles(fast_backend):
    assert nk.triangle_count(sp.csr_array(np.tri(2350, dtype=bool))) == math.comb(2350, 3) > 2**31


def test_a_graph_must_be_square():
    with pytest.raises(ValueError, match="square"):
        nk.triangle_count(sp.eye_array(2, 3))
