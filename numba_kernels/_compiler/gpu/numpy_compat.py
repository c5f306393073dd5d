"""numba-cuda 0.30 reads `np.row_stack` when it first compiles anything; NumPy 2.5 removed that name."""

from typing import Any

import numpy as np


def _row_stack(arrays: Any) -> np.ndarray:
    return np.vstack(arrays)


if not hasattr(np, "row_stack"):
    vars(np)["row_stack"] = _row_stack
