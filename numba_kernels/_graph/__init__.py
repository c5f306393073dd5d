"""Graph analytics on the sparse products."""

from .api import (
    bfs,
    clustering,
    jaccard,
    k_truss,
    pagerank,
    shortest_paths,
    triangle_count,
    triangles,
    truss_numbers,
)
