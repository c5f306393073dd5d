"""CSR times dense over blocks. Only plain sums are cut along k."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
from dask.task_spec import TaskRef

from .. import _csrmm, _dtypes
from .._csrmm.api import check_mask, check_scalars, result_shape
from .._runtime import Shape, Tensor, using, view
from .._sparse.semiring import Semiring, compiled
from . import blocks
from .graph import Graph
from .operands import Operand, dense, gathered, is_chunked, sparse
from .spans import choose, even

COLUMNS, ELEMENTS = 1024, 2**24  # by default, the most in a block of b or of the result


def spmm(a: Any, b: Any, mask: Any, alpha: Any, out_dtype: Any, chunks: int | None, **options: Any) -> Any:
    graph, semiring, trans_b = Graph(), options["semiring"], options["trans_b"]
    left, right = sparse(graph, "a", a), dense(graph, "b", b)
    selected = None if mask is None else dense(graph, "mask", mask)
    shape = result_shape((left.shape[0], left.shape[1]), _outline(right), trans_b)
    check_mask(None if selected is None else _outline(selected), options["complement"], shape)
    factors, is_plain = _dtypes.promote(left.dtype, right.dtype), semiring == "plus_times"
    if is_plain and is_chunked(a) and factors == _dtypes.int8 and out_dtype is None:
        out_dtype = _dtypes.int32  # as with a block size
    ring, identity, dtype = compiled(semiring, factors, out_dtype)
    alpha, _ = check_scalars(semiring, ring, alpha, 0, False)
    if isinstance(
        semiring, Semiring
    ):  # the originals could be pickled by name, and read the worker's globals
        options["semiring"] = replace(semiring, add=ring.add.function, multiply=ring.multiply.function)
    options["out_dtype"] = _dtypes.promote(ring.dtype, factors) if is_plain else dtype
    with using("cpu"):  # an empty product checks the other options
        nothing = scipy.sparse.csr_array((0, 0), dtype=left.dtype)
        _csrmm.spmm(nothing, np.empty(0, right.dtype), mask=np.empty(0, bool), **options)

    is_flipped = trans_b != "N" and len(shape) == 2
    cols = [choose(n, chunks, right.wish(0 if is_flipped else 1, COLUMNS)) for n in shape[1:]]
    height = max(ELEMENTS // max(max(map(len, cols[0])) if cols else 1, 1), 1)
    rows = choose(shape[0], chunks, left.wish(0), even(shape[0], height))
    inner = choose(left.shape[1], chunks, left.wish(1), right.wish(int(is_flipped), height))

    def result_block(row: range, *col: range) -> TaskRef:
        where, parts = selected and selected.block(row, *col), []
        for k in inner if is_plain else [range(left.shape[1])]:
            if row and k and (block := left.block(row, k)) is not None:
                factor = right.block(*col, k) if is_flipped else right.block(k, *col)
                parts.append(graph.task(_csr_block, options, block, factor, where))
        total, lengths = graph.tree(add_dense, parts), tuple(map(len, (row, *col)))
        return graph.task(_finish_csr, identity, alpha, dtype, lengths, total)

    grid = [rows, *cols]
    results = list(itertools.starmap(result_block, itertools.product(*grid)))
    if any(map(is_chunked, (a, b, mask))):
        return graph.array(results, grid, np.empty((0,) * len(shape), dtype))
    return view("b", b).library.from_host(gathered(blocks.join_dense, grid, dtype, graph.compute(results)))


def _outline(operand: Operand) -> Tensor:
    """For the one-process checks: a shape and a type, with no memory behind them."""
    return Tensor(0, operand.shape, None, operand.dtype, None, None)


def _csr_block(options: Any, a: Any, b: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return _csrmm.spmm(a, b, mask=mask, **options)


def add_dense(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return sum(others, first)


def _finish_csr(identity: Any, alpha: Any, dtype: np.dtype, shape: Shape, total: Any) -> np.ndarray:
    total = np.full(shape, identity) if total is None else total
    with np.errstate(all="ignore"):
        return (total if alpha == 1 else alpha * total).astype(dtype, copy=False)
