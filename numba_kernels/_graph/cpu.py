"""The graph steps that the CPU backend does its own way."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from .._compiler import native
from .._runtime import Call, Tensor, in_parallel, progress
from .._sparse.kernels.entries import Entries
from .._sparse.rows import rows_of_scipy, tensors_of
from ..device._csr import CsrMatrix

_GRAIN = 2**17  # entries that pay for a thread
_PEELED_AT_ONCE = 2**14  # edges, between two chances to interrupt


def _count_loop() -> Any:
    def loop(start: int, stop: int, vertices: Any, degrees: Any) -> None:
        for i in range(start, stop):
            degrees[vertices[i]] += 1

    return loop


def _key_loop(compressed: bool) -> Any:
    def loop(start: int, stop: int, major: Any, minor: Any, ranks: Any, keys: Any, bits: int) -> None:
        for row in range(start, stop):
            u = np.int64(ranks[row if compressed else major[row]])
            for i in range(major[row] if compressed else row, major[row + 1] if compressed else row + 1):
                v = np.int64(ranks[minor[i]])
                keys[i] = max(u, v) << bits | min(u, v) if u != v else 0

    return loop


def _compress_loop() -> Any:
    def loop(start: int, stop: int, keys: Any, starts: Any, columns: Any, bits: int) -> None:
        """Leaves each row's end, or 0 for an empty one. There is no branch to mispredict."""
        kept, last = 0, np.int64(0)
        for i in range(start, stop):
            key = np.int64(keys[i])
            columns[kept] = key & (1 << bits) - 1
            kept += key != last
            starts[(key >> bits) + 1], last = kept, key

    return loop


def orient(entries: Entries, count: int) -> tuple[CsrMatrix, Tensor]:
    major, minor, compressed = entries.major.numpy(), entries.minor.numpy(), entries.layout.compressed
    degrees = np.diff(major).astype(np.int64) if compressed else np.bincount(major, minlength=count)
    native(_count_loop, (), minor, degrees)(0, len(minor))
    labels = np.argsort(~np.minimum(degrees, 2**16 - 1).astype(np.uint16), kind="stable").astype(np.int32)
    ranks = np.empty(count, np.int32)
    ranks[labels] = np.arange(count)
    bits = max(count - 1, 0).bit_length()
    keys, rows = (
        np.empty(len(minor), np.uint32 if bits <= 16 else np.int64),
        count if compressed else len(minor),
    )
    in_parallel(
        "orient_cpu",
        rows,
        native(_key_loop, (compressed,), major, minor, ranks, keys, bits),
        rows * _GRAIN // (len(keys) + 1) + 1,
    )
    keys.sort()
    starts, columns = np.zeros(count + 1, np.int32), np.empty(len(keys), np.int32)
    native(_compress_loop, (), keys, starts, columns, bits)(0, len(keys))
    np.maximum.accumulate(starts, out=starts)
    kept = Tensor.of(columns[: starts[-1]])
    return CsrMatrix(np.int32(count), Tensor.of(starts), kept, kept), Tensor.of(labels)


def ends_of(lower: CsrMatrix, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(labels[: int(lower.count)], np.diff(lower.starts.numpy())), labels[lower.columns.numpy()]


def symmetric(lower: CsrMatrix, labels: np.ndarray, dtype: np.dtype) -> CsrMatrix:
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


def peel(call: Call, lower: CsrMatrix, neighbours: CsrMatrix, least: int) -> None:
    for _ in _peel_levels(lower, neighbours, least):
        break


def truss_numbers(call: Call, lower: CsrMatrix, neighbours: CsrMatrix) -> Tensor:
    numbers = np.empty(lower.columns.size, np.int32)
    for least, deleted in _peel_levels(lower, neighbours, 1):
        numbers[deleted] = least + 1
    return Tensor.of(numbers)


def _peel_levels(lower: CsrMatrix, neighbours: CsrMatrix, least: int) -> Iterator[tuple[int, np.ndarray]]:
    """Delete one edge after another until the rest have `least` triangles, and give those; then ask more."""
    supports, edges = lower.values.numpy(), lower.columns.size
    alive, queue, is_gone = np.arange(edges), np.empty(edges, np.int32), np.zeros(edges, bool)
    ends, head, tail = ends_of(lower, np.arange(int(lower.count), dtype=np.int32)), 0, np.array([0])
    arrays = *ends, supports, *(tensor.numpy() for tensor in tensors_of(neighbours)), is_gone, queue, tail
    with progress("deleting", edges) as report:
        while len(alive):
            weak, first, loop = alive[supports[alive] < least], head, native(_peel_loop, (), least, *arrays)
            queue[head : head + len(weak)], tail[0] = weak, head + len(weak)
            while head < tail[0]:
                stop = min(head + _PEELED_AT_ONCE, int(tail[0]))
                loop(head, stop)
                report(stop - head)
                head = stop
            yield least, queue[first:head]
            alive = alive[~is_gone[alive]]
            least = int(supports[alive].min(initial=edges)) + 1


def _jaccard_loop() -> Any:
    def loop(first: int, last: int, starts: Any, columns: Any, pairs: Any, similarities: Any) -> None:
        for pair in range(first, last):
            u, v, shared = pairs[2 * pair], pairs[2 * pair + 1], 0
            if starts[u + 1] - starts[u] > starts[v + 1] - starts[v]:
                u, v = v, u
            low, end = int(starts[v]), int(starts[v + 1])
            for i in range(starts[u], starts[u + 1]):
                high = end
                while low < high:
                    middle = (low + high) >> 1
                    low, high = (middle + 1, high) if columns[middle] < columns[i] else (low, middle)
                shared += low < end and columns[low] == columns[i]
            similarities[pair] = shared / max(starts[u + 1] - starts[u] + end - starts[v] - shared, 1)

    return loop


def jaccard_pairs(similarities: np.ndarray, neighbours: CsrMatrix, pairs: np.ndarray) -> None:
    loop = native(
        _jaccard_loop, (), neighbours.starts.numpy(), neighbours.columns.numpy(), pairs, similarities
    )
    in_parallel("jaccard_cpu", len(pairs), loop, 1024)
