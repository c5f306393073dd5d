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
