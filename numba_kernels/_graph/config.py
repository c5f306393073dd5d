"""What is compiled into the graph kernels."""

from dataclasses import dataclass

import numpy as np

from .._compiler import static
from .._dtypes import float64, int32


@static
@dataclass(frozen=True)
class SearchConfig:
    counts_hops: bool  # every entry has length 1, whatever its value
    has_negatives: bool = False

    @property
    def dtype(self) -> np.dtype:
        return int32 if self.counts_hops else float64

    @property
    def unreached(self) -> float:
        return 2**31 - 1 if self.counts_hops else np.inf


@static
@dataclass(frozen=True)
class HubConfig:
    """A bit matrix with columns for the first `hubs` vertices, and rows for the first `rows`."""

    hubs: int
    rows: int

    @property
    def parts(self) -> int:
        """The cache lines in a row."""
        return (self.hubs + 1023) // 1024

    @property
    def words(self) -> int:
        return 32 * self.parts


HUBS = HubConfig(2048, 2**17)  # 32 MiB, most of which stays in the L2 cache
SMALL = 2**20  # entries and vertices, up to which a count costs mostly its launches
