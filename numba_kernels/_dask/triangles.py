"""Triangles over blocks: the sum of L @ L.T at the entries of L, the graph's strict lower triangle."""

import itertools
from typing import Any

import numpy as np
import scipy.sparse

from .. import _spgemm
from .._graph.inputs import graph_source
from .blocks import pattern_of
from .graph import Graph
from .operands import InMemory, Operand, chunked, is_chunked
from .spans import choose, positive


def triangle_count(graph: Any, *, chunks: int | None = None) -> int:
    """`nk.triangle_count` on the current Dask client. It waits for the count.

    Parameters
    ----------
    graph : square sparse matrix, `Csr`, NetworkX graph, or dask array of SciPy sparse chunks
        Every stored entry is an undirected edge: direction, values, repeats and self-loops do not count.
    chunks : int, optional
        The vertices along each side of a block. By default a dask array's own chunks, or else blocks of
        a few million entries.
    """
    tasks, chunks = Graph(), positive("chunks", chunks)
    edges: Operand = (
        chunked(tasks, "graph", graph, "pattern")
        if is_chunked(graph)
        else InMemory(tasks, pattern_of(graph_source(graph)))
    )
    if edges.shape[0] != edges.shape[1]:
        raise ValueError(f"graph has shape {edges.shape}; expected a square matrix")
    spans = choose(edges.shape[0], chunks, edges.wish(0), edges.wish(1))

    lower: list[dict[int, Any]] = [{} for _ in spans]  # each block row's blocks that may have entries
    for j, i in itertools.combinations_with_replacement(range(len(spans)), 2):
        block, mirror = edges.block(spans[i], spans[j]), edges.block(spans[j], spans[i])
        if block is not None or mirror is not None:
            lower[i][j] = tasks.task(_lower_block, block, mirror, i == j)
    counts = [
        tasks.task(_count_block, row[k], lower[j][k], row[j])
        for row in lower
        for j in row
        for k in sorted(row.keys() & lower[j].keys())
    ]
    total = tasks.tree(_add_counts, counts)
    return 0 if total is None else tasks.compute([total])[0]


def _lower_block(block: Any, mirror: Any, is_diagonal: bool) -> scipy.sparse.csr_array:
    """An edge may be stored in either of the two. Their values are all True, so none cancels."""
    edges = block if mirror is None else mirror.T if block is None else block + mirror.T
    return scipy.sparse.csr_array(scipy.sparse.tril(edges, -1) if is_diagonal else edges)


def _count_block(left: Any, right: Any, closing: Any) -> int:
    if not (left.nnz and right.nnz and closing.nnz):
        return 0
    shared = _spgemm.masked_spgemm(left, right, closing, semiring="plus_pair", transpose_b=True)
    return int(shared.data.sum(dtype=np.int64))


def _add_counts(*counts: int) -> int:
    return sum(counts)
