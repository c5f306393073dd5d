"""Checking a caller's matrix, and putting it in order: by SciPy on the host, by kernels on the GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from numba import cuda

from .._compiler import static, struct
from .._dtypes import bool_, int32
from .._runtime import Call, Tensor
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


def _checked_on_host(call: Call, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """`major` and `minor`. SciPy's own routines trust the indices, and would write out of bounds."""
    major, minor = call.to_host(source.major), call.to_host(source.minor)
    lengths = source.shape[::-1] if source.layout == "csc" else source.shape

    def outside(indices: np.ndarray, length: int) -> bool:
        return bool(indices.size and (indices.min() < 0 or indices.max() >= length))

    if source.layout == "coo":
        _refuse(source, False, outside(major, lengths[0]) or outside(minor, lengths[1]))
        return major, minor
    bad_starts = major[0] != 0 or major[-1] > len(minor) or (major[1:] < major[:-1]).any()
    _refuse(source, bad_starts, outside(minor[: major[-1]], lengths[1]))
    return major, minor[: major[-1]]


def by_scipy(call: Call, source: Source) -> Rows:
    major, minor = _checked_on_host(call, source)
    values = call.to_host(source.values)[: len(minor)]
    if source.layout == "coo":
        matrix = scipy.sparse.csr_array((values, (major, minor)), shape=source.shape)
    else:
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


@struct
class Entries:
    """A `Source`'s indices as they are, in any order and of any integer type. Their arrays are contiguous."""

    layout: _Layout
    major: Any
    minor: Any
    count: Any
    majors: Any

    def major_of(self, entry: Any) -> Any:
        if self.layout.compressed:
            return lower_bound(self.major, np.int32(1), self.majors, entry + 1) - 1
        return self.major[entry]


def _entries(call: Call, source: Source, major: Tensor, minor: Tensor) -> Entries:
    layout = _Layout(source.layout != "coo", source.layout == "csc")
    major, minor = (call.packed(call.input(tensor), tensor.dtype) for tensor in (major, minor))
    return Entries(layout, major, minor, np.int32(minor.size), np.int32(source.shape[layout.by_columns]))


@cuda.jit
def inspect_entries(findings: Any, entries: Entries, minors: Any) -> None:
    """Note what is wrong. No index is used as an address."""
    i, major, minor, count = np.int32(thread_index()), entries.major, entries.minor, entries.count
    if entries.layout.compressed and i <= entries.majors:
        highest = 0 if i == 0 else count
        lowest = count if i == entries.majors else 0 if i == 0 else np.int64(major[i - 1])
        if not lowest <= np.int64(major[i]) <= highest:
            findings[_BAD_STARTS] = True
    if i < count:
        if not 0 <= np.int64(minor[i]) < minors:
            findings[_OUT_OF_RANGE] = True
        if not entries.layout.compressed and not 0 <= np.int64(major[i]) < entries.majors:
            findings[_OUT_OF_RANGE] = True
        if entries.layout.compressed and i and minor[i - 1] >= minor[i] and major[entries.major_of(i)] != i:
            findings[_UNORDERED] = True


def _inspect(call: Call, source: Source, entries: Entries) -> bool:
    """Refuse a damaged matrix, and say whether this one is canonical CSR."""
    findings, minors = call.zeros(3, bool_), np.int32(source.shape[not entries.layout.by_columns])
    call.each(inspect_entries, max(entries.minor.size, entries.major.size), findings, entries, minors)
    found = call.to_host(findings)
    _refuse(source, found[_BAD_STARTS], found[_OUT_OF_RANGE])
    return source.layout == "csr" and not found[_UNORDERED]


def checked_entries(call: Call, source: Source) -> Entries:
    """The source's indices where the backend computes, checked but not put in order."""
    if source.library == "csr":
        return _entries(call, source, source.major, source.minor)
    if source.minor.device is None or call.here is None:
        return _entries(
            call,
            source,
            *(Tensor.of(array.astype(np.int32, copy=False)) for array in _checked_on_host(call, source)),
        )
    _inspect(call, source, entries := _entries(call, source, source.major, source.minor))
    return entries


@cuda.jit
def entry_keys(keys: Any, entries: Entries) -> None:
    i = np.int32(thread_index())
    if i < entries.count:
        major, minor = entries.major_of(i), entries.minor[i]
        keys[i] = key_of(minor, major) if entries.layout.by_columns else key_of(major, minor)


def by_kernels(call: Call, source: Source) -> Rows:
    entries = _entries(call, source, source.major, source.minor)
    values = call.packed(call.input(source.values), source.values.dtype)
    if _inspect(call, source, entries):
        return Rows(
            entries.majors, call.packed(entries.major, int32), call.packed(entries.minor, int32), values
        )
    shape = source.shape[0], 1 if source.layout == "csc" else source.shape[1]
    return assemble(call, shape, lambda keys: call.each(entry_keys, keys.size, keys, entries), values)
