"""The Blocked-ELL operations on the CPU."""

from typing import Any

import numpy as np

from .._compiler import ceil_div, native
from .._dtypes import WIDE_FLOATS, accumulator
from .._runtime import Call, Product, Tensor, in_parallel
from .._runtime.settings import current_backend
from .operands import Operands, Options
from .pattern import Facts, Listing

_UNROLLED = 4  # up to this block size, a product with a real vector is compiled for the size


def _vector_loop(transposed: bool, known_size: int, is_ragged: bool) -> Any:
    def loop(
        start: int, stop: int, starts: Any, slots: Any, columns: Any, values: Any, b: Any, out: Any,
        any_size: int, width: int, inner: int, cols: int,
    ) -> None:  # fmt: skip
        size = known_size if known_size else any_size
        down, across = (1, width) if transposed else (width, 1)
        for block_row in range(start, stop):
            # Up to four rows at a time: their sums stay in registers, and share the reads of the index and B.
            for row in range(0, size, 4):
                top, rows = block_row * size + row, min(size - row, 4)
                first = second = third = fourth = out[top]  # zero, of the sums' type
                for block in range(starts[block_row], starts[block_row + 1]):
                    left = columns[block] * size
                    corner = (left if transposed else top - row) * width + slots[block] * size + row * down
                    for c in range(min(size, inner - left) if is_ragged else size):
                        at, factor = corner + c * across, b[left + c]
                        first += values[at] * factor
                        if rows > 1:
                            second += values[at + down] * factor
                        if rows > 2:
                            third += values[at + 2 * down] * factor
                        if rows > 3:
                            fourth += values[at + 3 * down] * factor
                for i in range(rows):
                    out[top + i] = first if i == 0 else second if i == 1 else third if i == 2 else fourth

    return loop


def _matrix_loop(transposed: bool) -> Any:
    def loop(
        start: int, stop: int, starts: Any, slots: Any, columns: Any, values: Any, b: Any, out: Any,
        size: int, width: int, inner: int, cols: int,
    ) -> None:  # fmt: skip
        step = width if transposed else 1
        for row in range(start, stop):
            for block in range(starts[row // size], starts[row // size + 1]):
                left = columns[block] * size
                first = (left * width + row % size if transposed else row * width) + slots[block] * size
                for c in range(min(size, inner - left)):
                    value = values[first + c * step]
                    for n in range(cols):
                        out[row * cols + n] += value * b[(left + c) * cols + n]

    return loop


def _product(facts: Facts, lists: Any, values: np.ndarray, b: np.ndarray, transposed: bool) -> np.ndarray:
    """Of contiguous factors that have the type of the sums."""
    size, cols = facts.size, b.shape[1] if b.ndim == 2 else 1
    result = np.zeros((facts.block_rows * size, *b.shape[1:]), b.dtype)
    args = *lists, values, b, result, size, values.shape[1], len(b), cols
    if cols == 1:
        is_unrolled = size <= _UNROLLED and b.dtype.kind == "f"
        form = (transposed, size, facts.is_ragged) if is_unrolled else (transposed, 0, True)
        count, loop = facts.block_rows, native(_vector_loop, form, *args)
    else:
        count, loop = facts.shape[0], native(_matrix_loop, (transposed,), *args)
    in_parallel("spmm_cpu", count, loop, grain=2**19 * count // (facts.blocks * size**2 * cols + 1) + 1)
    return result[: facts.shape[0]]


def plain_product(listing: Listing, values: Any, b: Any, transposed: bool = False) -> np.ndarray | None:
    """The product of NumPy arrays that need no check and no conversion; None for any others.

    A solver asks for hundreds of these, and the general way to one takes longer than a small one itself.
    """
    if type(b) is not np.ndarray or type(values) is not np.ndarray or current_backend() != "cpu":
        return None
    facts = listing.facts
    has_type = b.dtype == values.dtype and b.dtype in WIDE_FLOATS
    has_shape = b.ndim in (1, 2) and len(b) == facts.shape[1] and 0 < b.size < 2**30 and facts.blocks
    if has_type and has_shape and all(x.flags.c_contiguous and x.flags.aligned for x in (values, b)):
        return _product(facts, listing.lists, values, b, transposed)
    return None


def _lists(facts: Facts, index: Tensor) -> list[np.ndarray]:
    return [facts.section(index, name).numpy() for name in ("starts", "slots", "columns")]


def _entries(facts: Facts, index: Tensor) -> tuple[np.ndarray, ...]:
    """Each block's row, slot and column."""
    starts, slots, columns = _lists(facts, index)
    return np.repeat(np.arange(facts.block_rows), np.diff(starts)), slots, columns


def spmm(call: Call, options: Options, operands: Operands) -> None:
    product, facts, out = options.product, options.facts, operands.out.numpy()
    left, right = (np.ascontiguousarray(product.widen(t.numpy())) for t in (operands.values, operands.b))
    left, right = left.conj() if options.conj_a else left, right.conj() if options.conj_b else right
    result = _product(facts, _lists(facts, operands.indices), left, right, options.transposed)
    with np.errstate(all="ignore"):
        result = product.scaled(result, out)
        out[...] = result + operands.bias.numpy().astype(result.dtype) if operands.bias else result


def _as_blocks(values: Tensor, size: int) -> np.ndarray:
    """A view whose axes are the block row, the slot, and a block's own two."""
    (rows, cols), (down, across) = values.shape, values.strides
    return values.restrided(
        (rows // size, cols // size, size, size), (size * down, size * across, down, across)
    ).numpy()


def _clear_past_edges(
    blocks: np.ndarray, block_row: np.ndarray, block_col: np.ndarray, facts: Facts
) -> np.ndarray:
    (last_row, rows), (last_col, cols) = (divmod(length, facts.size) for length in facts.shape)
    blocks[block_row == last_row, rows:] = blocks[block_col == last_col, :, cols:] = 0
    return blocks


def diagonal(facts: Facts, corner: tuple[int, int], values: Tensor, target: Tensor, index: Tensor) -> None:
    size, offset, entries = facts.size, corner[1] - corner[0], _entries(facts, index)
    is_near = abs((entries[2].astype(np.int64) - entries[0]) * size - offset) < size
    block_row, slot, block_col = (array[is_near, None].astype(np.int64) for array in entries)
    row = block_row * size + np.arange(size)
    within = row + offset - block_col * size
    is_met = (within >= 0) & (within < size) & (row < facts.shape[0]) & (row + offset < facts.shape[1])
    sums = np.zeros(target.shape, accumulator(values.dtype))
    with np.errstate(all="ignore"):
        np.add.at(sums, row[is_met] - corner[0], values.numpy()[row[is_met], (slot * size + within)[is_met]])
        target.numpy()[...] = sums


def transpose(call: Call, by_columns: Facts, values: Tensor, target: Tensor, index: Tensor) -> None:
    block_row, old_slot, block_col = _entries(by_columns, index)
    blocks = _as_blocks(values, by_columns.size)[block_col, old_slot].mT
    slot = np.arange(len(block_row)) - _lists(by_columns, index)[0][block_row]
    target.numpy()[...] = 0
    _as_blocks(target, by_columns.size)[block_row, slot] = _clear_past_edges(
        blocks, block_row, block_col, by_columns
    )


def sddmm(
    call: Call, product: Product, facts: Facts, x: Tensor, y: Tensor, values: Tensor, index: Tensor
) -> None:
    size, depth, entries, target = (
        facts.size,
        x.shape[1],
        _entries(facts, index),
        _as_blocks(values, facts.size),
    )
    left, right = (
        np.pad(product.widen(t.numpy()), [(0, -t.shape[0] % size), (0, 0)]).reshape(
            ceil_div(t.shape[0], size), size, depth
        )
        for t in (x, y)
    )
    batch = 2**20 // (size * (size + depth)) + 1  # blocks whose factors are gathered at once

    def task(start: int, stop: int) -> None:
        for first in range(start, stop, batch):
            block_row, slot, block_col = (array[first : min(first + batch, stop)] for array in entries)
            with np.errstate(all="ignore"):
                blocks = left[block_row] @ right[block_col].mT
                target[block_row, slot] = _clear_past_edges(blocks, block_row, block_col, facts)

    target[...] = 0
    in_parallel("sddmm_cpu", facts.blocks, task, grain=batch)
