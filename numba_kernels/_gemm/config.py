"""Which kernel takes a product; and, except for Hopper's, its tile and its split of k."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from .. import _dtypes
from .._compiler import ceil_div, static
from .._runtime import Architecture, Product, as_float, cheapest, if_less, maximum, minimum
from ..device._tilings import FmaTiling, MmaTiling
from ..layout import Padded

SCRATCH_BYTES = 128 << 20  # the most for a copy of A, for one of B, and for the parts of a split k
_WORTH_TRANSPOSING = 1024  # rows and columns of the result, from which a copy costs less than it gains


@dataclass(frozen=True)
class Route:
    """The kernel, and the form in which it needs the factors."""

    kernel: str  # "wgmma", "mma", "fma" or "tiled"
    a_type: np.dtype
    b_type: np.dtype
    k_major: bool = False  # if not, it takes either order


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
    tiles = math.prod(out_shape[:2]) * ceil_div(out_shape[2], rows) * ceil_div(out_shape[3], cols)
    most = minimum(slots // tiles, k // (4 * depth), SCRATCH_BYTES // (math.prod(out_shape) * itemsize))
    return [1, maximum(most, 1)] if out_shape[0] == 1 else [1]


def _candidates(route: Route, arch: Architecture) -> list[tuple[int, ...]]:
    """(rows, cols, depth, warps down, warps across), the large tile first."""
    size = route.a_type.itemsize
    if route.kernel == "fma" and size == 4:
        return [(64, 128, 16, 1, 4), (32, 64, 16, 1, 4)]
    if size == 16:
        return [(64, 64, 8, 2, 2 if route.kernel == "fma" else 4), (32, 32, 8, 2, 2)]
    if size == 8:
        depth = 8 if route.kernel == "fma" else 16
        return [(128, 64, depth, 2, 2), (64, 32, depth, 2, 2)]
    # Lines of 128 bytes need the fewest barriers, if two blocks still fit on a multiprocessor.
    depth = (128 if arch.shared_bytes > 192 * 1024 else 64) // size
    # On sm_75 the copies need registers too, and on sm_89 so do float8 products before they are added.
    wide = 64 if arch.number < 80 or (arch.number == 89 and route.a_type in _dtypes.FLOAT8) else 128
    return [(128, wide, depth, 2, 2), (64, 64, 128 // size, 2, 2), (16, 128, 128 // size, 1, 4)]


def tiling_of(
    route: Route,
    out_shape: tuple[int, ...],
    k: int,
    a_k_major: bool,
    b_k_major: bool,
    arch: Architecture,
    sms: int,
) -> tuple[Any, int]:
    """The tiling, and the number of parts of k.

    Large tiles read the least from memory. Small ones, or a split k, fill the GPU when the result is small.
    """
    members, (m, n) = math.prod(out_shape[:2]), out_shape[2:]

    def cost(choice: tuple[Any, int]) -> float:
        tiling, num_splits = choice
        waves = ceil_div(members * num_splits * ceil_div(m, tiling.rows) * ceil_div(n, tiling.cols), sms)
        per_k = tiling.rows * tiling.cols + 32 * (tiling.rows + tiling.cols)  # products, and loads
        return as_float(waves * per_k * (k / num_splits + 4 * tiling.depth) + if_less(1, num_splits, 2e6, 0))

    kind = FmaTiling if route.kernel == "fma" else MmaTiling
    stages = 3 if arch.number >= 80 else 2  # copies that block gain nothing from a longer ring
    choices = []
    for rows, cols, depth, down, across in _candidates(route, arch):
        tiling = kind(
            route.a_type, route.b_type, rows, cols, depth, down, across, stages, a_k_major, b_k_major
        )
        tiling = tiling if tiling.shared_bytes <= arch.shared_bytes else replace(tiling, stages=2)
        choices += [
            (tiling, s) for s in splits_of(out_shape, k, rows, cols, depth, tiling.sum_type.itemsize, 2 * sms)
        ]
    return choices[cheapest(list(map(cost, choices)))]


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
