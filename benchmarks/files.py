"""`nk.read_graph` on edge lists, from the file to the symmetric matrix. It needs no GPU."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import numba_kernels as nk

from .timing import Case, Suite, require

_LINES, _VERTICES = 3_000_000, 200_000


def _case(highest: int, line: str, last: str = "") -> Case:
    rng = np.random.default_rng(0)
    ends = rng.integers(_VERTICES, size=(_LINES, 2))
    text = line * _LINES % tuple(rng.choice(highest, _VERTICES, replace=False)[ends].ravel().tolist())
    text = text[:-1] + last + "\n"
    keys = np.sort(np.r_[ends @ [_VERTICES, 1], ends @ [1, _VERTICES]])
    entries = np.count_nonzero(np.diff(keys)) + 1

    def read() -> tuple[Any, float]:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "edges.txt")).write_text(text)
            nk.read_graph(path)  # so that the file is in the system's cache
            start = time.perf_counter()
            return nk.read_graph(path), time.perf_counter() - start

    return Case(read, {}, lambda graph: require(graph.nnz == entries), _LINES, "M lines/s", own_rounds=1)


def files(data: Path | None) -> Suite:
    yield "ids with gaps, tabs", partial(_case, 2 * _VERTICES, "%d\t%d\n")
    yield "ids of 12 digits, commas, a third column", partial(_case, 10**12, "%d,%d,0.5\n")
    yield "ids, the last written as a float", partial(_case, 2 * _VERTICES, "%d %d\n", ".0")
    yield "names, commas", partial(_case, 10**7, "user%d,user%d\n")
