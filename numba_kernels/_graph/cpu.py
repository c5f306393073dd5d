"""The graph steps that the CPU backend does its own way."""

from typing import Any

import numpy as np
import scipy.sparse

from .._compiler import native
from .._runtime import Call, Tensor, progress
from .._sparse.canonical import Entries
from .._sparse.rows import Rows, rows_of_scipy, tensors_of

_PEELED_AT_ONCE = 2**14  # edges, between two chances to interrupt


def orient(entries: Entries, count: int) -> tuple[Rows, Tensor]:
    major, minor = entries.major.numpy(), entries.minor.numpy()
    lengths = np.diff(major) if entries.layout.compressed else np.bincount(major, minlength=count)
    labels = np.argsort(-(lengths + np.bincount(minor, minlength=count)), kind="stable").astype(np.int32)
    ranks = np.empty(count, np.int32)
    ranks[labels] = np.arange(count)
    u, v = np.repeat(ranks, lengths) if entries.layout.compressed else ranks[major], ranks[minor]
    keys = np.maximum(u, v).astype(np.int64) << 32 | np.minimum(u, v)
    keys[u == v] = 0
    keys.sort()
    keys = keys[np.diff(keys, prepend=0) != 0]
    starts = np.searchsorted(keys, np.arange(count + 1) << 32).astype(np.int32)
    columns = Tensor.of(keys.astype(np.int32))
    return Rows(np.int32(count), Tensor.of(starts), columns, columns), Tensor.of(labels)


def ends_of(lower: Rows, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(labels[: int(lower.count)], np.diff(lower.starts.numpy())), labels[lower.columns.numpy()]


def symmetric(lower: Rows, labels: np.ndarray, dtype: np.dtype) -> Rows:
    (u, v), values = ends_of(lower, labels), lower.values.numpy().astype(dtype)
    entries = np.r_[values, values], (np.r_[u, v], np.r_[v, u])
    return rows_of_scipy(scipy.sparse.csr_array(entries, shape=(int(lower.count),) * 2))


def _peel_loop() -> Any:
    def loop(
        first: int, last: int, least: int, rows: Any, cols: Any, supports: Any,
        starts: Any, columns: Any, numbers: Any, is_gone: Any, queue: Any, tail: Any,
    ) -> None:  # fmt: skip
        for place in range(first, last):
            edge = queue[place]
            is_gone[edge] = True
            u, v = rows[edge], cols[edge]
            if starts[u + 1] - starts[u] > starts[v + 1] - starts[v]:
                u, v = v, u
            low, end = np.int64(starts[v]), np.int64(starts[v + 1])
            for i in range(starts[u], starts[u + 1]):
                if is_gone[numbers[i]]:
                    continue
                high = end
                while low < high:
                    middle = (low + high) >> 1
                    low, high = (middle + 1, high) if columns[middle] < columns[i] else (low, middle)
                if low < end and columns[low] == columns[i] and not is_gone[numbers[low]]:
                    for other in (numbers[i], numbers[low]):
                        supports[other] -= 1
                        if supports[other] == least - 1:
                            queue[tail[0]] = other
                            tail[0] += 1

    return loop


def peel(call: Call, lower: Rows, neighbours: Rows, least: int) -> None:
    """One edge after another."""
    supports = lower.values.numpy()
    weak, queue = np.flatnonzero(supports < least), np.empty(len(supports), np.int32)
    queue[: len(weak)], head, tail = weak, 0, np.array([len(weak)])
    ends = ends_of(lower, np.arange(int(lower.count), dtype=np.int32))
    arrays = (
        *(tensor.numpy() for tensor in tensors_of(neighbours)),
        np.zeros(len(supports), bool),
        queue,
        tail,
    )
    loop = native(_peel_loop, (), least, *ends, supports, *arrays)
    with progress("deleting", len(supports)) as report:
        while head < tail[0]:
            stop = min(head + _PEELED_AT_ONCE, int(tail[0]))
            loop(head, stop)
            report(stop - head)
            head = stop
