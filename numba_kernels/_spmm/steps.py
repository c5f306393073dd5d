"""The Hopper kernel's list of steps, made once for each pattern.

Neighbouring block rows form a group. A step is one slice of B's rows together with the group's blocks that
multiply it, so blocks in the same column share one load of B.
"""

from dataclasses import dataclass

import numpy as np

from .._compiler import ceil_div, static
from .row_order import heavy_first

_TILE_ROWS = 128

K, PRESENT, LEFTS = range(3)  # a step's fields: B's row; its members' bits; their columns in `values`


@static
@dataclass(frozen=True)
class Grouping:
    """Blocks are cut into pieces of `height` x `depth`. A thread block has `members` rows of pieces."""

    height: int
    depth: int
    members: int

    @property
    def rows(self) -> int:
        return self.members * self.height

    @property
    def fields(self) -> int:
        return LEFTS + self.members


def grouping_of(size: int) -> Grouping:
    """For blocks that are multiples of 16."""
    height = max(rows for rows in range(16, 128 + 1, 16) if size % rows == 0)
    return Grouping(height, min(size & -size, 64), _TILE_ROWS // height)


def list_steps(
    entries: tuple[np.ndarray, ...], block_rows: int, size: int, transposed: bool
) -> tuple[dict[str, np.ndarray], int]:
    """The steps, where each group's start, and an order of the groups; and how many of those are heavy.

    In a `transposed` listing, a piece's rows are columns of `values`.
    """
    (block_row, slot, block_col), grouping = entries, grouping_of(size)
    down, members = size // grouping.height, grouping.members
    piece_row, k, left = (
        np.ravel(array)
        for array in np.broadcast_arrays(
            (block_row * down)[:, None, None] + np.arange(down)[:, None],
            *(
                (index * size)[:, None, None] + np.arange(0, size, grouping.depth)
                for index in (block_col, slot)
            ),
        )
    )
    if transposed:
        left = left - left % size + piece_row % down * grouping.height
    # A repeated block needs a step of its own: number the repeats.
    order = np.lexsort((k, piece_row))
    piece_row, k, left = piece_row[order], k[order], left[order]
    keys = piece_row << 32 | k
    repeat = np.arange(len(keys)) - np.searchsorted(keys, keys)

    group, member = np.divmod(piece_row, members)
    order = np.lexsort((repeat, k, group))
    group, member, k, left, repeat = (array[order] for array in (group, member, k, left, repeat))
    is_new = np.diff(np.stack([group, k, repeat]), prepend=-1).any(axis=0)
    step = np.cumsum(is_new) - 1
    steps = np.zeros((np.count_nonzero(is_new), grouping.fields), np.int32)
    steps[step, K], steps[step, LEFTS + member] = k, left
    steps[:, PRESENT] = np.bincount(step, 1 << member, len(steps))
    starts = np.searchsorted(group[is_new], np.arange(ceil_div(block_rows * down, members) + 1))
    order, heavy = heavy_first(np.diff(starts))
    return {"steps": steps, "step_starts": starts, "group_order": order}, heavy
