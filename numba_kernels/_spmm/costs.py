"""Estimates of the Blocked-ELL kernels' times on an H100.

`more` is what more a line of B costs than an aligned one, and `splits` thread blocks share each tile's steps.
"""

from typing import Any, NamedTuple

from .._compiler import ceil_div
from .._runtime import as_float, ceil_to, if_less, maximum, minimum, square_root
from .pattern import Facts
from .steps import grouping_of

STREAM_WARPS = {8: 27, 16: 19}  # consumers, by the block size: as many as the registers allow
STREAM_COLS, STREAM_DEPTH = 128, 96
FLAT_ROWS = 32  # the highest tile of `spmm_mma` that reads a misaligned B through L1
_FEWEST_STEPS, _MOST_SPLITS = 4, 16


class Costs(NamedTuple):
    """Nanoseconds, or bytes in a nanosecond. `python -m tools.fit_costs` fits them."""

    launch: float = 5320
    memory: float = 2390
    summing: float = 1290  # the kernel that adds up the splits, and the bytes of their sums
    sums: float = 2430
    split_line: float = 0.0505  # `more`, where B's lines start within the cache's lines; and within sectors
    split_sector: float = 0.384
    repacking: float = 3140  # the kernel that copies B, and its bytes
    repacked: float = 1720
    # `spmm_mma`
    gather_tile: float = 40.9
    gather_latency: float = 837
    gather_deep: float = 0.507  # the steps in flight that each stage past the third is worth
    gather_loads: float = 83.2
    gather_products: float = 1870  # multiply-adds
    gather_cache: float = 9080
    gather_stores: float = 11.6
    gather_more: float = 0.743  # the share of `more` that counts, through L1
    # `spmm_wgmma`
    group_tile: float = 101
    group_step: float = 114
    group_piece: float = 31.6
    group_loads: float = 97.8
    group_products: float = 5180
    group_cache: float = 8500
    group_stores: float = 12.9
    # `spmm_stream`
    stream_tile: float = 3030
    stream_row: float = 2.83
    stream_block: float = 32.9
    stream_least: float = 4.97  # for each row of B
    # `spmm_spread`
    spread_tile: float = 2770
    spread_step: float = 51
    spread_reads: float = 7.52  # a slice's rows and columns
    spread_loads: float = 141
    spread_more: float = 0.112  # the share of `more` that counts, since a cluster loads B together


COSTS = Costs()


def _together(costs: Costs, facts: Facts, cols: int, itemsize: int, splits: int, *times: Any) -> float:
    """Memory and these other limits hide each other, but not wholly."""
    moved = (facts.blocks * facts.size**2 + (facts.shape[1] + facts.shape[0] / 2) * cols) * itemsize
    squares = [time * time for time in (moved / costs.memory, *map(as_float, times))]
    summing = if_less(1, splits, costs.summing + splits * facts.shape[0] * cols * 4 / costs.sums, 0)
    return costs.launch + square_root(square_root(sum(square * square for square in squares))) + summing


def most_splits(room: int, steps: int) -> int:
    """For a grid that fits the GPU `room` times, and tiles of so many `steps`."""
    return maximum(minimum(room, steps // _FEWEST_STEPS, _MOST_SPLITS), 1)


def copying(costs: Costs, nbytes: int) -> float:
    return costs.repacking + nbytes / costs.repacked


def deep_stages(
    facts: Facts, cols: int, splits: int, sms: int, tile: Any, shared_bytes: int = 227 * 1024
) -> int:
    """A longer ring for `spmm_mma`, or 0. It pays only if all blocks at once leave half of the L1 cache."""
    (rows, width, itemsize), line = tile, if_less(128, tile[1], 64, 128)
    blocks = facts.block_rows * ceil_div(facts.size, rows) * ceil_div(cols, width) * splits
    most = shared_bytes // 2 // (ceil_div(blocks, sms) * line * (rows + width))
    stages = if_less(most, 4, 0, if_less(most, 6, 4, 6))
    return if_less(2 * line * splits, facts.longest * facts.size * itemsize, stages, 0)


def gathering(
    costs: Costs, facts: Facts, cols: int, splits: int, more: float, sms: int, tile: Any, slowness: float = 1
) -> float:
    """Of `spmm_mma`, for a `tile` of so many rows, columns and bytes to an element."""
    (rows, width, itemsize), parts = tile, ceil_div(facts.size, tile[0]) * ceil_div(cols, tile[1])
    blocks, line = facts.block_rows * parts * splits, if_less(128, width, 64, 128)
    more *= if_less(FLAT_ROWS, rows, 1.0, costs.gather_more) if itemsize == 2 else 1
    nbytes = line * (rows + minimum(width, cols) * (1 + more))  # of a step
    steps, longest = (n * facts.size * itemsize / line / splits for n in (facts.blocks, facts.longest))
    steps *= parts * splits  # of all the blocks
    waves = ceil_div(blocks, sms * minimum(2**17 // (line * (rows + width)) // 2, 8))
    step = maximum(
        nbytes / costs.gather_loads, rows * width * line / itemsize * slowness / costs.gather_products
    )
    busy = ceil_div(blocks, sms) * (steps / blocks * step + rows * width / costs.gather_stores)
    deeper = maximum(deep_stages(facts, cols, splits, sms, tile) - 3, 0) if itemsize == 2 else 0
    waiting = waves * (costs.gather_tile + longest * costs.gather_latency / (2 + costs.gather_deep * deeper))
    return _together(costs, facts, cols, itemsize, splits, busy, waiting, steps * nbytes / costs.gather_cache)


def grouped(costs: Costs, facts: Facts, cols: int, splits: int, more: float, sms: int, width: int) -> float:
    """Of `spmm_wgmma`."""
    grouping, strips = grouping_of(facts.size), ceil_div(cols, width)
    groups, piece = ceil_div(facts.shape[0], grouping.rows), grouping.height * grouping.depth
    pieces = facts.blocks * facts.size**2 / piece / facts.steps  # in a step
    nbytes = 2 * (grouping.depth * minimum(width, ceil_to(cols, 64)) * (1 + more) + pieces * piece)
    products = pieces * grouping.depth * width * (grouping.height + 16) / costs.group_products
    step = maximum(costs.group_step + costs.group_piece * pieces, nbytes / costs.group_loads, products)
    tile = facts.steps / groups * step / splits + costs.group_tile + 128 * width / costs.group_stores
    shared = if_less(0, strips % 2, 0, pieces * piece) if grouping.height % 64 == 0 else 0  # by a cluster
    busy, cached = ceil_div(groups * strips * splits, sms) * tile, facts.steps * strips * (nbytes - shared)
    return _together(costs, facts, cols, 2, splits, busy, cached / costs.group_cache)


def stream_rows(facts: Facts, cols: int, splits: int, sms: int) -> int:
    """The block rows of a tile of `spmm_stream`: the fewest that take no more waves than the most would."""
    strips = ceil_div(cols, STREAM_COLS) * splits
    waves = ceil_div(ceil_div(facts.block_rows, STREAM_WARPS[facts.size]) * strips, sms)
    return ceil_div(facts.block_rows, waves * sms // strips)


def streaming(costs: Costs, facts: Facts, cols: int, splits: int, more: float, sms: int) -> float:
    """Of `spmm_stream`. One warp cannot keep the pace, so a long row counts fourfold."""
    warps = stream_rows(facts, cols, splits, sms)
    tiles = ceil_div(facts.block_rows, warps) * ceil_div(cols, STREAM_COLS)
    blocks = maximum(facts.blocks / facts.block_rows * warps, 4 * facts.longest) * (
        1 if facts.size == 16 else 0.42
    )
    multiplying = costs.stream_row * facts.shape[1] + costs.stream_block * blocks
    tile = maximum(costs.stream_least * (1 + more) * facts.shape[1], multiplying) / splits
    busy = ceil_div(tiles * splits, sms) * (tile + costs.stream_tile * (facts.size == 16))
    return _together(costs, facts, cols, 2, splits, busy)


def _spread_clusters(facts: Facts, cols: int, width: int) -> int:
    return ceil_div(facts.shape[0], 256) * ceil_div(cols, width)


def spread_splits(facts: Facts, cols: int, sms: int, width: int) -> int:
    return most_splits(sms // 2 // _spread_clusters(facts, cols, width), facts.shape[1] // 64)


def spreading(costs: Costs, facts: Facts, cols: int, splits: int, more: float, sms: int, width: int) -> float:
    """Of `spmm_spread`. The copies into shared memory and the products' reads of it take turns."""
    rows, steps = facts.shape[0], ceil_div(facts.shape[1], 64)
    waves = ceil_div(_spread_clusters(facts, cols, width) * splits, max(sms // 2, 1))
    reading = facts.slices * 128 / rows / steps * (64 + width) / costs.spread_reads
    loading = 128 * ceil_to(width, 64) * (1 + costs.spread_more * more) / costs.spread_loads
    tile = ceil_div(steps, splits) * (costs.spread_step + reading + loading) + costs.spread_tile
    return _together(costs, facts, cols, 2, splits, waves * tile)
