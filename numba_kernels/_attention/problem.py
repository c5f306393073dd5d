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
class HeadSteps:
    batch: Any
    head: Any

    def offset(self, batch: Any, head: Any) -> Any:
        return batch * self.batch + head * self.head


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

    def from_column(self, col: Any) -> "Task":
        """The part that gives the output's columns from `col` on. Only the part at 0 stores `lse`."""
        out = self.out.onto(self.out.matrix.window(0, col))
        v, lse = self.v.window(0, col), self.lse.window(0, col)
        return Task(self.options, self.q, self.k, v, out, lse, self.visible, self.scale)

    def store_lse(self, row: Any, value: Any) -> None:
        if self.options.stores_lse and self.lse.contains(row, 0):
            self.lse.pointer(row, 0)[0] = value


@struct
class Problem:
    first: Task  # all the queries of the first head
    q_steps: HeadSteps
    k_steps: HeadSteps
    v_steps: HeadSteps
    out_steps: HeadSteps
    heads: Any
    group: Any  # query heads to a key head

    def task(self, index: Any, queries: Any) -> Task:
        """The `index`-th tile of `queries` queries."""
        first = self.first
        tiles = (first.q.rows - 1) // queries + 1
        # Last tiles first: under a causal mask they are the longest, and short ones fill the gaps at the end.
        flat_head, row = index // tiles, (tiles - 1 - index % tiles) * queries
        batch, head = flat_head // self.heads, flat_head % self.heads
        return Task(
            first.options,
            first.q.moved(self.q_steps.offset(batch, head)).window(row, 0),
            first.k.moved(self.k_steps.offset(batch, head // self.group)),
            first.v.moved(self.v_steps.offset(batch, head // self.group)),
            first.out.onto(first.out.matrix.moved(self.out_steps.offset(batch, head)).window(row, 0)),
            first.lse.moved(np.int64(flat_head) * first.q.rows).window(row, 0),
            first.visible.from_query(row),
            first.scale,
        )


def problem_of(
    q: Any, k: Any, v: Any, out: Any, lse: Any, dtype: np.dtype, scale: float, shift: int
) -> Problem:
    """On the host, from tensors with four axes. `dtype` is that of the arithmetic."""
    first = Task(
        Options(stores_lse=lse is not None),
        *map(matrix_of, (q, k, v)),
        output_of(out, dtype.type(1), dtype.type(0)),
        matrix_of(lse.with_axis(lse.ndim) if lse else out),
        Visibility(np.int32(k.shape[2]), np.int32(shift)),
        dtype.type(scale * math.log2(math.e)),
    )
    steps = [HeadSteps(*map(np.int64, tensor.steps[:2])) for tensor in (q, k, v, out)]
    return Problem(first, *steps, np.int32(q.shape[1]), np.int32(q.shape[1] // k.shape[1]))
