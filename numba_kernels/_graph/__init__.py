"""Graph analytics on the masked product."""

from .triangles import triangle_count
