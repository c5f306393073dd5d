"""What NetworkX reads of our backend each time that it is imported.

This lies outside the package, whose own import loads NumPy and Numba.
"""

_UNDIRECTED = "Not for directed graphs or multigraphs."
_PATHS = (
    "Only for weights that are finite integers or floats. Nodes at one distance come in the graph's order."
)
_NOTES = {
    "triangles": _UNDIRECTED,
    "clustering": f"{_UNDIRECTED} Not with `weight`.",
    "average_clustering": f"{_UNDIRECTED} Not with `weight`.",
    "transitivity": _UNDIRECTED,
    "k_truss": "Only for an integer `k`.",
    "jaccard_coefficient": "Not for graphs with self-loops.",
    "pagerank": "Not with `personalization`, `nstart` or `dangling`.",
    "single_source_shortest_path_length": "Nodes at one distance come in the graph's order.",
    "single_source_dijkstra_path_length": _PATHS,
    "single_source_bellman_ford_path_length": _PATHS,
}


def backend_info() -> dict[str, object]:
    return {
        "backend_name": "numba_kernels",
        "project": "numba-kernels",
        "package": "numba_kernels",
        "short_summary": "GPU kernels in plain Python, and compiled loops where there is no GPU.",
        "functions": {name: {"additional_docs": note} for name, note in _NOTES.items()},
    }
