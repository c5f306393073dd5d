"""CSR times dense with equal shares of entries, so that a hub's row is spread over the whole GPU.

A warp has a tile of consecutive entries, whatever their rows, and each of its subwarps an equal share of
those. Where a row begins, its first entry is a head. What comes before the first head of a share or a tile is
its lead, and belongs to a row that began earlier; what follows the last head is its tail. A row is summed by
whoever has its head. No sum depends on timing, so the same call gives the same bits.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels import ptx
from numba_kernels._csrmm.config import STAGED, TILE
from numba_kernels._csrmm.kernels.product import CsrProduct
from numba_kernels._csrmm.kernels.rows import fold
from numba_kernels.device import (
    RegisterArray,
    device_function,
    launch_dependents,
    lower_bound,
    register_array,
    rolled_range,
    shuffle,
    static_range,
    struct,
    wait_for_prerequisites,
)

NO_ROW = -1
_SPARSE = 8 * TILE  # rows in a tile, nearly all empty, past which each entry searches for its own


@struct
class Carries:
    """A row of partial sums for each tile."""

    sums: Any
    width: Any

    def load(self, into: RegisterArray, tile: Any, col: Any) -> None:
        source = self.sums + np.int64(tile) * self.width + min(col, self.width - len(into))
        for j in static_range(len(into)):
            into[j] = source[j]

    def store(self, tile: Any, col: Any, totals: RegisterArray) -> None:
        if col < self.width:
            for j in static_range(len(totals)):
                self.sums[np.int64(tile) * self.width + col + j] = totals[j]


@struct
class Tiles:
    """`count` tiles of `size` entries, and what each leaves for `csr_spmm_finish`."""

    count: Any
    size: Any
    first_rows: Any  # the row of each one's first entry, and then the last row
    tail_rows: Any
    leads: Carries
    tails: Carries


@struct
class _Stage:
    """A tile in shared memory. One place in 33 is unused, which puts the shares in different banks."""

    factors: Any
    columns: Any
    heads: Any  # the row that begins at each entry, if one does

    def at(self, place: Any) -> "_Stage":
        padded = place + (place >> 5)
        return _Stage(self.factors + padded, self.columns + padded, self.heads + padded)


@cuda.jit
def csr_spmm_tiles(product: CsrProduct, tiles: Tiles, blocks: Any) -> None:
    """Form the rows that begin and end in a tile, for one strip of B; and the tile's lead and tail.

    The warp stages its entries in shared memory. Each subwarp walks its share, and then a segmented scan
    brings the leads to the shares that own them. Lanes meet only in `syncwarp`, shuffles and votes.
    """
    launch_dependents()
    config, (tile, col) = product.config, product.place(blocks)
    if tile >= tiles.count:
        return
    ring, lane = config.ring, cuda.threadIdx.x % 32
    shared, offset = cuda.shared.array(0, np.uint8, alignment=16), cuda.threadIdx.x // 32 * config.warp_bytes
    columns = ptx.shared_pointer(shared, np.int32, offset)
    stage = _Stage(ptx.shared_pointer(shared, ring.dtype, offset + 8 * STAGED), columns, columns + STAGED)
    _stage_entries(product, tiles, tile, stage)

    lead, totals = register_array(config.piece, ring.dtype), register_array(config.piece, ring.dtype)
    row = _walk(product, tiles, tile, stage, col, lead, totals)

    # A bit for each lane that has a head, from this subwarp on.
    with_heads = np.uint32(ptx.ballot(row != NO_ROW)) >> np.uint32(lane - lane % config.lanes)
    for level in static_range(config.levels):
        distance = config.lanes << level
        reaches = lane + distance < 32 and with_heads << np.uint32(32 - distance) == 0
        _add_from(product, lead, lead, lane + distance, reaches)
    is_tail = True
    if config.subwarps > 1:
        _add_from(product, totals, lead, lane + config.lanes, lane + config.lanes < 32)
        is_tail = with_heads >> config.lanes == 0
    if lane < config.lanes:
        tiles.leads.store(tile, col, lead)
    if row != NO_ROW and not is_tail:
        product.store(row, col, totals)
    elif row != NO_ROW:
        tiles.tails.store(tile, col, totals)
    if col == 0 and is_tail and (row != NO_ROW or lane == 0):
        tiles.tail_rows[tile] = row


@device_function
def _add_from(product: CsrProduct, totals: RegisterArray, sums: RegisterArray, lane: Any, adds: Any) -> None:
    ring = product.config.ring
    for j in static_range(len(totals)):
        theirs = shuffle(sums[j], lane, ring.dtype)
        if adds:
            totals[j] = ring.add(totals[j], theirs)


@device_function
def _stage_entries(product: CsrProduct, tiles: Tiles, tile: Any, stage: _Stage) -> None:
    """The last tile is filled up with copies of the last entry, as a row past the edge of the result."""
    a, lane, first = product.a, cuda.threadIdx.x % 32, tile * tiles.size
    count = min(tiles.size, product.entries - first)
    columns = register_array(TILE // 32, np.int32)
    factors = register_array(TILE // 32, product.config.ring.dtype)
    product.read_tile(columns, factors, first, first + count)
    wait_for_prerequisites()
    low, high = tiles.first_rows[tile], tiles.first_rows[tile + 1]
    for turn in static_range(TILE // 32):
        if 32 * turn < tiles.size:
            mine = stage.at(32 * turn + lane)
            mine.columns[0], mine.factors[0] = columns[turn], factors[turn]
            mine.heads[0] = a.count if 32 * turn + lane == count else NO_ROW
    cuda.syncwarp()
    if high - low < _SPARSE:
        for row in rolled_range(low + lane, high + 1, 32):
            start, stop = a.span(row)
            if start < stop and first <= start < first + count:
                stage.at(start - first).heads[0] = row
    else:
        for entry in rolled_range(first + lane, first + count, 32):
            row = lower_bound(a.starts, low + 1, high + 1, entry + 1) - 1
            if a.starts[row] == entry:
                stage.at(entry - first).heads[0] = row
    cuda.syncwarp()


@device_function
def _walk(
    product: CsrProduct,
    tiles: Tiles,
    tile: Any,
    stage: _Stage,
    col: Any,
    lead: RegisterArray,
    totals: RegisterArray,
) -> Any:
    """Store the rows that lie within this subwarp's share. Leaves its lead and tail; gives the tail's row."""
    config, share = product.config, tiles.size // product.config.subwarps
    start, row = cuda.threadIdx.x % 32 // config.lanes * share, np.int32(NO_ROW)
    gathered = register_array((config.ahead, config.piece), product.b.data.dtype)
    wanted, is_wanted = register_array(config.ahead, np.int32), True
    if config.options.masks:
        low, high, entry = tiles.first_rows[tile], tiles.first_rows[tile + 1], tile * tiles.size + start
        is_wanted = product.wants(lower_bound(product.a.starts, low + 1, high + 1, entry + 1) - 1, col)
    totals.fill(product.identity)
    for place in rolled_range(start, start + share, config.ahead):
        here = stage.at(place)
        for i in static_range(config.ahead):
            if config.options.masks and here.heads[i] != NO_ROW:
                is_wanted = product.wants(here.heads[i], col)
            wanted[i] = is_wanted
            if is_wanted:
                product.gather(gathered[i], here.columns[i], col)
        for i in static_range(config.ahead):
            head, factor = here.heads[i], here.factors[i]
            if head != NO_ROW:
                if row == NO_ROW:
                    lead.assign(totals)
                else:
                    product.store(row, col, totals)
                row = head
                totals.fill(product.identity)
            if wanted[i]:
                for j in static_range(config.piece):
                    totals[j] = config.ring.add(totals[j], product.term(factor, gathered[i, j]))
    if row == NO_ROW:
        lead.assign(totals)
    return row


@cuda.jit
def csr_spmm_finish(product: CsrProduct, tiles: Tiles, blocks: Any) -> None:
    """A subwarp adds to a tile's tail the leads of the tiles that its row goes on through, and stores it."""
    wait_for_prerequisites()
    config, a, (warp, col) = product.config, product.a, product.place(blocks)
    totals = register_array(config.piece, config.ring.dtype)
    totals.fill(product.identity)
    tile = warp * config.subwarps + cuda.threadIdx.x % 32 // config.lanes
    row, stop = tiles.tail_rows[tile] if tile < tiles.count else np.int32(NO_ROW), np.int32(0)
    has_tail = NO_ROW < row < a.count
    if has_tail:
        tiles.tails.load(totals, tile, col)
        stop = (a.starts[row + 1] - 1) // tiles.size + 1
    fold(config, totals, tiles.leads, col, tile + 1, stop)
    if has_tail:
        product.store(row, col, totals)
