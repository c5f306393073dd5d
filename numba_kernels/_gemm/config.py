"""Which kernel takes a product; and, except for Hopper's, its tile and its split of k."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div, static
from .._runtime import Architecture, Product, as_float, cheapest, if_less, maximum, minimum, square_root
from ..device._tilings import FmaTiling, MmaTiling, Tiling
from ..layout import Padded

BLOCK = 128  # the side of a block that has one scale
SCRATCH_BYTES = 128 << 20  # the most for a copy of A, for one of B, and for the parts of a split k
_WORTH_TRANSPOSING = 1024  # rows and columns of the result, from which a copy costs less than it gains


@dataclass(frozen=True)
class Route:
    """The kernel, and the form in which it needs the factors."""

    kernel: str  # "wgmma", "mma", "fma" or "tiled"
    a_type: np.dtype
    b_type: np.dtype
    k_major: bool = False  # if not, it takes either order


class Layouts(NamedTuple):
    """How the kernel is to find its operands."""

    a_k_major: bool
    b_k_major: bool
    by_elements: bool
    has_blocks: bool


def route_of(
    product: Product, a: np.dtype, b: np.dtype, k_major: bool, shortest: int, arch: Architecture
) -> Route:
    """`k_major` says whether both factors are so already; `shortest` is the lesser of m and n."""
    dtype, tensor_cores = product.factors, "wgmma" if arch.has_wgmma else "mma"
    if (a in _dtypes.FLOAT8 and b in _dtypes.FLOAT8 and arch.number >= 89) or (
        a == b == _dtypes.int8 and arch.number >= 80
    ):
        return Route(tensor_cores, a, b, k_major=True)
    if product.tensor_cores(arch.number) and not product.tf32:
        return Route(tensor_cores, dtype, dtype)
    if product.tensor_cores(arch.number):
        transposes = arch.has_wgmma and (k_major or shortest >= _WORTH_TRANSPOSING)
        return Route("wgmma" if transposes else "mma", dtype, dtype, k_major=transposes)
    if dtype in (_dtypes.float64, _dtypes.complex128) and arch.number in (80, 90, 100):
        return Route("mma", dtype, dtype)
    if dtype.kind in "fc" and dtype.itemsize >= 4 and not product.tf32:
        return Route("fma", dtype, dtype)
    return Route("tiled", a, b)


def splits_of(
    out_shape: tuple[int, ...], k: int, rows: int, cols: int, depth: int, itemsize: int, slots: int
) -> list[int]:
    """The candidates for split-K: 1, and the number that would fill `slots` places for blocks."""
    if out_shape[0] != 1 or k < 8 * depth:
        return [1]
    tiles = math.prod(out_shape[:2]) * ceil_div(out_shape[2], rows) * ceil_div(out_shape[3], cols)
    most = minimum(slots // tiles, k // (4 * depth), SCRATCH_BYTES // (math.prod(out_shape) * itemsize))
    return [1, maximum(most, 1)]


def _candidates(route: Route, arch: Architecture) -> list[tuple[int, ...]]:
    """(rows, cols, depth, warps down, warps across), the large tile first."""
    size = route.a_type.itemsize
    if route.kernel == "fma" and size == 4:
        return [(64, 128, 16, 1, 4), (64, 64, 16, 2, 2), (128, 32, 16, 4, 1), (32, 64, 16, 1, 4)]
    if size == 16:
        return [(64, 64, 8, 2, 2 if route.kernel == "fma" else 4), (64, 32, 8, 2, 2), (32, 32, 8, 2, 2)]
    if size == 8 and route.kernel == "fma":
        return [(128, 64, 8, 2, 2), (64, 64, 8, 2, 2), (64, 32, 8, 2, 2), (32, 32, 8, 2, 2)]
    if size == 8:
        return [(128, 64, 16, 2, 2), (64, 64, 16, 2, 2), (64, 32, 16, 2, 2), (32, 32, 16, 2, 2)]
    # Lines of 128 bytes need the fewest barriers. But on sm_75 the copies need registers too, and on sm_89
    # so do float8 products before they are added.
    is_tight = arch.number < 80 or (arch.number == 89 and route.a_type in _dtypes.FLOAT8)
    wide, depth = (64, 64 // size) if is_tight else (128, 128 // size)
    return [(128, wide, depth, 2, 2), (64, 64, 128 // size, 2, 2), (16, 128, 128 // size, 1, 4)]


class Costs(NamedTuple):
    """Nanoseconds. `python -m tools.fit_costs` fits them to an H100's times."""

    launch: float
    product: float  # one multiply-add, on a multiprocessor that is full
    line: float  # to bring one row or column of a tile for one k
    result: float
    latency: float  # of one step, where nothing hides it
    summing: float
    part: float  # one element of one part of a split k


COSTS = {  # by the kernel and the bytes of a sum
    "fma 4": Costs(5290, 0.00647, 0.0391, 0.406, 318, 1380, 0.000206),
    "fma 8": Costs(4900, 0.0256, 0.00191, 0.863, 316, 441, 0.00178),
    "mma 4": Costs(2810, 0.000246, 0.032, 0.221, 490, 2330, 0.000541),
    "mma 8": Costs(4850, 0.00492, 0.0442, 0.425, 302, 1180, 0.00239),
    "mma 16": Costs(2350, 0.0226, 0.0467, 1.9, 429, 469, 0.0175),
}


def kind_of(tiling: Tiling) -> str:
    size = tiling.sum_type.itemsize
    return f"fma {min(size, 8)}" if isinstance(tiling, FmaTiling) else f"mma {size}"


def nanoseconds(costs: Costs, tiling: Tiling, num_splits: int, sizes: tuple[int, ...], sms: int) -> float:
    """The busiest multiprocessor's work, or if that is more, the time for which its blocks wait."""
    (members, m, n, k), rows, cols = sizes, tiling.rows, tiling.cols
    blocks = ceil_div(members * num_splits * ceil_div(m, rows) * ceil_div(n, cols), sms)
    steps = ceil_div(k, num_splits * tiling.depth)
    step = tiling.depth * (rows * cols * costs.product + (rows + cols) * costs.line)
    work = blocks * (steps * step + rows * cols * costs.result)
    waiting = ceil_div(blocks, blocks_per_sm(tiling)) * (steps + tiling.stages) * costs.latency
    summing = if_less(1, num_splits, costs.summing + members * m * n * num_splits * costs.part, 0)
    return as_float(costs.launch + square_root(work * work + waiting * waiting) + summing)


def blocks_per_sm(tiling: Tiling) -> int:
    """As many as have room for their accumulators and for as many registers again, or 96."""
    registers = tiling.rows * tiling.cols * tiling.sum_type.itemsize // 4 // tiling.threads
    return max(min(2**16 // (tiling.threads * (registers + max(registers, 96))), 4), 1)


def choices_for(
    route: Route,
    like: Layouts,
    out_shape: tuple[int, ...],
    k: int,
    may_split: bool,
    arch: Architecture,
    sms: int,
) -> list[tuple[Tiling, int]]:
    kind = FmaTiling if route.kernel == "fma" else MmaTiling
    stages = 3 if arch.number >= 80 else 2  # copies that block gain nothing from a longer ring
    choices: list[tuple[Tiling, int]] = []
    for rows, cols, depth, down, across in _candidates(route, arch):
        if like.has_blocks and rows * cols > 64 * 64:  # which leaves no room for two sets of accumulators
            continue
        tiling = kind(route.a_type, route.b_type, rows, cols, depth, down, across, stages, *like[:3])
        tiling = tiling if tiling.shared_bytes <= arch.shared_bytes else replace(tiling, stages=2)
        slots = blocks_per_sm(tiling) * sms
        splits = (
            splits_of(out_shape, k, rows, cols, depth, tiling.sum_type.itemsize, slots) if may_split else [1]
        )
        choices += [(tiling, num_splits) for num_splits in splits]
    return choices


def tiling_of(
    route: Route,
    like: Layouts,
    out_shape: tuple[int, ...],
    k: int,
    may_split: bool,
    arch: Architecture,
    sms: int,
) -> tuple[Tiling, int]:
    """The tiling, and the number of parts of k.

    Large tiles read the least from memory. Small ones, or a split k, fill the GPU when the result is small.
    """
    choices = choices_for(route, like, out_shape, k, may_split, arch, sms)
    sizes = math.prod(out_shape[:2]), *out_shape[2:], k
    return choices[cheapest([nanoseconds(COSTS[kind_of(t)], t, splits, sizes, sms) for t, splits in choices])]


@static
@dataclass(frozen=True)
class Grouping:
    along_k: bool
    rows: int  # of a tile
    cluster: int
    widest: int = (
        0  # if the product is formed transposed: the most of a group's rows that are a tile's columns
    )

    @property
    def height(self) -> int:
        """The rows of a group that a cluster takes together."""
        return self.widest or self.rows * self.cluster

    @property
    def band(self) -> int:
        """The rows of tiles that are walked together."""
        return 2048 // self.height


@static
@dataclass(frozen=True)
class SumTiling:
    lanes: int  # that share the parts of one run of results: 1 or 32


@static
@dataclass(frozen=True)
class GeneralTiling:
    """For the kernel that takes anything: 16 x 16 threads with 4 x 4 results each."""

    sum_type: np.dtype
    tf32: bool
    rows: ClassVar[int] = 64
    cols: ClassVar[int] = 64
    depth: ClassVar[int] = 16
    threads: ClassVar[int] = 256

    @property
    def tile(self) -> Padded:
        """For both A and the transpose of B."""
        return Padded(self.rows, self.depth, self.sum_type)

    @property
    def shared_bytes(self) -> int:
        return 2 * self.tile.nbytes
