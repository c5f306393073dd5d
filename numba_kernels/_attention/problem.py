"""The kernels' argument, and one block's share of it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._compiler import static, struct
from ..device._matrix import Matrix, matrix_of
from ..device._output import Output, output_of
from .masking import Visibility


@static
@dataclass(frozen=True)
class Options:
    """What is compiled in only when it is used."""

    stores_lse: bool


@struct
class Task:
    """Some queries of one head. `q`, `out` and `lse` start at the first of them."""

    options: Options
    q: Matrix
    k: Matrix
    v: Matrix
    out: Output
    lse: Matrix  # one column
    visible: Visibility
    scale: Any  # times log2(e), since the hardware's exponential is base 2

    def store_lse(self, row: Any, value: Any) -> None:
        if self.options.stores_lse and self.lse.contains(row, 0):
            self.lse.pointer(row, 0)[0] = value


@struct
class Problem:
    first: Task  # all the queries of the first head
    heads: Any
    group: Any  # query heads to a key head

    def task(self, index: Any, tiling: Any) -> Task:
        """The `index`-th pair of a tile of queries and a slice of the output's columns."""
        first, queries = self.first, tiling.queries
        index, col = index // tiling.slices, index % tiling.slices * tiling.value_dim
        tiles = (first.q.rows - 1) // queries + 1
        # Last tiles first: under a causal mask they are the longest, and short ones fill the gaps at the end.
        flat_head, row = index // tiles, (tiles - 1 - index % tiles) * queries
        batch, head = flat_head // self.heads, flat_head % self.heads
        return Task(
            first.options,
            first.q.member(batch, head).window(row, 0),
            first.k.member(batch, head // self.group),
            first.v.member(batch, head // self.group).window(0, col),
            first.out.member(batch, head).window(row, col),
            first.lse.member(batch, head).window(row, col),  # so that only the first slice stores it
            first.visible.from_query(row),
            first.scale,
        )


def problem_of(
    q: Any, k: Any, v: Any, out: Any, lse: Any, dtype: np.dtype, scale: float, shift: int
) -> Problem:
    """On the host, from tensors with four axes. `dtype` is that of the arithmetic."""
    first = Task(
        Options(stores_lse=lse is not None),
        matrix_of(q),
        matrix_of(k),
        matrix_of(v),
        output_of(out, dtype.type(1), dtype.type(0)),
        matrix_of(lse.with_axis(lse.ndim) if lse else out),
        Visibility(np.int32(k.shape[2]), np.int32(shift)),
        dtype.type(scale * math.log2(math.e)),
    )
    return Problem(first, np.int32(q.shape[1]), np.int32(q.shape[1] // k.shape[1]))
