"""Graph analytics on the masked product."""

from .api import clustering, jaccard, k_truss, triangle_count, triangles
