"""Tiles and subwarps, from the pattern's facts, the shape and the architecture."""

import math
from dataclasses import dataclass

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div, static
from .._runtime import Architecture, Tensor, cheapest, if_less, maximum, minimum
from ..device._tilings import FmaTiling, MmaTiling
from ..layout import Padded
from . import costs
from .operands import Options

SUBWARP_BLOCK = 256  # threads
_MOST_COLUMNS = 1024  # of a block row, that `spmm_mma` keeps in shared memory


def _power_of_two_above(count: int, least: int, most: int) -> int:
    return int(1 << (minimum(maximum(count, least), most) - 1).bit_length())


def has_mma(dtype: np.dtype, tf32: bool, arch: Architecture) -> bool:
    """Whether `mma.sync` gains anything, and can take both factors in either order."""
    if dtype == _dtypes.float64:
        return arch.number in (80, 90, 100)
    return dtype == _dtypes.float16 or (arch.number >= 80 and (tf32 or dtype == _dtypes.bfloat16))


def _tile_rows(size: int, most: int) -> int:
    """The least that is loaded and multiplied, rows past the block's end included."""
    return min(
        (rows for rows in (16, 32, 64, 128) if rows <= most),
        key=lambda rows: ceil_div(size, rows) * (rows + 64),
    )


def narrow_tiles(size: int) -> list[tuple[int, int]]:
    """The candidates for 16-bit types. With few columns, flatter tiles put more loads in flight."""
    rows = _tile_rows(size, 128)
    widths = {128: (64, 128), 64: (32, 64, 128)}.get(rows, (32, 64, 128, 256))
    return [(rows, n) for n in widths] + [(flat, n) for flat in (32, 64) for n in (32, 64) if flat < rows]


def mma_tile(options: Options, cols: int, arch: Architecture, sms: int) -> tuple[int, int]:
    """As wide as fills the GPU, since each tile reads its blocks of A anew."""
    dtype, facts = options.product.factors, options.facts
    rows, width = _tile_rows(facts.size, 64 if dtype.itemsize == 8 or arch.number < 80 else 128), 64
    if dtype.itemsize == 2 and arch.number >= 80:
        tiles = narrow_tiles(facts.size)
        return tiles[
            cheapest([costs.gathering(costs.COSTS, facts, cols, 1, 0.0, sms, (*tile, 2)) for tile in tiles])
        ]
    widest = (128 if rows >= 64 else 256) // (2 if dtype.itemsize == 8 else 1)
    for wider in (n for n in (128, 256) if n <= widest):
        count = facts.block_rows * ceil_div(facts.size, rows) * ceil_div(cols, wider)
        width = if_less(wider // 2, cols, if_less(count, sms, width, wider), width)
    return rows, width


def mma_tiling(
    options: Options, cols: int, splits: int, b_k_major: bool, arch: Architecture, sms: int
) -> MmaTiling:
    dtype, facts = options.product.factors, options.facts
    rows, width = map(int, mma_tile(options, cols, arch, sms))
    line_bytes = 128 if dtype.itemsize == 8 or (arch.shared_bytes > 128 * 1024 and width <= 128) else 64
    # Flat tiles gain more from further blocks beside them than from a longer ring.
    is_crowded = rows == 16 and facts.block_rows * ceil_div(cols, width) >= 8 * sms
    stages, depth = 3 if arch.number >= 80 and not is_crowded else 2, line_bytes // dtype.itemsize
    if dtype.itemsize == 2 and arch.number >= 80:
        deep = costs.deep_stages(facts, cols, splits, sms, (rows, width, 2), arch.shared_bytes)
        stages = int(maximum(stages, deep))
    warps = (2, 2) if rows == 128 else (1, 4) if width > 32 else (min(rows // 16, 2), 2)
    orders = not options.transposed, b_k_major
    lags = dtype.itemsize == 2 and stages >= 3 and rows * width < 128 * 128  # lagging takes registers
    return MmaTiling(dtype, dtype, rows, width, depth, *warps, stages, *orders, lags=lags)


def sddmm_tiling(
    dtype: np.dtype, tf32: bool, size: int, x_k_major: bool, y_k_major: bool, arch: Architecture
) -> MmaTiling | FmaTiling:
    stages, orders = 3 if arch.number >= 80 else 2, (x_k_major, y_k_major)
    if not has_mma(dtype, tf32, arch):
        rows, depth = (32, 16) if dtype.itemsize == 4 else (16, 8)
        return FmaTiling(dtype, dtype, rows, 64, depth, 1, 4, stages, *orders)
    wide = dtype.itemsize == 2 and arch.number >= 80
    rows = _tile_rows(size, 128 if wide else 64)
    warp_rows = 2 if rows == 128 else 1
    return MmaTiling(
        dtype,
        dtype,
        rows,
        128 if wide else 64,
        32 if dtype.itemsize == 2 else 16,
        warp_rows,
        4 // warp_rows,
        stages,
        *orders,
    )


@static
@dataclass(frozen=True)
class Stores:
    """A tile of sums waits in shared memory, and a thread stores `vector` neighbours of it at once."""

    layout: Padded
    vector: int


def sddmm_stores(tiling: MmaTiling | FmaTiling, size: int, result: np.dtype) -> Stores:
    dtype = result if result.itemsize == 2 and tiling.sum_type == _dtypes.float32 else tiling.sum_type
    padding = 16 // dtype.itemsize * (1 if dtype.itemsize == 2 else 2)  # so that pairs meet no bank twice
    vector = math.gcd(size, 16 // max(dtype.itemsize, result.itemsize))
    return Stores(Padded(tiling.rows, tiling.cols, dtype, padding), vector)


@static
@dataclass(frozen=True)
class GeneralConfig:
    """For the general kernel: a block of `rows` x `cols` threads."""

    dtype: np.dtype
    conj_a: bool
    conj_b: bool
    tf32: bool
    rows: int
    cols: int
    down_first: bool  # neighbouring threads take neighbouring rows, as suits a column-major result


def _arithmetic(options: Options) -> tuple[np.dtype, bool, bool, bool]:
    return options.product.accumulator, options.conj_a, options.conj_b, options.product.tf32


def general(options: Options, cols: int, down_first: bool) -> GeneralConfig:
    size = options.facts.size
    rows = 4 if size <= 4 else 8 if size <= 8 or (cols > 1 and not down_first) else 32
    return GeneralConfig(*_arithmetic(options), rows, 1 if cols == 1 else 256 // max(rows, 8), down_first)


@static
@dataclass(frozen=True)
class SubwarpConfig:
    """For `spmm_subwarps`, whose docstring has the terms."""

    dtype: np.dtype
    conj_a: bool
    conj_b: bool
    tf32: bool
    transposed: bool
    ragged: bool
    size: int
    rows: int
    cols: int
    run: int
    a_vector: int  # elements of A in one load
    across: int
    along: int

    @property
    def threads(self) -> int:
        return self.across * self.along

    @property
    def parts(self) -> int:
        """Subwarps to a block row."""
        return ceil_div(self.size, self.rows)

    @property
    def shuffles(self) -> int:
        return min(self.along, 32 // self.across).bit_length() - 1

    @property
    def shared_bytes(self) -> int:
        return (
            SUBWARP_BLOCK
            // 32
            * self.across
            * self.rows
            * self.cols
            * self.dtype.itemsize
            * (self.threads > 32)
        )


def vector_of(b: Tensor) -> int:
    """The columns of B that a thread reads at once."""
    itemsize = b.dtype.itemsize
    count = _power_of_two_above(b.shape[1], 1, min(16 // itemsize, 8))
    return count if count * itemsize >= 4 else 1


def reads_in_vectors(b: Tensor) -> bool:
    count = vector_of(b)
    return b.shape[1] == 1 or (b.shape[1] % count == 0 and b.has_aligned_rows(count * b.dtype.itemsize))


def subwarps(
    options: Options, values: Tensor, b: Tensor, block_rows: int, blocks: float, longest: float, sms: int
) -> SubwarpConfig:
    """For so many block rows, of about so many `blocks` each and at most `longest`."""
    size, dtype, cols = options.facts.size, options.product.accumulator, vector_of(b)
    across = _power_of_two_above(ceil_div(b.shape[1], cols), 1, 32)
    most = max(min(128 // (cols * dtype.itemsize), 8 if size <= 8 or across > 4 else 4), 1)
    rows = ceil_div(size, ceil_div(size, most))
    itemsize = values.dtype.itemsize
    run = max(n for n in range(1, 9) if size % n == 0 and (n == 1 or rows * n * itemsize <= 128))
    line = rows if options.transposed else run  # a thread's neighbours in `values`
    widths = [n // itemsize for n in (16, 8, 4) if line * itemsize % n == 0 and values.has_aligned_rows(n)]
    a_vector = 1 if options.transposed and size % rows else max([1, *widths])
    # Along the row: a warp's other lanes if there is work for them, and more warps until the GPU is full.
    # While it is far from full, the longest row alone sets the time.
    subwarp_count = block_rows * ceil_div(size, rows) * ceil_div(b.shape[1], cols * across)
    resident = sms * (512 if rows * cols * dtype.itemsize > 64 and across < 32 else 1536)  # threads
    along = 1
    while (
        across * along < SUBWARP_BLOCK
        and if_less(resident, 4 * subwarp_count * across * along, blocks, longest) * size >= 3 * along * run
        and (across * along < 8 or 2 * subwarp_count * across * along <= resident)
    ):
        along *= 2
    layout = size, rows, cols, run, a_vector, across, along
    return SubwarpConfig(*_arithmetic(options), options.transposed, options.facts.is_ragged, *layout)


@static
@dataclass(frozen=True)
class Placing:
    """Where a block goes in its row: to its "column" in a dense matrix, its own "slot", or the "next" one."""

    to: str
    arithmetic: np.dtype


@static
@dataclass(frozen=True)
class Gathering:
    """How `Gathered` copies. The blocks' `size` is known at compile time, since every copy divides by it."""

    size: int
    in_chunks: bool = False  # the matrix's rows end where a chunk does, so a copy takes all or nothing
    through_l1: bool = False


@static
@dataclass(frozen=True)
class MmaConfig:
    tiling: MmaTiling
    gathering: Gathering
    stores: Stores  # with a `vector` of 1, the results leave straight from the registers
    stages_columns: bool  # whether a block row's columns fit into shared memory, after the stages


def _gathering(size: int, tiling: MmaTiling, b: Tensor, arch: Architecture) -> Gathering:
    """Flat tiles wait for L2, which sends a sector twice if two copies share it and pass L1 by."""
    if tiling.b_k_major or tiling.b_type.itemsize != 2 or arch.number < 80:
        return Gathering(size)
    through_l1 = tiling.rows <= costs.FLAT_ROWS and b.misalignment(32) > 0
    return Gathering(size, bool(b.shape[1] % 8 == 0), bool(through_l1))


def mma_config(
    options: Options, tiling: MmaTiling, b: Tensor, out: Tensor, arch: Architecture
) -> tuple[MmaConfig, int]:
    """The config of `spmm_mma`, and its bytes of shared memory."""
    facts, arithmetic = options.facts, options.product.alpha.dtype
    is_narrow = out.dtype in _dtypes.HALVES and arithmetic == tiling.sum_type == _dtypes.float32
    in_lines = is_narrow and out.shape[-1] % 8 == 0 and out.has_aligned_rows(16)
    stores = Stores(Padded(tiling.rows, tiling.cols, out.dtype, 8), 8 if in_lines else 1)
    # The stages of wider types leave no room for the columns, short of one block fewer on a multiprocessor.
    fits = arch.number >= 80 and tiling.a_type.itemsize == 2 and bool(facts.longest <= _MOST_COLUMNS)
    room = 4 * _power_of_two_above(facts.longest, 128, _MOST_COLUMNS) if fits else 0
    return MmaConfig(
        tiling, _gathering(facts.size, tiling, b, arch), stores, fits
    ), tiling.shared_bytes + room
