"""Blocked-ELL times dense over blocks. Sums stay in the accumulator's type until they are complete."""

import itertools
from functools import cache
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from .. import _spmm
from .._compiler import ceil_div
from .._runtime import Product, Shape, check_product, using, view
from .._sparse import Csr, Semiring
from .._sparse.sources import is_sparse
from .._spmm import BlockedEll
from .._spmm.api import refuse_csr_options
from .._spmm.product import result_shape
from . import blocks, csr
from .csr import COLUMNS, ELEMENTS, add_dense
from .graph import Graph
from .operands import Operand, chunked, dense, gathered, has_sparse_chunks, is_chunked
from .spans import Spans, by_entries, choose, even, positive


class _Blocked(Operand):
    """A `BlockedEll` in memory. Spans start at multiples of its block size."""

    def __init__(self, graph: Graph, whole: BlockedEll) -> None:
        self.shape, self.dtype, self._graph, self._size = whole.shape, whole.dtype, graph, whole.block_size
        self._columns = whole.columns - whole.index_base
        values = blocks.on_host("a", view("a.values", whole.values)).numpy()
        self._values = values.reshape(len(self._columns), self._size, self._columns.shape[1], self._size)
        self.block = self._block

    def wish(self, axis: int, size: int = 0) -> Spans:
        return super().wish(axis, by_entries(self.shape[axis], self._values.size))

    def _block(self, rows: range, cols: range) -> TaskRef | None:
        size = self._size
        (top, bottom), (left, right) = ((s.start // size, ceil_div(s.stop, size)) for s in (rows, cols))
        inside = (left <= self._columns[top:bottom]) & (self._columns[top:bottom] < right)
        if not inside.any():
            return None
        (row, old_slot), slot = np.nonzero(inside), np.cumsum(inside, axis=1)[inside] - 1
        height, slots = bottom - top, int(slot.max()) + 1
        columns = np.full((height, slots), -1, np.int32)
        values = np.zeros((height, size, slots, size), self.dtype)
        columns[row, slot] = self._columns[top + row, old_slot] - left
        values[row, :, slot] = self._values[top + row, :, old_slot]
        # Plain arrays, whose size Dask can see.
        return self._graph.data((values.reshape(height * size, slots * size), columns))


def spmm(
    a: Any,
    b: Any,
    *,
    semiring: str | Semiring = "plus_times",
    mask: Any = None,
    complement: bool = False,
    alpha: complex = 1,
    conj_a: bool = False,
    trans_b: str = "N",
    out_dtype: Any = None,
    precision: str = "ieee",
    block_size: int | None = None,
    chunks: int | None = None,
) -> Any:
    """`nk.spmm` on the current Dask client: `alpha * op(a) @ op(b)`.

    Parameters
    ----------
    a : BlockedEll, sparse matrix, `Csr`, or dask array
        A dask array of sparse chunks stands for a CSR matrix or, with `block_size`, for
        `BlockedEll.from_scipy` of the whole. With NumPy chunks it stands for `BlockedEll.from_dense`.
    b : dense matrix or vector, in memory or a dask array
        If `a` or `b` is a dask array, the result is a lazy one.
    semiring, mask, complement
        As for `nk.spmm`, with a CSR `a`; `mask` may be a dask array. Only "plus_times" is cut along k.
    alpha, conj_a, trans_b, out_dtype, precision
        As for `nk.spmm`.
    block_size : int, optional
        The Blocked-ELL block size for a dask array `a`; for NumPy chunks, 1 by default.
    chunks : int, optional
        The side of a task's blocks, whose edges move up to multiples of the Blocked-ELL block size. By
        default the dask arrays' own chunks, or else blocks of some millions of elements.
    """
    graph, chunks = Graph(), positive("chunks", chunks)
    options: Any = {"conj_a": bool(conj_a), "trans_b": trans_b, "precision": precision}
    if block_size is None and (has_sparse_chunks(a) if is_chunked(a) else isinstance(a, Csr) or is_sparse(a)):
        options |= {"semiring": semiring, "complement": bool(complement)}
        return csr.spmm(a, b, mask, alpha, out_dtype, chunks, **options)
    (left, size), right = _left_of(graph, a, positive("block_size", block_size)), dense(graph, "b", b)
    refuse_csr_options(semiring, mask, complement)
    with using("cpu"):  # an empty product checks the types and the options
        nothing = BlockedEll(np.empty((0, 0), left.dtype), np.empty((0, 0), int), (0, 0), 1)
        _spmm.spmm(nothing, np.empty(0, right.dtype), **options)
    shape = result_shape((left.shape[0], left.shape[1]), right.shape, trans_b)
    product = check_product(left.dtype, right.dtype, shape, alpha, 0, None, out_dtype, precision)

    is_flipped = trans_b != "N" and len(shape) == 2
    cols = [choose(n, chunks, right.wish(0 if is_flipped else 1, COLUMNS)) for n in shape[1:]]
    height = max(ELEMENTS // max(max(map(len, cols[0])) if cols else 1, 1), 1)
    rows = choose(shape[0], chunks, left.wish(0), even(shape[0], height), multiple=size)
    inner = choose(left.shape[1], chunks, left.wish(1), right.wish(int(is_flipped), height), multiple=size)

    @cache
    def left_block(row: range, k: range) -> TaskRef | None:
        block = left.block(row, k) if row and k else None
        return graph.task(_to_blocked, block, size) if block is not None and is_chunked(a) else block

    def result_block(row: range, *col: range) -> TaskRef:
        parts = []
        for k in inner:
            if (block := left_block(row, k)) is not None:
                factor = right.block(*col, k) if is_flipped else right.block(k, *col)
                form = (len(row), len(k)), size, product.accumulator
                parts.append(graph.task(_spmm_block, options, *form, block, factor))
        total = graph.tree(add_dense, parts)
        return graph.task(_finish_spmm, product, tuple(map(len, (row, *col))), total)

    grid = [rows, *cols]
    results = list(itertools.starmap(result_block, itertools.product(*grid)))
    if is_chunked(a) or is_chunked(b):
        return graph.array(results, grid, np.empty((0,) * len(shape), product.result))
    whole = gathered(blocks.join_dense, grid, product.result, graph.compute(results))
    return view("b", b).library.from_host(whole)


def _left_of(graph: Graph, a: Any, block_size: int | None) -> tuple[Operand, int]:
    if isinstance(a, BlockedEll):
        if block_size not in (None, a.block_size):
            raise ValueError(f"block_size is {block_size}; expected None or a's own, {a.block_size}")
        return _Blocked(graph, a), a.block_size
    if not is_chunked(a):
        expected = (
            "a BlockedEll (see BlockedEll.from_scipy), a dask array or, with no block_size, a sparse matrix"
        )
        raise TypeError(f"a is a {type(a).__name__}; expected {expected}")
    if a.ndim != 2:
        raise ValueError(f"a has shape {a.shape}; expected a matrix")
    return chunked(graph, "a", a, "sparse" if has_sparse_chunks(a) else "dense"), block_size or 1


def _to_blocked(block: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    convert = BlockedEll.from_dense if isinstance(block, np.ndarray) else BlockedEll.from_scipy
    blocked = convert(block, size)
    return blocked.values, blocked.columns


def _spmm_block(options: Any, shape: Shape, size: int, accumulator: np.dtype, a: Any, b: Any) -> np.ndarray:
    return _spmm.spmm(BlockedEll(a[0], a[1], shape, size), b, out_dtype=accumulator, **options)


def _finish_spmm(product: Product, shape: Shape, total: np.ndarray | None) -> np.ndarray:
    total = np.zeros(shape, product.accumulator) if total is None else total
    with np.errstate(all="ignore"):
        return product.scaled(total, total).astype(product.result, copy=False)
