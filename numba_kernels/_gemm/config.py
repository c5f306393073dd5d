"""Which kernel takes a product, and the constants of the kernels that have no tiles to choose from."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from .. import _dtypes
from .._compiler import static
from .._runtime import Architecture, Product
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
