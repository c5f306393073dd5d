"""The Blocked-ELL operations on the CPU."""

from typing import Any

import numpy as np

from .._compiler import ceil_div, native
from .._dtypes import accumulator
from .._runtime import Call, Product, Tensor, in_parallel
from .operands import Operands, Options
from .pattern import Facts


def _spmm_loop(transposed: bool) -> Any:
    def loop(
        start: int, stop: int, starts: Any, slots: Any, columns: Any,
        values: Any, b: Any, out: Any, sizes: Any,
    ) -> None:  # fmt: skip
        size, width, inner, cols = sizes[0], sizes[1], sizes[2], sizes[3]
        step = width if transposed else 1
        for row in range(start, stop):
            for block in range(starts[row // size], starts[row // size + 1]):
                left = columns[block] * size
                first = (left * width + row % size if transposed else row * width) + slots[block] * size
                if cols == 1:  # the sum stays in a register
                    total = out[row]
                    for c in range(min(size, inner - left)):
                        total += values[first + c * step] * b[left + c]
                    out[row] = total
                    continue
                for c in range(min(size, inner - left)):
                    value = values[first + c * step]
                    for n in range(cols):
                        out[row * cols + n] += value * b[(left + c) * cols + n]

    return loop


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
    result = np.zeros(out.shape, product.accumulator)
    sizes = np.array([facts.size, left.shape[1], *right.shape], np.int64)
    loop = native(
        _spmm_loop, (options.transposed,), *_lists(facts, operands.indices), left, right, result, sizes
    )
    work_per_row = facts.blocks * facts.size * right.shape[1] // facts.block_rows
    in_parallel("spmm_cpu", len(out), loop, grain=2**19 // (work_per_row + 1) + 1)
    with np.errstate(all="ignore"):
        out[...] = product.scaled(result, out)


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
