"""Conversions to and from Blocked-ELL storage. None makes a dense copy of a sparse matrix."""

import os
from typing import Any

import numpy as np
import scipy.sparse
from numba import cuda

from .._compiler import convert
from .._runtime import Call, Result, Tensor
from ..device._matrix import Matrix, matrix_of
from ..ptx import thread_index


def _slots(block_row: np.ndarray, block_col: np.ndarray, block_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """For blocks in row-major order: `columns`, and each block's slot."""
    slot = np.arange(len(block_row)) - np.searchsorted(block_row, block_row)
    columns = np.full((block_rows, slot.max(initial=-1) + 1), -1, np.int32)
    columns[block_row, slot] = block_col
    return columns, slot


def _refuse_if_too_large(block_row: np.ndarray, block_rows: int, block_bytes: int) -> None:
    widest = int(np.bincount(block_row).max(initial=0))
    needed = block_rows * widest * (block_bytes + 4)
    if hasattr(os, "sysconf") and needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise MemoryError(
            f"Blocked-ELL pads every block row to the fullest, which has {widest:,} blocks: "
            f"{needed:,} bytes in all. Use another block size, or multiply the fullest rows apart"
        )


def from_entries(entries: scipy.sparse.coo_array, size: int) -> tuple[np.ndarray, np.ndarray]:
    """`values` and `columns` for entries without repeats."""
    row, col = (index.astype(np.int64) for index in entries.coords)
    blocks, block_of_entry = np.unique(row // size << 32 | col // size, return_inverse=True)
    block_rows = -(-entries.shape[0] // size)
    _refuse_if_too_large(blocks >> 32, block_rows, size * size * entries.dtype.itemsize)
    columns, slot = _slots(blocks >> 32, blocks & 0xFFFFFFFF, block_rows)
    values = np.zeros((block_rows * size, columns.shape[1] * size), entries.dtype)
    values[row, slot[block_of_entry] * size + col % size] = entries.data
    return values, columns


def to_entries(
    values: np.ndarray, columns: np.ndarray, shape: tuple[int, int], size: int
) -> scipy.sparse.csr_array:
    """`columns` counts from 0."""
    row, place = np.nonzero(values[: shape[0]])
    col = columns[row // size, place // size].astype(np.int64) * size + place % size
    kept = (col >= 0) & (col < shape[1])
    return scipy.sparse.csr_array((values[row, place][kept], (row[kept], col[kept])), shape=shape)


@cuda.jit
def mark_blocks(marks: Matrix, dense: Matrix, size: Any) -> None:
    """Set the mark of each block that holds a non-zero. A thread for each row of each block."""
    row, block_col = thread_index() // marks.cols, thread_index() % marks.cols
    if row < dense.rows:
        for col in range(block_col * size, min((block_col + 1) * size, dense.cols)):
            if dense.pointer(row, col)[0] != 0:
                marks.pointer(row // size, block_col)[0] = True
                return


@cuda.jit
def gather_blocks(values: Matrix, dense: Matrix, columns: Matrix, size: Any) -> None:
    """Copy the blocks that `columns` names. A thread for each element of `values`."""
    row, place = thread_index() // values.cols, thread_index() % values.cols
    if row < values.rows:
        col = columns.pointer(row // size, place // size)[0] * size + place % size
        inside = col >= 0 and dense.contains(row, col)
        values.pointer(row, place)[0] = dense.pointer(row, col)[0] if inside else convert(0, dense.data.dtype)


def from_dense(dense: Tensor, size: int) -> tuple[Any, np.ndarray]:
    """`values`, in the array's library and on its device, and `columns`."""
    grid = tuple(-(-length // size) for length in dense.shape)
    with Call(None, dense) as call:
        dense = call.input(dense)
        if call.backend == "cpu":
            padded = np.pad(dense.numpy(), [(0, -length % size) for length in dense.shape])
            blocks = padded.reshape(grid[0], size, grid[1], size)
            marks = (blocks != 0).any(axis=(1, 3))
        else:
            flags = call.zeros(grid[0] * grid[1], np.dtype(bool)).restrided(grid, None)
            call.each(
                mark_blocks, dense.shape[0] * grid[1], matrix_of(flags), matrix_of(dense), np.int32(size)
            )
            marks = call.to_host(flags)
        block_row, block_col = np.nonzero(marks)
        columns, slot = _slots(block_row, block_col, grid[0])
        result = Result(call, (grid[0] * size, columns.shape[1] * size), dense.dtype)
        if call.backend == "cpu":
            values = result.tensor.numpy().reshape(grid[0], size, columns.shape[1], size)
            values[...] = 0
            values[block_row, :, slot] = blocks[block_row, :, block_col]
        else:
            matrices = map(matrix_of, (result.tensor, dense, call.input(Tensor.of(columns))))
            call.each(gather_blocks, result.tensor.size, *matrices, np.int32(size))
        return result.deliver(), columns
