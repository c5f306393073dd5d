"""Conversions to and from Blocked-ELL storage. None makes a dense copy of a sparse matrix."""

import warnings
from typing import Any

import numpy as np
import scipy.sparse

from .._compiler import ceil_div
from .._runtime import Call, Result, Tensor, memory_of
from .._sparse import Csr
from ..device._arguments import matrix_of
from .kernels.from_dense import gather_blocks, mark_blocks
from .pattern import table_of

_SLAB = 2**22  # elements of a dense matrix that the host looks at together
_MOST_PADDING = 10  # times the entries, past which a conversion warns
_WAY_OUT = "keep the fullest rows in a matrix of their own, or try a smaller block size"


def refuse_if_too_large(block_rows: int, widest: int, size: int, like: Any, way_out: str = _WAY_OUT) -> None:
    """`like` is an array or a tensor, which gives the type and the place."""
    needed = block_rows * widest * (size * size * like.dtype.itemsize + 8)
    if (
        needed > (memory := memory_of(like.device if isinstance(like, Tensor) else None))
        or block_rows * widest >= 2**31
    ):
        raise MemoryError(
            f"Blocked-ELL pads all {block_rows:,} block rows to the fullest, which has {widest:,} blocks: "
            f"{needed:,} bytes, where memory holds {memory:,} and an index 2 ** 31 blocks; {way_out}"
        )


def _table(
    block_row: np.ndarray, block_col: np.ndarray, rows: int, size: int, like: Any
) -> tuple[np.ndarray, np.ndarray]:
    refuse_if_too_large(ceil_div(rows, size), int(np.bincount(block_row).max(initial=0)), size, like)
    return table_of(block_row, block_col, ceil_div(rows, size))


def _in_words(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 10**5 else f"{nbytes:,} bytes"


def _warn_if_padded(columns: np.ndarray, size: int, stored: np.ndarray) -> None:
    """`stored` has the values of the matrix that is being converted."""
    if (padded := columns.size * size * size) > _MOST_PADDING * stored.size:
        warnings.warn(
            f"in blocks of {size}, with every block row padded to the fullest ({columns.shape[1]:,} blocks), "
            f"{stored.size:,} entries become {padded:,}, and their {_in_words(stored.nbytes)} become "
            f"{_in_words(padded * stored.itemsize)}; {_WAY_OUT if size > 1 else _WAY_OUT.partition(',')[0]}",
            RuntimeWarning,
            stacklevel=4,
        )


def from_entries(entries: scipy.sparse.coo_array, size: int) -> tuple[np.ndarray, np.ndarray]:
    """`values` and `columns` for entries in row-major order, without repeats."""
    row, col = (index.astype(np.int64) for index in entries.coords)
    keys = row // size << 32 | col // size
    order = np.argsort(keys, kind="stable")  # merges the sorted runs that a block row's rows are
    is_first, block_of_entry = np.diff(keys[order], prepend=-1) != 0, np.empty_like(order)
    blocks, block_of_entry[order] = keys[order[is_first]], np.cumsum(is_first) - 1
    columns, slot = _table(blocks >> 32, blocks & 0xFFFFFFFF, entries.shape[0], size, entries.data)
    _warn_if_padded(columns, size, entries.data)
    values = np.zeros((len(columns) * size, columns.shape[1] * size), entries.dtype)
    values[row, slot[block_of_entry] * size + col % size] = entries.data
    return values, columns


def from_blocks(matrix: scipy.sparse.bsr_array) -> tuple[np.ndarray, np.ndarray]:
    """The same from BSR with square blocks, a block at a time. Repeated blocks stay apart."""
    size = matrix.blocksize[0]
    pattern = scipy.sparse.csr_array((matrix.shape[0] // size, matrix.shape[1] // size), dtype=bool)
    pattern.indptr, pattern.indices, pattern.data = (
        matrix.indptr,
        matrix.indices,
        np.ones(len(matrix.data), bool),
    )
    Csr(pattern)  # which checks the indices
    block_row = np.repeat(np.arange(pattern.shape[0]), np.diff(matrix.indptr))
    columns, slot = _table(block_row, matrix.indices[: len(block_row)], matrix.shape[0], size, matrix.data)
    _warn_if_padded(columns, size, matrix.data)
    values = np.zeros((len(columns), size, columns.shape[1], size), matrix.dtype)
    values[block_row, :, slot] = matrix.data[: len(block_row)]
    return values.reshape(len(columns) * size, columns.shape[1] * size), columns


def to_entries(
    values: np.ndarray, columns: np.ndarray, shape: tuple[int, int], size: int
) -> scipy.sparse.csr_array:
    """`columns` counts from 0."""
    row, place = np.nonzero(values[: shape[0]])
    col = columns[row // size, place // size].astype(np.int64) * size + place % size
    kept = (col >= 0) & (col < shape[1])
    return scipy.sparse.csr_array((values[row, place][kept], (row[kept], col[kept])), shape=shape)


def _marks_on_host(dense: np.ndarray, size: int) -> np.ndarray:
    marks = np.zeros([ceil_div(length, size) for length in dense.shape], bool)
    height = max(_SLAB // max(dense.shape[1], 1), 1)
    for top in range(0, len(dense) if dense.size else 0, height):
        by_row = np.logical_or.reduceat(
            dense[top : top + height] != 0, np.arange(0, dense.shape[1], size), axis=1
        )
        row, block_col = np.nonzero(by_row)
        marks[(top + row) // size, block_col] = True
    return marks


def _gather_on_host(values: np.ndarray, dense: np.ndarray, columns: np.ndarray, size: int) -> None:
    values[len(dense) :] = 0
    height = max(_SLAB // max(values.shape[1], 1), 1)
    for top in range(0, len(dense), height):
        row = np.arange(top, min(top + height, len(dense)))
        col = (columns[row // size, :, None].astype(np.int64) * size + np.arange(size)).reshape(len(row), -1)
        inside = (col >= 0) & (col < dense.shape[1])
        values[row] = np.where(inside, dense[row[:, None], col * inside], dense.dtype.type(0))


def from_dense(dense: Tensor, size: int) -> tuple[Any, np.ndarray]:
    """`values`, in the array's library and on its device, and `columns`. A host array is not uploaded."""
    grid = tuple(ceil_div(length, size) for length in dense.shape)
    with Call(None, dense) as call:
        on_host = call.backend == "cpu" or (call.backend == "cuda" and dense.device is None)
        if on_host:
            array = call.to_host(dense)
            marks = _marks_on_host(array, size)
        else:
            here, flags = (
                call.input(dense),
                call.zeros(grid[0] * grid[1], np.dtype(bool)).restrided(grid, None),
            )
            call.each(
                mark_blocks, dense.shape[0] * grid[1], matrix_of(flags), matrix_of(here), np.int32(size)
            )
            marks = call.to_host(flags)
        columns, _ = _table(np.nonzero(marks)[0], np.nonzero(marks)[1], dense.shape[0], size, dense)
        shape = grid[0] * size, columns.shape[1] * size
        if on_host and dense.device is None:
            _gather_on_host(values := np.empty(shape, dense.dtype), array, columns, size)
            return call.library.from_host(values), columns
        result = Result(call, shape, dense.dtype)
        if on_host:
            _gather_on_host(result.tensor.numpy(), array, columns, size)
        else:
            matrices = map(matrix_of, (result.tensor, here, call.input(Tensor.of(columns))))
            call.each(gather_blocks, result.tensor.size, *matrices, np.int32(size))
        return result.deliver(), columns
