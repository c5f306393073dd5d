"""Fast GPU kernels in plain Python."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import ptx
from ._compiler import uninterrupted as _uninterrupted
from ._runtime import info, simulate, trace, using
from ._version import __version__
from .ptx import SimulationError

# Loaded on first use, so that a program does not wait for the kernels, or the SciPy, that it never needs.
_LATE = {
    "device": ["device"],
    "layout": ["layout"],
    "originals": ["originals"],
    "testing": ["testing"],
    "_gemm": ["grouped_matmul", "matmul"],
    "_attention": [
        "attention",
        "attention_backward",
        "attention_paged",
        "attention_varlen",
        "attention_varlen_backward",
        "merge_attention",
        "plan_mask",
    ],
    "_sparse": ["Csr", "Semiring", "read_graph"],
    "_spmm": ["BlockedEll", "sddmm", "spmm"],
    "_spgemm": ["masked_spgemm", "spgemm"],
    "_graph": [
        "bfs",
        "clustering",
        "jaccard",
        "k_truss",
        "pagerank",
        "shortest_paths",
        "triangle_count",
        "triangles",
        "truss_numbers",
    ],
}
if _TYPE_CHECKING:
    from . import device, layout, originals, testing
    from ._attention import (
        attention,
        attention_backward,
        attention_paged,
        attention_varlen,
        attention_varlen_backward,
        merge_attention,
        plan_mask,
    )
    from ._gemm import grouped_matmul, matmul
    from ._graph import (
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
    from ._sparse import Csr, Semiring, read_graph
    from ._spgemm import masked_spgemm, spgemm
    from ._spmm import BlockedEll, sddmm, spmm
else:

    def __getattr__(name: str) -> object:
        for package, names in _LATE.items():
            if name in names:
                with _uninterrupted():
                    module = _import_module(f".{package}", __name__)
                return globals().setdefault(name, module if name == package else getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
    "bfs",
    "clustering",
    "device",
    "grouped_matmul",
    "info",
    "jaccard",
    "k_truss",
    "layout",
    "masked_spgemm",
    "matmul",
    "merge_attention",
    "originals",
    "pagerank",
    "plan_mask",
    "ptx",
    "read_graph",
    "sddmm",
    "shortest_paths",
    "simulate",
    "spgemm",
    "spmm",
    "testing",
    "trace",
    "triangle_count",
    "triangles",
    "truss_numbers",
    "using",
]
