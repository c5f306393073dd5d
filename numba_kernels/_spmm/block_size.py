"""The block size behind `block_size="auto"`."""

import numpy as np
import scipy.sparse

from .._compiler import ceil_div

_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 16, 24, 32, 48, 64, 128)
_SAMPLE = 2**16  # entries, about, from which a size's fill is judged
_TIE = 1.03  # between costs so near, the smaller block wins: it pads less, and gives more warps
_FEWEST_ROWS = 8  # block rows in a sample


def fastest(matrix: scipy.sparse.csr_array) -> int:
    """A block of size s costs its s * s products, and s rows each of B and of sums: about (s + 1) ** 2."""
    if not matrix.nnz:
        return 1
    costs = {size: _blocks_per_entry(matrix, size) * (size + 1) ** 2 for size in _SIZES}
    return min(size for size, cost in costs.items() if cost <= _TIE * min(costs.values()))


def _blocks_per_entry(matrix: scipy.sparse.csr_array, size: int) -> float:
    """In a large matrix, from the block rows of entries that are evenly spaced."""
    rows = matrix.shape[0]
    starts = matrix.indptr[np.r_[0:rows:size, rows]].astype(np.int64)
    count = max(ceil_div(_SAMPLE * int(np.count_nonzero(np.diff(starts))), matrix.nnz), _FEWEST_ROWS)
    picked = (np.arange(count) + 0.5) * (matrix.nnz / count)
    block_rows, shares = np.unique(np.searchsorted(starts, picked, "right") - 1, return_counts=True)
    lengths = starts[block_rows + 1] - starts[block_rows]
    owner = np.repeat(np.arange(len(lengths)), lengths)
    entry = np.arange(len(owner)) + (starts[block_rows] - (np.cumsum(lengths) - lengths))[owner]
    keys = np.sort(owner << 32 | matrix.indices[entry] // size)
    blocks = np.bincount(keys[np.diff(keys, prepend=-1) != 0] >> 32)
    return float(np.average(blocks / lengths, weights=shares))
