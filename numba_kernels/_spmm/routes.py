"""Which kernel takes a product. The estimates are in nanoseconds, with rates measured on an H100."""

import math

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div
from .._gemm.config import SCRATCH_BYTES
from .._runtime import Architecture, Tensor, cheapest, maximum
from . import config_sm90
from .config import has_mma, reads_in_vectors
from .operands import Options
from .pattern import Facts
from .steps import grouping_of

_FEW_COLUMNS = 16
_WORTH_A_COPY = 2**22  # multiply-adds
_FROM_CACHE = 8000  # bytes from L2
_FROM_MEMORY = 2200
_DENSE = {2: 850e3, 4: 400e3, 8: 52e3}  # operations, by the size of an element


def route_of(options: Options, b: Tensor, arch: Architecture, sms: int) -> str:
    """One of "wgmma", "stream", "mma", "dense", "subwarps" and "general"."""
    product, facts, cols = options.product, options.facts, b.shape[1]
    if not facts.blocks or (options.transposed and facts.size * product.factors.itemsize % 16):
        return "subwarps"
    is_small = facts.blocks * facts.size**2 * cols < _WORTH_A_COPY
    plain = "general" if is_small and not options.transposed and not reads_in_vectors(b) else "subwarps"
    narrow = product.factors in _dtypes.HALVES
    if not has_mma(product.factors, product.tf32, arch):
        return plain
    if cols <= _FEW_COLUMNS:
        return "mma" if narrow and cols % 8 == 0 and facts.size % 64 == 0 else plain
    # The smallest blocks fill little of an `mma`, and their rows must be long to pay for a pipeline.
    pays = facts.size > (4 if narrow else 8) or (
        narrow and facts.blocks * facts.size >= 256 * facts.block_rows
    )
    times = {"mma" if pays else plain: _gathering(facts, cols, product.factors, arch, sms)}
    if arch.has_wgmma and narrow and facts.size % 16 == 0:
        times["wgmma"] = _grouped(facts, cols, sms)
    if arch.has_wgmma and narrow and facts.size == 8:
        times["stream"] = _streaming(facts, cols, sms)
    can_spread = not options.transposed and product.result.kind != "c" and dense_panel(options, cols)
    if can_spread and not facts.has_repeats:
        times["dense"] = _dense(options, cols, arch)  # where repeats would be rounded when added up
    return list(times)[cheapest(list(times.values()))]


def gains_from_transposing(size: int, itemsize: int, cols: int) -> bool:
    """Tensor cores take a transposed block where it lies only if its rows are whole chunks of 16 bytes."""
    return size * itemsize % 16 != 0 and (itemsize == 2 or size > 8) and cols > _FEW_COLUMNS


def _dense_rate(dtype: np.dtype, arch: Architecture) -> float:
    return _DENSE[dtype.itemsize] * (1 if arch.has_wgmma or dtype.itemsize == 8 else 0.5)


def _gathering(facts: Facts, cols: int, dtype: np.dtype, arch: Architecture, sms: int) -> float:
    """Each element of B that comes from the cache meets only one block's rows."""
    products = facts.blocks * facts.size**2 * cols
    loading = products * dtype.itemsize * (1 / min(facts.size, 128) + 1 / 128) / _FROM_CACHE
    waves = ceil_div(facts.block_rows * ceil_div(cols, 256 if facts.size < 64 else 64), 4 * sms)
    return 3000 * (waves + 1) + maximum(loading, 2 * products / _dense_rate(dtype, arch))


def _grouped(facts: Facts, cols: int, sms: int) -> float:
    grouping = grouping_of(facts.size)
    groups = ceil_div(facts.shape[0], grouping.rows)
    width = config_sm90.tile_width(groups, cols, sms)
    piece = grouping.height * grouping.depth
    pieces = facts.blocks * facts.size**2 / piece / facts.steps  # in a step
    loading = 2 * (grouping.depth * width + pieces * piece) / 72
    multiplying = 2 * pieces * piece * width / (5500 * grouping.height / (grouping.height + 16))
    tile = facts.steps / groups * maximum(250 + 30 * pieces, loading, multiplying) + 2500
    return 1000 + ceil_div(groups * ceil_div(cols, width), sms) * tile


def _streaming(facts: Facts, cols: int, sms: int) -> float:
    warps = config_sm90.STREAM_WARPS
    tiles = ceil_div(facts.block_rows, warps) * ceil_div(cols, config_sm90.STREAM_COLS)
    blocks = maximum(
        facts.blocks / facts.block_rows * warps, 4 * facts.longest
    )  # one warp cannot keep the pace
    return 1000 + ceil_div(tiles, sms) * maximum(4.6 * facts.shape[1], 2.1 * facts.shape[1] + 11.8 * blocks)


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
