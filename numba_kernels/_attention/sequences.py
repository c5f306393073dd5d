"""Lengths, offsets and page tables: checked on the host if they are there, and else by a kernel.

Either way the kernels get a table of extents: for each sequence its first query, its queries, its first key,
and its keys, or -1 if something about it is out of range.
"""

import numpy as np

from .._dtypes import bool_, int32
from .._runtime import Call, Tensor, as_int32
from ..device._arguments import divisor_of, matrix_of
from .config import Features
from .kernels.sequences import fill_between, find_extents


def check_lengths_on_host(name: str, lengths: np.ndarray, most: int) -> None:
    if lengths.size and not 0 <= lengths.min() <= lengths.max() <= most:
        raise ValueError(
            f"{name} holds {lengths.min() if lengths.min() < 0 else lengths.max()}; expected 0 to {most}"
        )


def check_offsets_on_host(name: str, offsets: np.ndarray, tokens: int) -> None:
    check_lengths_on_host(name, offsets, tokens)
    if (falls := np.flatnonzero(offsets[1:] < offsets[:-1])).size:
        raise ValueError(
            f"{name} falls from {offsets[falls[0]]} to {offsets[falls[0] + 1]}; expected it never to fall"
        )


def check_table_on_host(table: np.ndarray, lengths: np.ndarray, pages: int, page_size: int) -> None:
    used = table[np.arange(table.shape[1]) * page_size < lengths[:, None]]
    if used.size and not 0 <= used.min() <= used.max() < pages:
        raise ValueError(
            f"page_table holds {used.min() if used.min() < 0 else used.max()}; expected 0 to {pages - 1}"
        )


def extents_by_kernel(
    call: Call, features: Features, sequences: int, totals: tuple[int, int], tensors: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The table, and a flag for whether any of the packed sequences is broken."""
    extents = call.empty((sequences, 4), int32)
    any_broken = call.zeros(1, bool_) if features.varlen else extents
    names = ("q_offsets", "kv_offsets") if features.varlen else ("q_lengths", "kv_lengths")
    columns = [
        matrix_of(tensors[name].with_axis(1) if name in tensors else extents.part(0, 0)) for name in names
    ]
    pages = tuple(map(as_int32, tensors["k"].shape[::2]))
    args = features, extents, any_broken, *columns, tuple(map(as_int32, totals))
    call.launch(
        find_extents,
        (*args, matrix_of(tensors.get("page_table", extents)), pages),
        sequences,
        1024 if features.paged else 32,
    )
    return extents, any_broken


def fill_unused_tokens(
    call: Call, result: Tensor, offsets: Tensor, any_broken: Tensor, unused: float
) -> None:
    """`result` is (1, heads, tokens, columns)."""
    if count := result.shape[1] * result.shape[2]:
        args = (
            matrix_of(result),
            as_int32(count),
            divisor_of(result.shape[2]),
            matrix_of(offsets.with_axis(1)),
        )
        call.each(fill_between, count, *args, any_broken, np.float32(unused))
