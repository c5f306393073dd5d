"""The graphs of the suite `csr`, on the host: symmetric, with float32 values of 1 to 3."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import numba_kernels as nk

Inputs = Iterator[tuple[str, Callable[[], sp.csr_array]]]


def _weighted(pattern: sp.csr_array) -> sp.csr_array:
    pattern = sp.csr_array(pattern).sorted_indices()
    values = np.random.default_rng(0).integers(1, 4, pattern.nnz).astype(np.float32)
    return sp.csr_array(
        (values, pattern.indices.astype(np.int32), pattern.indptr.astype(np.int32)), pattern.shape
    )


@cache
def grid(side: int, axes: int, diagonals: bool = False) -> sp.csr_array:
    """Each point with itself and its neighbours along the axes or, with `diagonals`, all round."""
    whole = line = sp.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    for _ in range(axes - 1):
        whole = sp.kron(whole, line, format="csr") if diagonals else sp.kronsum(whole, line, format="csr")
    return _weighted(whole)


@cache
def _read(path: Path) -> sp.csr_array:
    return _weighted(nk.read_graph(path))


def files(data: Path | None) -> Inputs:
    for path in sorted((data / "graphs").iterdir()) if data else ():
        yield path.name.partition(".")[0], partial(_read, path)


def mesh_and_files(side: int, data: Path | None) -> Inputs:
    yield f"mesh {side}^3", partial(grid, side, 3)
    yield from files(data)


def whole_numbers(*shape: int) -> np.ndarray:
    """So that every sum is exact in any order."""
    return np.random.default_rng(shape).integers(-2, 3, shape, np.int8).astype(np.float32)
