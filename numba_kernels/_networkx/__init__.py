"""The NetworkX backend. NetworkX finds it by an entry point, and looks each function up here by its name."""

from .functions import (
    average_clustering,
    can_run,
    clustering,
    jaccard_coefficient,
    k_truss,
    pagerank,
    should_run,
    single_source_bellman_ford_path_length,
    single_source_dijkstra_path_length,
    single_source_shortest_path_length,
    transitivity,
    triangles,
)
from .graphs import convert_from_nx, convert_to_nx
