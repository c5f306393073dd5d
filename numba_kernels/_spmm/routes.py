"""Which kernel takes a product. The estimates are in nanoseconds, for an H100."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div
from .._gemm.config import SCRATCH_BYTES
from .._runtime import Architecture, Tensor, cheapest, if_less, maximum, minimum
from . import config_sm90
from .config import has_mma, mma_tile, reads_in_vectors
from .operands import Options
from .steps import grouping_of

_FEW_COLUMNS = 16
_WORTH_A_COPY = 2**22  # multiply-adds
_FROM_CACHE = 8000  # bytes from L2
_FROM_MEMORY = 2200
_STREAMED = 2600  # bytes from memory, where nothing is written
_MMA_RATE = 400e3  # operations, by `mma.sync`
_STEP = 400  # of `spmm_mma`, where it waits for memory
_STREAMING = {8: (11.8, 0), 16: (28, 3000)}  # by the block size: for each block, and for each tile
_SUMMING, _SUMS_RATE = 2500, 3000  # the kernel that adds up the splits, and the bytes of their sums
_FEWEST_STEPS, _MOST_SPLITS = 4, 16
_DENSE = {2: 850e3, 4: 400e3, 8: 52e3}  # operations, by the size of an element


class Estimate(NamedTuple):
    time: float
    splits: int = 1  # the thread blocks that share each tile's steps


def route_of(options: Options, b: Tensor, arch: Architecture, sms: int) -> str:
    """One of "wgmma", "stream", "mma", "dense", "subwarps" and "general"."""
    found = estimates(options, b, arch, sms)
    return list(found)[cheapest([estimate.time for estimate in found.values()])]


def estimates(options: Options, b: Tensor, arch: Architecture, sms: int) -> dict[str, Estimate]:
    """Of the routes that are worth weighing. Where there is only one, its time means nothing."""
    product, facts, cols = options.product, options.facts, b.shape[1]
    if not facts.blocks or (options.transposed and facts.size * product.factors.itemsize % 16):
        return {"subwarps": Estimate(0)}
    is_small = facts.blocks * facts.size**2 * cols < _WORTH_A_COPY
    plain = "general" if is_small and not options.transposed and not reads_in_vectors(b) else "subwarps"
    narrow = product.factors in _dtypes.HALVES
    if not has_mma(product.factors, product.tf32, arch):
        return {plain: Estimate(0)}
    if cols <= _FEW_COLUMNS:
        # Multiply-adds keep pace with memory for up to 8 columns.
        pays = narrow and cols % 8 == 0 and facts.size % (64 if cols == 8 else 16) == 0
        return {"mma" if pays else plain: Estimate(0)}
    # The smallest blocks fill little of an `mma`, and their rows must be long to pay for a pipeline.
    pays = facts.size > (4 if narrow else 8) or (
        narrow and facts.blocks * facts.size >= 256 * facts.block_rows
    )
    found = {"mma" if pays else plain: _gathering(options, cols, arch, sms)}
    if arch.has_wgmma and narrow and facts.size % 16 == 0:
        found["wgmma"] = _grouped(options, cols, arch, sms)
    if arch.has_wgmma and narrow and facts.size in config_sm90.STREAM_WARPS:
        found["stream"] = _streaming(options, cols, arch, sms)
    can_spread = not options.transposed and product.result.kind != "c" and dense_panel(options, cols)
    if can_spread and not facts.has_repeats:  # which would be rounded when added up
        found["dense"] = Estimate(_dense(options, cols, arch))
    return found


def splits_of(route: str, options: Options, cols: int, arch: Architecture, sms: int) -> int:
    estimate = {"mma": _gathering, "wgmma": _grouped, "stream": _streaming}[route]
    return estimate(options, cols, arch, sms).splits


def gains_from_transposing(size: int, itemsize: int, cols: int) -> bool:
    """Tensor cores take a transposed block where it lies only if its rows are whole chunks of 16 bytes."""
    return size * itemsize % 16 != 0 and (itemsize == 2 or size > 8) and cols > _FEW_COLUMNS


def _dense_rate(dtype: np.dtype, arch: Architecture) -> float:
    return _DENSE[dtype.itemsize] * (1 if arch.has_wgmma or dtype.itemsize == 8 else 0.5)


def _whole_or_split(
    time: Callable[[int], float], options: Options, cols: int, room: int, steps: int
) -> Estimate:
    """`time(splits)` is the kernel's. The GPU has `room` for its grid so many times, and a tile `steps`."""
    facts, product = options.facts, options.product
    splits = maximum(minimum(room, steps // _FEWEST_STEPS, _MOST_SPLITS), 1)
    least = (
        3000 + (facts.blocks * facts.size**2 + facts.shape[1] * cols) * product.factors.itemsize / _STREAMED
    )
    summing = _SUMMING + 2 * splits * facts.shape[0] * cols * product.accumulator.itemsize / _SUMS_RATE
    whole, split = maximum(time(1), least), maximum(time(splits), least) + summing
    return Estimate(minimum(whole, split), if_less(split, whole, splits, 1))


def _gathering(options: Options, cols: int, arch: Architecture, sms: int) -> Estimate:
    """Each element of B that comes from the cache meets only one block's rows."""
    facts, dtype = options.facts, options.product.factors
    products = facts.blocks * facts.size**2 * cols
    loading = products * dtype.itemsize * (1 / min(facts.size, 128) + 1 / 128) / _FROM_CACHE
    waves = ceil_div(facts.block_rows * ceil_div(cols, 256 if facts.size < 64 else 64), 4 * sms)
    rows, width = mma_tile(options, cols, arch, sms)
    padded = facts.blocks * facts.size**2 * ceil_div(cols, width) * width
    busy = maximum(loading, 2 * padded / min(_dense_rate(dtype, arch), _MMA_RATE))
    tiles = facts.block_rows * ceil_div(facts.size, rows) * ceil_div(cols, width)
    steps = ceil_div(facts.longest * facts.size * dtype.itemsize, 128)

    def time(splits: int) -> float:
        """A short ring makes each step wait for memory, and an idle multiprocessor helps no other."""
        return 3000 * (waves + 1) + maximum(busy * maximum(sms / (tiles * splits), 1), _STEP * steps / splits)

    return _whole_or_split(time, options, cols, (3 if rows == 128 else 4) * sms // tiles, steps)


def _grouped(options: Options, cols: int, arch: Architecture, sms: int) -> Estimate:
    facts, width = options.facts, config_sm90.tile_width(options.facts, cols, sms)
    groups = ceil_div(facts.shape[0], grouping_of(facts.size).rows)

    def time(splits: int) -> float:
        return config_sm90.grouped_time(facts, cols, width, splits, sms)

    return _whole_or_split(
        time, options, cols, sms // (groups * ceil_div(cols, width)), facts.steps // groups
    )


def _streaming(options: Options, cols: int, arch: Architecture, sms: int) -> Estimate:
    facts, warps = options.facts, config_sm90.STREAM_WARPS[options.facts.size]
    tiles = ceil_div(facts.block_rows, warps) * ceil_div(cols, config_sm90.STREAM_COLS)
    blocks = maximum(
        facts.blocks / facts.block_rows * warps, 4 * facts.longest
    )  # one warp cannot keep the pace
    per_block, per_tile = _STREAMING[facts.size]
    tile = maximum(4.6 * facts.shape[1], 2.1 * facts.shape[1] + per_block * blocks)

    def time(splits: int) -> float:
        return 1000 + ceil_div(tiles * splits, sms) * (tile / splits + per_tile)

    return _whole_or_split(time, options, cols, sms // tiles, facts.shape[1] // config_sm90.STREAM_DEPTH)


def dense_panel(options: Options, cols: int) -> int:
    """The rows that go through the dense product at a time: whole blocks, in equal shares. 0 if none fit."""
    product, facts = options.product, options.facts
    old_bytes = cols * product.result.itemsize if product.beta else 0
    row_bytes = maximum(ceil_div(facts.shape[1] * product.factors.itemsize, 128) * 128, old_bytes)
    most = SCRATCH_BYTES // (row_bytes * facts.size)
    return most and ceil_div(facts.block_rows, ceil_div(facts.block_rows, most)) * facts.size


def _dense(options: Options, cols: int, arch: Architecture) -> float:
    facts, dtype = options.facts, options.product.factors
    elements, panels = math.prod(facts.shape), ceil_div(facts.shape[0], dense_panel(options, cols))
    spreading = (elements + facts.blocks * facts.size**2) * dtype.itemsize / _FROM_MEMORY
    multiplying = maximum(
        2 * elements * cols / _dense_rate(dtype, arch), elements * dtype.itemsize / _FROM_MEMORY
    )
    return spreading + multiplying + 10_000 * panels
