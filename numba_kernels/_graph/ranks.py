"""PageRank by power iteration: a product with the transposed graph, and an update of each vertex."""

import numpy as np

from .._compiler import ceil_div
from .._csrmm import multiply
from .._dtypes import float64
from .._runtime import Call, Tensor, prepared, progress
from ..device._csr import CsrMatrix
from .kernels.ranks import Mixing, Ranking, update_ranks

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
    blocks = min(ceil_div(count, 128), _MOST_BLOCKS)
    sums, base = call.empty((4 * blocks, 2), float64), 1 / count
    with progress("ranking", steps, "steps") as report:
        for step in range(steps + 1):  # the first gives every vertex the same rank
            mixing = Mixing(np.float64(damping if step else 0), np.float64(base))
            _step(call, turned if step else None, ranking, mixing, sums)
            change, dangling = (column.sum() for column in call.to_host(sums).T)
            if step and change < count * tol:
                return ranking.ranks
            base = (1 - damping + damping * dangling) / count
            report(min(step, 1))
    found = f"after max_iter={steps} steps the ranks still change by {change / count:.3g} on average"
    raise ConvergenceError(f"{found}; expected less than tol={tol}")


@prepared
def _step(call: Call, turned: CsrMatrix | None, ranking: Ranking, mixing: Mixing, sums: Tensor) -> None:
    """The columns of `sums` add up to the ranks' change, and to the dangling vertices' ranks."""
    if turned:
        multiply(call, "plus_times", turned, ranking.shares, ranking.received)
    if call.backend != "cpu":
        call.launch(update_ranks, (ranking, mixing, sums), sums.shape[0] // 4, 128)
        return
    ranks, weights, shares = (each.numpy() for each in (ranking.ranks, ranking.out_weights, ranking.shares))
    new = mixing.damping * ranking.received.numpy() + mixing.base
    call.clear(sums).numpy()[0] = abs(new - ranks).sum(), new[weights == 0].sum()
    ranks[...] = new
    np.divide(new, weights, shares, where=weights != 0)
