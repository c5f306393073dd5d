"""Triangles, block by block."""

import math

import dask
import dask.array as da
import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp

import numba_kernels as nk
from numba_kernels.testing import (
    random_sparse,
)

from .cluster import (
    assert_same,
    chunked,
)


@pytest.mark.parametrize("form", [sp.csr_array, sp.csc_matrix, sp.coo_array, sp.lil_array, nk.Csr])
def test_triangles_of_a_directed_graph_with_zeros_and_loops(client, rng, form):
    graph = form(random_sparse(rng, (50, 50), 0.2))
    assert_same(nk.dask.triangle_count(graph, chunks=17), nk.triangle_count(graph))


@pytest.mark.parametrize("half", [sp.tril, sp.triu, lambda x: sp.tril(x) - sp.tril(x).T])
def test_an_edge_counts_in_either_mirror_block(client, half):
    graph = sp.csr_array(half(sp.csr_array(np.ones((12, 12)))))
    assert nk.dask.triangle_count(graph, chunks=5) == math.comb(12, 3)
    assert nk.dask.triangle_count(chunked(graph, (7, 5))) == math.comb(12, 3)


def test_triangles_with_repeats_that_cancel(client):
    graph = sp.coo_array(([1, -1, 1, 1, 1], ([0, 0, 1, 2, 2], [1, 1, 2, 0, 0])), shape=(3, 3))
    whole = da.from_delayed(dask.delayed(graph), graph.shape, meta=graph)
    assert nk.dask.triangle_count(graph, chunks=1) == nk.dask.triangle_count(whole, chunks=2) == 1


def test_triangles_of_networkx_persisted_and_empty_graphs(client):
    club = nx.karate_club_graph()
    assert nk.dask.triangle_count(club) == nk.dask.triangle_count(club, chunks=9) == 45
    assert nk.dask.triangle_count(client.persist(chunked(nx.to_scipy_sparse_array(club), 12))) == 45
    for empty in (sp.csr_array((0, 0)), sp.csr_array((5, 5))):
        assert nk.dask.triangle_count(empty, chunks=2) == nk.dask.triangle_count(chunked(empty, 3)) == 0


def test_a_count_past_32_bits(client):
    graph = sp.csr_array(np.tri(2400, dtype=bool))
    assert nk.dask.triangle_count(graph, chunks=800) == math.comb(2400, 3) > 2**31
