"""An order of the rows that balances rows of uneven fill."""

import numpy as np

_HEAVY = 3  # times the mean


def heavy_first(costs: np.ndarray) -> tuple[np.ndarray, int]:
    """An order of the rows, and how many of them are heavy.

    The others keep their order, since neighbours tend to read the same rows of B.
    """
    is_heavy = costs * len(costs) > _HEAVY * costs.sum()
    heavy = np.flatnonzero(is_heavy)
    return np.r_[heavy[np.argsort(-costs[heavy], kind="stable")], np.flatnonzero(~is_heavy)], len(heavy)
