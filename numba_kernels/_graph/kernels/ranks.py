"""What a step of PageRank does to each vertex, after the product."""

from typing import Any

import numpy as np
from numba import cuda

from numba_kernels.device import struct, warp_sum


@struct
class Ranking:
    """Each array has a float64 for each of `count` vertices."""

    count: Any
    ranks: Any
    out_weights: Any
    shares: Any  # of its rank, that it sends along each unit of weight
    received: Any


@struct
class Mixing:
    """A vertex's rank is `damping` times what it has received, plus `base`."""

    damping: Any
    base: Any


@cuda.jit
def update_ranks(ranking: Ranking, mixing: Mixing, sums: Any) -> None:
    """The new ranks and shares.

    Each warp leaves two sums: of its ranks' changes, and of the ranks of its dangling vertices.
    """
    change = dangling = np.float64(0)
    for i in range(cuda.grid(1), ranking.count, cuda.gridsize(1)):
        rank, weight = mixing.damping * ranking.received[i] + mixing.base, ranking.out_weights[i]
        change += abs(rank - ranking.ranks[i])
        dangling += rank if weight == 0 else 0
        ranking.ranks[i], ranking.shares[i] = rank, 0 if weight == 0 else rank / weight
    change, dangling = warp_sum(change), warp_sum(dangling)
    if cuda.threadIdx.x % 32 == 0:
        sums[cuda.grid(1) // 32 * 2], sums[cuda.grid(1) // 32 * 2 + 1] = change, dangling
