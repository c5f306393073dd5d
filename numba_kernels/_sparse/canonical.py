"""Checking a caller's matrix, and putting it in order: by SciPy on the host, by kernels on the GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numba import cuda

from .._compiler import static
from .._dtypes import bool_, int32, int64
from .._runtime import Call
from ..device._reductions import lower_bound
from ..ptx import thread_index
from .assembly import assemble, key_of
from .rows import Rows, rows_of_scipy
from .sources import Source

_BAD_STARTS, _OUT_OF_RANGE, _UNORDERED = range(3)


def canonical(call: Call, source: Source) -> Rows:
    """The source's rows, on the host or the GPU as it is. They may share its memory. Repeats add up."""
    if source.library == "csr":
        return Rows(np.int32(source.shape[0]), source.major, source.minor, source.values)
    return (by_scipy if source.values.device is None or call.here is None else by_kernels)(call, source)


def _refuse(source: Source, bad_starts: Any, out_of_range: Any) -> None:
    if bad_starts:
        expected = f"it to rise from 0 to the number of entries, {source.values.size}"
        raise ValueError(f"{source.name} has a damaged index pointer; expected {expected}")
    if out_of_range:
        raise ValueError(f"{source.name} has an index outside its shape {source.shape}")


def by_scipy(call: Call, source: Source) -> Rows:
    values, major, minor = map(call.to_host, source.tensors)
    lengths = source.shape[::-1] if source.layout == "csc" else source.shape

    def outside(indices: np.ndarray, length: int) -> bool:
        return bool(indices.size and (indices.min() < 0 or indices.max() >= length))

    # SciPy's own routines trust the indices, and would write out of bounds.
    if source.layout == "coo":
        _refuse(source, False, outside(major, lengths[0]) or outside(minor, lengths[1]))
        matrix = scipy.sparse.csr_array((values, (major, minor)), shape=source.shape)
    else:
        bad_starts = major[0] != 0 or major[-1] > len(values) or (major[1:] < major[:-1]).any()
        _refuse(source, bad_starts, outside(minor[: major[-1]], lengths[1]))
        kind = scipy.sparse.csr_array if source.layout == "csr" else scipy.sparse.csc_array
        matrix = kind((values, minor, major), shape=source.shape).tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return rows_of_scipy(matrix)


@static
@dataclass(frozen=True)
class _Layout:
    compressed: bool
    by_columns: bool


@cuda.jit
def inspect_entries(
    keys: Any, findings: Any, layout: _Layout, major: Any, minor: Any, count: Any, shape: Any
) -> None:
    """Form each entry's key, and note what is wrong. No index is used as an address."""
    i, majors = thread_index(), shape[1] if layout.by_columns else shape[0]
    if layout.compressed and i <= majors:
        highest = 0 if i == 0 else count
        lowest = count if i == majors else 0 if i == 0 else major[i - 1]
        if not lowest <= major[i] <= highest:
            findings[_BAD_STARTS] = True
    if i < count:
        first = (
            lower_bound(major, np.int64(1), majors, i + 1) - 1 if layout.compressed else np.int64(major[i])
        )
        row, col = (np.int64(minor[i]), first) if layout.by_columns else (first, np.int64(minor[i]))
        if not (0 <= row < shape[0] and 0 <= col < shape[1]):
            findings[_OUT_OF_RANGE] = True
        keys[i] = key_of(row, col)


@cuda.jit
def inspect_order(findings: Any, keys: Any, count: Any) -> None:
    i = thread_index()
    if 0 < i < count and keys[i - 1] >= keys[i]:
        findings[_UNORDERED] = True


def by_kernels(call: Call, source: Source) -> Rows:
    values, major, minor = (call.packed(call.input(tensor), tensor.dtype) for tensor in source.tensors)
    keys, findings, count = call.empty(values.shape, int64), call.zeros(3, bool_), np.int64(values.size)
    layout, shape = (
        _Layout(source.layout != "coo", source.layout == "csc"),
        tuple(map(np.int64, source.shape)),
    )
    call.each(
        inspect_entries, max(values.size, major.size), keys, findings, layout, major, minor, count, shape
    )
    call.each(inspect_order, values.size, findings, keys, count)
    found = call.to_host(findings)
    _refuse(source, found[_BAD_STARTS], found[_OUT_OF_RANGE])
    if source.layout != "csr" or found[_UNORDERED]:
        return assemble(call, source.shape[0], keys, values)
    return Rows(np.int32(source.shape[0]), call.packed(major, int32), call.packed(minor, int32), values)
