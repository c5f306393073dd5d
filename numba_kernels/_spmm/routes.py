"""Which kernel takes a product. The estimates are in nanoseconds, for an H100."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div
from .._gemm.config import SCRATCH_BYTES
from .._runtime import Architecture, Tensor, cheapest, if_less, maximum, minimum
from . import config_sm90, costs
from .config import has_mma, mma_tile, reads_in_vectors
from .operands import Options
from .steps import grouping_of

_FEW_COLUMNS = 16
_WORTH_A_COPY = 2**22  # multiply-adds
_FROM_MEMORY = 2200  # bytes
_MMA_RATE = 400e3  # operations, by `mma.sync`
_DENSE = {2: 850e3, 4: 400e3, 8: 52e3}  # operations, by the size of an element


class Estimate(NamedTuple):
    time: float
    splits: int = 1  # the thread blocks that share each tile's steps
    repacks: int = 0  # 1 if B is first copied into whole lines of the cache


def route_of(options: Options, b: Tensor, arch: Architecture, sms: int) -> str:
    """One of "wgmma", "stream", "mma", "spread", "dense", "subwarps" and "general"."""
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
    found = {"mma" if pays else plain: _gathering(options, b, arch, sms)}
    if arch.has_wgmma and narrow and facts.size % 16 == 0 and facts.size > 16:  # or its loads are too small
        found["wgmma"] = _grouped(options, b, arch, sms)
    if arch.has_wgmma and narrow and facts.size in costs.STREAM_WARPS:
        found["stream"] = _streaming(options, b, arch, sms)
    if arch.has_wgmma and narrow and facts.slices:
        found["spread"] = _spreading(options, b, arch, sms)
        return found
    can_spread = not options.transposed and product.result.kind != "c" and dense_panel(options, cols)
    if can_spread and not facts.has_repeats:  # which would be rounded when added up
        found["dense"] = Estimate(_dense(options, cols, arch))
    return found


def _estimate_of(route: str, options: Options, b: Tensor, arch: Architecture, sms: int) -> Estimate:
    estimate = {"mma": _gathering, "wgmma": _grouped, "stream": _streaming, "spread": _spreading}[route]
    return estimate(options, b, arch, sms)


def splits_of(route: str, options: Options, b: Tensor, arch: Architecture, sms: int) -> int:
    return _estimate_of(route, options, b, arch, sms).splits


def repacks(route: str, options: Options, b: Tensor, arch: Architecture, sms: int) -> bool:
    return bool(_estimate_of(route, options, b, arch, sms).repacks)


def gains_from_transposing(size: int, itemsize: int, cols: int) -> bool:
    """Tensor cores take a transposed block where it lies only if its rows are whole chunks of 16 bytes."""
    return size * itemsize % 16 != 0 and (itemsize == 2 or size > 8) and cols > _FEW_COLUMNS


def _dense_rate(dtype: np.dtype, arch: Architecture) -> float:
    return _DENSE[dtype.itemsize] * (1 if arch.has_wgmma or dtype.itemsize == 8 else 0.5)


def _waste_of(b: Tensor) -> float:
    """What more B's lines cost than whole lines of the cache."""
    known, b = costs.COSTS, b.transposed() if b.is_column_major() else b
    return if_less(
        0, b.misalignment(32), known.split_sector, if_less(0, b.misalignment(128), known.split_line, 0)
    )


def _best_way(time: Callable[[int, float], float], b: Tensor, splits: int) -> Estimate:
    """The kernel as it is, with so many `splits`, or on a copy of B. `time(splits, more)` is its time."""
    more, nbytes = _waste_of(b), b.size * b.dtype.itemsize
    copying = if_less(nbytes, 2 * SCRATCH_BYTES, costs.copying(costs.COSTS, nbytes), math.inf)
    whole, split, repacked = time(1, more), time(splits, more), time(1, 0.0) + copying
    repacks, least = if_less(repacked, minimum(whole, split), 1, 0), minimum(whole, split, repacked)
    return Estimate(least, if_less(least, split, 1, splits), repacks)


def _gathering(options: Options, b: Tensor, arch: Architecture, sms: int) -> Estimate:
    facts, dtype, cols = options.facts, options.product.factors, b.shape[1]
    rows, width = mma_tile(options, cols, arch, sms)
    tile, slowness = (rows, width, dtype.itemsize), max(_MMA_RATE / _dense_rate(dtype, arch), 1)
    tiles = facts.block_rows * ceil_div(facts.size, rows) * ceil_div(cols, width)
    steps = ceil_div(facts.longest * facts.size * dtype.itemsize, 128)
    time = partial(costs.gathering, costs.COSTS, facts, cols, sms=sms, tile=tile, slowness=slowness)
    return _best_way(time, b, costs.most_splits((3 if rows == 128 else 4) * sms // tiles, steps))


def _grouped(options: Options, b: Tensor, arch: Architecture, sms: int) -> Estimate:
    facts, cols = options.facts, b.shape[1]
    width, groups = (
        config_sm90.tile_width(facts, cols, sms),
        ceil_div(facts.shape[0], grouping_of(facts.size).rows),
    )
    time = partial(costs.grouped, costs.COSTS, facts, cols, sms=sms, width=width)
    return _best_way(
        time, b, costs.most_splits(sms // (groups * ceil_div(cols, width)), facts.steps // groups)
    )


def _streaming(options: Options, b: Tensor, arch: Architecture, sms: int) -> Estimate:
    facts, cols = options.facts, b.shape[1]
    tiles = ceil_div(facts.block_rows, costs.STREAM_WARPS[facts.size]) * ceil_div(cols, costs.STREAM_COLS)
    time = partial(costs.streaming, costs.COSTS, facts, cols, sms=sms)
    return _best_way(time, b, costs.most_splits(sms // tiles, facts.shape[1] // costs.STREAM_DEPTH))


def _spreading(options: Options, b: Tensor, arch: Architecture, sms: int) -> Estimate:
    facts, cols = options.facts, b.shape[1]
    width = config_sm90.spread_width(facts, cols, sms)
    time = partial(costs.spreading, costs.COSTS, facts, cols, sms=sms, width=width)
    return _best_way(time, b, costs.spread_splits(facts, cols, sms, width))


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
