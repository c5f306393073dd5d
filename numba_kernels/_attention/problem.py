"""The kernels' common argument, and one block's share of it."""

from typing import Any

from .._compiler import struct
from ..device._matrix import Matrix
from ..device._numbers import Divisor
from .masking import Visibility
from .options import Options, Rules


@struct
class Pages:
    """A paged cache, seen as the matrix of one sequence's keys or values. It stands in for a `Matrix`."""

    cache: Matrix  # (page, head, slot, dim)
    table: Matrix
    size: Divisor
    first: Any
    rows: Any
    cols: Any
    row_stride: Any
    col_stride: Any

    def sequence(self, batch: Any, head: Any, keys: Any) -> "Pages":
        cache, table = self.cache.member(0, head), self.table.window(batch, 0)
        return Pages(cache, table, self.size, self.first, keys, self.cols, self.row_stride, self.col_stride)

    def window(self, row: Any, col: Any) -> "Pages":
        cache, first, rows, cols = (
            self.cache.window(0, col),
            self.first + row,
            self.rows - row,
            self.cols - col,
        )
        return Pages(cache, self.table, self.size, first, rows, cols, self.row_stride, self.col_stride)

    def contains(self, row: Any, col: Any) -> Any:
        return (row < self.rows) & (col < self.cols)

    def pointer(self, row: Any, col: Any) -> Any:
        page, slot = self.size.split(self.first + row)
        return self.cache.member(self.table.pointer(0, page)[0], 0).pointer(slot, col)


@struct
class Task:
    """A tile of rows, from `row` on, of one head of one sequence. `part` is a slice of columns or of keys.

    `head` counts key heads if the rows are keys or packed queries.
    """

    problem: Any
    batch: Any
    head: Any
    row: Any
    part: Any
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    broken: Any  # its lengths or its pages are out of range

    def key_head(self) -> Any:
        options = self.problem.options
        return self.head if options.by_keys or options.packed else self.problem.group.split(self.head)[0]

    def query_head(self, member: Any) -> Any:
        """One of the query heads that the task stands for."""
        options = self.problem.options
        return (
            self.head * self.problem.group.value + member if options.by_keys or options.packed else self.head
        )

    def members(self) -> Any:
        """How many query heads the tile has to go through, one after the other."""
        return self.problem.group.value if self.problem.options.by_keys else 1

    def visibility(self, member: Any) -> Visibility:
        problem, head = self.problem, self.query_head(member)
        packing = problem.queries, problem.group.value
        return Visibility(problem.options, problem.rules, self.batch, head, self.queries, self.keys, packing)

    def of_queries(self, matrix: Matrix, member: Any) -> Matrix:
        """This sequence's rows of q, or of anything else that has a row for each query."""
        if self.problem.options.packed:
            return matrix.member(self.batch, self.head)
        rows = matrix.member(self.batch, self.query_head(member)).window(self.first_query, 0)
        return rows.cut(self.queries, matrix.cols)

    def of_keys(self, matrix: Any) -> Any:
        if self.problem.options.paged:
            return matrix.sequence(self.batch, self.key_head(), self.keys)
        return (
            matrix.member(self.batch, self.key_head()).window(self.first_key, 0).cut(self.keys, matrix.cols)
        )

    def of_results(self, result: Any) -> Any:
        """The rows that the sequence has to write: in a padded batch, the padding too."""
        options = self.problem.options
        mine = result.member(self.batch, self.head)
        if options.varlen:
            first, count = (
                (self.first_key, self.keys) if options.by_keys else (self.first_query, self.queries)
            )
            return mine.window(first, 0).cut(count, 2**30)
        return mine


@struct
class Problem:
    options: Options
    rules: Rules
    queries: Any
    keys: Any
    extents: Any  # with lengths: each sequence's first query, queries, first key, and keys or -1
    sequences: Any
    group: Divisor  # query heads to a key head
    heads: Divisor
    tiles: Divisor  # of a head; with `varlen`, of all its sequences
    parts: Divisor

    def task(self, index: Any, rows: Any) -> Task:
        """The `index`-th, for tiles of so many rows."""
        index, part = self.parts.split(index)
        flat_head, tile = self.tiles.split(index)
        # Under a causal mask, the longest tiles first: short ones then fill the gaps at the end.
        return self.task_at(
            flat_head, tile if self.options.by_keys else self.tiles.value - 1 - tile, part, rows
        )

    def task_at(self, flat_head: Any, tile: Any, part: Any, rows: Any) -> Task:
        batch, head = self.heads.split(flat_head)
        if not self.options.has_lengths:
            return Task(self, batch, head, tile * rows, part, 0, self.queries, 0, self.keys, False)
        if self.options.varlen:
            batch = self._sequence_of(tile, rows)
            tile -= self._first_tile(batch, rows)
            tile = tile if tile >= 0 else self.tiles.value  # before the first sequence: no rows
        extent = self.extents + 4 * batch
        keys = extent[3]
        return Task(
            self, batch, head, tile * rows, part, extent[0], extent[1], extent[2], max(keys, 0), keys < 0
        )

    def _first_tile(self, sequence: Any, rows: Any) -> Any:
        """Each sequence wastes at most one tile, so this leaves it room without a sum over those before."""
        return self.extents[4 * sequence + (2 if self.options.by_keys else 0)] // rows + sequence

    def _sequence_of(self, tile: Any, rows: Any) -> Any:
        low, high = 0, self.sequences - 1
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self._first_tile(middle, rows) <= tile else (low, middle - 1)
        return low


@struct
class Pairs:
    """The tasks of persistent blocks. A head's tile t goes with its t-th from the end, so that under a causal
    mask all pairs cost the same."""

    count: Any
    per_head: Divisor
    size: Any  # 2, or 1 where there are too few tiles to pair

    def sides(self, problem: Problem, pair: Any) -> Any:
        tile = self.per_head.split(problem.parts.split(pair)[0])[1]
        return 1 if 2 * tile + 1 == problem.tiles.value else self.size

    def task(self, problem: Problem, pair: Any, side: Any, rows: Any) -> Task:
        index, part = problem.parts.split(pair)
        flat_head, tile = self.per_head.split(index)
        return problem.task_at(flat_head, tile if side else problem.tiles.value - 1 - tile, part, rows)
