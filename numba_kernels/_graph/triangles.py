"""Counting triangles."""

from typing import Any

import numpy as np

from .._dtypes import bool_
from .._runtime import Call
from .._sparse.csr import rows_here
from .._sparse.semiring import resolve
from .._sparse.sorting import total
from .._spgemm import masked_values, plan_of
from .orientation import graph_source, orient


def triangle_count(graph: Any) -> int:
    """The number of triangles in a square sparse matrix, a `Csr` or a NetworkX graph.

    Every stored entry is an undirected edge: direction, values, repeats and self-loops do not count.
    """
    source = graph_source(graph)
    plan = plan_of(*resolve("plus_pair", bool_), select=None, mask=bool_, drops=False, reads_values=False)
    with Call(None, *source.tensors) as call:
        edges = orient(call, *rows_here(call, source))
        counts, _ = masked_values(call, plan, edges, edges, edges, np.int64(0), np.int64(0))
        return int(counts.numpy().sum()) if call.backend == "cpu" else total(call, counts)
