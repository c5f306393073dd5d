"""An operand, in memory or chunked, as a source of blocks at any place."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import dask.array
import numpy as np
import scipy.sparse
from dask.task_spec import TaskRef

from .. import _dtypes
from .._runtime import Shape, view
from .._sparse.csr import source_of
from . import blocks
from .graph import Graph
from .spans import Spans, between, by_entries, even, slices


class Operand:
    """`block(*spans)` is the task that gives a block, or None if that is known to have no entries."""

    shape: Shape
    dtype: np.dtype
    block: Callable[..., TaskRef | None]

    def wish(self, axis: int, size: int = 0) -> Spans:
        """How it would best be cut. `size` is the operation's default for a dense operand in memory."""
        return even(self.shape[axis], size)


class InMemory(Operand):
    def __init__(self, graph: Graph, whole: Any) -> None:
        self.shape, self.dtype = whole.shape, whole.dtype
        self._graph, self._whole = graph, whole
        self.block = cache(self._block)

    def wish(self, axis: int, size: int = 0) -> Spans:
        is_sparse = scipy.sparse.issparse(self._whole)
        return super().wish(axis, by_entries(self.shape[axis], self._whole.nnz) if is_sparse else size)

    def _block(self, *spans: range) -> TaskRef | None:
        block = blocks.cut(self._whole, slices(spans))
        return None if scipy.sparse.issparse(block) and not block.nnz else self._graph.data(block)


class Chunked(Operand):
    """A block is put together from pieces, each cut by a task that sees only one chunk."""

    def __init__(self, graph: Graph, name: str, array: dask.array.Array, kind: str) -> None:
        self.shape = tuple(map(int, array.shape))
        self.dtype = _dtypes.bool_ if kind == "pattern" else view(name, np.empty(0, array.dtype)).dtype
        self._graph, self._name, self._array, self._kind = graph, name, array, kind
        self._edges = [[0, *itertools.accumulate(map(int, lengths))] for lengths in array.chunks]
        self.block, self._chunk = cache(self._block), cache(self._checked_chunk)

    def wish(self, axis: int, size: int = 0) -> Spans:
        return between(self._edges[axis], self.shape[axis])

    def _extent(self, index: tuple[int, ...]) -> list[range]:
        return [range(edges[n], edges[n + 1]) for edges, n in zip(self._edges, index, strict=True)]

    def _checked_chunk(self, index: tuple[int, ...]) -> TaskRef:
        declared = self._name, self._kind, tuple(map(len, self._extent(index))), self.dtype
        return self._graph.task(blocks.check_chunk, *declared, self._graph.chunk(self._array, index))

    def _block(self, *spans: range) -> TaskRef:
        touched = (
            range(bisect.bisect_right(edges, span.start) - 1, bisect.bisect_left(edges, span.stop))
            for edges, span in zip(self._edges, spans, strict=True)
        )
        places, pieces = [], []
        for index in itertools.product(*touched):
            extent = self._extent(index)
            shared = [
                range(max(e.start, s.start), min(e.stop, s.stop)) for e, s in zip(extent, spans, strict=True)
            ]
            if all(shared):
                piece, inside = self._chunk(index), slices(shared, (e.start for e in extent))
                pieces.append(piece if shared == extent else self._graph.task(blocks.cut, piece, inside))
                places.append(slices(shared, (span.start for span in spans)))
        if len(pieces) == 1:
            return pieces[0]
        join = blocks.join_dense if self._kind == "dense" else blocks.join_sparse
        return self._graph.task(join, tuple(map(len, spans)), self.dtype, places, *pieces)


def is_chunked(value: Any) -> bool:
    return isinstance(value, dask.array.Array)


def has_sparse_chunks(array: dask.array.Array) -> bool:
    return bool(scipy.sparse.issparse(array._meta))


def chunked(graph: Graph, name: str, array: dask.array.Array, kind: str) -> Chunked:
    if math.isnan(sum(array.shape)):
        raise ValueError(f"{name} has chunks of unknown size; expected known ones (see compute_chunk_sizes)")
    found = f"{name} is a dask array whose meta is a {type(array._meta).__name__}"
    if kind == "dense" and (not isinstance(array._meta, np.ndarray) or np.ma.isMaskedArray(array._meta)):
        raise TypeError(f"{found}; expected NumPy chunks")
    if kind != "dense" and not has_sparse_chunks(array):
        raise TypeError(f"{found}; expected SciPy sparse chunks")
    if kind != "dense" and array.ndim != 2:
        raise ValueError(f"{name} has shape {array.shape}; expected a sparse matrix with two axes")
    return Chunked(graph, name, array, kind)


def refuse_lazy(name: str, value: Any, expected: str) -> None:
    """NumPy would silently compute it, whole and in the client."""
    if dask.is_dask_collection(value):
        raise TypeError(f"{name} is a lazy {type(value).__name__}; expected {expected}")


def dense(graph: Graph, name: str, array: Any, broadcasts: bool = False) -> Operand:
    """If it `broadcasts`, an axis that only repeats is cut to length 1."""
    if is_chunked(array):
        return chunked(graph, name, array, "dense")
    refuse_lazy(name, array, "an array in memory, or a dask array")
    tensor = blocks.on_host(name, view(name, array))
    return InMemory(graph, (tensor.without_repeats() if broadcasts else tensor).numpy())


def sparse(graph: Graph, name: str, matrix: Any) -> Operand:
    if is_chunked(matrix):
        return chunked(graph, name, matrix, "sparse")
    refuse_lazy(name, matrix, "a sparse matrix in memory, or a dask array")
    return InMemory(graph, blocks.csr_of(source_of(name, matrix)))


def stand_in(value: Any) -> Any:
    """For the one-process checks: a dask array's shape and type, with no memory behind them."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if is_chunked(value) else value


def gathered(join: Callable[..., Any], grid: Sequence[Spans], dtype: np.dtype, results: list[Any]) -> Any:
    """The whole, from its blocks in row-major order."""
    places = [slices(spans) for spans in itertools.product(*grid)]
    return join(tuple(spans[-1].stop for spans in grid), dtype, places, *results)
