"""Inputs for the masked product."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import numba_kernels as nk


def _distinct(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys)
    return keys[np.r_[True, keys[1:] != keys[:-1]]]


def lower_triangle(u: np.ndarray, v: np.ndarray, count: int) -> sp.csr_array:
    """The strict lower triangle of the graph with these edges, its vertices sorted by falling degree."""
    keys = _distinct(np.maximum(u, v).astype(np.int64) << 32 | np.minimum(u, v))
    u, v = keys >> 32, keys & 0xFFFFFFFF
    degrees = np.bincount(u, minlength=count) + np.bincount(v[u != v], minlength=count)
    rank = np.argsort(np.argsort(-degrees, kind="stable"))
    u, v = rank[u[u != v]], rank[v[u != v]]
    keys = np.sort(np.maximum(u, v) << 32 | np.minimum(u, v))
    starts = np.searchsorted(keys, np.arange(count + 1) << 32).astype(np.int32)
    return sp.csr_array((np.ones(len(keys), np.float32), keys.astype(np.int32), starts), shape=(count, count))


def rmat(scale: int) -> sp.csr_array:
    """R-MAT (0.57, 0.19, 0.19, 0.05), 16 edges a vertex. Scale 20 keeps 15,703,162 of them."""
    rng, edges = np.random.default_rng(1), 16 << scale
    u, v = np.zeros(edges, np.int32), np.zeros(edges, np.int32)
    for _ in range(scale):
        draw = rng.random(edges, dtype=np.float32)
        u += u + (draw >= 0.76)
        v += v + (((draw >= 0.57) & (draw < 0.76)) | (draw >= 0.95))
    return lower_triangle(u, v, 1 << scale)


def mesh(side: int) -> sp.csr_array:
    """A triangulated square: short rows."""
    grid = np.arange(side * side).reshape(side, side)
    pairs = [(grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]), (grid[1:, 1:], grid[:-1, :-1])]
    u, v = (np.concatenate(ends, axis=None) for ends in zip(*pairs, strict=True))
    return lower_triangle(u, v, side * side)


def _from_file(path: Path) -> sp.csr_array:
    graph = nk.read_graph(path).tocoo()
    return lower_triangle(graph.row, graph.col, graph.shape[0])


def files(data: Path | None) -> Iterator[tuple[str, Callable[[], sp.csr_array]]]:
    for path in sorted((data / "graphs").iterdir()) if data else ():
        yield path.name.partition(".")[0], partial(_from_file, path)
