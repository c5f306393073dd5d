"""Fast GPU kernels in plain Python."""

from . import device, layout, testing
from ._attention import (
    attention,
    attention_backward,
    attention_paged,
    attention_varlen,
    attention_varlen_backward,
    merge_attention,
    plan_mask,
)
from ._gemm import matmul
from ._graph import clustering, jaccard, k_truss, triangle_count, triangles
from ._runtime import info, simulate, trace, using
from ._sparse import Csr, Semiring, read_graph
from ._spgemm import masked_spgemm
from ._spmm import BlockedEll, sddmm, spmm
from ._version import __version__
from .ptx import SimulationError

__all__ = [
    "BlockedEll",
    "Csr",
    "Semiring",
    "SimulationError",
    "attention",
    "attention_backward",
    "attention_paged",
    "attention_varlen",
    "attention_varlen_backward",
    "clustering",
    "device",
    "info",
    "jaccard",
    "k_truss",
    "layout",
    "masked_spgemm",
    "matmul",
    "merge_attention",
    "plan_mask",
    "read_graph",
    "sddmm",
    "simulate",
    "spmm",
    "testing",
    "trace",
    "triangle_count",
    "triangles",
    "using",
]
