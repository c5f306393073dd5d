"""Public graphs and matrices, against the values in their manifest."""

import json

import numpy as np
import pytest
from support import assert_within

import numba_kernels as nk
from numba_kernels._sparse.files import read_matrix


def entries(data, folder):
    found = [
        entry
        for entry in json.loads((data / "manifest.json").read_text())["files"]
        if entry["file"].startswith(folder)
    ]
    assert len(found) == len(list((data / folder).iterdir()))
    return found


def test_triangle_counts(fast_backend, data):
    for entry in entries(data, "graphs"):
        graph, expected = nk.read_graph(data / entry["file"]), entry["expected"]
        assert (graph.shape[0], nk.triangle_count(graph)) == (expected["nodes"], expected["triangles"]), (
            entry["file"]
        )


@pytest.mark.parametrize("block", [3, 16])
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
