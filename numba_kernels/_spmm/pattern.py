"""Where a matrix's blocks are. Containers that differ only in their values share one `Pattern`."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._compiler import ceil_div
from .._runtime import Call, Fixed, Tensor, as_int32, device_of, driver, handles, if_less, view
from .kernels.blocks import StoredBlocks
from .places import list_places
from .row_order import heavy_first
from .steps import grouping_of, list_steps


class Facts(NamedTuple):
    """All that a plan may know about a pattern."""

    shape: tuple[int, int]
    size: int
    blocks: int
    longest: int  # the most blocks in a row
    heavy: int  # block rows far fuller than the mean
    heavy_groups: int
    has_gaps: bool  # padding before a block
    has_repeats: bool
    slices: int  # that `spmm_spread` multiplies; 0 if it cannot take this pattern
    is_sorted: bool  # whether the columns rise along each row
    sections: tuple[tuple[str, int, int], ...]  # of the index

    @property
    def block_rows(self) -> int:
        return ceil_div(self.shape[0], self.size)

    @property
    def steps(self) -> int:
        """Of the Hopper kernel, in all."""
        numbers = next(stop - start for name, start, stop in self.sections if name == "steps")
        return numbers // grouping_of(self.size).fields

    @property
    def is_ragged(self) -> bool:
        """Whether the last block column reaches past the matrix. Its values there may be anything."""
        return self.shape[1] % self.size != 0

    def section(self, index: Tensor, name: str) -> Tensor:
        return next(index.part(start, stop) for known, start, stop in self.sections if known == name)

    def table(self, index: Tensor) -> Tensor:
        table = self.section(index, "table")
        return table.restrided((self.block_rows, table.size // self.block_rows), None)

    def stored_blocks(self, index: Tensor, in_order: bool = False) -> StoredBlocks:
        """A row's entries go by their slots or, `in_order`, by their columns."""
        prefix = "sorted_" if in_order and not self.is_sorted else ""
        lists = (self.section(index, name) for name in ("starts", f"{prefix}slots", f"{prefix}columns"))
        each = if_less(self.blocks, self.longest * self.block_rows, 0, self.longest)
        return StoredBlocks(next(lists), next(lists), next(lists), as_int32(each))


class Listing:
    """Blocks row by row, in the one int32 array that kernels read: the index.

    `entries` are each block's row, slot and column. `table` is a Blocked-ELL matrix's `columns`, from 0,
    and None for the listing of its transpose.
    """

    def __init__(
        self, shape: tuple[int, int], size: int, entries: tuple[np.ndarray, ...], table: np.ndarray | None
    ) -> None:
        self.entries = block_row, slot, block_col = tuple(array.astype(np.int64) for array in entries)
        starts = np.searchsorted(block_row, np.arange(ceil_div(shape[0], size) + 1))
        order, heavy = heavy_first(np.diff(starts))
        arrays, heavy_groups = {"starts": starts, "slots": slot, "columns": block_col, "order": order}, 0
        if table is not None:
            arrays["table"] = table
        if size % 16 == 0:
            steps, heavy_groups = list_steps(self.entries, len(starts) - 1, size, table is None)
            arrays |= steps
        keys = block_row << 32 | block_col
        if not (is_sorted := bool((keys[1:] >= keys[:-1]).all())):
            by_column = np.argsort(keys, kind="stable")
            keys, arrays["sorted_slots"], arrays["sorted_columns"] = (
                a[by_column] for a in (keys, slot, block_col)
            )
        has_repeats, room = bool((keys[1:] == keys[:-1]).any()), (len(starts) - 1) * ceil_div(shape[1], size)
        slices = 0
        if size in (16, 32) and table is not None and 0 < room <= 10 * len(slot) and not has_repeats:
            places, slices = list_places(self.entries, len(starts) - 1, shape[1], size)
            arrays |= places
        ends = np.cumsum([0, *(array.size for array in arrays.values())]).tolist()
        self.facts = Facts(
            shape,
            size,
            len(slot),
            int(np.diff(starts).max(initial=0)),
            heavy,
            heavy_groups,
            bool((slot != np.arange(len(slot)) - starts[block_row]).any()),
            has_repeats,
            slices,
            is_sorted,
            tuple(zip(arrays, ends, ends[1:], strict=False)),
        )
        index = np.concatenate(list(arrays.values()), axis=None, dtype=np.int32, casting="unsafe")
        self._copies: dict[int | None, Fixed] = {None: Fixed((self.facts, Tensor.of(index)))}

    @cached_property
    def lists(self) -> list[np.ndarray]:
        """The starts, slots and columns, on the host."""
        index = self._copies[None].value[1]
        return [self.facts.section(index, name).numpy() for name in ("starts", "slots", "columns")]

    def beside(self, array: Any, stream: Any = None) -> Fixed:
        """The facts and the index on that array's device, for `opened`. The first time, this waits."""
        if known := self._copies.get(device_of("values", array)):
            return known
        with Call(stream, tensor := view("values", array, detached=True)) as call:
            if driver.is_capturing(call.stream):
                raise ValueError("a pattern is not yet on the GPU; make this call once before capturing it")
            index = call.constant(self._copies[None].value[1], tensor.device)
        return self._copies.setdefault(tensor.device, Fixed((self.facts, index)))


def opened(listing: Fixed) -> tuple[Facts, Tensor]:
    """Kernels are compiled for a block size, but for no other number of a pattern."""
    facts, index = listing.value
    return facts._replace(size=int(facts.size)), index


class Pattern(Listing):
    """`columns` is checked, int32 and read-only."""

    def __init__(self, columns: np.ndarray, shape: tuple[int, int], size: int, index_base: int) -> None:
        self.columns, self.index_base, self.handle = columns, index_base, handles.new_handle(self)
        table = columns - index_base
        block_row, slot = np.nonzero(table >= 0)
        super().__init__(shape, size, (block_row, slot, table[block_row, slot]), table)

    @cached_property
    def by_columns(self) -> Listing:
        """The transposed matrix's blocks, each with the slot that it has in this one. It has no padding."""
        block_row, slot, block_col = self.entries
        order, (rows, cols) = np.argsort(block_col, kind="stable"), self.facts.shape
        return Listing((cols, rows), self.facts.size, (block_col[order], slot[order], block_row[order]), None)

    @cached_property
    def transposed(self) -> "Pattern":
        listing = self.by_columns
        columns, _ = table_of(listing.entries[0], listing.entries[2], listing.facts.block_rows)
        columns += self.index_base
        columns.flags.writeable = False
        return Pattern(columns, listing.facts.shape, listing.facts.size, self.index_base)


def table_of(block_row: np.ndarray, block_col: np.ndarray, block_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """For blocks in the order of their rows: `columns`, and each block's slot."""
    counts = np.bincount(block_row, minlength=block_rows)
    slot = np.arange(len(block_row)) - (np.cumsum(counts) - counts)[block_row]
    columns = np.full((block_rows, counts.max(initial=0)), -1, np.int32)
    columns[block_row, slot] = block_col
    return columns, slot
