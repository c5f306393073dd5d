"""From each edge's triangles to the results for vertices and edges."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels.device import (
    CsrMatrix,
    binary_search,
    device_function,
    register_array,
    static_range,
    warp_sum,
)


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


@cuda.jit
def jaccard_pairs(similarities: Any, neighbours: CsrMatrix, pairs: Any, count: Any) -> None:
    """A warp takes a pair, and looks up the neighbours of its end with fewer among those of the other."""
    pair, lane = cuda.grid(1) // 32, cuda.threadIdx.x % 32
    if pair >= count:
        return
    short, long = neighbours.span(pairs[2 * pair]), neighbours.span(pairs[2 * pair + 1])
    if short[1] - short[0] > long[1] - long[0]:
        short, long = long, short
    vertices, places, shared = register_array(4, np.int32), register_array(4, np.int32), np.int32(0)
    for first in range(short[0] + lane, short[1], 128):
        for i in static_range(4):
            vertices[i] = neighbours.columns[first + 32 * i] if first + 32 * i < short[1] else -1
        binary_search(places, neighbours.columns + long[0], long[1] - long[0], vertices)
        for i in static_range(4):
            shared += places[i] >= 0
    shared = warp_sum(shared)
    if lane == 0:
        either = short[1] - short[0] - shared + (long[1] - long[0])
        similarities[pair] = np.float64(shared) / max(either, 1)
