"""PageRank by power iteration: a product with the transposed graph, and an update of each vertex."""

import numpy as np

from .._compiler import ceil_div
from .._csrmm import multiply
from .._dtypes import float64
from .._runtime import Call, Tensor, progress
from ..device._csr import CsrMatrix
from .kernels.ranks import Ranking, update_ranks

_MOST_BLOCKS = 512


class ConvergenceError(RuntimeError):
    """An iteration has not settled within its limit."""


def ranks_of(
    call: Call, graph: CsrMatrix, turned: CsrMatrix, damping: float, tol: float, steps: int
) -> Tensor:
    """`turned` is the graph's transpose. A dangling vertex, with no weight going out, feeds all alike."""
    count = int(graph.count)
    ranking = Ranking(np.int32(count), *(call.zeros(count, float64) for _ in range(4)))
    if not count:
        return ranking.ranks
    multiply(
        call, "plus_times", graph, call.input(Tensor.of(np.broadcast_to(1.0, count))), ranking.out_weights
    )
    change, dangling = _update(call, ranking, 0, 1 / count)
    with progress("ranking", steps, "steps") as report:
        for _ in range(steps):
            with call.scope():
                multiply(call, "plus_times", turned, ranking.shares, ranking.received)
                change, dangling = _update(call, ranking, damping, (1 - damping + damping * dangling) / count)
            if change < count * tol:
                return ranking.ranks
            report(1)
    found = f"after max_iter={steps} steps the ranks still change by {change / count:.3g} on average"
    raise ConvergenceError(f"{found}; expected less than tol={tol}")


def _update(call: Call, ranking: Ranking, damping: float, base: float) -> tuple[float, float]:
    """The sum of the ranks' changes, and that of the dangling vertices' ranks."""
    if call.backend == "cpu":
        ranks, weights, shares = (
            each.numpy() for each in (ranking.ranks, ranking.out_weights, ranking.shares)
        )
        new = damping * ranking.received.numpy() + base
        change, ranks[...] = abs(new - ranks).sum(), new
        np.divide(new, weights, shares, where=weights != 0)
        return change, new[weights == 0].sum()
    blocks = min(ceil_div(int(ranking.count), 128), _MOST_BLOCKS)
    sums = call.empty((4 * blocks, 2), float64)
    call.launch(update_ranks, (ranking, np.float64(damping), np.float64(base), sums), blocks, 128)
    change, dangling = call.to_host(sums).sum(0)
    return change, dangling
