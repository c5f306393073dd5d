"""From each edge's triangles to the results for vertices and edges."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels.device import CsrMatrix, device_function


@cuda.jit
def add_to_ends(degrees: Any, sums: Any, lower: CsrMatrix, count: Any, labels: Any) -> None:
    """Add each edge to the degrees of both its ends, and its triangles to their sums."""
    i = np.int32(cuda.grid(1))
    if i < count:
        for vertex in (labels[lower.row_of(i)], labels[lower.columns[i]]):
            ptx.atomic_add(degrees + vertex, 1)
            ptx.atomic_add(sums + vertex, lower.values[i])


@device_function
def clustering_of(degree: Any, twice_triangles: Any) -> Any:
    pairs = degree * (degree - 1)
    return twice_triangles / (pairs + (pairs == 0))


@cuda.jit
def finish_vertices(triangles: Any, coefficients: Any, degrees: Any, sums: Any, count: Any) -> None:
    """Turn each vertex's degree and sum into its triangles and its clustering coefficient."""
    i = cuda.grid(1)
    if i < count:
        triangles[i], coefficients[i] = sums[i] // 2, clustering_of(degrees[i], sums[i])


@device_function
def jaccard_of(shared: Any, degrees: Any, u: Any, v: Any) -> Any:
    return shared / (degrees[u] + degrees[v] - shared)


@cuda.jit
def finish_edges(similarities: Any, lower: CsrMatrix, count: Any, labels: Any, degrees: Any) -> None:
    """Turn each edge's triangles into the Jaccard similarity of its ends."""
    i = np.int32(cuda.grid(1))
    if i < count:
        similarities[i] = jaccard_of(
            np.float64(lower.values[i]), degrees, labels[lower.row_of(i)], labels[lower.columns[i]]
        )
