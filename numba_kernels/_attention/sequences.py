"""Lengths, offsets and page tables: checked on the host if they are there, and else by a kernel.

Either way the kernels get a table of extents: for each sequence its first query, its queries, its first key,
and its keys, or -1 if something about it is out of range.
"""

import math

import numpy as np

from .._compiler import ceil_div
from .._dtypes import int32
from .._runtime import Call, Tensor, as_int32, maximum, minimum
from ..device._arguments import matrix_of
from .config import Features
from .kernels.sequences import PackedResult, fill_unused_tokens, find_extents


def check_table_on_host(table: np.ndarray, lengths: np.ndarray, pages: int, page_size: int) -> None:
    used = table[np.arange(table.shape[1]) * page_size < lengths[:, None]]
    if used.size and not 0 <= used.min() <= used.max() < pages:
        raise ValueError(
            f"page_table holds {used.min() if used.min() < 0 else used.max()}; expected 0 to {pages - 1}"
        )


def extents_by_kernel(
    call: Call, features: Features, sequences: int, totals: tuple[int, int], tensors: dict[str, Tensor]
) -> Tensor:
    extents = call.empty((sequences, 4), int32)
    names = (
        "q_offsets" if features.varlen else "q_lengths",
        "kv_offsets" if features.packs_keys else "kv_lengths",
    )
    columns = [
        matrix_of(tensors[name].with_axis(1) if name in tensors else extents.part(0, 0)) for name in names
    ]
    pages = matrix_of(tensors.get("page_table", extents)), tuple(map(as_int32, tensors["k"].shape[::2]))
    args = features, extents, *columns, tuple(map(as_int32, totals)), *pages
    call.launch(find_extents, args, sequences, 1024 if features.paged else 32)
    return extents


def fill_unused(call: Call, extents: Tensor, tensors: dict[str, Tensor], values: dict[str, float]) -> None:
    """Give their value to those tokens of the packed results that belong to no sequence."""
    results = tuple(
        PackedResult(
            matrix_of(tensors[name]),
            as_int32(tensors[name].shape[1]),
            matrix_of(tensors["kv_offsets" if name in ("dk", "dv") else "q_offsets"].with_axis(1)),
            np.float32(value),
        )
        for name, value in values.items()
        if name in tensors
    )
    rows = maximum(*(math.prod(tensors[name].shape[:3]) for name in values if name in tensors), 1)
    blocks = minimum(ceil_div(rows, 64), 4 * call.multiprocessors)
    args = results, extents, as_int32(extents.shape[0])
    call.launch(fill_unused_tokens, args, blocks, 256, overlaps=True)
