"""The masked product over blocks: one product for each block of k, and their sums under the semiring."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse
from dask.task_spec import TaskRef

from .. import _spgemm
from .._compiler import UserFunction, native
from .._runtime import Call, using
from .._sparse.csr import deliver_rows, source_of
from .._sparse.rows import rows_of_scipy
from .._sparse.semiring import Semiring, compiled, element
from .._sparse.sources import check_storable
from .._spgemm.api import check_empty, check_shapes
from .._spgemm.config import config_of
from . import blocks
from .graph import Graph
from .operands import gathered, is_chunked, sparse
from .spans import choose, positive


@dataclass(frozen=True)
class _Rules:
    """The caller's options, checked. Its functions are copies whose captures are frozen."""

    semiring: str | Semiring
    add: Callable[[Any, Any], Any]
    select: Any
    init: Any
    empty: str
    dtype: np.dtype
    reorder: bool


def masked_spgemm(
    a: Any,
    b: Any,
    mask: Any,
    *,
    semiring: str | Semiring = "plus_times",
    transpose_b: bool = False,
    select: str | Callable[[Any], Any] | None = None,
    init: Any = None,
    empty: str = "init",
    out_dtype: Any = None,
    chunks: int | None = None,
) -> Any:
    """`nk.masked_spgemm` on the current Dask client.

    Parameters
    ----------
    a, b, mask : sparse matrices, `Csr`, or dask arrays of SciPy sparse chunks
        If any is a dask array, the result is a lazy one of `csr_array` chunks.
    semiring, transpose_b, select, init, empty, out_dtype
        As for `nk.masked_spgemm`. A semiring that may not be reordered is not cut along k.
    chunks : int, optional
        The side of a block. By default the dask arrays' own chunks, or else blocks of a few million entries.
    """
    graph, chunks, transpose_b = Graph(), positive("chunks", chunks), bool(transpose_b)
    left = sparse(graph, "a", a)
    right = left if b is a else sparse(graph, "b", b)
    pattern = left if mask is a else right if mask is b else sparse(graph, "mask", mask)
    shapes: Any = left.shape, right.shape, pattern.shape
    check_shapes(shapes[0], shapes[1], shapes[2], transpose_b)
    factors = np.promote_types(left.dtype, right.dtype)
    rules = _rules_of(semiring, select, init, empty, out_dtype, factors, pattern.dtype)

    rows = choose(pattern.shape[0], chunks, pattern.wish(0), left.wish(0))
    cols = choose(pattern.shape[1], chunks, pattern.wish(1), right.wish(0 if transpose_b else 1))
    inner = choose(left.shape[1], chunks, left.wish(1), right.wish(1 if transpose_b else 0))
    if not rules.reorder:  # a left fold cannot be put together from the folds of its parts
        inner = [range(left.shape[1])]

    @cache
    def right_rows(col: range, k: range) -> TaskRef | None:
        """Transposed once, and not by each product that reads it."""
        block = right.block(col, k) if transpose_b else right.block(k, col)
        return block if transpose_b or block is None else graph.task(blocks.transpose, block)

    def result_block(row: range, col: range) -> TaskRef:
        if (entries := pattern.block(row, col)) is None:
            return graph.task(blocks.join_sparse, (len(row), len(col)), rules.dtype, [])
        pairs = [(left.block(row, k), right_rows(col, k)) for k in inner]
        pairs = [(x, y) for x, y in pairs if x is not None and y is not None]
        if len(inner) == len(pairs) == 1:
            return graph.task(_masked_block, rules, *pairs[0], entries)
        # A part has only the entries that met a shared k, and `init` joins them at the very end.
        of_parts = replace(rules, init=None, empty="drop")
        parts = [graph.task(_masked_block, of_parts, *pair, entries) for pair in pairs]
        return graph.task(_finish_masked, rules, entries, graph.tree(_add_masked, parts, rules))

    results = list(itertools.starmap(result_block, itertools.product(rows, cols)))
    if any(map(is_chunked, (a, b, mask))):
        return graph.array(results, (rows, cols), scipy.sparse.csr_array((0, 0), dtype=rules.dtype))
    whole = gathered(blocks.join_sparse, (rows, cols), rules.dtype, graph.compute(results))
    like = source_of("a", a)
    with using("cpu"), Call(None, *like.tensors) as call:
        return deliver_rows(call, rows_of_scipy(whole), whole.shape, like)


def _rules_of(
    semiring: Any, select: Any, init: Any, empty: Any, out_dtype: Any, factors: np.dtype, mask: np.dtype
) -> _Rules:
    check_empty(empty)
    ring, identity, dtype = compiled(semiring, factors, out_dtype)
    check_storable(dtype)
    init = identity if init is None else element("init", init, ring.dtype)
    config = config_of(ring, select, mask, empty == "drop")
    # The originals could be pickled by name, and would then read the worker's globals.
    if isinstance(semiring, Semiring):
        semiring = replace(semiring, add=config.add.function, multiply=config.multiply.function)
    select = config.select.function if callable(select) else select
    return _Rules(semiring, config.add.function, select, init, empty, dtype, config.reorder)


def _masked_block(rules: _Rules, left: Any, right: Any, mask: Any) -> scipy.sparse.csr_array:
    if not (left.nnz and right.nnz and mask.nnz):
        return _finish_masked(rules, mask, None)
    options: Any = {name: getattr(rules, name) for name in ("semiring", "select", "init", "empty")}
    return _spgemm.masked_spgemm(left, right, mask, transpose_b=True, out_dtype=rules.dtype, **options)


def _fold_loop(dtype: np.dtype, add: Any) -> Any:
    cast = dtype.type

    def loop(start: int, stop: int, firsts: Any, terms: Any, sums: Any) -> None:
        for entry in range(start, stop):
            total = cast(terms[firsts[entry]])
            for term in range(firsts[entry] + 1, firsts[entry + 1]):
                total = cast(add(total, cast(terms[term])))
            sums[entry] = total

    return loop


def _add_masked(rules: _Rules, *parts: Any) -> scipy.sparse.csr_array:
    """The union of the parts, under the semiring's `add`. SciPy's `+` would drop the zeros."""
    (height, width), dtype, entries = parts[0].shape, rules.dtype, [part.tocoo() for part in parts]
    places = np.concatenate([part.row.astype(np.int64) * width + part.col for part in entries])
    order = np.argsort(places, kind="stable")
    places, terms = places[order], np.concatenate([part.data for part in entries])[order]
    if not len(places):
        return scipy.sparse.csr_array((height, width), dtype=dtype)
    firsts = np.flatnonzero(np.diff(places, prepend=-1, append=-1))
    sums, add = np.empty(len(firsts) - 1, dtype), UserFunction("add", rules.add, (dtype, dtype), dtype)
    native(_fold_loop, (dtype, add), firsts, terms, sums)(0, len(sums))
    coords = np.divmod(places[firsts[:-1]], width)
    return scipy.sparse.csr_array((sums, tuple(axis.astype(np.int32) for axis in coords)), (height, width))


def _finish_masked(rules: _Rules, mask: Any, sums: Any) -> scipy.sparse.csr_array:
    """`add(init, sum)` at the entries that have a sum, and `init` or nothing at the mask's others."""
    if sums is None:
        sums = scipy.sparse.csr_array(mask.shape, dtype=rules.dtype)
    kept = sums if rules.empty == "drop" else mask
    inits = np.full(kept.nnz, rules.init, rules.dtype)
    return _add_masked(rules, scipy.sparse.csr_array((inits, kept.indices, kept.indptr), mask.shape), sums)
